//! Every set with its pods: which sets a change concerns, and the writes and events of a decision. It does no I/O.

use std::collections::{BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use muster_control::{Cache, Change, Index, Outcome, Plan, Severity, Subject, Update, writes};
use muster_objects::well_known::PODS;
use muster_objects::{ApiError, Condition, Key, Reason, names};
use muster_proto::v1::{Preconditions, Write};

use crate::cover::Dismissal;
use crate::host::Host;
use crate::pace::{RATION_WAIT, Ration};
use crate::plan::{Decision, Member, Memory, decide};
use crate::pod::Pod;
use crate::rebalance::Action;
use crate::set::{Kind, REPLICA_FAILURE, Set, Writer, promote};
use crate::steps::{Event, Step, not_rebalanced, subject};

/// A pod that finishes this young, or without being ready, has failed at once.
const INFANCY: SignedDuration = SignedDuration::from_secs(30);

/// Identifies a set of any kind.
pub type Uid = Arc<str>;

pub struct Replicas {
    sets: HashMap<Uid, Entry>,
    /// Sets, by the [`term`] of one label that they select.
    selecting: Index<u64, Uid>,
    /// Pods, by their controller's UID.
    owned: Index<Box<str>>,
    /// Adoptable pods, by the [`term`] of each of their labels.
    strays: Index<u64>,
    /// Sets whose last plan tried to create pods, by namespace.
    creating: Index<Arc<str>, Uid>,
    /// Sets that ask to be spread out again.
    rebalancing: BTreeSet<Uid>,
    /// Sets that wait for a returned pod.
    returning: BTreeSet<Uid>,
    /// Empty unless there is a set of either sort.
    hosts: Cache<Host>,
    random: fastrand::Rng,
    eviction_timeout: Duration,
    ration: Ration,
    events: Vec<Event>,
}

struct Entry {
    kind: &'static Kind,
    key: Key,
    set: Arc<Set>,
    memory: Memory,
    /// The first writes of the plan under way.
    sent: Vec<Step>,
    /// Whether it asked to be spread out at its last plan.
    has_asked: bool,
    /// Whether its last plan left the status for later.
    owes_status: bool,
}

impl Entry {
    fn subject(&self) -> Subject {
        Subject {
            api_version: self.kind.api_version,
            ..Subject::new(self.kind.kind, &self.key, &self.set.metadata.uid)
        }
    }

    /// Carries out the decision's part for rebalancing, as far as that is a write.
    fn move_pod(&mut self, action: Action<'_>, random: &mut fastrand::Rng, now: Timestamp) -> Option<(Step, Write)> {
        let writer = Writer { kind: self.kind, key: &self.key, set: &self.set };
        match action {
            Action::Start(old) => {
                let name = names::generate(&writer.pod_prefix(), random);
                let write = writer.replace(&name, old);
                self.memory.rebalance.start(&self.set, old, &name, now);
                Some((Step::StartMove { name }, write))
            }
            Action::Finish { old: old @ (key, pod), new } => {
                let message = format!("Took over from {} on {}, to spread the replicas out", key.name, pod.node);
                Some((Step::FinishMove { old: subject(old), new: subject(new), message }, writes::evict(key, &pod.uid)))
            }
            Action::GiveUp { new, .. } => new.map(|pod| (Step::Delete { pod: subject(pod) }, delete(pod))),
        }
    }
}

fn delete((key, pod): Member<'_>) -> Write {
    writes::delete(writes::target(PODS, key), Preconditions::uid(&pod.uid), None)
}

/// A hash will do, since whatever an index finds is checked against the selector.
fn term(namespace: &str, label: Option<(&str, &str)>) -> u64 {
    let mut hasher = DefaultHasher::new();
    (namespace, label).hash(&mut hasher);
    hasher.finish()
}

fn set_term(key: &Key, set: &Set) -> u64 {
    term(&key.namespace, set.spec.selector.match_labels.iter().next())
}

fn stray_terms<'a>(key: &'a Key, pod: &'a Pod) -> impl Iterator<Item = u64> {
    let labels = pod.is_adoptable().then(|| pod.labels.iter().map(Some).chain([None]));
    labels.into_iter().flatten().map(|label| term(&key.namespace, label))
}

impl Replicas {
    pub fn new(random: fastrand::Rng, eviction_timeout: Duration) -> Self {
        let (selecting, owned, strays, creating, rebalancing, returning, hosts, ration, events) = Default::default();
        Self {
            sets: HashMap::new(),
            selecting,
            owned,
            strays,
            creating,
            rebalancing,
            returning,
            hosts,
            random,
            eviction_timeout,
            ration,
            events,
        }
    }

