//! What the scheduler needs to know of claims, volumes and classes.

use std::sync::Arc;

use muster_objects::placement::{NodeSelector, NodeTraits};
use muster_objects::{Key, LabelSelector, Labels, OwnerReference, Resources};
use serde::Deserialize;
use serde::de::IgnoredAny;

const STORAGE: &str = "storage";

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VolumeClaim {
    pub metadata: ClaimMetadata,
    pub spec: ClaimSpec,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimMetadata {
    uid: Box<str>,
    pub resource_version: Arc<str>,
    pub annotations: ClaimMarks,
    pub owner_references: Vec<OwnerReference>,
    pub deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ClaimMarks {
    #[serde(rename = "volume.kubernetes.io/selected-node")]
    pub selected_node: Box<str>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimSpec {
    pub volume_name: Box<str>,
    pub storage_class_name: Box<str>,
    access_modes: Vec<Box<str>>,
    volume_mode: Box<str>,
    selector: LabelSelector,
    resources: Requests,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Requests {
    requests: Resources,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Volume {
    metadata: VolumeMetadata,
    spec: VolumeSpec,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeMetadata {
    labels: Labels,
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeSpec {
    node_affinity: Reach,
    storage_class_name: Box<str>,
    access_modes: Vec<Box<str>>,
    volume_mode: Box<str>,
    capacity: Resources,
    claim_ref: Option<ClaimRef>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Reach {
    required: Option<NodeSelector>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct ClaimRef {
    namespace: Box<str>,
    name: Box<str>,
    uid: Box<str>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StorageClass {
    pub provisioner: Box<str>,
    pub volume_binding_mode: Box<str>,
    allowed_topologies: Vec<Topology>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Topology {
    match_label_expressions: Vec<AllowedValues>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct AllowedValues {
    key: Box<str>,
    values: Vec<Box<str>>,
}

impl VolumeClaim {
    pub fn size(&self) -> i128 {
        self.spec.resources.requests.get(STORAGE)
    }

    pub fn is_for_one_pod(&self) -> bool {
        self.spec.access_modes.iter().any(|mode| &**mode == "ReadWriteOncePod")
    }
}

impl Volume {
    pub fn size(&self) -> i128 {
        self.spec.capacity.get(STORAGE)
    }

    pub fn reaches(&self, node: &NodeTraits) -> bool {
        self.spec.node_affinity.required.as_ref().is_none_or(|required| required.matches(node))
    }

    pub fn is_free(&self) -> bool {
        self.spec.claim_ref.is_none() && self.metadata.deletion_timestamp.is_none()
    }

    pub fn is_reserved_for(&self, key: &Key, claim: &VolumeClaim) -> bool {
        self.spec.claim_ref.as_ref().is_some_and(|ClaimRef { namespace, name, uid }| {
            (&**namespace, &**name) == (&*key.namespace, &*key.name) && (uid.is_empty() || *uid == claim.metadata.uid)
        })
    }

    pub fn suits(&self, claim: &VolumeClaim) -> bool {
        let (own, asked) = (&self.spec, &claim.spec);
        (&own.storage_class_name, &own.volume_mode) == (&asked.storage_class_name, &asked.volume_mode)
            && self.size() >= claim.size()
            && asked.access_modes.iter().all(|mode| own.access_modes.contains(mode))
            && asked.selector.matches(&self.metadata.labels)
    }
}

impl StorageClass {
    pub fn may_provision_on(&self, node: &NodeTraits) -> bool {
        let holds = |AllowedValues { key, values }: &AllowedValues| {
            node.labels.get(key).is_some_and(|value| values.iter().any(|allowed| **allowed == *value))
        };
        self.allowed_topologies.is_empty()
            || self.allowed_topologies.iter().any(|topology| topology.match_label_expressions.iter().all(holds))
    }
}
