//! The planner against a model of the store, through caches that lag behind it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use muster_control::Update;
use muster_objects::pod::Phase;
use muster_objects::{ApiError, Labels};
use muster_proto::v1::write::Operation;
use muster_proto::v1::{Preconditions, Target, Write, set_owner};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::plan::FINISHED_KEPT;
use crate::set::REPLICATION_CONTROLLER;

mod spares;

const EVICTION_TIMEOUT: Duration = Duration::from_secs(300);
/// Two sets with one selector.
const SETS: [&str; 2] = ["a", "b"];

enum Logged {
    Pod(Key, Option<Pod>),
    Set(Key, Value),
}

#[derive(Default)]
struct Store {
    version: u64,
    pods: BTreeMap<Key, Pod>,
    sets: BTreeMap<&'static str, Value>,
    unseen: VecDeque<(u64, Logged)>,
    full: bool,
}

impl Store {
    fn put_pod(&mut self, key: Key, pod: Option<Pod>) {
        self.version += 1;
        let pod = pod.map(|pod| Pod { version: self.version, uid: format!("uid-{}", key.name).into(), ..pod });
        match &pod {
            Some(pod) => self.pods.insert(key.clone(), pod.clone()),
            None => self.pods.remove(&key),
        };
        self.unseen.push_back((self.version, Logged::Pod(key, pod)));
    }

    fn edit_set(&mut self, name: &str, edit: impl FnOnce(&mut Value)) {
        self.version += 1;
        let set = self.sets.get_mut(name).unwrap();
        edit(set);
        self.unseen.push_back((self.version, Logged::Set(Key::new("n", name), set.clone())));
    }

    fn active<'a>(&'a self, owner: &'a str) -> impl Iterator<Item = &'a Pod> {
        self.pods.values().filter(move |pod| pod.is_active() && pod.controller.as_deref() == Some(owner))
    }

    fn count(&self, owner: &str) -> usize {
        self.active(owner).map(Pod::slot).collect::<BTreeSet<_>>().len()
    }

    fn wanted(&self, owner: &str) -> usize {
        self.sets[owner]["spec"]["replicas"].as_u64().unwrap() as usize
    }

    fn find(&self, target: Option<Target>, expected: Option<Preconditions>) -> Result<(Key, Pod), ApiError> {
        let (key, version) = (Key::new("n", &target.unwrap().name), expected.unwrap().resource_version);
        let pod = self.pods.get(&key).ok_or(ApiError::not_found(PODS, &key.name))?;
        if version != 0 && version != pod.version {
            return Err(ApiError::conflict(PODS, &key.name, "changed"));
        }
        Ok((key, pod.clone()))
    }

    fn apply(&mut self, owner: &str, write: Write) -> Result<u64, ApiError> {
        match write.operation.unwrap() {
            Operation::Create(create) => {
                let name = serde_json::from_slice::<Value>(&create.json).unwrap()["metadata"]["name"].clone();
                let key = Key::new("n", name.as_str().unwrap());
                let pod: Pod = serde_json::from_slice(&create.json).unwrap();
                if pod.marks.is_spare() {
                    assert!(self.active(owner).all(|other| other.marks.covers != pod.marks.covers), "a second spare");
                } else if self.full {
                    return Err(ApiError::forbidden(PODS, &key.name, "no room"));
                }
                let created = Timestamp::from_second(self.version as i64 / 8).unwrap();
                self.put_pod(key, Some(Pod { created, ..pod }));
            }
            Operation::Patch(patch) => {
                let (key, mut pod) = self.find(patch.target, Some(Preconditions::default()))?;
                let promotion = json!({"metadata": {"uid": pod.uid, "annotations": {"muster.io/covers": null}}});
                assert_eq!(serde_json::from_slice::<Value>(&patch.json).unwrap(), promotion);
                pod.marks.covers = None;
                self.put_pod(key, Some(pod));
            }
            Operation::Delete(delete) => self.put_pod(self.find(delete.target, delete.preconditions)?.0, None),
            Operation::SetOwner(change) => {
                let (key, pod) = self.find(change.target, change.preconditions)?;
                let controller = matches!(change.change, Some(set_owner::Change::Adopt(_))).then(|| owner.into());
                self.put_pod(key, Some(Pod { controller, ..pod }));
            }
            Operation::SetStatus(status) => {
                let mut fields: serde_json::Map<_, _> = serde_json::from_slice(&status.json).unwrap();
                fields.retain(|_, value| !value.is_null());
                self.edit_set(owner, |set| set["status"] = fields.into());
            }
            other => panic!("unexpected {other:?}"),
        }
        Ok(self.version)
    }
}

struct World {
    store: Store,
    replicas: Replicas,
    pods: Cache<Pod>,
    sets: Cache<Set>,
    seen: u64,
    /// The sets that need a plan, and the version that each must see first.
    queued: Vec<Uid>,
    wrote: HashMap<Uid, u64>,
    now: Timestamp,
    /// The most replicas that a set wanted before a change that the cache may not show yet.
    most: usize,
}

fn web() -> Labels {
    Labels::from_iter([("app", "web")])
}

impl World {
    fn new(wanted: [usize; 2]) -> Self {
        let mut store = Store::default();
        for (name, replicas) in SETS.into_iter().zip(wanted) {
            let spec = json!({"replicas": replicas, "selector": web(), "template": {"metadata": {"labels": web()}, "spec": {}}});
            store.sets.insert(name, json!({"metadata": {"uid": name}, "spec": spec}));
            store.edit_set(name, |_| ());
        }
        let (replicas, now) = (Replicas::new(fastrand::Rng::with_seed(1), EVICTION_TIMEOUT), Timestamp::UNIX_EPOCH);
        let (pods, sets, queued, wrote) = Default::default();
        Self { store, replicas, pods, sets, seen: 0, queued, wrote, now, most: 0 }
    }

