//! Validation of a definition's versions.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{check_label, structural};
use crate::custom::path::{self, Path};
use crate::field::Field;
use crate::json::Read;

const MAX_VERSIONS: usize = 64;
const MAX_COLUMNS: usize = 64;
/// Kubernetes' limits.
const MAX_SELECTABLE_FIELDS: usize = 8;
const MAX_WARNING_BYTES: usize = 256;
/// These paths are part of the kind's entry in the registry, which must stay small.
const MAX_SCALE_PATH_BYTES: usize = 128;
const MAX_SCALE_PATH_STEPS: usize = 16;

pub fn check(versions: &Value, at: &Field) {
    let (versions, mut seen) = (at.at_most(versions.items(), MAX_VERSIONS), BTreeSet::new());
    if versions.iter().filter(|version| version["storage"] == true).count() != 1 {
        let names = Vec::from_iter(versions.iter().map(|version| &version["name"]));
        at.invalid(names, "must have exactly one version marked as storage version");
    }
    for (version, at) in at.each(versions) {
        let (name, schema) = (version["name"].text(), &version["schema"]["openAPIV3Schema"]);
        at.child("name").spelled(name, check_label);
        if !seen.insert(name) {
            at.child("name").duplicate(name);
        }
        structural::check(schema, &at.child("schema").child("openAPIV3Schema"));
        check_deprecation(version, &at.child("deprecationWarning"));
        check_columns(&version["additionalPrinterColumns"], &at.child("additionalPrinterColumns"));
        check_selectable_fields(&version["selectableFields"], schema, &at.child("selectableFields"));
        if let Some(scale) = version["subresources"].get("scale") {
            check_scale(scale, &at.child("subresources").child("scale"));
        }
    }
}

fn check_deprecation(version: &Value, at: &Field) {
    match version["deprecationWarning"].as_str() {
        Some(text) if version["deprecated"] != true => at.invalid(text, "can only be set for deprecated versions"),
        Some(text) if text.len() > MAX_WARNING_BYTES => at.too_long(MAX_WARNING_BYTES),
        Some(text) if text.contains(char::is_control) => at.invalid(text, "must have only printable characters"),
        _ => {}
    }
}

fn check_columns(columns: &Value, at: &Field) {
    for (column, at) in at.each(at.at_most(columns.items(), MAX_COLUMNS)) {
        at.child("name").present(column["name"].text());
        at.child("type").one_of(column["type"].text(), &["boolean", "date", "integer", "number", "string"]);
        if let Some(format) = column["format"].as_str() {
            let known = ["byte", "date", "date-time", "double", "float", "int32", "int64", "password"];
            at.child("format").one_of(format, &known);
        }
        at.child("jsonPath").present_and_spelled(column["jsonPath"].text(), |path| {
            let is_path = path.starts_with('.') && path.len() <= path::MAX_BYTES;
            if is_path { Ok(()) } else { Err("must be a JSONPath of at most 1024 bytes that starts with a dot") }
        });
    }
}

/// Whether a version has a column whose path cannot be followed, and whose cells therefore stay empty.
pub fn has_blank_column(version: &Value) -> bool {
    version["additionalPrinterColumns"].items().iter().any(|column| Path::parse(column["jsonPath"].text()).is_none())
}

fn check_selectable_fields(fields: &Value, schema: &Value, at: &Field) {
    let mut seen = BTreeSet::new();
    for (field, at) in at.each(at.at_most(fields.items(), MAX_SELECTABLE_FIELDS)) {
        let (path, at) = (field["jsonPath"].text(), at.child("jsonPath"));
        let steps = path.strip_prefix('.').unwrap_or_default().split('.');
        let found = steps.fold(schema, |at, step| at["properties"].get(step).unwrap_or(&at["additionalProperties"]));
        if path.starts_with(".metadata.") {
            at.invalid(path, "must not point to fields in metadata");
        } else if !["string", "boolean", "integer"].contains(&found["type"].text()) {
            at.invalid(path, "must point to a field of type string, boolean or integer");
        } else if !seen.insert(path) {
            at.duplicate(path);
        }
    }
}

fn check_scale(scale: &Value, at: &Field) {
    let check = |name: &str, starts: &[&str]| {
        let (path, at) = (scale[name].text(), at.child(name));
        if path.len() > MAX_SCALE_PATH_BYTES || path.split('.').count() > MAX_SCALE_PATH_STEPS {
            at.too_long(MAX_SCALE_PATH_BYTES);
        } else if at.present(path) && !starts.iter().any(|start| path.starts_with(start)) {
            at.invalid(path, format_args!("should be a path that starts with {}", starts.join(" or ")));
        }
    };
    check("specReplicasPath", &[".spec."]);
    check("statusReplicasPath", &[".status."]);
    if !scale["labelSelectorPath"].is_blank() {
        check("labelSelectorPath", &[".spec.", ".status."]);
    }
}
