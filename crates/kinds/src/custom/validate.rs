//! Checks a custom object against its schema.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;

use muster_objects::Cause;
use serde_json::{Map, Value};

use super::formats;
use super::schema::{Check, ListType, Measure, Node, Type};
use crate::field::{self, Field};
use crate::json::Read;

const MAX_FAULTS: usize = 100;
/// `anyOf` and its like visit a value once for each branch. This keeps a write from holding up the store for long.
const MAX_STEPS: usize = 2_000_000;
/// The text that one step's time reads.
const STEP_BYTES: usize = 8;
const MAX_CHOICES_SHOWN: usize = 32;

/// `prefix` is the value's own path.
pub fn validate(node: &Node, value: &Value, old: Option<&Value>, prefix: &str) -> Vec<Cause> {
    let mut walk = Walk::default();
    field::at_root(prefix, |root| walk.value(node, value, old, root));
    if walk.steps > MAX_STEPS {
        return vec![Cause::forbidden("<root>", "the object and its schema together take too long to validate")];
    }
    walk.faults
}

#[derive(Default)]
struct Walk {
    faults: Vec<Cause>,
    /// Inside a branch, faults are only noted.
    branch_has_failed: Option<bool>,
    steps: usize,
}

impl Walk {
    fn value(&mut self, node: &Node, value: &Value, old: Option<&Value>, at: &Field) {
        self.steps += 1 + node.required.len() + node.checks.len();
        let is_settled = self.steps > MAX_STEPS || self.branch_has_failed == Some(true);
        if is_settled || old == Some(value) || (value.is_null() && node.is_nullable) {
            return;
        }
        if let Some(wanted) = mismatch(node.r#type, value) {
            let found = type_name(value);
            let message = format_args!("Invalid value: {found:?}: {at} in body must be of type {wanted}: {found:?}");
            return self.report(|| Cause::new("FieldValueTypeInvalid", at, message));
        }
        node.checks.iter().for_each(|check| self.check(check, value, at));
        match value {
            Value::Object(members) => self.members(node, members, old, at),
            Value::Array(items) => self.items(node, items, old.map_or(&[], Read::items), at),
            _ => {}
        }
    }

    fn members(&mut self, node: &Node, members: &Map<String, Value>, old: Option<&Value>, at: &Field) {
        self.steps += members.len();
        for name in node.required.iter().filter(|name| !members.contains_key(&***name)) {
            self.report(|| Cause::required(at.child(name), ""));
        }
        for name in ["apiVersion", "kind"].into_iter().filter(|_| node.is_resource) {
            if members.get(name).is_none_or(|value| value.text().is_empty()) {
                self.report(|| Cause::required(at.child(name), "must not be empty"));
            }
        }
        for (name, value) in members {
            if let Some(member) = node.member(name) {
                self.value(member, value, old.and_then(|old| old.get(name)), &at.child(name));
            }
        }
    }

    fn items(&mut self, node: &Node, items: &[Value], old: &[Value], at: &Field) {
        self.steps += (items.len() + old.len()) * node.list_keys.len();
        if self.steps > MAX_STEPS {
            return;
        }
        let identity = |item: &Value| match node.list_type {
            ListType::Map => node.list_keys.iter().map(|key| (&**key, item[&**key].clone())).collect(),
            _ => item.clone(),
        };
        let is_map = node.list_type == ListType::Map;
        let earlier: HashMap<Value, _> = old.iter().filter(|_| is_map).map(|item| (identity(item), item)).collect();
        let mut seen = HashSet::new();
        for (item, at) in at.each(items) {
            let identity = (node.list_type != ListType::Atomic).then(|| identity(item));
            if let Some(each) = &node.each {
                self.value(each, item, identity.as_ref().and_then(|identity| earlier.get(identity).copied()), &at);
            }
            if let Some(repeated) = identity.and_then(|identity| seen.replace(identity)) {
                self.report(|| Cause::duplicate(&at, repeated));
            }
        }
    }

