//! Connects the [`Planner`] to the store for one term.

use jiff::Timestamp;
use muster_control::{Controller, Mirror, Outcome, Plan, Recorder, Severity, Store, Subject, writes};
use muster_objects::Condition;
use muster_objects::well_known::{NODES, PODS};
use muster_proto::v1::{Collection, Preconditions, Write};
use serde_json::json;

use crate::node::Node;
use crate::planner::{Decision, Planner};
use crate::pod::{POD_SCHEDULED, Pod, SCHEDULER_NAME, UNSCHEDULABLE};

pub struct Scheduler {
    nodes: Mirror<Node>,
    pods: Mirror<Pod>,
    planner: Planner,
    /// One for each write under way.
    sent: Vec<Decision>,
    recorder: Recorder,
}

impl Scheduler {
    pub fn new(store: &Store) -> Self {
        Self {
            nodes: Mirror::new(store, Collection::all(NODES)),
            pods: Mirror::new(store, Collection::all(PODS)),
            planner: Planner::default(),
            sent: Vec::new(),
            recorder: Recorder::start(store, SCHEDULER_NAME, ""),
        }
    }
}

impl Controller for Scheduler {
    /// All pods compete for the same nodes, so there is one plan, and what arrives meanwhile makes the next batch.
    type Key = ();

    async fn observe(&mut self) -> Vec<()> {
        tokio::select! {
            // A node's cordon should be known before the pods that were made after it.
            biased;
            changes = self.nodes.changed() => changes.into_iter().for_each(|change| self.planner.node_changed(change)),
            changes = self.pods.changed() => changes.into_iter().for_each(|change| self.planner.pod_changed(change)),
        }
        Vec::from_iter(self.planner.has_work().then_some(()))
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        [(PODS, self.pods.version()), (NODES, self.nodes.version())].into_iter()
    }

    fn plan(&mut self, (): &(), now: Timestamp) -> Plan {
        let again_after;
        (self.sent, again_after) = self.planner.plan(now);
        Plan { writes: self.sent.iter().map(write_for).collect(), again_after }
    }

    fn applied(&mut self, (): &(), _: &[Write], outcomes: &[Outcome]) {
        for (Decision { key, pod, choice }, outcome) in std::mem::take(&mut self.sent).into_iter().zip(outcomes) {
            if outcome.result.is_err() {
                self.planner.refused(&key);
                continue;
            }
            let (severity, reason, message) = match choice {
                Ok(node) => (Severity::Normal, "Scheduled", format!("Successfully assigned {key} to {node}")),
                Err(verdict) => (Severity::Warning, "FailedScheduling", verdict.to_string()),
            };
            self.recorder.record(Subject::new("Pod", &key, &pod.uid), severity, reason, message);
        }
    }
}

pub fn write_for(Decision { key, pod, choice }: &Decision) -> Write {
    match choice {
        Ok(node) => writes::bind(key, &pod.uid, node),
        Err(verdict) => {
            // The version keeps the verdict off a pod that someone else has placed meanwhile.
            let as_seen = Preconditions { uid: pod.uid.to_string(), resource_version: pod.version };
            let conditions = [Condition::new(POD_SCHEDULED, "False", UNSCHEDULABLE, verdict)];
            writes::set_status(writes::target(PODS, key), as_seen, &json!({"conditions": conditions}), &[])
        }
    }
}
