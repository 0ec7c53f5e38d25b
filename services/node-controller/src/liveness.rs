//! Which nodes are silent, which of them are lost, and whether anything may be done about it.
//!
//! Its clock advances by one period with each round of probes. So time in which this process did not run, and could
//! not have heard an answer, counts against no node, and the wall clock plays no part.

mod inquiry;
mod vigil;

use std::collections::BTreeMap;
use std::time::Duration;

pub use self::inquiry::{Question, Testimony};
use self::vigil::Vigil;
use crate::fleet::Name;

/// Beyond this many nodes the period and the silence stretch in proportion, which caps the probes a second.
const NODES_AT_FULL_PACE: usize = 1000;
/// A fresh grace lasts this many silences, since connections may have to be made again first.
const SILENCES_OF_GRACE: u32 = 2;
/// The longest that a kubelet will try for.
const LONGEST_WITNESS_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub period: Duration,
    pub silence: Duration,
    /// For pods with no toleration that says how long they may be lost.
    pub eviction_timeout: Duration,
}

impl Timing {
    /// How long a witness tries. By default that is 1.25 s, which outlasts TCP's first repeat of a lost SYN.
    fn witness_timeout(&self) -> Duration {
        (self.silence * 5 / 8).min(LONGEST_WITNESS_TIMEOUT)
    }

    /// Witnesses are asked this long before a node is overdue, so that the two waits overlap.
    fn head_start(&self) -> Duration {
        self.witness_timeout() * 4 / 5
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Not heard from in this term, and not yet overdue.
    Awaited,
    Answering,
    Silent(Verdict),
}

/// What is known of a silent node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Witnesses are being asked, or a grace is running.
    Pending,
    Unwitnessed,
    /// A witness gets through, so the fault is in the controller's link.
    Reachable,
    Braked,
    Lost,
}

/// What should become of a node's unreachable taints and of the marks on its pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marks {
    Set,
    Keep,
    Clear,
}

/// What a lost node's evictions are timed by.
#[derive(Clone, Copy, Debug)]
pub struct Loss {
    pub since: Duration,
    /// When witnesses were asked, if they have only just answered.
    pub confirmed_at: Option<Duration>,
}

/// What a round leaves to be done.
#[derive(Debug, Default)]
pub struct Round {
    /// The nodes that need a plan.
    pub concerned: Vec<Name>,
    pub questions: Vec<Question>,
}

/// The state of the whole cluster, by which each node is judged.
#[derive(Clone, Copy)]
struct Climate {
    timing: Timing,
    clock: Duration,
    grace_until: Duration,
    /// More than half of the nodes are silent.
    braked: bool,
    /// More than half missed their last probe. Without this, the first of many to fall silent would be lost.
    doubtful: bool,
}

impl Climate {
    fn in_grace(&self) -> bool {
        self.clock < self.grace_until
    }

    fn may_touch_pods(&self) -> bool {
        !self.in_grace() && !self.doubtful
    }

    fn next_round(&self) -> Duration {
        self.clock + self.timing.period
    }
}

pub struct Liveness {
    configured: Timing,
    climate: Climate,
    nodes: BTreeMap<Name, Vigil>,
    /// No eviction timeout began before this.
    brake_lifted_at: Duration,
    last_serial: u64,
}

impl Liveness {
    pub fn new(timing: Timing) -> Self {
        let (clock, grace_until, brake_lifted_at) = Default::default();
        let climate = Climate { timing, clock, grace_until, braked: false, doubtful: true };
        Self { configured: timing, climate, nodes: BTreeMap::new(), brake_lifted_at, last_serial: 0 }
    }

    /// The timing at the present number of nodes.
    pub fn timing(&self) -> Timing {
        let stretch = (self.nodes.len() as f64 / NODES_AT_FULL_PACE as f64).max(1.0);
        Timing {
            period: self.configured.period.mul_f64(stretch),
            silence: self.configured.silence.mul_f64(stretch),
            ..self.configured
        }
    }

    pub fn clock(&self) -> Duration {
        self.climate.clock
    }

    /// A wait that begins between two rounds is counted from the second, so that it is never cut short.
    pub fn next_round(&self) -> Duration {
        self.climate.next_round()
    }

