//! The pods that are bound to a node: which were admitted, and which have a worker. It does no I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use muster_objects::pod::Phase;
use muster_objects::{Key, Resources};
use muster_proto::v1::Object;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use super::Bound;
use crate::machine::thresholds::Pressure;
use crate::pod::admission::{Claim, Ledger, objection_under};
use crate::pod::plan::Bar;
use crate::runtime::Uid;

/// One version of a pod, with just enough read from it to admit it.
pub struct Entry {
    pub json: Bytes,
    pub version: u64,
    pub uid: Uid,
    /// The static pod that it stands for, if it is a mirror.
    pub mirror_of: Option<Uid>,
    created: Timestamp,
    is_finished: bool,
    /// A kubelet has reported on it, so it was admitted before.
    has_started: bool,
    /// The trace context of the write that made it.
    pub traceparent: Option<Arc<str>>,
}

impl Entry {
    pub fn read(object: &Object) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Pod {
            metadata: Metadata,
            #[serde(default)]
            status: Status,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Metadata {
            uid: Uid,
            creation_timestamp: Timestamp,
            #[serde(default)]
            annotations: Annotations,
        }
        #[derive(Default, Deserialize)]
        struct Annotations {
            #[serde(rename = "kubernetes.io/config.mirror")]
            mirror: Option<Uid>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Status {
            phase: Phase,
            start_time: Option<IgnoredAny>,
        }
        let Pod { metadata, status } = serde_json::from_slice(&object.json)?;
        if metadata.uid.is_empty() || metadata.uid.contains(['/', '.']) {
            return Err(serde::de::Error::custom("metadata.uid cannot name a folder"));
        }
        Ok(Self {
            json: Bytes::copy_from_slice(&object.json),
            version: object.resource_version,
            uid: metadata.uid,
            mirror_of: metadata.annotations.mirror,
            created: metadata.creation_timestamp,
            is_finished: status.phase.is_finished(),
            has_started: status.start_time.is_some(),
            traceparent: None,
        })
    }

    /// For a pod that is known to have run here, whatever its status says.
    pub fn admitted(self) -> Self {
        Self { has_started: true, ..self }
    }
}

/// Where the roster's pods come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Nowhere,
    /// They may be out of date.
    Checkpoint,
    Store,
}

/// What a worker needs to know of its pod's object.
pub struct Wanted {
    pub json: Bytes,
    pub version: u64,
    pub source: Source,
    /// Its version is then that of its mirror, or 0 while it has none.
    pub is_static: bool,
    /// How many lists the store has sent.
    pub lists: u64,
    pub rejection: Option<Bar>,
    /// When an evicted pod runs out of grace.
    pub kill_at: Option<Timestamp>,
    pub traceparent: Option<Arc<str>>,
}

#[derive(Default)]
struct Slot {
    /// Unset once the object is gone.
    version: Option<u64>,
    /// Unset too for a settled pod on a node that keeps no objects.
    json: Option<Bytes>,
    /// Set while the pod takes room.
    claim: Option<Box<Claim>>,
    rejection: Option<Box<Bar>>,
    /// Of the latest change, until the pod has settled.
    traceparent: Option<Arc<str>>,
    worker: Option<(Arc<Notify>, AbortHandle)>,
    /// Something has happened since the worker last looked.
    has_news: bool,
}

pub struct Roster {
    slots: HashMap<Uid, Slot>,
    names: HashMap<Key, Uid>,
    /// No list from the store has these, or takes them away.
    static_names: HashMap<Key, Uid>,
    ledger: Ledger,
    pressures: BTreeSet<Pressure>,
    /// When each evicted pod runs out of grace.
    evicted: HashMap<Uid, Timestamp>,
    /// Where pods can end by themselves, their objects are needed even while the store is away.
    keeps_objects: bool,
    is_halted: bool,
    source: Source,
    lists: u64,
    /// It has seen every change up to this version.
    pub version: u64,
}

impl Roster {
    pub fn new(keeps_objects: bool) -> Self {
        Self {
            slots: HashMap::new(),
            names: HashMap::new(),
            static_names: HashMap::new(),
            ledger: Ledger::default(),
            pressures: BTreeSet::new(),
            evicted: HashMap::new(),
            keeps_objects,
            is_halted: false,
            source: Source::Nowhere,
            lists: 0,
            version: 0,
        }
    }

