//! A cluster on a real etcd.

#![cfg(test)]

mod support;

use http::Method;
use muster_control::{Store, writes};
use muster_objects::Reason;
use muster_proto::v1::{Subresource, Target};
use muster_rpc::{Credentials, StoreFlags};
use muster_testkit::objects::{pod, replication_controller};
use muster_testkit::{Cluster, Etcd, Signal, Stores, eventually};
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

#[tokio::test]
#[ignore = "needs etcd"]
async fn one_client_keeps_writing_as_each_machine_freezes_in_turn() {
    let etcd = Etcd::start(3, false);
    let stores = Stores::replicated(env!("CARGO_BIN_EXE_muster"), &etcd, 3).await;
    let admin = Credentials::load(&stores.admin_dir()).unwrap();
    let client = Store::connect(&admin, &StoreFlags { store: stores.addresses() }).unwrap();
    let create = async |name: &str| {
        let write = [writes::create("pods", "default", &pod(name))];
        let is_open = |error: &muster_objects::ApiError| error.reason != Reason::AlreadyExists;
        let failure = async || client.try_writes(&write).await.remove(0).result.err().filter(is_open);
        eventually("a write", async || failure().await.map_or(Ok(()), Err)).await;
    };
    create("first").await;
    for machine in 0..3 {
        let (name, began) = (format!("p{machine}"), std::time::Instant::now());
        etcd.signal(machine, Signal::STOP);
        stores.signal(machine, Signal::STOP);
        create(&name).await;
        println!("without machine {machine}, a write took {:?}", began.elapsed());
        etcd.signal(machine, Signal::CONT);
        stores.signal(machine, Signal::CONT);
        let (woken, target) = (stores.client(machine), Target::new("pods", "default", &name));
        let read = eventually("an answer", async || match woken.get(target.clone(), Subresource::Unspecified).await {
            Err(error) if error.is_transient() => Err(error),
            answer => Ok(answer),
        });
        read.await.unwrap();
    }
}
