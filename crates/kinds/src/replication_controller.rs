//! ReplicationControllers.

use jiff::Timestamp;
use muster_objects::well_known;
use serde_json::{Value, json};

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, SelectableField, table, workload};

pub const KIND: Kind = Kind {
    resource: well_known::REPLICATION_CONTROLLERS,
    group: "",
    version: "v1",
    api_version: "v1",
    kind: "ReplicationController",
    plural: "replicationcontrollers",
    singular: "replicationcontroller",
    short_names: &["rc"],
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
    rules: &ReplicationControllers,
    ..Kind::PLAIN
};

struct ReplicationControllers;

impl Rules for ReplicationControllers {
    fn fill_defaults(&self, controller: &mut Value, _: Option<&Value>) {
        let labels = controller["spec"]["template"]["metadata"]["labels"].clone();
        controller.map_at("metadata").fill("labels", labels.clone());
        let spec = controller.map_at("spec");
        spec.fill("selector", labels);
        spec.fill("replicas", 1);
        if spec.get("template").is_some() {
            workload::fill_template(spec);
        }
    }

    fn initial_status(&self, _: &Value) -> Option<Value> {
        Some(json!({"replicas": 0}))
    }

    fn validate(&self, controller: &Value, _: Option<&Value>, root: &Field) {
        let (spec, at) = (&controller["spec"], root.child("spec"));
        at.child("replicas").not_negative(spec["replicas"].as_i64());
        at.child("minReadySeconds").not_negative(spec["minReadySeconds"].as_i64());
        if spec["selector"].is_blank() {
            at.child("selector").required("give a selector, or labels in the template");
        }
        let Some(template) = spec.get("template") else { return at.child("template").required("") };
        let labels = &template["metadata"]["labels"];
        if spec["selector"].entries().any(|(key, value)| labels[key] != *value) {
            at.child("template.metadata.labels").invalid(labels, "`selector` does not match template `labels`");
        }
        workload::check_lasting_template(spec, &at);
    }

    fn check_status(&self, status: &Value, at: &Field) {
        let counts = ["replicas", "fullyLabeledReplicas", "readyReplicas", "availableReplicas", "observedGeneration"];
        let parts = [
            ("fullyLabeledReplicas", "replicas"),
            ("readyReplicas", "replicas"),
            ("availableReplicas", "readyReplicas"),
        ];
        workload::check_counts(status, &counts, &parts, at);
    }

    fn warnings(&self, controller: &Value, old: Option<&Value>) -> Vec<String> {
        workload::template_warnings(controller, old)
    }

    fn scale_selector(&self, controller: &Value) -> String {
        let terms = controller["spec"]["selector"].entries().map(|(key, value)| format!("{key}={}", value.text()));
        terms.collect::<Vec<_>>().join(",")
    }

    fn cells(&self, controller: &Value, now: Timestamp) -> Vec<Value> {
        let [names, images, _] = workload::wide_cells(&controller["spec"]);
        vec![
            table::name(controller),
            controller["spec"]["replicas"].integer().into(),
            controller["status"]["replicas"].integer().into(),
            controller["status"]["readyReplicas"].integer().into(),
            table::age(controller, now),
            names,
            images,
            table::text_or(&self.scale_selector(controller), table::NONE),
        ]
    }
}
