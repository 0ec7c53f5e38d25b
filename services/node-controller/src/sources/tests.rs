//! The planner against a model of the store.

use std::collections::{BTreeMap, BTreeSet};

use muster_control::{Cache, Update};
use muster_objects::well_known::{KUBELET_ADDRESS_ANNOTATION, PROVIDER_ANNOTATION, UNREACHABLE_TAINT};
use muster_objects::{ApiError, Key};
use muster_proto::v1::write::Operation;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::machine::Machine;
use super::*;
use crate::liveness::Verdict;

const PERIOD: Duration = Duration::from_secs(10);
const EXEC: &[&str] = &["--cloud-provider=exec"];
/// With a silence of five seconds, the first list to find a node gone and two more.
const LISTS: usize = 3;

struct World {
    policy: Policy,
    planner: Planner,
    stored: BTreeMap<Name, Value>,
    mirror: Cache<Node>,
    queued: BTreeSet<Name>,
    timers: BTreeMap<Name, Duration>,
    now: Duration,
    version: u64,
    /// The name of each write.
    writes: Vec<Name>,
    events: Vec<&'static str>,
}

impl World {
    fn new(words: &[&str]) -> Self {
        let policy = Policy::new(&flags::tests::parse(words).unwrap(), Duration::from_secs(5));
        let (stored, mirror, queued, timers, now, version, writes, events) = Default::default();
        Self {
            planner: Planner::new(policy.clone()),
            policy,
            stored,
            mirror,
            queued,
            timers,
            now,
            version,
            writes,
            events,
        }
    }

    fn elect(&mut self) {
        (self.planner, self.timers) = (Planner::new(self.policy.clone()), BTreeMap::new());
    }

    fn put(&mut self, name: &str, node: Option<Value>) {
        self.stored.remove(name);
        self.version += 1;
        let view = node.map(|mut node| {
            node["metadata"]["resourceVersion"] = self.version.to_string().into();
            self.stored.insert(name.into(), node.clone());
            serde_json::from_value(node).unwrap()
        });
        let changes = vec![(Key::cluster_wide(name), view)];
        for change in self.mirror.apply(Update::Changed { changes, version: self.version }) {
            self.queued.insert(self.planner.changed(change, self.now));
        }
    }

    fn edit(&mut self, name: &str, patch: &Value) {
        let Some(mut node) = self.stored.get(name).cloned() else { return };
        merge(&mut node, patch);
        self.put(name, Some(node));
    }

    /// `Lost` is a silence that witnesses have confirmed.
    fn probe(&mut self, name: &str, finding: &str) {
        let status = if finding == "Ready" { "True" } else { "Unknown" };
        let taints = if finding == "Lost" { json!([{"key": UNREACHABLE_TAINT}]) } else { json!([]) };
        self.edit(
            name,
            &json!({"spec": {"taints": taints}, "status": {"conditions": [{"type": "Ready", "status": status}]}}),
        );
        self.settle();
    }

    fn announce(&mut self, name: &str, address: &str) {
        self.edit(name, &json!({"metadata": {"annotations": {KUBELET_ADDRESS_ANNOTATION: address}}}));
        self.settle();
    }

    fn list(&mut self, names: &[&str]) {
        self.now += PERIOD;
        let machines = names.iter().map(|name| (Name::from(*name), Machine::at(name))).collect();
        self.queued.extend(self.planner.listed(machines, &self.mirror));
        self.settle();
    }

    fn list_often(&mut self, names: &[&str]) {
        (0..3 * LISTS).for_each(|_| self.list(names));
    }

    fn resolve(&mut self, name: &str, addresses: &[&str]) {
        self.queued
            .extend(self.planner.resolved(name.into(), addresses.iter().map(|ip| ip.parse().unwrap()).collect()));
        self.settle();
    }

    fn settle(&mut self) {
        self.queued.extend(self.timers.iter().filter(|(_, due)| **due <= self.now).map(|(name, _)| name.clone()));
        for _ in 0..100 {
            let Some(name) = self.queued.pop_first() else { return };
            let Plan { mut writes, again_after } = self.planner.plan(&name, &self.mirror, self.now);
            self.timers.remove(&name);
            self.timers.extend(again_after.map(|wait| (name.clone(), self.now + wait)));
            if let Some(write) = writes.pop() {
                let outcome = Outcome { result: self.write(&name, write), catch_up_version: 0 };
                self.events.extend(self.planner.applied(&name, &[outcome], self.now).map(|event| event.reason));
                self.queued.insert(name);
            }
        }
        panic!("it never settles");
    }

