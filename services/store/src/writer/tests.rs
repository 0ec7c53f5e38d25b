use std::collections::BTreeMap;

use futures_util::future::join_all;
use muster_objects::Reason;
use muster_proto::v1::{Preconditions, Target};
use muster_rpc::Service;
use muster_testkit::objects::pod;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::backend::memory::{Fault, Memory};
use crate::backend::{Head, MAX_COMMIT_ENTRIES};
use crate::testing::*;

async fn start(memory: &Memory) -> (Writer<Memory>, Writes) {
    let (mut writer, writes) = Writer::new(Journal::open(memory.clone()).await.unwrap(), policy("10.96.0.0/16"));
    writer.create_system_objects().await.unwrap();
    (writer, writes)
}

/// Runs the writer for as long as `test` takes.
async fn with_writer<T>(memory: &Memory, test: impl AsyncFnOnce(Writes, SharedState) -> T) -> T {
    let (writer, writes) = start(memory).await;
    let test = test(writes, writer.state().clone());
    tokio::select! {
        ended = writer.run() => panic!("the writer ended: {ended:?}"),
        result = test => result,
    }
}

fn call(writes: Vec<Write>) -> Call {
    Call { caller: Identity::administrator(), writes, fence: None, wants_objects: false }
}

fn create_pod(name: &str) -> Call {
    call(vec![create("pods", &pod(name))])
}

fn versions(state: &SharedState) -> BTreeMap<String, u64> {
    state.lock().select(&pods("", "", ""), None).map(|record| (record.key.name.to_string(), record.version)).collect()
}

#[tokio::test]
async fn concurrent_writes_share_commits() {
    let memory = Memory::default();
    with_writer(&memory, async |writes, state| {
        let before = memory.0.lock().unwrap().commits;
        join_all((0..2 * MAX_COMMIT_ENTRIES).map(|index| writes.submit(create_pod(&format!("p{index}"))))).await;
        assert_eq!(versions(&state).len(), 2 * MAX_COMMIT_ENTRIES);
        assert!(memory.0.lock().unwrap().commits - before <= 4);
    })
    .await;
}

#[tokio::test]
async fn a_batch_builds_on_itself_and_a_refusal_points_at_its_cause() {
    with_writer(&Memory::default(), async |writes, state| {
        let (new, label) =
            (create("pods", &pod("a")), patch(&pod_target("a"), &json!({"metadata": {"labels": {"a": "b"}}})));
        let answers = writes.submit(call(vec![new.clone(), label, new, delete(&pod_target("a"), None)])).await.unwrap();
        let last = state.lock().version();
        let seen: Vec<_> =
            answers.iter().map(|answer| (answer.result.is_ok(), last - answer.catch_up_version)).collect();
        assert_eq!(seen, [(true, 2), (true, 1), (false, 1), (true, 0)]);
    })
    .await;
}

#[tokio::test]
async fn a_stale_fence_stops_every_write() {
    with_writer(&Memory::default(), async |writes, state| {
        let fence = Some(Fence { role: "scheduler".into(), epoch: 1 });
        let answers = writes.submit(Call { fence, ..create_pod("a") }).await.unwrap();
        assert_eq!(answers[0].result.as_ref().unwrap_err().reason, Reason::NotLeader);
        assert!(versions(&state).is_empty());
    })
    .await;
}

