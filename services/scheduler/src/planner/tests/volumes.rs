use muster_objects::storage::LOCAL_PATH_PROVISIONER;

use super::rules::{REQUIRED, affine, app, term, zoned};
use super::*;

fn using(claim: &str, pod: Value) -> Value {
    with(pod, "spec", "volumes", json!([{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]))
}

fn in_zone(zone: &str) -> Value {
    let terms = json!([{"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]}]);
    json!({"spec": {"storageClassName": "late", "nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}})
}

fn with_late_class(provisioner: &str, claims: &[&str]) -> World {
    let mut world = zoned(&["a", "b"], 9);
    let class = json!({"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"});
    world.planner.class_changed(added("", "late", class));
    claims
        .iter()
        .for_each(|name| world.planner.claim_changed(added("n", name, json!({"spec": {"storageClassName": "late"}}))));
    world
}

#[test]
fn a_pod_waits_for_its_claim_to_be_bound_and_follows_the_volume() {
    let mut world = zoned(&["a", "b"], 9);
    assert_eq!(
        world.submit("p", using("data", asking(1))),
        r#"0/2 nodes are available: persistentvolumeclaim "data" not found."#
    );
    world.planner.claim_changed(added("n", "data", json!({})));
    world.react();
    assert_eq!(world.fate("p"), "0/2 nodes are available: pod has unbound immediate PersistentVolumeClaims.");
    world.planner.volume_changed(added("", "disk", in_zone("b")));
    world.planner.claim_changed(added("n", "data", json!({"spec": {"volumeName": "disk"}})));
    world.react();
    assert_eq!(world.fate("p"), "n1");
}

#[test]
fn a_claim_learns_its_node_before_the_bind_and_the_place_is_held_meanwhile() {
    let mut world = with_late_class(LOCAL_PATH_PROVISIONER, &["x", "y"]);
    let apart = affine(app("db"), "podAntiAffinity", REQUIRED, json!([term("db")]));
    ["x", "y"].iter().for_each(|name| world.put(name, Some(using(name, apart.clone()))));
    world.deliver(2);
    world.plan(true);
    world.plan(false);
    assert_eq!((world.selections.join(", ").as_str(), world.fate("x")), ("x n0, y n1", ""));
    world.react();
    assert_eq!([world.fate("x"), world.fate("y")], ["n0", "n1"]);
}

impl World {
    fn put_claim(&mut self, name: &str, selected_node: &str, volume: &str) {
        let metadata = json!({"annotations": {"volume.kubernetes.io/selected-node": selected_node}});
        let spec = json!({"storageClassName": "late", "volumeName": volume});
        self.planner.claim_changed(added("n", name, json!({"metadata": metadata, "spec": spec})));
    }
}

#[test]
fn a_selected_node_pins_later_pods() {
    let mut world = with_late_class(LOCAL_PATH_PROVISIONER, &[]);
    world.put_claim("data", "n1", "");
    assert_eq!(world.submit("p", using("data", asking(1))), "n1");
}

#[test]
fn a_pod_holds_its_room_until_a_foreign_provisioner_delivers_or_gives_up() {
    let mut world = with_late_class("example.com/any", &[]);
    world.put_claim("data", "n1", "");
    assert_eq!(world.submit("p", using("data", asking(9))), "");
    assert_eq!(world.submit("first", asking(9)), "n0");
    assert!(world.submit("second", asking(9)).contains("2 Insufficient cpu"));
    ["first", "second"].iter().for_each(|name| world.put(name, None));
    world.put_claim("data", "", "");
    world.deliver(usize::MAX);
    world.plan(false);
    assert_eq!(world.selections, ["data n0"]);
    world.put_claim("data", "n0", "disk");
    world.react();
    assert_eq!(world.fate("p"), "");
    world.planner.volume_changed(added("", "disk", in_zone("a")));
    world.react();
    assert_eq!(world.fate("p"), "n0");
}

#[test]
fn one_volume_is_promised_to_one_claim() {
    let mut world = with_late_class("kubernetes.io/no-provisioner", &["x", "y"]);
    world.planner.volume_changed(added("", "disk", in_zone("b")));
    let both = ["x", "y"].map(|name| json!({"name": name, "persistentVolumeClaim": {"claimName": name}}));
    assert!(world.submit("both", with(asking(1), "spec", "volumes", json!(both))).starts_with("0/2"));
    world.put("both", None);
    ["x", "y"].iter().for_each(|name| world.put(name, Some(using(name, asking(1)))));
    world.deliver(usize::MAX);
    world.plan(false);
    for (volume, fate) in [("", ""), ("disk", "n1")] {
        world.put_claim("x", "n1", volume);
        world.react();
        assert_eq!((world.selections.join(", ").as_str(), world.fate("x")), ("x n1", fate));
        assert!(world.fate("y").contains("didn't find available persistent volumes"));
    }
}

#[test]
fn a_new_volume_keeps_to_the_topologies_of_its_class() {
    let mut world = with_late_class(LOCAL_PATH_PROVISIONER, &["data"]);
    let allowed = json!([{"matchLabelExpressions": [{"key": "zone", "values": ["b"]}]}]);
    let class = json!({"provisioner": LOCAL_PATH_PROVISIONER, "volumeBindingMode": "WaitForFirstConsumer", "allowedTopologies": allowed});
    world.planner.class_changed(added("", "late", class));
    assert_eq!(world.submit("p", using("data", asking(1))), "n1");
}

#[test]
fn a_claim_for_one_pod_passes_to_the_next_when_the_first_has_gone() {
    let mut world = zoned(&["a", "b"], 9);
    world.planner.volume_changed(added("", "disk", in_zone("b")));
    let spec = json!({"volumeName": "disk", "accessModes": ["ReadWriteOncePod"]});
    world.planner.claim_changed(added("n", "data", json!({"spec": spec})));
    assert_eq!(world.submit("first", using("data", asking(1))), "n1");
    assert!(world.submit("second", using("data", asking(1))).contains("ReadWriteOncePod"));
    world.put("first", None);
    world.react();
    assert_eq!(world.fate("second"), "n1");
}

#[test]
fn an_ephemeral_volume_needs_a_claim_that_the_pod_owns() {
    let mut world = with_late_class(LOCAL_PATH_PROVISIONER, &[]);
    let mut pod =
        with(asking(1), "spec", "volumes", json!([{"name": "tmp", "ephemeral": {"volumeClaimTemplate": {}}}]));
    pod["metadata"] = json!({"name": "p", "uid": "own"});
    assert!(world.submit("p", pod).contains(r#"to create the persistentvolumeclaim "p-tmp""#));
    for (owner, fate) in [("another", "pod is not owner"), ("own", "n0")] {
        let metadata = json!({"ownerReferences": [{"uid": owner, "controller": true}]});
        world.planner.claim_changed(added(
            "n",
            "p-tmp",
            json!({"metadata": metadata, "spec": {"storageClassName": "late"}}),
        ));
        world.react();
        assert!(world.fate("p").contains(fate), "{}", world.fate("p"));
    }
}