    /// Those of the calls to [`Self::plan`] and [`Self::applied`] so far.
    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    pub fn set_changed(&mut self, kind: &'static Kind, Change { key, old, new }: Change<Set>) -> Option<Uid> {
        let before = old.and_then(|old| self.sets.remove_entry(&*old.metadata.uid));
        if let Some((uid, entry)) = &before {
            self.selecting.remove(&set_term(&key, &entry.set), uid);
            self.rebalancing.remove(uid);
            if new.as_ref().is_none_or(|set| *set.metadata.uid != **uid) {
                self.creating.remove(&key.namespace, uid);
                self.returning.remove(uid);
            }
        }
        let set = new?;
        let uid = Uid::from(&*set.metadata.uid);
        self.selecting.insert(set_term(&key, &set), uid.clone());
        self.rebalancing.extend(set.rebalances.then(|| uid.clone()));
        let entry = match before.filter(|(old_uid, _)| *old_uid == uid) {
            Some((_, mut entry)) => {
                if entry.set.metadata.generation != set.metadata.generation {
                    entry.memory.pace.forgive();
                    entry.memory.cover.pace.forgive();
                }
                Entry { set, ..entry }
            }
            None => Entry {
                kind,
                key,
                set,
                memory: Memory::default(),
                sent: Vec::new(),
                has_asked: false,
                owes_status: false,
            },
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
                && !old.lost
                && new.phase.is_finished()
                && (old.ready_since.is_none() || now.duration_since(old.created) < INFANCY);
            if failed_at_once && let Some(entry) = new.controller.as_deref().and_then(|uid| self.sets.get_mut(uid)) {
                let Memory { pace, cover, .. } = &mut entry.memory;
                let pace = if old.marks.is_spare() { &mut cover.pace } else { pace };
                pace.pod_failed_at_once(now);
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

    pub fn needs_hosts(&self) -> bool {
        !self.rebalancing.is_empty() || !self.returning.is_empty()
    }

    pub fn forget_hosts(&mut self) {
        self.hosts = Cache::default();
    }

    pub fn hosts_changed(&mut self, update: Update<Host>, now: Timestamp) -> Vec<Uid> {
        let opens = |it: &Change<Host>| it.new.as_ref().is_some_and(|new| new.is_an_opening(it.old.as_deref()));
        let mut concerned = Vec::from_iter(self.returning.iter().cloned());
        if self.hosts.apply(update).iter().any(opens) {
            for uid in &self.rebalancing {
                self.sets.get_mut(uid).into_iter().for_each(|entry| entry.memory.rebalance.call_for_round(now));
            }
            concerned.extend(self.rebalancing.iter().cloned());
        }
        concerned
    }

    /// The sets that may be waiting out a refusal, and should try again now that a quota or a limit has changed.
    pub fn limits_changed(&self, namespace: &str) -> impl Iterator<Item = Uid> {
        self.creating.get(namespace).cloned()
    }

    pub fn plan(&mut self, uid: &str, pods: &Cache<Pod>, now: Timestamp) -> Plan {
        let Some(entry) = self.sets.get_mut(uid) else { return Plan::default() };
        let Entry { kind, key, set, memory, has_asked, owes_status, .. } = entry;
        if !std::mem::replace(has_asked, set.rebalances) && set.rebalances {
            memory.rebalance.call_for_round(now);
        }
        let member = |pod| pods.get(pod).filter(|_| pod.namespace == key.namespace).map(|view| (pod, &**view));
        let (owned, strays) =
            (self.owned.get(uid).filter_map(member), self.strays.get(&set_term(key, set)).filter_map(member));
        let mut decision = decide(set, owned, strays, &self.hosts, memory, self.eviction_timeout, now);
        let granted = self.ration.take(decision.cover.wanted.len(), now);
        if granted < decision.cover.wanted.len() {
            decision.cover.wanted.truncate(granted);
            decision.wake_within(RATION_WAIT);
        }
        if decision.create + granted > 0 {
            self.creating.insert(key.namespace.clone(), uid.into());
        } else {
            self.creating.remove(&key.namespace, &uid.into());
        }
        if decision.satisfied {
            memory.pace.refusal = None;
        }
        memory.rebalance = std::mem::take(&mut decision.rebalance.memory);
        memory.cover.returns = std::mem::take(&mut decision.cover.returns);
        match memory.cover.returns.is_empty() {
            true => self.returning.remove(uid),
            false => self.returning.insert(uid.into()),
        };
        let explained = std::mem::take(&mut memory.cover.explained);
        for &(lost @ (_, pod), why) in &decision.cover.exempt {
            memory.cover.explained.insert(pod.uid.clone());
            if !explained.contains(&pod.uid) {
                let message = format!("Its node is lost, and it gets no spare: {why}");
                self.events.push(Event {
                    subject: subject(lost),
                    severity: Severity::Warning,
                    reason: "NotCovered",
                    message,
                });
            }
        }

        let writer = Writer { kind, key, set };
        let mut steps = steps(&decision, &writer, &mut self.random);
        // The new pods change the status again at once, and their commit is quicker alone. A plan follows in any case:
        // for their arrival, or for their refusal.
        *owes_status = decision.create > 0 && !*owes_status && memory.pace.refusal.is_none();
        let status = decision.status.filter(|_| !*owes_status).map(|status| writer.set_status(&status));
        if let Some(Action::GiveUp { why, .. }) = &decision.rebalance.action {
            self.events.push(not_rebalanced(entry.subject(), why));
        }
        steps.extend(decision.rebalance.action.and_then(|action| entry.move_pod(action, &mut self.random, now)));
        let (sent, mut writes): (_, Vec<_>) = steps.into_iter().unzip();
        entry.sent = sent;
        writes.extend(status);
        Plan { writes, again_after: decision.again_after }
    }

    pub fn applied(&mut self, uid: &str, outcomes: &[Outcome]) {
        let Some(entry) = self.sets.get_mut(uid) else { return };
        let (subject, Entry { kind, key, set, memory, sent, .. }) = (entry.subject(), entry);
        // With the random name in it, each attempt would change the status and so call for another.
        let nameless =
            |error: &ApiError, name: String| error.message.replace(&name, &Writer { kind, key, set }.pod_prefix());
        let (mut refusal, mut cover_refusal) = (None, None);
        for (step, outcome) in std::mem::take(sent).into_iter().zip(outcomes) {
            let Err(error) = &outcome.result else {
                match step {
                    Step::Create { .. } => memory.pace.created(),
                    Step::Cover { .. } => memory.cover.pace.created(),
                    _ => {}
                }
                self.events.extend(step.events(&subject));
                continue;
            };
            match step {
                _ if matches!(error.reason, Reason::AlreadyExists | Reason::Conflict | Reason::NotLeader) => {}
                Step::Create { name } => refusal = Some(("FailedCreate", "creating", nameless(error, name))),
                Step::StartMove { name } => {
                    memory.rebalance.refused();
                    self.events.push(not_rebalanced(subject.clone(), &nameless(error, name)));
                }
                Step::Cover { name, .. } => {
                    cover_refusal = Some(("FailedCreate", "creating a spare", nameless(error, name)))
                }
                Step::Delete { .. } | Step::Dismiss { .. } if error.reason != Reason::NotFound => {
                    refusal = Some(("FailedDelete", "deleting", error.message.clone()));
                }
                _ => {}
            }
        }
        for (refusal, pace) in [(refusal, &mut memory.pace), (cover_refusal, &mut memory.cover.pace)] {
            let Some((reason, doing, message)) = refusal else { continue };
            pace.refused(Condition::new(REPLICA_FAILURE, "True", reason, &message));
            let message = format!("Error {doing}: {message}");
            self.events.push(Event { subject: subject.clone(), severity: Severity::Warning, reason, message });
        }
    }
}

/// A decision's writes to pods. Spares go first, since traffic waits for them.
fn steps(decision: &Decision<'_>, writer: &Writer<'_>, random: &mut fastrand::Rng) -> Vec<(Step, Write)> {
    let (mut steps, prefix) = (Vec::new(), writer.pod_prefix());
    for lost in decision.cover.wanted.iter().copied().map(Some).chain(std::iter::repeat_n(None, decision.create)) {
        let name = names::generate(&prefix, random);
        let write = writer.create(&name, lost);
        steps.push(match lost {
            Some(lost) => (Step::Cover { name, lost: subject(lost) }, write),
            None => (Step::Create { name }, write),
        });
    }
    steps.extend(decision.delete.iter().map(|&pod| (Step::Delete { pod: subject(pod) }, delete(pod))));
    for &Dismissal { pod, kept, is_overdue } in &decision.cover.dismiss {
        steps.push((Step::Dismiss { pod: subject(pod), kept: subject(kept), is_overdue }, delete(pod)));
    }
    // Ownership follows labels, so it may change only for the version whose labels were judged.
    let as_seen = |&(key, pod): &Member<'_>| {
        (writes::target(PODS, key), Preconditions { uid: pod.uid.to_string(), resource_version: pod.version })
    };
    let adoptions = decision.adopt.iter().map(as_seen).map(|(pod, seen)| writes::adopt(pod, seen, writer.as_owner()));
    let releases =
        decision.release.iter().map(as_seen).map(|(pod, seen)| writes::release(pod, seen, &writer.set.metadata.uid));
    steps.extend(adoptions.chain(releases).map(|write| (Step::ChangeOwner, write)));
    steps.extend(decision.cover.promote.iter().map(|&spare| (Step::Promote { spare: subject(spare) }, promote(spare))));
    steps
}

#[cfg(test)]
mod tests;
