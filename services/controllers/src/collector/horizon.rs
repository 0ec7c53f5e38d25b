//! How far one mirror is known to be complete, and who waits for it to get further.
//!
//! Versions order the changes to all kinds. The store makes each UID, so an owner is older than any reference to it.
//! An owner that a mirror lacks at its dependent's version is therefore gone for good, not merely yet to arrive.

use std::collections::BTreeSet;

use super::object::ObjectId;

#[derive(Default)]
pub struct Horizon {
    version: u64,
    waiting: BTreeSet<(u64, ObjectId)>,
}

impl Horizon {
    /// Whether the mirror has every change up to `version`. If not, `waiter` is woken once it has.
    pub fn covers(&mut self, version: u64, waiter: &ObjectId) -> bool {
        if self.version < version {
            self.waiting.insert((version, waiter.clone()));
        }
        self.version >= version
    }

    pub fn advance(&mut self, version: u64, woken: &mut Vec<ObjectId>) {
        self.version = self.version.max(version);
        while self.waiting.first().is_some_and(|(needed, _)| *needed <= self.version) {
            woken.extend(self.waiting.pop_first().map(|(_, waiter)| waiter));
        }
    }

    pub fn waiters(self) -> impl Iterator<Item = ObjectId> {
        self.waiting.into_iter().map(|(_, waiter)| waiter)
    }

    /// Its version, if anyone waits for a later one.
    pub fn holding_up(&self) -> Option<u64> {
        (!self.waiting.is_empty()).then_some(self.version)
    }
}