    fn write(&mut self, name: &Name, write: Write) -> Result<u64, ApiError> {
        let parse = |json: &[u8]| serde_json::from_slice::<Value>(json).unwrap();
        self.writes.push(name.clone());
        match write.operation.unwrap() {
            Operation::Create(_) if &**name == "refused" => return Err(ApiError::forbidden(NODES, name, "no")),
            Operation::Create(create) => self.put(name, Some(parse(&create.json))),
            Operation::Patch(patch) => self.edit(name, &parse(&patch.json)),
            Operation::SetStatus(status) => self.edit(name, &json!({"status": parse(&status.json)})),
            Operation::Delete(_) => self.put(name, None),
            other => panic!("{other:?}"),
        }
        Ok(self.version)
    }

    fn names(&self) -> String {
        self.stored.keys().map(|name| &**name).collect()
    }

    /// The node's first address, and the one that is probed.
    fn addresses(&self, name: &str) -> [&str; 2] {
        let node = &self.stored[name];
        [&node["status"]["addresses"][0]["address"], &node["metadata"]["annotations"][KUBELET_ADDRESS_ANNOTATION]]
            .map(|address| address.as_str().unwrap_or_default())
    }
}

fn merge(object: &mut Value, patch: &Value) {
    match patch.as_object() {
        Some(fields) => fields.iter().for_each(|(field, value)| merge(&mut object[field], value)),
        None => *object = patch.clone(),
    }
}

fn answering(words: &[&str], names: &[&str]) -> World {
    let mut world = World::new(words);
    world.list(names);
    names.iter().for_each(|name| world.probe(name, "Ready"));
    world
}

#[test]
fn capacity_comes_from_the_flags_and_the_provider_until_a_kubelet_answers() {
    let mut world = World::new(&["--cloud-provider=exec", "--node-milli-cpu=1500"]);
    world.list(&["a"]);
    assert_eq!(world.stored["a"]["status"]["allocatable"], json!({"cpu": "1500m", "memory": "3Gi"}));
    for (cpus, shown) in [("4", "4"), ("8", "4")] {
        let machine = Machine { capacity: [("cpu".into(), cpus.parse().unwrap())].into(), ..Machine::at("a") };
        world.queued.extend(world.planner.listed([("a".into(), machine)].into(), &world.mirror));
        world.settle();
        assert_eq!(world.stored["a"]["status"]["capacity"], json!({"cpu": shown, "memory": "3Gi"}));
        world.probe("a", "Ready");
    }
}

#[test]
fn a_refused_node_is_retried_a_period_apart_and_holds_up_no_other() {
    let mut world = World::new(&["--register-retry-count=2"]);
    world.put("joined", Some(json!({})));
    for tries in [1, 2, 3, 3, 3] {
        world.list(&["joined", "refused", "z"]);
        let count = |name| world.writes.iter().filter(|each| &***each == name).count();
        assert_eq!(["joined", "refused", "z"].map(count), [0, tries, 1]);
    }
    assert_eq!(world.events, ["RegistrationFailed"]);
}

#[test]
fn addresses_follow_dns_but_probes_stay_with_a_kubelet_that_answers_or_has_announced_itself() {
    let mut world = World::new(&[]);
    world.list(&["a"]);
    assert_eq!(world.addresses("a"), ["a", ""]);
    world.resolve("a", &["192.0.2.2", "192.0.2.1"]);
    assert_eq!(world.addresses("a"), ["192.0.2.1", "192.0.2.1:10250"]);
    let writes = world.writes.len();
    world.resolve("a", &["192.0.2.1", "192.0.2.2"]);
    world.elect();
    world.list(&["a"]);
    assert_eq!(world.writes.len(), writes);

    world.probe("a", "Ready");
    world.resolve("a", &["192.0.2.3"]);
    assert_eq!(world.addresses("a"), ["192.0.2.3", "192.0.2.1:10250"]);
    world.probe("a", "Silent");
    assert_eq!(world.addresses("a"), ["192.0.2.3", "192.0.2.3:10250"]);
    world.announce("a", "192.0.2.3:7");
    world.resolve("a", &["192.0.2.4"]);
    assert_eq!(world.addresses("a"), ["192.0.2.4", "192.0.2.3:7"]);
}

#[test]
fn the_kubelet_s_address_stands_in_for_a_name_that_leads_nowhere_or_to_loopback() {
    let mut world = World::new(&[]);
    world.list(&["unknown", "own"]);
    world.resolve("own", &["127.0.1.1"]);
    for name in ["unknown", "own"] {
        world.announce(name, "192.0.2.1:7");
        assert_eq!(world.addresses(name), ["192.0.2.1", "192.0.2.1:7"]);
    }
}

