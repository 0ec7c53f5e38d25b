//! Garbage collection by owner reference, and the emptying of deleted namespaces and definitions.
//! They share one mirror of each kind.

mod graph;
mod horizon;
mod object;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, AbortHandle, BoxStream, FuturesUnordered, SelectAll};
use futures_util::{FutureExt, StreamExt};
use jiff::Timestamp;
use muster_control::{Controller, Feed, Plan, Store, Update};
use muster_objects::well_known::{CUSTOM_RESOURCE_DEFINITIONS, PODS};
use muster_proto::v1::{Collection, WatchRequest};
use muster_rpc::client::CALL_TIMEOUT;

use self::graph::Graph;
use self::object::{KindId, Object, ObjectId};

/// After a question that did not help. Mostly the mirror was behind, and has caught up by then.
const ASK_AGAIN: Duration = Duration::from_millis(200);

pub struct Collector {
    store: Store,
    graph: Graph,
    feeds: SelectAll<BoxStream<'static, (KindId, Update<Object>)>>,
    /// Ends each kind's feed.
    handles: HashMap<KindId, AbortHandle>,
    /// One question at a time for each kind, however many plans wait for it.
    asking: HashSet<KindId>,
    answers: FuturesUnordered<BoxFuture<'static, (KindId, u64)>>,
}

impl Collector {
    pub fn new(store: &Store) -> Self {
        let (feeds, handles, asking, answers) = Default::default();
        let mut collector = Self { store: store.clone(), graph: Graph::new(), feeds, handles, asking, answers };
        collector.follow_kinds();
        collector
    }

    /// Keeps one feed for each of the graph's kinds.
    fn follow_kinds(&mut self) {
        self.handles.extract_if(|id, _| self.graph.resource(*id).is_none()).for_each(|(_, handle)| handle.abort());
        for (id, resource) in self.graph.kinds() {
            self.handles.entry(id).or_insert_with(|| {
                let collection = Collection { unhurried: resource == PODS, ..Collection::all(resource) };
                let feed = match resource {
                    CUSTOM_RESOURCE_DEFINITIONS => {
                        Feed::new(&self.store, collection, |it| Object::read_definition(&it.json))
                    }
                    _ => Feed::new(&self.store, collection, |it| serde_json::from_slice(&it.json)),
                };
                let updates =
                    stream::unfold(feed, move |mut feed| async move { Some(((id, feed.next().await), feed)) });
                let (updates, handle) = stream::abortable(updates);
                self.feeds.push(updates.boxed());
                handle
            });
        }
    }
}

/// Asks the store up to which version a resource has not changed since `known`. A mirror of a quiet resource hears of
/// the store's progress only now and then, but a new watch is told at once.
pub async fn unchanged_until(store: Store, collection: Option<Collection>, known: u64) -> u64 {
    let watch = store.watch(WatchRequest { collection, after_version: known, send_initial: false });
    let first = tokio::time::timeout(CALL_TIMEOUT, async { watch.await.ok()?.next().await?.ok() }).await;
    // To a watch, version zero means the present.
    match first.ok().flatten().filter(|first| known > 0 && first.events.is_empty() && first.resource_version > known) {
        Some(first) => first.resource_version,
        None => tokio::time::sleep(ASK_AGAIN).map(|()| known).await,
    }
}

impl Controller for Collector {
    type Key = ObjectId;

    async fn observe(&mut self) -> Vec<ObjectId> {
        for (id, known) in self.graph.lagging().filter(|(id, _)| self.asking.insert(*id)) {
            let collection = self.graph.resource(id).map(Collection::all);
            self.answers.push(unchanged_until(self.store.clone(), collection, known).map(move |it| (id, it)).boxed());
        }
        tokio::select! {
            Some((id, update)) = self.feeds.next() => {
                let woken = self.graph.update(id, update);
                if self.graph.resource(id) == Some(CUSTOM_RESOURCE_DEFINITIONS) {
                    self.follow_kinds();
                }
                woken
            }
            Some((id, version)) = self.answers.next() => {
                self.asking.remove(&id);
                self.graph.confirm(id, version)
            }
            else => std::future::pending().await,
        }
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        self.graph.versions()
    }

    fn plan(&mut self, id: &ObjectId, _: Timestamp) -> Plan {
        Plan { writes: self.graph.plan(id), again_after: None }
    }
}
