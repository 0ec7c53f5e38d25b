//! A checked request for some objects of one kind.

use muster_kinds::Kind;
use muster_kinds::custom::value_at;
use muster_objects::{ApiError, Selector};
use muster_proto::v1::Collection;
use serde_json::Value;

use super::State;
use crate::record::{NAME_FIELD, NAMESPACE_FIELD, NODE_FIELD, Record};

const MAX_CONTAINED_BYTES: usize = 256;

pub struct Filter {
    pub kind: &'static Kind,
    /// Empty for all.
    pub namespace: String,
    labels: Selector,
    fields: Selector,
    containing: String,
    pub is_unhurried: bool,
}

impl Filter {
    pub fn parse(collection: Option<Collection>, state: &State) -> Result<Self, ApiError> {
        let collection = collection.ok_or_else(|| ApiError::bad_request("collection is required"))?;
        let kind = state.kind(&collection.resource)?;
        let custom = kind.is_custom().then(|| state.custom_version(&collection.resource)).transpose()?;
        let custom = || custom.iter().flat_map(|version| &version.selectable_fields).map(String::as_str);
        let fields = Selector::parse_fields(&collection.field_selector)?;
        let built_in = || kind.selectable_fields.iter().map(|field| field.name);
        let known =
            || custom().chain([NAME_FIELD, NAMESPACE_FIELD].into_iter().chain(built_in()).map(|name| -> &str { name }));
        if let Some(unknown) = fields.keys().find(|key| !known().any(|name| name == *key)) {
            let known = known().collect::<Vec<_>>().join(", ");
            return Err(ApiError::bad_request(format_args!(
                "field label not supported: {unknown:?} is none of {known}"
            )));
        }
        let namespace = if kind.namespaced { collection.namespace } else { String::new() };
        if collection.containing.len() > MAX_CONTAINED_BYTES {
            return Err(ApiError::bad_request(format_args!("containing is longer than {MAX_CONTAINED_BYTES} bytes")));
        }
        let labels = Selector::parse_labels(&collection.label_selector)?;
        Ok(Self {
            kind,
            namespace,
            labels,
            fields,
            containing: collection.containing,
            is_unhurried: collection.unhurried,
        })
    }

    /// Everything of a kind in a namespace.
    pub fn namespace(kind: &'static Kind, namespace: &str) -> Self {
        let (labels, fields, containing, is_unhurried) = Default::default();
        Self { kind, namespace: namespace.into(), labels, fields, containing, is_unhurried }
    }

    pub fn has_selector(&self) -> bool {
        self.labels.keys().chain(self.fields.keys()).next().is_some() || !self.containing.is_empty()
    }

    pub fn matches(&self, record: &Record) -> bool {
        (self.namespace.is_empty() || *self.namespace == *record.key.namespace)
            && self.labels.matches(|key| record.labels.get(key))
            && self.matches_fields(record)
            && (self.containing.is_empty() || record.mentions(&self.containing))
    }

    fn matches_fields(&self, record: &Record) -> bool {
        if !self.kind.is_custom() || self.fields.keys().all(|name| record.field(name).is_some()) {
            return self.fields.matches(|name| record.field(name));
        }
        // A definition can change its selectable fields, so records do not keep them.
        let object = record.parse().unwrap_or_default();
        let text = |name| match value_at(&object, name) {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let values = Vec::from_iter(self.fields.keys().map(|name| (name, text(name))));
        self.fields.matches(|wanted| values.iter().find(|(name, _)| *name == wanted).map(|(_, text)| text.as_str()))
    }

    /// The one name that can pass, if there is just one.
    pub fn name(&self) -> Option<&str> {
        self.fields.pinned(NAME_FIELD)
    }

    /// The one node whose pods can pass, if there is just one.
    pub fn node(&self) -> Option<&str> {
        self.fields.pinned(NODE_FIELD).filter(|node| !node.is_empty() && !self.kind.is_custom())
    }
}
