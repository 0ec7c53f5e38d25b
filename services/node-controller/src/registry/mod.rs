//! Which machine has which name and which pod range.
//!
//! The Nodes are the only record. Each term starts from a list that holds its predecessor's writes, and the store
//! refuses those that come later, so no range is handed out twice.

mod planner;
mod pool;
#[cfg(test)]
mod tests;

use jiff::Timestamp;
use muster_control::{Controller, Mirror, Outcome, Plan, Recorder, Store};
use muster_objects::well_known::NODES;
use muster_proto::v1::{Collection, Write};
use muster_rpc::Service;
use tokio::sync::mpsc;

use self::planner::Planner;
pub use self::planner::{Application, Holder};
use self::pool::Pool;
use crate::RangeFlags;
use crate::fleet::Name;

/// Connects the [`Planner`] to the store and the join port for one term.
pub struct Registry<'a> {
    nodes: Mirror<Holder>,
    applications: &'a mut mpsc::Receiver<Application>,
    planner: Planner,
    recorder: Recorder,
}

impl<'a> Registry<'a> {
    pub fn new(store: &Store, ranges: &RangeFlags, applications: &'a mut mpsc::Receiver<Application>) -> Self {
        Self {
            nodes: Mirror::new(store, Collection::all(NODES)),
            applications,
            planner: Planner::new(Pool::new(ranges.cluster_cidr, ranges.node_cidr_mask_size)),
            recorder: Recorder::start(store, Service::NodeController.name(), ""),
        }
    }
}

impl Controller for Registry<'_> {
    type Key = Name;

    async fn observe(&mut self) -> Vec<Name> {
        if let Some(waiting) = self.planner.wake() {
            return waiting;
        }
        tokio::select! {
            changes = self.nodes.changed() => changes.into_iter().map(|change| self.planner.changed(change)).collect(),
            Some(application) = self.applications.recv() => vec![self.planner.apply(application)],
        }
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        [(NODES, self.nodes.version())].into_iter()
    }

    fn plan(&mut self, name: &Name, _: Timestamp) -> Plan {
        Plan { writes: self.planner.plan(name, &self.nodes), again_after: None }
    }

    fn applied(&mut self, name: &Name, _: &[Write], outcomes: &[Outcome]) {
        if let Some(event) = self.planner.applied(name, outcomes) {
            tracing::warn!(node = ?name, "{}", event.message);
            self.recorder.record(event.subject, event.severity, event.reason, event.message);
        }
    }
}
