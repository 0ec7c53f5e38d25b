//! What the node controller needs to know of a stored node and of a pod.

mod pod;

use std::net::SocketAddr;

use muster_objects::well_known::{KUBELET_ADDRESS_ANNOTATION, NOT_READY_TAINT, PROVIDER_ANNOTATION, UNREACHABLE_TAINT};
use muster_objects::{Condition, Labels};
use serde::{Deserialize, Serialize};

pub use self::pod::Pod;

pub const READY: &str = "Ready";
pub const NO_SCHEDULE: &str = "NoSchedule";
pub const NO_EXECUTE: &str = "NoExecute";
/// The node controller sets and removes these, whoever wrote them.
const HEALTH_TAINTS: [&str; 2] = [UNREACHABLE_TAINT, NOT_READY_TAINT];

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
    pub taints: Box<[Taint]>,
    pub is_cordoned: bool,
    /// Its addresses come from a provider, and not from its kubelet.
    pub is_provided: bool,
}

impl Node {
    pub fn is_tainted_unreachable(&self) -> bool {
        self.taints.iter().any(|taint| &*taint.key == UNREACHABLE_TAINT && &*taint.effect == NO_EXECUTE)
    }

    /// The NoExecute taints that users set.
    pub fn evicting_taints(&self) -> impl Iterator<Item = &Taint> {
        self.taints.iter().filter(|taint| &*taint.effect == NO_EXECUTE && !HEALTH_TAINTS.contains(&&*taint.key))
    }
}

/// The parts of a node's status that its kubelet reports.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub capacity: Labels,
    pub allocatable: Labels,
    pub addresses: Vec<Address>,
    /// `nodeInfo`, without its empty fields.
    pub system: Labels,
    /// Those of [`crate::pressure`].
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Address {
    pub r#type: String,
    pub address: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Taint {
    pub key: Box<str>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub value: Box<str>,
    pub effect: Box<str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_added: Option<Box<str>>,
}

impl Taint {
    pub fn says_the_same(&self, other: &Self) -> bool {
        (&self.key, &self.value, &self.effect) == (&other.key, &other.value, &other.effect)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredNode {
    metadata: NodeMeta,
    spec: NodeSpec,
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    unschedulable: bool,
    taints: Box<[Taint]>,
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
    fn from(StoredNode { metadata, spec, status }: StoredNode) -> Self {
        let texts = status.node_info.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_str()?)));
        Self {
            uid: metadata.uid,
            version: metadata.resource_version.parse().unwrap_or(0),
            kubelet: metadata.annotations.get(KUBELET_ADDRESS_ANNOTATION).and_then(|address| address.parse().ok()),
            shown_port: status.daemon_endpoints["kubeletEndpoint"]["Port"]
                .as_u64()
                .and_then(|port| port.try_into().ok()),
            ready: Condition::find(&status.conditions, READY).cloned(),
            taints: spec.taints,
            is_cordoned: spec.unschedulable,
            is_provided: metadata.annotations.get(PROVIDER_ANNOTATION).is_some(),
            facts: Facts {
                capacity: status.capacity,
                allocatable: status.allocatable,
                addresses: status.addresses,
                system: texts.filter(|(_, text)| !text.is_empty()).collect(),
                conditions: status.conditions.into_iter().filter(|it| crate::pressure::is_kubelets(&it.kind)).collect(),
            },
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
