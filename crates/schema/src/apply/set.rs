//! A set of paths into an object, and its `FieldsV1` form.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde_json::{Map, Value};

/// A tree of steps, each spelled as in `FieldsV1`: `f:NAME` for a member, `k:{KEYS}` or `v:VALUE` for a list's item.
/// No child is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FieldSet {
    /// Whether the path that leads here is itself in the set.
    pub is_member: bool,
    pub children: BTreeMap<String, FieldSet>,
}

pub fn member_step(name: &str) -> String {
    ["f:", name].concat()
}

impl FieldSet {
    pub fn is_empty(&self) -> bool {
        !self.is_member && self.children.is_empty()
    }

    pub fn insert(&mut self, step: String, child: Self) {
        if !child.is_empty() {
            self.children.insert(step, child);
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.is_member |= other.is_member;
        for (step, child) in &other.children {
            self.children.entry(step.clone()).or_default().add(child);
        }
    }

    pub fn subtract(&mut self, other: &Self) {
        self.is_member &= !other.is_member;
        self.children.retain(|step, child| {
            if let Some(unwanted) = other.children.get(step) {
                child.subtract(unwanted);
            }
            !child.is_empty()
        });
    }

    pub fn intersection(&self, other: &Self) -> Self {
        let mut shared = Self { is_member: self.is_member && other.is_member, ..Self::default() };
        for (step, child) in &self.children {
            if let Some(theirs) = other.children.get(step) {
                shared.insert(step.clone(), child.intersection(theirs));
            }
        }
        shared
    }

    pub fn len(&self) -> usize {
        usize::from(self.is_member) + self.children.values().map(Self::len).sum::<usize>()
    }

    /// `None` for anything but `FieldsV1`.
    pub fn read(fields: &Value) -> Option<Self> {
        Self::read_node(fields).map(|root| Self { is_member: false, ..root })
    }

    fn read_node(fields: &Value) -> Option<Self> {
        let members = fields.as_object()?;
        let mut set = Self { is_member: members.is_empty() || members.contains_key("."), ..Self::default() };
        for (step, child) in members.iter().filter(|(step, _)| *step != ".") {
            let step = match step.split_at_checked(2)? {
                ("f:" | "i:", _) => step.clone(),
                // Go escapes some characters that need no escape.
                (prefix @ ("k:" | "v:"), json) => format!("{prefix}{}", serde_json::from_str::<Value>(json).ok()?),
                _ => return None,
            };
            set.insert(step, Self::read_node(child)?);
        }
        Some(set)
    }

    pub fn to_value(&self) -> Value {
        let mut members: Map<_, _> =
            self.children.iter().map(|(step, child)| (step.clone(), child.to_value())).collect();
        if self.is_member && !members.is_empty() {
            members.insert(".".into(), Value::Object(Map::new()));
        }
        Value::Object(members)
    }

    /// Adds paths such as `.spec.ports[port=80,protocol="TCP"].name`, until there are `limit`.
    pub fn list_paths(&self, prefix: &str, paths: &mut Vec<String>, limit: usize) {
        let (members, room) = (self.children.iter().filter(|(_, child)| child.is_member), limit - paths.len());
        paths.extend(members.take(room).map(|(step, _)| extended(prefix, step)));
        for (step, child) in self.children.iter().filter(|(_, child)| !child.children.is_empty()) {
            if paths.len() < limit {
                child.list_paths(&extended(prefix, step), paths, limit);
            }
        }
    }
}

/// A path, as people read it, with one more step.
pub fn extended(path: &str, step: &str) -> String {
    let mut path = path.to_owned();
    let _ = match step.split_at_checked(2).unwrap_or_default() {
        ("f:", name) => write!(path, ".{name}"),
        ("v:", value) => write!(path, "[={value}]"),
        ("k:", keys) => {
            let keys: Map<String, Value> = serde_json::from_str(keys).unwrap_or_default();
            let keys: Vec<_> = keys.iter().map(|(name, value)| format!("{name}={value}")).collect();
            write!(path, "[{}]", keys.join(","))
        }
        (_, index) => write!(path, "[{index}]"),
    };
    path
}
