//! List-and-watch, written once: resume after a break, and list again when history has run out.

use std::collections::BTreeMap;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use muster_objects::{ApiError, Key, Reason};
use muster_proto::v1::{Collection, Object, WatchEventType, WatchRequest, WatchResponse};
use muster_telemetry::trace;

use crate::causes::{self, Cause};
use crate::{Backoff, Store, Watch};

/// What a [`Feed`] learnt.
#[derive(Debug, PartialEq)]
pub enum Update<V> {
    /// The whole collection. Whatever was known before and is not here is gone.
    Listed { objects: BTreeMap<Key, V>, version: u64 },
    /// Changes in order, with `None` for a removal. An empty one follows each reconnection.
    Changed { changes: Vec<(Key, Option<V>)>, version: u64 },
    /// The watch broke, or could not start. It is being retried.
    Interrupted(ApiError),
}

/// Turns a stored object into what its reader keeps. The JSON shares a buffer with its neighbours, so copy it to keep it.
type Parse<V> = fn(&Object) -> serde_json::Result<V>;

/// An endless stream of a collection's updates. The first that is not an interruption is a list.
///
/// While traces are on, the changes of one update belong to one trace.
pub struct Feed<V> {
    updates: BoxStream<'static, (Update<V>, String)>,
    resource: String,
    traceparent: String,
}

impl<V: Send + 'static> Feed<V> {
    pub fn new(store: &Store, collection: Collection, parse: Parse<V>) -> Self {
        let resource = collection.resource.clone();
        let link = Link {
            store: store.clone(),
            collection,
            watch: None,
            rest: None,
            failures: 0,
            progress: Progress::new(parse),
        };
        let updates = stream::unfold(link, async |mut link| Some((link.next().await, link))).boxed();
        Self { updates, resource, traceparent: String::new() }
    }

    /// It is safe to cancel.
    pub async fn next(&mut self) -> Update<V> {
        let Some((update, traceparent)) = self.updates.next().await else { return std::future::pending().await };
        if let Update::Changed { changes, .. } = &update
            && !traceparent.is_empty()
        {
            let cause = |key: &Key| Cause {
                resource: self.resource.clone(),
                key: key.clone(),
                traceparent: traceparent.clone(),
            };
            causes::deliver(changes.iter().map(|(key, _)| cause(key)));
        }
        self.traceparent = traceparent;
        update
    }

    /// The trace context of the last update, or nothing if that was not traced.
    pub fn traceparent(&self) -> &str {
        &self.traceparent
    }
}

/// The connection.
struct Link<V> {
    store: Store,
    collection: Collection,
    watch: Option<Watch>,
    /// Received, and yet to be taken in.
    rest: Option<WatchResponse>,
    failures: u32,
    progress: Progress<V>,
}

impl<V> Link<V> {
    async fn next(&mut self) -> (Update<V>, String) {
        loop {
            match self.receive().await {
                Ok(mut response) => {
                    let mut traceparent = String::new();
                    if trace::is_enabled() {
                        self.rest = split_after_first_trace(&mut response);
                        traceparent =
                            response.events.first().map(|event| event.traceparent.clone()).unwrap_or_default();
                    }
                    if let Some(update) = self.progress.take_in(response) {
                        self.failures = 0;
                        return (update, traceparent);
                    }
                }
                Err(error) => {
                    if self.failures == 0 {
                        tracing::info!(resource = self.collection.resource, %error, "watching again");
                    }
                    self.watch = None;
                    self.failures = self.failures.saturating_add(1);
                    self.progress.interrupt(&error);
                    return (Update::Interrupted(error), String::new());
                }
            }
        }
    }

    async fn receive(&mut self) -> Result<WatchResponse, ApiError> {
        if let Some(rest) = self.rest.take() {
            return Ok(rest);
        }
        let watch = match &mut self.watch {
            Some(watch) => watch,
            None => {
                Backoff::RECONNECT.wait(self.failures).await;
                self.watch.insert(self.store.watch(self.progress.request(&self.collection)).await?)
            }
        };
        watch.next().await.unwrap_or_else(|| Err(ApiError::unavailable("the store ended the watch")))
    }
}

/// Leaves the leading events that share a trace context, and gives the others. Initial events have none, and stay whole.
fn split_after_first_trace(response: &mut WatchResponse) -> Option<WatchResponse> {
    let count = response.events.chunk_by(|one, next| one.traceparent == next.traceparent).next()?.len();
    let last_version = response.events[count - 1].object.as_ref()?.resource_version;
    (count < response.events.len()).then(|| WatchResponse {
        events: response.events.split_off(count),
        resource_version: std::mem::replace(&mut response.resource_version, last_version),
        initial_incomplete: false,
    })
}

