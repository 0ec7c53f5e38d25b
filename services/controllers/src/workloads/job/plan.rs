//! The Job planner: count the pods, judge the Job, and then either run it or wind it up.

use jiff::{SignedDuration, Timestamp};
use muster_control::writes;
use muster_objects::time::whole_seconds;
use muster_objects::well_known::{JOB_TRACKING_FINALIZER, JOBS, PODS};
use muster_objects::{Condition, Key};
use muster_proto::v1::write::Operation;
use muster_proto::v1::{PatchRequest, PatchType, Propagation};
use serde_json::json;

use super::ledger::Ledger;
use super::{COMPLETE, FAILED, FAILURE_TARGET, Job, SUCCESS_CRITERIA_MET, Status, launch};
use crate::workloads::kind::Member;
use crate::workloads::pod::Pod;
use crate::workloads::steps::{Dependents, Note, Steps, as_seen, delete_with};

const SUSPENDED: &str = "Suspended";
const FAILURE_REASONS: [&str; 5] =
    ["PodFailurePolicy", "BackoffLimitExceeded", "DeadlineExceeded", "MaxFailedIndexesExceeded", "FailedIndexes"];

pub fn plan(job: &Job, pods: &Dependents<'_, Pod>, steps: &mut Steps<'_>) {
    expire(job, steps);
    if !job.is_managed_here() {
        return;
    }
    if job.end().is_some() || job.meta().is_deleting() {
        return pods.owned.iter().for_each(|pod| set_tracked(*pod, false, steps));
    }
    for adopted in steps.claim_pods(pods, |(_, pod)| job.spec.selector.matches(&pod.meta.labels)) {
        set_tracked(adopted, true, steps);
    }
    if !steps.is_idle() {
        return;
    }
    let (pods, now) = (&pods.owned[..], whole_seconds(steps.now));
    let active = Vec::from_iter(pods.iter().copied().filter(|(_, pod)| pod.is_active()));
    let mut ledger = Ledger::of(job, pods);
    ledger.status.active = active.len();
    ledger.status.ready = Some(active.iter().filter(|(_, pod)| pod.ready_since.is_some()).count());
    ledger.status.terminating = Some(pods.iter().filter(|(_, pod)| pod.is_terminating()).count());
    ledger.discharged.iter().for_each(|pod| set_tracked(*pod, false, steps));

    if let Some(verdict) = job.holding(FAILURE_TARGET).or(job.holding(SUCCESS_CRITERIA_MET)) {
        // Each goes once it is discharged, or else its deletion could be taken for a failure.
        active.iter().filter(|(_, pod)| !pod.is_tracked()).for_each(|pod| steps.delete_pod(*pod));
        if pods.iter().all(|(_, pod)| !pod.is_tracked() && !pod.is_active() && !pod.is_terminating()) {
            conclude(verdict, &mut ledger.status, steps);
        }
    } else {
        let was_suspended = job.holding(SUSPENDED).is_some();
        if !job.spec.suspend && (was_suspended || job.status.start_time.is_none()) {
            ledger.status.start_time = Some(now);
        }
        match judge(job, &ledger, &active, steps) {
            // Nothing is done about a verdict until it is stored, so that it cannot change half way.
            Some(verdict) => set_condition(&verdict, steps),
            None => {
                if job.spec.suspend != was_suspended {
                    announce_suspension(job.spec.suspend, steps);
                }
                run(job, &ledger, pods, &active, steps);
            }
        }
    }
    steps.report(&job.status, &ledger.status);
}

fn run(job: &Job, ledger: &Ledger<'_>, pods: &[Member<'_, Pod>], active: &[Member<'_, Pod>], steps: &mut Steps<'_>) {
    let surplus = launch::surplus(&job.spec, ledger, active);
    for &pod in &surplus {
        // With its finalizer on, its deletion would count as a failure.
        if pod.1.is_tracked() { set_tracked(pod, false, steps) } else { steps.delete_pod(pod) }
    }
    if surplus.is_empty() {
        // Such a pod was about to be deleted, and is wanted after all.
        active.iter().for_each(|pod| set_tracked(*pod, true, steps));
        launch::launch(&job.spec, ledger, pods, steps);
    }
}