    pub fn source(&self) -> Source {
        self.source
    }

    /// Takes the saved pods, unless the store has answered, and gives them.
    pub fn resume(&mut self, objects: BTreeMap<Key, Entry>, allocatable: &Resources) -> Vec<Uid> {
        if self.source != Source::Nowhere {
            return Vec::new();
        }
        (self.source, self.version) = (Source::Checkpoint, objects.values().map(|pod| pod.version).max().unwrap_or(0));
        self.take_all(objects, allocatable)
    }

    /// Takes the store's whole list, and gives the pods that changed or that may have been waiting for the store.
    pub fn replace(&mut self, objects: BTreeMap<Key, Entry>, allocatable: &Resources) -> Vec<Uid> {
        let was_saved = std::mem::replace(&mut self.source, Source::Store) == Source::Checkpoint;
        self.lists = self.lists.wrapping_add(1);
        let mut due = self.take_all(objects, allocatable);
        due.extend(
            self.slots.iter().filter(|(_, slot)| was_saved || slot.worker.is_some()).map(|(uid, _)| uid.clone()),
        );
        due
    }

    /// Those that have started come first, then the oldest.
    fn take_all(&mut self, objects: BTreeMap<Key, Entry>, allocatable: &Resources) -> Vec<Uid> {
        let is_gone = |(key, uid): &(&Key, &Uid)| objects.get(key).is_none_or(|entry| entry.uid != **uid);
        let mut changes: Vec<_> = self.names.iter().filter(is_gone).map(|(key, _)| (key.clone(), None)).collect();
        changes.extend(objects.into_iter().map(|(key, entry)| (key, Some(entry))));
        changes.sort_by_key(|(_, entry)| {
            entry.as_ref().map(|entry| (!entry.is_finished, !entry.has_started, entry.created))
        });
        self.change(changes, allocatable)
    }

    /// Takes changes in order, and gives the pods that changed.
    pub fn change(&mut self, changes: Vec<(Key, Option<Entry>)>, allocatable: &Resources) -> Vec<Uid> {
        let mut changed = Vec::new();
        for (key, entry) in changes {
            if self.names.get(&key) != entry.as_ref().map(|entry| &entry.uid) {
                changed.extend(self.remove(&key));
            }
            changed.extend(entry.and_then(|entry| self.put(key, entry, allocatable)));
        }
        changed
    }

    /// Takes all the static pods, which are never refused for lack of room, and gives those that changed.
    pub fn replace_static(&mut self, pods: Vec<(Key, Entry)>, allocatable: &Resources) -> Vec<Uid> {
        let names = pods.iter().map(|(key, entry)| (key.clone(), entry.uid.clone())).collect();
        let mut changed = Vec::new();
        for (key, uid) in std::mem::replace(&mut self.static_names, names) {
            if self.static_names.get(&key) != Some(&uid) {
                changed.extend(self.vacate(uid));
            }
        }
        for (_, entry) in pods {
            if let Some(slot) = self.slots.get_mut(&entry.uid).filter(|slot| slot.json.as_ref() != Some(&entry.json)) {
                // Its version does not tell of every change.
                slot.version = None;
            }
            changed.extend(self.fill(entry.uid.clone(), entry.admitted(), allocatable));
        }
        changed
    }

    fn remove(&mut self, key: &Key) -> Option<Uid> {
        let uid = self.names.remove(key)?;
        self.vacate(uid)
    }

    fn vacate(&mut self, uid: Uid) -> Option<Uid> {
        self.evicted.remove(&uid);
        let slot = self.slots.get_mut(&uid)?;
        (slot.version, slot.json) = (None, None);
        slot.claim.take().inspect(|claim| self.ledger.give_back(claim));
        Some(uid)
    }

    fn put(&mut self, key: Key, entry: Entry, allocatable: &Resources) -> Option<Uid> {
        let uid = self.names.entry(key).or_insert_with(|| entry.uid.clone()).clone();
        self.fill(uid, entry, allocatable)
    }

