//! From a caller's bytes to an object in canonical form.

use muster_kinds::custom::Version;
use muster_objects::error::shortened;
use muster_objects::{ApiError, Cause};
use muster_proto::v1::FieldValidation;
use muster_schema::Schema;
use serde_json::Value;

use super::bulk::Bulk;
use super::members;

/// Far above any real object. It stays below the 128 levels at which JSON readers stop, so that a stored object can
/// still be read from inside a list or a watch event.
pub const MAX_DEPTH: usize = 100;
const MAX_WARNING_BYTES: usize = 256;

pub fn parse(json: &[u8]) -> Result<Value, ApiError> {
    Bulk::default().add(json)?;
    serde_json::from_slice(json)
        .map_err(|error| ApiError::bad_request(format_args!("the body is not valid JSON: {error}")))
}

pub fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

pub fn too_deep() -> ApiError {
    ApiError::bad_request(format_args!("the object is nested more than {MAX_DEPTH} levels deep"))
}

pub fn schema(api_version: &str, kind: &str) -> Result<Schema, ApiError> {
    Schema::of(api_version, kind).ok_or_else(|| ApiError::internal(format_args!("there is no schema for {kind}")))
}

/// Checks that the value is of this type, and brings it to canonical form. Gives warnings.
pub fn conform(
    object: &mut Value,
    api_version: &str,
    kind: &str,
    validation: FieldValidation,
) -> Result<Vec<String>, ApiError> {
    check_type(object, api_version, kind)?;
    conform_part(object, schema(api_version, kind)?, kind, "", validation)
}

/// As [`conform`], with the schema's defaults filled in.
pub fn conform_custom(
    object: &mut Value,
    version: &Version,
    validation: FieldValidation,
) -> Result<Vec<String>, ApiError> {
    let kind = version.kind();
    check_type(object, kind.api_version, kind.kind)?;
    // Defaults can make it deeper.
    let unknown = version.conform(object);
    if depth(object) > MAX_DEPTH {
        return Err(too_deep());
    }
    judge(unknown, kind.kind, validation)
}

fn check_type(object: &mut Value, api_version: &str, kind: &str) -> Result<(), ApiError> {
    if !object.is_object() {
        return Err(ApiError::bad_request(format_args!("a {kind} must be a JSON object")));
    }
    for (field, expected) in [("apiVersion", api_version), ("kind", kind)] {
        match &object[field] {
            given if given == expected => {}
            given if given.is_null() || given == "" => drop(members(object).insert(field.into(), expected.into())),
            given => {
                return Err(ApiError::bad_request(format_args!("{field} must be {expected:?} here, and is {given}")));
            }
        }
    }
    Ok(())
}

/// As [`conform`], for the value at `path` of an object.
pub fn conform_part(
    value: &mut Value,
    schema: Schema,
    kind: &str,
    path: &str,
    validation: FieldValidation,
) -> Result<Vec<String>, ApiError> {
    if depth(value) > MAX_DEPTH {
        return Err(too_deep());
    }
    judge(schema.conform(value, path), kind, validation)
}

fn judge(
    unknown: Result<Vec<String>, Vec<Cause>>,
    kind: &str,
    validation: FieldValidation,
) -> Result<Vec<String>, ApiError> {
    let unknown = unknown.map_err(|causes| ApiError::undecodable(kind, causes))?;
    let warnings = unknown.iter().map(|path| shortened(format!("unknown field {path:?}"), MAX_WARNING_BYTES));
    match validation {
        FieldValidation::Strict if !unknown.is_empty() => {
            let fields = warnings.collect::<Vec<_>>().join(", ");
            Err(ApiError::bad_request(format_args!("{kind} cannot be decoded: strict decoding error: {fields}")))
        }
        FieldValidation::Ignore => Ok(Vec::new()),
        _ => Ok(warnings.collect()),
    }
}
