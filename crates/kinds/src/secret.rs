//! Secrets. No fault or warning here may show a value.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use muster_objects::well_known;
use serde_json::{Map, Value};

use crate::config_map::check_key;
use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, SelectableField, table};

pub const KIND: Kind = Kind {
    resource: well_known::SECRETS,
    group: "",
    version: "v1",
    api_version: "v1",
    kind: "Secret",
    plural: "secrets",
    singular: "secret",
    namespaced: true,
    selectable_fields: &[SelectableField::text("type", &["type"])],
    columns: &[
        Column::NAME,
        Column::text("Type", "What its keys mean."),
        Column::integer("Data", "The number of its keys."),
        Column::AGE,
    ],
    rules: &Secrets,
    ..Kind::PLAIN
};

/// For all the values together, once decoded.
const MAX_DATA_BYTES: usize = 1024 * 1024;
const ACCOUNT_ANNOTATION: &str = "kubernetes.io/service-account.name";

struct Secrets;

impl Rules for Secrets {
    fn fill_defaults(&self, secret: &mut Value, _: Option<&Value>) {
        secret.fill("type", "Opaque");
        let plain = secret.as_object_mut().and_then(|members| members.remove("stringData")).unwrap_or_default();
        for (key, text) in plain.entries() {
            secret.map_at("data").set(key, STANDARD.encode(text.text()));
        }
    }

    fn validate(&self, secret: &Value, old: Option<&Value>, root: &Field) {
        let (data, at) = (&secret["data"], root.child("data"));
        data.entries().for_each(|(key, _)| at.key(key).spelled(key, check_key));
        let bytes: usize = data.entries().map(|(_, value)| value.text().trim_end_matches('=').len() * 3 / 4).sum();
        if bytes > MAX_DATA_BYTES {
            at.too_long(MAX_DATA_BYTES);
        }
        check_type(secret, root);
        let Some(old) = old else { return };
        if secret["type"] != old["type"] {
            root.child("type").invalid(&secret["type"], "field is immutable");
        }
        if old["immutable"] == true {
            for name in ["immutable", "data"].into_iter().filter(|name| secret[name] != old[name]) {
                root.child(name).forbidden("field is immutable when `immutable` is set");
            }
        }
    }

    fn cells(&self, secret: &Value, now: Timestamp) -> Vec<Value> {
        let keys = secret["data"].entries().count();
        vec![table::name(secret), secret["type"].text().into(), keys.into(), table::age(secret, now)]
    }
}

/// Each of Kubernetes' own types asks for certain keys.
fn check_type(secret: &Value, root: &Field) {
    let (data, at) = (&secret["data"], root.child("data"));
    let require = |key: &str| {
        if data[key].is_null() {
            at.key(key).required("");
        }
    };
    let require_json = |key: &str| {
        require(key);
        if data[key].as_str().is_some_and(|value| !is_json_object(value)) {
            at.key(key).invalid("<secret contents redacted>", "must be a JSON object");
        }
    };
    match secret["type"].text() {
        "kubernetes.io/service-account-token" => {
            let account = secret["metadata"]["annotations"][ACCOUNT_ANNOTATION].text();
            root.child("metadata.annotations").key(ACCOUNT_ANNOTATION).present(account);
        }
        "kubernetes.io/dockercfg" => require_json(".dockercfg"),
        "kubernetes.io/dockerconfigjson" => require_json(".dockerconfigjson"),
        "kubernetes.io/basic-auth" if data["username"].is_null() && data["password"].is_null() => {
            ["username", "password"].into_iter().for_each(require);
        }
        "kubernetes.io/ssh-auth" if data["ssh-privatekey"].is_blank() => at.key("ssh-privatekey").required(""),
        "kubernetes.io/tls" => ["tls.crt", "tls.key"].into_iter().for_each(require),
        _ => {}
    }
}

fn is_json_object(base64: &str) -> bool {
    STANDARD.decode(base64).is_ok_and(|json| serde_json::from_slice::<Map<String, Value>>(&json).is_ok())
}
