//! Connects the [`Planner`] to the store for one term.

use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use muster_control::{Change, Controller, Mirror, Outcome, Plan, Recorder, Severity, Store, Subject};
use muster_objects::well_known::{
    NAMESPACES, NODES, PERSISTENT_VOLUME_CLAIMS, PERSISTENT_VOLUMES, POD_DISRUPTION_BUDGETS, PODS, STORAGE_CLASSES,
};
use muster_proto::v1::{Collection, Write};

use crate::decision::{Decision, Step, write_for};
use crate::explain::{Leader, lock};
use crate::node::Node;
use crate::planner::{Namespace, Planner};
use crate::pod::{Pod, SCHEDULER_NAME};
use crate::preemption::Budget;
use crate::volumes::{StorageClass, Volume, VolumeClaim};

pub struct Scheduler {
    nodes: Mirror<Node>,
    namespaces: Mirror<Namespace>,
    classes: Mirror<StorageClass>,
    volumes: Mirror<Volume>,
    claims: Mirror<VolumeClaim>,
    budgets: Mirror<Budget>,
    pods: Mirror<Pod>,
    planner: Arc<Mutex<Planner>>,
    /// One for each write under way.
    sent: Vec<Decision>,
    recorder: Recorder,
}

impl Scheduler {
    pub fn new(store: &Store, leader: &Leader) -> Self {
        let planner = Arc::default();
        *lock(leader) = Arc::downgrade(&planner);
        Self {
            nodes: Mirror::new(store, Collection::all(NODES)),
            namespaces: Mirror::new(store, Collection::all(NAMESPACES)),
            classes: Mirror::new(store, Collection::all(STORAGE_CLASSES)),
            volumes: Mirror::new(store, Collection::all(PERSISTENT_VOLUMES)),
            claims: Mirror::new(store, Collection::all(PERSISTENT_VOLUME_CLAIMS)),
            budgets: Mirror::new(store, Collection::all(POD_DISRUPTION_BUDGETS)),
            pods: Mirror::new(store, Collection::all(PODS)),
            planner,
            sent: Vec::new(),
            recorder: Recorder::start(store, SCHEDULER_NAME, ""),
        }
    }

    fn pass_on<V>(&self, changes: Vec<Change<V>>, follow: fn(&mut Planner, Change<V>)) -> Vec<()> {
        let mut planner = lock(&self.planner);
        changes.into_iter().for_each(|change| follow(&mut planner, change));
        Vec::from_iter(planner.has_work().then_some(()))
    }

    fn record(&mut self, Decision { key, pod, step }: &Decision) {
        let own = || Subject::new("Pod", key, &pod.uid);
        let (subject, severity, reason, message) = match step {
            Step::Bind(node) => {
                (own(), Severity::Normal, "Scheduled", format!("Successfully assigned {key} to {node}"))
            }
            Step::Wait { verdict, .. } => (own(), Severity::Warning, "FailedScheduling", verdict.to_string()),
            Step::Preempt { key, victim } => {
                let message = format!("Preempted by pod {} on node {}", pod.uid, victim.node);
                (Subject::new("Pod", key, &victim.uid.to_string()), Severity::Normal, "Preempted", message)
            }
            Step::SelectNode { .. } => return,
        };
        self.recorder.record(subject, severity, reason, message);
    }
}

impl Controller for Scheduler {
    /// All pods compete for the same nodes, so there is one plan, and what arrives meanwhile makes the next batch.
    type Key = ();

    async fn observe(&mut self) -> Vec<()> {
        tokio::select! {
            // A node's cordon, or a claim, should be known before the pods that were made after it.
            biased;
            changes = self.nodes.changed() => self.pass_on(changes, Planner::node_changed),
            changes = self.namespaces.changed() => self.pass_on(changes, Planner::namespace_changed),
            changes = self.classes.changed() => self.pass_on(changes, Planner::class_changed),
            changes = self.volumes.changed() => self.pass_on(changes, Planner::volume_changed),
            changes = self.claims.changed() => self.pass_on(changes, Planner::claim_changed),
            changes = self.budgets.changed() => self.pass_on(changes, Planner::budget_changed),
            changes = self.pods.changed() => self.pass_on(changes, Planner::pod_changed),
        }
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        [
            (PODS, self.pods.version()),
            (NODES, self.nodes.version()),
            (NAMESPACES, self.namespaces.version()),
            (STORAGE_CLASSES, self.classes.version()),
            (PERSISTENT_VOLUMES, self.volumes.version()),
            (PERSISTENT_VOLUME_CLAIMS, self.claims.version()),
            (POD_DISRUPTION_BUDGETS, self.budgets.version()),
        ]
        .into_iter()
    }

    fn plan(&mut self, (): &(), now: Timestamp) -> Plan {
        let again_after;
        (self.sent, again_after) = lock(&self.planner).plan(now);
        Plan { writes: self.sent.iter().map(write_for).collect(), again_after }
    }

    fn applied(&mut self, (): &(), _: &[Write], outcomes: &[Outcome]) {
        for (decision, outcome) in std::mem::take(&mut self.sent).iter().zip(outcomes) {
            match outcome.result {
                Ok(_) => self.record(decision),
                Err(_) => lock(&self.planner).refused(&decision.key),
            }
        }
    }
}
