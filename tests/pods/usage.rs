//! What pods use: the figures, and the limits on their storage.

use muster_objects::Quantity;
use muster_proto::v1::GetStatsRequest;
use muster_proto::v1::node_stats_service_client::NodeStatsServiceClient;
use muster_rpc::Identity;
use muster_testkit::objects::{is_ready, name};
use muster_testkit::{Cluster, until};
use serde_json::{Value, json};

use super::{ended, folder_of, ready, script};

pub const METRICS: &str = "/apis/metrics.k8s.io/v1beta1";
/// For `muster up`, so that limits are checked at once.
pub const QUICK_CHECKS: &str = "--kubelet-arg=--housekeeping-interval=200ms";

/// Thousandths of a CPU, and bytes of memory.
fn figures(of: &Value) -> (i64, i64) {
    let [cpu, memory] = ["cpu", "memory"].map(|name| of["usage"][name].as_str().unwrap().parse::<Quantity>().unwrap());
    (cpu.millis(), memory.units())
}

pub async fn use_is_measured_and_a_storage_limit_evicts(cluster: &Cluster) {
    let busy =
        "held=$(head -c 8000000 /dev/zero | tr '\\0' x); head -c 2000000 /dev/urandom >file; while :; do :; done";
    for (name, commands) in
        [("busy", busy), ("idle", "exec sleep 3600"), ("writer", "head -c 2000000 /dev/urandom >file; exec sleep 3600")]
    {
        let mut pod = script(cluster, name, "Always", commands);
        let limit = if name == "writer" { "1Mi" } else { "10Mi" };
        pod["spec"]["containers"][0]["resources"] = json!({"limits": {"ephemeral-storage": limit}});
        cluster.create("pods", &pod).await;
    }
    ready(cluster, "idle").await;
    let both = async || cluster.items(&format!("{METRICS}/namespaces/default/pods?labelSelector=app!%3Dwriter")).await;
    let tell_apart = |pods: &Vec<Value>| {
        let found: Vec<_> = pods.iter().map(|pod| (name(pod), figures(&pod["containers"][0]))).collect();
        matches!(found[..], [("busy", (10.., 8_000_000..)), ("idle", (..10, 1..8_000_000))])
    };
    until("each pod's own figures", both, tell_apart).await;
    let (cpu, memory) = figures(&cluster.get(&format!("{METRICS}/nodes/node-1")).await);
    assert!(cpu >= 10 && memory > 8_000_000, "{cpu} {memory}");

    let writer = ended(cluster, "writer").await;
    assert_eq!(writer["status"]["reason"], "Evicted");
    assert!(writer["status"]["message"].as_str().unwrap().contains("exceeds the total limit of containers 1Mi"));
    until("its files are removed", async || folder_of(cluster, &writer).exists(), |exists| !exists).await;

    let mut client =
        NodeStatsServiceClient::new(cluster.channel(&Identity::administrator(), &Identity::node("node-1")));
    let request =
        GetStatsRequest { namespace: "default".into(), pod: "busy".into(), with_storage: true, node_only: false };
    let stored = async || client.get_stats(request.clone()).await.unwrap().into_inner().pods[0].ephemeral_storage_bytes;
    until("the file that it wrote", stored, |bytes| *bytes >= Some(2_000_000)).await;
    assert!(is_ready(&cluster.get("pods/busy").await));
    assert_eq!(cluster.get("pods/writer").await["status"], writer["status"]);
}
