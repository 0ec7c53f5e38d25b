mod backup;
mod full;
mod rig;

use std::sync::atomic::Ordering::SeqCst;

use futures_util::StreamExt;
use muster_control::Watch;
use muster_objects::Reason;
use muster_proto::v1::replica_service_client::ReplicaServiceClient;
use muster_proto::v1::{FollowRequest, Subresource, WatchEvent};
use muster_rpc::{Identity, Service};
use muster_testkit::objects::pod;
use muster_testkit::{eventually, until};
use serde_json::json;

use self::rig::{Rig, Running, Wire, add};
use crate::backend::memory::Memory;
use crate::backend::reign_of;
use crate::testing::*;

async fn pair(rig: &Rig, memory: &Memory) -> ([Running; 2], [Wire; 2]) {
    let wires = [Wire::to(memory), Wire::to(memory)];
    let stores = [rig.start(&wires[0]).await, rig.start(&wires[1]).await];
    let roles = async || stores.each_ref().map(|store| (store.writes(), store.follows()));
    let roles = until("a writer and a follower", roles, |[a, b]| a.0 && b.1 || a.1 && b.0).await;
    let (mut stores, mut wires) = (stores, wires);
    if roles[1].0 {
        stores.reverse();
        wires.reverse();
    }
    (stores, wires)
}

async fn events(watch: &mut Watch, count: usize) -> Vec<WatchEvent> {
    let mut events = Vec::new();
    while events.len() < count {
        events.extend(watch.next().await.unwrap().unwrap().events);
    }
    events
}

async fn so(what: &str, test: impl Fn() -> bool) {
    until(what, async || test(), |is_so| *is_so).await;
}

#[tokio::test]
async fn a_follower_forwards_as_the_caller_and_shows_the_same_history() {
    let (rig, memory) = (Rig::new(), Memory::default());
    let ([writer, follower], _) = pair(&rig, &memory).await;
    let start = add(&follower.store, "a").await;
    let held = |finalizers| patch(&pod_target("a"), &json!({"metadata": {"finalizers": finalizers}}));
    follower.store.write(&[held(json!(["a.b/c"])), delete(&pod_target("a"), Some(0)), held(json!(null))]).await;
    let history = events(&mut follower.watch(start).await.unwrap(), 3).await;
    assert_eq!(history, events(&mut writer.watch(start).await.unwrap(), 3).await);

    for name in (0..20).map(|index| format!("p{index}")) {
        add(&writer.store, &name).await;
        follower.has(&name).await.unwrap();
    }
    let kubelet = Identity::node("n");
    let refusal = rig.client(&kubelet, &[&follower]).write(&[create("pods", &pod("b"))]).await.remove(0).result;
    assert!(refusal.unwrap_err().message.contains("system:node:n"));
    let spy = ReplicaServiceClient::new(rig.channel(&kubelet, &writer)).follow(FollowRequest::default()).await;
    assert_eq!(spy.unwrap_err().code(), tonic::Code::PermissionDenied);
}

#[tokio::test]
async fn a_frozen_writer_is_succeeded_and_wakes_up_as_a_follower() {
    let (rig, memory) = (Rig::new(), Memory::default());
    let ([old, new], _) = pair(&rig, &memory).await;
    let (client, scheduler) = (rig.client(&Identity::administrator(), &[&old, &new]), Service::Scheduler.identity());
    let (candidate, (began, mut terms)) =
        (rig.client(&scheduler, &[&old, &new]), tokio::sync::mpsc::unbounded_channel());
    let lead = muster_control::lead::<()>(&candidate, "scheduler", async |_| {
        began.send(()).unwrap();
        std::future::pending().await
    });
    let test = async {
        let mut watch = old.watch(add(&client, "a").await).await.unwrap();
        terms.recv().await;
        let frozen = old.freeze();
        so("a takeover", || new.writes()).await;
        add(&client, "b").await;
        terms.recv().await;
        let thaw = async { drop(frozen) };
        let (read, ()) = tokio::join!(old.has("b"), thaw);
        assert!(read.as_ref().err().is_none_or(|error| error.is_transient()), "{read:?}");
        so("a follower", || old.follows()).await;
        assert_eq!(events(&mut watch, 1).await[0].name, "b");
    };
    tokio::select! { () = lead => {}, () = test => {} }
}

