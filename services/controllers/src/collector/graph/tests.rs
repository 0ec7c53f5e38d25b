//! The collector against a model of the store, through mirrors that lag behind it and each other.

use std::collections::{BTreeSet, VecDeque};

use muster_objects::well_known::REPLICATION_CONTROLLERS;
use muster_proto::v1::set_owner;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::*;

fn kind(resource: &str) -> KindId {
    KindId::of(resource).unwrap()
}

fn built_in() -> impl Iterator<Item = KindId> {
    KindId::built_in().map(|(id, _)| id)
}

fn pod(name: &str) -> ObjectId {
    (kind(PODS), Key::new("n", name))
}

fn controller(name: &str) -> ObjectId {
    (kind(REPLICATION_CONTROLLERS), Key::new("n", name))
}

fn namespace() -> ObjectId {
    (kind(NAMESPACES), Key::cluster_wide("n"))
}

struct World {
    graph: Graph,
    version: u64,
    stored: BTreeMap<ObjectId, Object>,
    unseen: BTreeMap<KindId, VecDeque<(u64, Key, Option<Object>)>>,
    queued: BTreeSet<ObjectId>,
    removed: Vec<ObjectId>,
}

impl World {
    fn new() -> Self {
        let (version, stored, unseen, queued, removed) = Default::default();
        Self { graph: Graph::new(), version, stored, unseen, queued, removed }
    }

    fn put(&mut self, id: &ObjectId, mut object: Object) {
        self.version += 1;
        object.version = self.version;
        let has_contents = *id == namespace() && self.stored.len() > 1;
        let object = Some(object).filter(|object| !object.deleting || !object.finalizers.is_empty() || has_contents);
        match &object {
            Some(object) => drop(self.stored.insert(id.clone(), object.clone())),
            None => self.removed.extend(self.stored.remove(id).map(|_| id.clone())),
        }
        self.unseen.entry(id.0).or_default().push_back((self.version, id.1.clone(), object));
    }

    fn create(&mut self, id: &ObjectId, owners: &[ObjectId]) {
        let owners = owners.iter().map(|owner| Owner {
            kind: owner.0,
            name: (*owner.1.name).into(),
            uid: self.stored[owner].uid.clone(),
            blocked: true,
        });
        let uid = self.stored.get(id).map_or(self.version.to_string().into(), |object| object.uid.clone());
        self.put(id, Object { uid, owners: owners.collect(), ..Object::default() });
    }

    fn delete(&mut self, id: &ObjectId, cascade: Option<Cascade>) {
        let finalizers = cascade.map(|cascade| cascade.finalizer().into()).into_iter().collect();
        self.put(id, Object { deleting: true, finalizers, ..self.stored[id].clone() });
    }

    fn apply(&mut self, id: &ObjectId, write: Write) -> Option<()> {
        let object = self.stored.get(id)?.clone();
        let holds = |expected: Option<Preconditions>| {
            expected.filter(|it| it.uid == *object.uid && [0, object.version].contains(&it.resource_version))
        };
        match write.operation.unwrap() {
            Operation::Delete(delete) => {
                let cascade = (delete.propagation() == Propagation::Foreground).then_some(Cascade::Foreground);
                holds(delete.preconditions)?;
                self.delete(id, cascade.or(object.cascade()));
            }
            Operation::SetOwner(change) => {
                holds(change.preconditions)?;
                let Some(set_owner::Change::ReleaseUid(uid)) = change.change else { panic!("an adoption") };
                let owners = object.owners.iter().filter(|owner| *owner.uid != uid).cloned().collect();
                self.put(id, Object { owners, ..object });
            }
            Operation::Patch(patch) => {
                let mut metadata = serde_json::from_slice::<Value>(&patch.json).unwrap()["metadata"].take();
                (metadata["resourceVersion"].as_str()?.parse() == Ok(object.version)).then_some(())?;
                self.put(
                    id,
                    Object { finalizers: serde_json::from_value(metadata["finalizers"].take()).unwrap(), ..object },
                );
            }
            other => panic!("unexpected {other:?}"),
        }
        Some(())
    }

    /// One change or, if there is none, the store's confirmation where that is asked for.
    fn deliver(&mut self, kind: KindId) -> bool {
        let woken = match self.unseen.entry(kind).or_default().pop_front() {
            Some((version, key, object)) => {
                self.graph.update(kind, Update::Changed { changes: vec![(key, object)], version })
            }
            None if self.graph.lagging().any(|(id, _)| id == kind) => self.graph.confirm(kind, self.version),
            None => return false,
        };
        self.queued.extend(woken);
        true
    }

    fn plan(&mut self) {
        for id in std::mem::take(&mut self.queued) {
            for write in self.graph.plan(&id) {
                if self.apply(&id, write).is_none() {
                    self.queued.insert(id.clone());
                }
            }
        }
    }

    fn settle_only(&mut self, kinds: &[KindId]) {
        for _ in 0..1000 {
            self.plan();
            if kinds.iter().filter(|kind| self.deliver(**kind)).count() == 0 {
                return;
            }
        }
        panic!("the collector never rests");
    }

