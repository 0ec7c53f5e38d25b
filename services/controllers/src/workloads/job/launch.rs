//! Keeps the right pods of a running Job at work, and waits after failures.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::time::Duration;

use jiff::Timestamp;
use muster_control::Backoff;
use muster_objects::pod::Phase;
use muster_objects::well_known::JOB_TRACKING_FINALIZER;
use serde_json::{Value, json};

use super::Spec;
use super::ledger::{Ledger, has_failed};
use super::policy::Action;
use crate::workloads::blueprint::Blueprint;
use crate::workloads::kind::Member;
use crate::workloads::pod::{Failures, Pod};
use crate::workloads::steps::Steps;

const RETRY: Backoff = Backoff { first: Duration::from_secs(10), longest: Duration::from_secs(360) };
const INDEX: &str = "batch.kubernetes.io/job-completion-index";
const INDEX_VARIABLE: &str = "JOB_COMPLETION_INDEX";
/// What a generated name has room for, before its random end.
const MAX_PREFIX_LENGTH: usize = 58;

/// The active pods that must go: those of no use, and then those that have got least far.
pub fn surplus<'a>(spec: &Spec, ledger: &Ledger<'_>, active: &[Member<'a, Pod>]) -> Vec<Member<'a, Pod>> {
    let mut ranked = active.to_vec();
    ranked.sort_by_key(|(_, pod)| {
        Reverse((
            pod.is_bound,
            pod.phase == Phase::Running,
            pod.ready_since.is_some(),
            Reverse(pod.meta.creation_timestamp),
        ))
    });
    let mut taken = HashSet::new();
    let (mut useful, mut surplus): (Vec<_>, Vec<_>) = ranked.into_iter().partition(|(_, pod)| {
        let is_needed = |count| pod.index.is_some_and(|at| at < count && ledger.is_open(at) && taken.insert(at));
        spec.indexes().is_none_or(is_needed)
    });
    surplus.extend(useful.drain(wanted(spec, ledger, active.len()).min(useful.len())..));
    surplus
}

fn wanted(spec: &Spec, ledger: &Ledger<'_>, active: usize) -> usize {
    let parallelism = spec.parallelism as usize;
    match spec.completions {
        _ if spec.suspend => 0,
        Some(completions) => parallelism.min(completions.saturating_sub(ledger.succeeded) as usize),
        // The first success says that the queue of work is empty.
        None if ledger.succeeded > 0 => parallelism.min(active),
        None => parallelism,
    }
}

/// Creates the pods that the Job lacks.
pub fn launch(spec: &Spec, ledger: &Ledger<'_>, pods: &[Member<'_, Pod>], steps: &mut Steps<'_>) {
    let views = || pods.iter().map(|(_, pod)| *pod);
    let busy = || views().filter(|pod| pod.is_active() || (spec.awaits_termination() && pod.is_terminating()));
    let mut missing =
        wanted(spec, ledger, views().filter(|pod| pod.is_active()).count()).saturating_sub(busy().count());
    if missing == 0 || (spec.backoff_limit_per_index.is_none() && !has_waited(pods, steps)) {
        return;
    }
    let mut pod = Blueprint::of(&spec.template);
    pod.metadata.finalizers.retain(|name| name != JOB_TRACKING_FINALIZER);
    pod.metadata.finalizers.push(JOB_TRACKING_FINALIZER.into());
    let Some(count) = spec.indexes() else {
        while missing > 0 && steps.has_room() {
            steps.create_pod(pod.clone(), format!("{}-", steps.key.name), None, &spec.selector);
            missing -= 1;
        }
        return;
    };
    let (taken, past) = (HashSet::<u32>::from_iter(busy().filter_map(|pod| pod.index)), past_of_indexes(spec, pods));
    let open = std::iter::successors(Some(ledger.next_open(0)), |index| Some(ledger.next_open(index.checked_add(1)?)));
    for index in open.take_while(|index| *index < count).filter(|index| !taken.contains(index)) {
        if missing == 0 || !steps.has_room() {
            break;
        }
        let (failures, failed_at) = past.get(&index).copied().unwrap_or_default();
        if failed_at.is_none_or(|time| is_due(time, failures.total(), steps)) {
            create_indexed(spec, pod.clone(), index, failures, steps);
            missing -= 1;
        }
    }
}