fn judge(job: &Job, ledger: &Ledger<'_>, active: &[Member<'_, Pod>], steps: &mut Steps<'_>) -> Option<Condition> {
    let spec = &job.spec;
    let restarts = active.iter().map(|(_, pod)| pod.restarts).fold(0, u32::saturating_add);
    // Sidecars restart under either policy.
    let has_restarted_too_often =
        restarts >= spec.backoff_limit.max(1) && spec.template.value()["spec"]["restartPolicy"] == "OnFailure";
    let deadline = later(ledger.status.start_time, spec.active_deadline_seconds).filter(|_| !spec.suspend);
    let lost = ledger.failed_indexes.count();
    let failures = [
        ledger.fatal.as_deref(),
        (ledger.failed > spec.backoff_limit || has_restarted_too_often)
            .then_some("Job has reached the specified backoff limit"),
        deadline.filter(|time| steps.has_come(*time)).map(|_| "Job was active longer than specified deadline"),
        (spec.max_failed_indexes.filter(|most| lost > *most))
            .map(|_| "Job has exceeded the specified maximal number of failed indexes"),
        (lost > 0 && Some(lost + ledger.succeeded) >= spec.completions).then_some("Job has failed indexes"),
    ];
    if let Some((reason, message)) = FAILURE_REASONS.into_iter().zip(failures).find_map(|(it, why)| Some((it, why?))) {
        return Some(Condition::new(FAILURE_TARGET, "True", reason, message));
    }
    let success = |reason, message: &str| Condition::new(SUCCESS_CRITERIA_MET, "True", reason, message);
    if let Some(rule) = spec.indexes().and_then(|count| spec.success_policy.met_by(&ledger.completed_indexes, count)) {
        return Some(success("SuccessPolicy", &format!("Matched rules at index {rule}")));
    }
    (active.is_empty() && ledger.succeeded >= spec.completions.unwrap_or(1))
        .then(|| success("CompletionsReached", "Reached expected number of succeeded pods"))
}

fn conclude(verdict: &Condition, status: &mut Status, steps: &mut Steps<'_>) {
    let has_failed = verdict.kind == FAILURE_TARGET;
    let kind = if has_failed { FAILED } else { COMPLETE };
    set_condition(&Condition::new(kind, "True", &verdict.reason, &verdict.message), steps);
    if has_failed {
        let reason = FAILURE_REASONS.into_iter().find(|reason| *reason == verdict.reason);
        steps.note(Note::warning(reason.unwrap_or(FAILED), verdict.message.clone()));
    } else {
        let now = whole_seconds(steps.now);
        status.completion_time = Some(now.max(*status.start_time.get_or_insert(now)));
        steps.note(Note::normal("Completed", "Job completed"));
    }
}

fn announce_suspension(is_suspended: bool, steps: &mut Steps<'_>) {
    let (status, reason, event, message) = match is_suspended {
        true => ("True", "JobSuspended", "Suspended", "Job suspended"),
        false => ("False", "JobResumed", "Resumed", "Job resumed"),
    };
    set_condition(&Condition::new(SUSPENDED, status, reason, message), steps);
    steps.note(Note::normal(event, message));
}

fn set_condition(condition: &Condition, steps: &mut Steps<'_>) {
    let mut condition = json!(condition);
    condition["lastProbeTime"] = json!(whole_seconds(steps.now));
    steps.set_condition(condition);
}

fn expire(job: &Job, steps: &mut Steps<'_>) {
    let ended = job.end().and_then(|end| end.last_transition_time).filter(|_| !job.meta().is_deleting());
    if later(ended, job.spec.ttl_seconds_after_finished).is_some_and(|time| steps.has_come(time)) {
        // The version spares a Job whose time has just been extended.
        steps.write(delete_with(Propagation::Foreground, JOBS, steps.key, as_seen(job.meta())), None);
    }
}

fn later(time: Option<Timestamp>, seconds: Option<i64>) -> Option<Timestamp> {
    time?.checked_add(SignedDuration::from_secs(seconds?)).ok()
}

/// A strategic patch leaves other finalizers alone without needing the pod's version, which its kubelet keeps changing.
fn set_tracked((key, pod): (&Key, &Pod), is_tracked: bool, steps: &mut Steps<'_>) {
    if pod.is_tracked() != is_tracked {
        let list = if is_tracked { "finalizers" } else { "$deleteFromPrimitiveList/finalizers" };
        let json = json!({"metadata": {"uid": pod.meta.uid, list: [JOB_TRACKING_FINALIZER]}}).to_string().into();
        let (target, patch_type) = (Some(writes::target(PODS, key)), PatchType::StrategicMerge.into());
        steps
            .write(Operation::Patch(PatchRequest { target, patch_type, json, ..PatchRequest::default() }).into(), None);
    }
}
