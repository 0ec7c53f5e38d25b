//! The key that signs tokens. It is stored, replicated and backed up as any object is, but is no part of the API.

use jiff::Timestamp;
use serde_json::Value;

use crate::field::Field;
use crate::kind::Rules;
use crate::{Column, Kind, table};

/// It has the shape of a Secret. Its resource has no group, so no custom resource can take the name.
pub static SIGNING_KEY: Kind = Kind {
    resource: "signingkeys",
    group: "",
    version: "v1",
    api_version: "v1",
    kind: "Secret",
    plural: "signingkeys",
    singular: "signingkey",
    namespaced: false,
    columns: &[Column::NAME],
    rules: &SigningKeys,
    ..Kind::PLAIN
};

struct SigningKeys;

impl Rules for SigningKeys {
    fn validate(&self, key: &Value, old: Option<&Value>, root: &Field) {
        if old.is_some_and(|old| old["data"] != key["data"]) {
            root.child("data").forbidden("a key cannot change: delete it, and the store makes another");
        }
    }

    fn cells(&self, key: &Value, _: Timestamp) -> Vec<Value> {
        vec![table::name(key)]
    }
}
