//! A checked request for some objects of one kind.

use muster_kinds::Kind;
use muster_objects::{ApiError, Selector};
use muster_proto::v1::Collection;

use crate::record::{NAME_FIELD, NAMESPACE_FIELD, NODE_FIELD, Record};
use crate::write::kind_of;

pub struct Filter {
    pub kind: &'static Kind,
    /// Empty for all.
    pub namespace: String,
    labels: Selector,
    fields: Selector,
}

impl Filter {
    pub fn parse(collection: Option<Collection>) -> Result<Self, ApiError> {
        let collection = collection.ok_or_else(|| ApiError::bad_request("collection is required"))?;
        let kind = kind_of(&collection.resource)?;
        let fields = Selector::parse_fields(&collection.field_selector)?;
        let known =
            || [NAME_FIELD, NAMESPACE_FIELD].into_iter().chain(kind.selectable_fields.iter().map(|field| field.name));
        if let Some(unknown) = fields.keys().find(|key| !known().any(|name| name == *key)) {
            let known = known().collect::<Vec<_>>().join(", ");
            return Err(ApiError::bad_request(format_args!(
                "field label not supported: {unknown:?} is none of {known}"
            )));
        }
        let namespace = if kind.namespaced { collection.namespace } else { String::new() };
        Ok(Self { kind, namespace, labels: Selector::parse_labels(&collection.label_selector)?, fields })
    }

    /// Everything of a kind in a namespace.
    pub fn namespace(kind: &'static Kind, namespace: &str) -> Self {
        Self { kind, namespace: namespace.into(), labels: Selector::default(), fields: Selector::default() }
    }

    pub fn matches(&self, record: &Record) -> bool {
        (self.namespace.is_empty() || *self.namespace == *record.key.namespace)
            && self.fields.matches(|name| record.field(name))
            && self.labels.matches(|key| record.labels.get(key))
    }

    /// The one name that can pass, if there is just one.
    pub fn name(&self) -> Option<&str> {
        self.fields.pinned(NAME_FIELD)
    }

    /// The one node whose pods can pass, if there is just one.
    pub fn node(&self) -> Option<&str> {
        self.fields.pinned(NODE_FIELD).filter(|node| !node.is_empty())
    }
}
