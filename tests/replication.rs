//! The main job, on simulated nodes.

#![cfg(test)]

mod controllers;
mod support;

use std::collections::BTreeSet;

use futures_util::StreamExt;
use http::Method;
use muster_objects::Reason;
use muster_testkit::objects::{condition, is_ready, name, pod, replication_controller};
use muster_testkit::{Cluster, Signal, signal, until};
use serde_json::{Value, json};

const CONTROLLERS: &str = "replicationcontrollers";
const WEB: &str = "replicationcontrollers/web";

async fn running(replicas: usize) -> (Cluster, Vec<Value>) {
    let cluster = support::cluster().simulated(3).start().await;
    cluster.create(CONTROLLERS, &replication_controller("web", replicas as i32)).await;
    let pods = cluster.ready_pods("web", replicas).await;
    (cluster, pods)
}

async fn until_empty(cluster: &Cluster, path: &str) {
    until(&format!("nothing in {path}"), async || cluster.items(path).await, Vec::is_empty).await;
}

#[tokio::test]
async fn replicas_spread_scale_and_go_with_their_controller() {
    let (cluster, pods) = running(6).await;
    for node in ["sim-1", "sim-2", "sim-3"] {
        assert_eq!(pods.iter().filter(|pod| pod["spec"]["nodeName"] == node).count(), 2, "{node}");
    }
    cluster.patch(&format!("{WEB}/scale"), &json!({"spec": {"replicas": 2}})).await;
    cluster.ready_pods("web", 2).await;
    let settled = json!({"replicas": 2, "fullyLabeledReplicas": 2, "readyReplicas": 2, "availableReplicas": 2, "observedGeneration": 2});
    cluster.once(WEB, "a settled status", |web| web["status"] == settled).await;
    cluster.delete(WEB).await;
    until_empty(&cluster, "pods").await;
}

#[tokio::test]
async fn a_deleted_pod_and_a_failed_pod_are_replaced() {
    let (cluster, pods) = running(3).await;
    cluster.delete(&format!("pods/{}", name(&pods[0]))).await;
    cluster.patch(&format!("pods/{}/status", name(&pods[1])), &json!({"status": {"phase": "Failed"}})).await;
    let read = async || cluster.items("pods?fieldSelector=status.phase%3DRunning").await;
    let survivors = |now: &Vec<Value>| pods.iter().filter(|old| now.iter().any(|new| name(new) == name(old))).count();
    until("two new pods", read, |now| now.len() == 3 && survivors(now) == 1).await;
}

#[tokio::test]
async fn a_lost_pod_is_covered_until_it_returns_and_its_spare_stays_once_it_is_deleted() {
    let cluster = support::cluster().nodes(3).start().await;
    until(
        "three Ready nodes",
        async || cluster.items("/api/v1/nodes").await,
        |nodes| nodes.iter().filter(|node| is_ready(node)).count() == 3,
    )
    .await;
    cluster.create(CONTROLLERS, &replication_controller("web", 1)).await;
    let spec = json!({"selector": {"app": "web"}, "ports": [{"port": 80}]});
    cluster.create("services", &json!({"metadata": {"name": "web"}, "spec": spec})).await;
    let original = cluster.ready_pods("web", 1).await.remove(0);
    let kubelet = cluster.process(original["spec"]["nodeName"].as_str().unwrap()).pid;
    let leads_to = async |pod: &Value| {
        let is_only = |addresses: &Value| addresses[0]["targetRef"]["name"] == name(pod) && addresses[1].is_null();
        cluster.once("endpoints/web", name(pod), |endpoints| is_only(&endpoints["subsets"][0]["addresses"])).await
    };
    let cover = async || {
        signal(kubelet, Signal::STOP);
        let is_spare =
            |pod: &Value| is_ready(pod) && pod["metadata"]["annotations"]["muster.io/covers"] == name(&original);
        let read = async || cluster.items("pods").await.into_iter().find(is_spare);
        let spare = until("a Ready spare", read, Option::is_some).await.unwrap();
        leads_to(&spare).await;
        spare
    };
    let spare = cover().await;
    assert_eq!(spare["metadata"]["annotations"]["muster.io/slot"], original["metadata"]["uid"]);
    cluster.once(WEB, "one slot", |web| web["status"]["replicas"] == 1 && web["status"]["readyReplicas"] == 1).await;

    signal(kubelet, Signal::CONT);
    leads_to(&original).await;
    let back = cluster.ready_pods("web", 1).await.remove(0);
    assert_eq!((name(&back), &back["status"]["containerStatuses"][0]["restartCount"]), (name(&original), &json!(0)));

    let spare = cover().await;
    cluster.delete(&format!("pods/{}", name(&original))).await;
    let is_ordinary = |pod: &Value| pod["metadata"]["annotations"]["muster.io/covers"].is_null();
    cluster.once(&format!("pods/{}", name(&spare)), "promoted", is_ordinary).await;
    signal(kubelet, Signal::CONT);
    let is_told = |events: &Vec<Value>| {
        ["Covered", "Returned", "Promoted"].iter().all(|reason| events.iter().any(|event| event["reason"] == *reason))
    };
    until("an event for each step", async || cluster.items("events").await, is_told).await;
}