#[tokio::test]
async fn a_flood_from_a_user_does_not_hold_up_a_service() {
    with_writer(&Memory::default(), async |writes, _| {
        writes.submit(create_pod("a")).await.unwrap();
        let flood = (0..500).map(|index| create_pod(&format!("p{index}")));
        let removal = muster_control::writes::delete(pod_target("a"), Preconditions::default(), None);
        let urgent = Call { caller: Service::NodeController.identity(), ..call(vec![removal]) };
        // Left unconstrained, so that all of them queue before the writer takes the first.
        let queued = join_all(flood.chain([urgent]).map(|call| writes.submit(call)));
        let answers = tokio::task::unconstrained(queued).await;
        let version = |index: usize| answers[index].as_ref().unwrap()[0].catch_up_version;
        assert!(version(500) < version(5));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn writes_fail_clearly_while_the_back_end_is_away_and_resume_after() {
    let memory = Memory::default();
    with_writer(&memory, async |writes, state| {
        memory.0.lock().unwrap().down = true;
        for name in ["a", "b"] {
            assert_eq!(
                writes.submit(create_pod(name)).await.unwrap_err(),
                ApiError::unavailable("cannot write to memory: it is down")
            );
        }
        memory.0.lock().unwrap().down = false;
        writes.submit(create_pod("c")).await.unwrap();
        assert_eq!(versions(&state).into_keys().collect::<Vec<_>>(), ["c"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_store_that_was_taken_over_stops_without_writing() {
    for fault in [None, Some(Fault::RequestLost)] {
        let memory = Memory::default();
        let (old, writes) = start(&memory).await;
        start(&memory).await;
        memory.0.lock().unwrap().faults.push_back(fault);
        let (ended, answer) = tokio::join!(old.run(), writes.submit(create_pod("a")));
        assert!(ended.unwrap_err().to_string().contains("another store has taken over") && answer.is_err());
        assert!(!memory.0.lock().unwrap().objects.contains_key("pods/default/a"));
    }
}

#[tokio::test]
async fn data_of_another_format_is_refused_and_left_alone() {
    let (memory, head) = (Memory::default(), Some(Head { format: 2, epoch: 1, version: 1 }));
    memory.0.lock().unwrap().head = head;
    let refusal = Journal::open(memory.clone()).await.err().unwrap();
    assert_eq!(format!("{refusal:#}"), "cannot open memory: its data has format 2, and this release reads format 1");
    assert_eq!(memory.0.lock().unwrap().head, head);
}

fn cluster_ip(state: &SharedState, name: &str) -> Option<String> {
    let (kind, key) = (crate::write::kind_of("services").unwrap(), muster_objects::Key::new("default", name));
    state.lock().get(kind, &key).map(|record| record.field("spec.clusterIP").unwrap().into())
}

fn create_service(name: &str, address: &str) -> Call {
    let spec = json!({"clusterIP": address, "ports": [{"port": 80}]});
    call(vec![create("services", &json!({"metadata": {"name": name}, "spec": spec}))])
}

#[tokio::test]
async fn the_service_kubernetes_comes_back_and_keeps_its_ports() {
    with_writer(&Memory::default(), async |writes, state| {
        let api = Target::new("services", "default", "kubernetes");
        let refusal = async |write| writes.submit(call(vec![write])).await.unwrap().remove(0).result.err();
        assert_eq!(refusal(delete(&api, None)).await, None);
        let moved = refusal(patch(&api, &json!({"spec": {"ports": [{"port": 80}]}}))).await;
        assert_eq!(moved.unwrap().causes[0].field, "spec.ports");
        assert_eq!(cluster_ip(&state, "kubernetes").unwrap(), "10.96.0.1");
    })
    .await;
}

#[tokio::test]
async fn a_restart_finds_what_is_allocated_and_a_new_range_moves_only_the_api() {
    let memory = Memory::default();
    with_writer(&memory, async |writes, _| writes.submit(create_service("a", "10.96.7.1")).await.unwrap()).await;
    let clash = with_writer(&memory, async |writes, _| writes.submit(create_service("b", "10.96.7.1")).await.unwrap());
    assert!(clash.await[0].result.as_ref().unwrap_err().message.contains("allocated to the Service default/a"));

    let restart = async |range| {
        let (mut writer, _) = Writer::new(Journal::open(memory.clone()).await.unwrap(), policy(range));
        writer
            .create_system_objects()
            .await
            .map(|()| ["kubernetes", "a"].map(|it| cluster_ip(writer.state(), it).unwrap()))
    };
    assert!(restart("10.96.7.0/24").await.unwrap_err().to_string().starts_with("the Service default/a has 10.96.7.1"));
    assert_eq!(restart("10.0.0.0/24").await.unwrap(), ["10.0.0.1", "10.96.7.1"]);
}

fn faults() -> impl Strategy<Value = Vec<Option<Fault>>> {
    let fault = prop::sample::select(vec![Fault::RequestLost, Fault::ReplyLost, Fault::Delayed]);
    prop::collection::vec(prop::option::weighted(0.7, fault), 0..80)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn whatever_commits_are_lost_or_late_a_restart_finds_what_readers_saw(faults in faults()) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(async {
            let memory = Memory::default();
            let seen = with_writer(&memory, async |writes, state| {
                memory.0.lock().unwrap().faults = faults.into();
                for name in (0..12).map(|index| format!("p{index}")) {
                    let answer = writes.submit(create_pod(&name)).await;
                    if let Ok(answers) = answer {
                        assert_eq!(versions(&state).get(&name), Some(&answers[0].catch_up_version));
                    }
                }
                memory.0.lock().unwrap().faults.clear();
                writes.submit(create_pod("last")).await.unwrap();
                (versions(&state), state.lock().version())
            });
            let seen = seen.await;
            assert_eq!(with_writer(&memory, async |_, state| (versions(&state), state.lock().version())).await, seen);
        });
    }
}
