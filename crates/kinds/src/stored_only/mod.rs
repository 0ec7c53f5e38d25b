//! Kinds that manifests and charts bring, and that Muster keeps without acting on them. A write of one draws a warning.

pub mod admission_policy;
pub mod api_service;
pub mod autoscaler;
pub mod csi_driver;
pub mod ingress;
mod matching;
pub mod network_policy;
pub mod runtime_class;
pub mod webhooks;

use std::collections::BTreeSet;

use serde_json::Value;

use crate::field::Field;
use crate::json::Read;
use crate::{Kind, metadata};

/// A write that changes only metadata or status draws none.
fn warning(kind: &Kind, consequence: &str, object: &Value, old: Option<&Value>) -> Vec<String> {
    let same_as = |one: &Value, other: &Value| {
        one.entries().all(|(name, part)| ["metadata", "status"].contains(&name.as_str()) || other[name] == *part)
    };
    if old.is_some_and(|old| same_as(object, old) && same_as(old, object)) {
        return Vec::new();
    }
    vec![format!("{}: stored but not acted on: {consequence}", kind.kind)]
}

fn check_selector(selector: &Value, at: &Field) {
    if let Some(selector) = at.decode(selector) {
        metadata::check_label_selector(&selector, at);
    }
}

fn one_of_if_set(value: &Value, supported: &[&str], at: &Field) {
    if let Some(text) = value.as_str() {
        at.one_of(text, supported);
    }
}

/// Each entry of the list needs a `name` of its own.
fn check_names_differ(list: &Value, at: &Field) {
    let mut seen = BTreeSet::new();
    for (entry, at) in at.each(list.items()) {
        let name = entry["name"].text();
        if at.child("name").present(name) && !seen.insert(name) {
            at.child("name").duplicate(name);
        }
    }
}
