//! The fleet against its [`World`].

use std::collections::BTreeSet;

use muster_objects::well_known::KUBELET_ADDRESS_ANNOTATION;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::world::{GRACE, SILENCE, TIMEOUT, World};
use super::*;
use crate::liveness::Verdict;

const UNREACHABLE: &str = "unreachable:NoSchedule unreachable:NoExecute";
/// The most rounds from the end of a pod's time to its eviction: the wait for the next try, and that try.
const LAST_TRY: usize = SILENCE + 3;

fn verdict(world: &World, name: &str) -> Option<Verdict> {
    status::verdict_in(world.node(name).ready.as_ref()?)
}

/// Four nodes, of which the first has just been lost.
fn with_a_loss() -> World {
    let mut world = World::new(4);
    assert_eq!(world.run(SILENCE, "fuuu"), "marked 0");
    world
}

fn tolerating(node: &str, toleration: Value) -> Value {
    json!({"nodeName": node, "tolerations": [toleration]})
}

#[test]
fn a_silent_node_is_marked_at_once_and_evicted_late() {
    for kubelets in ["fuuu", "kuuu", "fu"] {
        let mut world = World::new(kubelets.len());
        let settled = world.stored.version;
        world.run(SILENCE - 1, kubelets);
        assert_eq!(world.stored.version, settled);
        assert_eq!(world.run(1, kubelets), "marked 0");
        assert!(world.pod("0").is_marked && !world.pod("0").ready);
        assert_eq!((world.reason("0"), &*world.taints("0")), ("NodeStatusUnknown", UNREACHABLE));
        assert_eq!(verdict(&world, "0"), Some(Verdict::Lost));

        let marked = world.stored.version;
        world.run(TIMEOUT, kubelets);
        assert_eq!(world.stored.version, marked);
        assert_eq!(world.run(LAST_TRY, kubelets), "evicted 0");
        assert_eq!(world.run(1, &"u".repeat(kubelets.len())), "");
        assert_eq!((world.reason("0"), &*world.taints("0")), ("KubeletReady", ""));
        world.events.sort();
        assert_eq!(world.events, ["Evicted", "NodeBack", "NodeLost", "NodeNotReady", "NodeReady"]);
    }
}

#[test]
fn no_pod_is_touched_unless_witnesses_answer_and_none_gets_through() {
    use Verdict::*;
    for (kubelets, expected) in
        [("cuuu", Reachable), ("cbbu", Reachable), ("fmmm", Unwitnessed), ("f", Braked), ("ff", Braked)]
    {
        let mut world = World::new(kubelets.len());
        assert_eq!(world.run(3 * TIMEOUT, kubelets), "", "{kubelets}");
        assert_eq!((verdict(&world, "0"), &*world.taints("0")), (Some(expected), ""), "{kubelets}");
        let settled = world.stored.version;
        world.run(TIMEOUT, kubelets);
        assert_eq!(world.stored.version, settled, "{kubelets}");
    }
}

#[test]
fn mute_witnesses_only_delay_the_word_of_one_that_answers() {
    assert_eq!(World::new(4).run(SILENCE + 2, "fmmu"), "marked 0");
}

#[test]
fn witnesses_take_turns_at_a_bounded_rate_and_one_that_gets_through_is_kept() {
    let mut world = World::new(10);
    world.run(10 * SILENCE, "fuuuuuuuuu");
    assert_eq!(world.asked.len(), 10 * 3);
    assert_eq!(world.asked.iter().map(|question| &question.witness).collect::<BTreeSet<_>>().len(), 9);

    let mut world = World::new(10);
    world.run(4 * SILENCE, "cbbbbbbbbu");
    assert_eq!((&*world.run(3 * TIMEOUT, "cbbbbbbbbu"), verdict(&world, "0")), ("", Some(Verdict::Reachable)));
}

#[test]
fn a_lost_node_is_spared_if_it_is_reached_or_unwitnessed_at_the_last_moment() {
    for (kubelets, touched, taints) in [("cuuu", "cleared 0", ""), ("fmmm", "", UNREACHABLE)] {
        let mut world = with_a_loss();
        assert_eq!(world.run(TIMEOUT, "fuuu"), "");
        assert_eq!((&*world.run(3 * TIMEOUT, kubelets), &*world.taints("0")), (touched, taints));
    }
}

