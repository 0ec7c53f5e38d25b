//! A listed machine, and the writes that make its Node match it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use muster_control::writes;
use muster_objects::names::check_label_value;
use muster_objects::well_known::{KUBELET_ADDRESS_ANNOTATION, NODES, PROVIDER_ANNOTATION};
use muster_proto::v1::{Preconditions, Target, Write};
use serde_json::{Map, json};

use super::machine::{Address, Machine, preferred_ip};
use super::planner::Policy;
use super::view::{EXPECTED_ANNOTATION, Node, Voice};

pub struct Entry {
    pub machine: Machine,
    /// The last answer for the machine's host. It outlasts lookups that fail.
    pub resolved: Vec<IpAddr>,
    pub refusals: u32,
    pub register_at: Duration,
}

impl Entry {
    fn addresses(&self) -> Vec<Address> {
        self.resolved.iter().copied().map(Address::internal).chain(self.machine.addresses.iter().cloned()).collect()
    }

    fn kubelet(&self, policy: &Policy) -> Option<SocketAddr> {
        Some(SocketAddr::new(
            preferred_ip(&self.addresses())?,
            self.machine.kubelet_port.unwrap_or(policy.kubelet_port),
        ))
    }

    fn capacity<'a>(&'a self, policy: &Policy) -> BTreeMap<&'a str, String> {
        let given = self.machine.capacity.iter().map(|(resource, amount)| (resource.as_str(), *amount));
        let amounts = policy.capacity.into_iter().chain(given);
        amounts.map(|(resource, amount)| (resource, amount.rounded_to_millis().to_string())).collect()
    }

    pub fn creation(&self, name: &str, policy: &Policy) -> Write {
        let (source, capacity) = (policy.source(), self.capacity(policy));
        let mut metadata = json!({"name": name, "annotations": {PROVIDER_ANNOTATION: source}});
        if let Some(kubelet) = self.kubelet(policy) {
            for annotation in [KUBELET_ADDRESS_ANNOTATION, EXPECTED_ANNOTATION] {
                metadata["annotations"][annotation] = json!(kubelet);
            }
        }
        if check_label_value(name).is_ok() {
            metadata["labels"] = json!({"kubernetes.io/hostname": name});
        }
        let spec = match &self.machine.id {
            Some(id) if id.contains("://") => json!({"providerID": id}),
            Some(id) => json!({"providerID": format!("{source}://{id}")}),
            None => json!({}),
        };
        let status = json!({"capacity": capacity, "allocatable": capacity, "addresses": shown(self.addresses(), name)});
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": status});
        writes::create(NODES, "", &node)
    }

    /// Moves the probes to a new address. A kubelet restores the address that it announced, so that one is left alone,
    /// as is one that answers.
    pub fn redirection(&self, name: &str, node: &Node, policy: &Policy) -> Option<Write> {
        let wanted = self.kubelet(policy)?;
        let annotations = match node.kubelet {
            Some(_) if node.expected == Some(wanted) => return None,
            Some(_) if node.kubelet != node.expected => json!({EXPECTED_ANNOTATION: wanted}),
            Some(_) if node.voice == Voice::Answering => return None,
            _ => json!({EXPECTED_ANNOTATION: wanted, KUBELET_ADDRESS_ANNOTATION: wanted}),
        };
        let metadata =
            json!({"uid": node.uid, "resourceVersion": node.version.to_string(), "annotations": annotations});
        Some(writes::merge_patch(Target::new(NODES, "", name), &json!({"metadata": metadata})))
    }

    pub fn status_update(&self, name: &str, node: &Node, policy: &Policy) -> Option<Write> {
        let mut fields = Map::new();
        let addresses = self.addresses_for(node).map(|addresses| shown(addresses, name));
        if let Some(addresses) = addresses.filter(|addresses| *addresses != node.addresses) {
            fields.insert("addresses".into(), json!(addresses));
        }
        let capacity = self.capacity(policy);
        let differs = capacity.iter().any(|(resource, amount)| node.capacity.get(resource) != Some(amount));
        if differs && node.voice == Voice::NeverHeard {
            let mut amounts: BTreeMap<_, _> = node.capacity.iter().collect();
            amounts.extend(capacity.iter().map(|(resource, amount)| (*resource, amount.as_str())));
            fields.extend(["capacity", "allocatable"].map(|list| (list.into(), json!(amounts))));
        }
        (!fields.is_empty()).then(|| writes::set_status(Target::new(NODES, "", name), unchanged(node), &fields, &[]))
    }

    /// None keeps the stored ones. Pods are routed by these, so the kubelet's own address stands in for a name that
    /// has never resolved, or that resolves to loopback, as a machine's own name often does.
    fn addresses_for(&self, node: &Node) -> Option<Vec<Address>> {
        let mut addresses = self.addresses();
        let announced = node.kubelet.filter(|_| node.kubelet != node.expected).map(|kubelet| kubelet.ip());
        match (preferred_ip(&addresses), announced) {
            (Some(given), Some(own)) if given.is_loopback() && !own.is_loopback() => {
                addresses.retain(|each| each.ip().is_none_or(|ip| !ip.is_loopback()));
                addresses.insert(0, Address::internal(own));
            }
            (Some(_), _) => {}
            (None, Some(own)) if node.expected.is_none() => addresses.insert(0, Address::internal(own)),
            (None, _) => return None,
        }
        Some(addresses)
    }
}

/// Each address once, and a host name among them.
fn shown(addresses: Vec<Address>, name: &str) -> Vec<Address> {
    let hostname = (!addresses.iter().any(Address::is_hostname)).then(|| Address::hostname(name));
    let mut shown = Vec::new();
    for address in addresses.into_iter().chain(hostname) {
        if !shown.contains(&address) {
            shown.push(address);
        }
    }
    shown
}

pub fn unchanged(node: &Node) -> Preconditions {
    Preconditions { resource_version: node.version, ..Preconditions::uid(&node.uid) }
}
