//! The planner against a model of the store, through a pod cache that lags behind it.

mod preemption;
mod reference;
mod rules;
mod volumes;

use std::collections::{BTreeMap, VecDeque};

use muster_control::{Cache, Update};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

#[derive(Default)]
struct World {
    planner: Planner,
    stored: BTreeMap<String, Value>,
    unseen: VecDeque<(Key, Option<Pod>)>,
    pods: Cache<Pod>,
    nodes: Cache<Node>,
    /// Each claim that was told a node, with that node.
    selections: Vec<String>,
    now: Timestamp,
}

fn node(cpu: u32) -> Value {
    let conditions = json!([{"type": "Ready", "status": "True"}]);
    json!({"status": {"allocatable": {"cpu": cpu.to_string(), "pods": "5000"}, "conditions": conditions}})
}

fn asking(cpu: u32) -> Value {
    json!({"spec": {"containers": [{"resources": {"requests": {"cpu": cpu.to_string()}}}]}})
}

fn with(mut object: Value, part: &str, field: &str, value: Value) -> Value {
    object[part][field] = value;
    object
}

fn deleting(pod: Value) -> Value {
    with(pod, "metadata", "deletionTimestamp", json!("2026-01-01T00:00:00Z"))
}

fn on(node: &str, pod: Value) -> Value {
    with(pod, "spec", "nodeName", json!(node))
}

fn view<V: serde::de::DeserializeOwned>(object: &Value) -> V {
    serde_json::from_str(&object.to_string()).unwrap()
}

fn added<V: serde::de::DeserializeOwned>(namespace: &str, name: &str, object: Value) -> Change<V> {
    Change { key: Key::new(namespace, name), old: None, new: Some(Arc::new(view(&object))) }
}

impl World {
    fn of(nodes: impl IntoIterator<Item = Value>) -> Self {
        let mut world = Self::default();
        nodes.into_iter().enumerate().for_each(|(index, node)| world.put_node(index, Some(node)));
        world
    }

    fn put_node(&mut self, index: usize, node: Option<Value>) {
        let node = node.map(|node| view(&with(node, "metadata", "name", json!(format!("n{index}")))));
        let changes = vec![(Key::cluster_wide(&format!("n{index}")), node)];
        self.planner.node_changed(self.nodes.apply(Update::Changed { changes, version: 0 }).remove(0));
    }

    fn put(&mut self, name: &str, pod: Option<Value>) {
        let pod = pod.map(|pod| match pod["metadata"]["namespace"] {
            Value::Null => with(pod, "metadata", "namespace", json!("n")),
            _ => pod,
        });
        self.unseen.push_back((Key::new("n", name), pod.as_ref().map(view)));
        match pod {
            Some(pod) => self.stored.insert(name.into(), pod),
            None => self.stored.remove(name),
        };
    }

    fn deliver(&mut self, count: usize) {
        let changes = self.unseen.drain(..count.min(self.unseen.len())).collect();
        for change in self.pods.apply(Update::Changed { changes, version: 0 }) {
            self.planner.pod_changed(change);
        }
    }

    /// Gives the number of writes.
    fn plan(&mut self, store_refuses: bool) -> usize {
        let (decisions, _) = self.planner.plan(self.now);
        for Decision { key, step, .. } in &decisions {
            let Some(pod) = self.stored.get(&*key.name).filter(|_| !store_refuses).cloned() else {
                self.planner.refused(key);
                continue;
            };
            assert!(pod["spec"]["nodeName"].is_null(), "{key} is placed already");
            match step {
                Step::Bind(node) => self.put(&key.name, Some(with(pod, "spec", "nodeName", json!(**node)))),
                Step::Wait { verdict, nominated } => {
                    let condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": **verdict});
                    let pod = with(pod, "status", "nominatedNodeName", json!(nominated.as_deref().unwrap_or("")));
                    self.put(&key.name, Some(with(pod, "status", "conditions", json!([condition]))));
                }
                Step::Preempt { key, .. } => self.put(&key.name, Some(deleting(self.stored[&*key.name].clone()))),
                Step::SelectNode { claim, node, .. } => self.selections.push(format!("{} {node}", claim.name)),
            }
        }
        decisions.len()
    }

    /// As [`Self::settle`], but the clock stands still, so no review can make up for a pod that was not woken.
    fn react(&mut self) {
        for _ in 0..1000 {
            self.deliver(usize::MAX);
            if !self.planner.has_urgent_work() {
                return;
            }
            self.plan(false);
        }
        panic!("the planner never rests");
    }

    fn settle(&mut self) -> usize {
        let mut writes = 0;
        for _ in 0..100 {
            self.now += Duration::from_secs(3600);
            self.deliver(usize::MAX);
            if !self.planner.has_work() {
                return writes;
            }
            writes += self.plan(false);
        }
        panic!("the planner never rests");
    }

