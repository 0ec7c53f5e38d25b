//! What matters here of a stored Node.

use std::net::SocketAddr;

use muster_objects::well_known::{KUBELET_ADDRESS_ANNOTATION, PROVIDER_ANNOTATION, UNREACHABLE_TAINT};
use muster_objects::{Condition, Labels};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::machine::Address;
use crate::liveness::Verdict;
use crate::status::{NEVER_UPDATED, verdict_in};
use crate::views::READY;

/// Where the source last expected the kubelet. A kubelet address that differs is one that the kubelet announced.
pub const EXPECTED_ANNOTATION: &str = "muster.io/provided-kubelet-address";

/// What the probes have found of a kubelet.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Voice {
    #[default]
    NeverHeard,
    /// To the node controller, or to a witness.
    Answering,
    Silent,
}

impl Voice {
    pub fn of(conditions: &[Condition]) -> Self {
        match Condition::find(conditions, READY) {
            Some(ready) if matches!(verdict_in(ready), None | Some(Verdict::Reachable)) => Self::Answering,
            Some(ready) if ready.reason != NEVER_UPDATED => Self::Silent,
            _ => Self::NeverHeard,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Stored")]
pub struct Node {
    pub uid: Box<str>,
    pub version: u64,
    pub is_deleting: bool,
    pub provider: Option<Box<str>>,
    pub kubelet: Option<SocketAddr>,
    pub expected: Option<SocketAddr>,
    pub voice: Voice,
    /// Other nodes cannot reach it either.
    pub is_confirmed_lost: bool,
    pub addresses: Vec<Address>,
    pub capacity: Labels,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    uid: Box<str>,
    resource_version: String,
    deletion_timestamp: Option<IgnoredAny>,
    annotations: Labels,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    taints: Vec<Taint>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Taint {
    key: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
    addresses: Vec<Address>,
    capacity: Labels,
}

impl From<Stored> for Node {
    fn from(Stored { metadata, spec, status }: Stored) -> Self {
        let address = |annotation| metadata.annotations.get(annotation)?.parse().ok();
        Self {
            version: metadata.resource_version.parse().unwrap_or(0),
            is_deleting: metadata.deletion_timestamp.is_some(),
            provider: metadata.annotations.get(PROVIDER_ANNOTATION).map(Into::into),
            kubelet: address(KUBELET_ADDRESS_ANNOTATION),
            expected: address(EXPECTED_ANNOTATION),
            voice: Voice::of(&status.conditions),
            is_confirmed_lost: spec.taints.iter().any(|taint| taint.key == UNREACHABLE_TAINT),
            addresses: status.addresses,
            capacity: status.capacity,
            uid: metadata.uid,
        }
    }
}
