//! PriorityClasses. The store copies a class's value and policy into each new pod that names it.

use jiff::Timestamp;
use muster_objects::placement::{MAX_USER_PRIORITY, SYSTEM_PRIORITY_CLASSES};
use muster_objects::well_known;
use serde_json::Value;

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, table};

pub const KIND: Kind = Kind {
    resource: well_known::PRIORITY_CLASSES,
    group: "scheduling.k8s.io",
    version: "v1",
    api_version: "scheduling.k8s.io/v1",
    kind: "PriorityClass",
    plural: "priorityclasses",
    singular: "priorityclass",
    short_names: &["pc"],
    namespaced: false,
    has_generation: true,
    columns: &[
        Column::NAME,
        Column::integer("Value", "The priority of its pods."),
        Column { r#type: "boolean", ..Column::text("Global-Default", "Whether pods that name no class get it.") },
        Column::AGE,
        Column::text("PreemptionPolicy", "Whether its pods may displace lower ones."),
    ],
    rules: &PriorityClasses,
    ..Kind::PLAIN
};

struct PriorityClasses;

impl Rules for PriorityClasses {
    fn fill_defaults(&self, class: &mut Value, _: Option<&Value>) {
        class.fill("value", 0);
        class.fill("preemptionPolicy", "PreemptLowerPriority");
    }

    fn validate(&self, class: &Value, old: Option<&Value>, root: &Field) {
        let (name, value) = (class["metadata"]["name"].text(), class["value"].integer());
        root.child("preemptionPolicy").one_of(class["preemptionPolicy"].text(), &["PreemptLowerPriority", "Never"]);
        if name.starts_with("system-") {
            let is_known = SYSTEM_PRIORITY_CLASSES.iter().any(|known| (known.0, known.1.into()) == (name, value));
            if !is_known || class["globalDefault"] == true {
                root.child("metadata.name").forbidden("the prefix system- is reserved for the two built-in classes");
            }
        } else if value > MAX_USER_PRIORITY.into() {
            root.child("value").forbidden(format_args!("only a system class may be above {MAX_USER_PRIORITY}"));
        }
        if old.is_some_and(|old| old["value"] != class["value"]) {
            root.child("value").forbidden("may not be changed in an update");
        }
        if old.is_some_and(|old| old["preemptionPolicy"] != class["preemptionPolicy"]) {
            root.child("preemptionPolicy").invalid(&class["preemptionPolicy"], "field is immutable");
        }
    }

    fn cells(&self, class: &Value, now: Timestamp) -> Vec<Value> {
        let (value, is_default) = (class["value"].integer(), class["globalDefault"] == true);
        let policy = class["preemptionPolicy"].text();
        vec![table::name(class), value.into(), is_default.into(), table::age(class, now), policy.into()]
    }
}
