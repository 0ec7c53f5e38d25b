//! Whether a node has room for a pod, judged from a slim view that is cheap to read for every change.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::Pod;
use muster_objects::pod::{self, ContainerDemand};
use muster_objects::{Labels, Resources};
use serde::Deserialize;

use super::plan::Bar;
use super::spec::PodExt;
use crate::machine::thresholds::Pressure;

pub const EVICTED: &str = "Evicted";
/// Starts the message of an eviction that the pod's own limits are not the cause of.
pub const LOW_ON_RESOURCE: &str = "The node was low on resource";
/// That of `system-cluster-critical`.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;
const MEMORY_PRESSURE_TAINT: &str = "node.kubernetes.io/memory-pressure";

/// Pressure neither evicts such a pod nor keeps it out. Static pods count.
pub fn is_critical(priority: i32, annotations: &Labels) -> bool {
    priority >= CRITICAL_PRIORITY
        || annotations.get("kubernetes.io/config.source").is_some_and(|source| source != "api")
}

/// Memory pressure keeps out only pods that ask for nothing and do not tolerate it. Any other keeps out all.
pub fn objection_under(pressures: &BTreeSet<Pressure>, pod_json: &[u8]) -> Option<Bar> {
    pressures.first()?;
    let pod: Pod = serde_json::from_slice(pod_json).ok()?;
    let annotations = pod.metadata.annotations.iter().flatten().map(|(key, value)| (key.as_str(), value.as_str()));
    let tolerates_memory = pod.spec().tolerations.iter().flatten().any(|toleration| {
        let [key, effect] = [&toleration.key, &toleration.effect].map(|text| text.as_deref().unwrap_or_default());
        ["", MEMORY_PRESSURE_TAINT].contains(&key) && ["", "NoSchedule"].contains(&effect)
    });
    let is_only_memory = pressures.iter().all(|pressure| *pressure == Pressure::Memory);
    let is_welcome = is_critical(pod.spec().priority.unwrap_or(0), &annotations.collect())
        || (is_only_memory && (tolerates_memory || pod.qos_class() != "BestEffort"));
    let names = Vec::from_iter(pressures.iter().map(|pressure| pressure.name())).join(" ");
    let message = format!("Pod was rejected: The node had condition: [{names}]. ");
    (!is_welcome).then(|| Bar::Rejected { reason: EVICTED.into(), message })
}

/// What a pod takes from its node.
#[derive(Debug, Default)]
pub struct Claim {
    resources: Resources,
    ports: Box<[Port]>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Port {
    #[serde(rename = "hostPort")]
    number: i32,
    #[serde(rename = "hostIP")]
    address: Box<str>,
    protocol: Box<str>,
}

impl Port {
    fn clashes_with(&self, other: &Self) -> bool {
        let is_everywhere =
            |port: &Self| port.address.parse::<IpAddr>().ok().is_none_or(|address| address.is_unspecified());
        (self.number, &self.protocol) == (other.number, &other.protocol)
            && (self.address == other.address || is_everywhere(self) || is_everywhere(other))
    }
}

impl Claim {
    pub fn of(pod_json: &[u8]) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Pod<C> {
            spec: Spec<C>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Spec<C> {
            containers: Vec<C>,
            init_containers: Option<Vec<C>>,
            overhead: Option<Resources>,
        }
        #[derive(Deserialize)]
        struct Ports {
            ports: Option<Vec<Port>>,
        }
        let demand = serde_json::from_slice::<Pod<ContainerDemand>>(pod_json)?.spec;
        let listening = serde_json::from_slice::<Pod<Ports>>(pod_json)?.spec;
        let containers = listening.containers.into_iter().chain(listening.init_containers.unwrap_or_default());
        Ok(Self {
            resources: pod::requests(
                &demand.containers,
                &demand.init_containers.unwrap_or_default(),
                &demand.overhead.unwrap_or_default(),
            ),
            ports: containers.flat_map(|each| each.ports.unwrap_or_default()).filter(|port| port.number > 0).collect(),
        })
    }
}

/// The sum of the claims of a node's unfinished pods.
#[derive(Default)]
pub struct Ledger {
    used: Resources,
    ports: Vec<Port>,
}

impl Ledger {
    /// Why a claim does not fit, in Kubernetes' words.
    pub fn objection(&self, claim: &Claim, allocatable: &Resources) -> Option<Bar> {
        // The scheduler counts extended resources. A container whose devices are missing waits for them.
        let short = claim.resources.shortfalls(allocatable, &self.used).find(|name| !name.contains('/'));
        let (reason, why) = if let Some(name) = short {
            let (wanted, used, capacity) = (claim.resources.get(name), self.used.get(name), allocatable.get(name));
            let why = format!(
                "Node didn't have enough resource: {name}, requested: {wanted}, used: {used}, capacity: {capacity}"
            );
            (format!("OutOf{name}"), why)
        } else {
            let port = claim.ports.iter().find(|port| self.ports.iter().any(|taken| taken.clashes_with(port)))?;
            ("NodePorts".into(), format!("Node didn't have free ports for the requested pod ports: {}", port.number))
        };
        Some(Bar::Rejected { reason, message: format!("Pod was rejected: {why}") })
    }

