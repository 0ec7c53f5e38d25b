//! A plan in the making: the writes that every planner builds from, and what each means once it has ended.

use std::time::Duration;

use jiff::Timestamp;
use muster_control::{Pace, Severity, writes};
use muster_objects::well_known::PODS;
use muster_objects::{Condition, Key, LabelSelector, Labels, Meta, OwnerReference, names};
use muster_proto::v1::write::Operation;
use muster_proto::v1::{DeleteRequest, Owner, Preconditions, Propagation, Write};
use serde::Serialize;
use serde_json::{Value, json};

use super::blueprint::Blueprint;
use super::kind::{Id, Kind, Member};
use super::pod::Pod;

pub const REPLICA_FAILURE: &str = "ReplicaFailure";
pub const FAILED_CREATE: &str = "FailedCreate";

/// An event about the workload.
#[derive(Clone, Debug, PartialEq)]
pub struct Note {
    pub severity: Severity,
    pub reason: &'static str,
    pub message: String,
}

impl Note {
    pub fn normal(reason: &'static str, message: impl Into<String>) -> Self {
        Self { severity: Severity::Normal, reason, message: message.into() }
    }

    pub fn warning(reason: &'static str, message: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, reason, message: message.into() }
    }
}

#[derive(Default)]
pub struct Meaning {
    /// Recorded if the write succeeds.
    pub notes: Vec<Note>,
    pub creates: Option<Creation>,
}

#[derive(Default)]
pub struct Creation {
    /// A name with a random end, and its prefix.
    pub generated: Option<(String, String)>,
    /// The time for which a CronJob's Job is made.
    pub run: Option<Timestamp>,
}

pub struct Steps<'a> {
    pub kind: Kind,
    pub key: &'a Key,
    pub meta: &'a Meta,
    pub now: Timestamp,
    random: &'a mut fastrand::Rng,
    pace: &'a Pace,
    creates: usize,
    /// Why it cannot create, where the store need not be asked.
    obstacle: Option<String>,
    status: Option<Value>,
    conditions: Vec<Value>,
    status_notes: Vec<Note>,
    done: Done,
}

#[derive(Default)]
pub struct Done {
    pub writes: Vec<(Meaning, Write)>,
    pub again_after: Option<Duration>,
    /// Recorded unless the plan before said the same.
    pub notice: Option<Note>,
}

/// Ownership follows labels, so it may change only for the version whose labels were judged.
pub fn as_seen(meta: &Meta) -> Preconditions {
    Preconditions { uid: meta.uid.to_string(), resource_version: meta.resource_version }
}

pub fn delete_with(propagation: Propagation, resource: &str, key: &Key, preconditions: Preconditions) -> Write {
    let (target, preconditions) = (Some(writes::target(resource, key)), Some(preconditions));
    let propagation = propagation.into();
    Operation::Delete(DeleteRequest { target, preconditions, propagation, ..DeleteRequest::default() }).into()
}

impl<'a> Steps<'a> {
    pub fn new(id: &'a Id, meta: &'a Meta, pace: &'a Pace, random: &'a mut fastrand::Rng, now: Timestamp) -> Self {
        let (creates, obstacle, status, conditions, status_notes, done) = Default::default();
        let (kind, key) = (id.0, &id.1);
        Self { kind, key, meta, now, random, pace, creates, obstacle, status, conditions, status_notes, done }
    }

    pub fn is_idle(&self) -> bool {
        self.done.writes.is_empty()
    }

    pub fn write(&mut self, write: Write, note: Option<Note>) {
        self.done.writes.push((Meaning { notes: Vec::from_iter(note), creates: None }, write));
    }

    pub fn notice(&mut self, note: Note) {
        self.done.notice = Some(note);
    }

    pub fn obstructed(&mut self, why: String) {
        self.notice(Note::warning(FAILED_CREATE, why.clone()));
        self.obstacle = Some(why);
    }

    pub fn wake_within(&mut self, wait: Duration) {
        self.done.again_after = Some(self.done.again_after.map_or(wait, |other| other.min(wait)));
    }

    /// Whether that time has come. If not, the workload is planned again then.
    pub fn has_come(&mut self, time: Timestamp) -> bool {
        if time > self.now {
            self.wake_within(time.duration_since(self.now).unsigned_abs());
        }
        time <= self.now
    }

    pub fn is_available(&mut self, pod: &Pod, min_ready_seconds: i64) -> bool {
        pod.available_at(min_ready_seconds).is_some_and(|time| self.has_come(time))
    }

    /// Whether the plan may hold another create.
    pub fn has_room(&self) -> bool {
        self.obstacle.is_none() && self.creates < self.pace.allowance(self.now).unwrap_or(1)
    }

    pub fn reference(&self) -> OwnerReference {
        OwnerReference {
            api_version: self.kind.api_version().into(),
            kind: self.kind.name().into(),
            name: (*self.key.name).into(),
            uid: self.meta.uid.clone(),
            controller: true,
            block_owner_deletion: true,
        }
    }

    pub fn create(&mut self, resource: &str, object: &impl Serialize, creation: Creation, told: Option<String>) {
        let notes = Vec::from_iter(told.map(|message| Note::normal("SuccessfulCreate", message)));
        let write = writes::create(resource, &self.key.namespace, object);
        self.done.writes.push((Meaning { notes, creates: Some(creation) }, write));
        self.creates += 1;
    }