    /// The pod's node, or its verdict.
    fn fate(&self, name: &str) -> &str {
        let pod = &self.stored[name];
        pod["spec"]["nodeName"].as_str().or(pod["status"]["conditions"][0]["message"].as_str()).unwrap_or("")
    }

    fn submit(&mut self, name: &str, pod: Value) -> &str {
        self.put(name, Some(pod));
        self.react();
        self.fate(name)
    }

    fn cpu_taken(&self, node: &str) -> u32 {
        self.stored.values().filter(|pod| pod["spec"]["nodeName"] == node).map(cpu_of).sum()
    }
}

fn cpu_of(pod: &Value) -> u32 {
    pod["spec"]["containers"][0]["resources"]["requests"]["cpu"].as_str().unwrap().parse().unwrap()
}

fn spare(pod: Value) -> Value {
    with(pod, "metadata", "annotations", json!({"muster.io/covers": "lost"}))
}

#[test]
fn a_spare_keeps_off_a_lost_node_whatever_it_tolerates() {
    let taints = json!([{"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}]);
    let mut world = World::of([with(node(9), "spec", "taints", taints), node(9)]);
    let marked = |status| {
        let conditions = json!([{"type": "muster.io/NodeLost", "status": status}]);
        with(with(asking(1), "spec", "nodeName", json!("n1")), "status", "conditions", conditions)
    };
    world.submit("lost", marked("True"));
    let tolerant = with(asking(1), "spec", "tolerations", json!([{"operator": "Exists"}]));
    assert_eq!(world.submit("spare", spare(tolerant.clone())), "0/2 nodes are available: 2 node(s) were lost.");
    assert_eq!(world.submit("ordinary", tolerant), "n0");
    world.submit("lost", marked("False"));
    assert_eq!(world.fate("spare"), "n1");
}

#[test]
fn a_spare_gets_the_last_room_before_pods_that_have_waited_longer() {
    let mut world = World::of([node(0)]);
    world.submit("early", asking(1));
    world.submit("spare", spare(asking(1)));
    world.put_node(0, Some(node(1)));
    world.settle();
    assert_eq!((world.fate("spare"), world.cpu_taken("n0")), ("n0", 1));
}

#[test]
fn a_spare_does_not_go_before_a_higher_priority() {
    let mut world = World::of([node(0)]);
    world.submit("spare", spare(asking(1)));
    world.submit("urgent", with(asking(1), "spec", "priority", json!(1)));
    world.put_node(0, Some(node(1)));
    world.react();
    assert_eq!((world.fate("urgent"), world.cpu_taken("n0")), ("n0", 1));
}

#[test]
fn a_verdict_counts_the_nodes_for_each_reason() {
    let labelled = |node| with(node, "metadata", "labels", json!({"disk": "ssd"}));
    let mut world = World::of([
        with(node(9), "status", "conditions", json!([])),
        with(node(9), "spec", "unschedulable", json!(true)),
        with(node(9), "spec", "taints", json!([{"key": "a", "value": "b", "effect": "NoExecute"}])),
        node(9),
        labelled(node(1)),
        labelled(with(node(1), "status", "allocatable", json!({}))),
    ]);
    assert_eq!(
        world.submit("p", with(asking(2), "spec", "nodeSelector", json!({"disk": "ssd"}))),
        "0/6 nodes are available: 1 Too many pods, 1 node(s) didn't match Pod's node affinity/selector, \
         1 node(s) had untolerated taint {a: b}, 1 node(s) were not ready, 1 node(s) were unschedulable, \
         2 Insufficient cpu."
    );
}

#[test]
fn a_verdict_follows_the_nodes_and_is_written_only_when_it_changes() {
    let mut world = World::default();
    assert_eq!(world.submit("p", asking(2)), "no nodes available to schedule pods");
    world.put_node(0, Some(node(1)));
    assert_eq!((world.settle(), world.fate("p")), (1, "0/1 nodes are available: 1 Insufficient cpu."));
    world.put_node(0, Some(node(0)));
    assert_eq!(world.settle(), 0);
}

#[test]
fn a_toleration_must_match_key_value_and_effect() {
    let cases = [
        (json!({"operator": "Exists"}), true),
        (json!({"key": "a", "operator": "Exists"}), true),
        (json!({"key": "a", "value": "b", "effect": "NoSchedule"}), true),
        (json!({"key": "a", "value": "c"}), false),
        (json!({"key": "z", "operator": "Exists"}), false),
        (json!({"key": "a", "value": "b", "effect": "NoExecute"}), false),
    ];
    for (toleration, placed) in cases {
        let taints = json!([{"key": "a", "value": "b", "effect": "NoSchedule"}]);
        let mut world = World::of([with(node(1), "spec", "taints", taints)]);
        let pod = with(asking(1), "spec", "tolerations", json!([toleration]));
        assert_eq!(world.submit("p", pod) == "n0", placed, "{toleration}");
    }
}

#[test]
fn a_host_port_is_free_again_when_its_pod_finishes() {
    let on = |protocol: &str, address: &str| json!({"spec": {"containers": [{"ports": [{"hostPort": 80, "protocol": protocol, "hostIP": address}]}]}});
    let mut world = World::of([node(1)]);
    assert_eq!(world.submit("a", on("TCP", "127.0.0.1")), "n0");
    assert_eq!(world.submit("b", on("TCP", "127.0.0.2")), "n0");
    assert_eq!(world.submit("c", on("UDP", "")), "n0");
    assert!(world.submit("d", on("TCP", "0.0.0.0")).contains("free ports"));
    world.put("a", None);
    world.submit("b", with(world.stored["b"].clone(), "status", "phase", json!("Failed")));
    assert_eq!(world.fate("d"), "n0");
}

#[test]
fn gated_and_foreign_pods_are_left_alone() {
    let mut world = World::of([node(9)]);
    assert_eq!(world.submit("foreign", with(asking(1), "spec", "schedulerName", json!("other"))), "");
    assert_eq!(world.submit("gated", with(asking(1), "spec", "schedulingGates", json!([{"name": "a"}]))), "");
    assert_eq!(world.submit("gated", asking(1)), "n0");
}

#[test]
fn a_family_spreads_before_load_counts() {
    let mut world = World::of([node(100), node(100), node(100)]);
    assert_eq!(world.submit("big", asking(90)), "n0");
    let sibling = with(asking(1), "metadata", "ownerReferences", json!([{"uid": "web", "controller": true}]));
    let nodes = ["a", "b", "c", "d", "e", "f"].map(|name| world.submit(name, sibling.clone()).to_owned());
    assert_eq!(nodes, ["n1", "n2", "n0", "n1", "n2", "n0"]);
}

#[test]
fn a_family_spreads_over_nodes_and_then_zones() {
    let zoned = |zone| with(node(100), "metadata", "labels", json!({"topology.kubernetes.io/zone": zone}));
    let mut world = World::of(["a", "a", "a", "b", "c"].map(zoned));
    let sibling = with(asking(1), "metadata", "ownerReferences", json!([{"uid": "web", "controller": true}]));
    let nodes = ["a", "b", "c", "d", "e", "f"].map(|name| world.submit(name, sibling.clone()).to_owned());
    assert_eq!(nodes, ["n0", "n3", "n4", "n1", "n2", "n3"]);
    world.put_node(4, Some(zoned("a")));
    world.put("b", None);
    assert_eq!(world.submit("g", sibling), "n3");
}

#[test]
fn no_number_of_idle_tainted_nodes_hides_an_untainted_one() {
    let tainted = with(node(9), "spec", "taints", json!([{"key": "a", "effect": "PreferNoSchedule"}]));
    let mut world = World::of([node(9)].into_iter().chain(vec![tainted; 300]));
    assert_eq!(["a", "b"].map(|name| world.submit(name, asking(1)).to_owned()), ["n0"; 2]);
}

#[test]
fn room_for_one_wakes_one_of_thousands_by_priority() {
    let mut world = World::of([node(1)]);
    world.submit("first", with(asking(1), "spec", "priority", json!(5)));
    (0..2000).for_each(|index| world.put(&format!("p{index}"), Some(asking(1))));
    world.submit("urgent", with(asking(1), "spec", "priority", json!(5)));
    world.put("first", None);
    world.deliver(1);
    let (decisions, _) = world.planner.plan(world.now);
    assert_eq!((decisions.len(), &*decisions[0].key.name, world.planner.queue.has_active()), (1, "urgent", false));
    assert_eq!(world.planner.plan(world.now), (Vec::new(), None));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_node_is_overcommitted_and_no_pod_that_fits_is_left_waiting(
        steps in prop::collection::vec((0..12u8, 0..12usize), 0..100),
    ) {
        const CPUS: [u32; 3] = [2, 4, 7];
        let mut world = World::default();
        for (serial, (step, number)) in steps.into_iter().enumerate() {
            match step {
                0..=2 => world.put(&format!("p{serial}"), Some(asking(number as u32 % 4))),
                3 => if let Some(name) = world.stored.keys().nth(number).cloned() { world.put(&name, None) },
                4 => world.put_node(number % 3, (number < 9).then(|| node(CPUS[number % 3]))),
                5..=7 => world.deliver(number),
                _ => drop(world.plan(number == 0)),
            }
            prop_assert!((0..3).all(|index| world.cpu_taken(&format!("n{index}")) <= CPUS[index]), "overcommitted");
        }
        world.react();
        for (name, pod) in world.stored.iter().filter(|(_, pod)| pod["spec"]["nodeName"].is_null()) {
            prop_assert_ne!(world.fate(name), "");
            for (key, node) in world.nodes.iter() {
                prop_assert!(i128::from(world.cpu_taken(&key.name) + cpu_of(pod)) * 1000 > node.allocatable.cpu_millis);
            }
        }
        world.settle();
        prop_assert_eq!(world.planner.plan(world.now), (Vec::new(), None));
    }
}
