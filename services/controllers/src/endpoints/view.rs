//! What the endpoints controller needs of each kind. The parts that it writes also serialize.

use std::net::Ipv4Addr;

use muster_objects::network::check_endpoint_address;
use muster_objects::pod::{Phase, endpoint_address};
use muster_objects::well_known::NODE_LOST_CONDITION;
use muster_objects::{Labels, Meta};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

type Text = Box<str>;

pub const OVER_CAPACITY_ANNOTATION: &str = "endpoints.kubernetes.io/over-capacity";
/// Nodes with this label are left out of a LoadBalancer's addresses.
const NOT_BALANCED_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Service {
    pub metadata: Meta,
    pub spec: ServiceSpec,
    pub status: ServiceStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    r#type: Text,
    #[serde(rename = "clusterIP")]
    cluster_ip: Text,
    selector: Labels,
    load_balancer_class: Option<IgnoredAny>,
    pub ports: Box<[ServicePort]>,
    pub publish_not_ready_addresses: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServicePort {
    #[serde(flatten)]
    pub port: Port,
    pub target_port: TargetPort,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum TargetPort {
    Number(u16),
    Name(Text),
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceStatus {
    pub load_balancer: LoadBalancer,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LoadBalancer {
    pub ingress: Box<[Ingress]>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Ingress {
    pub ip: Text,
    pub ip_mode: Text,
}

impl Service {
    pub fn selector(&self) -> Option<&Labels> {
        Some(&self.spec.selector).filter(|selector| !selector.is_empty() && !self.is_alias())
    }

    pub fn is_alias(&self) -> bool {
        &*self.spec.r#type == "ExternalName"
    }

    pub fn is_headless(&self) -> bool {
        &*self.spec.cluster_ip == "None"
    }

    /// One with a class belongs to another controller.
    pub fn is_balanced_here(&self) -> bool {
        &*self.spec.r#type == "LoadBalancer" && self.spec.load_balancer_class.is_none()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub name: Text,
    pub port: u16,
    pub protocol: Text,
    pub app_protocol: Option<Text>,
}

/// What both kinds say of an address.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Host {
    pub hostname: Option<Text>,
    pub node_name: Option<Text>,
    pub target_ref: Option<Reference>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reference {
    pub kind: Text,
    pub namespace: Text,
    pub name: Text,
    pub uid: Text,
}

#[derive(Deserialize)]
#[serde(from = "StoredEndpoints")]
pub struct Endpoints {
    pub metadata: Meta,
    pub subsets: Box<[Subset]>,
    pub is_truncated: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredEndpoints {
    metadata: Annotated,
    subsets: Box<[Subset]>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotated {
    annotations: Labels,
    #[serde(flatten)]
    rest: Meta,
}

impl From<StoredEndpoints> for Endpoints {
    fn from(StoredEndpoints { metadata, subsets }: StoredEndpoints) -> Self {
        let is_truncated = metadata.annotations.get(OVER_CAPACITY_ANNOTATION).is_some();
        Self { metadata: metadata.rest, subsets, is_truncated }
    }
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Subset {
    pub addresses: Box<[Address]>,
    pub not_ready_addresses: Box<[Address]>,
    pub ports: Box<[Port]>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub ip: Text,
    #[serde(flatten)]
    pub host: Host,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Slice {
    pub metadata: Meta,
    pub address_type: Text,
    pub ports: Box<[Port]>,
    pub endpoints: Box<[Endpoint]>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Endpoint {
    pub addresses: Box<[Text]>,
    pub conditions: Conditions,
    #[serde(flatten)]
    pub host: Host,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Conditions {
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
}

/// Empty for a pod that cannot be an endpoint: one that has finished, or has no address that a Service may lead to.
#[derive(PartialEq, Deserialize)]
#[serde(from = "StoredPod")]
pub struct Pod(pub Option<Box<Backend>>);

#[derive(PartialEq)]
pub struct Backend {
    pub uid: Text,
    pub labels: Labels,
    pub address: Ipv4Addr,
    pub node: Option<Text>,
    pub hostname: Option<Text>,
    pub subdomain: Option<Text>,
    pub named_ports: Box<[ContainerPort]>,
    pub is_ready: bool,
    pub is_deleting: bool,
    pub is_lost: bool,
}

impl Backend {
    /// A lost pod that is Ready has been heard from since.
    pub fn is_silent(&self) -> bool {
        self.is_lost && !self.is_ready
    }
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerPort {
    pub name: Text,
    pub protocol: Text,
    pub container_port: u16,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredPod {
    metadata: Metadata,
    spec: PodSpec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    uid: Text,
    labels: Labels,
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    node_name: Option<Text>,
    hostname: Option<Text>,
    subdomain: Option<Text>,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    ports: Vec<ContainerPort>,
    /// Only a sidecar has one.
    restart_policy: Option<IgnoredAny>,
}

/// A pod's or a node's.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: Phase,
    #[serde(rename = "podIP")]
    pod_ip: Text,
    addresses: Vec<NodeAddress>,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: Text,
    status: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeAddress {
    r#type: Text,
    address: Text,
}

impl Status {
    fn is_ready(&self) -> bool {
        self.holds("Ready")
    }

    fn holds(&self, kind: &str) -> bool {
        self.conditions.iter().any(|condition| (&*condition.r#type, &*condition.status) == (kind, "True"))
    }
}

fn usable(address: &str) -> Option<Ipv4Addr> {
    address.parse().ok().filter(|address: &Ipv4Addr| check_endpoint_address((*address).into()).is_ok())
}

impl From<StoredPod> for Pod {
    fn from(StoredPod { metadata, spec, status }: StoredPod) -> Self {
        let address = endpoint_address(status.phase, &status.pod_ip).ok();
        Self(address.map(|address| {
            let sidecars = spec.init_containers.into_iter().filter(|container| container.restart_policy.is_some());
            let ports = spec.containers.into_iter().chain(sidecars).flat_map(|container| container.ports);
            Box::new(Backend {
                uid: metadata.uid,
                labels: metadata.labels,
                address,
                node: spec.node_name,
                hostname: spec.hostname,
                subdomain: spec.subdomain,
                named_ports: ports.filter(|port| !port.name.is_empty()).collect(),
                is_ready: status.is_ready(),
                is_lost: status.holds(NODE_LOST_CONDITION),
                is_deleting: metadata.deletion_timestamp.is_some(),
            })
        }))
    }
}

/// The address at which it serves LoadBalancers, if it does.
#[derive(PartialEq, Deserialize)]
#[serde(from = "StoredNode")]
pub struct Node(pub Option<Ipv4Addr>);

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredNode {
    metadata: Metadata,
    status: Status,
}

impl From<StoredNode> for Node {
    fn from(StoredNode { metadata, status }: StoredNode) -> Self {
        let of_type = |wanted: &str| {
            status.addresses.iter().filter(|each| &*each.r#type == wanted).find_map(|each| usable(&each.address))
        };
        let serves = status.is_ready() && metadata.labels.get(NOT_BALANCED_LABEL).is_none();
        Self(of_type("ExternalIP").or_else(|| of_type("InternalIP")).filter(|_| serves))
    }
}
