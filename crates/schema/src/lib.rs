//! The fields of every Kubernetes 1.34 type, and what follows from them: canonical form, strategic merge patches,
//! server-side apply, protobuf bodies and OpenAPI schemas. `cargo xtask schema` makes the table, `fields.txt`.

mod apply;
mod conform;
mod descriptions;
#[cfg(test)]
mod kubectl_tests;
mod openapi;
mod protobuf;
mod scalar;
mod strategic;
mod table;
mod topology;

use muster_objects::{ApiError, Cause};
use serde_json::Value;

pub use crate::apply::{Layout, MAX_MANAGER_BYTES, Manager, Ownership, Scope};
pub use crate::openapi::Components;
pub use crate::protobuf::protobuf_to_json;
use crate::table::{Shape, TypeId};
pub use crate::topology::Topology;

/// The schema of an object, or of a value inside one.
#[derive(Clone, Copy, Debug)]
pub struct Schema(Shape);

impl Schema {
    /// The schema of a kind, such as `("v1", "Pod")` or `("autoscaling/v1", "Scale")`.
    pub fn of(api_version: &str, kind: &str) -> Option<Schema> {
        TypeId::of_kind(api_version, kind).map(|id| Self(Shape::Struct(id)))
    }

    /// The schema of an object's member, or of a map's value.
    pub fn field(self, name: &str) -> Option<Schema> {
        match self.0 {
            Shape::Struct(id) => id.field(name).map(|field| Self(field.shape)),
            Shape::Map(values) => Some(Self(values.shape())),
            _ => None,
        }
    }

    /// Brings a value to canonical form in place, so that k8s-openapi can decode it and equal objects are equal bytes.
    ///
    /// That is the form that Kubernetes' Go types give it, less nulls and empty lists and maps. Unknown fields and the
    /// zeros that Go omits are dropped, the zeros that Go always writes (`resources: {}`, `restartCount: 0`) are added,
    /// and quantities and times are respelled. So it suits a whole object or a whole field, and never a patch.
    ///
    /// It returns the paths of the first unknown fields, or the values of a wrong type or range. `path` prefixes both:
    /// "" for a whole object, "status" for a status.
    pub fn conform(self, value: &mut Value, path: &str) -> Result<Vec<String>, Vec<Cause>> {
        conform::conform(self.0, value, path)
    }

    /// Applies Kubernetes' strategic merge patch, with `$patch`, `$setElementOrder`, `$deleteFromPrimitiveList` and
    /// `$retainKeys`. After an error the object is partly patched.
    pub fn strategic_merge(self, object: &mut Value, patch: Value) -> Result<(), ApiError> {
        strategic::apply(self.0, object, patch)
    }
}
