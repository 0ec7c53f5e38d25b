//! Why a workload has fewer pods Ready than it wants.

use muster_objects::json::{condition, holds, items, text};
use muster_objects::summary::{Pod, PodState, Workload};
use muster_objects::well_known::{JOBS, REPLICA_SETS};
use muster_objects::{ApiError, LabelSelector, Labels};
use serde::Deserialize;
use serde_json::Value;

use super::finding::{Finding, Names, counted, from_condition, warnings};
use super::inquiry::Inquiry;
use super::pod;
use crate::discovery::Resource;

/// Pods that are not Ready, by their state. One of each is explained.
#[derive(Default)]
pub struct Laggards(Vec<(PodState, Value, Names)>);

impl Laggards {
    pub fn add(&mut self, state: PodState, pod: &Value) {
        match self.0.iter_mut().find(|(each, ..)| *each == state) {
            Some((.., others)) => others.add(text(&pod["metadata"]["name"])),
            None => self.0.push((state, pod.clone(), Names::default())),
        }
    }

    pub async fn explain(self, inquiry: Inquiry<'_>) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (state, first, others) in self.0 {
            findings.push(pod::explain(inquiry, &first).await);
            let state =
                if state == PodState::Starting { "not Ready".into() } else { format!("{state:?}").to_lowercase() };
            findings.extend((others.count > 0).then(|| Finding::wrong("OtherPods", format!("Also {state}: {others}"))));
        }
        findings
    }
}

pub async fn explain(
    inquiry: Inquiry<'_>,
    kind: &'static str,
    resource: &Resource,
    object: &Value,
) -> Result<Finding, ApiError> {
    let (label, summary) = (resource.label(text(&object["metadata"]["name"])), Workload::of(kind, object));
    let (Workload { wanted, ready, .. }, is_job) = (&summary, kind == "Job");
    let recorded = recorded(kind, object);
    if is_job && holds(object, "Complete") {
        return Ok(Finding::fine("Complete", format!("{label} is complete")));
    }
    let count = format!("{label} has {ready} of {} {}", counted(wanted, "pod"), if is_job { "done" } else { "Ready" });
    let finding = match (kind, outdated(kind, &object["status"])) {
        ("Job", _) if summary.is_short => Finding::wrong("Failed", format!("{count}, and has failed")),
        ("Job", _) => Finding::fine("Unfinished", format!("{count} so far")),
        _ if ready < wanted => Finding::wrong("Short", count),
        _ if summary.is_stalled => Finding::wrong("Stalled", format!("{count}, but its rollout is stalled")),
        (_, old @ 1..) => {
            Finding::fine("RollingOut", format!("{count}, and has yet to replace {}", counted(old, "old pod")))
        }
        _ if *wanted == 0 => return Ok(Finding::fine("Empty", format!("{label} wants no pods")).because(recorded)),
        _ => return Ok(Finding::fine("Ready", count).because(recorded)),
    };

    let labels = selector(kind, &object["spec"]["selector"]);
    let owners = owners(inquiry, &summary, &labels).await?;
    let (mut laggards, mut present) = (Laggards::default(), 0);
    let visit = |pod: &Value| {
        let Pod { state, owner, .. } = Pod::of(pod);
        if !owners.contains(&owner) {
            return;
        }
        present += i64::from(![PodState::Finished, PodState::Stopping].contains(&state));
        let is_over = state == PodState::Stopping
            || (state == PodState::Finished && (!is_job || pod["status"]["phase"] == "Succeeded"));
        if state != PodState::Ready && !is_over {
            laggards.add(state, pod);
        }
    };
    inquiry.each_pod(&labels, visit).await?;
    let pods = laggards.explain(inquiry).await;
    let absent = (!is_job && present < *wanted).then(|| {
        let in_order = kind == "StatefulSet" && object["spec"]["podManagementPolicy"] != "Parallel" && !pods.is_empty();
        let why = if in_order { ", since each waits for the one before it to be Ready" } else { "" };
        Finding::wrong("PodsMissing", format!("It lacks {} altogether{why}", counted(wanted - present, "pod")))
    });
    // Not every controller has a condition for a pod that was refused.
    let events = if recorded.is_empty() && present < *wanted { inquiry.events_of(object).await } else { Vec::new() };
    let finding = finding.because(absent).because(recorded).because(warnings(&events)).because(pods);
    // Work that is under way is well only while nothing holds it up.
    Ok(Finding { healthy: finding.healthy && finding.because.iter().all(|cause| cause.healthy), ..finding })
}

