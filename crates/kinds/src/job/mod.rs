//! Jobs.

mod policies;
pub mod spec;

use jiff::Timestamp;
use muster_objects::well_known;
use serde_json::{Value, json};

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, SelectableField, table, workload};

pub const KIND: Kind = Kind {
    resource: well_known::JOBS,
    group: "batch",
    version: "v1",
    api_version: "batch/v1",
    kind: "Job",
    plural: "jobs",
    singular: "job",
    categories: &["all"],
    namespaced: true,
    has_status: true,
    has_generation: true,
    selectable_fields: &[SelectableField { name: "status.successful", path: &["status", "succeeded"], absent: "0" }],
    columns: &[
        Column::NAME,
        Column::text("Status", "Whether it runs, or how it ended."),
        Column::text("Completions", "The number of pods that succeeded, and the number wanted."),
        Column::text("Duration", "How long it ran."),
        Column::AGE,
        workload::CONTAINERS,
        workload::IMAGES,
        workload::SELECTOR,
    ],
    rules: &Jobs,
    ..Kind::PLAIN
};

const UID_LABEL: &str = "batch.kubernetes.io/controller-uid";
/// Each label that a Job's pods get, with the field of the Job's metadata that it holds.
const GENERATED_LABELS: [(&str, &str); 4] =
    [(UID_LABEL, "uid"), ("controller-uid", "uid"), ("batch.kubernetes.io/job-name", "name"), ("job-name", "name")];
const MAX_HOSTNAME: usize = 63;

struct Jobs;

impl Rules for Jobs {
    fn fill_defaults(&self, job: &mut Value, old: Option<&Value>) {
        let identity = json!({"uid": job["metadata"]["uid"], "name": job["metadata"]["name"]});
        let spec = job.map_at("spec");
        spec::fill_nested(spec);
        if spec["parallelism"].is_null() {
            spec.fill("completions", 1);
            spec.set("parallelism", 1);
        }
        spec.fill("backoffLimit", if spec["backoffLimitPerIndex"].is_null() { 6 } else { i32::MAX });
        spec.fill("completionMode", "NonIndexed");
        spec.fill("suspend", false);
        spec.fill("manualSelector", false);
        let replacement = if spec["podFailurePolicy"].is_null() { "TerminatingOrFailed" } else { "Failed" };
        spec.fill("podReplacementPolicy", replacement);
        if old.is_none() && spec["manualSelector"] == false {
            let labels = spec.map_at("template").map_at("metadata").map_at("labels");
            GENERATED_LABELS.iter().for_each(|(label, source)| labels.fill(label, identity[source].text()));
            spec.map_at("selector").map_at("matchLabels").fill(UID_LABEL, identity["uid"].text());
        }
        let labels = spec["template"]["metadata"]["labels"].clone();
        job.map_at("metadata").fill("labels", labels);
    }

    fn initial_status(&self, _: &Value) -> Option<Value> {
        Some(json!({}))
    }

    fn validate(&self, job: &Value, old: Option<&Value>, root: &Field) {
        let (spec, at) = (&job["spec"], root.child("spec"));
        spec::check(spec, &at);
        workload::check_selector(spec, old.map(|old| &old["spec"]), &at);
        if old.is_none() && spec["manualSelector"] == false {
            check_generated(job, &at);
        }
        let name = job["metadata"]["name"].text();
        let last_host = format!("{name}-{}", spec["completions"].integer().saturating_sub(1).max(0));
        if spec["completionMode"] == "Indexed" && (last_host.len() > MAX_HOSTNAME || name.contains('.')) {
            root.child("metadata.name").invalid(name, format_args!("will not make a host name of {last_host}"));
        }
        if let Some(old) = old {
            spec::check_update(spec, old, &at);
        }
    }

    fn check_status(&self, status: &Value, at: &Field) {
        workload::check_counts(status, &["active", "succeeded", "failed", "ready", "terminating"], &[], at);
        if holds(status, "Complete") && (holds(status, "Failed") || holds(status, "FailureTarget")) {
            at.child("conditions").invalid(&status["conditions"], "a Job cannot both complete and fail");
        }
    }

    fn warnings(&self, job: &Value, old: Option<&Value>) -> Vec<String> {
        workload::template_warnings(job, old)
    }

    fn cells(&self, job: &Value, now: Timestamp) -> Vec<Value> {
        let (spec, status) = (&job["spec"], &job["status"]);
        let first_of = |kinds: &[&'static str]| kinds.iter().copied().find(|kind| holds(status, kind));
        let state = first_of(&["Complete", "Failed"])
            .or(job["metadata"].get("deletionTimestamp").map(|_| "Terminating"))
            .or(first_of(&["Suspended", "FailureTarget", "SuccessCriteriaMet"]));
        let succeeded = status["succeeded"].integer();
        let completions = match (spec["completions"].as_i64(), spec["parallelism"].integer()) {
            (Some(wanted), _) => format!("{succeeded}/{wanted}"),
            (None, ..=1) => format!("{succeeded}/1"),
            (None, parallelism) => format!("{succeeded}/1 of {parallelism}"),
        };
        let end = status["completionTime"].time().unwrap_or(now);
        let duration = status["startTime"].time().map(|start| table::since(Some(start), end)).unwrap_or_default();
        let state = state.unwrap_or("Running");
        let mut cells = vec![table::name(job), state.into(), completions.into(), duration.into(), table::age(job, now)];
        cells.extend(workload::wide_cells(spec));
        cells
    }
}

fn holds(status: &Value, kind: &str) -> bool {
    status["conditions"].items().iter().any(|condition| condition["type"] == kind && condition["status"] == "True")
}

/// A selector copied from another Job would take that Job's pods.
fn check_generated(job: &Value, at: &Field) {
    let labels = &job["spec"]["template"]["metadata"]["labels"];
    for (label, source) in GENERATED_LABELS {
        let wanted = job["metadata"][source].text();
        if labels[label] != wanted {
            at.child("template.metadata.labels").key(label).invalid(labels, format_args!("must be '{wanted}'"));
        }
    }
    let selector = &job["spec"]["selector"];
    let is_generated = |label: &str| GENERATED_LABELS.iter().any(|(generated, _)| *generated == label);
    let is_foreign = |(label, value): (&String, &Value)| !is_generated(label) || labels[label] != *value;
    if selector["matchLabels"].entries().any(is_foreign) {
        at.child("selector").invalid(selector, "`selector` not auto-generated");
    }
}
