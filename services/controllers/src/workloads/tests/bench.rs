//! Drives the planners, and stands in for users and kubelets.

use std::time::Duration;

use jiff::Timestamp;
use muster_control::simulated::Executor;
use muster_control::{Controller, Outcome, Plan, Update, writes};
use muster_objects::well_known::{
    CONTROLLER_REVISIONS, CRON_JOBS, DAEMON_SETS, JOBS, NODES, PERSISTENT_VOLUME_CLAIMS, PODS, STATEFUL_SETS,
};
use muster_objects::{ApiError, Key, Reason};
use muster_proto::v1::{Preconditions, Target, Write};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::storage::Storage;
use super::{is_active, is_deleting, is_ready, name};
use crate::workloads::job::Job;
use crate::workloads::kind::Id;
use crate::workloads::pod::Pod;
use crate::workloads::world::World;

impl Controller for World {
    type Key = Id;

    async fn observe(&mut self) -> Vec<Id> {
        std::future::pending().await
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        World::versions(self)
    }

    fn plan(&mut self, id: &Id, now: Timestamp) -> Plan {
        World::plan(self, id, now)
    }

    fn applied(&mut self, id: &Id, _: &[Write], outcomes: &[Outcome]) {
        World::applied(self, id, outcomes);
    }
}

pub struct Bench {
    pub storage: Storage,
    pub executor: Executor<World>,
    pub random: fastrand::Rng,
    /// The share of the controller's writes that fail.
    pub flakiness: f32,
    clock: Instant,
}

fn target(resource: &str, name: &str) -> Target {
    Target::new(resource, if resource == NODES { "" } else { "n" }, name)
}

fn parsed<V>(update: Update<Value>, read: fn(&[u8]) -> serde_json::Result<V>) -> Update<V> {
    let read = |object: Value| read(object.to_string().as_bytes()).unwrap();
    match update {
        Update::Listed { objects, version } => {
            Update::Listed { objects: objects.into_iter().map(|(key, it)| (key, read(it))).collect(), version }
        }
        Update::Changed { changes, version } => {
            Update::Changed { changes: changes.into_iter().map(|(key, it)| (key, it.map(read))).collect(), version }
        }
        Update::Interrupted(error) => Update::Interrupted(error),
    }
}

fn plain<V: DeserializeOwned>(update: Update<Value>) -> Update<V> {
    parsed(update, |json| serde_json::from_slice(json))
}

impl Bench {
    pub fn new(seed: u64) -> Self {
        let storage = Storage { now: "2026-01-01T00:00:30Z".parse().unwrap(), ..Storage::default() };
        let (executor, random) =
            (Executor::new(World::new(fastrand::Rng::with_seed(0))), fastrand::Rng::with_seed(seed));
        let mut bench = Self { storage, executor, random, flakiness: 0.0, clock: Instant::now() };
        bench.change_leader();
        bench
    }

    pub fn change_leader(&mut self) {
        self.executor = Executor::new(World::new(self.random.fork()));
        self.storage.backlog.clear();
        for resource in Vec::from_iter(self.executor.controller.versions().map(|(resource, _)| resource.to_owned())) {
            let objects = self.storage.objects.entry(resource.clone()).or_default().clone();
            self.deliver(&resource, Update::Listed { objects, version: self.storage.version });
        }
    }

    fn deliver(&mut self, resource: &str, update: Update<Value>) {
        let world = &mut self.executor.controller;
        let concerned = match resource {
            DAEMON_SETS => world.daemon_sets_changed(plain(update)),
            STATEFUL_SETS => world.stateful_sets_changed(plain(update)),
            JOBS => world.jobs_changed(parsed(update, Job::read)),
            CRON_JOBS => world.cron_jobs_changed(plain(update)),
            PODS => world.pods_changed(parsed(update, Pod::read), self.storage.now),
            CONTROLLER_REVISIONS => world.revisions_changed(plain(update)),
            PERSISTENT_VOLUME_CLAIMS => world.claims_changed(plain(update)),
            _ => world.nodes_changed(plain(update)),
        };
        self.executor.observed(concerned);
    }

