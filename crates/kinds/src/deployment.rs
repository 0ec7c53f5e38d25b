//! Deployments.

use jiff::Timestamp;
use muster_objects::well_known;
use muster_objects::workload::{CONFIG_SEEN_ANNOTATION, REVISION_ANNOTATION};
use serde_json::{Value, json};

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, table, workload};

pub const KIND: Kind = Kind {
    resource: well_known::DEPLOYMENTS,
    group: "apps",
    version: "v1",
    api_version: "apps/v1",
    kind: "Deployment",
    plural: "deployments",
    singular: "deployment",
    short_names: &["deploy"],
    categories: &["all"],
    namespaced: true,
    has_status: true,
    has_scale: true,
    has_generation: true,
    columns: &[
        Column::NAME,
        Column::text("Ready", "The pods that are ready, out of those wanted."),
        Column::text("Up-to-date", "The number of pods from the current template."),
        Column::text("Available", "The number of pods that have been ready for long enough."),
        Column::AGE,
        workload::CONTAINERS,
        workload::IMAGES,
        workload::SELECTOR,
    ],
    rules: &Deployments,
    ..Kind::PLAIN
};

struct Deployments;

impl Rules for Deployments {
    fn fill_defaults(&self, deployment: &mut Value, old: Option<&Value>) {
        // Its annotations pass to its ReplicaSet, except those that controllers keep on it.
        workload::count_annotations(deployment, old, |name| {
            ![REVISION_ANNOTATION, CONFIG_SEEN_ANNOTATION].contains(&name)
        });
        let spec = deployment.map_at("spec");
        spec.fill("replicas", 1);
        spec.fill("revisionHistoryLimit", 10);
        spec.fill("progressDeadlineSeconds", 600);
        workload::fill_template(spec);
        let strategy = spec.map_at("strategy");
        strategy.fill("type", "RollingUpdate");
        if strategy["type"] == "RollingUpdate" {
            let bounds = strategy.map_at("rollingUpdate");
            for name in ["maxSurge", "maxUnavailable"] {
                if bounds[name].is_null() {
                    bounds.set(name, "25%");
                }
            }
        }
    }

    fn initial_status(&self, _: &Value) -> Option<Value> {
        Some(json!({}))
    }

    fn validate(&self, deployment: &Value, old: Option<&Value>, root: &Field) {
        let (spec, at) = (&deployment["spec"], root.child("spec"));
        for name in ["replicas", "minReadySeconds", "revisionHistoryLimit", "progressDeadlineSeconds"] {
            at.child(name).not_negative(spec[name].as_i64());
        }
        let deadline = spec["progressDeadlineSeconds"].integer();
        if deadline <= spec["minReadySeconds"].integer() {
            at.child("progressDeadlineSeconds").invalid(deadline, "must be greater than minReadySeconds");
        }
        workload::check_selector(spec, old.map(|old| &old["spec"]), &at);
        workload::check_lasting_template(spec, &at);
        check_strategy(&spec["strategy"], &at.child("strategy"));
    }

    fn check_status(&self, status: &Value, at: &Field) {
        let counts = [
            "replicas",
            "updatedReplicas",
            "readyReplicas",
            "availableReplicas",
            "unavailableReplicas",
            "terminatingReplicas",
            "observedGeneration",
            "collisionCount",
        ];
        let parts =
            [("updatedReplicas", "replicas"), ("readyReplicas", "replicas"), ("availableReplicas", "readyReplicas")];
        workload::check_counts(status, &counts, &parts, at);
    }

    fn warnings(&self, deployment: &Value, old: Option<&Value>) -> Vec<String> {
        workload::template_warnings(deployment, old)
    }

    fn scale_selector(&self, deployment: &Value) -> String {
        workload::selector_text(&deployment["spec"])
    }

    fn cells(&self, deployment: &Value, now: Timestamp) -> Vec<Value> {
        let (spec, status) = (&deployment["spec"], &deployment["status"]);
        let mut cells = vec![
            table::name(deployment),
            format!("{}/{}", status["readyReplicas"].integer(), spec["replicas"].integer()).into(),
            status["updatedReplicas"].integer().into(),
            status["availableReplicas"].integer().into(),
            table::age(deployment, now),
        ];
        cells.extend(workload::wide_cells(spec));
        cells
    }
}

fn check_strategy(strategy: &Value, at: &Field) {
    let (bounds, bounds_at) = (&strategy["rollingUpdate"], at.child("rollingUpdate"));
    match strategy["type"].text() {
        "Recreate" if bounds.is_null() => {}
        "Recreate" => bounds_at.forbidden("may not be given when the strategy's type is Recreate"),
        "RollingUpdate" => {
            let unavailable_at = bounds_at.child("maxUnavailable");
            let unavailable = workload::check_partial_bound(&bounds["maxUnavailable"], &unavailable_at);
            let surge = workload::check_bound(&bounds["maxSurge"], &bounds_at.child("maxSurge"));
            if [unavailable, surge].iter().all(|bound| bound.as_ref().is_some_and(|bound| bound.is_zero())) {
                unavailable_at.invalid(&bounds["maxUnavailable"], "may not be 0 when `maxSurge` is 0");
            }
        }
        other => at.unsupported(other, &["Recreate", "RollingUpdate"]),
    }
}
