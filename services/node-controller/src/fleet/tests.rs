//! The fleet against a model of the store and the kubelets, round by round.

use muster_control::Update;
use muster_proto::v1::write::Operation;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::*;

const TIMING: Timing = Timing {
    period: Duration::from_millis(500),
    silence: Duration::from_secs(2),
    eviction_timeout: Duration::from_secs(10),
};
/// The same, in rounds.
const SILENCE: usize = 4;
const TIMEOUT: usize = 20;
const ALL: [bool; 4] = [true; 4];
const BUT_FIRST: [bool; 4] = [false, true, true, true];

/// Four nodes, named by number, each with a pod of the same name.
struct World {
    fleet: Fleet,
    nodes: Cache<Node>,
    pods: Cache<Pod>,
    version: u64,
    queued: Vec<Name>,
    /// What was done to which pod.
    touched: Vec<(&'static str, String)>,
}

impl World {
    fn new() -> Self {
        let (nodes, pods, version, queued, touched) = Default::default();
        let mut world = Self { fleet: Fleet::new(TIMING), nodes, pods, version, queued, touched };
        for name in ["0", "1", "2", "3"] {
            world.put_node(
                name,
                Some(Node { kubelet: Some(([127, 0, 0, 1], 1).into()), shown_port: Some(1), ..Node::default() }),
            );
            world.start_pod(name, name);
        }
        world.run(1, ALL);
        world
    }

    fn put_node(&mut self, name: &str, node: Option<Node>) {
        self.version += 1;
        let (changes, version) = (vec![(Key::cluster_wide(name), node)], self.version);
        self.fleet.node_changed(self.nodes.apply(Update::Changed { changes, version }).remove(0), version);
        self.queued.push(name.into());
    }

    fn put_pod(&mut self, name: &str, pod: Option<Pod>) {
        self.version += 1;
        let changes = vec![(Key::new("n", name), pod.map(|pod| Pod { version: self.version, ..pod }))];
        let changes = self.pods.apply(Update::Changed { changes, version: self.version });
        self.queued.extend(self.fleet.pod_changed(&changes[0]));
    }

    fn start_pod(&mut self, name: &str, node: &str) {
        self.put_pod(name, Some(Pod { uid: name.into(), node: Some(node.into()), ready: true, ..Pod::default() }));
    }

    fn apply(&mut self, write: Write) {
        let pod = |world: &Self, name: &str| Pod::clone(world.pods.get(&Key::new("n", name)).unwrap());
        match write.operation.unwrap() {
            Operation::SetStatus(status) if status.target.as_ref().unwrap().resource == PODS => {
                let name = status.target.unwrap().name;
                self.put_pod(&name, Some(Pod { ready: false, ..pod(self, &name) }));
                self.touched.push(("unready", name));
            }
            Operation::SetStatus(status) => {
                let name = status.target.unwrap().name;
                let ready = serde_json::from_slice::<Value>(&status.json).unwrap()["conditions"][0].take();
                let node = Node::clone(self.nodes.get(&Key::cluster_wide(&name)).unwrap());
                self.put_node(&name, Some(Node { ready: serde_json::from_value(ready).unwrap(), ..node }));
            }
            Operation::Delete(delete) => {
                let (name, forced) = (delete.target.unwrap().name, delete.grace_period_seconds == Some(0));
                self.put_pod(
                    &name,
                    (!forced).then(|| Pod { grace_seconds: Some(30), ready: false, ..pod(self, &name) }),
                );
                self.touched.push((if forced { "removed" } else { "evicted" }, name));
            }
            other => panic!("unexpected {other:?}"),
        }
    }

    fn settle(&mut self) {
        let limit = self.version + 100;
        while let Some(name) = self.queued.pop() {
            let writes = self.fleet.plan(&name, &self.pods, Timestamp::UNIX_EPOCH);
            self.fleet.applied(&name, &vec![Outcome { result: Ok(0), catch_up_version: 0 }; writes.len()]);
            writes.into_iter().for_each(|write| self.apply(write));
            assert!(self.version < limit, "the plans never end");
        }
    }

    fn round(&mut self, afresh: bool, answering: [bool; 4]) {
        self.queued.extend(self.fleet.round(afresh));
        self.settle();
        for name in (0..4).filter(|index| answering[*index]).map(|index| Name::from(index.to_string())) {
            self.fleet.described(&name, GetNodeInfoResponse::default());
            if self.fleet.probed(&name, &ProbeResponse::default()) {
                self.queued.push(name);
            }
        }
        self.settle();
    }

    /// Says what these rounds did to pods.
    fn run(&mut self, rounds: usize, answering: [bool; 4]) -> String {
        (0..rounds).for_each(|_| self.round(false, answering));
        self.touched.drain(..).map(|(what, pod)| format!("{what} {pod}")).collect::<Vec<_>>().join(", ")
    }

