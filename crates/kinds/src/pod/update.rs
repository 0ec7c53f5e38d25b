//! The few changes that a pod's spec allows once it exists.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::pod_spec::CONTAINER_LISTS;

pub fn validate(spec: &Value, old: &Value, at: &Field) {
    // Each change that has a rule of its own is undone in this copy, which must then equal the old spec.
    let mut rest = spec.clone();
    for list in CONTAINER_LISTS {
        if spec[list].items().len() != old[list].items().len() {
            return at.child(list).forbidden("containers cannot be added to a pod or removed from it");
        }
        for (container, old) in rest.items_at(list).zip(old[list].items()) {
            container.set("image", old["image"].clone());
        }
    }
    check_deadline(spec, old, &at.child("activeDeadlineSeconds"));
    check_tolerations(spec, old, &at.child("tolerations"));
    check_gates(spec, old, &at.child("schedulingGates"));
    for name in ["activeDeadlineSeconds", "tolerations", "schedulingGates"] {
        rest.set(name, old[name].clone());
    }
    // Whoever holds a gate may still narrow down where the pod goes.
    if !old["schedulingGates"].is_blank() {
        if old["nodeSelector"].entries().any(|(key, value)| spec["nodeSelector"][key] != *value) {
            at.child("nodeSelector").invalid(&spec["nodeSelector"], "can only be added to");
        }
        rest.set("nodeSelector", old["nodeSelector"].clone());
        check_required_nodes(spec, old, at);
        rest.map_at("affinity").set("nodeAffinity", old["affinity"]["nodeAffinity"].clone());
        if rest["affinity"].entries().next().is_none() && old["affinity"].is_null() {
            rest.set("affinity", Value::Null);
        }
    }
    if let Some(path) = first_difference(&rest, old) {
        at.forbidden(format_args!(
            "pod updates may not change fields other than the containers' images, activeDeadlineSeconds, tolerations \
             and schedulingGates, but this one changes spec{path}"
        ));
    }
}

fn check_deadline(spec: &Value, old: &Value, at: &Field) {
    let deadline = spec["activeDeadlineSeconds"].as_i64();
    if old["activeDeadlineSeconds"].as_i64().is_some_and(|old| deadline.is_none_or(|deadline| deadline > old)) {
        at.invalid(deadline, "can be shortened, but not lengthened or removed");
    }
}

fn check_tolerations(spec: &Value, old: &Value, at: &Field) {
    fn identities(spec: &Value) -> BTreeSet<[&str; 4]> {
        let tolerations = spec["tolerations"].items().iter();
        tolerations.map(|each| ["key", "operator", "value", "effect"].map(|name| each[name].text())).collect()
    }
    if !identities(old).is_subset(&identities(spec)) {
        at.forbidden("an existing toleration must stay, and only its tolerationSeconds can change");
    }
}

fn check_gates(spec: &Value, old: &Value, at: &Field) {
    let before: BTreeSet<_> = old["schedulingGates"].items().iter().map(|gate| gate["name"].text()).collect();
    for (gate, at) in at.each(spec["schedulingGates"].items()) {
        if !before.contains(gate["name"].text()) {
            at.child("name").forbidden("scheduling gates can be removed, but not added");
        }
    }
}

/// Terms are alternatives, so a new one would widen the choice. Each may only gain expressions at its end.
fn check_required_nodes(spec: &Value, old: &Value, at: &Field) {
    const PATH: &str = "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms";
    let [terms, before] = [spec, old].map(|spec| PATH.split('.').fold(spec, |part, name| &part[name]).items());
    let at = at.child(PATH);
    if !before.is_empty() && terms.len() != before.len() {
        return at.invalid(terms, "no additions/deletions to non-empty NodeSelectorTerms list are allowed");
    }
    for ((term, old), at) in at.each(terms.iter().zip(before)) {
        if !["matchExpressions", "matchFields"].iter().all(|list| term[list].items().starts_with(old[list].items())) {
            at.invalid(term, "only additions are allowed (no mutations or deletions)");
        }
    }
}

/// The path below two values at which they first differ. An empty text or list is the same as an absent one.
fn first_difference(new: &Value, old: &Value) -> Option<String> {
    match (new, old) {
        (Value::Object(ours), Value::Object(theirs)) => {
            let mut keys = ours.keys().chain(theirs.keys().filter(|key| !ours.contains_key(*key)));
            keys.find_map(|key| first_difference(&new[key], &old[key]).map(|path| format!(".{key}{path}")))
        }
        (Value::Array(ours), Value::Array(theirs)) if ours.len() == theirs.len() => {
            let mut pairs = ours.iter().zip(theirs).enumerate();
            pairs.find_map(|(index, (new, old))| first_difference(new, old).map(|path| format!("[{index}]{path}")))
        }
        _ => (new != old && !(new.is_blank() && old.is_blank())).then(String::new),
    }
}
