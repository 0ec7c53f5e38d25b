//! Rolls Deployments out by sizing their ReplicaSets. It sees no pods: the sets' statuses tell it enough.

mod annotations;
mod family;
mod plan;
mod rollouts;
mod sizes;
mod status;
pub(crate) mod template;
pub(crate) mod view;

use std::convert::Infallible;

use jiff::Timestamp;
use muster_control::{Controller, Feed, Mirror, Outcome, Plan, Recorder, Store, while_any};
use muster_objects::Key;
use muster_objects::well_known::{DEPLOYMENTS, REPLICA_SETS, RESOURCE_QUOTAS};
use muster_proto::v1::{Collection, Write};
use serde::de::IgnoredAny;

pub use self::rollouts::Rollouts;
use self::view::{Deployment, ReplicaSet};

pub async fn run(store: &Store) -> Infallible {
    while_any(store, DEPLOYMENTS, async || muster_control::run(DeploymentController::new(store), store).await).await
}

struct DeploymentController {
    deployments: Feed<Deployment>,
    sets: Feed<ReplicaSet>,
    /// It only ends a back-off early, so no plan waits for it.
    quotas: Mirror<IgnoredAny>,
    rollouts: Rollouts,
    recorder: Recorder,
}

impl DeploymentController {
    fn new(store: &Store) -> Self {
        Self {
            deployments: Feed::new(store, Collection::all(DEPLOYMENTS), |object| serde_json::from_slice(&object.json)),
            sets: Feed::new(store, Collection::all(REPLICA_SETS), |object| serde_json::from_slice(&object.json)),
            quotas: Mirror::new(store, Collection::all(RESOURCE_QUOTAS)),
            rollouts: Rollouts::default(),
            recorder: Recorder::start(store, "deployment-controller", ""),
        }
    }
}

impl Controller for DeploymentController {
    type Key = Key;

    async fn observe(&mut self) -> Vec<Key> {
        tokio::select! {
            // A Deployment's deletion should be known before what it did to its sets.
            biased;
            update = self.deployments.next() => self.rollouts.deployments_changed(update),
            update = self.sets.next() => self.rollouts.sets_changed(update),
            changes = self.quotas.changed() => {
                changes.iter().flat_map(|change| self.rollouts.refused_in(&change.key.namespace)).collect()
            }
        }
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        [(DEPLOYMENTS, self.rollouts.deployments.version()), (REPLICA_SETS, self.rollouts.sets.version())].into_iter()
    }

    fn plan(&mut self, key: &Key, now: Timestamp) -> Plan {
        self.rollouts.plan(key, now)
    }

    fn applied(&mut self, key: &Key, _: &[Write], outcomes: &[Outcome]) {
        for (subject, severity, reason, message) in self.rollouts.applied(key, outcomes) {
            self.recorder.record(subject, severity, reason, message);
        }
    }
}
