//! Checks a configuration, merges it into an object, and removes what its manager no longer applies.

use std::collections::{HashMap, HashSet};
use std::mem;

use serde_json::Value;

use super::layout::{Items, Layout, Standing};
use super::set::{FieldSet, extended, member_step};

/// Why a configuration cannot be applied, and where.
pub struct Fault {
    pub path: String,
    pub why: String,
}

impl Fault {
    fn new(why: impl Into<String>) -> Self {
        Self { path: String::new(), why: why.into() }
    }

    fn within(self, step: &str) -> Self {
        Self { path: extended("", step) + &self.path, ..self }
    }
}

/// Also respells single values, so that `0.5` does not conflict with `500m`.
pub fn check(layout: Layout, value: &mut Value) -> Result<(), Fault> {
    layout.conform_single(value).map_err(Fault::new)?;
    match value {
        Value::Object(members) => members.iter_mut().try_for_each(|(name, value)| {
            match layout.member(name) {
                (_, Standing::Unknown) => Err(Fault::new("field not declared in schema")),
                (layout, _) => check(layout, value),
            }
            .map_err(|fault| fault.within(&member_step(name)))
        }),
        Value::Array(list) => {
            let (items, mut seen) = (layout.items(), HashSet::new());
            for (index, item) in list.iter_mut().enumerate() {
                let here = |fault: Fault| fault.within(&format!("i:{index}"));
                check(layout.element(), item).map_err(here)?;
                let Some(items) = &items else { continue };
                if let Some(why) = items.fault(item) {
                    return Err(here(Fault::new(why)));
                }
                if let Some(step) = seen.replace(items.step(item)) {
                    return Err(Fault::new(format!("duplicate entries for key {}", extended("", &step))));
                }
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

/// A null leaves the parts of a divided value to their owners, and clears any other.
pub fn merge(layout: Layout, live: &mut Value, applied: Value) {
    match (&mut *live, applied, layout.items()) {
        (Value::Object(members), Value::Object(applied), _) if layout.divides_objects() => {
            for (name, value) in applied {
                merge(layout.member(&name).0, members.entry(name).or_insert(Value::Null), value);
            }
        }
        (Value::Array(list), Value::Array(applied), Some(items)) => merge_items(&items, list, applied),
        (Value::Object(members), Value::Null, _) if layout.divides_objects() && !members.is_empty() => {}
        (Value::Array(_), Value::Null, Some(_)) => {}
        (_, applied, _) => *live = applied,
    }
}

/// Applied items take the applied order. Each other item stays ahead of the applied one that it preceded, and new items
/// go as late as that order allows.
fn merge_items(items: &Items, list: &mut Vec<Value>, applied: Vec<Value>) {
    let applied: Vec<_> = applied.into_iter().map(|item| (items.step(&item), item)).collect();
    let ranks: HashMap<_, _> = applied.iter().enumerate().map(|(rank, (step, _))| (step.as_str(), rank)).collect();
    // For each applied item, its place in the old list, and what it merges into.
    let mut matches: Vec<Option<(usize, Value)>> = vec![None; applied.len()];
    let mut others = Vec::new();
    for (place, item) in mem::take(list).into_iter().enumerate() {
        match ranks.get(items.step(&item).as_str()).and_then(|rank| matches.get_mut(*rank)) {
            Some(Some((_, repeated))) => *repeated = Value::Null,
            Some(unmatched) => *unmatched = Some((place, item)),
            None => others.push((place, item)),
        }
    }
    let places: Vec<_> = matches.iter().flatten().map(|(place, _)| *place).collect();
    let (mut places, mut others, mut reached) = (places.into_iter().peekable(), others.into_iter().peekable(), 0);
    for ((_, item), matched) in applied.into_iter().zip(matches) {
        reached = places.peek().copied().filter(|place| *place >= reached).unwrap_or(usize::MAX);
        while let Some((_, other)) = others.next_if(|(place, _)| *place < reached) {
            list.push(other);
        }
        let mut merged = matched.inspect(|_| _ = places.next()).map_or(Value::Null, |(_, old)| old);
        merge(items.layout, &mut merged, item);
        list.push(merged);
    }
    list.extend(others.map(|(_, other)| other));
}

/// Removes what was applied `before` and has no owner now.
pub fn prune(layout: Layout, value: &mut Value, before: &FieldSet, owned: &FieldSet) {
    let nothing = FieldSet::default();
    let keeps = |layout, value: &mut Value, step: &str, is_declared: bool| {
        let Some(before) = before.children.get(step) else { return true };
        let owned = owned.children.get(step).unwrap_or(&nothing);
        // Whoever has a part of a declared member counts as having the member, so its defaults go with its last part.
        let has = |set: &FieldSet| if is_declared { !set.is_empty() } else { set.is_member };
        prune(layout, value, before, owned);
        has(owned) || !has(before)
    };
    match (value, layout.items()) {
        (Value::Object(members), _) if layout.divides_objects() => members.retain(|name, value| {
            let (layout, standing) = layout.member(name);
            keeps(layout, value, &member_step(name), standing == Standing::Declared)
        }),
        (Value::Array(list), Some(items)) => list.retain_mut(|item| {
            let step = items.step(item);
            keeps(items.layout, item, &step, false)
        }),
        _ => {}
    }
}
