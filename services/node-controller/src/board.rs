//! The node statuses that the leader publishes and `NodeStatusService` reads.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;
use muster_control::Change;
use muster_objects::well_known::NODES;
use muster_objects::{ApiError, Labels, Reason};
use muster_proto::v1::{NodeAddress, NodeStatus, Readiness, Silence};
use tokio::sync::broadcast;

use crate::fleet::Name;
use crate::liveness::Verdict;
use crate::status;
use crate::views::Node;

/// Each starts with a copy of the list of nodes.
const MAX_WATCHERS: usize = 256;
/// A watcher that is this many changes behind is cut off.
const MAX_LAG: usize = 1024;

#[derive(Clone)]
pub struct Entry {
    node: Arc<Node>,
    probed_at: Option<Timestamp>,
}

/// A node's new entry, or `None` if it was deleted.
pub type Notice = (Name, Option<Entry>);

struct Posted {
    entries: BTreeMap<Name, Entry>,
    notices: broadcast::Sender<Notice>,
}

/// Empty except while this process leads and has listed the nodes.
#[derive(Clone, Default)]
pub struct Board(Arc<Mutex<Option<Posted>>>);

impl Board {
    /// The first changes of a term must be the whole list.
    pub fn post(&self, changes: &[Change<Node>]) {
        let mut posted = self.lock();
        let Posted { entries, notices } =
            posted.get_or_insert_with(|| Posted { entries: BTreeMap::new(), notices: broadcast::Sender::new(MAX_LAG) });
        for Change { key, old, new } in changes {
            let same_node = old.as_ref().zip(new.as_ref()).filter(|(old, new)| old.uid == new.uid);
            let probed_at = entries.remove(&key.name).and_then(|entry| same_node.and(entry.probed_at));
            let entry = new.clone().map(|node| Entry { node, probed_at });
            entries.extend(entry.clone().map(|entry| (key.name.clone(), entry)));
            if !same_node.is_some_and(|(old, new)| shown(old) == shown(new)) {
                // It fails only when nobody is watching.
                let _ = notices.send((key.name.clone(), entry));
            }
        }
    }

    pub fn probed(&self, name: &str, now: Timestamp) {
        if let Some(entry) = self.lock().as_mut().and_then(|posted| posted.entries.get_mut(name)) {
            entry.probed_at = Some(now);
        }
    }

    /// Ends the watches too.
    pub fn clear(&self) {
        *self.lock() = None;
    }

    pub fn get(&self, name: &str) -> Result<NodeStatus, ApiError> {
        let entry = self.lock().as_ref().ok_or_else(not_leading)?.entries.get(name).cloned();
        Ok(entry.ok_or_else(|| ApiError::not_found(NODES, name))?.status(name))
    }

    /// The statuses that follow a name, and whether there are more.
    pub fn page(&self, after: &str, limit: usize) -> Result<(Vec<NodeStatus>, bool), ApiError> {
        let posted = self.lock();
        let entries = &posted.as_ref().ok_or_else(not_leading)?.entries;
        let mut rest = entries.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        Ok((rest.by_ref().take(limit).map(|(name, entry)| entry.status(name)).collect(), rest.next().is_some()))
    }

    /// Every node now, and all that changes from then on.
    pub fn watch(&self) -> Result<(Vec<Notice>, broadcast::Receiver<Notice>), ApiError> {
        let posted = self.lock();
        let Posted { entries, notices } = posted.as_ref().ok_or_else(not_leading)?;
        if notices.receiver_count() >= MAX_WATCHERS {
            return Err(ApiError::new(
                Reason::TooManyRequests,
                format_args!("{MAX_WATCHERS} watches are open already"),
            ));
        }
        Ok((entries.iter().map(|(name, entry)| (name.clone(), Some(entry.clone()))).collect(), notices.subscribe()))
    }

    fn lock(&self) -> MutexGuard<'_, Option<Posted>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn not_leading() -> ApiError {
    ApiError::unavailable("this node controller is not the leader")
}

fn shown(node: &Node) -> impl PartialEq {
    (&node.ready, node.is_tainted_unreachable(), &node.facts.capacity, &node.facts.allocatable, &node.facts.addresses)
}

impl Entry {
    pub fn status(&self, name: &str) -> NodeStatus {
        let (ready, facts) = (self.node.ready.clone().unwrap_or_default(), &self.node.facts);
        let readiness = match &*ready.status {
            "True" => Readiness::Ready,
            "False" => Readiness::NotReady,
            _ => Readiness::Unknown,
        };
        let silence = match status::verdict_in(&ready) {
            None => Silence::Unspecified,
            Some(Verdict::Pending | Verdict::Unwitnessed) => Silence::Unconfirmed,
            Some(Verdict::Reachable) => Silence::Reachable,
            Some(Verdict::Braked) => Silence::Braked,
            Some(Verdict::Lost) => Silence::Confirmed,
        };
        let time =
            |time: Timestamp| prost_types::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() };
        let amounts = |amounts: &Labels| amounts.iter().map(|(name, amount)| (name.into(), amount.into())).collect();
        let addresses = facts.addresses.iter().cloned();
        NodeStatus {
            name: name.into(),
            readiness: readiness.into(),
            silence: silence.into(),
            lost: self.node.is_tainted_unreachable(),
            reason: ready.reason,
            message: ready.message,
            last_transition_time: ready.last_transition_time.map(time),
            last_probe_time: self.probed_at.map(time),
            capacity: amounts(&facts.capacity),
            allocatable: amounts(&facts.allocatable),
            addresses: addresses.map(|each| NodeAddress { r#type: each.r#type, address: each.address }).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use muster_objects::Key;
    use tokio::sync::broadcast::error::TryRecvError;

    use super::*;

    fn change(name: &str, before: bool, after: bool) -> Change<Node> {
        Change { key: Key::cluster_wide(name), old: before.then(Arc::default), new: after.then(Arc::default) }
    }

    #[test]
    fn pages_cover_every_node_once() {
        let board = Board::default();
        board.post(&["b", "c", "a"].map(|name| change(name, false, true)));
        let page = |after| {
            let (nodes, more) = board.page(after, 2).unwrap();
            (nodes.into_iter().map(|node| node.name).collect::<String>(), more)
        };
        assert_eq!([page(""), page("b")], [("ab".into(), true), ("c".into(), false)]);
    }

    #[test]
    fn a_watch_hears_of_real_changes_until_the_term_ends() {
        let board = Board::default();
        board.post(&[change("a", false, true)]);
        let (_, mut notices) = board.watch().unwrap();
        board.probed("a", Timestamp::UNIX_EPOCH);
        board.post(&[change("a", true, true)]);
        assert!(notices.is_empty() && board.get("a").unwrap().last_probe_time.is_some());
        board.post(&[change("a", true, false)]);
        assert!(matches!(notices.try_recv(), Ok((_, None))));
        board.clear();
        assert!(matches!(notices.try_recv(), Err(TryRecvError::Closed)));
        assert_eq!(board.get("a"), Err(not_leading()));
    }

    #[test]
    fn watchers_are_bounded() {
        let board = Board::default();
        board.post(&[]);
        let watches: Vec<_> = std::iter::from_fn(|| board.watch().ok()).take(1000).collect();
        assert_eq!(watches.len(), MAX_WATCHERS);
    }
}
