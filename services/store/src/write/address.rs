//! A checked name of one object.

use std::sync::Arc;

use muster_kinds::Kind;
use muster_objects::{ApiError, Key, Reason};
use muster_proto::v1::Target;
use muster_rpc::Identity;

use crate::access::Access;
use crate::record::Record;

pub struct Address {
    pub kind: &'static Kind,
    pub key: Key,
}

/// Of a built-in resource.
pub fn kind_of(resource: &str) -> Result<&'static Kind, ApiError> {
    muster_kinds::by_resource(resource)
        .ok_or_else(|| ApiError::new(Reason::NotFound, format_args!("the resource {resource:?} is not built in")))
}

impl Address {
    pub fn resolve(
        target: Option<Target>,
        kind_of: impl FnOnce(&str) -> Result<&'static Kind, ApiError>,
    ) -> Result<Self, ApiError> {
        let target = target.ok_or_else(|| ApiError::bad_request("target is required"))?;
        let kind = kind_of(&target.resource)?;
        if target.name.is_empty() {
            return Err(ApiError::bad_request("target.name is required"));
        }
        if kind.namespaced && target.namespace.is_empty() {
            return Err(ApiError::bad_request(format_args!("target.namespace is required for {}", kind.resource)));
        }
        Ok(Self { kind, key: Key::new(if kind.namespaced { &target.namespace } else { "" }, &target.name) })
    }

    pub fn access<'a>(&'a self, verb: &'a str, subresource: &'a str) -> Access<'a> {
        Access {
            verb,
            resource: self.kind.resource,
            subresource,
            namespace: &self.key.namespace,
            name: &self.key.name,
            node: "",
        }
    }

    /// Gives back what was found at this address, if the caller may do this to it.
    pub fn authorized(
        &self,
        caller: &Identity,
        state: &crate::state::State,
        verb: &str,
        subresource: &str,
        found: Option<Arc<Record>>,
    ) -> Result<Arc<Record>, ApiError> {
        // A kubelet must be able to learn that its pod is gone, and then nothing is left to say whose it was.
        let node = found.as_ref().map_or(caller.node_name(), |record| record.node()).unwrap_or_default();
        Access { node, ..self.access(verb, subresource) }.check(caller, state)?;
        found.ok_or_else(|| ApiError::not_found(self.kind.resource, &self.key.name))
    }
}
