//! How the pods of each controller lie over nodes and zones, so that replicas spread without being asked to.

use std::collections::HashMap;
use std::hash::Hash;

use crate::hosts::Host;
use crate::node::Node;
use crate::pod::Family;

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

#[derive(Default)]
pub struct Families {
    /// How many nodes have at least so many pods of the family.
    depths: HashMap<(Family, usize), usize>,
    zones: HashMap<Box<str>, Zone>,
}

#[derive(Default)]
struct Zone {
    nodes: usize,
    pods: HashMap<Family, usize>,
}

fn zone_of(node: &Node) -> Option<&str> {
    node.traits.labels.get(ZONE_LABEL)
}

/// Keeps no zeros.
fn adjust<K: Hash + Eq + Copy>(counts: &mut HashMap<K, usize>, key: K, amount: isize) {
    let count = counts.entry(key).or_default();
    *count = count.saturating_add_signed(amount);
    if *count == 0 {
        counts.remove(&key);
    }
}

impl Families {
    pub fn siblings_in_zone(&self, family: Option<Family>, node: &Node) -> usize {
        let count = || self.zones.get(zone_of(node)?)?.pods.get(&family?).copied();
        count().unwrap_or(0)
    }

    /// The fewest of the family that any of so many nodes has, and that any zone has.
    pub fn fewest(&self, family: Option<Family>, nodes: usize) -> (usize, usize) {
        let Some(family) = family else { return (0, 0) };
        let on_a_node = (1..).take_while(|depth| self.depths.get(&(family, *depth)) == Some(&nodes)).count();
        let in_a_zone = self.zones.values().map(|zone| zone.pods.get(&family).copied().unwrap_or(0));
        (on_a_node, in_a_zone.min().unwrap_or(0))
    }

    /// Counts in with 1 a pod that the host has just got, and out with -1 one that it has just lost.
    pub fn count_pod(&mut self, family: Option<Family>, host: &Host, sign: isize) {
        if let Some((family, node)) = family.zip(host.node.as_deref()) {
            self.count_at(family, host.siblings(Some(family)) + usize::from(sign < 0), node, sign);
        }
    }

    /// Counts a node and all its pods in with 1, and out with -1.
    pub fn count_host(&mut self, host: &Host, sign: isize) {
        let Some(node) = &host.node else { return };
        if let Some(name) = zone_of(node) {
            let zone = self.zones.entry(name.into()).or_default();
            zone.nodes = zone.nodes.saturating_add_signed(sign);
            if zone.nodes == 0 {
                self.zones.remove(name);
            }
        }
        for (family, pods) in host.families() {
            (1..=pods).for_each(|depth| self.count_at(family, depth, node, sign));
        }
    }

    fn count_at(&mut self, family: Family, depth: usize, node: &Node, sign: isize) {
        adjust(&mut self.depths, (family, depth), sign);
        if let Some(zone) = zone_of(node).and_then(|name| self.zones.get_mut(name)) {
            adjust(&mut zone.pods, family, sign);
        }
    }
}
