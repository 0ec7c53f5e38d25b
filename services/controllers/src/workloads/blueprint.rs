//! An object that is about to be made from a template.

use std::collections::BTreeMap;

use muster_objects::OwnerReference;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::deployments::template::Template;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Blueprint {
    pub metadata: Metadata,
    pub spec: Map<String, Value>,
}

/// All that a template's metadata hands on, and what its controller adds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub generate_name: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub finalizers: Vec<String>,
    #[serde(skip_deserializing)]
    pub owner_references: Vec<OwnerReference>,
}

impl Blueprint {
    /// What is no template, as a forged revision may hold, gives an empty object, which the store refuses.
    pub fn of(template: &Template) -> Self {
        Self::deserialize(template.value()).unwrap_or_default()
    }

    pub fn label(&mut self, name: &str, value: impl ToString) {
        self.metadata.labels.insert(name.into(), value.to_string());
    }

    pub fn annotate(&mut self, name: &str, value: impl ToString) {
        self.metadata.annotations.insert(name.into(), value.to_string());
    }

    /// Changes a list of the spec, which may be absent.
    pub fn edit_list(&mut self, name: &str, edit: impl FnOnce(&mut Vec<Value>)) {
        let mut items = match self.spec.remove(name) {
            Some(Value::Array(items)) => items,
            _ => Vec::new(),
        };
        edit(&mut items);
        if !items.is_empty() {
            self.spec.insert(name.into(), items.into());
        }
    }
}
