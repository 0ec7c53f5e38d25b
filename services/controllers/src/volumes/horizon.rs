//! Lets a plan wait until a mirror is known to be complete, before it acts on something being absent from it.

use std::collections::BTreeMap;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use muster_control::Store;
use muster_objects::Key;
use muster_proto::v1::Collection;

use crate::collector::unchanged_until;

pub struct Horizon {
    store: Store,
    resource: &'static str,
    /// The store has said that the mirror lacks nothing up to here.
    confirmed: u64,
    waiting: BTreeMap<Key, u64>,
    question: Option<BoxFuture<'static, u64>>,
}

impl Horizon {
    pub fn new(store: &Store, resource: &'static str) -> Self {
        Self { store: store.clone(), resource, confirmed: 0, waiting: BTreeMap::new(), question: None }
    }

    /// Whether a mirror at `seen` has every change up to `needed`. If not, [`Self::woken`] gives `waiter` once it has.
    pub fn covers(&mut self, seen: Option<u64>, needed: u64, waiter: &Key) -> bool {
        let covers = self.confirmed.max(seen.unwrap_or(0)) >= needed;
        if !covers {
            self.waiting.insert(waiter.clone(), needed);
        }
        covers
    }

    /// It is safe to cancel.
    pub async fn woken(&mut self, seen: Option<u64>) -> Vec<Key> {
        while !self.waiting.is_empty() {
            let known = self.confirmed.max(seen.unwrap_or(0));
            let woken = Vec::from_iter(self.waiting.extract_if(.., |_, needed| *needed <= known).map(|(key, _)| key));
            if !woken.is_empty() {
                return woken;
            }
            let ask = || unchanged_until(self.store.clone(), Some(Collection::all(self.resource)), known).boxed();
            self.confirmed = self.question.get_or_insert_with(ask).await;
            self.question = None;
        }
        std::future::pending().await
    }
}
