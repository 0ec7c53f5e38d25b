//! What readers see: every durable object, recent history, and the open watches. It does no I/O.

mod copy;
mod filter;
mod history;
mod kinds;
mod list;
mod table;
#[cfg(test)]
mod tests;
mod watchers;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use muster_kinds::Kind;
use muster_objects::{ApiError, Key, Reason};
use muster_proto::v1::{Proposal, WatchResponse};
use tokio::sync::{Notify, watch};

pub use self::copy::{Snapshot, split_key, stored_key};
pub use self::filter::Filter;
use self::history::History;
pub use self::kinds::{split_version, version_in};
use self::table::Table;
use self::watchers::{Event, Watchers};
pub use self::watchers::{Start, WatchId};
use crate::claims::Ledger;
use crate::record::{Change, Record};

#[derive(Clone)]
pub struct SharedState(Arc<Mutex<State>>);

impl SharedState {
    pub fn new(state: State) -> Self {
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct State {
    version: u64,
    tables: HashMap<&'static str, Table>,
    ledger: Ledger,
    history: History,
    watchers: Watchers,
    /// The objects of resources that this release does not know, by their stored keys. A later one may have made them,
    /// or their definition is yet to be loaded.
    foreign: BTreeMap<String, Bytes>,
    /// The commit under way, kept only while there are followers.
    proposal: Option<Proposal>,
    /// Signals each new version and proposal.
    moved: watch::Sender<()>,
}

impl State {
    /// No objects yet, and no history before `version`.
    pub fn new(version: u64) -> Self {
        Self {
            version,
            tables: HashMap::new(),
            ledger: Ledger::default(),
            history: History::new(version),
            watchers: Watchers::default(),
            foreign: BTreeMap::new(),
            proposal: None,
            moved: watch::Sender::new(()),
        }
    }

    pub fn restore(&mut self, record: Arc<Record>) {
        self.ledger.replace(None, Some(&record));
        self.tables.entry(record.kind.resource).or_default().put(record.clone());
        if let Some(definition) = record.definition() {
            self.adopt(definition);
        }
    }

    pub fn apply(&mut self, change: Change) {
        let table = self.tables.entry(change.after.kind.resource).or_default();
        self.ledger.replace(table.get(&change.after.key).map(Arc::as_ref), change.live().map(Arc::as_ref));
        match change.live() {
            Some(record) => table.put(record.clone()),
            None => table.remove(&change.after.key),
        }
        self.version = change.after.version;
        self.watchers.dispatch(&change);
        self.follow_definition(&change);
        self.history.push(change);
        self.announce(None);
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    /// Of all objects.
    pub fn count(&self) -> usize {
        self.tables.values().map(Table::count).sum::<usize>() + self.foreign.len()
    }

    /// A version that every watch of the whole resource reaches, and that covers all its changes so far.
    pub fn latest_version_of(&self, kind: &Kind) -> u64 {
        self.history.latest(kind)
    }

    pub fn get(&self, kind: &Kind, key: &Key) -> Option<&Arc<Record>> {
        self.tables.get(kind.resource)?.get(key)
    }

    pub fn on_node<'a>(&'a self, resource: &str, node: &str) -> impl Iterator<Item = &'a Arc<Record>> + use<'a> {
        self.tables.get(resource).map(|table| table.on_node(node)).into_iter().flatten()
    }

    /// The objects that pass, in order, after a key.
    pub fn select<'a>(
        &'a self,
        filter: &'a Filter,
        after: Option<&Key>,
    ) -> impl Iterator<Item = &'a Arc<Record>> + use<'a> {
        let candidates = self.tables.get(filter.kind.resource).map(|table| table.candidates(filter, after));
        candidates.into_iter().flatten().filter(|record| filter.matches(record))
    }

    /// Opens a watch. `wake` is notified whenever [`Self::drain`] has something new.
    pub fn watch(&mut self, user: &str, filter: Filter, start: Start, wake: Arc<Notify>) -> Result<WatchId, ApiError> {
        let (backlog, snapshot) = match start {
            Start::Snapshot => (self.select(&filter, None).cloned().map(Event::added).collect(), Some(self.version)),
            Start::Now => (Default::default(), None),
            Start::After(version) => (
                self.changes_after(filter.kind, version)?.filter_map(|change| Event::of(change, &filter)).collect(),
                None,
            ),
        };
        self.watchers.add(user, filter, backlog, snapshot, wake)
    }

    /// A watch's next events. Without any, the response still tells how far the watch has come.
    pub fn drain(&mut self, id: WatchId) -> Result<WatchResponse, ApiError> {
        self.watchers.drain(id, self.version)
    }

    pub fn unwatch(&mut self, id: WatchId) {
        self.watchers.remove(id);
    }

    fn changes_after(&self, kind: &'static Kind, version: u64) -> Result<impl Iterator<Item = &Change>, ApiError> {
        let expired = |why| ApiError::new(Reason::Expired, why);
        if version > self.version {
            return Err(expired(format!("resource version {version} is ahead of the store's, {}", self.version)));
        }
        self.history
            .after(kind, version)
            .map_err(|oldest| expired(format!("too old resource version: {version} ({oldest})")))
    }
}
