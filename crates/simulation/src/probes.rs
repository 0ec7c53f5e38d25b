//! A model of the node controller's calls to kubelets, and the truth about which nodes it could have reached.

use std::time::Duration;

use muster_node_controller::simulated::{Question, Testimony, Timing};
use muster_objects::Key;
use muster_objects::well_known::PODS;
use muster_proto::v1::Write;
use muster_proto::v1::write::Operation;

use crate::network::Party;
use crate::planners::{Nodes, Planner};
use crate::processes::{Input, Term, TermId};
use crate::world::{EVICTION_TIMEOUT, Event, Millis, World};
use crate::{Check, Plant, Violation};

const PERIOD: Millis = 500;
const SILENCE: Millis = 2_000;
pub const TIMING: Timing = Timing {
    period: Duration::from_millis(PERIOD),
    silence: Duration::from_millis(SILENCE),
    eviction_timeout: EVICTION_TIMEOUT,
};
/// A direct path counts once it has been open this long: a probe's deadline and the wait for the next.
const DIRECT_FOR: Millis = 3_000;
/// And a path through a witness after this: the same for the witness, and two tries, since witnesses take turns.
const WITNESSED_FOR: Millis = 8_000;

pub enum Probing {
    Round,
    Answer(usize),
    Testimony(Question, Testimony),
}

pub struct Prober {
    next_round: Millis,
    is_first_round: bool,
    targets: Vec<Target>,
}

#[derive(Clone)]
struct Target {
    /// One probe is under way at a time.
    busy_until: Millis,
    /// The UID of the Node whose facts have been fetched.
    described: String,
    /// Since when the path through each node has been open. The one through this node itself is the direct one.
    open_since: Vec<Option<Millis>>,
    /// The latest start of a stretch in which a path was open for long enough, or else the start of the term.
    reachable_at: Millis,
}

impl Prober {
    pub fn new(nodes: usize, now: Millis) -> Self {
        let target =
            Target { busy_until: 0, described: String::new(), open_since: vec![None; nodes], reachable_at: now };
        Self { next_round: now, is_first_round: true, targets: vec![target; nodes] }
    }

    fn was_paused(&self, now: Millis) -> bool {
        now > self.next_round + SILENCE / 2
    }
}

