//! Which nodes are silent, for how long, and whether anything may be done about it.
//!
//! Its clock advances by one period with each round of probes. So time in which this process did not run, and could
//! not have heard an answer, counts against no node.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

/// For a node that has never been given a Ready condition, or that has no address.
const FIRST_ANSWER: Duration = Duration::from_secs(60);
/// Beyond this many nodes the period and the silence stretch in proportion, which caps the probes a second.
const NODES_AT_FULL_PACE: usize = 1000;
/// A fresh grace lasts this many silences, since connections may have to be made again first.
const SILENCES_OF_GRACE: u32 = 2;

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub period: Duration,
    pub silence: Duration,
    pub eviction_timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// Not heard from in this term, and not yet overdue.
    Awaited,
    Answering,
    /// Unknown, but a brake or a grace protects its pods.
    Silent,
    /// Its pods are not ready.
    Lost,
    /// Its pods are to be evicted.
    Dead,
}

struct Vigil {
    standing: Standing,
    has_address: bool,
    is_new: bool,
    heard_at: Duration,
    /// When its eviction timeout began.
    silent_at: Duration,
}

impl Vigil {
    fn is_overdue(&self, clock: Duration, silence: Duration) -> bool {
        let patience = if self.is_new || !self.has_address { FIRST_ANSWER.max(silence) } else { silence };
        self.standing >= Standing::Silent || clock - self.heard_at >= patience
    }
}

pub struct Liveness {
    timing: Timing,
    nodes: HashMap<Arc<str>, Vigil>,
    clock: Duration,
    grace_until: Duration,
    /// More than half of the nodes are silent.
    braked: bool,
    /// No eviction timeout began before this.
    brake_lifted_at: Duration,
    may_touch_pods: bool,
}

impl Liveness {
    pub fn new(timing: Timing) -> Self {
        let (nodes, clock, grace_until, brake_lifted_at) = Default::default();
        Self { timing, nodes, clock, grace_until, braked: false, brake_lifted_at, may_touch_pods: false }
    }

    /// The timing at the present number of nodes.
    pub fn timing(&self) -> Timing {
        let stretch = (self.nodes.len() as f64 / NODES_AT_FULL_PACE as f64).max(1.0);
        Timing {
            period: self.timing.period.mul_f64(stretch),
            silence: self.timing.silence.mul_f64(stretch),
            ..self.timing
        }
    }

    pub fn clock(&self) -> Duration {
        self.clock
    }

    pub fn may_touch_pods(&self) -> bool {
        self.may_touch_pods
    }

    pub fn standing(&self, name: &str) -> Standing {
        self.nodes.get(name).map_or(Standing::Awaited, |vigil| vigil.standing)
    }

    pub fn add(&mut self, name: Arc<str>, has_address: bool, is_new: bool) {
        let (heard_at, silent_at) = (self.clock, self.clock);
        self.nodes.insert(name, Vigil { standing: Standing::Awaited, has_address, is_new, heard_at, silent_at });
    }

    pub fn remove(&mut self, name: &str) {
        self.nodes.remove(name);
    }

    pub fn address_changed(&mut self, name: &str, has_address: bool) {
        if let Some(vigil) = self.nodes.get_mut(name) {
            (vigil.has_address, vigil.heard_at) = (has_address, self.clock);
        }
    }

    /// Takes an answer, and says whether that changed the node's standing.
    pub fn heard(&mut self, name: &str) -> bool {
        self.nodes.get_mut(name).is_some_and(|vigil| {
            (vigil.heard_at, vigil.is_new) = (self.clock, false);
            std::mem::replace(&mut vigil.standing, Standing::Answering) != Standing::Answering
        })
    }

    /// Starts a dead node's timeout again. Pods that name the node would otherwise be evicted as fast as they are
    /// replaced.
    pub fn evicted(&mut self, name: &str) {
        if let Some(vigil) = self.nodes.get_mut(name).filter(|vigil| vigil.standing == Standing::Dead) {
            (vigil.standing, vigil.silent_at) = (Standing::Lost, self.clock);
        }
    }

    /// Advances the clock, and gives the nodes whose standing changed. `afresh` is for the first round of a term, and
    /// the first after a pause.
    pub fn round(&mut self, afresh: bool) -> Vec<Arc<str>> {
        let Timing { period, silence, eviction_timeout } = self.timing();
        self.clock += period;
        let clock = self.clock;
        let (mut voters, mut silent, mut suspect) = (0, 0, 0);
        for vigil in self.nodes.values().filter(|vigil| vigil.has_address) {
            let is_overdue = vigil.is_overdue(clock, silence);
            if is_overdue || !vigil.is_new {
                voters += 1;
                silent += usize::from(is_overdue);
                suspect += usize::from(is_overdue || clock - vigil.heard_at > period * 3 / 2);
            }
        }
        let was_braked = std::mem::replace(&mut self.braked, silent * 2 > voters);
        if self.braked && !was_braked {
            tracing::warn!(silent, nodes = voters, "most nodes are silent, so no pod is touched");
        }
        if was_braked && !self.braked {
            tracing::info!(silent, nodes = voters, "most nodes answer again");
            self.brake_lifted_at = clock;
        }
        if afresh || self.brake_lifted_at == clock {
            self.grace_until = clock + silence * SILENCES_OF_GRACE;
        }
        let in_grace = clock < self.grace_until;
        // Nodes that missed only their last probe count too, or the first of many to fall silent would lose its pods.
        self.may_touch_pods = !in_grace && suspect * 2 <= voters;

        let mut changed = Vec::new();
        for (name, vigil) in self.nodes.iter_mut().filter(|(_, vigil)| vigil.is_overdue(clock, silence)) {
            if vigil.standing < Standing::Silent {
                if in_grace {
                    continue;
                }
                vigil.silent_at = clock;
            }
            let standing = match clock - vigil.silent_at.max(self.brake_lifted_at) {
                _ if !self.may_touch_pods => Standing::Silent,
                waited if waited >= eviction_timeout => Standing::Dead,
                _ => Standing::Lost,
            };
            if std::mem::replace(&mut vigil.standing, standing) != standing {
                changed.push(name.clone());
            }
        }
        changed
    }
}
