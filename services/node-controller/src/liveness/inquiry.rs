//! Asking other kubelets about one silent node, try after try.

use std::time::Duration;

use crate::fleet::Name;

/// Enough that one stalled connection or one busy witness decides nothing.
const WITNESSES_A_TRY: usize = 3;

/// Asks `witness` to try the kubelet of `node`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Question {
    pub node: Name,
    pub witness: Name,
    /// Tells one try from another.
    pub serial: u64,
    pub timeout: Duration,
}

/// What one witness said, or what a whole try came to. The greatest wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Testimony {
    #[default]
    NoAnswer,
    Unreachable,
    Reached,
}

/// The result of a try.
#[derive(Clone, Copy)]
pub struct Finding {
    pub testimony: Testimony,
    pub asked_at: Duration,
    pub ended_at: Duration,
}

#[derive(Default)]
pub struct Inquiry {
    /// Of the latest try, or zero.
    serial: u64,
    asked_at: Duration,
    awaited: Vec<Name>,
    so_far: Testimony,
    /// Where in the list of witnesses the next try begins.
    turn: Option<usize>,
    /// The witness that got through last time. It is asked again, since it may be the only one that can.
    guide: Option<Name>,
    finding: Option<Finding>,
}

impl Inquiry {
    /// That of the latest try that has ended.
    pub fn finding(&self) -> Option<Finding> {
        self.finding
    }

    /// Whether a new try may begin, given the least time between two.
    pub fn is_due(&self, clock: Duration, interval: Duration) -> bool {
        self.awaited.is_empty() && (self.serial == 0 || clock - self.asked_at >= interval)
    }

    /// Begins a try, and gives those to ask. `able` is sorted.
    pub fn begin(&mut self, serial: u64, able: &[Name], clock: Duration) -> Vec<Name> {
        let guide = self.guide.take().filter(|guide| able.binary_search(guide).is_ok());
        // Starting from the serial spreads the questions about different nodes over the witnesses.
        let turn = self.turn.unwrap_or((serial as usize).wrapping_mul(WITNESSES_A_TRY)) % able.len().max(1);
        let others = able.iter().skip(turn).chain(able.iter().take(turn)).filter(|name| Some(*name) != guide.as_ref());
        self.awaited = guide.iter().chain(others).take(WITNESSES_A_TRY).cloned().collect();
        self.turn = Some(turn + WITNESSES_A_TRY - usize::from(guide.is_some()));
        (self.serial, self.asked_at, self.so_far) = (serial, clock, Testimony::NoAnswer);
        if self.awaited.is_empty() {
            self.end(clock);
        }
        self.awaited.clone()
    }

    /// Says whether this ended the try. A witness that gets through ends it at once, and counts even if it is late.
    pub fn take(&mut self, question: &Question, testimony: Testimony, clock: Duration) -> bool {
        let is_first_through = testimony == Testimony::Reached && self.so_far != Testimony::Reached;
        if question.serial != self.serial || !(is_first_through || self.awaited.contains(&question.witness)) {
            return false;
        }
        self.awaited.retain(|witness| *witness != question.witness);
        self.so_far = self.so_far.max(testimony);
        if is_first_through {
            self.guide = Some(question.witness.clone());
        }
        let ends = is_first_through || self.awaited.is_empty();
        if ends {
            self.end(clock);
        }
        ends
    }

    /// Ends a try that has been open for `limit`, and says whether there was one.
    pub fn expire(&mut self, clock: Duration, limit: Duration) -> bool {
        let ends = !self.awaited.is_empty() && clock - self.asked_at >= limit;
        if ends {
            self.end(clock);
        }
        ends
    }

    /// Drops what was found, and any answers that are still to come.
    pub fn forget(&mut self) {
        *self = Self { turn: self.turn, guide: self.guide.take(), ..Self::default() };
    }

    fn end(&mut self, clock: Duration) {
        self.awaited.clear();
        self.finding = Some(Finding { testimony: self.so_far, asked_at: self.asked_at, ended_at: clock });
    }
}