    /// Room is counted by the stored objects alone, as the scheduler counts it, so that the two agree.
    fn fill(&mut self, uid: Uid, entry: Entry, allocatable: &Resources) -> Option<Uid> {
        let slot = self.slots.entry(uid.clone()).or_default();
        if slot.version.replace(entry.version) == Some(entry.version) {
            return None;
        }
        if entry.is_finished {
            slot.claim.take().inspect(|claim| self.ledger.give_back(claim));
        } else if slot.claim.is_none() && slot.rejection.is_none() {
            // The worker reports an object that cannot be read.
            let claim = Claim::of(&entry.json).unwrap_or_default();
            let objection =
                objection_under(&self.pressures, &entry.json).or_else(|| self.ledger.objection(&claim, allocatable));
            slot.rejection = objection.filter(|_| !entry.has_started).map(Box::new);
            if slot.rejection.is_none() {
                self.ledger.take(&claim);
                slot.claim = Some(Box::new(claim));
            }
        }
        (slot.json, slot.traceparent) = (Some(entry.json), entry.traceparent);
        Some(uid)
    }

    /// Says whether the pod was unknown, and is now down for removal.
    pub fn add_orphan(&mut self, uid: &Uid) -> bool {
        !self.slots.contains_key(uid) && self.slots.insert(uid.clone(), Slot::default()).is_none()
    }

    pub fn uids(&self) -> Vec<Uid> {
        self.slots.keys().cloned().collect()
    }

    /// The pods that are not settled.
    pub fn busy(&self) -> Vec<Uid> {
        self.slots.iter().filter(|(_, slot)| slot.worker.is_some()).map(|(uid, _)| uid.clone()).collect()
    }

    /// Each pod that takes room, with its version and its object, in order.
    pub fn unfinished(&self) -> Vec<(Key, u64, Bytes)> {
        let pods = self.names.iter().filter_map(|(key, uid)| {
            let slot = self.slots.get(uid).filter(|slot| slot.claim.is_some())?;
            Some((key.clone(), slot.version?, slot.json.clone()?))
        });
        let mut pods: Vec<_> = pods.collect();
        pods.sort();
        pods
    }

    pub fn set_pressures(&mut self, pressures: BTreeSet<Pressure>) {
        self.pressures = pressures;
    }

    /// A pod that has finished meanwhile keeps its own ending.
    pub fn evict(&mut self, uid: &Uid, bar: Bar, kill_at: Timestamp) {
        if let Some(slot) = self.slots.get_mut(uid).filter(|slot| slot.claim.is_some()) {
            slot.rejection.get_or_insert(Box::new(bar));
            self.evicted.insert(uid.clone(), kill_at);
        }
    }

    /// It takes room, or is gone and still being cleared away.
    pub fn may_run(&self, uid: &Uid) -> bool {
        self.slots.get(uid).is_some_and(|slot| slot.claim.is_some() || slot.version.is_none())
    }

    /// Every pod that has an object, in order. Unset on a node that keeps no objects.
    pub fn bound(&self) -> Option<Vec<Bound>> {
        let pods =
            self.keeps_objects.then_some(&self.names)?.iter().chain(&self.static_names).filter_map(|(key, uid)| {
                let slot = self.slots.get(uid)?;
                let (json, is_finished) = (slot.json.clone()?, slot.claim.is_none());
                Some(Bound { key: key.clone(), uid: uid.clone(), json, is_finished })
            });
        let mut pods: Vec<_> = pods.collect();
        pods.sort_by(|one, other| one.key.cmp(&other.key));
        Some(pods)
    }

    pub fn find(&self, key: &Key) -> Option<(Uid, Option<Bytes>)> {
        let (uid, slot) = self.slots.get_key_value(self.names.get(key).or(self.static_names.get(key))?)?;
        Some((uid.clone(), slot.json.clone()))
    }

    /// Rings the bell of the pod's worker, which `spawn` starts if there is none.
    pub fn wake(&mut self, uid: &Uid, spawn: impl FnOnce(Arc<Notify>) -> AbortHandle) {
        let has_work = |slot: &&mut Slot| !self.is_halted && (slot.json.is_some() || slot.version.is_none());
        let Some(slot) = self.slots.get_mut(uid).filter(has_work) else { return };
        slot.has_news = true;
        match &slot.worker {
            Some((bell, _)) => bell.notify_one(),
            None => {
                let bell = Arc::new(Notify::new());
                slot.worker = Some((bell.clone(), spawn(bell)));
            }
        }
    }

