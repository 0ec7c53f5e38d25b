//! Who owns whom and which namespaces are ending, and the plan for each object. It does no I/O.

mod definitions;
mod tracking;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use muster_control::{Cache, Change, Index, Update, writes};
use muster_objects::Key;
use muster_objects::well_known::{CUSTOM_RESOURCE_DEFINITIONS, NAMESPACES, PODS};
use muster_proto::v1::write::Operation;
use muster_proto::v1::{DeleteRequest, Preconditions, Propagation, Target, Write};
use serde_json::json;

use self::definitions::Definitions;
use super::horizon::Horizon;
use super::object::{Cascade, KindId, Object, ObjectId, Owner};

#[derive(Default)]
struct Table {
    resource: Arc<str>,
    objects: Cache<Object>,
    horizon: Horizon,
}

/// What has become of one owner.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    /// Not in its mirror, which may be behind.
    Unconfirmed,
    Present,
    Ending(Cascade),
    Gone,
}

pub struct Graph {
    tables: BTreeMap<KindId, Table>,
    /// By their owner's UID, those that block its deletion first.
    dependents: Index<Box<str>, (Reverse<bool>, ObjectId)>,
    terminating: HashSet<Arc<str>>,
    namespaces: Option<KindId>,
    definitions: Definitions,
}

impl Graph {
    pub fn new() -> Self {
        let table = |resource: &str| Table { resource: resource.into(), ..Table::default() };
        Self {
            tables: KindId::built_in().map(|(id, kind)| (id, table(kind.resource))).collect(),
            dependents: Index::default(),
            terminating: HashSet::new(),
            namespaces: KindId::of(NAMESPACES),
            definitions: Definitions::new(KindId::of(CUSTOM_RESOURCE_DEFINITIONS)),
        }
    }

