//! Validation of the metadata that all kinds share, and of label selectors.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta, OwnerReference};
use muster_objects::names;
use muster_objects::well_known::{FOREGROUND_FINALIZER, ORPHAN_FINALIZER};
use serde_json::Value;

use crate::Kind;
use crate::field::{Field, list_of, text_of};
use crate::json::Read;

/// Kubernetes' limit on all of an object's annotations together.
const MAX_ANNOTATION_BYTES: usize = 256 * 1024;
/// The only finalizers that need no domain.
const STANDARD_FINALIZERS: [&str; 3] = ["kubernetes", ORPHAN_FINALIZER, FOREGROUND_FINALIZER];

type TextMap = Option<BTreeMap<String, String>>;

pub fn validate(kind: &Kind, object: &Value, old: Option<&Value>, at: &Field) {
    let Some(meta) = at.decode::<ObjectMeta>(&object["metadata"]) else { return };
    at.child("generateName").spelled_if_set(&meta.generate_name, |prefix| match prefix.strip_suffix('-') {
        Some(stem) if !stem.is_empty() => kind.rules.check_name(&format!("{stem}a")),
        _ => kind.rules.check_name(prefix),
    });
    match text_of(&meta.name) {
        "" => at.child("name").required("name or generateName is required"),
        name => at.child("name").spelled(name, |name| kind.rules.check_name(name)),
    }
    if kind.namespaced {
        at.child("namespace").present_and_spelled(text_of(&meta.namespace), names::check_dns_label);
    }
    check_labels(&meta.labels, &at.child("labels"));
    check_annotations(&meta.annotations, &at.child("annotations"));
    check_owners(list_of(&meta.owner_references), &at.child("ownerReferences"));
    let (finalizers, at) = (list_of(&meta.finalizers), at.child("finalizers"));
    // Operators often give their own kinds' finalizers no domain, which Kubernetes allows there.
    if kind.is_custom() { check_finalizer_set(finalizers, old, &at) } else { check_finalizers(finalizers, old, &at) }
}

pub fn check_labels(labels: &TextMap, at: &Field) {
    for (key, value) in labels.iter().flatten() {
        at.spelled(key, names::check_qualified_name);
        at.spelled(value, names::check_label_value);
    }
}

pub fn check_annotations(annotations: &TextMap, at: &Field) {
    let mut bytes = 0;
    for (key, value) in annotations.iter().flatten() {
        at.spelled(key, |key| names::check_qualified_name(&key.to_ascii_lowercase()));
        bytes += key.len() + value.len();
    }
    if bytes > MAX_ANNOTATION_BYTES {
        at.too_long(MAX_ANNOTATION_BYTES);
    }
}

fn check_owners(owners: &[OwnerReference], at: &Field) {
    for owner in owners {
        let version = owner.api_version.split_once('/').map_or(owner.api_version.as_str(), |(_, version)| version);
        if version.is_empty() || version.contains('/') {
            at.child("apiVersion").invalid(&owner.api_version, "must be VERSION or GROUP/VERSION");
        }
        for (name, text) in [("kind", &owner.kind), ("name", &owner.name), ("uid", &owner.uid)] {
            if text.is_empty() {
                at.child(name).invalid(text, "must not be empty");
            }
        }
        if owner.api_version == "v1" && owner.kind == "Event" {
            at.invalid(&owner.name, "an Event cannot own anything");
        }
    }
    let controllers = || owners.iter().filter(|owner| owner.controller == Some(true)).map(|owner| &owner.name);
    if controllers().count() > 1 {
        at.invalid(controllers().collect::<Vec<_>>(), "only one owner can be the controller");
    }
}

pub fn check_finalizers(finalizers: &[String], old: Option<&Value>, at: &Field) {
    at.each(finalizers).for_each(|(finalizer, at)| at.spelled(finalizer, check_finalizer_domain));
    check_finalizer_set(finalizers, old, at);
}

fn check_finalizer_set(finalizers: &[String], old: Option<&Value>, at: &Field) {
    finalizers.iter().for_each(|finalizer| at.spelled(finalizer, names::check_qualified_name));
    let has = |name| finalizers.iter().any(|finalizer| finalizer == name);
    if has(ORPHAN_FINALIZER) && has(FOREGROUND_FINALIZER) {
        at.invalid(finalizers, format_args!("{ORPHAN_FINALIZER} and {FOREGROUND_FINALIZER} exclude each other"));
    }
    if let Some(old) = old.map(|old| &old["metadata"]).filter(|old| !old["deletionTimestamp"].is_null()) {
        let before: BTreeSet<_> = old["finalizers"].items().iter().map(Read::text).collect();
        if let Some(added) = finalizers.iter().find(|finalizer| !before.contains(finalizer.as_str())) {
            at.forbidden(format_args!("{added:?} cannot be added to an object that is being deleted"));
        }
    }
}

fn check_finalizer_domain(finalizer: &str) -> Result<(), &'static str> {
    if finalizer.contains('/') || STANDARD_FINALIZERS.contains(&finalizer) {
        Ok(())
    } else {
        Err("must start with a domain, as in example.com/name")
    }
}

pub fn check_label_selector(selector: &Option<LabelSelector>, at: &Field) {
    let Some(selector) = selector else { return };
    check_labels(&selector.match_labels, &at.child("matchLabels"));
    for (expression, at) in at.child("matchExpressions").each(list_of(&selector.match_expressions)) {
        check_set_expression(&expression.key, &expression.operator, list_of(&expression.values), &at);
    }
}

/// A term of a label or node selector, with one of the operators that both have.
pub fn check_set_expression(key: &str, operator: &str, values: &[String], at: &Field) {
    match operator {
        "In" | "NotIn" if values.is_empty() => at.child("values").required("In and NotIn need at least one value"),
        "Exists" | "DoesNotExist" if !values.is_empty() => {
            at.child("values").forbidden("Exists and DoesNotExist take no values");
        }
        "In" | "NotIn" | "Exists" | "DoesNotExist" => {}
        other => at.child("operator").invalid(other, "is not a selector's operator, such as In, NotIn or Exists"),
    }
    at.child("key").spelled(key, names::check_qualified_name);
    for (value, at) in at.child("values").each(values) {
        at.spelled(value, names::check_label_value);
    }
}
