//! StorageClasses.

use jiff::Timestamp;
use muster_objects::storage::DEFAULT_CLASS_ANNOTATION;
use muster_objects::{names, well_known};
use serde_json::Value;

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, table, unheeded};

pub const KIND: Kind = Kind {
    resource: well_known::STORAGE_CLASSES,
    group: "storage.k8s.io",
    version: "v1",
    api_version: "storage.k8s.io/v1",
    kind: "StorageClass",
    plural: "storageclasses",
    singular: "storageclass",
    short_names: &["sc"],
    namespaced: false,
    columns: &[
        Column::NAME,
        Column::text("Provisioner", "What makes the class's volumes."),
        Column::text("ReclaimPolicy", "What becomes of a volume when its claim is deleted."),
        Column::text("VolumeBindingMode", "Whether a claim is bound at once or at its first use."),
        Column::text("AllowVolumeExpansion", "Whether a claim may grow."),
        Column::AGE,
    ],
    rules: &Classes,
    ..Kind::PLAIN
};

struct Classes;

impl Rules for Classes {
    fn fill_defaults(&self, class: &mut Value, _: Option<&Value>) {
        class.fill("reclaimPolicy", "Delete");
        class.fill("volumeBindingMode", "Immediate");
    }

    fn validate(&self, class: &Value, old: Option<&Value>, root: &Field) {
        let check_name = |name: &str| names::check_qualified_name(&name.to_ascii_lowercase());
        root.child("provisioner").present_and_spelled(class["provisioner"].text(), check_name);
        root.child("reclaimPolicy").one_of(class["reclaimPolicy"].text(), &["Delete", "Retain"]);
        let mode = &class["volumeBindingMode"];
        root.child("volumeBindingMode").one_of(mode.text(), &["Immediate", "WaitForFirstConsumer"]);
        if class["parameters"].get("").is_some() {
            root.child("parameters").invalid("", "a parameter needs a name");
        }
        for (term, at) in root.child("allowedTopologies").each(class["allowedTopologies"].items()) {
            for (expression, at) in at.child("matchLabelExpressions").each(term["matchLabelExpressions"].items()) {
                at.child("key").spelled(expression["key"].text(), names::check_qualified_name);
                if expression["values"].is_blank() {
                    at.child("values").required("");
                }
            }
        }
        let Some(old) = old else { return };
        for name in ["parameters", "provisioner", "reclaimPolicy"].into_iter().filter(|name| old[name] != class[name]) {
            root.child(name).forbidden(format_args!("updates to {name} are forbidden"));
        }
        if old["volumeBindingMode"] != *mode {
            root.child("volumeBindingMode").invalid(mode, "field is immutable");
        }
    }

    fn warnings(&self, class: &Value, old: Option<&Value>) -> Vec<String> {
        unheeded::warnings(unheeded::STORAGE_CLASS, "", class, old)
    }

    fn cells(&self, class: &Value, now: Timestamp) -> Vec<Value> {
        let is_default = class["metadata"]["annotations"][DEFAULT_CLASS_ANNOTATION] == "true";
        vec![
            format!("{}{}", class["metadata"]["name"].text(), if is_default { " (default)" } else { "" }).into(),
            class["provisioner"].text().into(),
            class["reclaimPolicy"].text().into(),
            class["volumeBindingMode"].text().into(),
            (class["allowVolumeExpansion"] == true).into(),
            table::age(class, now),
        ]
    }
}
