//! The open watches, each with a bounded queue of the events that it has yet to be sent.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use muster_objects::{ApiError, Reason};
use muster_proto::v1::{WatchEvent, WatchEventType, WatchResponse};
use tokio::sync::Notify;

use super::Filter;
use crate::record::{Change, Record};

/// A watcher this far behind is cut off. Queues share their records, so this is rarely memory of their own.
pub const MAX_QUEUED_BYTES: usize = 32 * 1024 * 1024;
/// Above what a gateway allows, since its lists are short watches too.
pub const MAX_WATCHES_PER_USER: usize = 2500;
/// A response ends with the event that takes it past this. Both ends keep buffers of about this size for each watch.
const RESPONSE_BYTES: usize = 64 * 1024;
/// The same for a watch of one node's pods, of which there are thousands.
const NODE_RESPONSE_BYTES: usize = 4 * 1024;

pub type WatchId = u64;

/// Where a watch begins.
#[derive(Clone, Copy)]
pub enum Start {
    /// With every current object.
    Snapshot,
    Now,
    After(u64),
}

pub struct Event {
    kind: WatchEventType,
    record: Arc<Record>,
    traceparent: Option<Arc<str>>,
}

impl Event {
    pub fn added(record: Arc<Record>) -> Self {
        Self { kind: WatchEventType::Added, record, traceparent: None }
    }

    /// What a change looks like through a filter.
    pub fn of(change: &Change, filter: &Filter) -> Option<Self> {
        let before = change.before.as_ref().filter(|record| filter.matches(record));
        let (kind, record) = match (before, change.live().filter(|record| filter.matches(record))) {
            (None, None) => return None,
            (None, Some(after)) => (WatchEventType::Added, after.clone()),
            (Some(_), Some(after)) => (WatchEventType::Modified, after.clone()),
            (Some(_), None) if change.removed => (WatchEventType::Deleted, change.after.clone()),
            (Some(before), None) => (WatchEventType::Deleted, before.restamped(change.after.version)),
        };
        Some(Self { kind, record, traceparent: change.traceparent.clone() })
    }
}

struct Watcher {
    user: Box<str>,
    filter: Filter,
    wake: Arc<Notify>,
    /// What existed or had happened when the watch began. It does not count against the queue's bound.
    backlog: VecDeque<Event>,
    /// The version of the snapshot in `backlog`, until all of that is sent.
    snapshot: Option<u64>,
    queue: VecDeque<Event>,
    /// Stays above the bound once the watcher is cut off.
    queued_bytes: usize,
    /// Its custom kind has changed or gone. It ends once it has been sent all that it has.
    is_ending: bool,
}

impl Watcher {
    fn is_cut_off(&self) -> bool {
        self.queued_bytes > MAX_QUEUED_BYTES
    }

    fn offer(&mut self, change: &Change) {
        if !self.is_cut_off()
            && let Some(event) = Event::of(change, &self.filter)
        {
            self.queued_bytes += event.record.json.len();
            self.queue.push_back(event);
            if self.is_cut_off() {
                (self.backlog, self.queue) = Default::default();
            }
            self.wake.notify_one();
        }
    }

    fn next_event(&mut self) -> Option<Event> {
        if !self.backlog.is_empty() || self.snapshot.is_some() {
            return self.backlog.pop_front();
        }
        self.queue.pop_front().inspect(|event| self.queued_bytes -= event.record.json.len())
    }

    fn drain(&mut self, store_version: u64) -> WatchResponse {
        let (mut events, mut bytes, mut last_version) = (Vec::new(), 0, store_version);
        let limit = if self.filter.node().is_some() { NODE_RESPONSE_BYTES } else { RESPONSE_BYTES };
        while bytes < limit
            && let Some(Event { kind, record, traceparent }) = self.next_event()
        {
            let (namespace, name) = (record.key.namespace.to_string(), record.key.name.to_string());
            events.push(WatchEvent {
                r#type: kind.into(),
                namespace,
                name,
                object: Some(record.to_object()),
                traceparent: traceparent.as_deref().unwrap_or_default().into(),
            });
            (bytes, last_version) = (bytes + record.json.len(), record.version);
        }
        let has_more = !self.backlog.is_empty() || !self.queue.is_empty();
        let resource_version = self.snapshot.unwrap_or(if has_more { last_version } else { store_version });
        if self.backlog.is_empty() {
            (self.backlog, self.snapshot) = (VecDeque::new(), None);
        }
        if has_more || self.is_ending {
            self.wake.notify_one();
        }
        WatchResponse { events, resource_version, initial_incomplete: self.snapshot.is_some() }
    }
}

