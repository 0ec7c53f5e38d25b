//! ReplicationControllers.

use jiff::Timestamp;
use muster_objects::well_known;
use serde_json::{Value, json};

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, SelectableField, pod_spec, table, unheeded};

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
    extra_subresources: &[],
    selectable_fields: &[SelectableField { name: "status.replicas", path: &["status", "replicas"], absent: "0" }],
    columns: &[
        Column::NAME,
        Column::integer("Desired", "The number of pods wanted."),
        Column::integer("Current", "The number of pods that the controller has seen."),
        Column::integer("Ready", "The number of those that are ready."),
        Column::AGE,
        Column::text("Containers", "The names of the template's containers.").wide(),
        Column::text("Images", "The images of the template's containers.").wide(),
        Column::text("Selector", "The labels of the pods that it counts.").wide(),
    ],
    rules: &ReplicationControllers,
};

struct ReplicationControllers;

impl Rules for ReplicationControllers {
    fn fill_defaults(&self, controller: &mut Value, _: Option<&Value>) {
        let labels = controller["spec"]["template"]["metadata"]["labels"].clone();
        controller.map_at("metadata").fill("labels", labels.clone());
        let spec = controller.map_at("spec");
        spec.fill("selector", labels);
        spec.fill("replicas", 1);
        if let Some(template) = spec.get_mut("template") {
            template.map_at("metadata");
            pod_spec::fill_defaults(template.map_at("spec"));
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
        let at = at.child("template");
        let Some(template) = spec.get("template") else { return at.required("") };
        let labels = &template["metadata"]["labels"];
        if spec["selector"].entries().any(|(key, value)| labels[key] != *value) {
            at.child("metadata.labels").invalid(labels, "`selector` does not match template `labels`");
        }
        pod_spec::validate_template(template, &at);
        at.child("spec.restartPolicy").one_of(template["spec"]["restartPolicy"].text(), &["Always"]);
        if !template["spec"]["activeDeadlineSeconds"].is_null() {
            at.child("spec.activeDeadlineSeconds").forbidden("replicas run without a deadline");
        }
    }

    fn check_status(&self, status: &Value, at: &Field) {
        for name in ["replicas", "fullyLabeledReplicas", "readyReplicas", "availableReplicas", "observedGeneration"] {
            at.child(name).not_negative(status[name].as_i64());
        }
        for (part, whole) in [
            ("fullyLabeledReplicas", "replicas"),
            ("readyReplicas", "replicas"),
            ("availableReplicas", "readyReplicas"),
        ] {
            if status[part].integer() > status[whole].integer() {
                at.child(part).invalid(status[part].integer(), format_args!("cannot exceed status.{whole}"));
            }
        }
    }

    fn warnings(&self, controller: &Value, old: Option<&Value>) -> Vec<String> {
        let old = old.map(|old| &old["spec"]["template"]);
        unheeded::warnings(unheeded::POD, "spec.template", &controller["spec"]["template"], old)
    }

    fn scale_selector(&self, controller: &Value) -> String {
        let terms = controller["spec"]["selector"].entries().map(|(key, value)| format!("{key}={}", value.text()));
        terms.collect::<Vec<_>>().join(",")
    }

    fn cells(&self, controller: &Value, now: Timestamp) -> Vec<Value> {
        let containers = controller["spec"]["template"]["spec"]["containers"].items();
        let joined = |key: &str| containers.iter().map(|each| each[key].text()).collect::<Vec<_>>().join(",").into();
        vec![
            table::name(controller),
            controller["spec"]["replicas"].integer().into(),
            controller["status"]["replicas"].integer().into(),
            controller["status"]["readyReplicas"].integer().into(),
            table::age(controller, now),
            joined("name"),
            joined("image"),
            table::text_or(&self.scale_selector(controller), table::NONE),
        ]
    }
}
