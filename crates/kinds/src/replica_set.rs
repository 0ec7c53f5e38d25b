//! ReplicaSets.

use jiff::Timestamp;
use muster_objects::well_known;
use muster_objects::workload::REBALANCE_ANNOTATION;
use serde_json::{Value, json};

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, SelectableField, table, workload};

pub const KIND: Kind = Kind {
    resource: well_known::REPLICA_SETS,
    group: "apps",
    version: "v1",
    api_version: "apps/v1",
    kind: "ReplicaSet",
    plural: "replicasets",
    singular: "replicaset",
    short_names: &["rs"],
    categories: &["all"],
    namespaced: true,
    has_status: true,
    has_scale: true,
    has_generation: true,
    selectable_fields: &[SelectableField { name: "status.replicas", path: &["status", "replicas"], absent: "0" }],
    columns: &[
        Column::NAME,
        Column::integer("Desired", "The number of pods wanted."),
        Column::integer("Current", "The number of pods that the controller has seen."),
        Column::integer("Ready", "The number of those that are ready."),
        Column::AGE,
        workload::CONTAINERS,
        workload::IMAGES,
        workload::SELECTOR,
    ],
    rules: &ReplicaSets,
    ..Kind::PLAIN
};

struct ReplicaSets;

impl Rules for ReplicaSets {
    fn fill_defaults(&self, set: &mut Value, old: Option<&Value>) {
        // A rollout must know that no replica is on the move before it adds pods of its own.
        workload::count_annotations(set, old, |name| name == REBALANCE_ANNOTATION);
        let spec = set.map_at("spec");
        spec.fill("replicas", 1);
        workload::fill_template(spec);
    }

    fn initial_status(&self, _: &Value) -> Option<Value> {
        Some(json!({"replicas": 0}))
    }

    fn validate(&self, set: &Value, old: Option<&Value>, root: &Field) {
        let (spec, at) = (&set["spec"], root.child("spec"));
        at.child("replicas").not_negative(spec["replicas"].as_i64());
        at.child("minReadySeconds").not_negative(spec["minReadySeconds"].as_i64());
        workload::check_selector(spec, old.map(|old| &old["spec"]), &at);
        workload::check_lasting_template(spec, &at);
    }

    fn check_status(&self, status: &Value, at: &Field) {
        let counts = [
            "replicas",
            "fullyLabeledReplicas",
            "readyReplicas",
            "availableReplicas",
            "terminatingReplicas",
            "observedGeneration",
        ];
        let parts = [
            ("fullyLabeledReplicas", "replicas"),
            ("readyReplicas", "replicas"),
            ("availableReplicas", "readyReplicas"),
        ];
        workload::check_counts(status, &counts, &parts, at);
    }

    fn warnings(&self, set: &Value, old: Option<&Value>) -> Vec<String> {
        workload::template_warnings(set, old)
    }

    fn scale_selector(&self, set: &Value) -> String {
        workload::selector_text(&set["spec"])
    }

    fn cells(&self, set: &Value, now: Timestamp) -> Vec<Value> {
        let mut cells = vec![
            table::name(set),
            set["spec"]["replicas"].integer().into(),
            set["status"]["replicas"].integer().into(),
            set["status"]["readyReplicas"].integer().into(),
            table::age(set, now),
        ];
        cells.extend(workload::wide_cells(&set["spec"]));
        cells
    }
}