    /// Unset if the object is gone.
    pub fn take_news(&mut self, uid: &Uid) -> Option<Wanted> {
        let slot = self.slots.get_mut(uid)?;
        slot.has_news = false;
        Some(Wanted {
            json: slot.json.clone()?,
            version: slot.version?,
            source: self.source,
            is_static: self.static_names.values().any(|each| each == uid),
            lists: self.lists,
            rejection: slot.rejection.as_deref().cloned(),
            kill_at: self.evicted.get(uid).copied(),
            traceparent: slot.traceparent.clone(),
        })
    }

    /// Lets a worker end, unless there is news for it.
    pub fn retire(&mut self, uid: &Uid) -> bool {
        match self.slots.get_mut(uid) {
            Some(slot) if slot.has_news => return false,
            Some(slot) if slot.version.is_some() => {
                (slot.worker, slot.traceparent) = (None, None);
                slot.json.take_if(|_| !self.keeps_objects);
            }
            _ => drop(self.slots.remove(uid)),
        }
        true
    }

    /// Ends every worker, for good.
    pub fn halt(&mut self) {
        self.is_halted = true;
        self.slots.values_mut().filter_map(|slot| slot.worker.take()).for_each(|(_, worker)| worker.abort());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(name: &str, uid: &str, version: u64, status: Value) -> (Key, Entry) {
        let metadata = json!({"uid": uid, "creationTimestamp": "2026-01-01T00:00:00Z"});
        let json = json!({"metadata": metadata, "spec": {"containers": [{}]}, "status": status}).to_string().into();
        (Key::new("shop", name), Entry::read(&Object { json, resource_version: version }).unwrap())
    }

    fn list<const N: usize>(roster: &mut Roster, pods: [(Key, Entry); N]) -> Vec<Uid> {
        roster.replace(pods.into(), &serde_json::from_value(json!({"pods": "1"})).unwrap())
    }

    fn is_rejected(roster: &mut Roster, uid: &str) -> bool {
        roster.take_news(&uid.into()).unwrap().rejection.is_some()
    }

    #[test]
    fn after_a_restart_the_pod_that_was_running_keeps_its_place() {
        let mut roster = Roster::new(true);
        list(
            &mut roster,
            [pod("a", "new", 2, json!({})), pod("b", "old", 1, json!({"startTime": "2026-01-01T00:00:01Z"}))],
        );
        assert_eq!((is_rejected(&mut roster, "new"), is_rejected(&mut roster, "old")), (true, false));
    }

    #[test]
    fn finished_and_replaced_pods_give_their_room_back() {
        let mut roster = Roster::new(true);
        list(&mut roster, [pod("b", "first", 1, json!({}))]);
        assert_eq!(list(&mut roster, [pod("b", "second", 2, json!({}))]), ["first".into(), "second".into()]);
        assert!(roster.take_news(&"first".into()).is_none() && !is_rejected(&mut roster, "second"));
        list(&mut roster, [pod("a", "third", 4, json!({})), pod("b", "second", 3, json!({"phase": "Failed"}))]);
        assert!(!is_rejected(&mut roster, "third"));
    }

    #[test]
    fn saved_pods_yield_to_the_store_and_are_all_woken_by_it() {
        let (mut roster, saved) = (Roster::new(true), || [pod("a", "same", 4, json!({}))]);
        let room = serde_json::from_value(json!({"pods": "1"})).unwrap();
        assert_eq!((roster.resume(saved().into(), &room), roster.version), (vec!["same".into()], 4));
        assert_eq!(list(&mut roster, saved()), ["same".into()]);
        list(&mut roster, [pod("a", "same", 5, json!({"phase": "Succeeded"}))]);
        assert_eq!((roster.resume(saved().into(), &room), roster.unfinished()), (vec![], vec![]));
    }

    #[test]
    fn a_new_list_wakes_no_pod_that_has_not_changed() {
        let mut roster = Roster::new(false);
        list(&mut roster, [pod("a", "same", 1, json!({}))]);
        assert_eq!(list(&mut roster, [pod("a", "same", 1, json!({}))]), []);
    }
}
