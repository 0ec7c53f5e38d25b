//! Server-side apply, and the record of who owns which field.

mod compare;
mod conflict;
mod entry;
mod last_applied;
mod layout;
mod merge;
mod set;
#[cfg(test)]
mod tests;

use muster_objects::ApiError;
use serde_json::Value;

use self::compare::{Difference, fields_of};
pub use self::entry::MAX_MANAGER_BYTES;
use self::entry::{Entry, Operation};
use self::last_applied::KUBECTL;
pub use self::layout::Layout;
use self::set::FieldSet;

/// Kubernetes' limit on the entries of ordinary writes. The oldest are merged under one name.
const MAX_UPDATERS: usize = 10;
const ANCIENT_CHANGES: &str = "ancient-changes";
/// Appliers cannot be merged, so past this a new one is refused.
const MAX_ENTRIES: usize = 256;
/// The metadata that names an object, or that the server keeps.
const UNOWNED_METADATA: [&str; 8] = [
    "f:creationTimestamp",
    "f:generation",
    "f:managedFields",
    "f:name",
    "f:namespace",
    "f:resourceVersion",
    "f:selfLink",
    "f:uid",
];

/// Who writes, and through which route.
#[derive(Clone, Copy)]
pub struct Manager<'a> {
    /// One with no name takes fields from their owners, and gets no entry.
    pub name: &'a str,
    pub api_version: &'a str,
    pub subresource: &'a str,
    pub scope: Scope,
    /// Now, in RFC 3339.
    pub time: &'a str,
}

/// What a route can change, and so what a write through it can own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Whole,
    AllButStatus,
    Status,
}

impl Scope {
    fn confine(self, mut set: FieldSet) -> FieldSet {
        set.is_member = false;
        set.children.retain(|step, child| {
            if step == "f:metadata" {
                child.is_member = false;
                child.children.retain(|step, _| !UNOWNED_METADATA.contains(&step.as_str()));
            }
            let is_within = self == Self::Whole || (step == "f:status") == (self == Self::Status);
            is_within && !child.is_empty() && !matches!(step.as_str(), "f:apiVersion" | "f:kind")
        });
        set
    }

    fn difference(self, layout: Layout, old: &Value, new: &Value) -> Difference {
        let Difference { written, removed } = Difference::between(layout, Some(old), Some(new));
        Difference { written: self.confine(written), removed: self.confine(removed) }
    }
}

/// An object's `metadata.managedFields`.
#[derive(Clone, Debug, Default)]
pub struct Ownership(Vec<Entry>);

impl Ownership {
    /// `None` unless this is a list of valid entries.
    pub fn read(managed_fields: &Value) -> Option<Self> {
        let mut ownership = Self::default();
        for entry in managed_fields.as_array().filter(|entries| entries.len() <= MAX_ENTRIES + MAX_UPDATERS)? {
            let entry = Entry::read(entry)?;
            ownership.take(&entry);
            ownership.0.push(entry);
        }
        Some(ownership)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn to_value(&self) -> Value {
        let mut entries: Vec<_> = self.0.iter().collect();
        entries.sort_by(|one, other| one.rank().cmp(&other.rank()));
        entries.into_iter().map(Entry::to_value).collect()
    }

    /// Whether the two differ in nothing but their times.
    pub fn is_like(&self, other: &Self) -> bool {
        let has =
            |entry: &Entry| other.0.iter().any(|it| it.identity() == entry.identity() && it.fields == entry.fields);
        self.0.len() == other.0.len() && self.0.iter().all(has)
    }

    /// Gives the manager of an ordinary write every field that it changed.
    pub fn record_update(&mut self, layout: Layout, old: &Value, new: &Value, manager: &Manager) {
        let difference = manager.scope.difference(layout, old, new);
        self.disown(&difference);
        if !difference.written.is_empty() && !manager.name.is_empty() {
            let entry = Entry::new(manager, Operation::Update);
            self.join(Entry { time: manager.time.into(), fields: difference.written, ..entry });
            self.merge_oldest_updaters();
        }
    }

    /// The object with the configuration merged in, less what the manager applied before and nobody owns now. It is not
    /// in canonical form. After an error nothing has changed.
    pub fn apply(
        &mut self,
        layout: Layout,
        live: &Value,
        mut configuration: Value,
        manager: &Manager,
        force: bool,
    ) -> Result<Value, ApiError> {
        let as_sent = (manager.name == KUBECTL && manager.subresource.is_empty()).then(|| configuration.clone());
        merge::check(layout, &mut configuration).map_err(|merge::Fault { path, why }| {
            ApiError::bad_request(format_args!("failed to create typed patch object: {path}: {why}"))
        })?;
        let mut owned = fields_of(layout, &configuration);
        let mut entry = Entry { fields: manager.scope.confine(owned.clone()), ..Entry::new(manager, Operation::Apply) };
        let mut others = self.clone();
        let before = others.take(&entry);
        if before.is_none() && others.0.len() >= MAX_ENTRIES {
            let message = format!("the object has {MAX_ENTRIES} field managers, which is the limit");
            return Err(ApiError::bad_request(message));
        }

        let mut object = live.clone();
        merge::merge(layout, &mut object, configuration);
        if let Some(before) = &before {
            others.0.iter().for_each(|other| owned.add(&other.fields));
            // The object keeps its name, even if the configuration has no metadata.
            owned.children.entry("f:metadata".into()).or_default().is_member = true;
            merge::prune(layout, &mut object, &manager.scope.confine(before.fields.clone()), &owned);
        }
        let difference = manager.scope.difference(layout, live, &object);
        if !force {
            let mut contested = difference.written.clone();
            if let Some(handed_over) = as_sent.as_ref().and_then(|_| last_applied::undisturbed(layout, live)) {
                contested.subtract(&handed_over);
            }
            let conflicts = others.0.iter().map(|other| (other, other.fields.intersection(&contested)));
            conflict::refusal(conflicts).map_or(Ok(()), Err)?;
        }

        others.disown(&difference);
        entry.time = if object == *live { before.map(|it| it.time).unwrap_or_default() } else { manager.time.into() };
        others.0.extend(Some(entry).filter(|entry| !entry.fields.is_empty()));
        *self = others;
        if let Some(as_sent) = as_sent {
            last_applied::refresh(&mut object, as_sent);
        }
        Ok(object)
    }

    fn take(&mut self, like: &Entry) -> Option<Entry> {
        let index = self.0.iter().position(|entry| entry.identity() == like.identity())?;
        Some(self.0.remove(index))
    }

    fn join(&mut self, mut entry: Entry) {
        if let Some(earlier) = self.take(&entry) {
            entry.fields.add(&earlier.fields);
        }
        self.0.push(entry);
    }

    fn disown(&mut self, difference: &Difference) {
        self.0.retain_mut(|entry| {
            entry.fields.subtract(&difference.written);
            entry.fields.subtract(&difference.removed);
            !entry.fields.is_empty()
        });
    }

    fn merge_oldest_updaters(&mut self) {
        self.0.sort_by(|one, other| one.rank().cmp(&other.rank()));
        let is_updater = |entry: &Entry| entry.operation == Operation::Update;
        while self.0.iter().filter(|entry| is_updater(entry)).count() > MAX_UPDATERS {
            let Some(oldest) = self.0.iter().position(|it| is_updater(it) && it.manager != ANCIENT_CHANGES) else {
                break;
            };
            let oldest = self.0.remove(oldest);
            self.join(Entry { manager: ANCIENT_CHANGES.into(), subresource: String::new(), ..oldest });
        }
    }
}
