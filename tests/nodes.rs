//! What nodes report, and what happens when one falls silent.

#![cfg(test)]

#[path = "nodes/inside.rs"]
mod inside;
#[path = "nodes/pressure.rs"]
mod pressure;
mod support;

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::StreamExt;
use muster_objects::well_known::{NODE_LOST_CONDITION, UNREACHABLE_TAINT};
use muster_proto::v1::node_status_service_client::NodeStatusServiceClient;
use muster_proto::v1::{GetNodeStatusRequest, NodeStatus, Silence};
use muster_rpc::{Identity, Service};
use muster_testkit::objects::{condition, is_deleting, is_ready, name, pod, replication_controller};
use muster_testkit::{Cluster, Setup, Signal, signal, until};
use serde_json::{Value, json};

const NODE: &str = "/api/v1/nodes/node-1";
const NODES: [&str; 3] = ["node-1", "node-2", "node-3"];

#[tokio::test]
async fn every_version_of_a_node_has_its_capacity_and_the_first_is_not_ready() {
    let cluster = support::cluster().nodes(1).start().await;
    let mut history = Box::pin(cluster.api().watch("/api/v1/nodes?watch=true&resourceVersion=1").await.unwrap());
    for index in 0.. {
        let node = history.next().await.unwrap().unwrap()["object"].take();
        for resource in ["cpu", "memory", "pods", "ephemeral-storage"] {
            for list in ["capacity", "allocatable"] {
                assert!(node["status"][list][resource].as_str().is_some_and(|amount| amount != "0"), "{node}");
            }
        }
        if is_ready(&node) {
            return assert!(index > 0, "it was Ready before any probe");
        }
    }
}

#[tokio::test]
async fn a_silent_node_turns_unknown_and_comes_back_with_its_labels() {
    let cluster = support::cluster().nodes(3).start().await;
    let kubelet = cluster.process("node-1").pid;
    signal(kubelet, Signal::STOP);
    cluster.patch(NODE, &json!({"metadata": {"labels": {"rack": "a"}}})).await;
    let silent = cluster.once(NODE, "not Ready", |node| !is_ready(node)).await;
    let ready = condition(&silent, "Ready");
    assert_eq!((&ready["status"], &ready["reason"]), (&json!("Unknown"), &json!("NodeStatusUnknown")));
    assert!(ready["lastTransitionTime"].is_string() && silent["status"]["capacity"]["memory"].is_string());

    signal(kubelet, Signal::CONT);
    assert_eq!(cluster.once(NODE, "Ready again", is_ready).await["metadata"]["labels"]["rack"], "a");
}

#[tokio::test]
async fn a_lost_node_is_covered_and_gets_its_pods_back_with_no_dip_and_no_restart() {
    let (cluster, original) = three_replicas(support::cluster()).await;
    let (lost, node) = (format!("pods/{}", name(&original[0])), node_of(&original[0]));
    let (path, kubelet) = (format!("/api/v1/nodes/{node}"), cluster.process(node).pid);
    let mine = json!({"key": "mine", "value": "a", "effect": "PreferNoSchedule"});
    cluster.patch(&path, &json!({"spec": {"taints": [mine]}})).await;
    signal(kubelet, Signal::STOP);
    let marked = cluster.once(&lost, "marked", is_marked).await;
    assert!(!is_ready(&marked) && !is_deleting(&marked));
    let taints = cluster.get(&path).await["spec"]["taints"].take();
    let taints: Vec<_> = taints.as_array().unwrap().iter().map(|it| [&it["key"], &it["effect"]]).collect();
    assert_eq!(
        taints,
        [["mine", "PreferNoSchedule"], [UNREACHABLE_TAINT, "NoSchedule"], [UNREACHABLE_TAINT, "NoExecute"]]
    );
    until("confirmed", async || status(&cluster, node).await, |it| it.lost && it.silence() == Silence::Confirmed).await;

    let other = if node == "node-1" { "node-2" } else { "node-1" };
    let probed_at = status(&cluster, other).await.last_probe_time;
    until("others are still probed", async || status(&cluster, other).await, |it| it.last_probe_time != probed_at)
        .await;

    let is_covered = |list: &Value| list["items"].as_array().unwrap().iter().filter(|pod| is_ready(pod)).count() == 3;
    let covered = cluster.once("pods", "three ready pods elsewhere", is_covered).await;
    signal(kubelet, Signal::CONT);
    let mut pods: BTreeMap<_, _> =
        covered["items"].as_array().unwrap().iter().map(|pod| (name(pod).to_owned(), pod.clone())).collect();
    let since = covered["metadata"]["resourceVersion"].as_str().unwrap();
    let watch = format!("/api/v1/namespaces/default/pods?watch=true&timeoutSeconds=60&resourceVersion={since}");
    let mut history = Box::pin(cluster.api().watch(&watch).await.unwrap());
    while pods.len() > 3 || !pods.values().all(is_ready) {
        let pod = history.next().await.unwrap().unwrap()["object"].take();
        if !is_deleting(&pod) {
            pods.insert(name(&pod).to_owned(), pod);
        } else if pods.remove(name(&pod)).is_some() {
            assert!(pods.values().filter(|pod| is_ready(pod)).count() >= 3, "a spare went too soon: {pods:#?}");
        }
    }
    assert_eq!(containers(pods.values()), containers(&original));
    cluster.once(&path, "only the user's taint is left", |node| node["spec"]["taints"] == json!([mine])).await;
}

