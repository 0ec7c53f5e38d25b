//! Connects [`Replicas`] to the store for one term.

use std::collections::HashSet;
use std::time::Duration;

use jiff::Timestamp;
use muster_control::{Change, Controller, Feed, Mirror, Outcome, Plan, Recorder, Store};
use muster_objects::well_known::{LIMIT_RANGES, NODES, PODS, REPLICA_SETS, REPLICATION_CONTROLLERS, RESOURCE_QUOTAS};
use muster_proto::v1::{Collection, Write};
use muster_rpc::Service;
use serde::de::IgnoredAny;
use tokio::time::{Instant, sleep_until};

use crate::host::Host;
use crate::pod::Pod;
use crate::replicas::{Replicas, Uid};
use crate::set::{Kind, REPLICA_SET, REPLICATION_CONTROLLER, Set};

/// How long news that changes only a status waits. A status write at once would hold up the commit of the pod's binding.
const LEISURE: Duration = Duration::from_millis(10);

pub struct ReplicaController {
    controllers: Mirror<Set>,
    replica_sets: Mirror<Set>,
    pods: Mirror<Pod>,
    /// These two only end a back-off early, so no plan waits for them.
    quotas: Mirror<IgnoredAny>,
    limit_ranges: Mirror<IgnoredAny>,
    /// Only while a set asks to be spread out again.
    hosts: Option<Feed<Host>>,
    store: Store,
    replicas: Replicas,
    recorder: Recorder,
    unhurried: HashSet<Uid>,
    unhurried_until: Instant,
}

fn is_only_reported(change: &Change<Set>) -> bool {
    let [old, new] = [&change.old, &change.new].map(|set| set.as_ref().map(|set| &set.metadata));
    old.zip(new).is_some_and(|(old, new)| (&old.uid, old.generation) == (&new.uid, new.generation))
}

fn is_only_created(change: &Change<Pod>) -> bool {
    let is_starting = |pod: &Pod| pod.controller.is_some() && pod.is_active() && pod.ready_since.is_none() && !pod.lost;
    change.old.is_none() && change.new.as_deref().is_some_and(is_starting)
}

impl ReplicaController {
    pub fn new(store: &Store, eviction_timeout: Duration) -> Self {
        Self {
            controllers: Mirror::new(store, Collection::all(REPLICATION_CONTROLLERS)),
            replica_sets: Mirror::new(store, Collection::all(REPLICA_SETS)),
            pods: Mirror::new(store, Collection::all(PODS)),
            quotas: Mirror::new(store, Collection::all(RESOURCE_QUOTAS)),
            limit_ranges: Mirror::new(store, Collection::all(LIMIT_RANGES)),
            hosts: None,
            store: store.clone(),
            replicas: Replicas::new(fastrand::Rng::new(), eviction_timeout),
            recorder: Recorder::start(store, Service::ReplicationController.name(), ""),
            unhurried: HashSet::new(),
            unhurried_until: Instant::now(),
        }
    }

    fn sets_changed(&mut self, kind: &'static Kind, changes: Vec<Change<Set>>) -> Vec<Uid> {
        let (mut urgent, mut others) = (Vec::new(), Vec::new());
        for change in changes {
            let concerned = if is_only_reported(&change) { &mut others } else { &mut urgent };
            concerned.extend(self.replicas.set_changed(kind, change));
        }
        self.put_off(others);
        urgent
    }

    fn pods_changed(&mut self, changes: &[Change<Pod>]) -> Vec<Uid> {
        let (now, mut urgent, mut others) = (Timestamp::now(), Vec::new(), Vec::new());
        for change in changes {
            self.replicas.pod_changed(change, now, if is_only_created(change) { &mut others } else { &mut urgent });
        }
        self.put_off(others);
        urgent.dedup();
        urgent
    }

    fn put_off(&mut self, sets: Vec<Uid>) {
        if self.unhurried.is_empty() {
            self.unhurried_until = Instant::now() + LEISURE;
        }
        self.unhurried.extend(sets);
    }

    fn limited_by(&self, changes: &[Change<IgnoredAny>]) -> Vec<Uid> {
        changes.iter().flat_map(|change| self.replicas.limits_changed(&change.key.namespace)).collect()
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
        if !self.replicas.needs_hosts() {
            self.hosts = None;
            self.replicas.forget_hosts();
        } else if self.hosts.is_none() {
            self.hosts = Some(Feed::new(&self.store, Collection::all(NODES), |node| Host::read(&node.json)));
        }
        tokio::select! {
            // A set's deletion or scaling should be known before what it did to the pods.
            biased;
            changes = self.controllers.changed() => self.sets_changed(&REPLICATION_CONTROLLER, changes),
            changes = self.replica_sets.changed() => self.sets_changed(&REPLICA_SET, changes),
            () = sleep_until(self.unhurried_until), if !self.unhurried.is_empty() => self.unhurried.drain().collect(),
            changes = self.pods.changed() => self.pods_changed(&changes),
            Some(update) = async { Some(self.hosts.as_mut()?.next().await) } => {
                self.replicas.hosts_changed(update, Timestamp::now())
            }
            changes = self.quotas.changed() => self.limited_by(&changes),
            changes = self.limit_ranges.changed() => self.limited_by(&changes),
        }
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        [
            (REPLICATION_CONTROLLERS, self.controllers.version()),
            (REPLICA_SETS, self.replica_sets.version()),
            (PODS, self.pods.version()),
        ]
        .into_iter()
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
