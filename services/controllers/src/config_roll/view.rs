//! Which ConfigMaps and Secrets a workload uses, and what stands for their contents.

use std::collections::BTreeMap;

use muster_objects::Labels;
use muster_objects::workload::{CONFIG_SEEN_ANNOTATION, ROLL_ON_CONFIG_ANNOTATION};
use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    ConfigMap,
    Secret,
}

/// A digest of a ConfigMap's or Secret's data. It is not keyed, so it must never leave the process.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(from = "Data")]
pub struct Contents(pub [u8; 32]);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Data {
    data: Labels,
    binary_data: Labels,
}

impl From<Data> for Contents {
    fn from(Data { data, binary_data }: Data) -> Self {
        let text = serde_json::to_vec(&[data, binary_data]).unwrap_or_default();
        Self(digest(&SHA256, &text).as_ref().try_into().unwrap_or_default())
    }
}

/// Reads as little of a workload as tells whether it asks.
type Outline = Stored<IgnoredAny>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored<Spec: Default> {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    uid: Box<str>,
    resource_version: Box<str>,
    deletion_timestamp: Option<IgnoredAny>,
    annotations: Labels,
}

/// Whether a workload asks to be rolled, or has just stopped asking and still has what the controller left on it.
#[derive(Deserialize)]
#[serde(from = "Outline")]
pub struct Asks(pub bool);

impl Metadata {
    fn asks(&self) -> bool {
        let value = self.annotations.get(ROLL_ON_CONFIG_ANNOTATION);
        self.deletion_timestamp.is_none() && value.is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }
}

impl From<Outline> for Asks {
    fn from(Stored { metadata, .. }: Outline) -> Self {
        Self(metadata.asks() || metadata.annotations.get(CONFIG_SEEN_ANNOTATION).is_some())
    }
}

#[derive(Debug, Deserialize)]
#[serde(from = "Stored<Value>")]
pub struct Workload {
    pub uid: Box<str>,
    pub version: Box<str>,
    pub asks: bool,
    pub seen: Option<Box<str>>,
    /// Each with whether a pod can start without it. Empty unless it asks.
    pub uses: BTreeMap<(Source, Box<str>), bool>,
}

impl From<Stored<Value>> for Workload {
    fn from(Stored { metadata, spec }: Stored<Value>) -> Self {
        let (asks, seen) = (metadata.asks(), metadata.annotations.get(CONFIG_SEEN_ANNOTATION).map(Into::into));
        let uses = if asks { uses(&spec["template"]["spec"]) } else { BTreeMap::new() };
        Self { uid: metadata.uid, version: metadata.resource_version, asks, seen, uses }
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Pull secrets are left out, since a running pod has no use for them.
fn uses(pod: &Value) -> BTreeMap<(Source, Box<str>), bool> {
    let mut uses = BTreeMap::new();
    let mut note = |holder: &Value, config_map: &str, secret: &str| {
        for (source, reference) in [(Source::ConfigMap, &holder[config_map]), (Source::Secret, &holder[secret])] {
            if let Some(name) = reference["name"].as_str().or(reference["secretName"].as_str()) {
                *uses.entry((source, name.into())).or_insert(true) &= reference["optional"] == true;
            }
        }
    };
    for volume in items(&pod["volumes"]) {
        items(&volume["projected"]["sources"]).chain([volume]).for_each(|it| note(it, "configMap", "secret"));
    }
    for container in items(&pod["containers"]).chain(items(&pod["initContainers"])) {
        items(&container["envFrom"]).for_each(|it| note(it, "configMapRef", "secretRef"));
        items(&container["env"]).for_each(|it| note(&it["valueFrom"], "configMapKeyRef", "secretKeyRef"));
    }
    uses
}
