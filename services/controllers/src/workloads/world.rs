//! Every workload with its dependents: which workloads a change concerns, and what is remembered from one plan to the
//! next. It does no I/O.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use muster_control::{Cache, Change, Index, Outcome, Pace, Plan, Subject, Update};
use muster_objects::placement::NodeTraits;
use muster_objects::well_known::{
    CONTROLLER_REVISIONS, CRON_JOBS, DAEMON_SETS, JOBS, NODES, PERSISTENT_VOLUME_CLAIMS, PODS, STATEFUL_SETS,
};
use muster_objects::{Condition, Key, Labels, Meta, Reason};

use super::cron_job::{self, CronJob};
use super::daemon_set::{self, DaemonSet};
use super::history::{History, Revision};
use super::job::{self, Job};
use super::kind::{Id, Kind, Member, Workload};
use super::pod::Pod;
use super::stateful_set::{self, Claim, Claims, StatefulSet};
use super::steps::{Dependents, FAILED_CREATE, Meaning, Note, REPLICA_FAILURE, Steps};

/// A pod that finishes this young, or without being ready, has failed at once.
const INFANCY: SignedDuration = SignedDuration::from_secs(30);

/// Objects that workloads may control.
struct Table<V> {
    all: Cache<V>,
    meta: fn(&V) -> &Meta,
    /// By their controller's UID.
    owned: Index<Box<str>>,
    /// By namespace.
    strays: Index<Arc<str>>,
}

fn is_stray(meta: &Meta) -> bool {
    meta.controller().is_none() && !meta.is_deleting()
}

fn controller_of(key: &Key, meta: &Meta) -> Option<Id> {
    meta.controller().and_then(|owner| Some((Kind::of(owner)?, Key::new(&key.namespace, &owner.name))))
}

impl<V> Table<V> {
    fn new(meta: fn(&V) -> &Meta) -> Self {
        Self { all: Cache::default(), meta, owned: Index::default(), strays: Index::default() }
    }

    /// Gives the changes, and the controllers that they concern.
    fn apply(&mut self, update: Update<V>) -> (Vec<Change<V>>, Vec<Id>) {
        let (changes, meta, mut concerned) = (self.all.apply(update), self.meta, Vec::new());
        for change in &changes {
            self.owned.follow(change, |it| meta(it).controller().map(|owner| owner.uid.clone()));
            self.strays.follow(change, |it| is_stray(meta(it)).then(|| change.key.namespace.clone()));
            let views = change.old.iter().chain(&change.new);
            concerned.extend(views.filter_map(|it| controller_of(&change.key, meta(it))));
        }
        concerned.dedup();
        (changes, concerned)
    }

    fn members<'a>(&'a self, keys: impl Iterator<Item = &'a Key>, namespace: &str) -> Vec<Member<'a, V>> {
        keys.filter(|key| &*key.namespace == namespace).filter_map(|key| Some((key, &**self.all.get(key)?))).collect()
    }

    fn owned_by(&self, key: &Key, uid: &str) -> Vec<Member<'_, V>> {
        self.members(self.owned.get(uid), &key.namespace)
    }

    fn dependents(&self, key: &Key, uid: &str) -> Dependents<'_, V> {
        let strays = self.members(self.strays.get(&key.namespace), &key.namespace);
        Dependents { owned: self.owned_by(key, uid), strays }
    }

    /// The labels of an object that has become adoptable, or has got other labels while it was.
    fn newly_adoptable<'a>(&self, change: &'a Change<V>) -> Option<&'a Labels> {
        let [old, new] = [&change.old, &change.new].map(|it| it.as_deref().map(self.meta).filter(|it| is_stray(it)));
        new.filter(|new| old.is_none_or(|old| (&old.uid, &old.labels) != (&new.uid, &new.labels))).map(|it| &it.labels)
    }
}

#[derive(Default)]
struct Memory {
    uid: Box<str>,
    pace: Pace,
    /// What the writes under way mean.
    sent: Vec<Meaning>,
    notice: Option<Note>,
    /// The last run that a CronJob started.
    started: Option<Timestamp>,
}

