//! What the node controller needs to know of a stored node and of a pod.

use std::net::SocketAddr;

use muster_objects::well_known::KUBELET_ADDRESS_ANNOTATION;
use muster_objects::{Condition, Labels};
use serde::{Deserialize, Serialize};

pub const READY: &str = "Ready";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "StoredNode")]
pub struct Node {
    pub uid: Box<str>,
    pub version: u64,
    pub kubelet: Option<SocketAddr>,
    /// As `status.daemonEndpoints` shows it.
    pub shown_port: Option<u16>,
    pub ready: Option<Condition>,
    pub facts: Facts,
}

/// The parts of a node's status that its kubelet reports.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub capacity: Labels,
    pub allocatable: Labels,
    pub addresses: Vec<Address>,
    /// `nodeInfo`, without its empty fields.
    pub system: Labels,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Address {
    pub r#type: String,
    pub address: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "StoredPod")]
pub struct Pod {
    pub uid: Box<str>,
    pub version: u64,
    pub node: Option<Box<str>>,
    pub ready: bool,
    /// Set once it is being deleted.
    pub grace_seconds: Option<i64>,
    /// It tolerates an unreachable node without limit.
    pub is_never_evicted: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredNode {
    metadata: NodeMeta,
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeMeta {
    uid: Box<str>,
    resource_version: String,
    annotations: Labels,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeStatus {
    conditions: Vec<Condition>,
    capacity: Labels,
    allocatable: Labels,
    addresses: Vec<Address>,
    daemon_endpoints: serde_json::Value,
    node_info: serde_json::Map<String, serde_json::Value>,
}

impl From<StoredNode> for Node {
    fn from(StoredNode { metadata, status }: StoredNode) -> Self {
        let texts = status.node_info.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_str()?)));
        Self {
            uid: metadata.uid,
            version: metadata.resource_version.parse().unwrap_or(0),
            kubelet: metadata.annotations.get(KUBELET_ADDRESS_ANNOTATION).and_then(|address| address.parse().ok()),
            shown_port: status.daemon_endpoints["kubeletEndpoint"]["Port"]
                .as_u64()
                .and_then(|port| port.try_into().ok()),
            ready: status.conditions.into_iter().find(|condition| condition.kind == READY),
            facts: Facts {
                capacity: status.capacity,
                allocatable: status.allocatable,
                addresses: status.addresses,
                system: texts.filter(|(_, text)| !text.is_empty()).collect(),
            },
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredPod {
    metadata: PodMeta,
    spec: PodSpec,
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodMeta {
    uid: Box<str>,
    resource_version: String,
    deletion_grace_period_seconds: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    node_name: Option<Box<str>>,
    tolerations: Vec<Toleration>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Toleration {
    key: Box<str>,
    value: Box<str>,
    effect: Box<str>,
    toleration_seconds: Option<i64>,
}

impl Toleration {
    fn outlasts_an_unreachable_node(&self) -> bool {
        ["", "node.kubernetes.io/unreachable"].contains(&&*self.key)
            && ["", "NoExecute"].contains(&&*self.effect)
            && self.value.is_empty()
            && self.toleration_seconds.is_none()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodStatus {
    conditions: Vec<PodCondition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodCondition {
    r#type: String,
    status: String,
}

impl From<StoredPod> for Pod {
    fn from(StoredPod { metadata, spec, status }: StoredPod) -> Self {
        Self {
            uid: metadata.uid,
            version: metadata.resource_version.parse().unwrap_or(0),
            is_never_evicted: spec.tolerations.iter().any(Toleration::outlasts_an_unreachable_node),
            node: spec.node_name.filter(|name| !name.is_empty()),
            ready: status.conditions.iter().any(|each| each.r#type == READY && each.status == "True"),
            grace_seconds: metadata.deletion_grace_period_seconds,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_an_ip_address_with_a_port_is_dialled() {
        let dialled = |address: &str| {
            let node = json!({"metadata": {"annotations": {KUBELET_ADDRESS_ANNOTATION: address}}});
            serde_json::from_value::<Node>(node).unwrap().kubelet.is_some()
        };
        assert!(dialled("127.0.0.1:10250") && dialled("[::1]:10250"));
        assert!(!dialled("localhost:10250") && !dialled("127.0.0.1") && !dialled("127.0.0.1:1/path"));
    }
}
