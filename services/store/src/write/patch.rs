//! The three patch formats, with bounds on what a small patch can make of an object.

use json_patch::PatchOperation;
use muster_objects::{ApiError, Reason};
use muster_proto::v1::PatchType;
use muster_schema::Schema;
use serde_json::Value;

use super::bulk::Bulk;
use super::decode::{MAX_DEPTH, depth, too_deep};
use super::{MAX_OBJECT_BYTES, members, set};
use crate::record::{text, to_json};

/// Kubernetes' limit.
const MAX_OPERATIONS: usize = 10_000;
/// Each `copy` can double the object, so the bytes that a patch copies and moves are counted.
const MAX_COPIED_BYTES: usize = 2 * MAX_OBJECT_BYTES;

/// After an error the document may be half patched. A custom resource has no `schema`.
pub fn apply(
    document: &mut Value,
    patch_type: PatchType,
    patch: Value,
    schema: Option<Schema>,
) -> Result<(), ApiError> {
    merge(document, patch_type, patch, schema)?;
    Bulk::default().add(&to_json(document))
}

fn merge(document: &mut Value, patch_type: PatchType, patch: Value, schema: Option<Schema>) -> Result<(), ApiError> {
    match patch_type {
        PatchType::Unspecified | PatchType::Apply => Err(ApiError::bad_request("patch_type is required")),
        PatchType::Json => apply_operations(document, patch),
        _ if !patch.is_object() => Err(ApiError::bad_request("a merge patch must be a JSON object")),
        PatchType::StrategicMerge => {
            let why = "a custom resource takes no strategic merge patch: send a merge, JSON or apply patch";
            schema.ok_or_else(|| ApiError::new(Reason::UnsupportedMediaType, why))?.strategic_merge(document, patch)
        }
        PatchType::Merge => {
            json_patch::merge(document, &patch);
            Ok(())
        }
    }
}

fn apply_operations(document: &mut Value, patch: Value) -> Result<(), ApiError> {
    let too_large = |message| ApiError::new(Reason::RequestEntityTooLarge, message);
    let Value::Array(operations) = patch else {
        return Err(ApiError::bad_request("a JSON patch must be a list of operations"));
    };
    if operations.len() > MAX_OPERATIONS {
        return Err(too_large(format!("a JSON patch takes at most {MAX_OPERATIONS} operations")));
    }
    let (mut copied, mut bulk) = (0, Bulk::default());
    for (index, mut operation) in operations.into_iter().enumerate() {
        if loosen(&mut operation, document) {
            continue;
        }
        let operation: &PatchOperation = &serde_json::from_value(operation).map_err(|error| {
            ApiError::new(Reason::Invalid, format_args!("operation {index} of the patch is malformed: {error}"))
        })?;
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

/// Kubernetes allows more than the RFC: a negative last index counts from a list's end, and an object's missing member
/// can be replaced, and tests as null. Rewrites the operation to suit, and says whether it is already done.
fn loosen(operation: &mut Value, document: &Value) -> bool {
    let path = text(&operation["path"]).to_owned();
    let Some((parent, last)) = path.rsplit_once('/') else { return false };
    match (document.pointer(parent), text(&operation["op"])) {
        (Some(Value::Array(items)), op) => {
            let from_end = last.strip_prefix('-').and_then(|count| count.parse().ok()).filter(|count| *count > 0);
            if let Some(index) = from_end.and_then(|count| (items.len() + usize::from(op == "add")).checked_sub(count))
            {
                set(members(operation), "path", format!("{parent}/{index}"));
            }
        }
        (Some(Value::Object(_)), "replace") => set(members(operation), "op", "add"),
        (Some(Value::Object(_)), "test") => return operation["value"].is_null() && document.pointer(&path).is_none(),
        _ => {}
    }
    false
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_json_patch_is_as_lenient_as_in_kubernetes() {
        let mut document = json!({"list": [1, 2, 3], "map": {}});
        let patch = json!([
            {"op": "test", "path": "/map/new", "value": null},
            {"op": "replace", "path": "/map/new", "value": 1},
            {"op": "remove", "path": "/list/-1"},
            {"op": "add", "path": "/list/-1", "value": 4},
        ]);
        apply_operations(&mut document, patch).unwrap();
        assert_eq!(document, json!({"list": [1, 2, 4], "map": {"new": 1}}));
        for (op, path) in [("test", "/map/new"), ("replace", "/none/new"), ("remove", "/list/-4"), ("zap", "/map")] {
            let error = apply_operations(&mut document, json!([{"op": op, "path": path, "value": null}])).unwrap_err();
            assert_eq!(error.reason, Reason::Invalid, "{op}");
        }
    }
}
