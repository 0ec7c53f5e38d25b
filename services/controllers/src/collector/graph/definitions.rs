//! The kinds that come and go with their definitions.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use muster_control::{Update, writes};
use muster_objects::Key;
use muster_proto::v1::{Preconditions, Propagation, Write};
use serde_json::json;

use super::{Graph, Table};
use crate::collector::object::{GroupKind, KindId, Object, ObjectId, Owner, group_of};

pub struct Definitions {
    /// The kind of the definitions themselves.
    pub kind: Option<KindId>,
    defined: HashMap<GroupKind, KindId>,
    by_resource: HashMap<Arc<str>, KindId>,
    next_number: usize,
}

impl Definitions {
    pub fn new(kind: Option<KindId>) -> Self {
        Self { kind, defined: HashMap::new(), by_resource: HashMap::new(), next_number: muster_kinds::all().len() }
    }

    pub fn resolve_all(&self, update: &mut Update<Object>) {
        match update {
            Update::Listed { objects, .. } => objects.iter_mut().for_each(|(key, object)| self.resolve(key, object)),
            Update::Changed { changes, .. } => {
                for (key, object) in changes {
                    object.iter_mut().for_each(|object| self.resolve(key, object));
                }
            }
            Update::Interrupted(_) => {}
        }
    }

    /// Looks up the kinds of an object's custom owners.
    fn resolve(&self, key: &Key, object: &mut Object) {
        let Some(custom) = &object.custom else { return };
        let found = Vec::from_iter(custom.owners.iter().filter_map(|owner| {
            let kind = self.defined.get(&(group_of(owner).into(), owner.kind.clone()))?;
            Owner::new(*kind, owner, !key.namespace.is_empty())
        }));
        object.has_unknown_owner = found.len() < custom.owners.len();
        object.owners = object.owners.iter().filter(|owner| !owner.kind.is_custom()).cloned().chain(found).collect();
    }
}

impl Graph {
    pub(super) fn follow_definitions(
        &mut self,
        id: &ObjectId,
        old: Option<&Object>,
        new: Option<&Object>,
        woken: &mut Vec<ObjectId>,
    ) {
        if let Some(definition) = self.ending_definition(id.0) {
            woken.push(if new.is_some() { id.clone() } else { definition });
        }
        if Some(id.0) != self.definitions.kind {
            return;
        }
        let resource = &id.1.name;
        let defines = |definition: Option<&Object>| {
            let definition = definition?;
            Some((definition.uid.clone(), definition.custom.as_ref()?.defines.clone()?))
        };
        if defines(old) != defines(new) {
            self.forget_kind(resource, woken);
            if let Some((_, (name, namespaced))) = defines(new) {
                self.learn_kind(resource, name, namespaced, woken);
            }
        }
        if new.is_some_and(|new| new.deleting) {
            woken.extend(self.objects_of(resource).chain([id.clone()]));
        }
        // The change may have freed a name.
        let definitions = self.tables.get(&id.0).into_iter().flat_map(|table| table.objects.iter());
        woken.extend(definitions.filter(|(_, it)| wants_names(it)).map(|(key, _)| (id.0, key.clone())));
    }

    fn learn_kind(&mut self, resource: &Arc<str>, name: GroupKind, namespaced: bool, woken: &mut Vec<ObjectId>) {
        let kind = KindId { number: self.definitions.next_number, namespaced };
        self.definitions.next_number += 1;
        self.definitions.by_resource.insert(resource.clone(), kind);
        self.tables.insert(kind, Table { resource: resource.clone(), ..Table::default() });
        let names_it = |object: &Object| {
            let mut owners = object.custom.iter().flat_map(|custom| &custom.owners);
            owners.any(|owner| owner.kind == name.1 && group_of(owner) == &*name.0)
        };
        // Those whose owners can now be looked up are taken in again.
        let again = |(kind, table): (&KindId, &Table)| {
            let dependents = table.objects.iter().filter(|(_, object)| names_it(object));
            let changes = dependents.map(|(key, object)| (key.clone(), Some(Object::clone(object)))).collect();
            Some((*kind, Update::Changed { changes, version: table.objects.version()? }))
        };
        let updates = Vec::from_iter(self.tables.iter().filter_map(again));
        self.definitions.defined.insert(name, kind);
        for (kind, update) in updates {
            woken.extend(self.update(kind, update));
        }
    }

    /// Its objects went before it, even if their mirror has yet to hear of that.
    fn forget_kind(&mut self, resource: &str, woken: &mut Vec<ObjectId>) {
        let Some(kind) = self.definitions.by_resource.remove(resource) else { return };
        woken.extend(self.update(kind, Update::Listed { objects: BTreeMap::new(), version: 0 }));
        woken.extend(self.tables.remove(&kind).into_iter().flat_map(|table| table.horizon.waiters()));
        self.definitions.defined.retain(|_, each| *each != kind);
    }

    /// The object may be newer than the mirror of definitions, and belong to a later definition of the same name.
    pub(super) fn is_of_ending_kind(&mut self, id: &ObjectId, object: &Object) -> bool {
        self.ending_definition(id.0).is_some_and(|(definitions, _)| self.covers(definitions, object.version, id))
    }

    /// The store removes a definition only if it has no objects, and gives out names with any write to it.
    pub(super) fn plan_definition(&self, id: &ObjectId, definition: &Object) -> Option<Write> {
        if Some(id.0) != self.definitions.kind {
            return None;
        }
        if definition.deleting && self.objects_of(&id.1.name).next().is_none() {
            return Some(self.delete(id, Preconditions::uid(&definition.uid), Propagation::Unspecified));
        }
        wants_names(definition).then(|| writes::merge_patch(self.target(id), &json!({})))
    }

    fn ending_definition(&self, kind: KindId) -> Option<ObjectId> {
        let resource = self.resource(kind).filter(|_| kind.is_custom())?;
        let definition = (self.definitions.kind?, Key::cluster_wide(resource));
        self.get(&definition)?.deleting.then_some(definition)
    }

    fn objects_of(&self, resource: &str) -> impl Iterator<Item = ObjectId> {
        let table = self.definitions.by_resource.get(resource).and_then(|kind| self.tables.get_key_value(kind));
        table.into_iter().flat_map(|(kind, table)| table.objects.iter().map(|(key, _)| (*kind, key.clone())))
    }
}

fn wants_names(definition: &Object) -> bool {
    definition.custom.as_ref().is_some_and(|custom| custom.wants_names)
}
