//! A cluster on a real etcd.

#![cfg(test)]

mod support;

use http::Method;
use muster_objects::Reason;
use muster_testkit::objects::{pod, replication_controller};
use muster_testkit::{Cluster, Etcd, Signal, eventually};
use serde_json::json;

async fn scale_to(cluster: &Cluster, replicas: usize) {
    let patch = json!({"spec": {"replicas": replicas}});
    eventually("a write", async || cluster.call(Method::PATCH, "replicationcontrollers/web", Some(&patch)).await).await;
    cluster.ready_pods("web", replicas).await;
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn work_goes_on_over_tls_as_each_member_dies_in_turn() {
    let mut etcd = Etcd::start(3, true);
    let cluster = support::cluster().simulated(1).flags(etcd.flags()).start().await;
    let store = cluster.process("store").pid;
    cluster.create("replicationcontrollers", &replication_controller("web", 0)).await;
    for member in 0..3 {
        etcd.kill(member);
        scale_to(&cluster, member + 1).await;
        etcd.revive(member);
    }
    assert_eq!(cluster.process("store").pid, store);
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn without_etcd_writes_fail_clearly_and_reads_go_on_and_nothing_is_lost() {
    let mut etcd = Etcd::start(1, false);
    let mut cluster = support::cluster().simulated(1).flags(etcd.flags()).start().await;
    let created = cluster.create("replicationcontrollers", &replication_controller("web", 1)).await;
    cluster.ready_pods("web", 1).await;

    etcd.kill(0);
    let refusal = cluster.call(Method::POST, "pods", Some(&pod("lone"))).await.unwrap_err();
    assert!(refusal.reason == Reason::ServiceUnavailable && refusal.message.contains(&etcd.urls()[0]), "{refusal}");
    assert_eq!(cluster.items("pods").await.len(), 1);
    etcd.revive(0);
    scale_to(&cluster, 2).await;

    cluster.stop(Signal::TERM);
    cluster.start().await;
    assert_eq!(cluster.get("replicationcontrollers/web").await["metadata"]["uid"], created["metadata"]["uid"]);
    assert!(!cluster.dir().join("store").exists());
}