#[tokio::test]
async fn a_commit_that_its_writer_did_not_outlive_reaches_watchers_without_a_reload() {
    let (rig, memory) = (Rig::new(), Memory::default());
    let ([old, new], [wire, _]) = pair(&rig, &memory).await;
    let mut watch = new.watch(add(&new.store, "a").await).await.unwrap();
    wire.is_mute.store(true, SeqCst);
    let store = old.store.clone();
    tokio::spawn(async move { store.try_writes(&[create("pods", &pod("b"))]).await });
    so("the commit", || memory.0.lock().unwrap().objects.contains_key("pods/default/b")).await;
    // It shares the connection, so the proposal has been sent by the time that this is answered.
    new.has("a").await.unwrap();
    drop(old);
    assert_eq!(events(&mut watch, 1).await[0].name, "b");
}

#[tokio::test]
async fn a_writer_that_loses_the_back_end_is_succeeded_and_sends_its_clients_away() {
    let (rig, memory) = (Rig::new(), Memory::default());
    let ([old, new], [wire, _]) = pair(&rig, &memory).await;
    let client = rig.client(&Identity::administrator(), &[&old, &new]);
    add(&client, "a").await;
    wire.is_cut.store(true, SeqCst);
    add(&client, "b").await;
    assert!(new.writes());
    so("shedding", || old.seat.shedding.is_on()).await;
    wire.is_cut.store(false, SeqCst);
    eventually("a read", async || old.has("b").await).await;
}

#[tokio::test]
async fn without_the_back_end_reads_go_on_only_while_every_replica_answers() {
    let (rig, memory) = (Rig::new(), Memory::default());
    let ([writer, follower], _) = pair(&rig, &memory).await;
    add(&writer.store, "a").await;
    memory.0.lock().unwrap().down = true;
    tokio::time::sleep(crate::lease::TERM).await;
    for store in [&writer, &follower] {
        eventually("a read", async || store.has("a").await).await;
    }
    drop(follower);
    so("shedding", || writer.seat.shedding.is_on()).await;
    assert!(writer.seat.catch_up().await.unwrap_err().is_transient());
}

#[tokio::test]
async fn replicas_that_cannot_reach_each_other_do_not_take_turns() {
    let (rig, memory) = (Rig::new(), Memory::default());
    let nowhere = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let start = async || {
        let wire = Wire::to(&memory);
        rig.start_with(async move || wire, Some(nowhere.local_addr().unwrap().to_string())).await
    };
    let (first, second) = (start().await, start().await);
    so("one that stands aside", || first.seat.shedding.is_on() || second.seat.shedding.is_on()).await;
    let progress = || memory.0.lock().map(|it| (reign_of(it.head.unwrap().epoch), it.commits)).unwrap();
    let (reign, commits) = progress();
    so("another challenge and its answer", || progress().1 >= commits + 2).await;
    assert_eq!(progress().0, reign);

    let survivor = if first.writes() { (first, second).1 } else { (first, second).0 };
    add(&survivor.store, "a").await;
}

#[tokio::test]
async fn settled_replicas_write_nothing() {
    let (rig, memory) = (Rig::new(), Memory::default());
    let ([_writer, follower], _) = pair(&rig, &memory).await;
    add(&follower.store, "a").await;
    let commits = memory.0.lock().unwrap().commits;
    tokio::time::sleep(super::LOOK_PERIOD * 2).await;
    follower.store.get(pod_target("a"), Subresource::Unspecified).await.unwrap();
    assert_eq!(follower.has("b").await.unwrap_err().reason, Reason::NotFound);
    assert_eq!(memory.0.lock().unwrap().commits, commits);
}
