//! The Deployment and replica planners on the store's own logic. Each mirror lags by itself, and so does each write.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use jiff::Timestamp;
use muster_control::{Cache, Outcome, Update, writes};
use muster_controllers::Rollouts;
use muster_objects::Key;
use muster_objects::well_known::{DEPLOYMENTS, NAMESPACES, PODS, REPLICA_SETS};
use muster_proto::v1::Write;
use muster_replication_controller::simulated::{Pod, REPLICA_SET, Replicas, Set, Uid};
use muster_rpc::{Identity, Service};
use muster_store::simulated::{Committed, Core};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

const EVICTION_TIMEOUT: Duration = Duration::from_secs(300);
/// The Deployment planner's two, and then the replica planner's.
pub const MIRRORS: [&str; 4] = [DEPLOYMENTS, REPLICA_SETS, REPLICA_SETS, PODS];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Job {
    Deployment(Key),
    Set(Uid),
}

struct Flight {
    job: Job,
    writes: VecDeque<Write>,
    outcomes: Vec<Outcome>,
}

pub struct Rig {
    core: Core,
    pub now: Timestamp,
    objects: BTreeMap<(&'static str, Key), Value>,
    log: Vec<Committed>,
    /// How far each mirror has read the log.
    read: [usize; 4],
    rollouts: Rollouts,
    replicas: Replicas,
    sets: Cache<Set>,
    pods: Cache<Pod>,
    queued: BTreeSet<Job>,
    timers: BTreeMap<Job, Timestamp>,
    /// How far a job's mirrors must have read before its next plan, by resource.
    awaited: BTreeMap<(Job, String), usize>,
    /// One for each planner.
    flights: [Option<Flight>; 2],
}

fn update<V: DeserializeOwned>(change: &Committed) -> Update<V> {
    let view = (!change.removed).then(|| serde_json::from_slice(&change.json).unwrap());
    Update::Changed { changes: vec![(change.key.clone(), view)], version: change.version }
}

impl Rig {
    pub fn new(random: &mut fastrand::Rng) -> Self {
        let core = Core::load(std::iter::empty(), 1, 1, EVICTION_TIMEOUT, random.fork()).unwrap();
        let (now, replicas) =
            (Timestamp::from_second(1 << 30).unwrap(), Replicas::new(random.fork(), EVICTION_TIMEOUT));
        let (objects, log, read, rollouts, sets, pods, queued, timers, awaited, flights) = Default::default();
        let mut rig =
            Self { core, now, objects, log, read, rollouts, replicas, sets, pods, queued, timers, awaited, flights };
        rig.write(writes::create(NAMESPACES, "", &json!({"metadata": {"name": "default"}})));
        rig
    }

    pub fn all(&self, resource: &'static str) -> impl Iterator<Item = &Value> {
        self.objects.iter().filter(move |((each, _), _)| *each == resource).map(|(_, object)| object)
    }

    pub fn write(&mut self, write: Write) {
        self.commit(&Identity::administrator(), write).result.unwrap();
    }

    fn commit(&mut self, caller: &Identity, write: Write) -> Outcome {
        let (result, catch_up_version) = self.core.decide(caller, None, write, self.now);
        for change in self.core.commit(self.now).unwrap() {
            let id = (change.resource, change.key.clone());
            match change.removed {
                true => self.objects.remove(&id),
                false => self.objects.insert(id, serde_json::from_slice(&change.json).unwrap()),
            };
            self.log.push(change);
        }
        Outcome { result, catch_up_version }
    }

    /// Shows a mirror up to `count` more changes.
    pub fn deliver(&mut self, mirror: usize, count: usize) {
        let unread = &self.log[self.read[mirror]..];
        let (mut keys, mut uids) = (Vec::new(), Vec::new());
        self.read[mirror] += unread.len().min(count);
        for change in unread.iter().take(count).filter(|change| change.resource == MIRRORS[mirror]) {
            match mirror {
                0 => keys.extend(self.rollouts.deployments_changed(update(change))),
                1 => keys.extend(self.rollouts.sets_changed(update(change))),
                2 => uids.extend(self.replicas.set_changed(&REPLICA_SET, self.sets.apply(update(change)).remove(0))),
                _ => self.replicas.pod_changed(&self.pods.apply(update(change))[0], self.now, &mut uids),
            }
        }
        self.queued.extend(keys.into_iter().map(Job::Deployment).chain(uids.into_iter().map(Job::Set)));
    }

    /// Lets a planner (0 for Deployments, 1 for sets) plan or send one write. Says whether it had anything to do.
    pub fn work(&mut self, planner: usize) -> bool {
        let Some(mut flight) = self.flights[planner].take() else { return self.plan(planner) };
        if let Some(write) = flight.writes.pop_front() {
            let resource = write.resource().to_owned();
            let caller = [Service::Controllers, Service::ReplicationController][planner].identity();
            flight.outcomes.push(self.commit(&caller, write));
            self.awaited.insert((flight.job.clone(), resource), self.log.len());
            self.flights[planner] = Some(flight);
            return true;
        }
        match &flight.job {
            Job::Deployment(key) => drop(self.rollouts.applied(key, &flight.outcomes)),
            Job::Set(uid) => self.replicas.applied(uid, &flight.outcomes),
        }
        self.queued.extend(flight.outcomes.iter().any(|outcome| outcome.result.is_err()).then_some(flight.job));
        true
    }

    fn plan(&mut self, planner: usize) -> bool {
        self.queued.extend(self.timers.extract_if(.., |_, due| *due <= self.now).map(|(job, _)| job));
        let has_seen = |job: &Job, mirror: usize| {
            self.awaited.get(&(job.clone(), MIRRORS[mirror].into())).is_none_or(|needed| self.read[mirror] >= *needed)
        };
        let mut own = self.queued.iter().filter(|job| matches!(job, Job::Set(_)) == (planner == 1));
        let Some(job) = own.find(|job| has_seen(job, 2 * planner) && has_seen(job, 2 * planner + 1)).cloned() else {
            return false;
        };
        self.queued.remove(&job);
        let plan = match &job {
            Job::Deployment(key) => self.rollouts.plan(key, self.now),
            Job::Set(uid) => self.replicas.plan(uid, &self.pods, self.now),
        };
        self.timers.extend(plan.again_after.map(|wait| (job.clone(), self.now + wait)));
        self.flights[planner] = Some(Flight { job, writes: plan.writes.into(), outcomes: Vec::new() });
        true
    }
}
