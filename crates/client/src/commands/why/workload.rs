//! Why a workload has fewer pods Ready than it wants.

use muster_objects::json::{condition, holds, items, text};
use muster_objects::summary::{Pod, PodState, Workload};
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
    let is_rolling = kind != "ReplicationController" && object["status"]["replicas"].as_i64() > Some(*wanted);
    let finding = match kind {
        "Job" if summary.is_short => {
            Finding::wrong("Failed", format!("{label} has failed, with {ready} of {} done", counted(wanted, "pod")))
        }
        "Job" => Finding::fine("Unfinished", format!("{label} has {ready} of {} done so far", counted(wanted, "pod"))),
        _ if summary.is_short => {
            Finding::wrong("Short", format!("{label} has {ready} of {} Ready", counted(wanted, "pod")))
        }
        _ if is_rolling => {
            Finding::wrong("RollingOut", format!("{label} has enough pods Ready, but is not done replacing old ones"))
        }
        _ if *wanted == 0 => return Ok(Finding::fine("Empty", format!("{label} wants no pods")).because(recorded)),
        _ => {
            return Ok(Finding::fine("Ready", format!("{label} has {ready} of {} Ready", counted(wanted, "pod")))
                .because(recorded));
        }
    };

    let (mut laggards, mut present) = (Laggards::default(), 0);
    let visit = |pod: &Value| {
        let state = Pod::of(pod).state;
        present += i64::from(![PodState::Finished, PodState::Stopping].contains(&state));
        let is_over = state == PodState::Stopping
            || (state == PodState::Finished && (!is_job || pod["status"]["phase"] == "Succeeded"));
        if state != PodState::Ready && !is_over {
            laggards.add(state, pod);
        }
    };
    inquiry.each_pod(&selector(kind, &object["spec"]["selector"]), visit).await?;
    let pods = laggards.explain(inquiry).await;
    let absent = (!is_job && present < *wanted).then(|| {
        let in_order = kind == "StatefulSet" && object["spec"]["podManagementPolicy"] != "Parallel" && !pods.is_empty();
        let why = if in_order { ", since each waits for the one before it to be Ready" } else { "" };
        Finding::wrong("PodsMissing", format!("It lacks {} altogether{why}", counted(wanted - present, "pod")))
    });
    // Not every controller has a condition for a pod that was refused.
    let events = if recorded.is_empty() && present < *wanted { inquiry.events_of(object).await } else { Vec::new() };
    Ok(finding.because(absent).because(recorded).because(warnings(&events)).because(pods))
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
