//! Pod templates: which are the same, and the hash that names a ReplicaSet.

use muster_objects::Labels;
use ring::digest::{SHA256, digest};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

pub const HASH_LABEL: &str = "pod-template-hash";
/// No vowels, so that a hash spells nothing.
const HASH_ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
const HASH_LENGTH: usize = 10;

/// Stands for a template without its hash label, so that old ReplicaSets cost little to keep in view.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Digest([u8; 32]);

impl Digest {
    fn of(mut template: Value) -> Self {
        if let Some(metadata) = template.get_mut("metadata").and_then(Value::as_object_mut)
            && let Some(labels) = metadata.get_mut("labels").and_then(Value::as_object_mut)
        {
            labels.remove(HASH_LABEL);
            if labels.is_empty() {
                metadata.remove("labels");
            }
        }
        Self(digest(&SHA256, template.to_string().as_bytes()).as_ref().try_into().unwrap_or_default())
    }

    pub fn hash(self, collisions: u32) -> String {
        let mixed = digest(&SHA256, &[&self.0[..], &collisions.to_be_bytes()].concat());
        let letter = |byte: &u8| char::from(HASH_ALPHABET[usize::from(*byte) % HASH_ALPHABET.len()]);
        mixed.as_ref().iter().take(HASH_LENGTH).map(letter).collect()
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Value::deserialize(deserializer).map(Self::of)
    }
}

/// It stays raw, so that no field is dropped on its way to a ReplicaSet.
#[derive(Debug, Default)]
pub struct Template {
    raw: Box<RawValue>,
    pub digest: Digest,
}

impl Template {
    pub fn value(&self) -> Value {
        serde_json::from_str(self.raw.get()).unwrap_or_default()
    }

    /// The template of the ReplicaSet with this hash, and its labels.
    pub fn hashed(&self, hash: &str) -> (Value, Labels) {
        let mut template = self.value();
        template["metadata"]["labels"][HASH_LABEL] = hash.into();
        let labels = Labels::deserialize(&template["metadata"]["labels"]).unwrap_or_default();
        (template, labels)
    }
}

impl<'de> Deserialize<'de> for Template {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        Ok(Self { digest: serde_json::from_str(raw.get()).map_err(D::Error::custom)?, raw })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_label_makes_no_other_template() {
        for text in [r#"{"metadata":{},"spec":{"a":1}}"#, r#"{"metadata":{"labels":{"a":"b"}},"spec":{"a":1}}"#] {
            let template: Template = serde_json::from_str(text).unwrap();
            let (mut hashed, labels) = template.hashed("x");
            assert_eq!((Digest::of(hashed.clone()), labels.get(HASH_LABEL)), (template.digest, Some("x")));
            hashed["spec"]["a"] = 2.into();
            assert_ne!(Digest::of(hashed), template.digest);
            assert_ne!(template.digest.hash(0), template.digest.hash(1));
        }
    }
}
