//! DaemonSets.

use jiff::Timestamp;
use muster_objects::well_known;
use serde_json::{Value, json};

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, table, workload};

/// Counts the changes of the template.
const TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";

pub const KIND: Kind = Kind {
    resource: well_known::DAEMON_SETS,
    group: "apps",
    version: "v1",
    api_version: "apps/v1",
    kind: "DaemonSet",
    plural: "daemonsets",
    singular: "daemonset",
    short_names: &["ds"],
    categories: &["all"],
    namespaced: true,
    has_status: true,
    has_generation: true,
    columns: &[
        Column::NAME,
        Column::integer("Desired", "The number of nodes that should run the pod."),
        Column::integer("Current", "The number of those that have one."),
        Column::integer("Ready", "The number whose pod is ready."),
        Column::integer("Up-to-date", "The number whose pod has the latest template."),
        Column::integer("Available", "The number whose pod has been ready for long enough."),
        Column::text("Node Selector", "The labels that a node must have."),
        Column::AGE,
        workload::CONTAINERS,
        workload::IMAGES,
        workload::SELECTOR,
    ],
    rules: &DaemonSets,
    ..Kind::PLAIN
};

const COUNTS: [&str; 5] =
    ["desiredNumberScheduled", "currentNumberScheduled", "numberReady", "updatedNumberScheduled", "numberAvailable"];

struct DaemonSets;

impl Rules for DaemonSets {
    fn fill_defaults(&self, set: &mut Value, old: Option<&Value>) {
        let spec = set.map_at("spec");
        workload::fill_template(spec);
        spec.fill("revisionHistoryLimit", 10);
        let strategy = spec.map_at("updateStrategy");
        strategy.fill("type", "RollingUpdate");
        if strategy["type"] == "RollingUpdate" {
            let bounds = strategy.map_at("rollingUpdate");
            bounds.fill("maxUnavailable", 1);
            bounds.fill("maxSurge", 0);
        }
        let generation = old.map_or(1, |old| {
            let before = old["metadata"]["annotations"][TEMPLATE_GENERATION].text().parse().unwrap_or(1u64);
            before.saturating_add((old["spec"]["template"] != spec["template"]).into())
        });
        set.map_at("metadata").map_at("annotations").set(TEMPLATE_GENERATION, generation.to_string());
    }

    fn initial_status(&self, _: &Value) -> Option<Value> {
        Some(
            json!({"currentNumberScheduled": 0, "desiredNumberScheduled": 0, "numberMisscheduled": 0, "numberReady": 0}),
        )
    }

    fn validate(&self, set: &Value, old: Option<&Value>, root: &Field) {
        let (spec, at) = (&set["spec"], root.child("spec"));
        workload::check_selector(spec, old.map(|old| &old["spec"]), &at);
        workload::check_lasting_template(spec, &at);
        workload::check_counts(spec, &["minReadySeconds", "revisionHistoryLimit"], &[], &at);
        match spec["updateStrategy"]["type"].text() {
            "OnDelete" => {}
            "RollingUpdate" => {
                check_bounds(&spec["updateStrategy"]["rollingUpdate"], &at.child("updateStrategy.rollingUpdate"));
            }
            other => at.child("updateStrategy").unsupported(other, &["RollingUpdate", "OnDelete"]),
        }
    }

    fn check_status(&self, status: &Value, at: &Field) {
        workload::check_counts(status, &COUNTS, &[], at);
        let others = ["numberMisscheduled", "numberUnavailable", "observedGeneration", "collisionCount"];
        workload::check_counts(status, &others, &[], at);
    }

    fn warnings(&self, set: &Value, old: Option<&Value>) -> Vec<String> {
        workload::template_warnings(set, old)
    }

    fn cells(&self, set: &Value, now: Timestamp) -> Vec<Value> {
        let wanted = set["spec"]["template"]["spec"]["nodeSelector"].entries();
        let wanted = Vec::from_iter(wanted.map(|(key, value)| format!("{key}={}", value.text())));
        let mut cells = vec![table::name(set)];
        cells.extend(COUNTS.map(|count| Value::from(set["status"][count].integer())));
        cells.extend([table::text_or(&wanted.join(","), table::NONE), table::age(set, now)]);
        cells.extend(workload::wide_cells(&set["spec"]));
        cells
    }
}

fn check_bounds(bounds: &Value, at: &Field) {
    let is_zero = |name| workload::check_partial_bound(&bounds[name], &at.child(name)).map(|bound| bound.is_zero());
    match ["maxUnavailable", "maxSurge"].map(is_zero) {
        [Some(true), Some(true)] => at.child("maxUnavailable").required("cannot be 0 when maxSurge is 0"),
        [Some(false), Some(false)] => {
            at.child("maxSurge").invalid(&bounds["maxSurge"], "may not be set when maxUnavailable is non-zero");
        }
        _ => {}
    }
}
