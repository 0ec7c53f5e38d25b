//! The nodes with the pods on each, the least loaded first.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use muster_objects::Key;
use muster_objects::resources::{CPU, MEMORY, PODS};
use muster_objects::well_known::UNREACHABLE_TAINT;

use crate::node::Node;
use crate::pod::{Claim, Family, Footprint, Profile};

/// Load is counted in millionths.
const FULL: i128 = 1_000_000;

/// Pods may be seen before their node, or outlast it.
#[derive(Debug, Default)]
pub struct Host {
    pub name: Arc<str>,
    pub node: Option<Arc<Node>>,
    pub residents: Vec<(Key, Claim)>,
    /// Waiting pods that have preempted others here.
    pub nominees: Vec<Arc<Profile>>,
    pub taken: Footprint,
    lost_pods: usize,
    families: HashMap<Family, usize>,
}

impl Host {
    /// The marks on pods count too, since news of the node may come later than they do.
    pub fn is_lost(&self) -> bool {
        let is_tainted = |node: &Arc<Node>| node.traits.taints.iter().any(|taint| &*taint.key == UNREACHABLE_TAINT);
        self.lost_pods > 0 || self.node.as_ref().is_some_and(is_tainted)
    }

    pub fn siblings(&self, family: Option<Family>) -> usize {
        family.and_then(|family| self.families.get(&family).copied()).unwrap_or(0)
    }

    pub fn families(&self) -> impl Iterator<Item = (Family, usize)> {
        self.families.iter().map(|(family, pods)| (*family, *pods))
    }

    pub fn add(&mut self, key: &Key, claim: &Claim) {
        self.taken.add(&claim.profile.footprint);
        self.lost_pods += usize::from(claim.is_lost);
        if let Some(family) = claim.family() {
            *self.families.entry(family).or_default() += 1;
        }
        self.residents.push((key.clone(), claim.clone()));
    }

    pub fn remove(&mut self, key: &Key) {
        let Some(index) = self.residents.iter().position(|(resident, _)| resident == key) else { return };
        let (_, claim) = self.residents.swap_remove(index);
        self.taken.subtract(&claim.profile.footprint);
        self.lost_pods -= usize::from(claim.is_lost);
        if let Some(family) = claim.family() {
            match self.families.get_mut(&family) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.families.remove(&family)),
            }
        }
    }

    /// The sum of the shares taken. Pods are among them, so that those without requests spread too.
    fn load(&self) -> i128 {
        let Some(node) = &self.node else { return i128::MAX };
        let share = |name| self.taken.requests.get(name).saturating_mul(FULL) / node.allocatable.get(name).max(1);
        [CPU, MEMORY, PODS].into_iter().map(|name| share(name).clamp(0, FULL)).sum()
    }
}

#[derive(Debug, Default)]
pub struct Hosts {
    by_load: BTreeMap<(i128, Arc<str>), Box<Host>>,
    loads: HashMap<Arc<str>, i128>,
    node_count: usize,
}

impl Hosts {
    pub fn node_count(&self) -> usize {
        self.node_count
    }

    pub fn get(&self, name: &str) -> Option<&Host> {
        let (name, load) = self.loads.get_key_value(name)?;
        self.by_load.get(&(*load, name.clone())).map(|host| &**host)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Host> {
        self.by_load.values().map(|host| &**host)
    }

    pub fn edit(&mut self, name: &Arc<str>, change: impl FnOnce(&mut Host)) {
        let known = self.loads.remove(name).and_then(|load| self.by_load.remove(&(load, name.clone())));
        let mut host = known.unwrap_or_else(|| Box::new(Host { name: name.clone(), ..Host::default() }));
        self.node_count -= usize::from(host.node.is_some());
        change(&mut host);
        self.node_count += usize::from(host.node.is_some());
        if host.node.is_some() || !host.residents.is_empty() || !host.nominees.is_empty() {
            let load = host.load();
            self.loads.insert(host.name.clone(), load);
            self.by_load.insert((load, host.name.clone()), host);
        }
    }
}
