//! LimitRanges. What they do to pods and claims is in `enforce`.

mod enforce;

use std::collections::BTreeSet;

use jiff::Timestamp;
use muster_objects::resources::{CPU, EPHEMERAL_STORAGE, MEMORY};
use muster_objects::{Quantity, names, well_known};
use serde_json::Value;

pub use self::enforce::{fill_from_limit_ranges, limit_range_violations};
use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::pod_spec::{check_amount, check_resource_name, round_amounts};
use crate::{Column, Kind, table};

pub const KIND: Kind = Kind {
    resource: well_known::LIMIT_RANGES,
    group: "",
    version: "v1",
    api_version: "v1",
    kind: "LimitRange",
    plural: "limitranges",
    singular: "limitrange",
    short_names: &["limits"],
    namespaced: true,
    columns: &[Column::NAME, Column { r#type: "date", ..Column::text("Created At", "When it was created.") }],
    rules: &LimitRanges,
    ..Kind::PLAIN
};

const CONTAINER: &str = "Container";
const POD: &str = "Pod";
const CLAIM: &str = "PersistentVolumeClaim";
const TYPES: [&str; 3] = [CONTAINER, POD, CLAIM];
const RATIO: &str = "maxLimitRequestRatio";
/// For any one resource, these must not fall.
const RISING: [&str; 4] = ["min", "defaultRequest", "default", "max"];
/// Each is applied to every container of every new pod.
const MAX_RESOURCES: usize = 64;

struct LimitRanges;

impl Rules for LimitRanges {
    fn fill_defaults(&self, range: &mut Value, _: Option<&Value>) {
        for item in range.map_at("spec").items_at("limits") {
            RISING.into_iter().chain([RATIO]).for_each(|list| round_amounts(item.get_mut(list)));
            if item["type"] != CONTAINER {
                continue;
            }
            for (list, source) in [("default", "max"), ("defaultRequest", "default"), ("defaultRequest", "min")] {
                item[source].clone().entries().for_each(|(name, amount)| item.map_at(list).fill(name, amount.clone()));
            }
        }
    }

    fn validate(&self, range: &Value, _: Option<&Value>, root: &Field) {
        let mut types = BTreeSet::new();
        for (item, at) in root.child("spec.limits").each(range["spec"]["limits"].items()) {
            let subject = item["type"].text();
            at.child("type").spelled(subject, check_type);
            if !types.insert(subject) {
                at.child("type").duplicate(subject);
            }
            for list in ["default", "defaultRequest"].iter().filter(|list| subject == POD && !item[list].is_blank()) {
                at.child(list).forbidden("may not be specified when `type` is 'Pod'");
            }
            if subject == CLAIM && item["min"]["storage"].is_null() && item["max"]["storage"].is_null() {
                at.child("limits").required("give a minimum or a maximum of storage");
            }
            check_item(item, &at);
        }
    }

    fn warnings(&self, range: &Value, _: Option<&Value>) -> Vec<String> {
        let other = range["spec"]["limits"].items().iter().position(|item| !TYPES.contains(&item["type"].text()));
        let known = TYPES.join(", ");
        Vec::from_iter(
            other.map(|index| format!("spec.limits[{index}]: stored but not acted on: the types are {known}")),
        )
    }

    fn cells(&self, range: &Value, _: Timestamp) -> Vec<Value> {
        vec![table::name(range), range["metadata"]["creationTimestamp"].text().into()]
    }
}

fn check_type(subject: &str) -> Result<(), &'static str> {
    names::check_qualified_name(subject)?;
    let is_known = TYPES.contains(&subject) || subject.contains('/');
    if is_known { Ok(()) } else { Err("must be Container, Pod, PersistentVolumeClaim or a name with a domain") }
}

fn check_item(item: &Value, at: &Field) {
    let check_name = if item["type"] == CLAIM { names::check_qualified_name } else { check_resource_name };
    let mut resources = BTreeSet::new();
    for list in RISING.into_iter().chain([RATIO]) {
        for (name, amount) in item[list].entries() {
            at.child(list).key(name).spelled(name, check_name);
            check_amount("", amount.text(), &at.child(list).key(name));
            resources.insert(name.as_str());
        }
    }
    if resources.len() > MAX_RESOURCES {
        return at.forbidden(format_args!("may name at most {MAX_RESOURCES} resources"));
    }
    resources.into_iter().for_each(|name| check_order(item, name, at));
}

fn check_order(item: &Value, name: &str, at: &Field) {
    let stated = Vec::from_iter(RISING.into_iter().filter_map(|list| Some((list, quantity(&item[list][name])?))));
    for (position, (low_list, low)) in stated.iter().enumerate() {
        for (high_list, high) in stated.iter().skip(position + 1).filter(|(_, high)| high < low) {
            let blamed = if *low_list == "min" && *high_list != "max" { high_list } else { low_list };
            let why = format_args!("{low_list} value {low} is greater than {high_list} value {high}");
            at.child(blamed).key(name).invalid(&item[blamed][name], why);
        }
    }
    let [min, request, limit, max] = RISING.map(|list| quantity(&item[list][name]));
    if request.zip(limit).is_some_and(|(request, limit)| request != limit)
        && ![CPU, MEMORY, EPHEMERAL_STORAGE].contains(&name)
        && item["type"] == CONTAINER
    {
        at.child("defaultRequest").key(name).invalid(request, "must equal the default, as it cannot be overcommitted");
    }
    if let Some(ratio) = quantity(&item[RATIO][name]) {
        if ratio < Quantity::from_units(1) {
            at.child(RATIO).key(name).invalid(ratio, format_args!("ratio {ratio} is less than 1"));
        }
        if min.zip(max).is_some_and(|(min, max)| compare_ratio(max, min, ratio).is_lt()) {
            at.child(RATIO).key(name).invalid(ratio, format_args!("ratio {ratio} is greater than max/min"));
        }
    }
}

fn quantity(amount: &Value) -> Option<Quantity> {
    amount.as_str()?.parse().ok()
}

/// How `high / low` compares with a ratio, without rounding.
fn compare_ratio(high: Quantity, low: Quantity, ratio: Quantity) -> std::cmp::Ordering {
    (high.wide_millis() * 1000).cmp(&low.wide_millis().saturating_mul(ratio.wide_millis()))
}
