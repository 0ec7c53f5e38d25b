//! Which fields a configuration sets, and in which fields two objects differ.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::layout::{Items, Layout, Standing};
use super::set::{FieldSet, member_step};

/// What the applier of this value owns. An object's declared member is not owned itself, unless it is empty.
pub fn fields_of(layout: Layout, value: &Value) -> FieldSet {
    let mut set = FieldSet::default();
    match (value, layout.items()) {
        (Value::Object(members), _) if layout.divides_objects() && !members.is_empty() => {
            for (name, value) in members {
                let (layout, standing) = layout.member(name);
                let mut child = fields_of(layout, value);
                child.is_member |= standing != Standing::Declared;
                set.insert(member_step(name), child);
            }
        }
        (Value::Array(list), Some(items)) => {
            for item in list {
                set.insert(items.step(item), FieldSet { is_member: true, ..fields_of(items.layout, item) });
            }
        }
        _ => set.is_member = true,
    }
    set
}

#[derive(Default)]
pub struct Difference {
    /// Added or given another value.
    pub written: FieldSet,
    pub removed: FieldSet,
}

impl Difference {
    pub fn between(layout: Layout, old: Option<&Value>, new: Option<&Value>) -> Self {
        let mut difference = Self::default();
        let [old, new] = [old, new].map(|side| side.filter(|value| !value.is_null()));
        if old == new {
            return difference;
        }
        let all = |test: fn(&Value) -> bool| old.into_iter().chain(new).all(test);
        if all(Value::is_object) && layout.divides_objects() {
            difference.add_members(layout, old.and_then(Value::as_object), new.and_then(Value::as_object));
        } else if let Some(items) = layout.items().filter(|_| all(Value::is_array)) {
            difference.add_items(&items, [old, new]);
        } else if old.is_some() && new.is_some() {
            // Where no schema fixes the type, the parts of one value go and those of another come.
            difference.removed = FieldSet { is_member: false, ..Self::between(layout, old, None).removed };
            difference.written = Self::between(layout, None, new).written;
        }
        difference.written.is_member |= old.is_none();
        difference.removed.is_member |= new.is_none();
        difference
    }

    fn add_members(&mut self, layout: Layout, old: Option<&Map<String, Value>>, new: Option<&Map<String, Value>>) {
        let added = new.into_iter().flat_map(Map::keys).filter(|name| old.is_none_or(|old| !old.contains_key(*name)));
        for name in old.into_iter().flat_map(Map::keys).chain(added) {
            let (layout, [before, after]) = (layout.member(name).0, [old, new].map(|side| side?.get(name)));
            let mut inner = Self::between(layout, before, after);
            if layout.is_always_present() && old.is_some() && new.is_some() {
                for set in [&mut inner.written, &mut inner.removed] {
                    set.is_member &= set.children.is_empty();
                }
            }
            self.insert(member_step(name), inner);
        }
    }

    fn add_items(&mut self, items: &Items, lists: [Option<&Value>; 2]) {
        let mut by_step: BTreeMap<String, [Vec<&Value>; 2]> = BTreeMap::new();
        for (side, list) in lists.into_iter().enumerate() {
            for item in list.and_then(Value::as_array).into_iter().flatten() {
                by_step.entry(items.step(item)).or_default()[side].push(item);
            }
        }
        for (step, [old, new]) in by_step.into_iter().filter(|(_, [old, new])| old != new) {
            let only = |group: &[_]| if let [item] = group { Some(*item) } else { None };
            let mut inner = Self::between(items.layout, only(&old), only(&new));
            // Items that share a key, as ordinary writes allow, are owned as one.
            if old.len() > 1 || new.len() > 1 {
                (inner.written.is_member, inner.removed.is_member) = (!new.is_empty(), new.is_empty());
            }
            self.insert(step, inner);
        }
    }

    fn insert(&mut self, step: String, inner: Self) {
        if !inner.removed.is_empty() {
            self.removed.insert(step.clone(), inner.removed);
        }
        self.written.insert(step, inner.written);
    }
}
