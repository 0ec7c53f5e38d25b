//! What server-side apply must know of a custom resource's schema.

use serde_json::Value;

/// One node of a structural schema. An OpenAPI v3 schema, as JSON, is one.
pub trait Topology {
    /// A member that `properties` declares.
    fn property(&self, name: &str) -> Option<&dyn Topology>;
    /// A list's `items`, or a map's `additionalProperties`.
    fn element(&self) -> Option<&dyn Topology>;
    /// `x-kubernetes-list-type` or `x-kubernetes-map-type`, or "" if there is neither.
    fn merge_type(&self) -> &str;
    /// `x-kubernetes-list-map-keys`.
    fn list_keys(&self) -> Vec<&str>;
    fn default_value(&self) -> Option<&Value>;
    /// Whether it keeps members that it does not declare.
    fn is_open(&self) -> bool;
    /// `x-kubernetes-embedded-resource`.
    fn is_resource(&self) -> bool;
}

impl Topology for Value {
    fn property(&self, name: &str) -> Option<&dyn Topology> {
        Some(self["properties"].get(name)?)
    }

    fn element(&self) -> Option<&dyn Topology> {
        Some([&self["items"], &self["additionalProperties"]].into_iter().find(|schema| schema.is_object())?)
    }

    fn merge_type(&self) -> &str {
        self["x-kubernetes-list-type"].as_str().or(self["x-kubernetes-map-type"].as_str()).unwrap_or_default()
    }

    fn list_keys(&self) -> Vec<&str> {
        self["x-kubernetes-list-map-keys"].as_array().into_iter().flatten().filter_map(Value::as_str).collect()
    }

    fn default_value(&self) -> Option<&Value> {
        self.get("default")
    }

    fn is_open(&self) -> bool {
        self["x-kubernetes-preserve-unknown-fields"] == true || self["additionalProperties"] == true
    }

    fn is_resource(&self) -> bool {
        self["x-kubernetes-embedded-resource"] == true
    }
}