#[test]
fn an_answer_from_before_the_node_returned_counts_for_nothing() {
    let mut world = World::new(2);
    world.run(2, "fu");
    let question = world.asked[0].clone();
    world.run(1, "uu");
    world.run(SILENCE, "fm");
    assert!(!world.fleet.witnessed(&question, Testimony::Unreachable));
    assert_eq!(world.run(TIMEOUT, "fm"), "");
}

#[test]
fn a_pod_that_comes_later_is_marked_and_gets_a_timeout_of_its_own() {
    let mut world = with_a_loss();
    assert_eq!(world.run(TIMEOUT + LAST_TRY, "fuuu"), "evicted 0");
    world.put_pod("next", Some(json!({"spec": {"nodeName": "0"}})));
    world.put_pod("done", Some(json!({"spec": {"nodeName": "0"}, "status": {"phase": "Succeeded"}})));
    assert_eq!(world.run(TIMEOUT, "fuuu"), "marked next");
    assert_eq!(world.run(LAST_TRY, "fuuu"), "evicted next");
}

#[test]
fn each_pod_stays_for_as_long_as_it_tolerates_the_loss() {
    let mut world = World::new(4);
    let lasting = |seconds: i64| json!({"key": "node.kubernetes.io/unreachable", "tolerationSeconds": seconds});
    for (name, seconds) in [("0", -1), ("long", 30), ("longest", i64::MAX)] {
        world.start_pod(name, tolerating("0", lasting(seconds)));
    }
    world.start_pod("always", tolerating("0", json!({"operator": "Exists"})));
    assert_eq!(world.run(SILENCE, "fuuu").matches("marked").count(), 4);
    assert_eq!(world.run(LAST_TRY, "fuuu"), "evicted 0");
    assert_eq!(world.run(60 - LAST_TRY, "fuuu"), "");
    assert_eq!(world.run(LAST_TRY, "fuuu"), "evicted long");
    assert_eq!(world.run(10 * TIMEOUT, "fuuu"), "");
}

#[test]
fn a_no_execute_taint_evicts_by_toleration_while_it_lasts() {
    let mut world = World::new(4);
    let taint = json!([{"key": "repair", "value": "disk", "effect": "NoExecute"}]);
    world.start_pod("brief", tolerating("0", json!({"key": "repair", "value": "disk", "tolerationSeconds": 5})));
    world.start_pod("always", tolerating("0", json!({"key": "repair", "operator": "Exists"})));
    world.start_pod("other", tolerating("0", json!({"key": "repair", "value": "fan"})));
    world.set_taints("1", json!([{"key": "repair", "effect": "NoSchedule"}]));
    world.set_taints("0", taint.clone());
    assert_eq!(world.run(9, "uuuu"), "evicted 0, evicted other");
    world.set_taints("0", json!([]));
    assert_eq!(world.run(TIMEOUT, "uuuu"), "");
    world.set_taints("0", taint);
    assert_eq!(world.run(10, "uuuu"), "");
    assert_eq!(world.run(1, "uuuu"), "evicted brief");
    assert_eq!(world.run(TIMEOUT, "uuuu"), "");
}

#[test]
fn a_taint_that_a_user_adds_meanwhile_is_kept() {
    let mut world = with_a_loss();
    world.fleet.probed("0", &ProbeResponse::default());
    let stale = world.plan("0");
    let mut taints = world.stored.nodes["0"]["spec"]["taints"].clone();
    taints.as_array_mut().unwrap().push(json!({"key": "mine", "value": "a", "effect": "NoSchedule"}));
    world.set_taints("0", taints);
    stale.into_iter().for_each(|write| drop(world.apply(write)));
    world.settle();
    assert_eq!(
        world.stored.nodes["0"]["spec"]["taints"],
        json!([{"key": "mine", "value": "a", "effect": "NoSchedule"}])
    );
}

