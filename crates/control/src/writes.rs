//! The narrow writes that plans are made of. Each names its object's UID, so it cannot hit a later namesake.

use bytes::Bytes;
use muster_objects::Key;
use muster_objects::well_known::PODS;
use muster_proto::v1::set_owner::Change;
use muster_proto::v1::write::Operation;
use muster_proto::v1::{
    Bind, CreateRequest, DeleteRequest, Evict, Owner, PatchRequest, PatchType, Preconditions, SetOwner, SetStatus,
    Target, Write,
};
use serde::Serialize;

pub fn target(resource: &str, key: &Key) -> Target {
    Target::new(resource, &key.namespace, &key.name)
}

pub fn create(resource: &str, namespace: &str, object: &impl Serialize) -> Write {
    let (resource, namespace) = (resource.into(), namespace.into());
    Operation::Create(CreateRequest { resource, namespace, json: json(object), options: None }).into()
}

/// An RFC 7386 patch. Put `metadata.uid` or `metadata.resourceVersion` in it to make that a precondition.
pub fn merge_patch(target: Target, patch: &impl Serialize) -> Write {
    let patch_type = PatchType::Merge.into();
    Operation::Patch(PatchRequest { target: Some(target), patch_type, json: json(patch), ..PatchRequest::default() })
        .into()
}

/// Without a grace period, a pod gets its own.
pub fn delete(target: Target, preconditions: Preconditions, grace_period_seconds: Option<i64>) -> Write {
    let (target, preconditions) = (Some(target), Some(preconditions));
    Operation::Delete(DeleteRequest { target, preconditions, grace_period_seconds, ..DeleteRequest::default() }).into()
}

/// A deletion that the pod's disruption budget may refuse, with "TooManyRequests". That refusal is not transient.
pub fn evict(pod: &Key, uid: &str) -> Write {
    preempt(pod, uid, "")
}

/// With a message, no budget stands in the way.
pub fn preempt(pod: &Key, uid: &str, message: &str) -> Write {
    let (target, preconditions) = (Some(target(PODS, pod)), Some(Preconditions::uid(uid)));
    let deletion = Some(DeleteRequest { target, preconditions, ..DeleteRequest::default() });
    Operation::Evict(Evict { deletion, preemption: message.into() }).into()
}

pub fn bind(pod: &Key, uid: &str, node: &str) -> Write {
    let preconditions = Some(Preconditions::uid(uid));
    Operation::Bind(Bind { target: Some(target(PODS, pod)), preconditions, node: node.into() }).into()
}

/// See `SetStatus` in `store.proto` for how `fields` are merged.
pub fn set_status(
    target: Target,
    preconditions: Preconditions,
    fields: &impl Serialize,
    remove_conditions: &[&str],
) -> Write {
    let remove_conditions = remove_conditions.iter().map(|kind| (*kind).to_owned()).collect();
    let (target, preconditions) = (Some(target), Some(preconditions));
    Operation::SetStatus(SetStatus { target, preconditions, json: json(fields), remove_conditions }).into()
}

pub fn adopt(dependent: Target, preconditions: Preconditions, owner: Owner) -> Write {
    set_owner(dependent, preconditions, Change::Adopt(owner))
}

pub fn release(dependent: Target, preconditions: Preconditions, owner_uid: &str) -> Write {
    set_owner(dependent, preconditions, Change::ReleaseUid(owner_uid.into()))
}

fn set_owner(dependent: Target, preconditions: Preconditions, change: Change) -> Write {
    Operation::SetOwner(SetOwner { target: Some(dependent), preconditions: Some(preconditions), change: Some(change) })
        .into()
}

/// Only a map with keys that are not text fails to serialize. The store then refuses the empty body.
fn json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).unwrap_or_default().into()
}
