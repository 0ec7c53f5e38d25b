//! Preferences, pinned pods and explanations. `reference` has the required rules.

use super::*;

pub const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

pub fn zoned(zones: &[&str], cpu: u32) -> World {
    World::of(zones.iter().map(|zone| with(node(cpu), "metadata", "labels", json!({"zone": zone}))))
}

pub fn app(name: &str) -> Value {
    with(asking(1), "metadata", "labels", json!({"app": name}))
}

pub fn term(app: &str) -> Value {
    json!({"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": "zone"})
}

pub fn affine(pod: Value, kind: &str, strength: &str, terms: Value) -> Value {
    with(pod, "spec", "affinity", json!({kind: {strength: terms}}))
}

#[test]
fn the_heavier_node_preference_wins_over_load() {
    let mut world = zoned(&["a", "b", "c"], 2);
    let liking = |zone, weight| json!({"weight": weight, "preference": {"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]}});
    let pod = affine(asking(1), "nodeAffinity", PREFERRED, json!([liking("b", 10), liking("c", 20)]));
    assert_eq!(
        ["p", "q", "r", "s", "t"].map(|name| world.submit(name, pod.clone()).to_owned()),
        ["n2", "n2", "n1", "n1", "n0"]
    );
}

#[test]
fn pod_preferences_work_in_both_directions() {
    let prefers =
        |pod, kind, other| affine(pod, kind, PREFERRED, json!([{"weight": 5, "podAffinityTerm": term(other)}]));
    let mut world = zoned(&["a", "b"], 100);
    world.submit("db", on("n1", prefers(app("db"), "podAffinity", "backup")));
    assert_eq!(world.submit("backup", app("backup")), "n1");
    assert_eq!(world.submit("web", prefers(app("web"), "podAffinity", "db")), "n1");
    world.submit("big", on("n0", asking(90)));
    assert_eq!(world.submit("shy", prefers(app("shy"), "podAntiAffinity", "db")), "n0");
}

#[test]
fn a_soft_anti_affinity_keeps_evening_out_once_every_domain_has_a_pod() {
    let mut world = zoned(&["a", "b", "c"], 100);
    world.submit("big", on("n2", asking(80)));
    let pod = affine(app("web"), "podAntiAffinity", PREFERRED, json!([{"weight": 5, "podAffinityTerm": term("web")}]));
    (0..9).for_each(|index| world.put(&format!("p{index}"), Some(pod.clone())));
    world.react();
    assert_eq!(["n0", "n1", "n2"].map(|node| world.cpu_taken(node)), [3, 3, 83]);
}

#[test]
fn a_soft_spread_evens_zones_out_and_then_gives_way() {
    let mut world = zoned(&["a", "a", "a", "b"], 2);
    let mut rule = term("web");
    (rule["maxSkew"], rule["whenUnsatisfiable"]) = (json!(1), json!("ScheduleAnyway"));
    let pod = with(app("web"), "spec", "topologySpreadConstraints", json!([rule]));
    (0..4).for_each(|index| world.put(&format!("p{index}"), Some(pod.clone())));
    world.react();
    assert_eq!(world.cpu_taken("n3"), 2);
    (4..8).for_each(|index| assert!(world.submit(&format!("p{index}"), pod.clone()).starts_with('n')));
}

#[test]
fn a_daemon_goes_to_its_cordoned_node_and_to_an_unready_one_only_if_it_tolerates_that() {
    let mut world = World::of([node(9), with(node(9), "spec", "unschedulable", json!(true))]);
    let terms =
        json!({"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}]});
    let daemon = |key| {
        let pinned = affine(asking(1), "nodeAffinity", REQUIRED, terms.clone());
        with(pinned, "spec", "tolerations", json!([{"key": key, "operator": "Exists", "effect": "NoSchedule"}]))
    };
    assert_eq!(world.submit("a", daemon("node.kubernetes.io/unschedulable")), "n1");
    world.put_node(1, Some(with(node(9), "status", "conditions", json!([]))));
    assert_eq!(
        world.submit("b", daemon("node.kubernetes.io/unschedulable")),
        "0/2 nodes are available: 1 node(s) didn't satisfy plugin(s) [NodeAffinity], 1 node(s) were not ready."
    );
    assert_eq!(world.submit("c", daemon("node.kubernetes.io/not-ready")), "n1");
}

#[test]
fn an_explanation_has_every_reason_of_each_node_with_its_numbers() {
    let mut world = zoned(&["a"], 1);
    let pod = affine(app("web"), "podAntiAffinity", REQUIRED, json!([term("web")]));
    world.submit("first", pod.clone());
    assert_eq!(world.submit("second", pod), "0/1 nodes are available: 1 Insufficient cpu.");
    let explanation = world.planner.explain(&Key::new("n", "second")).unwrap();
    assert_eq!(
        Vec::from_iter(explanation.nodes[0].refusals.iter().map(|refusal| &*refusal.detail)),
        [
            "needs 1000m, and 0m of 1000m is free",
            "1 matching pod(s) share its zone",
            "1 pod(s) that refuse this one share its zone"
        ]
    );
    assert_eq!(world.planner.explain(&Key::new("n", "first")), None);
}