/// One kind's watchers, arranged so that a change to one node's pod costs nothing for the other nodes' kubelets.
#[derive(Default)]
struct Routes {
    by_node: HashMap<Box<str>, Vec<WatchId>>,
    by_name: HashMap<Box<str>, Vec<WatchId>>,
    others: Vec<WatchId>,
}

impl Routes {
    fn edit(&mut self, filter: &Filter, edit: impl FnOnce(&mut Vec<WatchId>)) {
        let (map, term) = match (filter.node(), filter.name()) {
            (Some(node), _) => (&mut self.by_node, node),
            (None, Some(name)) => (&mut self.by_name, name),
            (None, None) => return edit(&mut self.others),
        };
        let ids = map.entry(term.into()).or_default();
        edit(ids);
        if ids.is_empty() {
            map.remove(term);
        }
    }

    fn concerned(&self, change: &Change) -> impl Iterator<Item = &WatchId> {
        let node = change.after.node();
        let former_node =
            change.before.as_ref().and_then(|record| record.node()).filter(|former| Some(*former) != node);
        let by_node = [node, former_node].map(|node| self.by_node.get(node?));
        by_node.into_iter().chain([self.by_name.get(&*change.after.key.name), Some(&self.others)]).flatten().flatten()
    }
}

#[derive(Default)]
pub struct Watchers {
    last_id: WatchId,
    all: HashMap<WatchId, Watcher>,
    routes: HashMap<&'static str, Routes>,
    per_user: HashMap<Box<str>, usize>,
}

impl Watchers {
    pub fn add(
        &mut self,
        user: &str,
        filter: Filter,
        backlog: VecDeque<Event>,
        snapshot: Option<u64>,
        wake: Arc<Notify>,
    ) -> Result<WatchId, ApiError> {
        let count = self.per_user.entry(user.into()).or_default();
        if *count >= MAX_WATCHES_PER_USER {
            return Err(ApiError::new(
                Reason::TooManyRequests,
                format_args!("User {user:?} already has {count} watches open"),
            ));
        }
        *count += 1;
        self.last_id += 1;
        let id = self.last_id;
        self.routes.entry(filter.kind.resource).or_default().edit(&filter, |ids| ids.push(id));
        self.all.insert(
            id,
            Watcher {
                user: user.into(),
                filter,
                wake,
                backlog,
                snapshot,
                queue: VecDeque::new(),
                queued_bytes: 0,
                is_ending: false,
            },
        );
        Ok(id)
    }

    pub fn remove(&mut self, id: WatchId) {
        let Some(Watcher { user, filter, .. }) = self.all.remove(&id) else { return };
        self.routes.entry(filter.kind.resource).or_default().edit(&filter, |ids| ids.retain(|each| *each != id));
        match self.per_user.get_mut(&user) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.per_user.remove(&user)),
        }
    }

    /// Ends every watch with 410.
    pub fn expire(&mut self) {
        self.all.values().for_each(|watcher| watcher.wake.notify_one());
        *self = Self { last_id: self.last_id, ..Self::default() };
    }

    pub fn end(&mut self, resource: &str) {
        for watcher in self.all.values_mut().filter(|watcher| watcher.filter.kind.resource == resource) {
            watcher.is_ending = true;
            watcher.wake.notify_one();
        }
    }

    pub fn dispatch(&mut self, change: &Change) {
        for id in self.routes.get(change.after.kind.resource).into_iter().flat_map(|routes| routes.concerned(change)) {
            if let Some(watcher) = self.all.get_mut(id) {
                watcher.offer(change);
            }
        }
    }

    pub fn drain(&mut self, id: WatchId, store_version: u64) -> Result<WatchResponse, ApiError> {
        match self.all.get_mut(&id) {
            None => Err(ApiError::new(Reason::Expired, "the store has restored or reloaded its objects")),
            Some(watcher) if watcher.is_cut_off() => {
                Err(ApiError::new(Reason::Expired, "the watch fell too far behind"))
            }
            Some(watcher)
                if watcher.is_ending
                    && watcher.snapshot.is_none()
                    && watcher.backlog.is_empty()
                    && watcher.queue.is_empty() =>
            {
                Err(ApiError::unavailable("the resource's definition has changed, or is gone"))
            }
            Some(watcher) => Ok(watcher.drain(store_version)),
        }
    }
}
