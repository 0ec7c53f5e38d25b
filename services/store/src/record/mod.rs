//! One version of one object: its bytes, and the few facts that selectors and preconditions need.

mod skim;
mod texts;

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use muster_kinds::custom::Definition;
use muster_kinds::{Kind, Names};
pub use muster_objects::json::{items, text};
use muster_objects::well_known::{CUSTOM_RESOURCE_DEFINITIONS, PODS};
use muster_objects::{ApiError, Key, Labels};
use muster_proto::v1::Object;
use serde_json::Value;

use self::skim::skim;
use self::texts::Texts;
use crate::claims::{Claim, claims_of};

/// The field by which kubelets select their pods, and which the store therefore indexes.
pub const NODE_FIELD: &str = "spec.nodeName";
pub const NAME_FIELD: &str = "metadata.name";
pub const NAMESPACE_FIELD: &str = "metadata.namespace";

pub struct Record {
    pub kind: &'static Kind,
    pub key: Key,
    pub version: u64,
    pub json: Bytes,
    pub uid: Box<str>,
    pub is_deleting: bool,
    pub labels: Labels,
    pub claims: Box<[Claim]>,
    /// In the order of the kind's selectable fields.
    fields: Texts,
    /// Of a CustomResourceDefinition.
    defined: Option<Box<(Names, Option<Definition>)>>,
}

impl Record {
    /// Stamps the object with `version`, or with none if that is zero, and serializes it.
    pub fn seal(kind: &'static Kind, key: Key, version: u64, object: &mut Value) -> Self {
        if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut).filter(|_| version > 0) {
            metadata.insert("resourceVersion".into(), version.to_string().into());
        }
        // Copying sheds the spare capacity, which would otherwise live as long as the object.
        Self::describe(kind, key, version, Bytes::copy_from_slice(&to_json(object)), object)
    }

    /// Reads what a back end kept.
    pub fn restore(kind: &'static Kind, key: Key, json: &[u8]) -> anyhow::Result<Self> {
        let object = if kind.resource == PODS { skim(kind, json)? } else { serde_json::from_slice(json)? };
        let version = text(&object["metadata"]["resourceVersion"]).parse()?;
        Ok(Self::describe(kind, key, version, Bytes::copy_from_slice(json), &object))
    }

    fn describe(kind: &'static Kind, key: Key, version: u64, json: Bytes, object: &Value) -> Self {
        let metadata = &object["metadata"];
        let labels = metadata["labels"].as_object().into_iter().flatten();
        let fields =
            kind.selectable_fields.iter().map(|field| match field.path.iter().fold(object, |at, step| &at[step]) {
                Value::Null => Cow::Borrowed(field.absent),
                Value::String(value) => Cow::Borrowed(value.as_str()),
                other => Cow::Owned(other.to_string()),
            });
        Self {
            kind,
            key,
            version,
            json,
            uid: text(&metadata["uid"]).into(),
            is_deleting: !metadata["deletionTimestamp"].is_null(),
            labels: labels.map(|(key, value)| (key.as_str(), text(value))).collect(),
            claims: claims_of(kind, object),
            fields: fields.collect(),
            defined: (kind.resource == CUSTOM_RESOURCE_DEFINITIONS)
                .then(|| Box::new((Names::held_by(object), Definition::read(object)))),
        }
    }

    /// The names that a CustomResourceDefinition holds.
    pub fn names(&self) -> Option<&Names> {
        Some(&self.defined.as_ref()?.0)
    }

    /// What an established CustomResourceDefinition defines.
    pub fn definition(&self) -> Option<&Definition> {
        self.defined.as_ref()?.1.as_ref()
    }

    /// The same bytes under another entry of their custom resource, whose subresources may differ.
    pub fn as_kind(self: &Arc<Self>, kind: &'static Kind) -> Arc<Self> {
        let describe =
            |object| Arc::new(Self::describe(kind, self.key.clone(), self.version, self.json.clone(), &object));
        (!std::ptr::eq(kind, self.kind)).then(|| self.parse().ok()).flatten().map_or_else(|| self.clone(), describe)
    }

    pub fn parse(&self) -> Result<Value, ApiError> {
        let unreadable =
            |error| ApiError::internal(format_args!("{} {} is unreadable: {error}", self.kind.resource, self.key));
        serde_json::from_slice(&self.json).map_err(unreadable)
    }

    /// Whether the JSON has this text anywhere, which is far cheaper to learn than what it says.
    pub fn mentions(&self, text: &str) -> bool {
        str::from_utf8(&self.json).is_ok_and(|json| json.contains(text))
    }

    /// Whether `next`, which was sealed from this object, differs in nothing but its version.
    pub fn is_repeated_by(&self, next: &Self) -> bool {
        // An equal object has its version in the same place, so the first difference lies inside that.
        let same = self.json.iter().zip(&next.json).take_while(|(one, other)| one == other).count();
        let Some(start) = self.json[..same].iter().rposition(|byte| *byte == b'"').map(|quote| quote + 1) else {
            return false;
        };
        let [own, other] = [self, next].map(|it| it.json[start..].strip_prefix(it.version.to_string().as_bytes()));
        self.json == next.json || (own.is_some() && own == other)
    }

    /// The same state under a later version, as a watcher sees an object leave its selection.
    pub fn restamped(self: &Arc<Self>, version: u64) -> Arc<Self> {
        let seal = |mut object| Arc::new(Self::seal(self.kind, self.key.clone(), version, &mut object));
        self.parse().map_or_else(|_| self.clone(), seal)
    }

    pub fn field(&self, name: &str) -> Option<&str> {
        match name {
            NAME_FIELD => Some(&self.key.name),
            NAMESPACE_FIELD => Some(&self.key.namespace),
            _ => self.fields.get(self.kind.selectable_fields.iter().position(|field| field.name == name)?),
        }
    }

    /// The node that a pod is bound to.
    pub fn node(&self) -> Option<&str> {
        self.field(NODE_FIELD).filter(|node| !node.is_empty())
    }

    pub fn to_object(&self) -> Object {
        Object { json: self.json.clone(), resource_version: self.version }
    }
}

