//! A Job's spec, in a Job or in a CronJob's template.

use muster_objects::names;
use serde_json::Value;

use super::policies;
use crate::field::Field;
use crate::json::{Edit, Read};
use crate::{pod_spec, workload};

/// With the bounds below, it keeps the lists of indexes in the status small enough to store.
const MAX_INDEXED: i64 = 100_000;
const MAX_INDEXED_WITH_MANY_COMPLETIONS: i64 = 10_000;
const MAX_MANAGER_BYTES: usize = 63;
const PLACEMENT: [&str; 3] = ["nodeSelector", "tolerations", "schedulingGates"];

/// The defaults that a template gets too.
pub fn fill_nested(spec: &mut Value) {
    workload::fill_template(spec);
    if let Some(policy) = spec.get_mut("podFailurePolicy") {
        let patterns = policy.items_at("rules").flat_map(|rule| rule.items_at("onPodConditions"));
        patterns.for_each(|pattern| pattern.fill("status", "True"));
    }
}

pub fn check(spec: &Value, at: &Field) {
    let amounts = ["parallelism", "completions", "activeDeadlineSeconds", "ttlSecondsAfterFinished"];
    workload::check_counts(spec, &amounts, &[], at);
    workload::check_counts(spec, &["backoffLimit", "backoffLimitPerIndex", "maxFailedIndexes"], &[], at);
    if let Some(manager) = spec["managedBy"].as_str() {
        at.child("managedBy").spelled(manager, check_manager);
        if manager.len() > MAX_MANAGER_BYTES {
            at.child("managedBy").too_long(MAX_MANAGER_BYTES);
        }
    }
    check_indexing(spec, at);
    if let Some(policy) = spec["podReplacementPolicy"].as_str() {
        let supported: &[_] =
            if spec["podFailurePolicy"].is_null() { &["Failed", "TerminatingOrFailed"] } else { &["Failed"] };
        at.child("podReplacementPolicy").one_of(policy, supported);
    }
    policies::check_failure_policy(spec, &at.child("podFailurePolicy.rules"));
    policies::check_success_policy(spec, &at.child("successPolicy"));
    pod_spec::validate_template(&spec["template"], &at.child("template"));
    let at = at.child("template.spec.restartPolicy");
    match spec["template"]["spec"]["restartPolicy"].text() {
        "OnFailure" if !spec["podFailurePolicy"].is_null() => {
            at.invalid("OnFailure", "only \"Never\" is supported when podFailurePolicy is specified");
        }
        "Always" => at.required("valid values: \"OnFailure\", \"Never\""),
        _ => {}
    }
}

fn check_manager(manager: &str) -> Result<(), &'static str> {
    match manager.split_once('/') {
        Some((domain, path)) if !path.is_empty() => names::check_dns_subdomain(domain),
        _ => Err("must be a domain-prefixed path, such as example.com/controller"),
    }
}

fn check_indexing(spec: &Value, at: &Field) {
    let mode = spec["completionMode"].as_str().unwrap_or("NonIndexed");
    at.child("completionMode").one_of(mode, &["NonIndexed", "Indexed"]);
    let has = |name: &str| !spec[name].is_null();
    if has("maxFailedIndexes") && !has("backoffLimitPerIndex") {
        at.child("backoffLimitPerIndex").required("when maxFailedIndexes is specified");
    }
    if mode != "Indexed" {
        for name in ["backoffLimitPerIndex", "maxFailedIndexes", "successPolicy"].into_iter().filter(|name| has(name)) {
            at.child(name).invalid(&spec[name], "requires indexed completion mode");
        }
        return;
    }
    // Without either, both default to 1.
    if !has("completions") && has("parallelism") {
        at.child("completions").required("when completion mode is Indexed");
    }
    let completions = spec["completions"].as_i64().unwrap_or(1);
    let is_large = completions > MAX_INDEXED && has("backoffLimitPerIndex");
    if is_large && !has("maxFailedIndexes") {
        at.child("maxFailedIndexes").required("when completions is above 100000");
    }
    let most = if is_large { MAX_INDEXED_WITH_MANY_COMPLETIONS } else { MAX_INDEXED };
    for (name, most) in [("parallelism", most), ("maxFailedIndexes", most.min(completions))] {
        if spec[name].as_i64() > Some(most) {
            at.child(name).invalid(&spec[name], format_args!("must be less than or equal to {most}"));
        }
    }
}

pub fn check_update(spec: &Value, old_job: &Value, at: &Field) {
    let old = &old_job["spec"];
    for name in ["completionMode", "podFailurePolicy", "backoffLimitPerIndex", "managedBy", "successPolicy"] {
        workload::check_unchanged(spec, Some(old), name, at);
    }
    if spec["completionMode"] != "Indexed" {
        workload::check_unchanged(spec, Some(old), "completions", at);
    } else if spec["completions"] != old["completions"] && spec["completions"] != spec["parallelism"] {
        at.child("completions").invalid(&spec["completions"], "can only be modified in tandem with spec.parallelism");
    }
    let has_never_run = old["suspend"] == true && old_job["status"]["startTime"].is_null();
    if !has_never_run {
        workload::check_unchanged(spec, Some(old), "template", at);
    } else if without_placement(&spec["template"]) != without_placement(&old["template"]) {
        at.child("template").invalid(&spec["template"], "field is immutable");
    }
}

/// The part of a template that is fixed even before the first start, while a queue may still choose where it runs.
fn without_placement(template: &Value) -> Value {
    let mut spec = template["spec"].clone();
    PLACEMENT.iter().for_each(|name| spec.set(name, Value::Null));
    spec.map_at("affinity").set("nodeAffinity", Value::Null);
    spec
}