    pub fn take(&mut self, claim: &Claim) {
        self.used.add(&claim.resources);
        self.ports.extend_from_slice(&claim.ports);
    }

    pub fn give_back(&mut self, claim: &Claim) {
        self.used.subtract(&claim.resources);
        for port in &claim.ports {
            if let Some(position) = self.ports.iter().position(|taken| taken == port) {
                self.ports.swap_remove(position);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn claim(container: Value) -> Claim {
        Claim::of(json!({"spec": {"containers": [container]}}).to_string().as_bytes()).unwrap()
    }

    fn reason(ledger: &Ledger, claim: &Claim) -> Option<String> {
        match ledger.objection(claim, &serde_json::from_value(json!({"cpu": "1", "pods": "9"})).unwrap())? {
            Bar::Rejected { reason, .. } => Some(reason),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn room_that_is_given_back_can_be_taken_again() {
        let (mut ledger, most) = (Ledger::default(), claim(json!({"resources": {"requests": {"cpu": "600m"}}})));
        ledger.take(&most);
        assert_eq!(reason(&ledger, &most).unwrap(), "OutOfcpu");
        ledger.give_back(&most);
        assert_eq!(reason(&ledger, &most), None);
    }

    #[test]
    fn an_extended_resource_is_left_to_the_scheduler() {
        assert_eq!(
            reason(&Ledger::default(), &claim(json!({"resources": {"requests": {"example.com/gpu": "1"}}}))),
            None
        );
    }

    #[test]
    fn pressure_keeps_out_the_pods_that_kubernetes_does() {
        let admitted = |spec: Value| {
            let pod = json!({"spec": spec}).to_string();
            Pressure::ALL.map(|pressure| objection_under(&[pressure].into(), pod.as_bytes()).is_none())
        };
        let (plain, asking) = (json!([{"name": "c"}]), json!([{"name": "c", "resources": {"requests": {"cpu": "1"}}}]));
        assert_eq!(admitted(json!({"containers": plain})), [false; 3]);
        assert_eq!(admitted(json!({"containers": asking})), [true, false, false]);
        assert_eq!(
            admitted(json!({"containers": plain, "tolerations": [{"operator": "Exists"}]})),
            [true, false, false]
        );
        assert_eq!(admitted(json!({"containers": plain, "priority": CRITICAL_PRIORITY})), [true; 3]);
    }

    #[test]
    fn a_host_port_clashes_only_on_the_same_protocol_and_address() {
        let port =
            |protocol, address| claim(json!({"ports": [{"hostPort": 80, "protocol": protocol, "hostIP": address}]}));
        let mut ledger = Ledger::default();
        ledger.take(&port("TCP", "127.0.0.1"));
        assert_eq!(reason(&ledger, &port("TCP", "")).unwrap(), "NodePorts");
        assert_eq!(reason(&ledger, &port("UDP", "")), None);
        assert_eq!(reason(&ledger, &port("TCP", "127.0.0.2")), None);
    }
}
