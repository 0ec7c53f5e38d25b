//! Slim views of claims, volumes, classes and the pods that use claims.

use muster_objects::placement::{NodeSelector, NodeTraits};
use muster_objects::storage::LOCAL_PATH_PROVISIONER;
use muster_objects::{Key, LabelSelector, Meta, Quantity};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub annotations: Marks,
    #[serde(flatten)]
    pub meta: Meta,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Marks {
    #[serde(rename = "volume.kubernetes.io/selected-node")]
    pub selected_node: Option<Box<str>>,
    #[serde(rename = "pv.kubernetes.io/bind-completed")]
    pub bind_completed: Option<IgnoredAny>,
    #[serde(rename = "pv.kubernetes.io/bound-by-controller")]
    pub bound_by_controller: Option<IgnoredAny>,
    #[serde(rename = "pv.kubernetes.io/provisioned-by")]
    pub provisioned_by: Option<IgnoredAny>,
    #[serde(rename = "volume.kubernetes.io/storage-provisioner")]
    pub provisioner: Box<str>,
    #[serde(rename = "storageclass.kubernetes.io/is-default-class")]
    pub is_default_class: Box<str>,
}

/// The side of a binding that has this was filled in by the binder, and not by a user.
pub const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";
/// On a claim: the outside provisioner that should make its volume.
pub const STORAGE_PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    Available,
    Bound,
    Released,
    Failed,
    Lost,
    #[default]
    #[serde(other)]
    Pending,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Size {
    pub storage: Option<Quantity>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Claim {
    pub metadata: Metadata,
    pub spec: ClaimSpec,
    pub status: ClaimStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimSpec {
    pub volume_name: Box<str>,
    /// Unset asks for the default class, and empty for none.
    pub storage_class_name: Option<Box<str>>,
    pub access_modes: Vec<Box<str>>,
    pub volume_mode: Box<str>,
    pub resources: Requests,
    pub selector: Option<LabelSelector>,
    pub data_source: Option<IgnoredAny>,
    pub data_source_ref: Option<IgnoredAny>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Requests {
    pub requests: Size,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimStatus {
    pub phase: Phase,
    pub access_modes: Option<Vec<Box<str>>>,
    pub capacity: Option<Size>,
}

impl Claim {
    pub fn meta(&self) -> &Meta {
        &self.metadata.meta
    }

    pub fn class(&self) -> &str {
        self.spec.storage_class_name.as_deref().unwrap_or("")
    }

    pub fn has_been_bound(&self) -> bool {
        self.metadata.annotations.bind_completed.is_some() && !self.spec.volume_name.is_empty()
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Volume {
    pub metadata: Metadata,
    pub spec: VolumeSpec,
    pub status: VolumeStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeSpec {
    pub storage_class_name: Box<str>,
    pub access_modes: Vec<Box<str>>,
    pub volume_mode: Box<str>,
    pub capacity: Size,
    pub claim_ref: Option<ClaimRef>,
    pub persistent_volume_reclaim_policy: Box<str>,
    node_affinity: Reach,
    csi: Driver,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ClaimRef {
    namespace: Box<str>,
    name: Box<str>,
    /// Empty while the volume is only kept for a claim of that name.
    pub uid: Box<str>,
}

impl ClaimRef {
    pub fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Reach {
    required: Option<NodeSelector>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Driver {
    driver: Box<str>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct VolumeStatus {
    pub phase: Phase,
}

impl Volume {
    pub fn meta(&self) -> &Meta {
        &self.metadata.meta
    }

    pub fn claim(&self) -> Option<Key> {
        self.spec.claim_ref.as_ref().map(ClaimRef::key)
    }

    pub fn is_free(&self) -> bool {
        self.spec.claim_ref.is_none() && !self.meta().is_deleting()
    }

    pub fn is_bound_to(&self, claim: &Claim) -> bool {
        self.spec.claim_ref.as_ref().is_some_and(|held| held.uid == claim.meta().uid)
    }

    pub fn is_kept_for(&self, claim: &Key) -> bool {
        self.spec.claim_ref.as_ref().is_some_and(|held| held.uid.is_empty() && held.key() == *claim)
    }

    pub fn reaches(&self, node: &NodeTraits) -> bool {
        self.spec.node_affinity.required.as_ref().is_none_or(|required| required.matches(node))
    }

    pub fn is_local_path(&self) -> bool {
        *self.spec.csi.driver == *LOCAL_PATH_PROVISIONER
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Class {
    pub metadata: Metadata,
    pub provisioner: Box<str>,
    pub reclaim_policy: Box<str>,
    volume_binding_mode: Box<str>,
}

impl Class {
    pub fn binds_at_first_use(&self) -> bool {
        &*self.volume_binding_mode == "WaitForFirstConsumer"
    }
}

/// A pod, as far as it holds claims. One that has none takes no memory beyond its key.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(from = "StoredPod")]
pub struct User {
    /// Empty until it is placed.
    pub node: Box<str>,
    pub claims: Box<[Box<str>]>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredPod {
    metadata: PodMetadata,
    spec: PodSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodMetadata {
    name: Box<str>,
    deletion_grace_period_seconds: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    node_name: Box<str>,
    volumes: Vec<PodVolume>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodVolume {
    name: Box<str>,
    persistent_volume_claim: Option<ClaimSource>,
    ephemeral: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimSource {
    claim_name: Box<str>,
}

pub fn ephemeral_claim_name(pod: &str, volume: &str) -> String {
    format!("{pod}-{volume}")
}

impl From<StoredPod> for User {
    fn from(StoredPod { metadata, spec }: StoredPod) -> Self {
        // A pod that is deleted in the foreground waits for the claims that it owns, so they cannot wait for it.
        let has_stopped = metadata.deletion_grace_period_seconds == Some(0);
        let claim_of = |volume: PodVolume| match volume.ephemeral {
            Some(_) => (!has_stopped).then(|| ephemeral_claim_name(&metadata.name, &volume.name).into()),
            None => Some(volume.persistent_volume_claim?.claim_name),
        };
        let claims: Box<[_]> = spec.volumes.into_iter().filter_map(claim_of).collect();
        if claims.is_empty() { Self::default() } else { Self { node: spec.node_name, claims } }
    }
}
