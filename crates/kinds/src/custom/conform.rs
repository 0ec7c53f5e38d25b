//! Prunes a custom object to its schema, and fills in its defaults.

use muster_objects::Cause;
use muster_objects::error::shortened;
use muster_schema::Schema;
use serde_json::{Map, Value};

use super::schema::Node;
use crate::field::{self, Field};

const MAX_REPORTS: usize = 32;
const MAX_PATH_BYTES: usize = 200;
/// A default is copied into each item of a list, so a small object could otherwise grow without bound.
const MAX_DEFAULT_BYTES: usize = 2 * 1024 * 1024;
/// What a parsed member takes beside its text.
const MEMBER_BYTES: usize = 16;
/// Of properties looked at for a default.
const MAX_STEPS: usize = 5_000_000;
/// Integers up to this are exact as floats.
const MAX_EXACT: f64 = 9_007_199_254_740_992.0;

pub fn metadata_schema() -> Option<Schema> {
    Schema::of("v1", "ConfigMap")?.field("metadata")
}

pub fn conform(node: &Node, value: &mut Value) -> Result<Vec<String>, Vec<Cause>> {
    let mut walk = Walk::default();
    field::at_root("", |root| walk.value(node, value, false, root));
    if walk.is_spent() {
        return Err(vec![Cause::forbidden("<root>", "the schema's defaults would make the object too large")]);
    }
    if walk.faults.is_empty() { Ok(walk.unknown) } else { Err(walk.faults) }
}

#[derive(Default)]
struct Walk {
    unknown: Vec<String>,
    faults: Vec<Cause>,
    default_bytes: usize,
    steps: usize,
}

impl Walk {
    /// `keeps_unknown` passes from a list to its items.
    fn value(&mut self, node: &Node, value: &mut Value, keeps_unknown: bool, at: &Field) {
        if value.is_null()
            && !node.is_nullable
            && let Some(default) = self.default_of(node)
        {
            *value = default;
        }
        let keeps_unknown = keeps_unknown || node.keeps_unknown;
        match value {
            _ if self.is_spent() => {}
            Value::Object(members) => self.members(node, members, keeps_unknown, at),
            Value::Array(items) => {
                let Some(each) = &node.each else { return };
                at.each(items).for_each(|(item, at)| self.value(each, item, keeps_unknown, &at));
            }
            // As in Kubernetes, `2.0` is the integer 2.
            Value::Number(number) if number.is_f64() => {
                if let Some(whole) = number.as_f64().filter(|float| float.fract() == 0.0 && float.abs() <= MAX_EXACT) {
                    *value = (whole as i64).into();
                }
            }
            _ => {}
        }
    }

    fn members(&mut self, node: &Node, members: &mut Map<String, Value>, keeps_unknown: bool, at: &Field) {
        self.steps += node.properties.len();
        for (name, property) in node.properties.iter().filter(|(_, property)| property.default.is_some()) {
            if !members.contains_key(&**name) {
                self.default_bytes += name.len();
                members.extend(self.default_of(property).map(|default| (name.to_string(), default)));
            }
        }
        members.retain(|name, value| {
            let at = at.child(name);
            match (name.as_str(), node.member(name)) {
                ("apiVersion" | "kind", _) if node.is_resource => true,
                ("metadata", _) if node.is_resource => {
                    self.metadata(value, &at);
                    true
                }
                (_, Some(member)) => {
                    self.value(member, value, false, &at);
                    member.is_nullable || !value.is_null()
                }
                (_, None) => {
                    if !keeps_unknown && self.unknown.len() < MAX_REPORTS {
                        self.unknown.push(shortened(at.to_string(), MAX_PATH_BYTES));
                    }
                    keeps_unknown
                }
            }
        });
    }

    fn metadata(&mut self, metadata: &mut Value, at: &Field) {
        match metadata_schema().map(|schema| schema.conform(metadata, &at.to_string())) {
            Some(Ok(unknown)) if self.unknown.len() < MAX_REPORTS => self.unknown.extend(unknown),
            Some(Err(faults)) if self.faults.len() < MAX_REPORTS => self.faults.extend(faults),
            _ => {}
        }
    }

    fn default_of(&mut self, node: &Node) -> Option<Value> {
        let (default, bytes) = node.default.as_deref()?;
        self.default_bytes += bytes + MEMBER_BYTES;
        (!self.is_spent()).then(|| default.clone())
    }

    fn is_spent(&self) -> bool {
        self.default_bytes > MAX_DEFAULT_BYTES || self.steps > MAX_STEPS
    }
}
