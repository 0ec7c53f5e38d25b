//! The planner against a model of the store whose mirror lags.

use std::collections::{BTreeMap, BTreeSet};

use muster_control::{Cache, Update};
use muster_objects::network::{Ipv4Net, overlap};
use muster_objects::well_known::{CLAIM_ANNOTATION, PROVIDER_ANNOTATION};
use muster_objects::{ApiError, Key, Reason};
use muster_proto::v1::write::Operation;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::*;

/// Four blocks.
const CLUSTER: &str = "10.0.0.0/22";

struct World {
    planner: Planner,
    stored: BTreeMap<Name, Value>,
    mirror: Cache<Holder>,
    queued: BTreeSet<Name>,
    /// Planned, and not yet at the store.
    in_flight: BTreeMap<Name, Write>,
    /// At the store, and not yet in the mirror.
    unseen: BTreeSet<Name>,
    last_uid: u32,
    events: Vec<&'static str>,
}

impl World {
    fn new() -> Self {
        let (stored, mirror, queued, in_flight, unseen, last_uid, events) = Default::default();
        let planner = Planner::new(Pool::new(CLUSTER.parse().unwrap(), 24));
        Self { planner, stored, mirror, queued, in_flight, unseen, last_uid, events }
    }

    /// The store refuses what the old term still has under way.
    fn elect(&mut self) {
        let (stored, last_uid) = (std::mem::take(&mut self.stored), self.last_uid);
        *self = Self { unseen: stored.keys().cloned().collect(), stored, last_uid, ..Self::new() };
        self.catch_up();
    }

    fn create(&mut self, name: &str, mut node: Value) -> Result<u64, ApiError> {
        if self.stored.contains_key(name) {
            return Err(ApiError::already_exists(NODES, name));
        }
        self.last_uid += 1;
        node["metadata"]["uid"] = self.last_uid.to_string().into();
        self.stored.insert(name.into(), node);
        self.unseen.insert(name.into());
        Ok(1)
    }

    fn delete(&mut self, name: &str) {
        self.stored.remove(name);
        self.unseen.insert(name.into());
    }

    fn join(&mut self, name: &str, claim: &str) -> oneshot::Receiver<Result<(), ApiError>> {
        let (verdict, outcome) = oneshot::channel();
        let metadata = json!({"annotations": {CLAIM_ANNOTATION: claim}});
        let application = Application { name: name.into(), claim: claim.into(), metadata, status: json!({}), verdict };
        self.queued.insert(self.planner.apply(application));
        outcome
    }

    fn catch_up(&mut self) {
        let view = |name: &Name| self.stored.get(name).map(|node| serde_json::from_value(node.clone()).unwrap());
        let changes =
            std::mem::take(&mut self.unseen).iter().map(|name| (Key::cluster_wide(name), view(name))).collect();
        for change in self.mirror.apply(Update::Changed { changes, version: 1 }) {
            self.queued.insert(self.planner.changed(change));
        }
    }

    fn plan(&mut self) {
        self.queued.extend(self.planner.wake().into_iter().flatten());
        for name in std::mem::take(&mut self.queued) {
            if self.in_flight.contains_key(&name) || self.unseen.contains(&name) {
                self.queued.insert(name);
            } else if let Some(write) = self.planner.plan(&name, &self.mirror).pop() {
                self.in_flight.insert(name, write);
            }
        }
    }

    fn write(&mut self, name: &Name) {
        let Some(write) = self.in_flight.remove(name) else { return };
        let parse = |json: &[u8]| serde_json::from_slice::<Value>(json).unwrap();
        let result = match write.operation.unwrap() {
            Operation::Create(create) => self.create(name, parse(&create.json)),
            Operation::Patch(patch) => {
                let patch = parse(&patch.json);
                let spec = patch.get("spec").or(self.stored.get(name).map(|node| &node["spec"])).cloned();
                let edited = self.edit(name, &patch["metadata"]["uid"], "spec", &spec.unwrap_or_default());
                if let (Ok(_), Some(claim)) = (&edited, patch["metadata"]["annotations"].get(CLAIM_ANNOTATION)) {
                    self.stored.get_mut(name).unwrap()["metadata"]["annotations"][CLAIM_ANNOTATION] = claim.clone();
                }
                edited
            }
            Operation::SetStatus(status) => {
                self.edit(name, &status.preconditions.unwrap().uid.into(), "status", &parse(&status.json))
            }
            other => panic!("{other:?}"),
        };
        let event = self.planner.applied(name, &[Outcome { result, catch_up_version: 1 }]);
        self.events.extend(event.map(|event| event.reason));
        self.queued.insert(name.clone());
    }

    fn edit(&mut self, name: &Name, uid: &Value, part: &str, content: &Value) -> Result<u64, ApiError> {
        let node = self.stored.get_mut(name).filter(|node| node["metadata"]["uid"] == *uid);
        node.ok_or_else(|| ApiError::not_found(NODES, name))?[part] = content.clone();
        self.unseen.insert(name.clone());
        Ok(1)
    }

