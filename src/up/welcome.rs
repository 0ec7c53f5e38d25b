//! What `muster up` tells the person who started it.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use futures_util::StreamExt;
use http::Method;
use muster_client::{Api, Manifest, apply_manifests};
use muster_objects::json::{is_ready, text};
use muster_objects::well_known::DEFAULT_NAMESPACE;
use muster_rpc::credentials::{CA_FILE, CERTIFICATE_FILE, KEY_FILE};
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use super::Args;
use super::args::DEFAULT_DATA_DIR;
use crate::console::{quoted, say, warn};
use crate::control_plane::ControlPlane;
use crate::node::Runtime;

/// After this the cluster carries on, and the user is told where to look.
const PATIENCE: Duration = Duration::from_secs(60);
/// Of one group of nodes or pods. The rest are only counted.
const MAX_LINES: usize = 10;

pub fn announce(args: &Args, plane: &ControlPlane, runtime: Option<&Runtime>) {
    let (url, dir) = (plane.api_url(), args.data_dir.display());
    let facts = json!({"url": url, "kubeconfig": plane.kubeconfig().to_string_lossy()});
    say("serving", &format!("Muster serves the Kubernetes API at {url}, with its files in {dir}."), facts);
    if let Some(runtime) = runtime {
        say("runtime", &runtime.describe(), json!({"containers": matches!(runtime, Runtime::Containers)}));
    }
}

/// Shows the nodes turning Ready, applies the manifests, and shows their controllers' pods turning Ready.
pub async fn show_progress(api: &Api, args: &Args, manifests: &[Manifest]) -> Result<()> {
    let nodes = usize::from(args.nodes) + usize::from(args.simulated_nodes);
    show_ready(api, "node", "/api/v1/nodes?watch=true", nodes, Instant::now() + PATIENCE).await;
    if manifests.is_empty() {
        return Ok(());
    }
    let mut applied = Vec::new();
    apply_manifests(api, manifests, &mut applied).await?;
    String::from_utf8_lossy(&applied).lines().for_each(|line| say("applied", line, json!({})));

    let deadline = Instant::now() + PATIENCE;
    for (Scalable { root, plural, .. }, namespace, name) in workloads(manifests) {
        let scale = format!("{root}/namespaces/{namespace}/{plural}/{name}/scale");
        let Ok(scale) = api.request(Method::GET, &scale, None).await else { continue };
        let selector = text(&scale["status"]["selector"]).replace('=', "%3D").replace(' ', "+");
        let pods = format!("/api/v1/namespaces/{namespace}/pods?watch=true&labelSelector={selector}");
        show_ready(api, "pod", &pods, scale["spec"]["replicas"].as_u64().unwrap_or(0) as usize, deadline).await;
    }
    Ok(())
}

async fn show_ready(api: &Api, noun: &str, path: &str, wanted: usize, deadline: Instant) {
    let mut ready = HashSet::new();
    let watch = async {
        let mut events = std::pin::pin!(api.watch(path).await.ok()?);
        while ready.len() < wanted {
            let event = events.next().await?.ok()?;
            let (object, name) = (&event["object"], text(&event["object"]["metadata"]["name"]));
            if is_ready(object) && ready.insert(name.to_owned()) && (ready.len() <= MAX_LINES || ready.len() == wanted)
            {
                let place = object["spec"]["nodeName"]
                    .as_str()
                    .map(|node| format!(" on {node}, at {}", text(&object["status"]["podIP"])));
                let line = format!("{noun}/{name} is Ready{} ({}/{wanted})", place.unwrap_or_default(), ready.len());
                say("ready", &line, json!({"kind": noun, "name": name, "ready": ready.len(), "wanted": wanted}));
            }
        }
        Some(())
    };
    if timeout_at(deadline, watch).await != Ok(Some(())) {
        warn(&format!("{} of {wanted} {noun}s are Ready so far. See `muster get {noun}s,events`.", ready.len()));
    }
}

pub fn suggest(args: &Args, first_kubelet: Option<SocketAddr>, manifests: &[Manifest]) {
    let muster = quoted(Path::new(&std::env::args_os().next().unwrap_or_else(|| "muster".into())));
    let elsewhere = args.data_dir != Path::new(DEFAULT_DATA_DIR);
    let place = if elsewhere { format!(" --data-dir {}", quoted(&args.data_dir)) } else { String::new() };
    let mut commands = Vec::from(["status", "ui", "get nodes,pods -o wide"].map(|it| format!("{muster} {it}{place}")));
    if let Some((Scalable { short_name, .. }, namespace, name)) = workloads(manifests).next() {
        let scope = if namespace == DEFAULT_NAMESPACE { String::new() } else { format!(" -n {namespace}") };
        commands.push(format!("{muster} scale {short_name} {name} --replicas 5{scope}{place}"));
    }
    commands.push(format!("kubectl --kubeconfig {} get all", quoted(&args.data_dir.join("kubeconfig"))));
    if let Some(kubelet) = first_kubelet {
        let admin = args.data_dir.join("pki/admin");
        let [ca, cert, key] = [CA_FILE, CERTIFICATE_FILE, KEY_FILE].map(|name| quoted(&admin.join(name)));
        let call = "muster.v1.NodeInfoService/GetNodeInfo";
        commands.push(format!("grpcurl -cacert {ca} -cert {cert} -key {key} \\\n    {kubelet} {call}"));
    }
    let stopping = "Ctrl-C stops the cluster and its pods. Its objects are kept for the next start.";
    say("started", &format!("\nIn another terminal, try:\n  {}\n\n{stopping}", commands.join("\n  ")), json!({}));
}

struct Scalable {
    kind: &'static str,
    root: &'static str,
    plural: &'static str,
    short_name: &'static str,
}

static SCALABLE: [Scalable; 4] = [
    Scalable { kind: "ReplicationController", root: "/api/v1", plural: "replicationcontrollers", short_name: "rc" },
    Scalable { kind: "ReplicaSet", root: "/apis/apps/v1", plural: "replicasets", short_name: "rs" },
    Scalable { kind: "Deployment", root: "/apis/apps/v1", plural: "deployments", short_name: "deploy" },
    Scalable { kind: "StatefulSet", root: "/apis/apps/v1", plural: "statefulsets", short_name: "sts" },
];

/// The kind, namespace and name of each object that has replicas.
fn workloads(manifests: &[Manifest]) -> impl Iterator<Item = (&Scalable, &str, &str)> {
    manifests.iter().filter_map(|Manifest { object, .. }| {
        let namespace = object["metadata"]["namespace"].as_str().filter(|name| !name.is_empty());
        let scalable = SCALABLE.iter().find(|each| object["kind"] == each.kind)?;
        Some((scalable, namespace.unwrap_or(DEFAULT_NAMESPACE), text(&object["metadata"]["name"])))
    })
}
