//! Connects the [`Fleet`] to the store, the kubelets and the clock for one term.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use muster_control::{Change, Controller, Mirror, Outcome, Plan, Recorder, Store};
use muster_objects::well_known::{NODES, PODS};
use muster_proto::v1::{Collection, Write};
use muster_rpc::{Credentials, Service};
use tokio::time::{Instant, Sleep};

use crate::board::Board;
use crate::fleet::{Fleet, Name};
use crate::liveness::{Testimony, Timing};
use crate::prober::{Answer, Prober};
use crate::views::{Node, Pod};

pub struct NodeController {
    nodes: Mirror<Node>,
    pods: Mirror<Pod>,
    fleet: Fleet,
    prober: Prober,
    next_round: Pin<Box<Sleep>>,
    is_first_round: bool,
    board: Board,
    recorder: Recorder,
}

impl NodeController {
    pub fn new(store: &Store, credentials: Arc<Credentials>, timing: Timing, board: Board) -> Self {
        Self {
            nodes: Mirror::new(store, Collection::all(NODES)),
            pods: Mirror::new(store, Collection { unhurried: true, ..Collection::all(PODS) }),
            fleet: Fleet::new(timing),
            prober: Prober::new(credentials, timing.silence),
            next_round: Box::pin(tokio::time::sleep(Duration::ZERO)),
            is_first_round: true,
            board,
            recorder: Recorder::start(store, Service::NodeController.name(), ""),
        }
    }

    fn nodes_changed(&mut self, changes: Vec<Change<Node>>) -> Vec<Name> {
        let Some(version) = self.nodes.version() else { return Vec::new() };
        self.board.post(&changes);
        let mut names = Vec::with_capacity(changes.len());
        for change in changes {
            let [old, new] = [&change.old, &change.new].map(|node| node.as_ref().map(|node| (&node.uid, node.kubelet)));
            if old != new {
                self.prober.dial(&change.key.name, new.and_then(|(_, address)| address));
            }
            names.push(change.key.name.clone());
            self.fleet.node_changed(change, version);
        }
        names
    }

    fn answered(&mut self, name: Name, answer: Answer) -> Vec<Name> {
        let is_news = match answer {
            Answer::Probe(probe) => {
                self.board.probed(&name, Timestamp::now());
                self.fleet.probed(&name, &probe)
            }
            Answer::Info(info) => {
                self.fleet.described(&name, *info);
                true
            }
            // It may have waited for as long as this process was paused.
            Answer::Witness(..) if self.was_paused() => false,
            Answer::Witness(question, testimony) => {
                if testimony == Testimony::Reached {
                    self.prober.redial(&question);
                }
                self.fleet.witnessed(&question, testimony)
            }
        };
        Vec::from_iter(is_news.then_some(name))
    }

    fn was_paused(&self) -> bool {
        self.next_round.deadline().elapsed() > self.fleet.timing().silence / 2
    }

    fn round(&mut self) -> Vec<Name> {
        let afresh = std::mem::take(&mut self.is_first_round) || self.was_paused();
        let Timing { period, silence, .. } = self.fleet.timing();
        // Counting from now gives every round its whole period, however late the last one was.
        self.next_round.as_mut().reset(Instant::now() + period);
        self.prober.probe_all(silence);
        let round = self.fleet.round(afresh);
        round.questions.into_iter().for_each(|question| self.prober.ask(question, period));
        round.concerned
    }
}

impl Drop for NodeController {
    fn drop(&mut self) {
        self.board.clear();
    }
}

impl Controller for NodeController {
    type Key = Name;
    const DELETIONS_PERISH: bool = true;

    async fn observe(&mut self) -> Vec<Name> {
        let is_listed = self.nodes.version().is_some();
        tokio::select! {
            // Answers that have arrived count before a round judges, and a flood of pods delays neither.
            biased;
            (name, answer) = self.prober.next() => self.answered(name, answer),
            () = &mut self.next_round, if is_listed => self.round(),
            changes = self.nodes.changed() => self.nodes_changed(changes),
            changes = self.pods.changed() => changes.iter().filter_map(|change| self.fleet.pod_changed(change)).collect(),
        }
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        [(NODES, self.nodes.version()), (PODS, self.pods.version())].into_iter()
    }

    fn plan(&mut self, name: &Name, now: Timestamp) -> Plan {
        if self.was_paused() {
            self.fleet.start_afresh();
        }
        Plan { writes: self.fleet.plan(name, &self.pods, now), again_after: None }
    }

    fn applied(&mut self, name: &Name, _: &[Write], outcomes: &[Outcome]) {
        for event in self.fleet.applied(name, outcomes) {
            tracing::info!(object = %event.subject.key, reason = event.reason, message = ?event.message);
            self.recorder.record(event.subject, event.severity, event.reason, event.message);
        }
    }
}
