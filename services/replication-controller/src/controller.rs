//! Connects [`Replicas`] to the store for one term.

use std::time::Duration;

use jiff::Timestamp;
use muster_control::{Controller, Mirror, Outcome, Plan, Recorder, Store};
use muster_objects::well_known::{PODS, REPLICATION_CONTROLLERS};
use muster_proto::v1::{Collection, Write};
use muster_rpc::Service;

use crate::pod::Pod;
use crate::replicas::{Replicas, Uid};
use crate::set::{REPLICATION_CONTROLLER, Set};

pub struct ReplicaController {
    controllers: Mirror<Set>,
    pods: Mirror<Pod>,
    replicas: Replicas,
    recorder: Recorder,
}

impl ReplicaController {
    pub fn new(store: &Store, eviction_timeout: Duration) -> Self {
        Self {
            controllers: Mirror::new(store, Collection::all(REPLICATION_CONTROLLERS)),
            pods: Mirror::new(store, Collection::all(PODS)),
            replicas: Replicas::new(fastrand::Rng::new(), eviction_timeout),
            recorder: Recorder::start(store, Service::ReplicationController.name(), ""),
        }
    }

    fn record_events(&mut self) {
        for event in self.replicas.take_events() {
            self.recorder.record(event.subject, event.severity, event.reason, event.message);
        }
    }
}

impl Controller for ReplicaController {
    type Key = Uid;

    async fn observe(&mut self) -> Vec<Uid> {
        tokio::select! {
            // A set's deletion or scaling should be known before what it did to the pods.
            biased;
            changes = self.controllers.changed() => {
                changes.into_iter().filter_map(|change| self.replicas.set_changed(&REPLICATION_CONTROLLER, change)).collect()
            }
            changes = self.pods.changed() => {
                let (now, mut concerned) = (Timestamp::now(), Vec::new());
                changes.iter().for_each(|change| self.replicas.pod_changed(change, now, &mut concerned));
                concerned.dedup();
                concerned
            }
        }
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        [(REPLICATION_CONTROLLERS, self.controllers.version()), (PODS, self.pods.version())].into_iter()
    }

    fn plan(&mut self, uid: &Uid, now: Timestamp) -> Plan {
        let plan = self.replicas.plan(uid, &self.pods, now);
        self.record_events();
        plan
    }

    fn applied(&mut self, uid: &Uid, _: &[Write], outcomes: &[Outcome]) {
        self.replicas.applied(uid, outcomes);
        self.record_events();
    }
}
