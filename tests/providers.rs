//! Nodes from `--machines` and from a provider, and the kubelets that take them over.

#![cfg(test)]

mod support;

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use http::Method;
use muster_client::Api;
use muster_objects::well_known::{CLAIM_ANNOTATION, KUBELET_ADDRESS_ANNOTATION, PROVIDER_ANNOTATION};
use muster_rpc::{Authority, Identity};
use muster_testkit::objects::{is_ready, name, pod};
use muster_testkit::{Signal, eventually, signal, until};
use serde_json::{Value, json};
use support::MUSTER;
use tempfile::TempDir;

const NODES: &str = "/api/v1/nodes";
const PODS: &str = "/api/v1/namespaces/default/pods";

/// A `muster` command with a data directory of its own. Dropping it stops it.
struct Running {
    dir: TempDir,
    child: Child,
    stop_with: Signal,
}

impl Running {
    fn start(words: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let (log, mut command) = (File::create(dir.path().join("output")).unwrap(), Command::new(MUSTER));
        command.args(words).arg("--data-dir").arg(dir.path()).stdin(Stdio::null());
        let child = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        Self { dir, child, stop_with: if words[0] == "kubelet" { Signal::TERM } else { Signal::USR1 } }
    }

    /// Gives the whole file.
    async fn says(&self, file: &str, words: &str) -> String {
        let read = async || fs::read_to_string(self.dir.path().join(file)).unwrap_or_default();
        until(words, read, |said| said.contains(words)).await
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        signal(self.child.id(), self.stop_with);
        self.child.wait().unwrap();
        if std::thread::panicking() {
            for file in ["output", "logs/node-controller.log"] {
                eprintln!("--- {file}\n{}", fs::read_to_string(self.dir.path().join(file)).unwrap_or_default());
            }
        }
    }
}

/// A port at which no kubelet will ever answer, and the flag that sends the probes there.
fn silent_port() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let flag = format!("--node-kubelet-port={}", listener.local_addr().unwrap().port());
    (listener, flag)
}

async fn once(api: &Api, path: &str, test: impl Fn(&Value) -> bool) -> Value {
    let read = async || api.request(Method::GET, path, None).await;
    until(path, read, |answer| answer.as_ref().is_ok_and(&test)).await.unwrap()
}

async fn node(api: &Api, name: &str, test: impl Fn(&Value) -> bool) -> Value {
    once(api, &format!("{NODES}/{name}"), test).await
}

fn has_range(node: &Value) -> bool {
    node["spec"]["podCIDR"].is_string()
}

#[tokio::test]
async fn a_static_node_has_the_flags_capacity_until_a_kubelet_takes_it_over() {
    let (_silent, port) = silent_port();
    let flags = ["--machines=LocalHost,127.0.0.1", "--node-milli-cpu=123", "--node-sync-period=100ms", &port];
    let cluster = support::cluster().flags(flags).start().await;
    let api = cluster.api();
    let addresses =
        json!([{"type": "InternalIP", "address": "127.0.0.1"}, {"type": "Hostname", "address": "localhost"}]);
    let vacant = node(api, "localhost", |node| node["status"]["addresses"] == addresses && has_range(node)).await;
    assert_eq!(vacant["status"]["capacity"], json!({"cpu": "123m", "memory": "3Gi"}));
    assert_eq!(node(api, "127.0.0.1", has_range).await["status"]["addresses"][0], addresses[0]);

    let credentials = tempfile::tempdir().unwrap();
    let authority = Authority::load(&cluster.dir().join("pki/ca")).unwrap();
    authority.issue(&Identity::node("localhost"), &[]).unwrap().save(credentials.path()).unwrap();
    let (store, folder) = (cluster.process("store").grpc, credentials.path().to_str().unwrap());
    let _kubelet = Running::start(&[
        "kubelet",
        "--runtime=process",
        "--listen=127.0.0.1:0",
        "--store",
        &store,
        "--credentials",
        folder,
    ]);
    let alive = node(api, "localhost", is_ready).await;
    assert_eq!((&alive["metadata"]["uid"], &alive["status"]["addresses"]), (&vacant["metadata"]["uid"], &addresses));
    assert!(alive["status"]["capacity"]["cpu"] != "123m" && alive["status"]["capacity"]["pods"].is_string());
}

