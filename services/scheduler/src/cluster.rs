//! The nodes with what is taken of each, and the choice among them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use muster_objects::Resources;
use muster_objects::resources::{CPU, MEMORY, PODS};

use crate::filters::{Trial, explain};
use crate::node::Node;
use crate::pod::{Claim, Demand, Family, HostPort};

/// The most fitting nodes compared for one pod, the least loaded first. It matters only to a family that is already on
/// so many, and keeps its pods from each costing a look at every node.
const MAX_COMPARED: usize = 256;
/// Load is counted in millionths.
const FULL: i128 = 1_000_000;

/// What the pods of one node take.
#[derive(Debug, Default, PartialEq)]
pub struct Usage {
    pub requests: Resources,
    pub ports: Vec<HostPort>,
    pub lost_pods: usize,
    families: HashMap<Family, usize>,
}

/// Pods may be seen before their node, or outlast it.
#[derive(Debug, Default, PartialEq)]
struct Host {
    node: Option<Arc<Node>>,
    usage: Usage,
}

impl Host {
    fn trial<'a>(&'a self, demand: &'a Demand) -> Option<Trial<'a>> {
        Some(Trial { demand, node: self.node.as_ref()?, usage: &self.usage })
    }

    /// The sum of the shares taken. Pods are among them, so that those without requests spread too.
    fn load(&self) -> i128 {
        let Some(node) = &self.node else { return i128::MAX };
        let share = |name| self.usage.requests.get(name).saturating_mul(FULL) / node.allocatable.get(name).max(1);
        [CPU, MEMORY, PODS].into_iter().map(|name| share(name).clamp(0, FULL)).sum()
    }
}

#[derive(Debug, Default)]
pub struct Cluster {
    by_load: BTreeMap<(i128, Arc<str>), Box<Host>>,
    loads: HashMap<Arc<str>, i128>,
    revision: u64,
}

impl Cluster {
    /// Rises with every change.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn set_node(&mut self, name: &Arc<str>, node: Option<Arc<Node>>) {
        self.edit(name, |host| host.node = node);
    }

    pub fn add(&mut self, claim: &Claim) {
        self.edit(&claim.node, |Host { usage, .. }| {
            usage.requests.add(&claim.footprint.requests);
            usage.lost_pods += usize::from(claim.is_lost);
            usage.ports.extend_from_slice(&claim.footprint.ports);
            if let Some(family) = claim.family {
                *usage.families.entry(family).or_default() += 1;
            }
        });
    }

    pub fn remove(&mut self, claim: &Claim) {
        self.edit(&claim.node, |Host { usage, .. }| {
            usage.requests.subtract(&claim.footprint.requests);
            usage.lost_pods = usage.lost_pods.saturating_sub(usize::from(claim.is_lost));
            for port in &claim.footprint.ports {
                if let Some(index) = usage.ports.iter().position(|taken| taken == port) {
                    usage.ports.swap_remove(index);
                }
            }
            if let Some(family) = claim.family {
                match usage.families.get_mut(&family) {
                    Some(count @ 2..) => *count -= 1,
                    _ => drop(usage.families.remove(&family)),
                }
            }
        });
    }

    /// A test of whether a demand fits one of these nodes.
    pub fn fits_any(&self, names: impl Iterator<Item = Arc<str>>) -> impl Fn(&Demand) -> bool {
        let hosts: Vec<_> = names.filter_map(|name| self.by_load.get(&(*self.loads.get(&name)?, name))).collect();
        move |demand| hosts.iter().any(|host| host.trial(demand).is_some_and(Trial::fits))
    }

    /// Of the nodes that fit: the least discouraged by taints, then with the fewest of the family, then least loaded.
    pub fn choose(&self, demand: &Demand, family: Option<Family>) -> Option<Arc<str>> {
        let trials = self.by_load.iter().filter_map(|((_, name), host)| Some((name, host.trial(demand)?)));
        let mut best = None;
        for (name, Trial { node, usage, .. }) in trials.filter(|(_, trial)| trial.fits()).take(MAX_COMPARED) {
            let discouraging = node.taints.iter().filter(|it| !demand.tolerates(&it.key, &it.value, &it.effect));
            let siblings = family.and_then(|family| usage.families.get(&family).copied()).unwrap_or(0);
            let penalty = (discouraging.count(), siblings);
            if best.is_none_or(|(least, _)| penalty < least) {
                best = Some((penalty, name));
            }
            if penalty == (0, 0) {
                break;
            }
        }
        best.map(|(_, name)| name.clone())
    }

    pub fn explain(&self, demand: &Demand) -> String {
        explain(self.by_load.values().filter_map(|host| host.trial(demand)))
    }

    fn edit(&mut self, name: &Arc<str>, change: impl FnOnce(&mut Host)) {
        self.revision += 1;
        let known = self.loads.remove(name).and_then(|load| self.by_load.remove(&(load, name.clone())));
        let mut host = known.unwrap_or_default();
        change(&mut host);
        if *host != Host::default() {
            let load = host.load();
            self.loads.insert(name.clone(), load);
            self.by_load.insert((load, name.clone()), host);
        }
    }
}
