//! What the proxy keeps of Services, EndpointSlices and Nodes. Addresses are parsed here, and whatever is not IPv4 is
//! left out, so that nothing past this point has to treat a user's text as an address.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};

use jiff::Timestamp;
use muster_objects::Labels;
use muster_objects::network::{Ipv4Net, parse_range};
use muster_objects::well_known::{PROXY_ADDRESS_ANNOTATION, SERVICE_NAME_LABEL, SIMULATED_ANNOTATION};
use serde::{Deserialize, Serialize};

/// Hands a Service to some other proxy.
const PROXY_NAME_LABEL: &str = "service.kubernetes.io/service-proxy-name";
const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;
const MAX_AFFINITY_SECONDS: u32 = 86_400;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    pub fn number(self) -> u8 {
        match self {
            Self::Tcp => 6,
            Self::Udp => 17,
            Self::Sctp => 132,
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        })
    }
}

/// A port of a Service or of a slice. Zero stands for none.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub name: Box<str>,
    pub protocol: Protocol,
    #[serde(deserialize_with = "port_number")]
    pub port: u16,
    #[serde(deserialize_with = "port_number")]
    pub node_port: u16,
}

/// The API lets a slice hold any 32-bit number as a port.
fn port_number<'de, D: serde::Deserializer<'de>>(input: D) -> Result<u16, D::Error> {
    Ok(Option::<i64>::deserialize(input)?.and_then(|number| number.try_into().ok()).unwrap_or(0))
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Service {
    pub created: Timestamp,
    /// None for a headless Service and an ExternalName.
    pub cluster_ip: Option<Ipv4Addr>,
    pub external_name: Option<Box<str>>,
    pub ports: Box<[Port]>,
    pub external_ips: Box<[Ipv4Addr]>,
    pub balancer_ips: Box<[Ipv4Addr]>,
    /// Who may use `balancer_ips`, if not everybody.
    pub source_ranges: Option<Box<[Ipv4Net]>>,
    pub affinity_seconds: Option<u32>,
    pub is_internally_local: bool,
    pub is_externally_local: bool,
    pub has_other_proxy: bool,
}

impl Service {
    /// From the API's form. Its own serialized form is the checkpoint's.
    pub fn read(json: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice::<stored::Service>(json).map(Self::from)
    }
}

impl From<stored::Service> for Service {
    fn from(stored::Service { metadata, spec, status }: stored::Service) -> Self {
        let ingress = status.load_balancer.ingress.iter().filter(|each| each.ip_mode != "Proxy");
        let ranges = &spec.load_balancer_source_ranges;
        let timeout = spec.session_affinity_config.client_ip.timeout_seconds.unwrap_or(DEFAULT_AFFINITY_SECONDS);
        Self {
            created: metadata.creation_timestamp,
            cluster_ip: routable(&spec.cluster_ip).filter(|_| spec.kind != "ExternalName"),
            external_name: (spec.kind == "ExternalName").then_some(spec.external_name),
            ports: spec.ports,
            external_ips: spec.external_ips.iter().filter_map(|text| routable(text)).collect(),
            balancer_ips: ingress.filter(|_| spec.kind == "LoadBalancer").filter_map(|it| routable(&it.ip)).collect(),
            source_ranges: (!ranges.is_empty())
                .then(|| ranges.iter().filter_map(|text| text.trim().parse().ok()).collect()),
            affinity_seconds: (spec.session_affinity == "ClientIP").then_some(timeout.clamp(1, MAX_AFFINITY_SECONDS)),
            is_internally_local: spec.internal_traffic_policy == "Local",
            is_externally_local: spec.external_traffic_policy == "Local",
            has_other_proxy: metadata.labels.get(PROXY_NAME_LABEL).is_some(),
        }
    }
}

fn routable(text: &str) -> Option<Ipv4Addr> {
    text.parse().ok().filter(|address: &Ipv4Addr| !address.is_unspecified())
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    pub service: Option<Box<str>>,
    pub ports: Box<[Port]>,
    pub endpoints: Box<[Endpoint]>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: Ipv4Addr,
    pub hostname: Option<Box<str>>,
    pub node: Box<str>,
    pub is_ready: bool,
    /// It is terminating, and still serves.
    pub is_draining: bool,
    #[serde(default)]
    pub is_terminating: bool,
    #[serde(default)]
    pub pod: PodId,
}

/// Tells apart the few pods that share an address, in less room than a UID.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PodId(u32);

impl PodId {
    pub fn of(uid: &str) -> Self {
        Self(uid.bytes().fold(0, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into())))
    }
}