    pub fn is_braked(&self) -> bool {
        self.climate.braked
    }

    pub fn may_touch_pods(&self) -> bool {
        self.climate.may_touch_pods()
    }

    pub fn standing(&self, name: &str) -> Standing {
        self.nodes.get(name).map_or(Standing::Awaited, Vigil::standing)
    }

    pub fn marks(&self, name: &str) -> Marks {
        self.nodes.get(name).map_or(Marks::Keep, Vigil::marks)
    }

    pub fn loss(&self, name: &str) -> Option<Loss> {
        let loss = self.nodes.get(name)?.loss(&self.climate)?;
        Some(Loss { since: loss.since.max(self.brake_lifted_at), ..loss })
    }

    pub fn add(&mut self, name: Name, has_address: bool, is_new: bool) {
        self.nodes.insert(name, Vigil::new(has_address, is_new, self.climate.clock));
    }

    pub fn remove(&mut self, name: &str) {
        self.nodes.remove(name);
    }

    pub fn address_changed(&mut self, name: &str, has_address: bool) {
        if let Some(vigil) = self.nodes.get_mut(name) {
            vigil.address_changed(has_address, &self.climate);
        }
    }

    /// Takes an answer to a probe, and says whether the node needs a plan.
    pub fn heard(&mut self, name: &str) -> bool {
        self.nodes.get_mut(name).is_some_and(|vigil| vigil.heard(&self.climate))
    }

    /// Takes a witness's answer, and says whether the node needs a plan.
    pub fn witnessed(&mut self, question: &Question, testimony: Testimony) -> bool {
        self.nodes.get_mut(&question.node).is_some_and(|vigil| vigil.witnessed(question, testimony, &self.climate))
    }

    /// Gives every node a fresh grace, and forgets what witnesses have said.
    pub fn start_afresh(&mut self) {
        self.climate.grace_until = self.climate.clock + self.climate.timing.silence * SILENCES_OF_GRACE;
        self.nodes.values_mut().for_each(|vigil| vigil.start_afresh(&self.climate));
    }

    /// Advances the clock. `afresh` is for the first round of a term, and the first after a pause.
    pub fn round(&mut self, afresh: bool) -> Round {
        self.climate.timing = self.timing();
        self.climate.clock = self.climate.next_round();
        if self.take_census() || afresh {
            self.start_afresh();
        }
        let (climate, mut round) = (self.climate, Round::default());
        let mut witnesses = Vec::new();
        if self.nodes.values().any(|vigil| vigil.needs_witnesses(&climate)) {
            let able = self.nodes.iter().filter(|(_, vigil)| vigil.can_witness(&climate));
            witnesses.extend(able.map(|(name, _)| name.clone()));
        }
        for (name, vigil) in &mut self.nodes {
            if vigil.needs_witnesses(&climate) {
                self.last_serial += 1;
                let (serial, timeout) = (self.last_serial, climate.timing.witness_timeout());
                let asked = vigil.inquire(serial, &witnesses, &climate).into_iter();
                round.questions.extend(asked.map(|witness| Question { node: name.clone(), witness, serial, timeout }));
            }
            if vigil.judge(&climate) {
                round.concerned.push(name.clone());
            }
        }
        round
    }

    /// Sets the brake, and says whether it has just lifted.
    fn take_census(&mut self) -> bool {
        let (mut voters, mut silent, mut suspect) = (0, 0, 0);
        for vigil in self.nodes.values().filter(|vigil| vigil.votes()) {
            voters += 1;
            silent += usize::from(vigil.is_overdue(&self.climate));
            suspect += usize::from(vigil.is_suspect(&self.climate));
        }
        self.climate.doubtful = suspect * 2 > voters;
        let was_braked = std::mem::replace(&mut self.climate.braked, silent * 2 > voters);
        if self.climate.braked && !was_braked {
            tracing::warn!(silent, nodes = voters, "most nodes are silent, so no pod is touched");
        }
        let has_lifted = was_braked && !self.climate.braked;
        if has_lifted {
            tracing::info!(silent, nodes = voters, "most nodes answer again");
            self.brake_lifted_at = self.climate.clock;
        }
        has_lifted
    }
}
