//! The three patch formats, with bounds on what a small patch can make of an object.

use json_patch::PatchOperation;
use muster_objects::{ApiError, Reason};
use muster_proto::v1::PatchType;
use muster_schema::Schema;
use serde_json::Value;

use super::MAX_OBJECT_BYTES;
use super::bulk::Bulk;
use super::decode::{MAX_DEPTH, depth, too_deep};
use crate::record::to_json;

/// Kubernetes' limit.
const MAX_OPERATIONS: usize = 10_000;
/// Each `copy` can double the object, so the bytes that a patch copies and moves are counted.
const MAX_COPIED_BYTES: usize = 2 * MAX_OBJECT_BYTES;

/// After an error the document may be half patched.
pub fn apply(document: &mut Value, patch_type: PatchType, patch: Value, schema: Schema) -> Result<(), ApiError> {
    merge(document, patch_type, patch, schema)?;
    Bulk::default().add(&to_json(document))
}

fn merge(document: &mut Value, patch_type: PatchType, patch: Value, schema: Schema) -> Result<(), ApiError> {
    match patch_type {
        PatchType::Unspecified => Err(ApiError::bad_request("patch_type is required")),
        PatchType::Json => apply_operations(document, patch),
        _ if !patch.is_object() => Err(ApiError::bad_request("a merge patch must be a JSON object")),
        PatchType::StrategicMerge => schema.strategic_merge(document, patch),
        PatchType::Merge => {
            json_patch::merge(document, &patch);
            Ok(())
        }
    }
}

fn apply_operations(document: &mut Value, patch: Value) -> Result<(), ApiError> {
    let too_large = |message| ApiError::new(Reason::RequestEntityTooLarge, message);
    let operations: Vec<PatchOperation> = serde_json::from_value(patch)
        .map_err(|error| ApiError::bad_request(format_args!("a JSON patch must be a list of operations: {error}")))?;
    if operations.len() > MAX_OPERATIONS {
        return Err(too_large(format!("a JSON patch takes at most {MAX_OPERATIONS} operations")));
    }
    let (mut copied, mut bulk) = (0, Bulk::default());
    for (index, operation) in operations.iter().enumerate() {
        let mut fetch = |from: &str| {
            let json = document.pointer(from).map(to_json).unwrap_or_default();
            copied += json.len();
            bulk.add(&json).map(|()| document.pointer(from))
        };
        let placed = match operation {
            PatchOperation::Add(add) => Some(&add.value),
            PatchOperation::Replace(replace) => Some(&replace.value),
            PatchOperation::Copy(copy) => fetch(copy.from.as_str())?,
            PatchOperation::Move(moved) => fetch(moved.from.as_str())?,
            PatchOperation::Remove(_) | PatchOperation::Test(_) => None,
        };
        if placed.is_some_and(|value| operation.path().count() + depth(value) > MAX_DEPTH) {
            return Err(too_deep());
        }
        if copied > MAX_COPIED_BYTES {
            return Err(too_large(format!("a JSON patch copies and moves at most {MAX_COPIED_BYTES} bytes")));
        }
        json_patch::patch_unsafe(document, std::slice::from_ref(operation)).map_err(|error| {
            let path = operation.path().as_str();
            ApiError::new(
                Reason::Invalid,
                format_args!("operation {index} of the patch fails at {path:?}: {}", error.kind),
            )
        })?;
    }
    Ok(())
}
