//! Where a Service should lead: to its pods, to the API, or wherever Endpoints written by hand say.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::{Ipv4Addr, SocketAddrV4};

use muster_objects::Key;
use muster_objects::well_known::API_PORT_NAME;

use super::view::{
    Address, Backend, Conditions, Endpoint, Endpoints, Host, Port, Reference, Service, ServicePort, Subset, TargetPort,
};

/// Kubernetes' names, by which other tools know whose a slice is.
pub const SLICE_MANAGER_LABEL: &str = "endpointslice.kubernetes.io/managed-by";
pub const SELECTED: &str = "endpointslice-controller.k8s.io";
pub const MIRRORED: &str = "endpointslicemirroring-controller.k8s.io";

/// As in Kubernetes, an Endpoints object lists no more. The slices list all.
const MAX_LISTED: usize = 1000;

/// Endpoints by their ports, which differ where pods give one name to different numbers.
pub type Groups = BTreeMap<Box<[Port]>, Vec<Endpoint>>;

/// `stored` are the endpoints in the Service's slices.
pub fn of_pods<'a>(
    name: &str,
    service: &Service,
    pods: &[(&Key, &Backend)],
    stored: impl Iterator<Item = &'a Endpoint>,
) -> Groups {
    let (mut groups, held) = (Groups::new(), last_endpoints(service, pods, stored));
    for (key, pod) in pods {
        let ports = service.spec.ports.iter().filter_map(|port| resolve(port, pod)).collect();
        let conditions = held.get(&*pod.uid).copied().filter(|_| pod.is_silent() && !pod.is_deleting);
        let conditions = conditions.unwrap_or_else(|| conditions_of(service, pod));
        let (namespace, uid) = ((*key.namespace).into(), pod.uid.clone());
        let host = Host {
            hostname: pod.hostname.clone().filter(|_| pod.subdomain.as_deref() == Some(name)),
            node_name: pod.node.clone(),
            target_ref: Some(Reference { kind: "Pod".into(), namespace, name: (*key.name).into(), uid }),
        };
        groups.entry(ports).or_default().push(endpoint(pod.address, conditions, host));
    }
    groups
}

fn conditions_of(service: &Service, pod: &Backend) -> Conditions {
    let is_published = service.spec.publish_not_ready_addresses && !pod.is_silent();
    Conditions {
        ready: is_published || (pod.is_ready && !pod.is_deleting),
        serving: pod.is_ready,
        terminating: pod.is_deleting,
    }
}

/// By pod UID, the ready endpoints, if a lost pod's may stay because no other pod is ready: it may still be serving.
/// The slices are the only record of which were ready, so this outlasts the controller.
fn last_endpoints<'a>(
    service: &Service,
    pods: &[(&Key, &Backend)],
    stored: impl Iterator<Item = &'a Endpoint>,
) -> HashMap<&'a str, Conditions> {
    let lost_nodes: HashSet<_> = pods.iter().filter(|(_, pod)| pod.is_silent()).map(|(_, pod)| &pod.node).collect();
    let ports = &service.spec.ports;
    let takes_over = |pod: &Backend| {
        // A node's pods are marked one by one, and an unmarked one beside a marked one is about to follow.
        (pod.is_lost || !lost_nodes.contains(&pod.node))
            && conditions_of(service, pod).ready
            && (ports.is_empty() || ports.iter().any(|port| resolve(port, pod).is_some()))
    };
    if lost_nodes.is_empty() || pods.iter().any(|(_, pod)| takes_over(pod)) {
        return HashMap::new();
    }
    let ready = stored.filter(|endpoint| endpoint.conditions.ready);
    ready.filter_map(|endpoint| Some((&*endpoint.host.target_ref.as_ref()?.uid, endpoint.conditions))).collect()
}

fn resolve(ServicePort { port, target_port }: &ServicePort, pod: &Backend) -> Option<Port> {
    let number = match target_port {
        TargetPort::Number(number) => *number,
        TargetPort::Name(name) => {
            pod.named_ports.iter().find(|own| own.name == *name && own.protocol == port.protocol)?.container_port
        }
    };
    Some(Port { port: number, ..port.clone() })
}

pub fn of_api(gateways: &BTreeSet<SocketAddrV4>) -> Groups {
    let mut groups = Groups::new();
    for api in gateways {
        let port = Port { name: API_PORT_NAME.into(), port: api.port(), protocol: "TCP".into(), app_protocol: None };
        groups.entry([port].into()).or_default().push(endpoint(*api.ip(), steady(true), Host::default()));
    }
    groups
}

pub fn of_endpoints(endpoints: &Endpoints) -> Groups {
    let mut groups = Groups::new();
    for subset in &endpoints.subsets {
        // A slice takes each name once.
        let by_name: BTreeMap<_, _> = subset.ports.iter().rev().map(|port| (&port.name, port)).collect();
        let group = groups.entry(by_name.into_values().cloned().collect()).or_default();
        for (addresses, ready) in [(&subset.addresses, true), (&subset.not_ready_addresses, false)] {
            let mirror = |it: &Address| Some(endpoint(it.ip.parse().ok()?, steady(ready), it.host.clone()));
            group.extend(addresses.iter().filter_map(mirror));
        }
    }
    groups
}

fn steady(ready: bool) -> Conditions {
    Conditions { ready, serving: ready, terminating: false }
}

fn endpoint(address: Ipv4Addr, conditions: Conditions, host: Host) -> Endpoint {
    Endpoint { addresses: [address.to_string().into()].into(), conditions, host }
}

/// The same in the older form, and whether some had to be left out. Ready addresses get the room first.
pub fn subsets(groups: &Groups, service: &Service) -> (Box<[Subset]>, bool) {
    let groups = || groups.iter().filter(|(ports, _)| !ports.is_empty() || service.spec.ports.is_empty());
    let (mut room, mut is_truncated) = (MAX_LISTED, false);
    let mut list = |wanted: fn(Conditions) -> bool| -> Vec<Box<[Address]>> {
        let of_group = |(_, endpoints): (_, &Vec<Endpoint>)| {
            let mut matching = endpoints.iter().filter(|endpoint| wanted(endpoint.conditions));
            let address = |it: &Endpoint| Address { ip: it.addresses.concat().into(), host: it.host.clone() };
            let listed: Box<[_]> = matching.by_ref().take(room).map(address).collect();
            room -= listed.len();
            is_truncated |= matching.next().is_some();
            listed
        };
        groups().map(of_group).collect()
    };
    let lists = list(|it| it.ready).into_iter().zip(list(|it| !it.ready && !it.terminating));
    let subsets = groups()
        .zip(lists)
        .map(|((ports, _), (addresses, not_ready_addresses))| Subset {
            addresses,
            not_ready_addresses,
            ports: ports.clone(),
        })
        .filter(|subset| !subset.addresses.is_empty() || !subset.not_ready_addresses.is_empty());
    (subsets.collect(), is_truncated)
}
