//! The parts that all objects share, as slim views for caches. They are read from JSON and never written back.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use serde::de::{Deserializer, Error};
use serde::{Deserialize, Serialize};

use crate::Labels;

/// Identifies an object within its resource. Keys order by namespace, then name, and are cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    /// Empty for a cluster-wide object.
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        thread_local! {
            /// Keys come in runs of one namespace, whose text they can share.
            static LAST_NAMESPACE: RefCell<Arc<str>> = RefCell::default();
        }
        let shared = |last: &mut Arc<str>| {
            if **last != *namespace {
                *last = namespace.into();
            }
            last.clone()
        };
        let namespace = if namespace.is_empty() { Arc::default() } else { LAST_NAMESPACE.with_borrow_mut(shared) };
        Self { namespace, name: name.into() }
    }

    pub fn cluster_wide(name: &str) -> Self {
        Self::new("", name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.namespace.is_empty() {
            out.write_str(&self.name)
        } else {
            write!(out, "{}/{}", self.namespace, self.name)
        }
    }
}

/// What controllers need of `metadata`. Annotations are left out, since they can be large.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub uid: Box<str>,
    #[serde(deserialize_with = "version")]
    pub resource_version: u64,
    pub generation: i64,
    pub labels: Labels,
    pub owner_references: Box<[OwnerReference]>,
    pub finalizers: Box<[Box<str>]>,
    pub creation_timestamp: Timestamp,
    pub deletion_timestamp: Option<Timestamp>,
}

impl Meta {
    pub fn is_deleting(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    /// The one owner that manages the object, if it has one.
    pub fn controller(&self) -> Option<&OwnerReference> {
        self.owner_references.iter().find(|owner| owner.controller)
    }
}

fn version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    <&str>::deserialize(deserializer)?.parse().map_err(D::Error::custom)
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OwnerReference {
    pub api_version: Box<str>,
    pub kind: Box<str>,
    pub name: Box<str>,
    pub uid: Box<str>,
    pub controller: bool,
    pub block_owner_deletion: bool,
}

/// An entry of `status.conditions`. Without a transition time it suits a `SetStatus` write, which fills that in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    /// "True", "False" or "Unknown".
    pub status: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_transition_time: Option<Timestamp>,
}

impl Condition {
    pub fn new(kind: &str, status: &str, reason: &str, message: &str) -> Self {
        let (kind, status) = (kind.into(), status.into());
        Self { kind, status, reason: reason.into(), message: message.into(), last_transition_time: None }
    }

    pub fn find<'a>(conditions: &'a [Self], kind: &str) -> Option<&'a Self> {
        conditions.iter().find(|condition| condition.kind == kind)
    }

    pub fn is_true(&self) -> bool {
        self.status == "True"
    }

    /// Whether the two differ in nothing but their times.
    pub fn says_the_same(&self, other: &Self) -> bool {
        (&self.kind, &self.status, &self.reason, &self.message)
            == (&other.kind, &other.status, &other.reason, &other.message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_is_read_from_stored_json() {
        let meta: Meta = serde_json::from_str(
            r#"{"annotations":{"a":"b"},"labels":{"z":"1","a":"2"},"resourceVersion":"17",
                "ownerReferences":[{"uid":"x"},{"uid":"y","controller":true}],"deletionTimestamp":"2026-01-02T03:04:05Z"}"#,
        )
        .unwrap();
        assert_eq!((meta.resource_version, meta.labels.get("a"), meta.labels.get("b")), (17, Some("2"), None));
        assert_eq!(&*meta.controller().unwrap().uid, "y");
        assert!(meta.is_deleting());
    }
}
