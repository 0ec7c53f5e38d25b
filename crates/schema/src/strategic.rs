//! Kubernetes' strategic merge patch: a merge patch whose lists can merge by key, steered by `$` directives.

use std::collections::{HashMap, HashSet};
use std::mem;

use muster_objects::ApiError;
use serde_json::{Map, Value};

use crate::table::Shape;

const PATCH: &str = "$patch";
const RETAIN_KEYS: &str = "$retainKeys";
const SET_ORDER: &str = "$setElementOrder/";
const DELETE_FROM_LIST: &str = "$deleteFromPrimitiveList/";
/// Each repeat merges into the same item again, so without a limit the work could be the square of the patch's size.
const MAX_KEY_REPEATS: usize = 8;

type Members = Map<String, Value>;

pub fn apply(shape: Shape, object: &mut Value, patch: Value) -> Result<(), ApiError> {
    let merged = match patch {
        Value::Object(patch) => merge_object(shape, object, patch),
        _ => Err("it must be a JSON object".into()),
    };
    merged.map_err(|why| ApiError::bad_request(format_args!("invalid strategic merge patch: {why}")))
}

/// How one member of an object merges.
struct Rule {
    shape: Shape,
    strategy: &'static str,
    /// Empty for a list of single values, which are their own keys.
    key: &'static str,
}

impl Rule {
    fn of(parent: Shape, name: &str) -> Self {
        let plain = |shape| Self { shape, strategy: "", key: "" };
        match parent {
            Shape::Struct(id) => id.field(name).map_or(plain(Shape::Any), |field| Self {
                shape: field.shape,
                strategy: field.merge().strategy.get(),
                key: field.merge().key.get(),
            }),
            Shape::Map(values) => plain(values.shape()),
            _ => plain(Shape::Any),
        }
    }

    fn has(&self, strategy: &str) -> bool {
        self.strategy.split(',').any(|each| each == strategy)
    }

    fn item_shape(&self) -> Shape {
        if let Shape::List(element) = self.shape { element.shape() } else { Shape::Any }
    }

    fn key_of<'a>(&self, item: &'a Value) -> Option<&'a Value> {
        if self.key.is_empty() { Some(item) } else { item.get(self.key) }
    }

    fn required_key_of(&self, item: &Value) -> Result<Value, String> {
        self.key_of(item).cloned().ok_or_else(|| format!("an item lacks the merge key {:?}", self.key))
    }

    /// Where each key first occurs.
    fn positions(&self, items: &[Value]) -> HashMap<Value, usize> {
        items.iter().enumerate().rev().filter_map(|(index, item)| Some((self.key_of(item)?.clone(), index))).collect()
    }
}

#[derive(PartialEq)]
enum Directive {
    Merge,
    Replace,
    Delete,
}

fn directive(value: Option<&Value>) -> Result<Directive, String> {
    match value.map(Value::as_str) {
        None | Some(Some("merge")) => Ok(Directive::Merge),
        Some(Some("replace")) => Ok(Directive::Replace),
        Some(Some("delete")) => Ok(Directive::Delete),
        Some(_) => Err(format!("{PATCH} must be \"merge\", \"replace\" or \"delete\"")),
    }
}

fn merge_object(shape: Shape, target: &mut Value, mut patch: Members) -> Result<(), String> {
    let directive = directive(patch.remove(PATCH).as_ref())?;
    let mut members = match target.take() {
        Value::Object(members) if directive == Directive::Merge => members,
        _ => Members::new(),
    };
    if directive != Directive::Delete {
        merge_members(shape, &mut members, patch)?;
    }
    *target = Value::Object(members);
    Ok(())
}

fn merge_members(shape: Shape, members: &mut Members, mut patch: Members) -> Result<(), String> {
    if let Some(keys) = patch.remove(RETAIN_KEYS) {
        retain_keys(members, &patch, &list(RETAIN_KEYS, keys)?)?;
    }
    let mut orders = Vec::new();
    // Directives sort before field names, so they see the lists as they were.
    for (name, value) in patch {
        if let Some(field) = name.strip_prefix(SET_ORDER) {
            let rule = Rule::of(shape, field);
            if rule.has("merge") {
                let before = members.get(field).and_then(Value::as_array).map(|items| rule.positions(items));
                orders.push((field.to_owned(), rule, list(&name, value)?, before.unwrap_or_default()));
            }
        } else if let Some(field) = name.strip_prefix(DELETE_FROM_LIST) {
            let unwanted: HashSet<_> = list(&name, value)?.into_iter().collect();
            if let Some(Value::Array(items)) = members.get_mut(field) {
                items.retain(|item| !unwanted.contains(item));
            }
        } else if value.is_null() || value.get(PATCH).is_some_and(|directive| directive == "delete") {
            members.remove(&name);
        } else {
            let rule = Rule::of(shape, &name);
            let target = members.entry(&name).or_insert(Value::Null);
            merge_member(&rule, target, value).map_err(|why| format!("in {name:?}, {why}"))?;
        }
    }
    for (field, rule, order, before) in orders {
        if let Some(Value::Array(items)) = members.get_mut(&field) {
            reorder(&rule, items, &rule.positions(&order), &before);
        }
    }
    Ok(())
}