/// One step of the store's history.
pub struct Change {
    pub before: Option<Arc<Record>>,
    /// For a removal, the object's last state under the version of the removal.
    pub after: Arc<Record>,
    pub removed: bool,
    /// The trace context of the write, if it was traced.
    pub traceparent: Option<Arc<str>>,
}

impl Change {
    /// The object afterwards, if there is one.
    pub fn live(&self) -> Option<&Arc<Record>> {
        (!self.removed).then_some(&self.after)
    }
}

/// Canonical JSON: a `Value` keeps its keys sorted.
pub fn to_json(object: &Value) -> Vec<u8> {
    let mut json = Vec::with_capacity(4096);
    // Neither a `Value` nor a `Vec` can make this fail.
    let _ = serde_json::to_writer(&mut json, object);
    json
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_restored_pod_is_described_as_it_was_when_sealed() {
        let (kind, key) = (muster_kinds::by_resource(PODS).unwrap(), Key::new("n", "a"));
        let mut pod = json!({"metadata": {"uid": "u", "labels": {"a": "b"}, "deletionTimestamp": "now"}});
        for field in kind.selectable_fields {
            *field.path.iter().fold(&mut pod, |at, step| &mut at[step]) = field.name.into();
        }
        let sealed = Record::seal(kind, key.clone(), 7, &mut pod);
        let restored = Record::restore(kind, key, &sealed.json).unwrap();
        assert_eq!((restored.version, &*restored.uid, restored.is_deleting), (7, "u", true));
        assert_eq!(restored.labels, sealed.labels);
        assert!(kind.selectable_fields.iter().all(|field| restored.field(field.name) == Some(field.name)));
    }

    #[test]
    fn a_record_is_repeated_by_one_that_differs_only_in_its_version() {
        let kind = muster_kinds::by_resource("configmaps").unwrap();
        let record = |version: u64, early: u64, late: u64| {
            let metadata = json!({"name": "a", "uid": late.to_string()});
            Record::seal(
                kind,
                Key::new("n", "a"),
                version,
                &mut json!({"data": {"a": early.to_string()}, "metadata": metadata}),
            )
        };
        let numbers = [1, 9, 10, 19, 100];
        for (old, new) in numbers.into_iter().flat_map(|old| numbers.map(|new| (old, new))) {
            assert!(record(old, 7, 7).is_repeated_by(&record(new, 7, 7)));
            assert_eq!(record(old, old, 7).is_repeated_by(&record(new, new, 7)), old == new);
            assert_eq!(record(old, 7, old).is_repeated_by(&record(new, 7, new)), old == new);
        }
    }
}
