//! The rules by which a Job judges its failed pods, and by which it may succeed early.

use serde_json::Value;

use crate::field::Field;
use crate::json::Read;
use crate::{Indexes, pod_spec};

const MAX_RULES: usize = 20;
const MAX_EXIT_CODES: usize = 255;
const MAX_INDEXES_BYTES: usize = 64 * 1024;

pub fn check_failure_policy(spec: &Value, at: &Field) {
    for (rule, at) in at.each(at.at_most(spec["podFailurePolicy"]["rules"].items(), MAX_RULES)) {
        match rule["action"].text() {
            "" => at.child("action").required(""),
            "FailIndex" if spec["backoffLimitPerIndex"].is_null() => {
                at.child("action").invalid("FailIndex", "requires the backoffLimitPerIndex to be set");
            }
            action => at.child("action").one_of(action, &["Count", "FailIndex", "FailJob", "Ignore"]),
        }
        if rule["onExitCodes"].is_null() == rule["onPodConditions"].is_blank() {
            at.invalid(rule, "needs exactly one of onExitCodes and onPodConditions");
        }
        if let Some(codes) = rule.get("onExitCodes") {
            check_exit_codes(codes, &spec["template"]["spec"], &at.child("onExitCodes"));
        }
        let at = at.child("onPodConditions");
        for (pattern, at) in at.each(at.at_most(rule["onPodConditions"].items(), MAX_RULES)) {
            at.child("type").spelled(pattern["type"].text(), muster_objects::names::check_qualified_name);
            at.child("status").one_of(pattern["status"].text(), &["False", "True", "Unknown"]);
        }
    }
}

fn check_exit_codes(rule: &Value, pod: &Value, at: &Field) {
    if at.child("operator").present(rule["operator"].text()) {
        at.child("operator").one_of(rule["operator"].text(), &["In", "NotIn"]);
    }
    let mut containers = pod_spec::CONTAINER_LISTS.iter().flat_map(|list| pod[list].items());
    if let Some(name) = rule.get("containerName")
        && !containers.any(|container| container["name"] == *name)
    {
        at.child("containerName")
            .invalid(name, "must be one of the container or initContainer names in the pod template");
    }
    let (values, at) = (&rule["values"], at.child("values"));
    if values.is_blank() {
        at.invalid(values, "at least one value is required");
    }
    let codes = Vec::from_iter(at.at_most(values.items(), MAX_EXIT_CODES).iter().map(Read::integer));
    for (index, code) in codes.iter().enumerate() {
        if *code == 0 && rule["operator"] == "In" {
            at.index(index).invalid(code, "must not be 0 for the In operator");
        }
        if codes[..index].contains(code) {
            at.index(index).duplicate(code);
        }
    }
    if !codes.is_sorted() {
        at.invalid(values, "must be ordered");
    }
}

pub fn check_success_policy(spec: &Value, at: &Field) {
    let Some(policy) = spec.get("successPolicy") else { return };
    let (completions, at) = (spec["completions"].as_i64().unwrap_or(1), at.child("rules"));
    if policy["rules"].is_blank() {
        at.required("at least one rule is required");
    }
    for (rule, at) in at.each(at.at_most(policy["rules"].items(), MAX_RULES)) {
        if rule["succeededIndexes"].is_null() && rule["succeededCount"].is_null() {
            at.required("at least one of succeededCount or succeededIndexes must be specified");
        }
        let mut most = completions;
        if let Some(text) = rule["succeededIndexes"].as_str() {
            let at = at.child("succeededIndexes");
            match text.parse::<Indexes>() {
                _ if text.len() > MAX_INDEXES_BYTES => at.too_long(MAX_INDEXES_BYTES),
                Err(why) => at.invalid(text, why),
                Ok(indexes) if i64::from(indexes.end()) > completions => at.invalid(text, "must be below completions"),
                Ok(indexes) => most = indexes.count().into(),
            }
        }
        at.child("succeededCount").within(rule["succeededCount"].as_i64(), 0..=most);
    }
}