#[test]
fn a_deleted_node_returns_after_a_period() {
    let mut world = answering(&[], &["a"]);
    world.put("a", None);
    world.settle();
    assert_eq!(world.names(), "");
    world.list(&["a"]);
    assert_eq!(world.names(), "a");
}

#[test]
fn most_nodes_can_go_at_once_while_the_rest_answer() {
    let mut world = answering(EXEC, &["a", "b", "c", "d"]);
    ["b", "c", "d"].into_iter().for_each(|name| world.probe(name, "Silent"));
    for names in ["abcd", "abcd", "a"] {
        world.list(&["a"]);
        assert_eq!(world.names(), names);
    }
    assert_eq!(world.events, ["DeletingNode"; 3]);
}

#[test]
fn a_controller_that_is_cut_off_removes_nothing_until_witnesses_confirm() {
    let mut world = answering(EXEC, &["a", "b", "c"]);
    world.put("-", Some(json!({})));
    world.probe("-", "Ready");
    ["a", "b", "c"].into_iter().for_each(|name| world.probe(name, "Silent"));
    world.list_often(&["a"]);
    world.list_often(&[]);
    assert_eq!(world.names(), "-abc");
    world.probe("c", "Lost");
    world.list_often(&[]);
    assert_eq!(world.names(), "-ab");
}

#[test]
fn a_node_that_a_witness_reaches_is_not_silent() {
    let mut world = answering(EXEC, &["a", "b"]);
    let probed = crate::views::Node { kubelet: "192.0.2.1:1".parse().ok(), ..Default::default() };
    for (verdict, names) in [(Verdict::Reachable, "ab"), (Verdict::Braked, "a")] {
        world.edit("b", &json!({"status": {"conditions": [crate::status::silence(&probed, verdict)]}}));
        world.list_often(&["a"]);
        assert_eq!(world.names(), names);
    }
}

#[test]
fn static_nodes_are_never_removed() {
    let mut world = answering(&[], &["a", "b"]);
    world.probe("b", "Lost");
    world.list_often(&["a"]);
    assert_eq!(world.names(), "ab");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn only_own_nodes_that_stay_unlisted_and_silent_go_and_the_rest_settle(
        steps in prop::collection::vec((0..16u8, 0..4usize), 0..80),
    ) {
        const NAMES: [&str; 4] = ["a", "b", "c", "d"];
        let (mut world, mut listed) = (World::new(EXEC), BTreeSet::new());
        // For how many good lists in a row, in one term, each node has deserved to go.
        let mut deserved = [0; 4];
        for (step, index) in steps {
            let (name, before) = (NAMES[index], world.stored.clone());
            match step {
                0 | 1 => drop(listed.take(name).is_none() && listed.insert(name)),
                2 => world.probe(name, "Ready"),
                3 => world.probe(name, "Silent"),
                4 => world.probe(name, "Lost"),
                5 => world.resolve(name, &[&format!("192.0.2.{}", world.version % 3)]),
                6 => world.announce(name, &format!("192.0.2.{}:10250", world.version % 3)),
                7 if index % 2 == 0 => world.put(name, Some(json!({"metadata": {"uid": world.version.to_string()}}))),
                7 => world.put(name, Some(json!({"metadata": {"annotations": {PROVIDER_ANNOTATION: "dns"}}}))),
                8 if index == 0 => world.elect(),
                8 => world.planner.provider_failed(),
                _ => world.list(&Vec::from_iter(listed.iter().copied())),
            }
            for (name, lists) in NAMES.into_iter().zip(&mut deserved) {
                let Some(node) = world.stored.get(name).or(before.get(name)) else { continue };
                let is_own = node["metadata"]["annotations"][PROVIDER_ANNOTATION] == "exec";
                let may_go = is_own && node["status"]["conditions"][0]["status"] != "True" && step != 8;
                *lists = if !may_go || (step > 8 && listed.contains(name)) { 0 } else { *lists + usize::from(step > 8) };
                prop_assert!(world.stored.contains_key(name) || *lists >= LISTS, "{name} went after {lists} lists");
            }
        }
        NAMES.into_iter().for_each(|name| world.probe(name, "Lost"));
        let listed = Vec::from_iter(listed);
        world.list_often(&listed);
        for name in NAMES {
            let stays = |node: &Value| listed.contains(&name) || node["metadata"]["annotations"][PROVIDER_ANNOTATION] != "exec";
            prop_assert!(world.stored.get(name).map_or(!listed.contains(&name), stays), "{name}");
        }
        let writes = world.writes.len();
        world.list_often(&listed);
        world.elect();
        world.list_often(&listed);
        prop_assert_eq!(world.writes.len(), writes);
    }
}
