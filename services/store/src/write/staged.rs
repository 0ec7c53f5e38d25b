//! Changes that are decided but not yet durable. Later writes build on them, and readers do not see them.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use muster_kinds::Kind;
use muster_objects::Key;

use super::quota::Layers;
use crate::backend::{MAX_COMMIT_BYTES, MAX_COMMIT_ENTRIES};
use crate::claims::Ledger;
use crate::record::Change;

/// More than the longest resource, namespace and name together, with their framing.
const KEY_BYTES: usize = 768;

#[derive(Default)]
pub struct Staged {
    changes: Vec<Change>,
    positions: HashMap<(&'static str, Key), usize>,
    ledger: Ledger,
    bytes: usize,
    pub(super) layers: Layers,
    /// The namespaces and resources whose quotas may show an old usage. It outlasts a commit.
    pub(super) touched: BTreeSet<(Arc<str>, &'static str)>,
}

impl Staged {
    pub fn len(&self) -> usize {
        self.changes.len()
    }

    pub fn changes(&self) -> &[Change] {
        &self.changes
    }

    /// What the changed objects hold afterwards. It overrides what the stored ledger says of them.
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn get(&self, kind: &Kind, key: &Key) -> Option<&Change> {
        self.changes.get(self.position(kind.resource, key)?)
    }

    pub(super) fn position(&self, resource: &'static str, key: &Key) -> Option<usize> {
        self.positions.get(&(resource, key.clone())).copied()
    }

    pub fn latest_version_of(&self, kind: &Kind) -> Option<u64> {
        self.changes
            .iter()
            .rfind(|change| change.after.kind.resource == kind.resource)
            .map(|change| change.after.version)
    }

    /// Whether one commit can take this change too. It takes no key twice.
    pub fn has_room_for(&self, change: &Change) -> bool {
        self.len() < MAX_COMMIT_ENTRIES
            && self.bytes + size(change) <= MAX_COMMIT_BYTES
            && self.get(change.after.kind, &change.after.key).is_none()
    }

    pub fn push(&mut self, change: Change) {
        self.bytes += size(&change);
        self.ledger.replace(None, change.live().map(|record| &**record));
        self.positions.insert((change.after.kind.resource, change.after.key.clone()), self.len());
        self.touched.insert((change.after.key.namespace.clone(), change.after.kind.resource));
        self.changes.push(change);
    }

    pub fn take(&mut self) -> Vec<Change> {
        let Self { changes, touched, .. } = std::mem::take(self);
        self.touched = touched;
        changes
    }
}

fn size(change: &Change) -> usize {
    KEY_BYTES + change.live().map_or(0, |record| record.json.len())
}