#[tokio::test]
async fn a_stray_pod_is_adopted_and_released_by_its_labels() {
    let cluster = support::cluster().simulated(1).start().await;
    cluster.create("pods", &pod("web")).await;
    cluster.ready_pods("web", 1).await;
    let owner = cluster.create(CONTROLLERS, &replication_controller("web", 1)).await;
    cluster
        .once("pods/web", "adopted", |pod| pod["metadata"]["ownerReferences"][0]["uid"] == owner["metadata"]["uid"])
        .await;
    assert_eq!(cluster.items("pods").await.len(), 1);

    cluster.patch("pods/web", &json!({"metadata": {"labels": {"app": "other"}}})).await;
    cluster.once("pods/web", "released", |pod| pod["metadata"]["ownerReferences"].is_null()).await;
    assert_ne!(name(&cluster.ready_pods("web", 1).await[0]), "web");
}

#[tokio::test]
async fn no_pod_too_many_is_made_while_the_controller_and_the_store_are_killed() {
    let cluster = support::cluster().start().await;
    // The finalizer keeps a surplus pod in sight even if it is deleted again.
    let mut web = replication_controller("web", 0);
    web["spec"]["template"]["metadata"]["finalizers"] = json!(["example.com/keep"]);
    cluster.create(CONTROLLERS, &web).await;
    for (victim, replicas) in [("replication-controller", 800), ("store", 1600)] {
        let version = cluster.get("pods?limit=1").await["metadata"]["resourceVersion"].as_str().unwrap().to_owned();
        let path = format!("/api/v1/pods?watch=true&resourceVersion={version}");
        let mut events = Box::pin(cluster.api().watch(&path).await.unwrap());
        cluster.patch(WEB, &json!({"spec": {"replicas": replicas}})).await;
        while events.next().await.unwrap().unwrap()["type"] != "ADDED" {}
        cluster.kill(victim).await;
        cluster.once(WEB, "every pod seen", |web| web["status"]["replicas"] == replicas).await;
    }
    let pods = cluster.items("pods").await;
    assert_eq!((pods.len(), &pods[0]["metadata"]["finalizers"][0]), (1600, &json!("example.com/keep")));
}

#[tokio::test]
async fn a_pod_that_fits_nowhere_says_why_and_runs_once_there_is_room() {
    let cluster = support::cluster().simulated(1).start().await;
    for name in ["first", "second"] {
        let mut large = pod(name);
        large["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "20"}});
        cluster.create("pods", &large).await;
        cluster.ready_pods("first", 1).await;
    }
    let waiting =
        cluster.once("pods/second", "a verdict", |pod| condition(pod, "PodScheduled")["status"] == "False").await;
    assert_eq!(condition(&waiting, "PodScheduled")["message"], "0/1 nodes are available: 1 Insufficient cpu.");
    cluster.delete("pods/first").await;
    cluster.ready_pods("second", 1).await;
}

#[tokio::test]
async fn an_orphaning_delete_keeps_the_pods() {
    let (cluster, pods) = running(2).await;
    cluster.call(Method::DELETE, WEB, Some(&json!({"propagationPolicy": "Orphan"}))).await.unwrap();
    until_empty(&cluster, CONTROLLERS).await;
    let left = cluster.ready_pods("web", 2).await;
    assert_eq!(left.iter().map(name).collect::<BTreeSet<_>>(), pods.iter().map(name).collect());
    assert!(left.iter().all(|pod| pod["metadata"]["ownerReferences"].is_null()));
}

#[tokio::test]
async fn a_deleted_namespace_takes_its_content_along() {
    let cluster = support::cluster().simulated(1).start().await;
    cluster.create("/api/v1/namespaces", &json!({"metadata": {"name": "shop"}})).await;
    cluster.create("/api/v1/namespaces/shop/replicationcontrollers", &replication_controller("web", 3)).await;
    cluster
        .once("/api/v1/namespaces/shop/replicationcontrollers/web", "ready", |web| web["status"]["readyReplicas"] == 3)
        .await;
    cluster.delete("/api/v1/namespaces/shop").await;
    until_empty(&cluster, "/api/v1/namespaces?fieldSelector=metadata.name%3Dshop").await;
    assert_eq!(cluster.items("/api/v1/pods").await, Vec::<Value>::new());
}

#[tokio::test]
async fn a_wrong_controller_is_refused_by_field_and_not_stored() {
    let cluster = support::cluster().start().await;
    let refusal = cluster.call(Method::POST, CONTROLLERS, Some(&replication_controller("web", -1))).await.unwrap_err();
    assert_eq!((refusal.reason, refusal.causes[0].field.as_str()), (Reason::Invalid, "spec.replicas"));
    assert_eq!(cluster.items(CONTROLLERS).await, Vec::<Value>::new());
}
