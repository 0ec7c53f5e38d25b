//! Namespaces.

use jiff::Timestamp;
use muster_objects::{names, well_known};
use serde_json::{Value, json};

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, SelectableField, table};

pub const KIND: Kind = Kind {
    resource: well_known::NAMESPACES,
    group: "",
    version: "v1",
    api_version: "v1",
    kind: "Namespace",
    plural: "namespaces",
    singular: "namespace",
    short_names: &["ns"],
    namespaced: false,
    has_status: true,
    selectable_fields: &[SelectableField::text("status.phase", &["status", "phase"])],
    columns: &[Column::NAME, Column::text("Status", "Active, or Terminating while it is emptied."), Column::AGE],
    rules: &Namespaces,
    ..Kind::PLAIN
};

/// Lets a label selector pick a namespace by its name.
const NAME_LABEL: &str = "kubernetes.io/metadata.name";
/// Stands for the namespace's contents, which go before it does.
const CONTENTS_FINALIZER: &str = "kubernetes";

/// No other would hold the namespace, and none could be removed, since there is no `finalize` route.
fn check_finalizer_is_ours(finalizer: &str) -> Result<(), &'static str> {
    if finalizer == CONTENTS_FINALIZER { Ok(()) } else { Err("is not supported here: put it in metadata.finalizers") }
}

struct Namespaces;

impl Rules for Namespaces {
    fn check_name(&self, name: &str) -> Result<(), &'static str> {
        names::check_dns_label(name)
    }

    fn fill_defaults(&self, namespace: &mut Value, old: Option<&Value>) {
        let name = namespace["metadata"]["name"].clone();
        namespace.map_at("metadata").map_at("labels").set(NAME_LABEL, name);
        let spec = namespace.map_at("spec");
        match old {
            Some(old) => spec.set("finalizers", old["spec"]["finalizers"].clone()),
            None if spec["finalizers"].items().iter().any(|finalizer| finalizer == CONTENTS_FINALIZER) => {}
            None => spec.push_at("finalizers", CONTENTS_FINALIZER.into()),
        }
    }

    fn initial_status(&self, _: &Value) -> Option<Value> {
        Some(json!({"phase": "Active"}))
    }

    fn validate(&self, namespace: &Value, _: Option<&Value>, root: &Field) {
        for finalizer in namespace["spec"]["finalizers"].items() {
            root.child("spec.finalizers").spelled(finalizer.text(), names::check_qualified_name);
            root.child("spec.finalizers").spelled(finalizer.text(), check_finalizer_is_ours);
        }
    }

    fn check_status(&self, status: &Value, at: &Field) {
        at.child("phase").one_of(status["phase"].text(), &["Active", "Terminating"]);
    }

    fn cells(&self, namespace: &Value, now: Timestamp) -> Vec<Value> {
        vec![table::name(namespace), namespace["status"]["phase"].text().into(), table::age(namespace, now)]
    }
}
