//! The annotation of client-side apply, which lets kubectl move to server-side apply and back.

use serde_json::Value;

use super::compare::{Difference, fields_of};
use super::layout::Layout;
use super::merge;
use super::set::FieldSet;

/// The only manager that these rules concern.
pub const KUBECTL: &str = "kubectl";
const ANNOTATION: &str = "kubectl.kubernetes.io/last-applied-configuration";
const MAX_ANNOTATION_BYTES: usize = 256 * 1024;

/// What was last applied on the client's side and still has that value. kubectl takes it over without a conflict.
pub fn undisturbed(layout: Layout, live: &Value) -> Option<FieldSet> {
    let mut applied: Value = serde_json::from_str(live["metadata"]["annotations"][ANNOTATION].as_str()?).ok()?;
    merge::check(layout, &mut applied).ok().filter(|()| applied["apiVersion"] == live["apiVersion"])?;
    let (mut fields, since) = (fields_of(layout, &applied), Difference::between(layout, Some(&applied), Some(live)));
    fields.subtract(&since.written);
    fields.subtract(&since.removed);
    Some(fields)
}

/// Keeps the annotation current in an object that has it, or drops it if it no longer fits.
pub fn refresh(object: &mut Value, mut applied: Value) {
    let Some(Value::Object(annotations)) = object.pointer_mut("/metadata/annotations") else { return };
    if annotations.get(ANNOTATION).is_none_or(|text| text == "") {
        return;
    }
    if let Some(Value::Object(own)) = applied.pointer_mut("/metadata/annotations") {
        own.remove(ANNOTATION);
    }
    annotations.insert(ANNOTATION.into(), format!("{applied}\n").into());
    let bytes: usize = annotations.iter().map(|(key, text)| key.len() + text.as_str().map_or(0, str::len)).sum();
    if bytes > MAX_ANNOTATION_BYTES {
        annotations.remove(ANNOTATION);
    }
}