#[tokio::test]
async fn the_pods_of_a_node_that_stays_lost_are_evicted_by_the_next_leader() {
    let (cluster, pods) = three_replicas(support::cluster().flags(["--pod-eviction-timeout=2s"])).await;
    let (lost, node) = (format!("pods/{}", name(&pods[0])), node_of(&pods[0]));
    let kubelet = cluster.process(node).pid;
    signal(kubelet, Signal::STOP);
    cluster.once(&lost, "marked", is_marked).await;
    cluster.kill("node-controller").await;
    cluster.once(&lost, "evicted", is_deleting).await;
    assert!(cluster.ready_pods("web", 3).await.iter().all(|pod| node_of(pod) != node));

    signal(kubelet, Signal::CONT);
    until("the returning kubelet ends it", async || cluster.items("pods").await, |pods: &Vec<Value>| pods.len() == 3)
        .await;
}

#[tokio::test]
async fn losing_every_node_touches_no_pod() {
    let (cluster, original) = three_replicas(support::cluster().flags(["--pod-eviction-timeout=1s"])).await;
    let kubelets = NODES.map(|node| cluster.process(node).pid);
    kubelets.into_iter().for_each(|pid| signal(pid, Signal::STOP));
    for node in NODES {
        until("braked", async || status(&cluster, node).await, |it| it.silence() == Silence::Braked && !it.lost).await;
    }
    kubelets.into_iter().for_each(|pid| signal(pid, Signal::CONT));
    for node in NODES {
        cluster.once(&format!("/api/v1/nodes/{node}"), "Ready again", is_ready).await;
    }
    assert_eq!(cluster.items("pods").await, original);
}

#[tokio::test]
async fn a_paused_control_plane_blames_no_node() {
    let cluster = support::cluster().nodes(3).start().await;
    let before = cluster.once(NODE, "Ready", is_ready).await;
    let paused = ["node-controller", "store"].map(|service| cluster.process(service).pid);
    paused.into_iter().for_each(|pid| signal(pid, Signal::STOP));
    // Longer than a node may be silent.
    tokio::time::sleep(Duration::from_secs(3)).await;
    // Once this one is blamed, the controller has judged them all.
    let silent = cluster.process("node-3").pid;
    signal(silent, Signal::STOP);
    paused.into_iter().for_each(|pid| signal(pid, Signal::CONT));
    cluster.once("/api/v1/nodes/node-3", "tainted", |node| node["spec"]["taints"].is_array()).await;
    signal(silent, Signal::CONT);
    assert_eq!(cluster.get(NODE).await, before);
}

#[tokio::test]
async fn a_no_execute_taint_evicts_the_pods_that_do_not_tolerate_it_for_ever() {
    let cluster = support::cluster().nodes(1).start().await;
    for (name, toleration) in [
        ("always", json!({"key": "repair", "operator": "Exists"})),
        ("briefly", json!({"key": "repair", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 1})),
        ("never", json!({"key": "other", "operator": "Exists"})),
    ] {
        let mut pod = pod(name);
        pod["spec"]["tolerations"] = json!([toleration]);
        cluster.create("pods", &pod).await;
        cluster.ready_pods(name, 1).await;
    }
    cluster.patch(NODE, &json!({"spec": {"taints": [{"key": "repair", "effect": "NoExecute"}]}})).await;
    let left = until("one pod is left", async || cluster.items("pods").await, |pods| pods.len() == 1).await;
    assert!(name(&left[0]) == "always" && is_ready(&left[0]));
}

/// Three nodes, and the ready pods of `web`.
async fn three_replicas(setup: Setup) -> (Cluster, Vec<Value>) {
    let cluster = setup.nodes(3).start().await;
    cluster.create("replicationcontrollers", &replication_controller("web", 3)).await;
    let pods = cluster.ready_pods("web", 3).await;
    (cluster, pods)
}

async fn status(cluster: &Cluster, node: &str) -> NodeStatus {
    let channel = cluster.channel(&Identity::administrator(), &Service::NodeController.identity());
    let answer =
        NodeStatusServiceClient::new(channel).get_node_status(GetNodeStatusRequest { name: node.into() }).await;
    answer.ok().and_then(|answer| answer.into_inner().node).unwrap_or_default()
}

fn node_of(pod: &Value) -> &str {
    pod["spec"]["nodeName"].as_str().unwrap()
}

fn is_marked(pod: &Value) -> bool {
    condition(pod, NODE_LOST_CONDITION)["status"] == "True"
}

/// Each pod's name, and the state and restarts of its container.
fn containers<'a>(pods: impl IntoIterator<Item = &'a Value>) -> BTreeMap<&'a str, [&'a Value; 2]> {
    let container =
        |pod: &'a Value| ["state", "restartCount"].map(|field| &pod["status"]["containerStatuses"][0][field]);
    pods.into_iter().map(|pod| (name(pod), container(pod))).collect()
}