    fn settle(&mut self) {
        for _ in 0..8 {
            self.in_flight.keys().cloned().collect::<Vec<_>>().iter().for_each(|name| self.write(name));
            self.catch_up();
            self.plan();
        }
        assert!(self.in_flight.is_empty() && self.queued.is_empty(), "it never settles");
    }

    fn ranges(&self) -> Vec<Ipv4Net> {
        self.stored.values().filter_map(|node| node["spec"]["podCIDRs"][0].as_str()?.parse().ok()).collect()
    }

    fn range_of(&self, name: &str) -> &Value {
        &self.stored[name]["spec"]["podCIDR"]
    }
}

#[test]
fn a_node_waits_with_one_complaint_until_a_range_is_freed() {
    let mut world = World::new();
    world.create("own", json!({"spec": {"podCIDRs": ["10.0.0.0/23"]}})).unwrap();
    world.create("small", json!({"spec": {"podCIDRs": ["10.0.2.128/25"]}})).unwrap();
    world.create("outside", json!({"spec": {"podCIDRs": ["10.1.0.0/24"]}})).unwrap();
    world.create("simulated", json!({"metadata": {"annotations": {"muster.io/simulated": "true"}}})).unwrap();
    ["a", "b"].into_iter().for_each(|name| drop(world.create(name, json!({}))));
    world.settle();
    assert_eq!([world.range_of("a"), world.range_of("b")], [&json!("10.0.3.0/24"), &Value::Null]);
    assert_eq!(world.events, ["CIDRNotAvailable"]);

    world.delete("small");
    world.settle();
    assert_eq!([world.range_of("b"), world.range_of("simulated")], [&json!("10.0.2.0/24"), &Value::Null]);
    assert_eq!(world.stored["b"]["status"], json!({}));
}

#[test]
fn a_freed_range_rests_while_there_are_others() {
    let mut world = World::new();
    world.create("a", json!({})).unwrap();
    world.settle();
    world.delete("a");
    world.create("b", json!({})).unwrap();
    world.settle();
    assert_eq!(world.range_of("b"), "10.0.1.0/24");
}

#[test]
fn of_two_machines_that_want_a_name_one_gets_it_and_can_ask_again() {
    let mut world = World::new();
    let racing = [world.join("a", "first"), world.join("a", "second")];
    world.settle();
    world.elect();
    let again = [world.join("a", "first"), world.join("a", "second")];
    world.settle();
    for verdicts in [racing, again] {
        let reasons = verdicts.map(|mut verdict| verdict.try_recv().unwrap().map_err(|error| error.reason));
        assert_eq!(reasons, [Ok(()), Err(Reason::AlreadyExists)]);
    }
}

#[test]
fn a_machine_for_which_there_is_no_range_gets_no_node() {
    let mut world = World::new();
    let mut verdicts = ["a", "b", "c", "d", "e"].map(|name| world.join(name, name));
    world.settle();
    assert!(verdicts[4].try_recv().unwrap().unwrap_err().message.contains("10.0.0.0/22 is exhausted"));
    assert_eq!((world.stored.len(), world.ranges().len()), (4, 4));
}

fn provided() -> Value {
    json!({"metadata": {"annotations": {PROVIDER_ANNOTATION: "exec"}}})
}

#[test]
fn a_provided_node_goes_to_the_first_machine_unless_a_kubelet_has_answered_for_it() {
    let mut world = World::new();
    let mut answered = provided();
    answered["status"] = json!({"conditions": [{"type": "Ready", "status": "Unknown", "reason": "NodeStatusUnknown"}]});
    for (name, node) in [("answered", answered), ("plain", json!({})), ("vacant", provided())] {
        world.create(name, node).unwrap();
    }
    world.catch_up();
    let asked = [("vacant", "first"), ("vacant", "second"), ("answered", "third"), ("plain", "fourth")];
    let verdicts = asked.map(|(name, claim)| world.join(name, claim));
    world.settle();
    let reasons = verdicts.map(|mut verdict| verdict.try_recv().unwrap().map_err(|error| error.reason));
    assert_eq!(reasons, [Ok(()), Err(Reason::AlreadyExists), Err(Reason::AlreadyExists), Err(Reason::AlreadyExists)]);
    assert_eq!(world.ranges().len(), 3);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_range_is_handed_out_twice_and_none_is_lost(steps in prop::collection::vec((0..12u8, 0..7u8), 0..120)) {
        let (mut world, mut verdicts) = (World::new(), Vec::new());
        for (step, number) in steps {
            let name = Name::from(number.to_string());
            match step {
                0 => drop(world.create(&name, json!({}))),
                1 => drop(world.create(&name, provided())),
                2 => verdicts.push(world.join(&name, &name)),
                3 => world.delete(&name),
                4 if number == 0 => world.elect(),
                4..=6 => world.plan(),
                7 => world.catch_up(),
                _ => world.write(&name),
            }
            let ranges = world.ranges();
            prop_assert!(ranges.iter().all(|one| ranges.iter().filter(|other| overlap(*one, **other)).count() == 1));
        }
        world.settle();
        prop_assert_eq!(world.ranges().len(), world.stored.len().min(4));
        prop_assert!(verdicts.iter_mut().all(|each| each.try_recv() != Err(oneshot::error::TryRecvError::Empty)));
    }
}