impl Slice {
    /// From the API's form. Its own serialized form is the checkpoint's.
    pub fn read(json: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice::<stored::Slice>(json).map(Self::from)
    }
}

impl From<stored::Slice> for Slice {
    fn from(slice: stored::Slice) -> Self {
        let endpoints = slice.endpoints.into_iter().flatten().filter_map(|endpoint| {
            let stored::Conditions { ready, serving, terminating } = endpoint.conditions;
            Some(Endpoint {
                address: routable(endpoint.addresses.first()?).filter(|_| slice.address_type == "IPv4")?,
                hostname: endpoint.hostname,
                node: endpoint.node_name,
                is_ready: ready.unwrap_or(true),
                is_draining: serving.unwrap_or(true) && terminating.unwrap_or(false),
                is_terminating: terminating.unwrap_or(false),
                pod: PodId::of(&endpoint.target_ref.uid),
            })
        });
        Self {
            service: slice.metadata.labels.get(SERVICE_NAME_LABEL).map(Into::into),
            ports: slice.ports.unwrap_or_default(),
            endpoints: endpoints.collect(),
        }
    }
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(from = "stored::Node")]
pub struct Node {
    pub range: Option<Ipv4Net>,
    /// The internal ones come first.
    pub addresses: Box<[Ipv4Addr]>,
    pub is_simulated: bool,
    /// Its proxy's gRPC server, while the node is Ready.
    pub ready_proxy: Option<SocketAddr>,
}

impl From<stored::Node> for Node {
    fn from(node: stored::Node) -> Self {
        let of_kind = |kind| node.status.addresses.iter().filter(move |each| each.kind == kind);
        let addresses = of_kind("InternalIP").chain(of_kind("ExternalIP")).filter_map(|each| routable(&each.address));
        let is_ready = node.status.conditions.iter().any(|each| each.kind == "Ready" && each.status == "True");
        let proxy = node.metadata.annotations.get(PROXY_ADDRESS_ANNOTATION).and_then(|text| text.parse().ok());
        Self {
            ready_proxy: proxy.filter(|_| is_ready),
            addresses: addresses.collect(),
            range: parse_range(&node.spec.pod_cidr).ok(),
            is_simulated: node.metadata.annotations.get(SIMULATED_ANNOTATION) == Some("true"),
        }
    }
}

/// The same objects as the API spells them.
mod stored {
    use super::{Deserialize, Labels, Port, Timestamp};

    macro_rules! views {
        ($($name:ident { $($(#[$attribute:meta])* $field:ident: $kind:ty),* $(,)? })*) => {$(
            #[derive(Default, Deserialize)]
            #[serde(default, rename_all = "camelCase")]
            pub struct $name { $($(#[$attribute])* pub $field: $kind),* }
        )*};
    }

    views! {
        Metadata { creation_timestamp: Timestamp, labels: Labels }

        Service { metadata: Metadata, spec: ServiceSpec, status: ServiceStatus }
        ServiceSpec {
            #[serde(rename = "type")] kind: String,
            #[serde(rename = "clusterIP")] cluster_ip: String,
            #[serde(rename = "externalIPs")] external_ips: Vec<String>,
            external_name: Box<str>,
            ports: Box<[Port]>,
            load_balancer_source_ranges: Vec<String>,
            session_affinity: String,
            session_affinity_config: Affinity,
            internal_traffic_policy: String,
            external_traffic_policy: String,
        }
        Affinity { #[serde(rename = "clientIP")] client_ip: ClientIp }
        ClientIp { timeout_seconds: Option<u32> }
        ServiceStatus { load_balancer: Balancer }
        Balancer { ingress: Vec<Ingress> }
        Ingress { ip: String, ip_mode: String }

        Slice { metadata: Metadata, address_type: String, ports: Option<Box<[Port]>>, endpoints: Option<Vec<Endpoint>> }
        Endpoint {
            addresses: Vec<String>,
            conditions: Conditions,
            hostname: Option<Box<str>>,
            node_name: Box<str>,
            target_ref: Target,
        }
        Target { uid: String }
        Conditions { ready: Option<bool>, serving: Option<bool>, terminating: Option<bool> }

        Node { metadata: NodeMetadata, spec: NodeSpec, status: NodeStatus }
        NodeMetadata { annotations: Labels }
        NodeSpec { #[serde(rename = "podCIDR")] pod_cidr: String }
        NodeStatus { addresses: Vec<NodeAddress>, conditions: Vec<NodeCondition> }
        NodeCondition { #[serde(rename = "type")] kind: String, status: String }
        NodeAddress { #[serde(rename = "type")] kind: String, address: String }
    }
}