/// When a pod failed by itself. One that was deleted says nothing about the next, which need not wait.
fn failed_at(pod: &Pod) -> Option<Timestamp> {
    pod.ending.as_ref().filter(|_| pod.phase == Phase::Failed && !pod.meta.is_deleting()).map(|ending| ending.time)
}

/// Whether the back-off for the failures since the last success is over. It is read from the pods, so that a new leader
/// keeps it.
fn has_waited(pods: &[Member<'_, Pod>], steps: &mut Steps<'_>) -> bool {
    let successes = pods.iter().filter(|(_, pod)| pod.phase == Phase::Succeeded);
    let last_success = successes.filter_map(|(_, pod)| Some(pod.ending.as_ref()?.time)).max();
    let failures = || pods.iter().filter_map(|(_, pod)| failed_at(pod)).filter(|time| Some(*time) >= last_success);
    failures().max().is_none_or(|last| is_due(last, failures().count() as u32, steps))
}

fn is_due(failed_at: Timestamp, failures: u32, steps: &mut Steps<'_>) -> bool {
    failed_at.checked_add(RETRY.delay(failures)).ok().is_none_or(|time| steps.has_come(time))
}

/// For a Job that counts by index: each index's failures so far, and the time of the last.
fn past_of_indexes(spec: &Spec, pods: &[Member<'_, Pod>]) -> HashMap<u32, (Failures, Option<Timestamp>)> {
    let mut past = HashMap::<u32, (Failures, Option<Timestamp>)>::new();
    for &member @ (_, pod) in pods {
        let Some(index) = spec.backoff_limit_per_index.and(pod.index) else { continue };
        let mut failures = pod.earlier_failures;
        if has_failed(spec, pod) {
            let is_ignored = spec.pod_failure_policy.judge(member).0 == Action::Ignore;
            let count = if is_ignored { &mut failures.ignored } else { &mut failures.counted };
            *count = count.saturating_add(1);
        }
        let known = past.entry(index).or_default();
        if failures.total() > known.0.total() {
            *known = (failures, failed_at(pod));
        }
    }
    past
}

fn create_indexed(spec: &Spec, mut pod: Blueprint, index: u32, failures: Failures, steps: &mut Steps<'_>) {
    let (job, end) = (&*steps.key.name, format!("-{index}-"));
    pod.label(INDEX, index);
    pod.annotate(INDEX, index);
    if spec.backoff_limit_per_index.is_some() {
        pod.annotate("batch.kubernetes.io/job-index-failure-count", failures.counted);
    }
    if failures.ignored > 0 {
        pod.annotate("batch.kubernetes.io/job-index-ignored-failure-count", failures.ignored);
    }
    pod.spec.insert("hostname".into(), format!("{job}-{index}").into());
    let source = json!({"fieldRef": {"apiVersion": "v1", "fieldPath": format!("metadata.labels['{INDEX}']")}});
    let tell_index = |container: &mut Value| {
        let mut variables = container["env"].as_array().cloned().unwrap_or_default();
        if variables.iter().all(|variable| variable["name"] != INDEX_VARIABLE) {
            variables.push(json!({"name": INDEX_VARIABLE, "valueFrom": source}));
        }
        container["env"] = variables.into();
    };
    for list in ["initContainers", "containers"] {
        pod.edit_list(list, |containers| containers.iter_mut().for_each(tell_index));
    }
    let prefix = format!("{}{end}", &job[..job.floor_char_boundary(MAX_PREFIX_LENGTH - end.len())]);
    steps.create_pod(pod, prefix, None, &spec.selector);
}