    fn reason(&self, name: &str) -> &str {
        self.nodes.get(&Key::cluster_wide(name)).unwrap().ready.as_ref().map_or("", |ready| &ready.reason)
    }
}

#[test]
fn a_silent_node_goes_unknown_and_later_loses_its_pods() {
    let mut world = World::new();
    let settled = world.version;
    world.run(SILENCE - 1, BUT_FIRST);
    assert_eq!((world.version, world.reason("0")), (settled, "KubeletReady"));
    assert_eq!((&*world.run(1, BUT_FIRST), world.reason("0")), ("unready 0", "NodeStatusUnknown"));
    assert_eq!(world.run(TIMEOUT - 1, BUT_FIRST), "");
    assert_eq!(world.run(1, BUT_FIRST), "evicted 0");
    assert_eq!((&*world.run(1, ALL), world.reason("0")), ("", "KubeletReady"));
}

#[test]
fn a_replacement_on_a_dead_node_gets_a_timeout_of_its_own() {
    let mut world = World::new();
    world.run(SILENCE + TIMEOUT, BUT_FIRST);
    world.put_pod("next", Some(Pod { node: Some("0".into()), ..Pod::default() }));
    assert_eq!(world.run(TIMEOUT - 1, BUT_FIRST), "");
    assert_eq!(world.run(1, BUT_FIRST), "evicted next");
}

#[test]
fn only_a_toleration_without_limit_keeps_a_pod_on_a_dead_node() {
    let mut world = World::new();
    let tolerations = [
        ("always", serde_json::json!({"operator": "Exists"})),
        ("briefly", serde_json::json!({"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300})),
    ];
    world.put_pod("0", None);
    for (name, toleration) in tolerations {
        let pod =
            serde_json::json!({"metadata": {"uid": name}, "spec": {"nodeName": "0", "tolerations": [toleration]}});
        world.put_pod(name, Some(serde_json::from_value(pod).unwrap()));
    }
    assert_eq!(world.run(SILENCE + 3 * TIMEOUT, BUT_FIRST), "evicted briefly");
}

#[test]
fn a_kubelet_that_still_reaches_the_store_is_not_fought() {
    let mut world = World::new();
    assert_eq!(world.run(SILENCE, BUT_FIRST), "unready 0");
    world.start_pod("0", "0");
    assert_eq!(world.run(1, BUT_FIRST), "");
}

#[test]
fn nodes_that_fall_silent_a_moment_apart_keep_their_pods_until_well_after_the_others_return() {
    let mut world = World::new();
    assert_eq!(world.run(1, BUT_FIRST) + &world.run(1, [false, false, true, true]), "");
    assert_eq!((&*world.run(5 * TIMEOUT, [false, false, false, true]), world.reason("2")), ("", "NodeStatusUnknown"));
    assert_eq!(world.run(2 * SILENCE, BUT_FIRST), "");
    assert_eq!(world.run(TIMEOUT - 2 * SILENCE, BUT_FIRST), "unready 0");
    assert_eq!(world.run(2, BUT_FIRST), "evicted 0");
}

#[test]
fn a_pause_of_the_controller_gives_a_fresh_grace() {
    let mut world = World::new();
    world.run(SILENCE - 1, BUT_FIRST);
    world.round(true, BUT_FIRST);
    assert_eq!((&*world.run(2 * SILENCE - 1, BUT_FIRST), world.reason("0")), ("", "KubeletReady"));
    assert_eq!(world.run(1, BUT_FIRST), "unready 0");
}

#[test]
fn new_nodes_get_a_minute_and_those_without_an_address_engage_no_brake() {
    let mut world = World::new();
    ["a", "b", "c", "d", "e"].into_iter().for_each(|name| world.put_node(name, Some(Node::default())));
    assert_eq!((&*world.run(119, ALL), world.reason("a")), ("", ""));
    assert_eq!((&*world.run(1, ALL), world.reason("a")), ("", "NodeStatusNeverUpdated"));
    assert_eq!(world.run(SILENCE, BUT_FIRST), "unready 0");
}

#[test]
fn a_node_is_not_ready_before_its_facts_are_known() {
    let mut world = World::new();
    world.put_node("new", Some(Node::default()));
    world.fleet.probed("new", &ProbeResponse::default());
    world.settle();
    assert_eq!(world.reason("new"), "");
}

#[test]
fn pods_go_at_once_with_their_node_and_after_a_grace_without_one() {
    let mut world = World::new();
    world.put_node("0", None);
    world.start_pod("later", "0");
    world.settle();
    assert_eq!(world.run(0, ALL), "removed 0");
    assert_eq!(world.run(59, ALL), "");
    world.start_pod("lost", "nowhere");
    assert_eq!(world.run(1, ALL), "removed later");
    assert_eq!(world.run(58, ALL), "");
    assert_eq!(world.run(1, ALL), "removed lost");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn pods_are_touched_only_on_long_silent_nodes_while_half_answer(
        spells in prop::collection::vec((prop::array::uniform4(prop::bool::weighted(0.6)), 1..30usize, 0..8u8), 1..12),
    ) {
        let (mut world, mut missed) = (World::new(), [0usize; 4]);
        for (answering, rounds, pause) in spells {
            for round in 0..rounds {
                let afresh = pause == 0 && round == 0;
                world.round(afresh, answering);
                for (what, pod) in world.touched.drain(..) {
                    let least = if what == "evicted" { SILENCE + TIMEOUT } else { SILENCE };
                    prop_assert!(missed[pod.parse::<usize>().unwrap()] + 1 >= least, "{what} {pod} after {missed:?}");
                    prop_assert!(!afresh && missed.iter().filter(|count| **count > 0).count() <= 2);
                }
                missed = std::array::from_fn(|index| if answering[index] { 0 } else { missed[index] + 1 });
            }
        }
        world.run(1, ALL);
        let settled = world.version;
        world.run(2 * TIMEOUT, ALL);
        prop_assert_eq!(world.version, settled);
        prop_assert!(["0", "1", "2", "3"].iter().all(|name| world.reason(name) == "KubeletReady"));
    }
}