    fn check(&mut self, check: &Check, value: &Value, at: &Field) {
        let (text, number) = (value.as_str(), value.as_f64());
        self.steps += text.map_or(0, str::len) / STEP_BYTES;
        let or_equal = |is_exclusive: &bool| if *is_exclusive { "" } else { " or equal to" };
        match check {
            _ if self.steps > MAX_STEPS => {}
            Check::Enum(choices) => self.choice(choices, value, at),
            Check::Format(format) if !formats::holds(format, value) => {
                let message = format_args!("Invalid value: {value}: {at} in body must be of type {format}");
                self.report(|| Cause::new("FieldValueTypeInvalid", at, message));
            }
            Check::Pattern(pattern) if text.is_some_and(|text| !pattern.admits(text)) => {
                self.invalid(value, at, format_args!("should match '{}'", pattern.source()));
            }
            Check::Minimum { bound, is_exclusive } if number.is_some_and(|it| exceeds(*bound, it, *is_exclusive)) => {
                self.invalid(value, at, format_args!("should be greater than{} {bound}", or_equal(is_exclusive)));
            }
            Check::Maximum { bound, is_exclusive } if number.is_some_and(|it| exceeds(it, *bound, *is_exclusive)) => {
                self.invalid(value, at, format_args!("should be less than{} {bound}", or_equal(is_exclusive)));
            }
            Check::MultipleOf(factor) if !is_multiple(value, *factor) => {
                self.invalid(value, at, format_args!("should be a multiple of {factor}"));
            }
            Check::AtLeast(measure, least) if size(*measure, value).is_some_and(|size| size < *least) => {
                self.invalid(value, at, format_args!("should have at least {least} {}", unit(*measure)));
            }
            Check::AtMost(measure, most) if size(*measure, value).is_some_and(|size| size > *most) => {
                let (reason, summary) = match measure {
                    Measure::Length => ("FieldValueTooLong", "Too long"),
                    _ => ("FieldValueTooMany", "Too many"),
                };
                let message = format_args!("{summary}: must have at most {most} {}", unit(*measure));
                self.report(|| Cause::new(reason, at, message));
            }
            Check::AllOf(branches) => branches.iter().for_each(|branch| self.value(branch, value, None, at)),
            Check::AnyOf(branches) if !branches.iter().any(|branch| self.passes(branch, value, at)) => {
                self.invalid(value, at, "must validate at least one schema (anyOf)");
            }
            Check::OneOf(branches) => match branches.iter().filter(|branch| self.passes(branch, value, at)).count() {
                1 => {}
                count => self.invalid(value, at, format_args!("must validate just one schema (oneOf), not {count}")),
            },
            Check::Not(branch) if self.passes(branch, value, at) => {
                self.invalid(value, at, "must not validate the schema (not)");
            }
            _ => {}
        }
    }

    fn choice(&mut self, choices: &[Value], value: &Value, at: &Field) {
        self.steps += choices.len() / STEP_BYTES;
        let is_it = |choice: &Value| choice == value || (choice.is_number() && choice.as_f64() == value.as_f64());
        if !choices.iter().any(is_it) {
            self.report(|| {
                let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
                let shown = Vec::from_iter(choices.iter().take(MAX_CHOICES_SHOWN).map(plain));
                Cause::unsupported(at, &plain(value), &Vec::from_iter(shown.iter().map(String::as_str)))
            });
        }
    }

    fn passes(&mut self, branch: &Node, value: &Value, at: &Field) -> bool {
        let outer = self.branch_has_failed.replace(false);
        self.value(branch, value, None, at);
        std::mem::replace(&mut self.branch_has_failed, outer) == Some(false)
    }

    fn invalid(&mut self, value: &Value, at: &Field, why: impl Display) {
        self.report(|| Cause::invalid(at, value, format_args!("{at} in body {why}")));
    }

    fn report(&mut self, cause: impl FnOnce() -> Cause) {
        match &mut self.branch_has_failed {
            Some(has_failed) => *has_failed = true,
            None if self.faults.len() < MAX_FAULTS => self.faults.push(cause()),
            None => {}
        }
    }
}

/// The name of the type, if the value is not of it.
fn mismatch(wanted: Type, value: &Value) -> Option<&'static str> {
    let (name, fits) = match wanted {
        Type::Any => return None,
        Type::Array => ("array", value.is_array()),
        Type::Boolean => ("boolean", value.is_boolean()),
        Type::Integer => ("integer", value.is_i64()),
        Type::IntOrString => ("integer,string", value.is_i64() || value.is_string()),
        Type::Number => ("number", value.is_number()),
        Type::Object => ("object", value.is_object()),
        Type::String => ("string", value.is_string()),
    };
    (!fits).then_some(name)
}

fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_i64() => "integer",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

fn exceeds(one: f64, other: f64, or_equals: bool) -> bool {
    one > other || (or_equals && one == other)
}

fn is_multiple(value: &Value, factor: f64) -> bool {
    match (value.as_i64(), value.as_f64()) {
        (Some(whole), _) if factor.fract() == 0.0 => whole.checked_rem(factor as i64) == Some(0),
        // 0.3 / 0.1 is not quite 3.
        (_, Some(number)) => (number / factor - (number / factor).round()).abs() < 1e-9,
        _ => true,
    }
}

fn size(measure: Measure, value: &Value) -> Option<u64> {
    let size = match measure {
        Measure::Length => value.as_str()?.chars().count(),
        Measure::Items => value.as_array()?.len(),
        Measure::Properties => value.as_object()?.len(),
    };
    size.try_into().ok()
}

fn unit(measure: Measure) -> &'static str {
    match measure {
        Measure::Length => "characters",
        Measure::Items => "items",
        Measure::Properties => "properties",
    }
}