    fn deliver(&mut self, count: usize) {
        for _ in 0..count {
            let Some((version, logged)) = self.store.unseen.pop_front() else { return };
            self.seen = version;
            match logged {
                Logged::Pod(key, pod) => {
                    let changes = self.pods.apply(Update::Changed { changes: vec![(key, pod)], version });
                    self.replicas.pod_changed(&changes[0], self.now, &mut self.queued);
                }
                Logged::Set(key, set) => {
                    let changes = vec![(key, Some(serde_json::from_str(&set.to_string()).unwrap()))];
                    let change = self.sets.apply(Update::Changed { changes, version }).remove(0);
                    self.queued.extend(self.replicas.set_changed(&REPLICATION_CONTROLLER, change));
                }
            }
        }
    }

    /// Plans as the executor would, and gives the number of writes.
    fn plan(&mut self, name: &str) -> usize {
        let uid = Uid::from(name);
        if !self.queued.contains(&uid) || self.wrote.get(name).is_some_and(|version| *version > self.seen) {
            return 0;
        }
        self.queued.retain(|each| *each != uid);
        let plan = self.replicas.plan(name, &self.pods, self.now);
        let mut outcomes = Vec::new();
        for write in plan.writes {
            let creates = matches!(&write.operation, Some(Operation::Create(it)) if !String::from_utf8_lossy(&it.json).contains("muster.io/slot"));
            outcomes.push(Outcome { result: self.store.apply(name, write), catch_up_version: self.store.version });
            assert!(!creates || self.store.count(name) <= self.most.max(self.store.wanted(name)), "one too many");
            self.wrote.insert(uid.clone(), self.store.version);
        }
        self.replicas.applied(name, &outcomes);
        if plan.again_after.is_some() || outcomes.iter().any(|outcome| outcome.result.is_err()) {
            self.queued.push(uid);
        }
        outcomes.len()
    }

    fn turn(&mut self) -> usize {
        self.now += SignedDuration::from_mins(5);
        self.deliver(usize::MAX);
        SETS.map(|name| self.plan(name)).iter().sum()
    }

    fn edit_pod(&mut self, index: usize, edit: impl FnOnce(Pod) -> Option<Pod>) {
        if let Some((key, pod)) = self.store.pods.iter().nth(index % self.store.pods.len().max(1)) {
            self.store.put_pod(key.clone(), edit(pod.clone()));
        }
    }
}

#[test]
fn a_refused_set_says_why_once_and_then_tries_one_pod_at_a_time() {
    let mut world = World::new([20, 0]);
    world.store.full = true;
    assert_eq!([(); 4].map(|()| world.turn()), [20, 2, 1, 1]);
    let failure = &world.store.sets["a"]["status"]["conditions"][0];
    assert_eq!([&failure["reason"], &failure["message"]], ["FailedCreate", r#"pods "a-" is forbidden: no room"#]);
    let woken = |world: &World| ["n", "other"].map(|namespace| world.replicas.limits_changed(namespace).count());
    assert_eq!(woken(&world), [1, 0]);

    world.store.full = false;
    let counts = [(); 6].map(|()| (world.turn(), world.store.count("a")).1);
    assert_eq!(counts, [1, 3, 7, 15, 20, 20]);
    assert_eq!(woken(&world), [0, 0]);
    assert_eq!(world.store.sets["a"]["status"]["conditions"], Value::Null);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn stale_caches_never_cause_a_pod_too_many_and_the_sets_settle(
        wanted in [0..8usize, 0..8usize],
        steps in prop::collection::vec((0..12u8, 0..12usize), 0..120),
    ) {
        let mut world = World::new(wanted);
        for (serial, (step, number)) in steps.into_iter().enumerate() {
            match step {
                0 => world.edit_pod(number, |_| None),
                1 => world.edit_pod(number, |pod| Some(Pod { phase: Phase::Failed, ..pod })),
                2 => world.edit_pod(number, |pod| Some(Pod { deleting: true, ..pod })),
                3 => world.edit_pod(number, |pod| {
                    Some(Pod { labels: if pod.labels.is_empty() { web() } else { Labels::default() }, ..pod })
                }),
                4 => {
                    let stray = Pod { labels: web(), ..Pod::default() };
                    world.store.put_pod(Key::new("n", &format!("stray-{serial}")), Some(stray));
                }
                5 => world.store.full = number == 0,
                6..=8 => world.deliver(number),
                _ => drop(world.plan(SETS[number % 2])),
            }
        }
        world.store.full = false;
        prop_assert!((0..30).any(|_| world.turn() == 0), "the sets keep writing");
        for name in SETS {
            prop_assert_eq!(world.store.count(name), world.store.wanted(name));
            prop_assert_eq!(world.replicas.plan(name, &world.pods, world.now), Plan::default());
            let owned = world.store.pods.values().filter(|pod| !pod.deleting && pod.controller.as_deref() == Some(name));
            prop_assert!(owned.count() <= world.store.wanted(name) + FINISHED_KEPT);
        }
        prop_assert!(!world.store.pods.values().any(|pod| pod.is_adoptable() && pod.labels == web()));
    }
}
