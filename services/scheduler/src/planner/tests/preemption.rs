use super::rules::{REQUIRED, affine, app, term, zoned};
use super::*;

fn ranked(priority: i32, pod: Value) -> Value {
    with(pod, "spec", "priority", json!(priority))
}

/// Each pod is a name, a node, a priority and its CPUs. The name is its `app` too.
fn holding(cpus: &[u32], pods: &[(&str, &str, i32, u32)]) -> World {
    let mut world = World::of(cpus.iter().copied().map(node));
    for (name, node, priority, cpu) in pods {
        world.submit(name, on(node, ranked(*priority, with(asking(*cpu), "metadata", "labels", json!({"app": name})))));
    }
    world
}

impl World {
    fn victims(&self) -> Vec<String> {
        let is_deleting = |pod: &Value| !pod["metadata"]["deletionTimestamp"].is_null();
        self.stored.iter().filter(|(_, pod)| is_deleting(pod)).map(|(name, _)| name.clone()).collect()
    }

    fn let_victims_go(&mut self) {
        self.victims().iter().for_each(|name| self.put(name, None));
        self.react();
    }
}

#[test]
fn the_victims_are_the_lowest_and_then_the_fewest() {
    let pods = [("dear", "n0", 5, 4), ("a", "n1", 1, 2), ("b", "n1", 1, 2), ("big", "n2", 1, 4), ("small", "n2", 1, 1)];
    let mut world = holding(&[4, 4, 5], &pods);
    world.submit("high", ranked(9, asking(4)));
    assert_eq!(world.victims(), ["big"]);
    assert_eq!(world.stored["high"]["status"]["nominatedNodeName"], "n2");
    world.let_victims_go();
    assert_eq!(world.fate("high"), "n2");
}

#[test]
fn the_room_is_held_while_the_victims_leave_and_nobody_else_is_preempted() {
    let mut world = holding(&[2, 2], &[("a", "n0", 0, 1), ("b", "n0", 0, 1), ("c", "n1", 1, 2)]);
    world.submit("small", asking(1));
    world.submit("high", ranked(9, asking(2)));
    world.put("a", None);
    world.react();
    assert_eq!((world.victims(), world.cpu_taken("n0")), (vec!["b".to_owned()], 1));
    world.put("high", None);
    world.react();
    assert_eq!(world.fate("small"), "n0");
}

#[test]
fn each_of_several_alike_gets_a_victim_of_its_own() {
    let mut world = holding(&[3], &[("a", "n0", 0, 1), ("b", "n0", 0, 1), ("c", "n0", 0, 1)]);
    ["x", "y"].iter().for_each(|name| world.put(name, Some(ranked(9, asking(1)))));
    world.react();
    assert_eq!(world.victims().len(), 2);
    world.let_victims_go();
    assert_eq!([world.fate("x"), world.fate("y")], ["n0"; 2]);
}

#[test]
fn a_budget_is_broken_only_as_a_last_resort() {
    let mut world = holding(&[1, 1], &[("guarded", "n0", 0, 1), ("dear", "n1", 5, 1)]);
    world.planner.budget_changed(added("n", "b", json!({"spec": {"selector": {"matchLabels": {"app": "guarded"}}}})));
    world.submit("x", ranked(9, asking(1)));
    assert_eq!(world.victims(), ["dear"]);
    world.submit("y", ranked(9, asking(1)));
    assert_eq!(world.victims(), ["dear", "guarded"]);
}

#[test]
fn equals_spares_polite_pods_and_those_that_would_not_fit_anyway_preempt_nobody() {
    let mut world = holding(&[1], &[("low", "n0", 0, 1)]);
    let high = ranked(9, asking(1));
    world.submit("equal", asking(1));
    world.submit("spare", spare(high.clone()));
    world.submit("mover", with(high.clone(), "metadata", "annotations", json!({"muster.io/replaces": "uid"})));
    world.submit("polite", with(high, "spec", "preemptionPolicy", json!("Never")));
    assert!(
        world
            .submit("huge", ranked(9, asking(2)))
            .ends_with("preemption: 0/1 nodes are available: 1 Insufficient cpu.")
    );
    assert_eq!(world.victims(), [""; 0]);
}

#[test]
fn a_pod_that_repels_is_preempted_though_there_is_room() {
    let mut world = zoned(&["a"], 9);
    world.submit("bystander", asking(1));
    world.submit("hostile", affine(app("x"), "podAntiAffinity", REQUIRED, json!([term("web")])));
    world.submit("high", ranked(9, app("web")));
    assert_eq!(world.victims(), ["hostile"]);
    world.let_victims_go();
    assert_eq!(world.fate("high"), "n0");
}
