use std::collections::BTreeMap;

use muster_proto::v1::{Collection, WatchEventType};
use muster_testkit::objects::pod;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::testing::*;

/// Versions by key.
type View = BTreeMap<(String, String), u64>;

fn list(state: &State, filter: &Filter, limit: u32, mut token: String) -> (View, String) {
    let page = state.list(filter, 0, limit, &token).unwrap();
    token = page.continue_token;
    let entry = |object: &muster_proto::v1::Object| {
        let metadata = &serde_json::from_slice::<Value>(&object.json).unwrap()["metadata"];
        (
            ["namespace", "name"].map(|field| metadata[field].as_str().unwrap().to_owned()).into(),
            object.resource_version,
        )
    };
    (page.objects.iter().map(entry).collect(), token)
}

#[test]
fn objects_can_be_selected_by_a_short_text() {
    let mut bench = Bench::new();
    for name in ["web", "cache"] {
        bench.write(create("pods", &pod(name))).unwrap();
    }
    let filter = |text: &str| {
        let collection = Collection::all("pods");
        Filter::parse(Some(Collection { containing: text.into(), ..collection }), &bench.state)
    };
    let found = list(&bench.state, &filter(r#""app":"web""#).unwrap(), 0, String::new()).0;
    assert_eq!(Vec::from_iter(found.keys().map(|(_, name)| &**name)), ["web"]);
    assert!(filter(&"x".repeat(257)).is_err());
}

fn follow(state: &mut State, id: WatchId, view: &mut View) {
    let mut last = 0;
    for event in
        std::iter::repeat_with(|| state.drain(id).unwrap().events).take_while(|events| !events.is_empty()).flatten()
    {
        let (kind, version) = (event.r#type(), event.object.unwrap().resource_version);
        let key = (event.namespace, event.name);
        let known = if kind == WatchEventType::Deleted { view.remove(&key) } else { view.insert(key, version) };
        assert_eq!(known.is_none(), kind == WatchEventType::Added);
        assert!(version > std::mem::replace(&mut last, version));
    }
}

/// Creates, relabels, binds or deletes one of a few pods. Many of these are refused, which is fine.
fn step(bench: &mut Bench, (action, which, value): (u8, u8, u8)) {
    let (namespace, name) = (["default", "other"][usize::from(which % 2)], format!("p{}", which / 2));
    let (key, mut new) = (Key::new(namespace, &name), pod(&name));
    new["metadata"]["namespace"] = namespace.into();
    let target = muster_control::writes::target("pods", &key);
    let _ = bench.write(match action {
        0 | 1 => create("pods", &new),
        2 => patch(&target, &json!({"metadata": {"labels": {"tier": value.to_string()}}})),
        3 => muster_control::writes::bind(&key, "", &format!("n{value}")),
        _ => delete(&target, Some(0)),
    });
}

const FILTERS: [[&str; 3]; 7] = [
    ["", "", ""],
    ["other", "", ""],
    ["", "tier=1", ""],
    ["", "", "spec.nodeName=n1"],
    ["", "", "spec.nodeName="],
    ["default", "", "metadata.name=p1"],
    ["", "tier!=0", "metadata.name=p1"],
];

fn steps() -> impl Strategy<Value = Vec<(u8, u8, u8)>> {
    prop::collection::vec((0..5u8, 0..8u8, 0..2u8), 0..25)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn a_list_and_a_watch_from_it_make_the_next_list(which in 0..FILTERS.len(), runs in [steps(), steps(), steps()]) {
        let ([namespace, labels, fields], mut bench) = (FILTERS[which], Bench::new());
        let filter = || pods(namespace, labels, fields);
        runs[0].iter().for_each(|each| step(&mut bench, *each));
        let (mut view, version) = (list(&bench.state, &filter(), 0, String::new()).0, bench.state.version());
        runs[1].iter().for_each(|each| step(&mut bench, *each));
        let id = bench.state.watch("user", filter(), Start::After(version), Arc::default()).unwrap();
        runs[2].iter().for_each(|each| step(&mut bench, *each));
        follow(&mut bench.state, id, &mut view);

        // A plain scan, so that the indexes are checked too.
        let (all, filter) = (pods("", "", ""), filter());
        let passing = bench.state.select(&all, None).filter(|record| filter.matches(record));
        let expected: View = passing.map(|record| ((record.key.namespace.to_string(), record.key.name.to_string()), record.version)).collect();
        prop_assert_eq!(&view, &expected);
        prop_assert_eq!(list(&bench.state, &filter, 0, String::new()).0, expected);
    }

    #[test]
    fn the_pages_of_a_list_are_one_snapshot(which in 0..FILTERS.len(), before in steps(), between in steps()) {
        let ([namespace, labels, fields], mut bench) = (FILTERS[which], Bench::new());
        let filter = pods(namespace, labels, fields);
        before.iter().for_each(|each| step(&mut bench, *each));
        let whole = list(&bench.state, &filter, 0, String::new()).0;
        let (mut paged, mut token) = list(&bench.state, &filter, 1, String::new());
        while !token.is_empty() {
            between.iter().for_each(|each| step(&mut bench, *each));
            let (page, next) = list(&bench.state, &filter, 1, token);
            prop_assert!(page.len() == 1 && page.keys().next() > paged.keys().next_back());
            paged.extend(page);
            token = next;
        }
        prop_assert_eq!(paged, whole);
    }
}

/// Changes one pod until about `bytes` of old versions have piled up.
fn churn(bench: &mut Bench, bytes: usize) {
    const SIZE: usize = 200_000;
    let _ = bench.write(create("pods", &pod("busy")));
    for round in 0..bytes / SIZE + 3 {
        let note = format!("{round}{}", "x".repeat(SIZE));
        bench.write(patch(&pod_target("busy"), &json!({"metadata": {"annotations": {"note": note}}}))).unwrap();
    }
}

#[test]
fn history_runs_out_only_for_the_busy_kind() {
    let mut bench = Bench::new();
    let start = Start::After(bench.state.version());
    churn(&mut bench, history::MAX_BYTES);
    let quiet = Filter::namespace(crate::write::kind_of("events").unwrap(), "");
    assert!(bench.state.watch("user", quiet, start, Arc::default()).is_ok());
    for start in [start, Start::After(bench.state.version() + 1)] {
        assert_eq!(
            bench.state.watch("user", pods("", "", ""), start, Arc::default()).unwrap_err().reason,
            Reason::Expired
        );
    }
}

#[test]
fn a_watcher_that_does_not_read_is_cut_off() {
    let mut bench = Bench::new();
    let id = bench.state.watch("user", pods("", "", ""), Start::Now, Arc::default()).unwrap();
    churn(&mut bench, watchers::MAX_QUEUED_BYTES);
    assert_eq!(bench.state.drain(id).unwrap_err().reason, Reason::Expired);
}

#[test]
fn initial_events_end_before_any_later_change() {
    let mut bench = Bench::new();
    (0..200).for_each(|index| drop(bench.write(create("pods", &pod(&format!("p{index}"))))));
    let snapshot = bench.state.version();
    let id = bench.state.watch("user", pods("", "", ""), Start::Snapshot, Arc::default()).unwrap();
    bench.write(delete(&pod_target("p0"), None)).unwrap();
    let responses: Vec<_> =
        std::iter::repeat_with(|| bench.state.drain(id).unwrap()).take_while(|each| !each.events.is_empty()).collect();
    let [earlier @ .., last_initial, later] = &responses[..] else { panic!("too few responses") };
    assert!(
        !earlier.is_empty() && earlier.iter().all(|each| each.initial_incomplete && each.resource_version == snapshot)
    );
    assert_eq!((last_initial.initial_incomplete, last_initial.resource_version), (false, snapshot));
    assert_eq!((later.events[0].r#type(), later.resource_version), (WatchEventType::Deleted, snapshot + 1));
    assert_eq!(responses.iter().map(|each| each.events.len()).sum::<usize>(), 201);
}

#[test]
fn one_user_cannot_open_watches_without_end() {
    let mut state = State::new(1);
    let mut open = |user| state.watch(user, pods("", "", ""), Start::Now, Arc::default());
    let ids: Vec<_> = (0..watchers::MAX_WATCHES_PER_USER).map(|_| open("greedy").unwrap()).collect();
    assert_eq!(open("greedy").unwrap_err().reason, Reason::TooManyRequests);
    assert!(open("other").is_ok());
    state.unwatch(ids[0]);
    assert!(state.watch("greedy", pods("", "", ""), Start::Now, Arc::default()).is_ok());
}