/// How far the reader has come. It does no I/O.
pub struct Progress<V> {
    parse: Parse<V>,
    state: State<V>,
}

enum State<V> {
    /// The list is built aside, so that a reader never acts on half of one.
    Listing(BTreeMap<Key, V>),
    Watching {
        version: u64,
    },
}

impl<V> Progress<V> {
    pub fn new(parse: Parse<V>) -> Self {
        Self { parse, state: State::Listing(BTreeMap::new()) }
    }

    pub fn request(&self, collection: &Collection) -> WatchRequest {
        let collection = Some(collection.clone());
        match self.state {
            State::Listing(_) => WatchRequest { collection, after_version: 0, send_initial: true },
            State::Watching { version } => WatchRequest { collection, after_version: version, send_initial: false },
        }
    }

    pub fn interrupt(&mut self, error: &ApiError) {
        if error.reason == Reason::Expired || matches!(self.state, State::Listing(_)) {
            self.state = State::Listing(BTreeMap::new());
        }
    }

    pub fn take_in(&mut self, response: WatchResponse) -> Option<Update<V>> {
        let (parse, version) = (self.parse, response.resource_version);
        let changes = response.events.into_iter().filter_map(|event| {
            let key = Key::new(&event.namespace, &event.name);
            if event.r#type() == WatchEventType::Deleted {
                return Some((key, None));
            }
            // Keeping the last readable version does less harm than pretending that the object is gone.
            let view =
                parse(event.object.as_ref()?).inspect_err(|error| tracing::error!(%key, %error, "unreadable object"));
            Some((key, Some(view.ok()?)))
        });
        let update = match &mut self.state {
            State::Listing(objects) => {
                objects.extend(changes.filter_map(|(key, view)| Some((key, view?))));
                if response.initial_incomplete {
                    return None;
                }
                Update::Listed { objects: std::mem::take(objects), version }
            }
            State::Watching { .. } => Update::Changed { changes: changes.collect(), version },
        };
        self.state = State::Watching { version };
        Some(update)
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::WatchEvent;

    use super::*;

    fn progress() -> Progress<u64> {
        Progress::new(|object| Ok(object.resource_version))
    }

    fn added(name: &str, version: u64, initial_incomplete: bool) -> WatchResponse {
        let object = Some(Object { resource_version: version, ..Object::default() });
        let event =
            WatchEvent { r#type: WatchEventType::Added.into(), name: name.into(), object, ..WatchEvent::default() };
        WatchResponse { events: vec![event], resource_version: version, initial_incomplete }
    }

    #[test]
    fn half_a_list_is_never_shown_or_resumed() {
        let mut progress = progress();
        assert_eq!(progress.take_in(added("gone", 5, true)), None);
        progress.interrupt(&ApiError::unavailable("down"));
        assert!(progress.request(&Collection::default()).send_initial);
        let objects = BTreeMap::from([(Key::cluster_wide("a"), 7)]);
        assert_eq!(progress.take_in(added("a", 7, false)), Some(Update::Listed { objects, version: 7 }));
    }

    #[test]
    fn a_split_response_claims_no_version_beyond_its_own_events() {
        let traced = |version, trace: &str| WatchEvent {
            traceparent: trace.into(),
            ..added("a", version, false).events.remove(0)
        };
        let mut response =
            WatchResponse { events: vec![traced(3, "x"), traced(4, "x"), traced(6, "")], ..added("a", 9, false) };
        let mut rest = split_after_first_trace(&mut response).unwrap();
        assert_eq!([&response, &rest].map(|part| (part.events.len(), part.resource_version)), [(2, 4), (1, 9)]);
        assert_eq!(split_after_first_trace(&mut rest), None);
    }

    #[test]
    fn a_watch_resumes_until_history_runs_out() {
        let mut progress = progress();
        progress.take_in(added("a", 7, false));
        progress.take_in(added("b", 9, false));
        progress.interrupt(&ApiError::unavailable("down"));
        let request = progress.request(&Collection::default());
        assert_eq!((request.after_version, request.send_initial), (9, false));
        progress.interrupt(&ApiError::new(Reason::Expired, "too old"));
        assert!(progress.request(&Collection::default()).send_initial);
    }
}