    /// Without a `name`, it gets a random one that begins with `prefix`.
    pub fn create_pod(&mut self, mut pod: Blueprint, prefix: String, name: Option<String>, selector: &LabelSelector) {
        // It would be released at once, and another made, without end.
        if !selector.matches(&Labels::from_iter(pod.metadata.labels.clone())) {
            return self.obstructed("The selector must not depend on a label that the controller sets".into());
        }
        let is_generated = name.is_none();
        let name = name.unwrap_or_else(|| names::generate(&prefix, self.random));
        let creation = Creation { generated: is_generated.then(|| (name.clone(), prefix.clone())), run: None };
        let told = format!("Created pod: {name}");
        (pod.metadata.name, pod.metadata.generate_name) = (name, Some(prefix));
        pod.metadata.owner_references = vec![self.reference()];
        self.create(PODS, &pod, creation, Some(told));
    }

    pub fn delete_pod(&mut self, pod: Member<'_, Pod>) {
        self.delete_pod_saying(pod, Note::normal("SuccessfulDelete", format!("Deleted pod: {}", pod.0.name)));
    }

    /// Makes way for another pod. Until the back-off allows that, the finished one stays to show what went wrong.
    pub fn clear_finished_pod(&mut self, pod: Member<'_, Pod>, reason: &'static str) {
        let message = format!("Pod {} is {:?}, and is deleted to be made again", pod.0.name, pod.1.phase);
        match self.pace.allowance(self.now) {
            Ok(_) => self.delete_pod_saying(pod, Note::warning(reason, message)),
            Err(wait) => self.wake_within(wait),
        }
    }

    fn delete_pod_saying(&mut self, (key, pod): Member<'_, Pod>, note: Note) {
        if !pod.meta.is_deleting() {
            self.write(writes::delete(writes::target(PODS, key), Preconditions::uid(&pod.meta.uid), None), Some(note));
        }
    }

    pub fn adopt(&mut self, resource: &str, key: &Key, meta: &Meta) {
        let (name, uid) = (self.key.name.to_string(), self.meta.uid.to_string());
        let owner = Owner { resource: self.kind.resource().into(), name, uid };
        self.write(writes::adopt(writes::target(resource, key), as_seen(meta), owner), None);
    }

    pub fn release(&mut self, resource: &str, key: &Key, meta: &Meta) {
        if let Some(owner) = meta.controller() {
            self.write(writes::release(writes::target(resource, key), as_seen(meta), &owner.uid), None);
        }
    }

    /// Adopts the strays that `belongs` accepts, and releases the pods that it does not. Gives the adopted.
    pub fn claim_pods<'p>(
        &mut self,
        pods: &Dependents<'p, Pod>,
        belongs: impl Fn(Member<'_, Pod>) -> bool,
    ) -> Vec<Member<'p, Pod>> {
        if self.meta.is_deleting() {
            return Vec::new();
        }
        let adopted = Vec::from_iter(pods.strays.iter().copied().filter(|pod| belongs(*pod)));
        adopted.iter().for_each(|(key, pod)| self.adopt(PODS, key, &pod.meta));
        pods.owned.iter().filter(|pod| !belongs(**pod)).for_each(|(key, pod)| self.release(PODS, key, &pod.meta));
        adopted
    }

    /// `new` must serialize without its conditions.
    pub fn report<T: PartialEq + Serialize>(&mut self, stored: &T, new: &T) {
        self.status = (stored != new).then(|| json!(new));
    }

    pub fn set_condition(&mut self, condition: Value) {
        self.conditions.push(condition);
    }

    /// Recorded if the status is written.
    pub fn note(&mut self, note: Note) {
        self.status_notes.push(note);
    }

    /// Adds the write of the status. `stored` is `None` for a kind without conditions.
    pub fn finish(mut self, stored: Option<&[Condition]>) -> Done {
        let mut removed: &[&str] = &[];
        if let Some(stored) = stored.map(|conditions| Condition::find(conditions, REPLICA_FAILURE)) {
            let obstacle = self.obstacle.map(|why| Condition::new(REPLICA_FAILURE, "True", FAILED_CREATE, &why));
            match obstacle.or_else(|| self.pace.refusal.clone().filter(|_| self.creates > 0)) {
                Some(new) if stored.is_none_or(|stored| !stored.says_the_same(&new)) => {
                    self.conditions.push(json!(new));
                }
                None if self.creates == 0 && stored.is_some() => removed = &[REPLICA_FAILURE],
                _ => {}
            }
        }
        if self.status.is_some() || !self.conditions.is_empty() || !removed.is_empty() {
            let mut fields = self.status.unwrap_or_else(|| json!({}));
            if !self.conditions.is_empty() {
                fields["conditions"] = self.conditions.into();
            }
            let target = writes::target(self.kind.resource(), self.key);
            let write = writes::set_status(target, Preconditions::uid(&self.meta.uid), &fields, removed);
            self.done.writes.push((Meaning { notes: self.status_notes, creates: None }, write));
        }
        self.done
    }
}

/// What a workload controls, and what in its namespace has no controller and could be adopted.
pub struct Dependents<'a, V> {
    pub owned: Vec<Member<'a, V>>,
    pub strays: Vec<Member<'a, V>>,
}
