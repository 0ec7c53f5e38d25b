//! PodTemplates: a pod's template, kept for other programs to use.

use jiff::Timestamp;
use serde_json::Value;

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, pod_spec, table};

pub const KIND: Kind = Kind {
    resource: "podtemplates",
    group: "",
    version: "v1",
    api_version: "v1",
    kind: "PodTemplate",
    plural: "podtemplates",
    singular: "podtemplate",
    namespaced: true,
    has_generation: true,
    columns: &[
        Column::NAME,
        Column::text("Containers", "The names of its containers."),
        Column::text("Images", "The images of its containers."),
        Column::text("Pod Labels", "The labels of its pods."),
    ],
    rules: &PodTemplates,
    ..Kind::PLAIN
};

struct PodTemplates;

impl Rules for PodTemplates {
    fn fill_defaults(&self, object: &mut Value, _: Option<&Value>) {
        let template = object.map_at("template");
        template.map_at("metadata");
        pod_spec::fill_defaults(template.map_at("spec"));
    }

    fn validate(&self, object: &Value, _: Option<&Value>, root: &Field) {
        pod_spec::validate_template(&object["template"], &root.child("template"));
    }

    fn cells(&self, object: &Value, _: Timestamp) -> Vec<Value> {
        let template = &object["template"];
        let containers = template["spec"]["containers"].items();
        let joined = |key: &str| Vec::from_iter(containers.iter().map(|each| each[key].text())).join(",").into();
        let labels = template["metadata"]["labels"].entries().map(|(key, value)| format!("{key}={}", value.text()));
        let labels = table::text_or(&Vec::from_iter(labels).join(","), table::NONE);
        vec![table::name(object), joined("name"), joined("image"), labels]
    }
}