pub struct World {
    daemon_sets: Cache<DaemonSet>,
    stateful_sets: Cache<StatefulSet>,
    cron_jobs: Cache<CronJob>,
    jobs: Table<Job>,
    pods: Table<Pod>,
    revisions: Table<Revision>,
    claims: Table<Claim>,
    nodes: Cache<NodeTraits>,
    memories: HashMap<Id, Memory>,
    /// Workloads whose last plan tried to create something, by namespace.
    creating: Index<Arc<str>, Id>,
    random: fastrand::Rng,
    events: Vec<(Subject, Note)>,
}

fn subject((kind, key): &Id, uid: &str) -> Subject {
    Subject { api_version: kind.api_version(), ..Subject::new(kind.name(), key, uid) }
}

/// Each `*_changed` gives the workloads that need a plan.
impl World {
    pub fn new(random: fastrand::Rng) -> Self {
        let (daemon_sets, stateful_sets, cron_jobs, nodes, memories, creating, events) = Default::default();
        Self {
            jobs: Table::new(Job::meta),
            pods: Table::new(|pod| &pod.meta),
            revisions: Table::new(|revision| &revision.metadata),
            claims: Table::new(|claim| &claim.metadata),
            daemon_sets,
            stateful_sets,
            cron_jobs,
            nodes,
            memories,
            creating,
            random,
            events,
        }
    }

