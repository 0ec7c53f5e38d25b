//! One entry of `metadata.managedFields`.

use std::fmt;

use serde_json::Value;

use super::Manager;
use super::set::FieldSet;

/// Kubernetes' limit on a manager's name.
pub const MAX_MANAGER_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operation {
    Apply,
    Update,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub operation: Operation,
    /// Empty if its writes never changed the object.
    pub time: String,
    pub manager: String,
    pub api_version: String,
    pub subresource: String,
    pub fields: FieldSet,
}

impl Entry {
    pub fn new(manager: &Manager, operation: Operation) -> Self {
        Self {
            operation,
            time: String::new(),
            manager: manager.name.into(),
            api_version: manager.api_version.into(),
            subresource: manager.subresource.into(),
            fields: FieldSet::default(),
        }
    }

    /// An applier has one entry whatever API version it uses.
    pub fn identity(&self) -> (&str, Operation, &str, &str) {
        let api_version = if self.operation == Operation::Apply { "" } else { &self.api_version };
        (&self.manager, self.operation, api_version, &self.subresource)
    }

    pub fn rank(&self) -> impl Ord {
        (self.operation, &self.time, &self.manager, &self.api_version, &self.subresource)
    }

    pub fn read(entry: &Value) -> Option<Self> {
        let text = |name| entry[name].as_str().unwrap_or_default().to_owned();
        let operation = match entry["operation"].as_str()? {
            "Apply" => Operation::Apply,
            "Update" => Operation::Update,
            _ => return None,
        };
        let fields = entry.get("fieldsV1").map_or(Some(FieldSet::default()), FieldSet::read)?;
        let [time, manager, api_version, subresource] = ["time", "manager", "apiVersion", "subresource"].map(text);
        let is_valid =
            entry["fieldsType"] == "FieldsV1" && !api_version.is_empty() && manager.len() <= MAX_MANAGER_BYTES;
        is_valid.then_some(Self { operation, time, manager, api_version, subresource, fields })
    }

    pub fn to_value(&self) -> Value {
        let texts = [
            ("apiVersion", self.api_version.as_str()),
            ("fieldsType", "FieldsV1"),
            ("manager", &self.manager),
            ("operation", if self.operation == Operation::Apply { "Apply" } else { "Update" }),
            ("subresource", &self.subresource),
            ("time", &self.time),
        ];
        let texts = texts.into_iter().filter(|(_, text)| !text.is_empty()).map(|(name, text)| (name, text.into()));
        texts.chain([("fieldsV1", self.fields.to_value())]).collect()
    }
}

/// As a conflict names it.
impl fmt::Display for Entry {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:?}", self.manager)?;
        if !self.subresource.is_empty() {
            write!(out, " with subresource {:?}", self.subresource)?;
        }
        if self.operation == Operation::Update {
            write!(out, " using {}", self.api_version)?;
        }
        Ok(())
    }
}
