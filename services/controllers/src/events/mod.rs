//! Deletes events: old ones, those beyond the cap, and those of a deleted namespace.

mod ledger;

use std::sync::Arc;

use jiff::Timestamp;
use muster_control::{Controller, Feed, Mirror, Plan, Store, writes};
use muster_objects::well_known::{EVENTS, NAMESPACES};
use muster_objects::{Key, Meta};
use muster_proto::MAX_BATCH_WRITES;
use muster_proto::v1::{Collection, Preconditions, Write};
use serde::Deserialize;

pub use self::ledger::Retention;
use self::ledger::{Ledger, Second, second_of};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Task {
    Sweep,
    Empty(Arc<str>),
}

#[derive(Deserialize)]
struct Namespace {
    metadata: Meta,
}

pub struct EventSweeper {
    retention: Retention,
    events: Feed<Second>,
    ledger: Ledger,
    namespaces: Mirror<Namespace>,
}

impl EventSweeper {
    pub fn new(store: &Store, retention: Retention) -> Self {
        Self {
            retention,
            events: Feed::new(store, Collection::all(EVENTS), |event| second_of(&event.json, Timestamp::now())),
            ledger: Ledger::default(),
            namespaces: Mirror::new(store, Collection::all(NAMESPACES)),
        }
    }

    fn terminating(&self, name: &str) -> Option<&Meta> {
        self.namespaces.get(&Key::cluster_wide(name)).map(|it| &it.metadata).filter(|it| it.is_deleting())
    }

    /// The collector does not see events, so each of the two deletes the namespace once its own part is done. The
    /// store removes it for whichever comes last.
    fn empty(&self, name: &str) -> Vec<Write> {
        let Some(namespace) = self.terminating(name) else { return Vec::new() };
        if self.ledger.in_namespace(name).next().is_none() {
            let target = writes::target(NAMESPACES, &Key::cluster_wide(name));
            return vec![writes::delete(target, Preconditions::uid(&namespace.uid), None)];
        }
        let undeleted = self.ledger.in_namespace(name).filter(|(_, undeleted)| *undeleted);
        undeleted.take(MAX_BATCH_WRITES).map(|(key, _)| delete(key)).collect()
    }
}

fn delete(event: &Key) -> Write {
    writes::delete(writes::target(EVENTS, event), Preconditions::default(), None)
}

impl Controller for EventSweeper {
    type Key = Task;

    async fn observe(&mut self) -> Vec<Task> {
        let mut namespaces: Vec<_> = tokio::select! {
            update = self.events.next() => self.ledger.apply(update).into_iter().map(|key| key.namespace).collect(),
            changes = self.namespaces.changed() => changes.into_iter().map(|change| change.key.name).collect(),
        };
        namespaces.dedup();
        namespaces.retain(|name| self.terminating(name).is_some());
        namespaces.into_iter().map(Task::Empty).chain([Task::Sweep]).collect()
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        [(EVENTS, self.ledger.version()), (NAMESPACES, self.namespaces.version())].into_iter()
    }

    fn plan(&mut self, task: &Task, now: Timestamp) -> Plan {
        match task {
            Task::Empty(namespace) => Plan { writes: self.empty(namespace), again_after: None },
            Task::Sweep => {
                let (doomed, again_after) = self.ledger.sweep(self.retention, now);
                Plan { writes: doomed.into_iter().map(delete).collect(), again_after }
            }
        }
    }
}