    pub fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        [
            (DAEMON_SETS, self.daemon_sets.version()),
            (STATEFUL_SETS, self.stateful_sets.version()),
            (JOBS, self.jobs.all.version()),
            (CRON_JOBS, self.cron_jobs.version()),
            (PODS, self.pods.all.version()),
            (CONTROLLER_REVISIONS, self.revisions.all.version()),
            (PERSISTENT_VOLUME_CLAIMS, self.claims.all.version()),
            (NODES, self.nodes.version()),
        ]
        .into_iter()
    }

    pub fn take_events(&mut self) -> Vec<(Subject, Note)> {
        std::mem::take(&mut self.events)
    }

    /// The workloads that may be waiting out a refusal.
    pub fn creating_in(&self, namespace: &str) -> impl Iterator<Item = Id> {
        self.creating.get(namespace).cloned()
    }

    pub fn daemon_sets_changed(&mut self, update: Update<DaemonSet>) -> Vec<Id> {
        let changes = self.daemon_sets.apply(update);
        self.follow(Kind::DaemonSet, changes)
    }

    pub fn stateful_sets_changed(&mut self, update: Update<StatefulSet>) -> Vec<Id> {
        let changes = self.stateful_sets.apply(update);
        self.follow(Kind::StatefulSet, changes)
    }

    pub fn cron_jobs_changed(&mut self, update: Update<CronJob>) -> Vec<Id> {
        let changes = self.cron_jobs.apply(update);
        self.follow(Kind::CronJob, changes)
    }

    pub fn jobs_changed(&mut self, update: Update<Job>) -> Vec<Id> {
        let (changes, cron_jobs) = self.jobs.apply(update);
        [self.follow(Kind::Job, changes), cron_jobs].concat()
    }

    fn follow<Spec, Status>(&mut self, kind: Kind, changes: Vec<Change<Workload<Spec, Status>>>) -> Vec<Id> {
        let follow = |Change { key, old, new }: Change<Workload<Spec, Status>>| {
            let (id, [old, new]) = ((kind, key), [&old, &new].map(|it| it.as_deref().map(Workload::meta)));
            match old.zip(new).filter(|(old, new)| old.uid == new.uid) {
                Some((old, new)) if old.generation == new.generation => {}
                Some(_) => self.memories.get_mut(&id).into_iter().for_each(|memory| memory.pace.forgive()),
                None => {
                    self.memories.remove(&id);
                    self.creating.remove(&id.1.namespace, &id);
                }
            }
            id
        };
        changes.into_iter().map(follow).collect()
    }

    pub fn nodes_changed(&mut self, update: Update<NodeTraits>) -> Vec<Id> {
        let matters = self.nodes.apply(update).iter().any(|change| change.old != change.new);
        self.daemon_sets.iter().take_while(|_| matters).map(|(key, _)| (Kind::DaemonSet, key.clone())).collect()
    }

    pub fn revisions_changed(&mut self, update: Update<Revision>) -> Vec<Id> {
        let (changes, mut concerned) = self.revisions.apply(update);
        for change in &changes {
            self.find_adopters(&change.key, self.revisions.newly_adoptable(change), &mut concerned);
        }
        concerned
    }

    pub fn claims_changed(&mut self, update: Update<Claim>) -> Vec<Id> {
        let (changes, mut concerned) = self.claims.apply(update);
        for Change { key, .. } in &changes {
            // In `TEMPLATE-SET-ORDINAL`, the set's name may begin after any hyphen.
            let Some((stem, _)) = stateful_set::identity(&key.name) else { continue };
            let names = stem.match_indices('-').map(|(at, _)| &stem[at + 1..]);
            concerned.extend(names.filter_map(|name| self.stateful_set_named(&key.namespace, name)));
        }
        concerned
    }

    pub fn pods_changed(&mut self, update: Update<Option<Pod>>, now: Timestamp) -> Vec<Id> {
        let mut waiting = Vec::new();
        let update = match update {
            Update::Interrupted(error) => Update::Interrupted(error),
            Update::Listed { objects, version } => {
                let objects = objects.into_iter().filter_map(|(key, pod)| Some((key, pod?))).collect();
                Update::Listed { objects, version }
            }
            Update::Changed { changes, version } => {
                // Anyone's pod may have held a name that a StatefulSet needs.
                for (key, _) in changes.iter().filter(|(_, pod)| pod.is_none()) {
                    let set = stateful_set::identity(&key.name);
                    waiting.extend(set.and_then(|(set, _)| self.stateful_set_named(&key.namespace, set)));
                }
                let changes = changes.into_iter().map(|(key, pod)| (key, pod.flatten())).collect();
                Update::Changed { changes, version }
            }
        };
        let (changes, mut concerned) = self.pods.apply(update);
        concerned.append(&mut waiting);
        for change in &changes {
            self.find_adopters(&change.key, self.pods.newly_adoptable(change), &mut concerned);
            let (Some(old), Some(new)) = (&change.old, &change.new) else { continue };
            let is_young = old.ready_since.is_none() || now.duration_since(old.meta.creation_timestamp) < INFANCY;
            // A Job's pods are meant to finish, and it has a back-off of its own.
            let owner = || controller_of(&change.key, &new.meta).filter(|(kind, _)| *kind != Kind::Job);
            if old.is_active() && new.phase.is_finished() && !new.meta.is_deleting() && is_young {
                let memory = owner().and_then(|id| self.memories.get_mut(&id));
                memory.into_iter().for_each(|memory| memory.pace.pod_failed_at_once(now));
            }
        }
        concerned
    }

    fn stateful_set_named(&self, namespace: &str, name: &str) -> Option<Id> {
        let key = Key::new(namespace, name);
        self.stateful_sets.get(&key).map(|_| (Kind::StatefulSet, key.clone()))
    }

    fn find_adopters(&self, stray: &Key, labels: Option<&Labels>, found: &mut Vec<Id>) {
        let (Some(labels), namespace) = (labels, &*stray.namespace) else { return };
        let selectors = (self.daemon_sets.in_namespace(namespace))
            .map(|(key, it)| (Kind::DaemonSet, key, &it.spec.selector))
            .chain(
                self.stateful_sets.in_namespace(namespace).map(|(key, it)| (Kind::StatefulSet, key, &it.spec.selector)),
            )
            .chain(self.jobs.all.in_namespace(namespace).map(|(key, it)| (Kind::Job, key, &it.spec.selector)));
        found.extend(selectors.filter(|(.., it)| it.matches(labels)).map(|(kind, key, _)| (kind, key.clone())));
    }

    pub fn plan(&mut self, id: &Id, now: Timestamp) -> Plan {
        self.try_plan(id, now).unwrap_or_default()
    }

    /// `None` if the workload is gone.
    fn try_plan(&mut self, id @ (kind, key): &Id, now: Timestamp) -> Option<Plan> {
        let meta = match kind {
            Kind::DaemonSet => self.daemon_sets.get(key)?.meta(),
            Kind::StatefulSet => self.stateful_sets.get(key)?.meta(),
            Kind::Job => self.jobs.all.get(key)?.meta(),
            Kind::CronJob => self.cron_jobs.get(key)?.meta(),
        };
        let uid = &*meta.uid;
        let memory = self.memories.entry(id.clone()).or_insert_with(|| Memory { uid: uid.into(), ..Memory::default() });
        let mut steps = Steps::new(id, meta, &memory.pace, &mut self.random, now);
        let pods = || self.pods.dependents(key, uid);
        let history = || History { revisions: self.revisions.dependents(key, uid), all: &self.revisions.all };
        let conditions = match kind {
            Kind::DaemonSet => {
                let set = self.daemon_sets.get(key)?;
                daemon_set::plan(set, &pods(), &history(), &self.nodes, &mut steps);
                Some(&set.status.conditions[..])
            }
            Kind::StatefulSet => {
                let set = self.stateful_sets.get(key)?;
                let claims = Claims { all: &self.claims.all, owned: self.claims.owned_by(key, uid) };
                stateful_set::plan(set, &pods(), &history(), &claims, &mut steps);
                Some(&set.status.conditions[..])
            }
            Kind::Job => {
                let job = self.jobs.all.get(key)?;
                job::plan(job, &pods(), &mut steps);
                job.is_managed_here().then_some(&job.status.conditions[..])
            }
            Kind::CronJob => {
                cron_job::plan(self.cron_jobs.get(key)?, &self.jobs.owned_by(key, uid), memory.started, &mut steps);
                None
            }
        };
        let done = steps.finish(conditions);
        let (sent, writes): (Vec<_>, _) = done.writes.into_iter().unzip();
        if sent.iter().any(|meaning| meaning.creates.is_some()) {
            self.creating.insert(key.namespace.clone(), id.clone());
        } else {
            self.creating.remove(&key.namespace, id);
            memory.pace.refusal = None;
        }
        if memory.notice != done.notice {
            self.events.extend(done.notice.clone().map(|note| (subject(id, uid), note)));
        }
        (memory.sent, memory.notice) = (sent, done.notice);
        Some(Plan { writes, again_after: done.again_after })
    }

    pub fn applied(&mut self, id: &Id, outcomes: &[Outcome]) {
        let Some(memory) = self.memories.get_mut(id) else { return };
        let (mut notes, mut refusal) = (Vec::new(), None);
        for (meaning, outcome) in std::mem::take(&mut memory.sent).into_iter().zip(outcomes) {
            notes.extend(meaning.notes.into_iter().filter(|_| outcome.result.is_ok()));
            let Some(creation) = meaning.creates else { continue };
            match (&outcome.result, creation.generated) {
                (Ok(_), _) => {
                    memory.pace.created();
                    memory.started = creation.run;
                }
                (Err(error), _) if matches!(error.reason, Reason::Conflict | Reason::NotLeader) => {}
                (Err(error), Some(_)) if error.reason == Reason::AlreadyExists => {}
                // With the random name in it, each attempt would change the status and so call for another.
                (Err(error), Some((name, prefix))) => {
                    refusal.get_or_insert((error.reason, error.message.replace(&name, &prefix)));
                }
                (Err(error), None) => drop(refusal.get_or_insert((error.reason, error.message.clone()))),
            }
        }
        if let Some((reason, message)) = refusal {
            let failure = Condition::new(REPLICA_FAILURE, "True", FAILED_CREATE, &message);
            // One name that is taken must not hold up the others.
            if reason == Reason::AlreadyExists {
                memory.pace.refusal = Some(failure);
            } else {
                memory.pace.refused(failure);
            }
            notes.push(Note::warning(FAILED_CREATE, format!("Error creating: {message}")));
        }
        self.events.extend(notes.into_iter().map(|note| (subject(id, &memory.uid), note)));
    }
}
