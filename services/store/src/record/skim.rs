//! Reads a stored pod without parsing all of it, which would take most of a large store's start.

use std::collections::BTreeMap;

use muster_kinds::Kind;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

/// Only what a record is described by.
pub fn skim(kind: &Kind, json: &[u8]) -> serde_json::Result<Value> {
    type Members<'a> = BTreeMap<&'a str, &'a RawValue>;
    #[derive(serde::Deserialize)]
    struct Parts<'a> {
        #[serde(borrow)]
        metadata: Members<'a>,
        #[serde(borrow, default)]
        spec: Members<'a>,
        #[serde(borrow, default)]
        status: Members<'a>,
    }
    let Parts { metadata, spec, status } = serde_json::from_slice(json)?;
    let keep = |part: &str, members: Members| {
        let is_read = |name: &str| {
            (part == "metadata" && ["deletionTimestamp", "labels", "resourceVersion", "uid"].contains(&name))
                || kind.selectable_fields.iter().any(|field| field.path.starts_with(&[part, name]))
        };
        let kept = members.into_iter().filter(|(name, _)| is_read(name));
        let parsed = kept.map(|(name, raw)| Ok((name.to_owned(), serde_json::from_str(raw.get())?)));
        Ok((part.to_owned(), Value::Object(parsed.collect::<serde_json::Result<Map<_, _>>>()?)))
    };
    [keep("metadata", metadata), keep("spec", spec), keep("status", status)].into_iter().collect()
}
