//! Rounds of moves, with a scheduler that may place a pod anywhere.

use muster_control::Update;
use muster_objects::pod::Phase;
use muster_objects::workload::REBALANCE_ANNOTATION;
use serde_json::{Value, json};

use super::*;
use crate::plan;
use crate::pod::Pod;

const NODES: [&str; 4] = ["a", "b", "c", "d"];

struct Scene {
    set: Set,
    hosts: Cache<Host>,
    pods: BTreeMap<Key, Pod>,
    memory: plan::Memory,
    now: Timestamp,
    made: usize,
    may_evict: bool,
    complaints: Vec<String>,
}

fn host(name: &str, spec: Value) -> Host {
    let labels = json!({"name": name, "zone": if name == "a" { "west" } else { "east" }});
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    let node = json!({"metadata": {"name": name, "labels": labels}, "spec": spec, "status": status});
    Host::read(node.to_string().as_bytes()).unwrap()
}

impl Scene {
    fn new(counts: [usize; 4], template: Value) -> Self {
        let spec = json!({"replicas": counts.iter().sum::<usize>(), "template": {"spec": template}});
        let set = json!({"metadata": {"annotations": {REBALANCE_ANNOTATION: "true"}}, "spec": spec});
        let (hosts, pods, memory, now, made, complaints) = Default::default();
        let set = serde_json::from_str(&set.to_string()).unwrap();
        let mut scene = Self { set, hosts, pods, memory, now, made, may_evict: true, complaints };
        let objects = NODES.iter().map(|name| (Key::cluster_wide(name), host(name, json!({})))).collect();
        scene.hosts.apply(Update::Listed { objects, version: 1 });
        for (node, count) in NODES.into_iter().zip(counts) {
            (0..count).for_each(|index| scene.add(&format!("{node}{index}"), node));
        }
        scene.memory.rebalance.call_for_round(scene.now);
        scene
    }

    /// Without a node, it fits nowhere.
    fn add(&mut self, name: &str, node: &str) {
        let (is_unschedulable, ready_since) = (node.is_empty(), (!node.is_empty()).then_some(self.now));
        let (uid, node, phase) = (name.into(), node.into(), Phase::Running);
        self.pods
            .insert(Key::new("n", name), Pod { uid, node, phase, ready_since, is_unschedulable, ..Pod::default() });
    }

    fn counts(&self) -> [usize; 4] {
        NODES.map(|node| self.pods.values().filter(|pod| *pod.node == *node).count())
    }

    /// Plans once and carries that out. Says whether there is more to come.
    fn step(&mut self, place: &mut impl FnMut([usize; 4]) -> &'static str) -> bool {
        let (pods, none) = (self.pods.clone(), std::iter::empty());
        let decision = plan::decide(&self.set, pods.iter(), none, &self.hosts, &self.memory, Duration::MAX, self.now);
        let Rebalance { action, memory, .. } = decision.rebalance;
        self.memory.rebalance = memory;
        let mut gone = decision.delete;
        let is_busy = action.is_some() || !gone.is_empty();
        match action {
            Some(Action::Start(old)) => {
                self.made += 1;
                let name = format!("new-{}", self.made);
                self.memory.rebalance.start(&self.set, old, &name, self.now);
                self.add(&name, place(self.counts()));
            }
            Some(Action::Finish { old, .. }) if self.may_evict => gone.push(old),
            Some(Action::GiveUp { new, why }) => {
                gone.extend(new);
                self.complaints.push(why);
            }
            _ => self.now += decision.again_after.unwrap_or_default(),
        }
        gone.iter().for_each(|(key, _)| drop(self.pods.remove(key)));
        let replicas = self.set.spec.replicas;
        assert!(self.counts().iter().sum::<usize>() >= replicas && self.pods.len() <= replicas + 1);
        is_busy || decision.again_after.is_some()
    }

    fn settle(&mut self, mut place: impl FnMut([usize; 4]) -> &'static str) -> [usize; 4] {
        assert!((0..200).any(|_| !self.step(&mut place)), "it keeps moving pods");
        assert_eq!(self.pods.len(), self.set.spec.replicas);
        self.counts()
    }
}

fn emptiest(counts: [usize; 4]) -> &'static str {
    NODES[(0..4).min_by_key(|index| counts[*index]).unwrap()]
}

#[test]
fn a_round_ends_wherever_pods_are_placed_and_never_makes_the_spread_worse() {
    let unevenness = |counts: [usize; 4]| counts.iter().map(|count| count * count).sum::<usize>();
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let before = [(); 4].map(|()| random.usize(..9));
        let even = Scene::new(before, json!({})).settle(emptiest);
        assert!(even.iter().max().unwrap() - even.iter().min().unwrap() <= 1, "seed {seed}");

        let mut scene = Scene::new(before, json!({}));
        let after = scene.settle(|_| ["a", "b", "c", "d", ""][random.usize(..5)]);
        let moves = scene.made - scene.complaints.len();
        assert!(unevenness(after) + 2 * moves <= unevenness(before) && scene.complaints.len() <= 1, "seed {seed}");
    }
}

#[test]
fn nothing_moves_against_the_template() {
    let likes_a = json!({"matchExpressions": [{"key": "name", "operator": "In", "values": ["a"]}]});
    let preferred = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": likes_a}]});
    for (template, complaints) in [
        (json!({"nodeSelector": {"zone": "west"}}), 0),
        (json!({"affinity": {"nodeAffinity": preferred}}), 0),
        (json!({"topologySpreadConstraints": [{"topologyKey": "zone"}]}), 0),
        (json!({"volumes": [{"persistentVolumeClaim": {}}]}), 1),
    ] {
        let mut scene = Scene::new([3, 1, 1, 1], template.clone());
        scene.settle(emptiest);
        assert_eq!((scene.made, scene.complaints.len()), (0, complaints), "{template}");
    }
}

#[test]
fn a_refused_eviction_costs_one_pod_a_round_and_rounds_grow_rarer() {
    let mut scene = Scene { may_evict: false, ..Scene::new([4, 0, 0, 0], json!({})) };
    for round in 1..5 {
        let start = scene.now;
        assert_eq!((scene.settle(emptiest), scene.made), ([4, 0, 0, 0], round));
        assert_eq!(since(start, scene.now), PATIENCE + ROUNDS.first * (1 << (round - 1)));
        scene.memory.rebalance.call_for_round(scene.now);
    }
    assert!(scene.complaints[0].contains("disruption budget"));
}

#[test]
fn a_set_that_stops_asking_sheds_the_extra_pod() {
    let mut scene = Scene::new([4, 0, 0, 0], json!({}));
    while scene.made == 0 {
        scene.step(&mut emptiest);
    }
    scene.set.rebalances = false;
    scene.settle(emptiest);
    assert_eq!(scene.made, 1);
}

#[test]
fn an_uncordon_opens_a_node_and_the_end_of_pressure_does_not() {
    let tainted = |key| json!({"taints": [{"key": key, "effect": "NoSchedule"}]});
    let before =
        [json!({"unschedulable": true}), tainted("gpu"), tainted("node.kubernetes.io/disk-pressure"), json!({})];
    assert_eq!(
        before.map(|spec| host("a", json!({})).is_an_opening(Some(&host("a", spec)))),
        [true, true, false, false]
    );
}
