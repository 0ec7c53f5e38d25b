//! One entry of the registry, and the steps that every kind's objects go through before they are stored.

use std::fmt;

use jiff::Timestamp;
use muster_objects::{Cause, names};
use serde_json::Value;

use crate::custom::ScalePaths;
use crate::field::{self, Field};
use crate::json::Edit;
use crate::{Column, metadata};

pub struct Kind {
    /// The name in store requests: `pods`, or `deployments.apps` outside the core group.
    pub resource: &'static str,
    pub group: &'static str,
    pub version: &'static str,
    pub api_version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
    pub singular: &'static str,
    pub short_names: &'static [&'static str],
    pub categories: &'static [&'static str],
    pub namespaced: bool,
    /// Whether it has a status subresource.
    pub has_status: bool,
    /// Whether it has a scale subresource, over [`Self::replica_paths`].
    pub has_scale: bool,
    /// Whether the store raises `metadata.generation` when anything outside metadata and status changes.
    pub has_generation: bool,
    pub extra_subresources: &'static [&'static str],
    /// What field selectors may name, besides `metadata.name` and `metadata.namespace`.
    pub selectable_fields: &'static [SelectableField],
    pub columns: &'static [Column],
    pub(crate) rules: &'static dyn Rules,
}

#[derive(Debug)]
pub struct SelectableField {
    pub name: &'static str,
    pub path: &'static [&'static str],
    /// What a selector sees in an object without the field.
    pub absent: &'static str,
}

impl SelectableField {
    pub(crate) const fn text(name: &'static str, path: &'static [&'static str]) -> Self {
        Self { name, path, absent: "" }
    }
}

/// What sets one kind apart. `old` is the stored object, and `None` on creation.
pub(crate) trait Rules: Sync {
    fn check_name(&self, name: &str) -> Result<(), &'static str> {
        names::check_dns_subdomain(name)
    }

    /// Must change nothing when applied to its own result.
    fn fill_defaults(&self, _object: &mut Value, _old: Option<&Value>) {}

    fn initial_status(&self, _object: &Value) -> Option<Value> {
        None
    }

    fn validate(&self, object: &Value, old: Option<&Value>, root: &Field);

    fn check_status(&self, _status: &Value, _at: &Field) {}

    fn warnings(&self, _object: &Value, _old: Option<&Value>) -> Vec<String> {
        Vec::new()
    }

    fn grace_period(&self, _object: &Value, _requested: Option<i64>) -> i64 {
        0
    }

    fn scale_selector(&self, _object: &Value) -> String {
        String::new()
    }

    fn scale_paths(&self) -> Option<&ScalePaths> {
        None
    }

    fn is_custom(&self) -> bool {
        false
    }

    fn cells(&self, object: &Value, now: Timestamp) -> Vec<Value>;
}

struct NoRules;

impl Rules for NoRules {
    fn validate(&self, _: &Value, _: Option<&Value>, _: &Field) {}

    fn cells(&self, _: &Value, _: Timestamp) -> Vec<Value> {
        Vec::new()
    }
}

impl Kind {
    /// What an entry has unless it says otherwise. Each gives its own names, scope, columns and rules.
    pub(crate) const PLAIN: Self = Self {
        resource: "",
        group: "",
        version: "",
        api_version: "",
        kind: "",
        plural: "",
        singular: "",
        short_names: &[],
        categories: &[],
        namespaced: true,
        has_status: false,
        has_scale: false,
        has_generation: false,
        extra_subresources: &[],
        selectable_fields: &[],
        columns: &[],
        rules: &NoRules,
    };

    /// Whether a CustomResourceDefinition adds it. Its schema and columns are then in a [`crate::custom::Version`].
    pub fn is_custom(&self) -> bool {
        self.rules.is_custom()
    }

    /// Where an object says how many replicas it wants, and how many it has.
    pub fn replica_paths(&self) -> [&str; 2] {
        self.rules
            .scale_paths()
            .map_or([".spec.replicas", ".status.replicas"], |paths| [&paths.wanted, &paths.observed])
    }

    /// Fills in a new object's defaults and first status, validates it and returns warnings.
    ///
    /// The object must already conform to its schema, and have its name and namespace.
    pub fn prepare_create(&self, object: &mut Value) -> Result<Vec<String>, Vec<Cause>> {
        self.prepare(object, None)
    }

    /// As [`Self::prepare_create`], for a replacement of `old` that already has its status and system metadata.
    /// A change to an immutable field is a fault.
    pub fn prepare_update(&self, object: &mut Value, old: &Value) -> Result<Vec<String>, Vec<Cause>> {
        self.prepare(object, Some(old))
    }

    fn prepare(&self, object: &mut Value, old: Option<&Value>) -> Result<Vec<String>, Vec<Cause>> {
        self.rules.fill_defaults(object, old);
        if old.is_none()
            && let Some(status) = self.rules.initial_status(object)
        {
            object.set("status", status);
        }
        field::check(|root| {
            metadata::validate(self, object, old, &root.child("metadata"));
            self.rules.validate(object, old, root);
        })?;
        Ok(self.rules.warnings(object, old))
    }

    /// Validates a status that conforms to its schema.
    pub fn check_status(&self, status: &Value) -> Result<(), Vec<Cause>> {
        field::check(|root| self.rules.check_status(status, &root.child("status")))
    }

    /// The seconds for which a deleted object lingers: 0 for all but a bound, unfinished pod.
    pub fn grace_period(&self, object: &Value, requested: Option<i64>) -> i64 {
        self.rules.grace_period(object, requested)
    }

    /// The label selector of the object's replicas, for a `Scale`'s `status.selector`.
    pub fn scale_selector(&self, object: &Value) -> String {
        self.rules.scale_selector(object)
    }

    /// The table row of a stored object: one cell for each of `columns`.
    pub fn cells(&self, json: &[u8], now: Timestamp) -> Vec<Value> {
        self.rules.cells(&serde_json::from_slice(json).unwrap_or_default(), now)
    }
}

impl fmt::Debug for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.resource)
    }
}
