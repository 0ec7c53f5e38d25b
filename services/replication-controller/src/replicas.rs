//! Every set with its pods: which sets a change concerns, and the writes and events of a decision. It does no I/O.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use muster_control::{Cache, Change, Index, Outcome, Plan, Severity, Subject, writes};
use muster_objects::well_known::PODS;
use muster_objects::{Condition, Key, Reason, names};
use muster_proto::v1::Preconditions;

use crate::pace::Pace;
use crate::plan::{Member, decide};
use crate::pod::Pod;
use crate::set::{Kind, REPLICA_FAILURE, Set, Writer};

/// A pod that finishes this young, or without being ready, has failed at once.
const INFANCY: SignedDuration = SignedDuration::from_secs(30);

/// Identifies a set of any kind.
pub type Uid = Arc<str>;

pub struct Event {
    pub subject: Subject,
    pub severity: Severity,
    pub reason: &'static str,
    pub message: String,
}

pub struct Replicas {
    sets: HashMap<Uid, Entry>,
    /// Sets, by the [`term`] of one label that they select.
    selecting: Index<u64, Uid>,
    /// Pods, by their controller's UID.
    owned: Index<Box<str>>,
    /// Adoptable pods, by the [`term`] of each of their labels.
    strays: Index<u64>,
    random: fastrand::Rng,
}

struct Entry {
    kind: &'static Kind,
    key: Key,
    set: Arc<Set>,
    pace: Pace,
    /// The first writes of the plan under way.
    sent: Vec<Step>,
}

/// A write to the pod of this name.
enum Step {
    Create(String),
    Delete(Arc<str>),
}

/// A hash will do, since whatever an index finds is checked against the selector.
fn term(namespace: &str, label: Option<(&str, &str)>) -> u64 {
    let mut hasher = DefaultHasher::new();
    (namespace, label).hash(&mut hasher);
    hasher.finish()
}

fn set_term(key: &Key, set: &Set) -> u64 {
    term(&key.namespace, set.spec.selector.iter().next())
}

fn stray_terms<'a>(key: &'a Key, pod: &'a Pod) -> impl Iterator<Item = u64> {
    let labels = pod.is_adoptable().then(|| pod.labels.iter().map(Some).chain([None]));
    labels.into_iter().flatten().map(|label| term(&key.namespace, label))
}

impl Replicas {
    pub fn new(random: fastrand::Rng) -> Self {
        let (selecting, owned, strays) = Default::default();
        Self { sets: HashMap::new(), selecting, owned, strays, random }
    }

    pub fn set_changed(&mut self, kind: &'static Kind, Change { key, old, new }: Change<Set>) -> Option<Uid> {
        let before = old.and_then(|old| self.sets.remove_entry(&*old.metadata.uid));
        if let Some((uid, entry)) = &before {
            self.selecting.remove(&set_term(&key, &entry.set), uid);
        }
        let set = new?;
        let uid = Uid::from(&*set.metadata.uid);
        self.selecting.insert(set_term(&key, &set), uid.clone());
        let entry = match before.filter(|(old_uid, _)| *old_uid == uid) {
            Some((_, mut entry)) => {
                if entry.set.metadata.generation != set.metadata.generation {
                    entry.pace.forgive();
                }
                Entry { set, ..entry }
            }
            None => Entry { kind, key, set, pace: Pace::default(), sent: Vec::new() },
        };
        self.sets.insert(uid.clone(), entry);
        Some(uid)
    }

    pub fn pod_changed(&mut self, change: &Change<Pod>, now: Timestamp, concerned: &mut Vec<Uid>) {
        let (key, old, new) = (&change.key, change.old.as_deref(), change.new.as_deref());
        if let (Some(old), Some(new)) = (old, new) {
            if old.counts_like(new) {
                return;
            }
            let failed_at_once = old.is_active()
                && new.phase.is_finished()
                && (old.ready_since.is_none() || now.duration_since(old.created) < INFANCY);
            if failed_at_once && let Some(entry) = new.controller.as_deref().and_then(|uid| self.sets.get_mut(uid)) {
                entry.pace.pod_failed_at_once(now);
            }
        }
        self.owned.follow(change, |pod| pod.controller.clone());
        old.into_iter().flat_map(|pod| stray_terms(key, pod)).for_each(|term| self.strays.remove(&term, key));
        new.into_iter().flat_map(|pod| stray_terms(key, pod)).for_each(|term| self.strays.insert(term, key.clone()));
        for pod in old.into_iter().chain(new) {
            let controller = pod.controller.as_deref().and_then(|uid| self.sets.get_key_value(uid));
            concerned.extend(controller.map(|(uid, _)| uid.clone()));
            concerned.extend(stray_terms(key, pod).flat_map(|term| self.selecting.get(&term)).cloned());
        }
    }

