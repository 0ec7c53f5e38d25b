//! Reading and editing JSON objects without panics, with Kubernetes' rule that an absent field is an empty one.

use jiff::Timestamp;
use muster_objects::json;
use serde_json::{Map, Value};

pub trait Read {
    fn text(&self) -> &str;
    fn integer(&self) -> i64;
    fn time(&self) -> Option<Timestamp>;
    fn items(&self) -> &[Value];
    fn entries(&self) -> impl Iterator<Item = (&String, &Value)>;
    /// Absent, or an empty text, list or map.
    fn is_blank(&self) -> bool;
}

impl Read for Value {
    fn text(&self) -> &str {
        json::text(self)
    }

    fn integer(&self) -> i64 {
        self.as_i64().unwrap_or_default()
    }

    fn time(&self) -> Option<Timestamp> {
        self.as_str()?.parse().ok()
    }

    fn items(&self) -> &[Value] {
        json::items(self)
    }

    fn entries(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.as_object().into_iter().flatten()
    }

    fn is_blank(&self) -> bool {
        match self {
            Value::Null => true,
            Value::String(text) => text.is_empty(),
            Value::Array(items) => items.is_empty(),
            Value::Object(entries) => entries.is_empty(),
            Value::Bool(_) | Value::Number(_) => false,
        }
    }
}

pub trait Edit {
    /// Setting null removes the field.
    fn set(&mut self, key: &str, value: impl Into<Value>);
    /// Sets a field that is blank.
    fn fill(&mut self, key: &str, value: impl Into<Value>);
    /// The map under `key`, added if it is absent.
    fn map_at(&mut self, key: &str) -> &mut Value;
    fn items_at(&mut self, key: &str) -> impl Iterator<Item = &mut Value>;
    fn push_at(&mut self, key: &str, item: Value);
}

impl Edit for Value {
    fn set(&mut self, key: &str, value: impl Into<Value>) {
        let Some(entries) = self.as_object_mut() else { return };
        match value.into() {
            Value::Null => entries.remove(key),
            value => entries.insert(key.into(), value),
        };
    }

    fn fill(&mut self, key: &str, value: impl Into<Value>) {
        if self[key].is_blank() {
            self.set(key, value);
        }
    }

    fn map_at(&mut self, key: &str) -> &mut Value {
        match self {
            Value::Object(entries) => entries.entry(key).or_insert_with(|| Map::new().into()),
            other => other,
        }
    }

    fn items_at(&mut self, key: &str) -> impl Iterator<Item = &mut Value> {
        self.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten()
    }

    fn push_at(&mut self, key: &str, item: Value) {
        match self.get_mut(key).and_then(Value::as_array_mut) {
            Some(items) => items.push(item),
            None => self.set(key, vec![item]),
        }
    }
}