fn list(name: &str, value: Value) -> Result<Vec<Value>, String> {
    if let Value::Array(items) = value { Ok(items) } else { Err(format!("{name:?} must be a list")) }
}

fn retain_keys(members: &mut Members, patch: &Members, keys: &[Value]) -> Result<(), String> {
    let keys: HashSet<_> = keys.iter().filter_map(Value::as_str).collect();
    let mut set = patch.iter().filter(|(name, value)| !value.is_null() && !name.starts_with('$'));
    if let Some((name, _)) = set.find(|(name, _)| !keys.contains(name.as_str())) {
        return Err(format!("{name:?} is set but is not among the {RETAIN_KEYS}"));
    }
    members.retain(|name, _| keys.contains(name.as_str()));
    Ok(())
}

fn merge_member(rule: &Rule, target: &mut Value, patch: Value) -> Result<(), String> {
    if rule.has("replace") {
        target.take();
    }
    match patch {
        Value::Object(patch) => return merge_object(rule.shape, target, patch),
        Value::Array(patch) if rule.has("merge") => {
            let items = if let Value::Array(items) = target.take() { items } else { Vec::new() };
            *target = Value::Array(merge_list(rule, items, patch)?);
        }
        Value::Array(mut items) => {
            items.retain(|item| item.get(PATCH).is_none());
            *target = Value::Array(items);
        }
        single => *target = single,
    }
    Ok(())
}

fn merge_list(rule: &Rule, mut items: Vec<Value>, patch: Vec<Value>) -> Result<Vec<Value>, String> {
    let (mut changes, mut deleted) = (Vec::new(), HashSet::new());
    for item in patch {
        match directive(item.get(PATCH))? {
            Directive::Replace => items.clear(),
            Directive::Delete => drop(deleted.insert(rule.required_key_of(&item)?)),
            Directive::Merge => changes.push(item),
        }
    }
    // A new list is taken as written, since real ones repeat a key: one port for both TCP and UDP.
    let is_new = items.is_empty() && !rule.key.is_empty();
    items.retain(|item| rule.key_of(item).is_none_or(|key| !deleted.contains(key)));
    let (before, order) = (rule.positions(&items), rule.positions(&changes));
    let (mut positions, mut merges) = (before.clone(), vec![0; items.len() + changes.len()]);
    for change in changes {
        let next = items.len();
        let index = if is_new { next } else { *positions.entry(rule.required_key_of(&change)?).or_insert(next) };
        items.resize(next.max(index + 1), Value::Null);
        match change {
            Value::Object(_) if merges[index] == MAX_KEY_REPEATS => {
                return Err(format!("more than {MAX_KEY_REPEATS} items have the same {:?}", rule.key));
            }
            Value::Object(change) => {
                merges[index] += 1;
                merge_object(rule.item_shape(), &mut items[index], change)?;
            }
            single => items[index] = single,
        }
    }
    if !is_new {
        reorder(rule, &mut items, &order, &before);
    }
    Ok(items)
}

/// Puts the items that `order` names in that order. Each other item goes just before the first of them that it
/// preceded `before`, or else last.
fn reorder(rule: &Rule, items: &mut Vec<Value>, order: &HashMap<Value, usize>, before: &HashMap<Value, usize>) {
    let rank = |ranks: &HashMap<Value, usize>, item: &Value| ranks.get(rule.key_of(item)?).copied();
    let (mut named, others): (Vec<_>, Vec<_>) =
        mem::take(items).into_iter().partition(|item| rank(order, item).is_some());
    named.sort_by_cached_key(|item| rank(order, item));
    let mut others = others.into_iter().map(|other| (rank(before, &other), other)).peekable();
    for item in named {
        let was = rank(before, &item);
        while let Some((_, other)) = others.next_if(|(other_was, _)| other_was.is_some() && *other_was < was) {
            items.push(other);
        }
        items.push(item);
    }
    items.extend(others.map(|(_, other)| other));
}

#[cfg(test)]
mod tests;
