//! Recent changes, from which watches resume and the later pages of a list are read.

use std::collections::{HashMap, VecDeque};

use muster_kinds::Kind;

use crate::record::Change;

/// About 3,000 changes to pods.
pub const MAX_BYTES: usize = 8 * 1024 * 1024;
/// Roughly what a change and its record take beside their JSON.
const OVERHEAD_BYTES: usize = 640;

pub struct History {
    changes: VecDeque<Change>,
    bytes: usize,
    /// Kept for each kind, so that a busy kind does not expire the watches of a quiet one.
    spans: HashMap<&'static str, Span>,
    /// Of a kind that has not changed since the store started.
    initial: Span,
    /// The changes of every kind after this are all here.
    whole_after: u64,
}

/// The changes after `complete_after`, up to `latest`, are all here.
#[derive(Clone, Copy)]
struct Span {
    complete_after: u64,
    latest: u64,
}

impl History {
    pub fn new(version: u64) -> Self {
        let initial = Span { complete_after: version, latest: version };
        Self { changes: VecDeque::new(), bytes: 0, spans: HashMap::new(), initial, whole_after: version }
    }

    pub fn push(&mut self, change: Change) {
        self.span_of(&change).latest = change.after.version;
        self.bytes += weight(&change);
        self.changes.push_back(change);
        while let Some(oldest) = self.changes.pop_front_if(|_| self.bytes > MAX_BYTES) {
            self.bytes -= weight(&oldest);
            self.whole_after = self.whole_after.max(oldest.after.version);
            self.span_of(&oldest).complete_after = oldest.after.version;
        }
    }

    /// Notes a change to a resource that this release does not know.
    pub fn skip(&mut self, version: u64) {
        self.whole_after = version;
    }

    /// Every change after a version, if they are all still here.
    pub fn all_after(&self, version: u64) -> Option<impl Iterator<Item = &Change>> {
        let start = self.changes.partition_point(|change| change.after.version <= version);
        (version >= self.whole_after).then(|| self.changes.range(start..))
    }

    pub fn latest(&self, kind: &Kind) -> u64 {
        self.span(kind).latest
    }

    /// A kind's changes after a version, or else the oldest version for which that is still possible.
    pub fn after(&self, kind: &'static Kind, version: u64) -> Result<impl Iterator<Item = &Change>, u64> {
        let oldest = self.span(kind).complete_after;
        if version < oldest {
            return Err(oldest);
        }
        let start = self.changes.partition_point(|change| change.after.version <= version);
        Ok(self.changes.range(start..).filter(|change| change.after.kind.resource == kind.resource))
    }

    fn span(&self, kind: &Kind) -> Span {
        self.spans.get(kind.resource).copied().unwrap_or(self.initial)
    }

    fn span_of(&mut self, change: &Change) -> &mut Span {
        self.spans.entry(change.after.kind.resource).or_insert(self.initial)
    }
}

/// What only the history keeps alive. A live `after` is the current object, or the `before` of a later change.
fn weight(change: &Change) -> usize {
    let before = change.before.as_ref().map_or(0, |record| record.json.len());
    OVERHEAD_BYTES + before + if change.removed { change.after.json.len() } else { 0 }
}