impl World<'_> {
    pub fn probe(&mut self, term: &mut Term, probing: Probing) {
        let Planner::Nodes(running, prober) = &mut term.planner else { return };
        let wired = &mut running.executor.controller;
        let concerned = match probing {
            Probing::Round => self.round(term.id, wired, prober),
            Probing::Answer(index) => {
                let (kubelet, target) = (&self.kubelets[index], &mut prober.targets[index]);
                let Some(node) = wired.nodes.get(&Key::cluster_wide(&kubelet.name)) else { return };
                let mut is_news = wired.fleet.probed(&kubelet.name, &kubelet.answer_probe());
                if *target.described != *node.uid {
                    (target.described, is_news) = (node.uid.to_string(), true);
                    wired.fleet.described(&kubelet.name, kubelet.describe(self.plant));
                }
                Vec::from_iter(is_news.then(|| kubelet.name.clone()))
            }
            Probing::Testimony(..) if prober.was_paused(self.now) => return,
            Probing::Testimony(question, testimony) => {
                Vec::from_iter(wired.fleet.witnessed(&question, testimony).then_some(question.node))
            }
        };
        running.executor.observed(concerned);
    }

    pub fn notice_pause(&self, term: &mut Term) {
        if let Planner::Nodes(running, prober) = &mut term.planner
            && prober.was_paused(self.now)
        {
            running.executor.controller.fleet.start_afresh();
        }
    }

    fn round(&mut self, id: TermId, wired: &mut Nodes, prober: &mut Prober) -> Vec<std::sync::Arc<str>> {
        self.expect(id, PERIOD, Probing::Round);
        if wired.nodes.version().is_none() {
            return Vec::new();
        }
        let afresh = std::mem::take(&mut prober.is_first_round) || prober.was_paused(self.now);
        prober.next_round = self.now + PERIOD;
        let (controller, now) = (Party::Process(id.process), self.now);
        for (index, target) in prober.targets.iter_mut().enumerate().filter(|(_, target)| target.busy_until <= now) {
            if self.network.joins(controller, Party::Node(index)) {
                let latency = self.latency();
                self.expect(id, latency, Probing::Answer(index));
            } else if self.random.bool() {
                // Otherwise the connection is refused at once.
                target.busy_until = now + SILENCE;
            }
        }
        let round = wired.fleet.round(afresh);
        round.questions.into_iter().for_each(|question| self.ask(id, question));
        round.concerned
    }

    fn ask(&mut self, id: TermId, question: Question) {
        let Some((witness, node)) = self.node_named(&question.witness).zip(self.node_named(&question.node)) else {
            return;
        };
        let (witness, timeout) = (Party::Node(witness), question.timeout.as_millis() as Millis);
        let (testimony, wait) = if !self.network.joins(Party::Process(id.process), witness) {
            (Testimony::NoAnswer, timeout + PERIOD)
        } else if self.network.joins(witness, Party::Node(node)) && self.plant != Some(Plant::LyingWitness) {
            self.count("witnesses that got through");
            (Testimony::Reached, self.latency())
        } else {
            (Testimony::Unreachable, self.latency() + if self.one_in(3) { 0 } else { timeout })
        };
        self.expect(id, wait, Probing::Testimony(question, testimony));
    }

    fn expect(&mut self, id: TermId, delay: Millis, probing: Probing) {
        self.after(delay, Event::For(id, Input::Probing(probing)));
    }

    pub fn node_named(&self, name: &str) -> Option<usize> {
        self.kubelets.iter().position(|kubelet| *kubelet.name == *name)
    }

    /// Notes which paths are open from this tick to the next, by the network alone.
    pub fn survey(&mut self, term: &mut Term) {
        let controller = term.party();
        let Planner::Nodes(running, prober) = &mut term.planner else { return };
        let (is_running, known) = (self.network.is_running(controller), &running.executor.controller.nodes);
        for (via, kubelet) in self.kubelets.iter().enumerate() {
            let is_joined = is_running && self.network.joins(controller, Party::Node(via));
            let can_witness = !kubelet.was_deleted && known.iter().any(|(key, _)| key.name == kubelet.name);
            for (index, target) in prober.targets.iter_mut().enumerate() {
                let (needed, since) =
                    (if via == index { DIRECT_FOR } else { WITNESSED_FOR }, &mut target.open_since[via]);
                if since.is_some_and(|since| since + needed <= self.now) {
                    target.reachable_at = target.reachable_at.max(self.now - needed);
                }
                let leads_on =
                    || via == index || can_witness && self.network.joins(Party::Node(via), Party::Node(index));
                *since = (is_joined && leads_on()).then(|| since.unwrap_or(self.now));
            }
        }
    }

    /// Judges the deletions that a node controller has just planned.
    pub fn check_evictions(&self, term: &Term, writes: &[Write]) -> Result<(), Violation> {
        let Planner::Nodes(_, prober) = &term.planner else { return Ok(()) };
        for write in writes.iter().filter(|write| write.resource() == PODS) {
            let Some(Operation::Delete(delete)) = &write.operation else { continue };
            let Some(pod) = delete.target.as_ref().and_then(|target| self.books.pods.get(&*target.name)) else {
                continue;
            };
            let (name, node) = (&pod.metadata.name, &pod.spec.node_name);
            let Some(index) = self.node_named(node) else { continue };
            let ago = Duration::from_millis(self.now - prober.targets[index].reachable_at);
            match delete.grace_period_seconds {
                Some(0) => Check::Eviction.require(
                    self.kubelets[index].was_deleted,
                    format_args!("{name} is removed, though {node} was never deleted"),
                ),
                _ => Check::Eviction.require(
                    ago >= EVICTION_TIMEOUT,
                    format_args!("{name} is evicted, though {node} was reachable, or the term began, {ago:?} ago"),
                ),
            }?;
        }
        Ok(())
    }
}