/// How many pods are of an earlier template.
fn outdated(kind: &str, status: &Value) -> i64 {
    let [all, updated] = match kind {
        "Deployment" | "StatefulSet" => ["replicas", "updatedReplicas"],
        "DaemonSet" => ["currentNumberScheduled", "updatedNumberScheduled"],
        _ => return 0,
    }
    .map(|field| status[field].as_i64().unwrap_or(0));
    all.saturating_sub(updated)
}

/// The UIDs that its pods name as their controller. Its selector may match other workloads' pods too.
async fn owners(inquiry: Inquiry<'_>, workload: &Workload, labels: &str) -> Result<Vec<String>, ApiError> {
    let mut owners = vec![workload.uid.clone()];
    if workload.kind == "Deployment" {
        let note = |set: &Value| {
            let set = Workload::of("ReplicaSet", set);
            owners.extend((set.part_of == workload.uid).then_some(set.uid));
        };
        inquiry.each(&Resource::built_in(REPLICA_SETS, "apps/v1", "ReplicaSet"), labels, note).await?;
    }
    Ok(owners)
}

/// A CronJob is as well as its newest Job.
pub async fn explain_cron_job(inquiry: Inquiry<'_>, cron_job: &Value) -> Result<Finding, ApiError> {
    let (name, jobs) = (text(&cron_job["metadata"]["name"]), Resource::built_in(JOBS, "batch/v1", "Job"));
    let mut newest = None;
    let note = |job: &Value| {
        let Workload { run_of, created, .. } = Workload::of("Job", job);
        if cron_job["metadata"]["uid"] == run_of && newest.as_ref().is_none_or(|(time, _)| *time <= created) {
            newest = Some((created, job.clone()));
        }
    };
    inquiry.each(&jobs, "", note).await?;
    let last = match newest {
        Some((_, job)) => Some(explain(inquiry, "Job", &jobs, &job).await?),
        None => None,
    };
    let (label, schedule) = (format!("cronjob.batch/{name}"), text(&cron_job["spec"]["schedule"]));
    let finding = match &last {
        _ if cron_job["spec"]["suspend"] == true => {
            Finding::wrong("Suspended", format!("{label} is suspended, so it starts no Jobs"))
                .remedy("Set spec.suspend to false")
        }
        Some(job) if !job.healthy => Finding::wrong("LastJob", format!("The newest Job of {label} is not well")),
        Some(_) => Finding::fine("Scheduled", format!("{label} runs at {schedule:?}")),
        None => Finding::fine("Scheduled", format!("{label} runs at {schedule:?}, and has no Job at present")),
    };
    Ok(finding.because(last).because(warnings(&inquiry.events_of(cron_job).await)))
}

/// What its controller has to say.
fn recorded(kind: &str, object: &Value) -> Vec<Finding> {
    let (spec, status) = (&object["spec"], &object["status"]);
    let is_fault = |each: &&Value| {
        matches!(
            [&each["type"], &each["status"]].map(text),
            ["ReplicaFailure" | "Failed", "True"] | ["Progressing", "False"]
        )
    };
    let mut findings = Vec::from_iter(items(&status["conditions"]).iter().filter(is_fault).map(from_condition));
    if spec["paused"] == true {
        findings
            .push(Finding::wrong("Paused", "Its rollout is paused").remedy("`kubectl rollout resume` goes on with it"));
    }
    if spec["suspend"] == true || condition(object, "Suspended")["status"] == "True" {
        findings.push(Finding::wrong("Suspended", "It is suspended").remedy("Set spec.suspend to false"));
    }
    if spec["updateStrategy"]["type"] == "OnDelete" && outdated(kind, status) > 0 {
        findings.push(Finding::fine(
            "OnDelete",
            "Its updateStrategy is OnDelete, so a pod is replaced only when you delete it",
        ));
    }
    if kind != "Job" && status["observedGeneration"].as_i64() < object["metadata"]["generation"].as_i64() {
        let unseen = Finding::wrong("Unobserved", "Its controller has not acted on the latest change yet");
        findings.push(unseen.remedy("If that lasts, `muster status` shows whether the controller is running"));
    } else if kind == "DaemonSet" && status["desiredNumberScheduled"].as_i64() <= Some(0) {
        findings.push(Finding::wrong("NoNodes", "No node suits its nodeSelector, node affinity and tolerations"));
    }
    findings
}

fn selector(kind: &str, selector: &Value) -> String {
    match kind {
        "ReplicationController" => LabelSelector::from(Labels::deserialize(selector).unwrap_or_default()),
        _ => LabelSelector::deserialize(selector).unwrap_or_default(),
    }
    .to_string()
}