/// Sets what the provider's script prints, and waits until it has been asked often enough to remove a node.
async fn provide(folder: &Path, text: &str) {
    fs::write(folder.join("next"), text).unwrap();
    fs::rename(folder.join("next"), folder.join("list")).unwrap();
    let calls = async || fs::read(folder.join("calls")).unwrap_or_default().len();
    let before = calls().await;
    until("further lists", calls, |calls| *calls > before + 10).await;
}

#[tokio::test]
async fn a_provided_node_is_joined_and_goes_only_once_it_is_unlisted_and_silent() {
    let (folder, (_silent, port)) = (tempfile::tempdir().unwrap(), silent_port());
    let (folder, config) = (folder.path(), folder.path().join("cloud.yaml"));
    fs::write(&config, "command: [sh, -c, 'echo >>calls; cat list']").unwrap();
    let list = |names: &[&str]| {
        let machine = |name| json!({"name": name, "id": "i-1", "addresses": ["127.0.0.1"], "capacity": {"cpu": 7}});
        Value::from_iter(names.iter().map(machine)).to_string()
    };
    fs::write(folder.join("list"), list(&["Web-A", "web-b", "web-c", "db"])).unwrap();
    let words = "server --advertise-address=127.0.0.1 --port=0 --join-port=0 --store-port=0 --node-controller-port=0 \
        --replication-controller-port=0 --cloud-provider=exec --node-regexp=^web --machines=127.0.0.1 \
        --node-sync-period=750ms --cloud-config";
    let server = Running::start(&Vec::from_iter(words.split(' ').chain([config.to_str().unwrap(), &port])));
    let welcome = server.says("output", "A token lasts").await;
    server.says("logs/node-controller.log", "overrides --machines").await;
    let api = Api::from_kubeconfig(&server.dir.path().join("kubeconfig")).unwrap();
    let are = |expected: &'static str| {
        move |list: &Value| Vec::from_iter(list["items"].as_array().unwrap().iter().map(name)).join(" ") == expected
    };
    once(&api, NODES, are("web-a web-b web-c")).await;
    let vacant = node(&api, "web-a", has_range).await;
    assert_eq!(
        (&vacant["spec"]["providerID"], &vacant["status"]["capacity"]["cpu"]),
        (&json!("exec://i-1"), &json!("7"))
    );

    let printed: Vec<_> = welcome.split_once("muster join ").unwrap().1.split_whitespace().take(3).collect();
    let join = |name| {
        let on_loopback = ["--runtime=process", "--kubelet-port=0", "--proxy-port=0"];
        Running::start(&[&["join"], &printed[..], &on_loopback, &["--name", name]].concat())
    };
    let (_a, b) = (join("web-a"), join("web-b"));
    let joined = node(&api, "web-a", is_ready).await;
    let [before, after] = [&vacant, &joined].map(|node| &node["metadata"]["annotations"]);
    assert!(after[CLAIM_ANNOTATION].is_string() && after[PROVIDER_ANNOTATION] == "exec");
    assert!(after[KUBELET_ADDRESS_ANNOTATION] != before[KUBELET_ADDRESS_ANNOTATION]);
    assert_eq!(
        (&joined["metadata"]["uid"], &joined["spec"]["podCIDR"]),
        (&vacant["metadata"]["uid"], &vacant["spec"]["podCIDR"])
    );
    join("web-a").says("output", "is taken").await;
    node(&api, "web-b", is_ready).await;
    let mut web = pod("web");
    web["spec"]["nodeName"] = "web-b".into();
    eventually("a pod", async || api.request(Method::POST, PODS, Some(&web)).await).await;
    once(&api, &format!("{PODS}/web"), is_ready).await;

    provide(folder, "[]").await;
    once(&api, NODES, are("web-a web-b")).await;
    fs::write(folder.join("list"), list(&["web-a"])).unwrap();
    drop(b);
    once(&api, NODES, are("web-a")).await;
    once(&api, PODS, are("")).await;
}

#[test]
fn bad_settings_stop_the_start() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("cloud.yaml");
    fs::write(&config, "comand: [true]").unwrap();
    let mut up = Command::new(MUSTER);
    up.args(["up", "--port=0", "--nodes=0", "--cloud-provider=exec", "--cloud-config"]).arg(&config);
    let output = up.arg("--data-dir").arg(folder.path().join("data")).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && said.contains("cloud.yaml") && said.contains("comand"), "{said}");
}
