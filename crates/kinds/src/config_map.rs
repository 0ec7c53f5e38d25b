//! ConfigMaps.

use jiff::Timestamp;
use muster_objects::well_known;
use serde_json::Value;

use crate::field::Field;
use crate::json::Read;
use crate::kind::Rules;
use crate::{Column, Kind, table};

pub const KIND: Kind = Kind {
    resource: well_known::CONFIG_MAPS,
    group: "",
    version: "v1",
    api_version: "v1",
    kind: "ConfigMap",
    plural: "configmaps",
    singular: "configmap",
    short_names: &["cm"],
    namespaced: true,
    columns: &[Column::NAME, Column::integer("Data", "The number of its keys."), Column::AGE],
    rules: &ConfigMaps,
    ..Kind::PLAIN
};

/// For all the values together. Binary ones count as they are once decoded.
const MAX_DATA_BYTES: usize = 1024 * 1024;
const MAPS: [&str; 2] = ["data", "binaryData"];

struct ConfigMaps;

impl Rules for ConfigMaps {
    fn validate(&self, config: &Value, old: Option<&Value>, root: &Field) {
        for map in MAPS {
            config[map].entries().for_each(|(key, _)| root.child(map).key(key).spelled(key, check_key));
        }
        for (key, _) in config["data"].entries().filter(|(key, _)| !config["binaryData"][key].is_null()) {
            root.child("data").key(key).invalid(key, "is a key of binaryData too");
        }
        let text_bytes: usize = config["data"].entries().map(|(_, value)| value.text().len()).sum();
        let binary_bytes: usize = config["binaryData"].entries().map(|(_, value)| decoded_len(value.text())).sum();
        if text_bytes + binary_bytes > MAX_DATA_BYTES {
            root.child("data").too_long(MAX_DATA_BYTES);
        }
        if let Some(old) = old.filter(|old| old["immutable"] == true) {
            for name in ["immutable"].into_iter().chain(MAPS).filter(|name| config[name] != old[name]) {
                root.child(name).forbidden("field is immutable when `immutable` is set");
            }
        }
    }

    fn cells(&self, config: &Value, now: Timestamp) -> Vec<Value> {
        let keys: usize = MAPS.iter().map(|map| config[map].entries().count()).sum();
        vec![table::name(config), keys.into(), table::age(config, now)]
    }
}

/// A key becomes a file's name when the map is mounted.
pub fn check_key(key: &str) -> Result<(), &'static str> {
    let plain = key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    let usable = plain && (1..=253).contains(&key.len()) && key != "." && !key.starts_with("..");
    if usable { Ok(()) } else { Err("must be a file name of letters, digits, '-', '_' or '.'") }
}

fn decoded_len(base64: &str) -> usize {
    base64.trim_end_matches('=').len() * 3 / 4
}
