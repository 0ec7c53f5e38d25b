//! What nodes report, and what happens when one falls silent.

#![cfg(test)]

mod support;

use futures_util::StreamExt;
use muster_testkit::objects::{condition, is_deleting, is_ready, name, replication_controller};
use muster_testkit::{Signal, signal, until};
use serde_json::{Value, json};

const NODE: &str = "/api/v1/nodes/node-1";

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
async fn the_pods_of_a_node_that_stays_dead_are_replaced_elsewhere() {
    let cluster = support::cluster().nodes(3).flags(["--pod-eviction-timeout=1s"]).start().await;
    cluster.create("replicationcontrollers", &replication_controller("web", 3)).await;
    let pods = cluster.ready_pods("web", 3).await;
    let (lost, node) = (format!("pods/{}", name(&pods[0])), pods[0]["spec"]["nodeName"].as_str().unwrap());
    let kubelet = cluster.process(node).pid;
    signal(kubelet, Signal::STOP);
    cluster.once(&lost, "evicted", is_deleting).await;
    assert!(cluster.ready_pods("web", 3).await.iter().all(|pod| pod["spec"]["nodeName"] != node));

    signal(kubelet, Signal::CONT);
    until("the returning kubelet ends it", async || cluster.items("pods").await, |pods: &Vec<Value>| pods.len() == 3)
        .await;
}