    /// Shows the mirrors some of their backlog, or all of it, and then plans. Says whether there is more to do.
    pub fn turn(&mut self, lags: bool) -> bool {
        for resource in Vec::from_iter(self.storage.backlog.keys().cloned()) {
            let backlog = self.storage.backlog.get_mut(&resource).unwrap();
            let news =
                Vec::from_iter(backlog.drain(..if lags { self.random.usize(..=backlog.len()) } else { backlog.len() }));
            if let Some(&(_, _, version)) = news.last() {
                let changes = news.into_iter().map(|(key, object, _)| (key, object)).collect();
                self.deliver(&resource, Update::Changed { changes, version });
            }
        }
        let batch = self.executor.plan(self.clock, self.storage.now);
        let outcomes = Vec::from_iter(batch.writes.iter().map(|write| {
            let fails = self.random.f32() < self.flakiness;
            let result =
                if fails { Err(ApiError::new(Reason::Conflict, "by chance")) } else { self.storage.apply(write) };
            let catch_up_version = self.storage.latest.get(write.resource()).copied().unwrap_or(0);
            Outcome { result: result.map(|()| catch_up_version), catch_up_version }
        }));
        self.executor.finish(batch, outcomes, self.clock);
        self.storage.backlog.values().any(|backlog| !backlog.is_empty())
    }

    /// One turn with every kind of trouble.
    pub fn stumble(&mut self) {
        self.flakiness = 0.1;
        if self.random.u8(..40) == 0 {
            self.change_leader();
        }
        self.turn(true);
        self.advance(1);
    }

    fn advance(&mut self, seconds: u64) {
        self.clock += Duration::from_secs(seconds);
        self.storage.now += Duration::from_secs(seconds);
    }

    /// Lets time pass, and then plans until nothing is left to do.
    pub fn after(&mut self, seconds: u64) {
        self.flakiness = 0.0;
        self.advance(seconds);
        assert!((0..100).any(|_| !self.turn(false)), "it never settles");
    }

    /// Has the kubelets start and stop pods until nothing is left to do. A new leader must then agree.
    pub fn converge(&mut self) {
        self.after(200);
        for _ in 0..100 {
            let acted = self.all(PODS).iter().filter(|pod| self.tend(pod)).count();
            self.after(30);
            if acted == 0 && self.all(PODS).iter().all(|pod| !is_deleting(pod) && is_ready(pod) == is_active(pod)) {
                let version = self.storage.version;
                self.change_leader();
                self.after(0);
                return assert_eq!(self.storage.version, version, "a change went unnoticed");
            }
        }
        panic!("it never converges");
    }

    /// Does for a pod what the scheduler and its kubelet would do next, if anything.
    pub fn tend(&mut self, pod: &Value) -> bool {
        if is_deleting(pod) {
            let _ = self.storage.apply(&writes::delete(target(PODS, name(pod)), Preconditions::default(), Some(0)));
        } else if is_active(pod) && !is_ready(pod) {
            let required = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
            let node = required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0].as_str().unwrap_or("any");
            let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": self.storage.now});
            let status = json!({"phase": "Running", "conditions": [ready]});
            self.patch(PODS, name(pod), json!({"spec": {"nodeName": node}, "status": status}));
        } else {
            return false;
        }
        true
    }

    pub fn any_pod(&mut self) -> Option<Value> {
        let pods = self.all(PODS);
        self.random.choice(pods)
    }

    pub fn exit(&mut self, pod: &Value, code: i32) {
        let container =
            json!({"name": "main", "state": {"terminated": {"exitCode": code, "finishedAt": self.storage.now}}});
        let phase = if code == 0 { "Succeeded" } else { "Failed" };
        self.patch(PODS, name(pod), json!({"status": {"phase": phase, "containerStatuses": [container]}}));
    }

    pub fn create(&mut self, resource: &str, name: &str, spec: Value) {
        let object = json!({"metadata": {"name": name}, "spec": spec});
        self.storage.apply(&writes::create(resource, &target(resource, name).namespace, &object)).unwrap();
    }

    pub fn patch(&mut self, resource: &str, name: &str, patch: Value) {
        self.storage.apply(&writes::merge_patch(target(resource, name), &patch)).unwrap();
    }

    pub fn delete(&mut self, resource: &str, name: &str) {
        self.storage.apply(&writes::delete(target(resource, name), Preconditions::default(), None)).unwrap();
    }

    pub fn get(&self, resource: &str, name: &str) -> Value {
        self.storage.objects[resource][&Key::new("n", name)].clone()
    }

    pub fn all(&self, resource: &str) -> Vec<Value> {
        self.storage.objects[resource].values().cloned().collect()
    }

    pub fn active(&self) -> Vec<Value> {
        self.all(PODS).into_iter().filter(is_active).collect()
    }

    /// The reasons of the events since the last call.
    pub fn events(&mut self) -> Vec<&'static str> {
        self.executor.controller.take_events().into_iter().map(|(_, note)| note.reason).collect()
    }
}
