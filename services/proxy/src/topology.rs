//! Where this node stands among the others.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use muster_control::{Cache, Mirror, Store};
use muster_objects::Key;
use muster_objects::network::Ipv4Net;
use muster_objects::well_known::NODES;
use muster_proto::v1::Collection;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::drain::Peers;
use crate::views::Node;

/// This node. Its siblings are the other nodes at its address, which `muster up` runs on one machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub range: Option<Ipv4Net>,
    /// The one that other nodes dial, then any others.
    pub addresses: Vec<Ipv4Addr>,
    pub sibling_ranges: Vec<Ipv4Net>,
    /// No sibling's name comes before its own.
    pub is_eldest: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Topology {
    pub place: Place,
    /// The pod ranges on other machines, with their nodes' names and addresses.
    pub peers: BTreeMap<Ipv4Net, (Arc<str>, Ipv4Addr)>,
}

impl Topology {
    /// None until the node is registered with an address.
    pub fn of(name: &str, nodes: &Cache<Node>) -> Option<Self> {
        let own = nodes.get(&Key::cluster_wide(name))?;
        let address = own.addresses.first()?;
        let addresses = own.addresses.to_vec();
        let mut place = Place { range: own.range, addresses, sibling_ranges: Vec::new(), is_eldest: true };
        let mut peers = BTreeMap::new();
        for (key, node) in nodes.iter().filter(|(key, node)| &*key.name != name && !node.is_simulated) {
            match node.addresses.first() {
                Some(other) if other == address => {
                    place.sibling_ranges.extend(node.range.filter(|range| Some(*range) != own.range));
                    place.is_eldest &= name < &*key.name;
                }
                Some(other) if !other.is_loopback() => {
                    peers.extend(node.range.map(|range| (range, (key.name.clone(), *other))));
                }
                _ => {}
            }
        }
        Some(Self { place, peers })
    }
}

/// Keeps the topology current, for ever. While the Node is deleted its pods may still run, so the last one stands.
pub async fn follow(
    store: &Store,
    name: &str,
    topology: &watch::Sender<Option<Topology>>,
    peers: &watch::Sender<Peers>,
) -> anyhow::Result<()> {
    let mut nodes = Mirror::<Node>::new(store, Collection::all(NODES));
    loop {
        let changes = nodes.changed().await;
        peers.send_modify(|peers| {
            for change in changes.iter().filter(|change| &*change.key.name != name) {
                match change.new.as_ref().and_then(|node| node.ready_proxy) {
                    Some(address) => peers.insert(change.key.name.clone(), address),
                    None => peers.remove(&change.key.name),
                };
            }
        });
        let is_real = |node: &Option<Arc<Node>>| node.as_ref().is_some_and(|node| !node.is_simulated);
        if changes.iter().any(|it| it.old != it.new && (is_real(&it.old) || is_real(&it.new)))
            && let Some(new) = Topology::of(name, &nodes)
            && topology.borrow().as_ref() != Some(&new)
        {
            topology.send_replace(Some(new));
        }
    }
}

#[cfg(test)]
mod tests {
    use muster_control::Update;
    use serde_json::json;

    use super::*;

    #[test]
    fn only_real_nodes_on_other_machines_are_peers() {
        let all =
            [("a", "10.0.0.1", "no"), ("b", "10.0.0.1", "no"), ("c", "10.0.0.2", "no"), ("d", "10.0.0.3", "true")];
        let objects = all.iter().enumerate().map(|(number, (name, address, simulated))| {
            let node = json!({
                "metadata": {"annotations": {"muster.io/simulated": simulated}},
                "spec": {"podCIDR": format!("10.244.{number}.0/24")},
                "status": {"addresses": [{"type": "Hostname", "address": name}, {"type": "InternalIP", "address": address}]},
            });
            (Key::cluster_wide(name), serde_json::from_value(node).unwrap())
        });
        let mut nodes = Cache::default();
        nodes.apply(Update::Listed { objects: objects.collect(), version: 1 });
        let [a, b] = ["a", "b"].map(|name| Topology::of(name, &nodes).unwrap());
        assert_eq!(a.peers.values().map(|(name, _)| &**name).collect::<Vec<_>>(), ["c"]);
        assert_eq!(a.place.sibling_ranges, ["10.244.1.0/24".parse().unwrap()]);
        assert!(a.place.is_eldest && !b.place.is_eldest);
        assert_eq!(Topology::of("unknown", &nodes), None);
    }
}