#[test]
fn a_node_that_answers_but_is_not_ready_is_tainted_and_keeps_its_pods() {
    let mut world = World::new(4);
    assert_eq!((&*world.run(3 * TIMEOUT, "suuu"), &*world.taints("0")), ("", "not-ready:NoSchedule"));
    assert_eq!((&*world.run(1, "uuuu"), &*world.taints("0")), ("", ""));
}

#[test]
fn a_kubelet_that_still_reaches_the_store_is_not_fought() {
    let mut world = with_a_loss();
    world.make_ready("0");
    assert_eq!(world.run(TIMEOUT, "fuuu"), "");
}

#[test]
fn a_flapping_node_must_be_steady_for_longer_each_time_until_it_is_forgiven() {
    let mut world = World::new(4);
    for (seconds, rest) in [(0, 0), (5, 0), (10, 0), (20, 0), (30, 0), (30, 0), (30, 240), (0, 0)] {
        assert_eq!(world.run(SILENCE, "fuuu"), "marked 0");
        assert_eq!(world.run(2 * seconds, "uuuu"), "");
        assert_eq!(world.run(1 + rest, "uuuu"), "cleared 0");
    }
}

#[test]
fn a_pod_that_serves_between_two_losses_is_made_unready_again_and_is_not_evicted() {
    let mut world = with_a_loss();
    world.run(1, "uuuu");
    for _ in 0..5 {
        assert_eq!(world.run(TIMEOUT, "fuuu"), "marked 0");
        assert_eq!(world.run(1, "uuuu"), "");
        world.make_ready("0");
    }
}

#[test]
fn a_new_leader_clears_or_completes_what_its_predecessor_left() {
    let mut world = with_a_loss();
    world.elect();
    assert_eq!((&*world.run(1, "uuuu"), &*world.taints("0")), ("cleared 0", ""));

    let mut world = with_a_loss();
    world.run(TIMEOUT - 1, "fuuu");
    world.elect();
    let inherited = world.stored.version;
    world.run(GRACE + TIMEOUT, "fuuu");
    assert_eq!(world.stored.version, inherited);
    assert_eq!(world.run(LAST_TRY, "fuuu"), "evicted 0");
}

#[test]
fn nodes_that_fall_silent_a_moment_apart_keep_their_pods_until_well_after_the_others_return() {
    let mut world = World::new(4);
    assert_eq!(world.run(1, "kuuu") + &world.run(1, "kkuu") + &world.run(5 * TIMEOUT, "kkku"), "");
    assert_eq!(verdict(&world, "2"), Some(Verdict::Braked));
    assert_eq!(world.run(GRACE, "kuuu"), "");
    assert_eq!(world.run(TIMEOUT, "kuuu"), "marked 0");
    assert_eq!(world.run(2 + LAST_TRY, "kuuu"), "evicted 0");
}

#[test]
fn the_brake_keeps_marks_holds_every_eviction_and_restarts_the_timeout() {
    let mut world = with_a_loss();
    assert_eq!(world.run(SILENCE, "fffu"), "");
    world.set_taints("3", json!([{"key": "repair", "effect": "NoExecute"}]));
    assert_eq!((&*world.run(3 * TIMEOUT, "fffu"), &*world.taints("0")), ("", UNREACHABLE));
    assert_eq!(world.run(TIMEOUT, "fuuu"), "evicted 3");
    assert_eq!(world.run(2 + LAST_TRY, "fuuu"), "evicted 0");
}

#[test]
fn a_pause_of_the_controller_gives_a_fresh_grace() {
    let mut world = World::new(4);
    world.run(SILENCE - 1, "fuuu");
    world.round(true, "fuuu");
    assert_eq!((&*world.run(GRACE - 1, "fuuu"), world.reason("0")), ("", "KubeletReady"));
    assert_eq!(world.run(1, "fuuu"), "marked 0");
}

#[test]
fn new_nodes_get_a_minute_and_those_without_an_address_engage_no_brake() {
    let mut world = World::new(4);
    ["a", "b", "c", "d", "e"].into_iter().for_each(|name| world.put_node(name, Some(json!({}))));
    assert_eq!((&*world.run(119, "uuuu"), world.reason("a")), ("", ""));
    assert_eq!((&*world.run(1, "uuuu"), world.reason("a")), ("", "NodeStatusNeverUpdated"));
    assert_eq!(world.run(SILENCE, "fuuu"), "marked 0");
}

