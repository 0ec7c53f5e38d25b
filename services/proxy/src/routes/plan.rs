//! Decides how each other node's pods are reached. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use muster_objects::network::{Ipv4Net, first_address, overlap};

use crate::topology::Topology;

pub type Mac = [u8; 6];

/// An address of this machine, with its network's prefix.
pub struct Attachment {
    pub interface: String,
    pub network: Ipv4Net,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Path {
    Direct { node: Ipv4Addr, interface: String },
    Tunnel { node: Ipv4Addr, mac: Mac },
}

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub paths: BTreeMap<Ipv4Net, Path>,
    /// That of this machine's end of the tunnel.
    pub mac: Mac,
    pub problems: BTreeSet<String>,
}

/// Every node can work out every other's, so none has to be published. Nodes that share a machine share that of their
/// lowest range.
pub fn mac_of(range: Ipv4Net) -> Mac {
    let [a, b, c, d] = range.network().octets();
    // The first byte says that it is locally administered.
    [0x02, b'm', a, b, c, d]
}

pub fn plan(cluster: Ipv4Net, own: Ipv4Net, Topology { place, peers }: &Topology, machine: &[Attachment]) -> Plan {
    let here = || place.sibling_ranges.iter().copied().chain([own]);
    let mut plan = Plan { mac: mac_of(here().min().unwrap_or(own)), ..Plan::default() };
    let is_bridge =
        |network: Ipv4Net| here().any(|range| network.trunc() == range && network.addr() == first_address(range));
    let foreign: Vec<_> = machine.iter().filter(|it| overlap(it.network, cluster) && !is_bridge(it.network)).collect();
    plan.problems.extend(foreign.iter().map(|Attachment { interface, network }| {
        let network = network.trunc();
        format!("the cluster's pod range {cluster} overlaps {network} on {interface}: choose another --cluster-cidr")
    }));
    if !cluster.contains(&own) {
        plan.problems.insert(format!("this node's pod range {own} is outside --cluster-cidr {cluster}"));
    }
    let segments: Vec<_> = machine.iter().filter(|it| place.addresses.first() == Some(&it.network.addr())).collect();
    let mut lowest = BTreeMap::new();
    for (&range, (name, node)) in peers {
        let mac = *lowest.entry(*node).or_insert_with(|| mac_of(range));
        let taken = here().chain(foreign.iter().map(|it| it.network.trunc())).find(|it| overlap(*it, range));
        if !cluster.contains(&range) {
            plan.problems.insert(format!("no route to node {name:?}: its {range} is outside --cluster-cidr {cluster}"));
        } else if let Some(taken) = taken {
            plan.problems.insert(format!("no route to node {name:?}: its {range} overlaps this machine's {taken}"));
        } else if let Some(segment) = segments.iter().find(|segment| segment.network.contains(node)) {
            plan.paths.insert(range, Path::Direct { node: *node, interface: segment.interface.clone() });
        } else {
            plan.paths.insert(range, Path::Tunnel { node: *node, mac });
        }
    }
    plan
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::Place;

    fn net(text: &str) -> Ipv4Net {
        text.parse().unwrap()
    }

    fn plan_for(peers: &[(&str, &str)], machine: &[(&str, &str)]) -> Plan {
        let (own, addresses) = (net("10.244.0.0/24"), vec![Ipv4Addr::new(192, 0, 2, 1)]);
        let place = Place { range: Some(own), addresses, sibling_ranges: Vec::new(), is_eldest: true };
        let peers = peers.iter().map(|(range, node)| (net(range), ("peer".into(), node.parse().unwrap()))).collect();
        let machine: Vec<_> = machine
            .iter()
            .map(|(name, network)| Attachment { interface: (*name).into(), network: net(network) })
            .collect();
        plan(net("10.244.0.0/16"), own, &Topology { place, peers }, &machine)
    }

    #[test]
    fn a_shared_segment_gets_a_direct_route_and_any_other_machine_one_end_of_the_tunnel() {
        let peers =
            [("10.244.1.0/24", "192.0.2.2"), ("10.244.2.0/24", "198.51.100.2"), ("10.244.3.0/24", "198.51.100.2")];
        let plan = plan_for(&peers, &[("eth0", "192.0.2.1/24"), ("eth1", "198.51.100.1/24"), ("br", "10.244.0.1/24")]);
        let tunnel = Path::Tunnel { node: Ipv4Addr::new(198, 51, 100, 2), mac: [2, b'm', 10, 244, 2, 0] };
        let direct = Path::Direct { node: Ipv4Addr::new(192, 0, 2, 2), interface: "eth0".into() };
        assert_eq!(Vec::from_iter(plan.paths.into_values()), [direct, tunnel.clone(), tunnel]);
        assert_eq!(plan.problems, BTreeSet::new());
    }

    #[test]
    fn a_range_that_would_capture_other_traffic_is_named_and_not_routed() {
        let peers = ["0.0.0.0/1", "10.244.0.128/25", "10.244.7.0/24"].map(|range| (range, "192.0.2.2"));
        let plan = plan_for(&peers, &[("eth0", "192.0.2.1/24"), ("vpn0", "10.244.7.9/24")]);
        assert!(plan.paths.is_empty());
        for words in ["0.0.0.0/1 is outside", "/25 overlaps this machine's 10.244.0.0/24", "10.244.7.0/24 on vpn0"] {
            assert!(plan.problems.iter().any(|problem| problem.contains(words)), "{words}: {:?}", plan.problems);
        }
    }
}