    pub fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        self.tables.values().map(|table| (&*table.resource, table.objects.version()))
    }

    /// The kinds to mirror, with their resources. They change with the definitions.
    pub fn kinds(&self) -> impl Iterator<Item = (KindId, &str)> {
        self.tables.iter().map(|(id, table)| (*id, &*table.resource))
    }

    /// `None` for a kind whose definition has gone.
    pub fn resource(&self, kind: KindId) -> Option<&str> {
        self.tables.get(&kind).map(|table| &*table.resource)
    }

    /// The mirrors that some plan waits for, each with the version that it is known to cover.
    pub fn lagging(&self) -> impl Iterator<Item = (KindId, u64)> {
        self.tables.iter().filter_map(|(id, table)| Some((*id, table.horizon.holding_up()?)))
    }

    /// Takes the store's word that a mirror has missed nothing up to `version`.
    pub fn confirm(&mut self, kind: KindId, version: u64) -> Vec<ObjectId> {
        let mut woken = Vec::new();
        if let Some(table) = self.tables.get_mut(&kind) {
            table.horizon.advance(version, &mut woken);
        }
        woken
    }

    /// Gives the objects that need a plan.
    pub fn update(&mut self, kind: KindId, mut update: Update<Object>) -> Vec<ObjectId> {
        self.definitions.resolve_all(&mut update);
        let Some(Table { objects, .. }) = self.tables.get_mut(&kind) else { return Vec::new() };
        let (changes, version) = (objects.apply(update), objects.version().unwrap_or(0));
        let mut woken = self.confirm(kind, version);
        for Change { key, old, new } in changes {
            let (id, old, new) = ((kind, key), old.as_deref(), new.as_deref());
            self.follow_ownership(&id, old, new, &mut woken);
            woken.extend(tracking::is_concerned(old, new).then(|| id.clone()));
            self.follow_namespaces(&id, old, new, &mut woken);
            self.follow_definitions(&id, old, new, &mut woken);
        }
        woken
    }

    fn follow_ownership(
        &mut self,
        id: &ObjectId,
        old: Option<&Object>,
        new: Option<&Object>,
        woken: &mut Vec<ObjectId>,
    ) {
        let [before, after] =
            [old, new].map(|it| it.map_or((&[][..], false), |it| (&*it.owners, it.has_unknown_owner)));
        let replaced = old.filter(|old| new.is_none_or(|new| new.uid != old.uid));
        if before != after || replaced.is_some() {
            for owner in before.0 {
                self.dependents.remove(&owner.uid, &(Reverse(owner.blocked), id.clone()));
                let owner = owner.id(&id.1);
                woken.extend(self.get(&owner).and_then(|owner| owner.cascade()).map(|_| owner));
            }
            for owner in after.0 {
                self.dependents.insert(owner.uid.clone(), (Reverse(owner.blocked), id.clone()));
            }
            woken.extend((!after.0.is_empty()).then(|| id.clone()));
        }
        let turned = new.filter(|new| replaced.is_some() || new.cascade() != old.and_then(Object::cascade));
        for owner in replaced.into_iter().chain(turned) {
            woken.extend(self.dependents.get(&owner.uid).map(|(_, dependent)| dependent.clone()));
        }
        woken.extend(new.and_then(Object::cascade).map(|_| id.clone()));
    }

    fn follow_namespaces(
        &mut self,
        id: &ObjectId,
        old: Option<&Object>,
        new: Option<&Object>,
        woken: &mut Vec<ObjectId>,
    ) {
        let (kind, key) = id;
        if self.terminating.contains(&key.namespace) {
            match new {
                Some(_) => woken.push(id.clone()),
                None => woken.extend(self.namespaces.map(|kind| (kind, Key::cluster_wide(&key.namespace)))),
            }
        }
        if Some(*kind) != self.namespaces {
            return;
        }
        let Some(namespace) = new.filter(|namespace| namespace.deleting) else {
            self.terminating.remove(&key.name);
            return;
        };
        if self.terminating.insert(key.name.clone()) || old.is_some_and(|old| old.uid != namespace.uid) {
            let mut contents: Vec<_> = self.contents(&key.name).collect();
            // Pods go last, or their controllers would try to replace them.
            contents.sort_by_key(|(kind, _)| self.resource(*kind) == Some(PODS));
            woken.extend(contents);
        }
        woken.push(id.clone());
    }

    pub fn plan(&mut self, id: &ObjectId) -> Vec<Write> {
        let Some(object) = self.get(id).cloned() else { return Vec::new() };
        if let Some(write) = self.end_tracking(id, &object).or_else(|| self.finish_cascade(id, &object)) {
            return vec![write];
        }
        if !object.deleting && (self.is_in_ending_namespace(id, &object) || self.is_of_ending_kind(id, &object)) {
            return vec![self.delete(id, Preconditions::uid(&object.uid), Propagation::Background)];
        }
        let mut writes = self.follow_owners(id, &object);
        // The store removes a namespace only if it really is empty. Whatever is left wakes this again when it goes.
        if Some(id.0) == self.namespaces && object.deleting && self.contents(&id.1.name).next().is_none() {
            writes.push(self.delete(id, Preconditions::uid(&object.uid), Propagation::Unspecified));
        }
        writes.extend(self.plan_definition(id, &object));
        writes
    }

    /// Lets a deleted owner go, once no mirror can still be hiding a dependent that it had when it was deleted.
    fn finish_cascade(&mut self, id: &ObjectId, owner: &Object) -> Option<Write> {
        let cascade = owner.cascade()?;
        let first = self.dependents.get(&owner.uid).find(|(_, dependent)| dependent != id);
        if first.is_some_and(|(Reverse(blocks), _)| *blocks || cascade == Cascade::Orphan) {
            return None;
        }
        let lagging = self.tables.values_mut().map(|table| table.horizon.covers(owner.version, id)).filter(|it| !it);
        (lagging.count() == 0).then(|| {
            let finalizers: Vec<_> = owner.finalizers.iter().filter(|name| ***name != *cascade.finalizer()).collect();
            let patch = json!({"metadata": {"resourceVersion": owner.version.to_string(), "finalizers": finalizers}});
            writes::merge_patch(self.target(id), &patch)
        })
    }

    /// The object may be newer than the mirror of namespaces, and live in a later namespace of the same name.
    fn is_in_ending_namespace(&mut self, id: &ObjectId, object: &Object) -> bool {
        self.terminating.contains(&id.1.namespace)
            && self.namespaces.is_some_and(|kind| self.covers(kind, object.version, id))
    }

    fn follow_owners(&mut self, id: &ObjectId, object: &Object) -> Vec<Write> {
        let fates: Vec<_> = object.owners.iter().map(|owner| self.fate(owner, id, object)).collect();
        let any = |fate| fates.contains(&fate);
        if fates.is_empty() || any(Fate::Unconfirmed) {
            return Vec::new();
        }
        if object.has_unknown_owner || any(Fate::Present) || any(Fate::Ending(Cascade::Orphan)) {
            let mut leaving: Vec<_> =
                object.owners.iter().zip(&fates).filter(|(_, fate)| **fate != Fate::Present).collect();
            // An orphan must never be seen with only the owners that would have it collected.
            leaving.sort_by_key(|(_, fate)| **fate == Fate::Ending(Cascade::Orphan));
            let release =
                |(owner, _): (&Owner, _)| writes::release(self.target(id), Preconditions::uid(&object.uid), &owner.uid);
            return leaving.into_iter().map(release).collect();
        }
        if object.deleting {
            return Vec::new();
        }
        let dependents = || self.dependents.get(&object.uid).filter_map(|(_, dependent)| self.get(dependent));
        // A dependent that is itself waiting may close a cycle, in which each would wait for the next for ever.
        let waits = any(Fate::Ending(Cascade::Foreground))
            && dependents().next().is_some()
            && dependents().all(|dependent| dependent.cascade() != Some(Cascade::Foreground));
        // The version spares an object that has been given another owner, or been orphaned, since it was seen.
        let as_seen = Preconditions { uid: object.uid.to_string(), resource_version: object.version };
        vec![self.delete(id, as_seen, if waits { Propagation::Foreground } else { Propagation::Unspecified })]
    }

    fn fate(&mut self, owner: &Owner, id: &ObjectId, dependent: &Object) -> Fate {
        if let Some(found) = self.get(&owner.id(&id.1)).filter(|found| found.uid == owner.uid) {
            return found.cascade().map_or(Fate::Present, Fate::Ending);
        }
        // Which resource holds a custom kind is itself known only from a mirror.
        let mirrors = self.definitions.kind.filter(|_| owner.kind.is_custom()).into_iter().chain([owner.kind]);
        let lagging = mirrors.filter(|kind| !self.covers(*kind, dependent.version, id));
        if lagging.count() == 0 { Fate::Gone } else { Fate::Unconfirmed }
    }

    fn contents<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = ObjectId> {
        (self.tables.iter())
            .flat_map(|(kind, table)| table.objects.in_namespace(namespace).map(|(key, _)| (*kind, key.clone())))
    }

    fn get(&self, (kind, key): &ObjectId) -> Option<&Arc<Object>> {
        self.tables.get(kind)?.objects.get(key)
    }

    /// See [`Horizon::covers`]. A kind whose definition has gone has no objects left to miss.
    fn covers(&mut self, kind: KindId, version: u64, waiter: &ObjectId) -> bool {
        self.tables.get_mut(&kind).is_none_or(|table| table.horizon.covers(version, waiter))
    }

    fn target(&self, (kind, key): &ObjectId) -> Target {
        writes::target(self.resource(*kind).unwrap_or_default(), key)
    }

    fn delete(&self, id: &ObjectId, preconditions: Preconditions, propagation: Propagation) -> Write {
        let (target, preconditions, propagation) = (Some(self.target(id)), Some(preconditions), propagation.into());
        Operation::Delete(DeleteRequest { target, preconditions, propagation, ..DeleteRequest::default() }).into()
    }
}

#[cfg(test)]
mod tests;
