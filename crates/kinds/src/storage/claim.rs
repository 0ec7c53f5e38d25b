//! PersistentVolumeClaims.

use jiff::Timestamp;
use muster_objects::storage::CLAIM_PROTECTION;
use muster_objects::well_known;
use serde_json::{Value, json};

use super::{check_shared, check_size, modes_cell, or_unset, phase_cell, size};
use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::pod_spec::round_amounts;
use crate::{Column, Kind, metadata, table, unheeded};

pub const KIND: Kind = Kind {
    resource: well_known::PERSISTENT_VOLUME_CLAIMS,
    group: "",
    version: "v1",
    api_version: "v1",
    kind: "PersistentVolumeClaim",
    plural: "persistentvolumeclaims",
    singular: "persistentvolumeclaim",
    short_names: &["pvc"],
    namespaced: true,
    has_status: true,
    columns: &[
        Column::NAME,
        super::STATUS,
        Column::text("Volume", "The volume that the claim is bound to."),
        super::CAPACITY,
        super::MODES,
        super::CLASS,
        super::ATTRIBUTES,
        Column::AGE,
        super::VOLUME_MODE,
    ],
    rules: &Claims,
    ..Kind::PLAIN
};

/// The defaults of a claim's spec, in a claim or in a template.
pub fn fill_spec(spec: &mut Value) {
    spec.fill("volumeMode", "Filesystem");
    let resources = spec.map_at("resources");
    round_amounts(resources.get_mut("limits"));
    round_amounts(resources.get_mut("requests"));
}

pub fn check_spec(spec: &Value, at: &Field) {
    check_shared(spec, at);
    if let Some(selector) = at.child("selector").decode(&spec["selector"]) {
        metadata::check_label_selector(&selector, &at.child("selector"));
    }
    match requested(spec) {
        Value::Null => at.child("resources").key("storage").required(""),
        amount => check_size(amount, &at.child("resources").key("storage")),
    }
    for name in ["dataSource", "dataSourceRef"].into_iter().filter(|name| !spec[name].is_null()) {
        for part in ["name", "kind"] {
            at.child(name).child(part).present(spec[name][part].text());
        }
    }
}

fn requested(spec: &Value) -> &Value {
    &spec["resources"]["requests"]["storage"]
}

struct Claims;

impl Rules for Claims {
    fn fill_defaults(&self, claim: &mut Value, old: Option<&Value>) {
        super::protect(claim, old, CLAIM_PROTECTION);
        let spec = claim.map_at("spec");
        fill_spec(spec);
        // They are two names of one field.
        for (given, other) in [("dataSource", "dataSourceRef"), ("dataSourceRef", "dataSource")] {
            let source = spec[given].clone();
            if !source["name"].is_blank() && !source["kind"].is_blank() && source["namespace"].is_null() {
                spec.fill(other, source);
            }
        }
    }

    fn initial_status(&self, _: &Value) -> Option<Value> {
        Some(json!({"phase": "Pending"}))
    }

    fn validate(&self, claim: &Value, old: Option<&Value>, root: &Field) {
        check_spec(&claim["spec"], &root.child("spec"));
        if let Some(old) = old {
            check_change(&claim["spec"], old, &root.child("spec"));
        }
    }

    fn warnings(&self, claim: &Value, old: Option<&Value>) -> Vec<String> {
        unheeded::warnings(unheeded::CLAIM, "", claim, old)
    }

    fn cells(&self, claim: &Value, now: Timestamp) -> Vec<Value> {
        let (spec, status) = (&claim["spec"], &claim["status"]);
        let has_volume = !spec["volumeName"].is_blank();
        vec![
            table::name(claim),
            phase_cell(claim),
            spec["volumeName"].text().into(),
            table::text_or(status["capacity"]["storage"].text(), if has_volume { "0" } else { "" }),
            modes_cell(&status["accessModes"]),
            spec["storageClassName"].text().into(),
            or_unset(&spec["volumeAttributesClassName"]),
            table::age(claim, now),
            or_unset(&spec["volumeMode"]),
        ]
    }
}

/// A claim may get a volume and a class once, and may grow while it is bound.
fn check_change(spec: &Value, old: &Value, at: &Field) {
    let (before, is_bound) = (&old["spec"], old["status"]["phase"] == "Bound");
    let mut allowed = before.clone();
    allowed.fill("volumeName", spec["volumeName"].clone());
    if before["storageClassName"].is_null() {
        allowed.set("storageClassName", spec["storageClassName"].clone());
    }
    let (wanted, had) = (size(requested(spec)), size(requested(before)));
    if is_bound || wanted == had {
        allowed.map_at("resources").map_at("requests").set("storage", requested(spec).clone());
    }
    if is_bound {
        allowed.set("volumeAttributesClassName", spec["volumeAttributesClassName"].clone());
    }
    if allowed != *spec {
        at.forbidden(
            "spec is immutable after creation except resources.requests and volumeAttributesClassName for bound claims",
        );
    }
    if wanted < had && wanted <= size(&old["status"]["capacity"]["storage"]) {
        at.child("resources.requests.storage").forbidden("field can not be less than status.capacity");
    }
}