    fn settle(&mut self) {
        self.settle_only(&Vec::from_iter(built_in()));
    }
}

#[test]
fn an_owner_that_its_mirror_has_yet_to_show_is_not_taken_for_gone() {
    let mut world = World::new();
    world.create(&controller("web"), &[]);
    world.create(&pod("a"), &[controller("web")]);
    world.settle_only(&[kind(PODS)]);
    world.settle();
    assert_eq!(world.removed, []);
}

#[test]
fn orphaning_waits_for_dependents_that_their_mirror_has_yet_to_show() {
    let mut world = World::new();
    world.create(&controller("web"), &[]);
    world.create(&pod("a"), &[controller("web")]);
    world.delete(&controller("web"), Some(Cascade::Orphan));
    world.settle_only(&Vec::from_iter(built_in().filter(|id| *id != kind(PODS))));
    world.settle();
    assert_eq!((world.removed, world.stored[&pod("a")].owners.len()), (vec![controller("web")], 0));
}

#[test]
fn a_foreground_deletion_works_upwards_and_gets_out_of_a_cycle() {
    for cyclic in [false, true] {
        let mut world = World::new();
        world.create(&controller("top"), &[]);
        world.create(&controller("middle"), &[controller("top")]);
        world.create(&pod("a"), &[controller("middle")]);
        world.create(&controller("top"), Vec::from_iter(cyclic.then(|| pod("a"))).as_slice());
        world.settle();
        world.delete(&controller("top"), Some(Cascade::Foreground));
        world.settle();
        assert_eq!(world.removed, [pod("a"), controller("middle"), controller("top")]);
    }
}

#[test]
fn an_owner_that_cannot_be_looked_up_counts_as_present() {
    for (id, api_version, kind) in
        [(pod("a"), "example.com/v1", "Pod"), (namespace(), "v1", "Pod"), (pod("a"), "v1", "X")]
    {
        let owners = json!([{"apiVersion": api_version, "kind": kind, "name": "x", "uid": "x"}]);
        let object = json!({"metadata": {"namespace": *id.1.namespace, "ownerReferences": owners}});
        let mut world = World::new();
        world.put(&id, serde_json::from_value(object).unwrap());
        world.settle();
        assert_eq!(world.removed, []);
    }
}

#[test]
fn a_namespace_is_emptied_and_its_successor_is_left_alone() {
    let mut world = World::new();
    [namespace(), pod("old"), controller("old")].iter().for_each(|id| world.create(id, &[]));
    world.delete(&namespace(), None);
    world.deliver(kind(NAMESPACES));
    world.deliver(kind(NAMESPACES));
    world.settle_only(&[kind(PODS), kind(REPLICATION_CONTROLLERS)]);
    assert_eq!(world.removed, [pod("old"), controller("old"), namespace()]);

    [namespace(), pod("new")].iter().for_each(|id| world.create(id, &[]));
    world.settle_only(&[kind(PODS)]);
    world.settle();
    assert_eq!(world.stored.len(), 2);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_pod_survives_just_if_an_owner_stays_or_orphans_it(
        steps in prop::collection::vec((0..12u8, 0..16usize), 0..100),
    ) {
        let (mut world, kinds) = (World::new(), Vec::from_iter(built_in()));
        let (mut alive, mut orphaning, mut pods) = (Vec::new(), Vec::new(), Vec::new());
        for (serial, (step, number)) in steps.into_iter().enumerate() {
            let name = serial.to_string();
            match step {
                0 => {
                    alive.push(controller(&name));
                    world.create(&controller(&name), &[]);
                }
                1 | 2 if !alive.is_empty() => {
                    let owners = Vec::from_iter(BTreeSet::from([number, number / 4].map(|it| alive[it % alive.len()].clone())));
                    world.create(&pod(&name), &owners);
                    pods.push((pod(&name), owners));
                }
                3 if !alive.is_empty() => {
                    let owner = alive.remove(number % alive.len());
                    let cascade = [None, Some(Cascade::Orphan), Some(Cascade::Foreground)][serial % 3];
                    world.delete(&owner, cascade);
                    orphaning.extend((cascade == Some(Cascade::Orphan)).then_some(owner));
                }
                4..=9 => drop(world.deliver(kinds[number % kinds.len()])),
                _ => world.plan(),
            }
        }
        world.settle();
        for (pod, owners) in pods {
            let living = owners.iter().filter(|owner| alive.contains(owner)).count();
            let left = world.stored.get(&pod).map(|pod| pod.owners.len());
            if living > 0 {
                prop_assert_eq!(left, Some(living));
            } else if owners.iter().all(|owner| orphaning.contains(owner)) {
                prop_assert_eq!(left, Some(0));
            } else if !owners.iter().any(|owner| orphaning.contains(owner)) {
                prop_assert_eq!(left, None);
            }
        }
        for (id, object) in world.stored {
            prop_assert!(!object.deleting && world.graph.plan(&id).is_empty());
        }
    }
}
