//! The parts of an object that a request can address, and how each looks.

use muster_kinds::Kind;
use muster_kinds::custom::value_at;
use muster_objects::{ApiError, Reason};
use muster_proto::v1::{Object, Subresource};
use serde_json::{Value, json};

use super::members;
use crate::record::{Record, to_json};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Whole,
    Status,
    Scale,
    EphemeralContainers,
}

/// Where the object says how many replicas it wants, made if need be.
pub(super) fn wanted_replicas<'a>(kind: &Kind, object: &'a mut Value) -> &'a mut Value {
    let [path, _] = kind.replica_paths();
    path.split('.').skip(1).fold(object, |at, step| members(at).entry(step).or_insert(Value::Null))
}

impl Part {
    pub fn parse(kind: &Kind, subresource: i32) -> Result<Self, ApiError> {
        let (part, exists) = match Subresource::try_from(subresource) {
            Ok(Subresource::Unspecified) => (Self::Whole, true),
            Ok(Subresource::Status) => (Self::Status, kind.has_status),
            Ok(Subresource::Scale) => (Self::Scale, kind.has_scale),
            Ok(Subresource::EphemeralContainers) => {
                (Self::EphemeralContainers, kind.extra_subresources.contains(&Self::EphemeralContainers.name()))
            }
            Err(_) => return Err(ApiError::bad_request(format_args!("subresource {subresource} is unknown"))),
        };
        let absent =
            || ApiError::new(Reason::NotFound, format_args!("{} have no {} subresource", kind.resource, part.name()));
        exists.then_some(part).ok_or_else(absent)
    }

    /// As a subresource.
    pub fn name(self) -> &'static str {
        match self {
            Self::Whole => "",
            Self::Status => "status",
            Self::Scale => "scale",
            Self::EphemeralContainers => "ephemeralcontainers",
        }
    }

    /// The API version and kind of what is read and written there.
    pub(super) fn type_in(self, kind: &Kind) -> (&str, &str) {
        if self == Self::Scale { ("autoscaling/v1", "Scale") } else { (kind.api_version, kind.kind) }
    }

    pub fn view(self, record: &Record) -> Result<Object, ApiError> {
        if self != Self::Scale {
            return Ok(record.to_object());
        }
        Ok(Object { json: to_json(&self.document(record)?).into(), resource_version: record.version })
    }

    /// What a patch applies to.
    pub(super) fn document(self, record: &Record) -> Result<Value, ApiError> {
        let object = record.parse()?;
        if self != Self::Scale {
            return Ok(object);
        }
        let mut metadata = object["metadata"].as_object().cloned().unwrap_or_default();
        metadata.retain(|field, _| {
            ["name", "namespace", "uid", "resourceVersion", "creationTimestamp"].contains(&field.as_str())
        });
        let (api_version, kind) = self.type_in(record.kind);
        let [wanted, observed] = record.kind.replica_paths().map(|path| value_at(&object, path).as_i64().unwrap_or(0));
        Ok(json!({
            "apiVersion": api_version, "kind": kind, "metadata": metadata,
            "spec": {"replicas": wanted},
            "status": {"replicas": observed, "selector": record.kind.scale_selector(&object)},
        }))
    }
}