#[test]
fn machines_that_never_came_up_engage_no_brake_in_any_term() {
    for is_later_term in [false, true] {
        let mut world = World::new(7);
        for name in ["3", "4", "5", "6"] {
            let metadata = json!({"annotations": {KUBELET_ADDRESS_ANNOTATION: "127.0.0.1:1"}});
            world.put_pod(name, None);
            world.put_node(name, None);
            world.put_node(name, Some(json!({"metadata": metadata})));
        }
        world.run(130, "uuukkkk");
        if is_later_term {
            world.elect();
            world.run(130, "uuukkkk");
        }
        assert_eq!(world.run(SILENCE, "fuukkkk"), "marked 0");
    }
}

#[test]
fn a_kubelet_that_is_back_when_it_falls_due_loses_no_pod() {
    let mut world = World::new(4);
    assert_eq!(world.run(SILENCE - 1, "kuuu") + &world.run(2, "uuuu"), "");
}

#[test]
fn a_node_is_not_ready_before_its_facts_are_known() {
    let mut world = World::new(4);
    world.put_node("new", Some(json!({})));
    world.fleet.probed("new", &ProbeResponse::default());
    world.settle();
    assert_eq!(world.reason("new"), "");
}

#[test]
fn pods_go_at_once_with_their_node_and_after_a_grace_without_one() {
    let mut world = World::new(4);
    world.put_node("0", None);
    world.start_pod("later", json!({"nodeName": "0"}));
    assert_eq!(world.run(0, "uuuu"), "removed 0");
    assert_eq!(world.run(59, "uuuu"), "");
    world.start_pod("lost", json!({"nodeName": "nowhere"}));
    assert_eq!(world.run(1, "uuuu"), "removed later");
    assert_eq!(world.run(58, "uuuu"), "");
    assert_eq!(world.run(1, "uuuu"), "removed lost");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn only_pods_on_long_unreachable_nodes_are_touched_and_all_is_undone_in_the_end(
        spells in prop::collection::vec(("(u|u|u|f|k|[cms]){4}", 1..40usize, 0..10u8), 1..10),
    ) {
        let (mut world, mut missed, mut dead_at) = (World::new(4), [0usize; 4], [0usize; 4]);
        let mut clock = 0;
        for (kubelets, rounds, upset) in spells {
            if upset == 1 {
                world.elect();
            }
            for round in 0..rounds {
                clock += 1;
                let (afresh, states) = (upset == 0 && round == 0, kubelets.as_bytes());
                dead_at = std::array::from_fn(|node| if b"fk".contains(&states[node]) { clock } else { dead_at[node] });
                world.round(afresh, &kubelets);
                for (what, pod) in world.touched.drain(..).filter(|(what, _)| *what != "cleared") {
                    let node = pod.parse::<usize>().unwrap();
                    let (least, staleness) = if what == "evicted" { (SILENCE + TIMEOUT, 5) } else { (SILENCE, 8) };
                    prop_assert!(missed[node] + 1 >= least, "{what} {pod} after {missed:?}");
                    prop_assert!(dead_at[node] > 0 && clock - dead_at[node] <= staleness, "{what} {pod}, though reachable");
                    prop_assert!(!afresh && missed.iter().filter(|count| **count > 0).count() <= 2);
                }
                missed = std::array::from_fn(|node| if b"fkc".contains(&states[node]) { missed[node] + 1 } else { 0 });
            }
        }
        world.run(61, "uuuu");
        let settled = world.stored.version;
        world.run(2 * TIMEOUT, "uuuu");
        prop_assert_eq!(world.stored.version, settled);
        for name in ["0", "1", "2", "3"] {
            prop_assert_eq!((world.reason(name), &*world.taints(name)), ("KubeletReady", ""));
            prop_assert!(!world.pod(name).is_marked || world.pod(name).grace_seconds.is_some());
        }
    }
}
