//! The one kind of pod that a kubelet may create: the mirror of a static pod of its own.

use muster_objects::ApiError;
use muster_objects::well_known::PODS;
use serde_json::Value;

use super::{Address, Context};
use crate::access::{Access, MIRROR};
use crate::record::{items, text};

impl Context<'_> {
    /// Judges the creation of any object.
    pub(super) fn authorize_creation(&self, address: &Address, object: &Value) -> Result<(), ApiError> {
        let is_mirror = address.kind.resource == PODS && muster_kinds::is_mirror(object);
        let Some(node) = self.caller.node_name().filter(|_| is_mirror) else {
            return address.access("create", "").check(self.caller, self.state);
        };
        Access { node: text(&object["spec"]["nodeName"]), ..address.access("create", MIRROR) }
            .check(self.caller, self.state)?;
        // With a controller of its own, it cannot be adopted and pass for another's replica.
        let is_the_node = |owner: &Value| {
            owner["apiVersion"] == "v1"
                && owner["kind"] == "Node"
                && owner["name"] == node
                && owner["controller"] == true
        };
        match items(&object["metadata"]["ownerReferences"]) {
            [owner] if is_the_node(owner) => Ok(()),
            _ => Err(ApiError::forbidden(PODS, &address.key.name, "a mirror pod's only owner must be its Node")),
        }
    }
}
