//! DaemonSets, StatefulSets, Jobs and CronJobs. They are one controller, so that they share one mirror of the pods.

mod blueprint;
mod cron_job;
mod daemon_set;
mod history;
mod job;
mod kind;
mod pod;
mod stateful_set;
mod steps;
#[cfg(test)]
mod tests;
mod world;

use std::convert::Infallible;

use futures_util::future::select_all;
use jiff::Timestamp;
use muster_control::{Controller, Feed, Mirror, Outcome, Plan, Recorder, Store, while_any_of};
use muster_objects::placement::NodeTraits;
use muster_objects::well_known::{
    CONTROLLER_REVISIONS, CRON_JOBS, DAEMON_SETS, JOBS, LIMIT_RANGES, NODES, PERSISTENT_VOLUME_CLAIMS, PODS,
    RESOURCE_QUOTAS, SERVICE_ACCOUNTS, STATEFUL_SETS,
};
use muster_proto::v1::{Collection, Write};
use serde::de::{DeserializeOwned, IgnoredAny};

use self::cron_job::CronJob;
use self::daemon_set::DaemonSet;
use self::history::Revision;
use self::job::Job;
use self::kind::{Id, Kind};
use self::pod::Pod;
use self::stateful_set::{Claim, StatefulSet};
use self::world::World;

pub async fn run(store: &Store) -> Infallible {
    let work = async || muster_control::run(WorkloadController::new(store), store).await;
    while_any_of(store, Kind::ALL.map(Kind::resource), work).await
}

struct WorkloadController {
    daemon_sets: Feed<DaemonSet>,
    stateful_sets: Feed<StatefulSet>,
    jobs: Feed<Job>,
    cron_jobs: Feed<CronJob>,
    pods: Feed<Option<Pod>>,
    revisions: Feed<Revision>,
    claims: Feed<Claim>,
    nodes: Feed<NodeTraits>,
    /// What a create can be refused for. They only end a back-off early, so no plan waits for them.
    conditions_of_entry: [Mirror<IgnoredAny>; 3],
    world: World,
    /// In the order of [`Kind::ALL`].
    recorders: [Recorder; 4],
}

fn feed<V: DeserializeOwned + Send + 'static>(store: &Store, resource: &str) -> Feed<V> {
    Feed::new(store, Collection::all(resource), |object| serde_json::from_slice(&object.json))
}

impl WorkloadController {
    fn new(store: &Store) -> Self {
        Self {
            daemon_sets: feed(store, DAEMON_SETS),
            stateful_sets: feed(store, STATEFUL_SETS),
            jobs: Feed::new(store, Collection::all(JOBS), |object| Job::read(&object.json)),
            cron_jobs: feed(store, CRON_JOBS),
            pods: Feed::new(store, Collection::all(PODS), |object| Pod::read(&object.json)),
            revisions: feed(store, CONTROLLER_REVISIONS),
            claims: feed(store, PERSISTENT_VOLUME_CLAIMS),
            nodes: feed(store, NODES),
            conditions_of_entry: [RESOURCE_QUOTAS, LIMIT_RANGES, SERVICE_ACCOUNTS]
                .map(|resource| Mirror::new(store, Collection::all(resource))),
            world: World::new(fastrand::Rng::new()),
            recorders: Kind::ALL.map(|kind| Recorder::start(store, kind.component(), "")),
        }
    }

    fn record_events(&mut self, (kind, _): &Id) {
        for (subject, note) in self.world.take_events() {
            self.recorders[*kind as usize].record(subject, note.severity, note.reason, note.message);
        }
    }
}

impl Controller for WorkloadController {
    type Key = Id;

    async fn observe(&mut self) -> Vec<Id> {
        let entry = select_all(self.conditions_of_entry.iter_mut().map(|mirror| Box::pin(mirror.changed())));
        tokio::select! {
            // A workload's deletion or scaling should be known before what it did to its dependents.
            biased;
            update = self.daemon_sets.next() => self.world.daemon_sets_changed(update),
            update = self.stateful_sets.next() => self.world.stateful_sets_changed(update),
            update = self.cron_jobs.next() => self.world.cron_jobs_changed(update),
            update = self.jobs.next() => self.world.jobs_changed(update),
            update = self.nodes.next() => self.world.nodes_changed(update),
            update = self.revisions.next() => self.world.revisions_changed(update),
            update = self.claims.next() => self.world.claims_changed(update),
            (changes, ..) = entry => {
                changes.iter().flat_map(|change| self.world.creating_in(&change.key.namespace)).collect()
            }
            update = self.pods.next() => self.world.pods_changed(update, Timestamp::now()),
        }
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        self.world.versions()
    }

    fn plan(&mut self, id: &Id, now: Timestamp) -> Plan {
        let plan = self.world.plan(id, now);
        self.record_events(id);
        plan
    }

    fn applied(&mut self, id: &Id, _: &[Write], outcomes: &[Outcome]) {
        self.world.applied(id, outcomes);
        self.record_events(id);
    }
}
