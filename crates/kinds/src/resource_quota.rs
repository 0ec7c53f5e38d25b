//! ResourceQuotas. The store fills in their status.

use jiff::Timestamp;
use muster_objects::quota::{self, COUNTED, LOAD_BALANCERS, NODE_PORTS, REQUESTED_STORAGE};
use muster_objects::resources::{CPU, EPHEMERAL_STORAGE, MEMORY, PODS};
use muster_objects::{names, well_known};
use serde_json::{Value, json};

use crate::field::Field;
use crate::json::Read;
use crate::kind::Rules;
use crate::pod_spec::{check_amount, round_amounts};
use crate::{Column, Kind, table};

pub const KIND: Kind = Kind {
    resource: well_known::RESOURCE_QUOTAS,
    group: "",
    version: "v1",
    api_version: "v1",
    kind: "ResourceQuota",
    plural: "resourcequotas",
    singular: "resourcequota",
    short_names: &["quota"],
    namespaced: true,
    has_status: true,
    columns: &[
        Column::NAME,
        Column::text("Request", "What is used of each cap on requests and counts."),
        Column::text("Limit", "What is used of each cap on limits."),
        Column::AGE,
    ],
    rules: &ResourceQuotas,
    ..Kind::PLAIN
};

/// The store keeps a number for each name and each object that is charged.
const MAX_NAMES: usize = 256;
const MAX_WARNINGS: usize = 16;
/// The scopes that take values. The others are only true or false of a pod.
const CLASS_SCOPES: [&str; 2] = ["PriorityClass", "VolumeAttributesClass"];
const OPPOSITE_SCOPES: [[&str; 2]; 2] = [["BestEffort", "NotBestEffort"], ["Terminating", "NotTerminating"]];

struct ResourceQuotas;

impl Rules for ResourceQuotas {
    fn fill_defaults(&self, quota: &mut Value, _: Option<&Value>) {
        round_amounts(quota.pointer_mut("/spec/hard"));
    }

    fn initial_status(&self, _: &Value) -> Option<Value> {
        Some(json!({}))
    }

    fn validate(&self, quota: &Value, old: Option<&Value>, root: &Field) {
        let (spec, at) = (&quota["spec"], root.child("spec"));
        check_amounts(&spec["hard"], &at.child("hard"));
        let scopes = Vec::from_iter(spec["scopes"].items().iter().map(Read::text));
        check_scopes(&scopes, &spec["hard"], &at.child("scopes"));
        if old.is_some_and(|old| old["spec"]["scopes"] != spec["scopes"]) {
            at.child("scopes").invalid(&scopes, "field is immutable");
        }
        let (expressions, at) =
            (&spec["scopeSelector"]["matchExpressions"], at.child("scopeSelector.matchExpressions"));
        let expressions = at.at_most(expressions.items(), MAX_NAMES);
        check_scopes(&Vec::from_iter(expressions.iter().map(|it| it["scopeName"].text())), &spec["hard"], &at);
        expressions.iter().for_each(|expression| check_expression(expression, &at));
    }

    fn check_status(&self, status: &Value, at: &Field) {
        ["hard", "used"].iter().for_each(|list| check_amounts(&status[list], &at.child(list)));
    }

    fn warnings(&self, quota: &Value, _: Option<&Value>) -> Vec<String> {
        let idle = quota["spec"]["hard"].entries().filter(|(name, _)| quota::resource_of(name).is_none());
        let warning = |(name, _)| {
            format!("spec.hard[{name}]: stored but not acted on: an extended resource is limited as requests.NAME")
        };
        idle.take(MAX_WARNINGS).map(warning).collect()
    }

    fn cells(&self, quota: &Value, now: Timestamp) -> Vec<Value> {
        let status = &quota["status"];
        let [requests, limits] = [false, true].map(|of_limits| {
            let caps = status["hard"].entries().filter(|(name, _)| name.starts_with("limits.") == of_limits);
            let used = |name: &str| status["used"][name].as_str().unwrap_or("0");
            Vec::from_iter(caps.map(|(name, hard)| format!("{name}: {}/{}", used(name), hard.text()))).join(", ")
        });
        vec![table::name(quota), requests.into(), limits.into(), table::age(quota, now)]
    }
}

fn check_amounts(amounts: &Value, at: &Field) {
    if amounts.entries().count() > MAX_NAMES {
        return at.forbidden(format_args!("may have at most {MAX_NAMES} entries"));
    }
    for (name, amount) in amounts.entries() {
        at.key(name).spelled(name, check_name);
        let is_count = COUNTED.contains(&name.as_str()) || [NODE_PORTS, LOAD_BALANCERS].contains(&name.as_str());
        check_amount(if is_count { PODS } else { name }, amount.text(), &at.key(name));
    }
}

fn check_name(name: &str) -> Result<(), &'static str> {
    names::check_qualified_name(name)?;
    let is_known = name.contains('/') || quota::resource_of(name).is_some();
    if is_known { Ok(()) } else { Err("must be a standard resource for quota, or have a prefix such as count/") }
}

fn check_scopes(scopes: &[&str], hard: &Value, at: &Field) {
    for scope in scopes.iter().collect::<std::collections::BTreeSet<_>>() {
        let standard = hard.entries().map(|(name, _)| name).filter(|name| !name.contains('/'));
        match (can_limit(scope, ""), standard.take(MAX_NAMES).find(|name| can_limit(scope, name) == Some(false))) {
            (None, _) => at.invalid(scope, "unsupported scope"),
            (_, Some(name)) => at.invalid(scope, format_args!("unsupported scope applied to resource {name}")),
            _ => {}
        }
    }
    for pair in OPPOSITE_SCOPES.iter().filter(|pair| pair.iter().all(|scope| scopes.contains(scope))) {
        at.invalid(pair, "conflicting scopes");
    }
}

/// `None` if there is no such scope.
fn can_limit(scope: &str, name: &str) -> Option<bool> {
    let resource = name.split_once('.').map_or(name, |(_, resource)| resource);
    let is_compute = [PODS, CPU, MEMORY].contains(&resource);
    match scope {
        "BestEffort" => Some(name == PODS),
        "Terminating" | "NotTerminating" | "NotBestEffort" | "CrossNamespacePodAffinity" => Some(is_compute),
        "PriorityClass" => Some(is_compute || resource == EPHEMERAL_STORAGE),
        "VolumeAttributesClass" => Some([well_known::PERSISTENT_VOLUME_CLAIMS, REQUESTED_STORAGE].contains(&name)),
        _ => None,
    }
}

fn check_expression(expression: &Value, at: &Field) {
    let (operator, values) = (expression["operator"].text(), &expression["values"]);
    if operator != "Exists" && !CLASS_SCOPES.contains(&expression["scopeName"].text()) {
        at.child("operator").invalid(operator, "must be 'Exists' for this scope");
    }
    match (operator, values.is_blank()) {
        ("In" | "NotIn", true) => at.child("values").required("the operators In and NotIn need values"),
        ("Exists" | "DoesNotExist", false) => at.child("values").invalid(values, "this operator takes no values"),
        ("In" | "NotIn" | "Exists" | "DoesNotExist", _) => {}
        _ => at.child("operator").invalid(operator, "must be In, NotIn, Exists or DoesNotExist"),
    }
}
