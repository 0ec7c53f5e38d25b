//! What a run did, and how it ended.

use std::collections::BTreeMap;
use std::fmt::Arguments;
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::world::Millis;

/// How often each kind of thing happened.
pub type Counts = BTreeMap<&'static str, u64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Slots,
    Eviction,
    Quota,
    Room,
    Convergence,
    /// The simulation itself could not go on.
    Model,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{check:?}: {message}")]
pub struct Violation {
    pub check: Check,
    pub message: String,
}

impl Check {
    pub(crate) fn require(self, holds: bool, message: Arguments<'_>) -> Result<(), Violation> {
        if holds { Ok(()) } else { Err(Violation { check: self, message: message.to_string() }) }
    }
}

pub struct Report {
    pub violation: Option<Violation>,
    pub counts: Counts,
    pub trace: Option<Vec<String>>,
    hasher: DefaultHasher,
}

impl Report {
    pub(crate) fn new(trace: bool) -> Self {
        Self { violation: None, counts: Counts::new(), trace: trace.then(Vec::new), hasher: DefaultHasher::new() }
    }

    /// Covers every stored byte and every counted event, with their times.
    pub fn hash(&self) -> u64 {
        self.hasher.finish()
    }

    pub(crate) fn absorb(&mut self, now: Millis, bytes: &[u8]) {
        (now, bytes).hash(&mut self.hasher);
    }

    pub(crate) fn count(&mut self, now: Millis, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
        self.absorb(now, what.as_bytes());
    }

    pub(crate) fn note(&mut self, now: Millis, line: Arguments<'_>) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:4}.{:03}  {line}", now / 1000, now % 1000));
        }
    }
}
