//! RuntimeClasses.

use jiff::Timestamp;
use muster_objects::names;
use serde_json::Value;

use super::warning;
use crate::field::Field;
use crate::json::Read;
use crate::kind::Rules;
use crate::{Column, Kind, pod_spec, table};

pub const KIND: Kind = Kind {
    resource: "runtimeclasses.node.k8s.io",
    group: "node.k8s.io",
    version: "v1",
    api_version: "node.k8s.io/v1",
    kind: "RuntimeClass",
    plural: "runtimeclasses",
    singular: "runtimeclass",
    namespaced: false,
    columns: &[Column::NAME, Column::text("Handler", "The runtime that it names."), Column::AGE],
    rules: &Classes,
    ..Kind::PLAIN
};

struct Classes;

impl Rules for Classes {
    fn validate(&self, class: &Value, old: Option<&Value>, root: &Field) {
        root.child("handler").spelled(class["handler"].text(), names::check_dns_label);
        if old.is_some_and(|old| old["handler"] != class["handler"]) {
            root.child("handler").invalid(&class["handler"], "field is immutable");
        }
        for (resource, amount) in class["overhead"]["podFixed"].entries() {
            pod_spec::check_amount(resource, amount.text(), &root.child("overhead.limits").key(resource));
        }
    }

    fn warnings(&self, class: &Value, old: Option<&Value>) -> Vec<String> {
        warning(&KIND, "a pod that names a runtime class will not start", class, old)
    }

    fn cells(&self, class: &Value, now: Timestamp) -> Vec<Value> {
        vec![table::name(class), class["handler"].text().into(), table::age(class, now)]
    }
}
