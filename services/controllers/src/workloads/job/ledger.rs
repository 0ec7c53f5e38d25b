//! Counts each of a Job's pods exactly once, whenever it is deleted and whichever write fails.
//!
//! A finalizer holds the pod. One plan puts its end on record in the status, a later one removes the finalizer, and a
//! third moves it from the record to the counter. Each step acts only on what the store shows of the step before.

use std::collections::{HashMap, HashSet};

use muster_kinds::Indexes;
use muster_objects::pod::Phase;

use super::policy::Action;
use super::{FAILURE_TARGET, Job, SUCCESS_CRITERIA_MET, Spec, Status};
use crate::workloads::kind::Member;
use crate::workloads::pod::Pod;

/// Bounds the size of the status. The other pods wait their turn.
const MAX_ON_RECORD: usize = 500;

pub struct Ledger<'a> {
    /// With the new counters, record and indexes.
    pub status: Status,
    /// Including the pods that are not in the counters yet.
    pub succeeded: u32,
    pub failed: u32,
    pub completed_indexes: Indexes,
    pub failed_indexes: Indexes,
    /// Why the failure policy ends the Job.
    pub fatal: Option<String>,
    /// The pods whose finalizer has done its work.
    pub discharged: Vec<Member<'a, Pod>>,
}

/// Whether the pod has failed in the Job's eyes. One that the Job itself deletes has lost its finalizer before.
pub fn has_failed(spec: &Spec, pod: &Pod) -> bool {
    if !pod.meta.is_deleting() {
        return pod.phase == Phase::Failed;
    }
    pod.is_tracked() && pod.phase != Phase::Succeeded && !(pod.is_terminating() && spec.awaits_termination())
}

impl<'a> Ledger<'a> {
    pub fn of(job: &Job, pods: &[Member<'a, Pod>]) -> Self {
        let (spec, stored) = (&job.spec, &job.status);
        let tracked = Vec::from_iter(pods.iter().copied().filter(|(_, pod)| pod.is_tracked()));
        let mut ledger = Self::open(job, &tracked);
        let on_record = stored.uncounted.succeeded.iter().chain(&stored.uncounted.failed);
        let on_record = HashSet::<&str>::from_iter(on_record.map(|uid| &**uid));
        let is_doomed = job.holding(FAILURE_TARGET).is_some();
        let has_succeeded = job.holding(SUCCESS_CRITERIA_MET).is_some();
        let closed = [ledger.completed_indexes.clone(), ledger.failed_indexes.clone()];
        let mut failures = Vec::new();
        for member @ (_, pod) in tracked {
            let index = spec.indexes().map(|count| pod.index.filter(|index| *index < count));
            match index {
                _ if on_record.contains(&*pod.meta.uid) => ledger.discharged.push(member),
                // Its index is none of the Job's.
                Some(None) => ledger.discharged.push(member),
                Some(Some(index)) if pod.phase == Phase::Succeeded => {
                    if closed.iter().any(|indexes| indexes.contains(index)) {
                        ledger.discharged.push(member);
                    } else {
                        ledger.completed_indexes.insert(index);
                    }
                }
                None if pod.phase == Phase::Succeeded => ledger.record(pod, true),
                _ if is_doomed || has_failed(spec, pod) => failures.push(member),
                _ if has_succeeded => ledger.discharged.push(member),
                _ => {}
            }
        }
        ledger.take_in_failures(spec, &failures, pods, is_doomed || has_succeeded);
        if spec.indexes().is_some() {
            ledger.succeeded = ledger.completed_indexes.count();
            ledger.status.succeeded = ledger.succeeded;
            ledger.status.completed_indexes = ledger.completed_indexes.to_string();
            ledger.status.failed_indexes = spec.backoff_limit_per_index.map(|_| ledger.failed_indexes.to_string());
        }
        ledger
    }

    /// Starts from the stored status, and counts the pods on record that have lost their finalizer.
    fn open(job: &Job, tracked: &[Member<'_, Pod>]) -> Self {
        let tracked = HashSet::<&str>::from_iter(tracked.iter().map(|(_, pod)| &*pod.meta.uid));
        let mut status = job.status.clone();
        let settle = |counter: &mut u32, record: &mut Vec<Box<str>>| {
            let total = counter.saturating_add(record.len() as u32);
            record.retain(|uid| tracked.contains(&**uid));
            *counter = total - record.len() as u32;
            total
        };
        let indexes = |text: &str| text.parse::<Indexes>().unwrap_or_default().below(job.spec.indexes().unwrap_or(0));
        Self {
            succeeded: settle(&mut status.succeeded, &mut status.uncounted.succeeded),
            failed: settle(&mut status.failed, &mut status.uncounted.failed),
            completed_indexes: indexes(&status.completed_indexes),
            failed_indexes: indexes(status.failed_indexes.as_deref().unwrap_or_default()),
            fatal: None,
            discharged: Vec::new(),
            status,
        }
    }

    fn take_in_failures(&mut self, spec: &Spec, failures: &[Member<'a, Pod>], pods: &[Member<'_, Pod>], is_over: bool) {
        let mut last_attempts = HashMap::new();
        for (_, pod) in pods.iter().filter(|_| spec.backoff_limit_per_index.is_some() && !failures.is_empty()) {
            let last = last_attempts.entry(pod.index).or_insert(0);
            *last = pod.earlier_failures.total().max(*last);
        }
        for &member @ (_, pod) in failures {
            let (action, why) = spec.pod_failure_policy.judge(member);
            if action == Action::FailJob {
                self.fatal.get_or_insert(why);
            }
            let mut is_held = false;
            if let Some((limit, index)) = spec.backoff_limit_per_index.zip(pod.index).filter(|_| !is_over) {
                let is_spent = action != Action::Ignore && pod.earlier_failures.counted >= limit;
                if (is_spent || action == Action::FailIndex) && !self.completed_indexes.contains(index) {
                    self.failed_indexes.insert(index);
                }
                // The last pod of an index is all that knows the index's failures, until the next one takes them over.
                is_held = self.is_open(index) && last_attempts.get(&pod.index) == Some(&pod.earlier_failures.total());
            }
            match (action, is_held) {
                (Action::Ignore, true) => {}
                (Action::Ignore, false) => self.discharged.push(member),
                (_, true) => self.failed = self.failed.saturating_add(1),
                (_, false) => self.record(pod, false),
            }
        }
    }

    fn record(&mut self, pod: &Pod, has_succeeded: bool) {
        let uncounted = &mut self.status.uncounted;
        let has_room = uncounted.succeeded.len() + uncounted.failed.len() < MAX_ON_RECORD;
        let (total, record) = match has_succeeded {
            true => (&mut self.succeeded, &mut uncounted.succeeded),
            false => (&mut self.failed, &mut uncounted.failed),
        };
        *total = total.saturating_add(1);
        record.extend(has_room.then(|| pod.meta.uid.clone()));
    }

    /// Whether the index has neither succeeded nor failed.
    pub fn is_open(&self, index: u32) -> bool {
        !self.completed_indexes.contains(index) && !self.failed_indexes.contains(index)
    }

    /// The lowest open index that is not below `from`.
    pub fn next_open(&self, mut from: u32) -> u32 {
        while !self.is_open(from) {
            from = self.failed_indexes.next_absent(self.completed_indexes.next_absent(from));
        }
        from
    }
}