    pub fn plan(&mut self, uid: &str, pods: &Cache<Pod>, now: Timestamp) -> Plan {
        let Some(Entry { kind, key, set, pace, sent }) = self.sets.get_mut(uid) else { return Plan::default() };
        let member = |pod| pods.get(pod).filter(|_| pod.namespace == key.namespace).map(|view| (pod, &**view));
        let strays = self.strays.get(&set_term(key, set)).filter_map(member);
        let decision = decide(set, self.owned.get(uid).filter_map(member), strays, pace, now);
        if decision.satisfied {
            pace.refusal = None;
        }

        let (writer, mut writes) = (Writer { kind, key, set }, Vec::new());
        sent.clear();
        for _ in 0..decision.create {
            let name = names::generate(&writer.pod_prefix(), &mut self.random);
            writes.push(writer.create(&name));
            sent.push(Step::Create(name));
        }
        for (key, pod) in decision.delete {
            writes.push(writes::delete(writes::target(PODS, key), Preconditions::uid(&pod.uid), None));
            sent.push(Step::Delete(key.name.clone()));
        }
        // Ownership follows labels, so it may change only for the version whose labels were judged.
        let as_seen = |(key, pod): Member<'_>| {
            (writes::target(PODS, key), Preconditions { uid: pod.uid.to_string(), resource_version: pod.version })
        };
        writes.extend(
            decision.adopt.into_iter().map(as_seen).map(|(pod, seen)| writes::adopt(pod, seen, writer.as_owner())),
        );
        writes.extend(decision.release.into_iter().map(as_seen).map(|(pod, seen)| writes::release(pod, seen, uid)));
        writes.extend(decision.status.map(|status| writer.set_status(&status)));
        Plan { writes, again_after: decision.again_after }
    }

    pub fn applied(&mut self, uid: &str, outcomes: &[Outcome]) -> Vec<Event> {
        let Some(Entry { kind, key, set, pace, sent }) = self.sets.get_mut(uid) else { return Vec::new() };
        let subject = Subject { api_version: kind.api_version, ..Subject::new(kind.kind, key, uid) };
        let (mut events, mut refusal) = (Vec::new(), None);
        let mut record = |severity, reason, message| {
            events.push(Event { subject: subject.clone(), severity, reason, message });
        };
        for (step, outcome) in std::mem::take(sent).into_iter().zip(outcomes) {
            match (step, &outcome.result) {
                (Step::Create(name), Ok(_)) => {
                    pace.created();
                    record(Severity::Normal, "SuccessfulCreate", format!("Created pod: {name}"));
                }
                (Step::Delete(name), Ok(_)) => {
                    record(Severity::Normal, "SuccessfulDelete", format!("Deleted pod: {name}"));
                }
                (_, Err(error))
                    if matches!(error.reason, Reason::AlreadyExists | Reason::Conflict | Reason::NotLeader) => {}
                (Step::Delete(_), Err(error)) if error.reason == Reason::NotFound => {}
                (Step::Create(name), Err(error)) => {
                    // With the random name in it, each attempt would change the status and so call for another.
                    let message = error.message.replace(&name, &Writer { kind, key, set }.pod_prefix());
                    refusal = Some(("FailedCreate", "creating", message));
                }
                (Step::Delete(_), Err(error)) => refusal = Some(("FailedDelete", "deleting", error.message.clone())),
            }
        }
        if let Some((reason, doing, message)) = refusal {
            record(Severity::Warning, reason, format!("Error {doing}: {message}"));
            pace.refused(Condition::new(REPLICA_FAILURE, "True", reason, &message));
        }
        events
    }
}

#[cfg(test)]
mod tests;
