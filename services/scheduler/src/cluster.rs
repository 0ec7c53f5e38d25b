//! The cluster as the scheduler sees it. Every change goes through here, so that hosts and counts stay in step.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_objects::{Key, Labels};

use crate::census::Census;
use crate::families::Families;
use crate::hosts::{Host, Hosts};
use crate::node::Node;
use crate::pod::{Claim, Demand, Profile};

#[derive(Default)]
pub struct Cluster {
    hosts: Hosts,
    census: Census,
    families: Families,
    /// How many placed pods have each priority.
    priorities: BTreeMap<i32, usize>,
    revision: u64,
}

impl Cluster {
    pub fn hosts(&self) -> &Hosts {
        &self.hosts
    }

    pub fn census(&self) -> &Census {
        &self.census
    }

    pub fn families(&self) -> &Families {
        &self.families
    }

    /// Rises with every change.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn has_pods_below(&self, demand: &Demand) -> bool {
        self.priorities.first_key_value().is_some_and(|(lowest, _)| *lowest < demand.profile.priority)
    }

    pub fn prepare(&mut self, demand: &Demand) {
        self.census.prepare(&demand.profile, &self.hosts);
    }

    pub fn tidy(&mut self) {
        self.census.tidy();
    }

    pub fn set_namespace(&mut self, name: &str, labels: Option<Labels>) {
        self.revision += 1;
        self.census.set_namespace(name, labels);
    }

    pub fn set_node(&mut self, name: &Arc<str>, node: Option<Arc<Node>>) {
        self.recount(name, |host| host.node = node);
    }

    pub fn add(&mut self, key: &Key, claim: &Claim) {
        *self.priorities.entry(claim.profile.priority).or_default() += 1;
        self.move_pod(claim, 1, |host| host.add(key, claim));
    }

    pub fn remove(&mut self, key: &Key, claim: &Claim) {
        match self.priorities.get_mut(&claim.profile.priority) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.priorities.remove(&claim.profile.priority)),
        }
        self.move_pod(claim, -1, |host| host.remove(key));
    }

    pub fn nominate(&mut self, node: &Arc<str>, pod: &Arc<Profile>) {
        self.revision += 1;
        self.hosts.edit(node, |host| host.nominees.push(pod.clone()));
    }

    pub fn withdraw(&mut self, node: &Arc<str>, pod: &Arc<Profile>) {
        self.revision += 1;
        self.hosts.edit(node, |host| {
            if let Some(index) = host.nominees.iter().position(|nominee| nominee == pod) {
                host.nominees.swap_remove(index);
            }
        });
    }

    fn move_pod(&mut self, claim: &Claim, sign: i64, change: impl FnOnce(&mut Host)) {
        if claim.is_lost {
            return self.recount(&claim.node, change);
        }
        self.revision += 1;
        self.hosts.edit(&claim.node, |host| {
            change(host);
            self.census.count(claim, host, sign);
            self.families.count_pod(claim.family(), host, sign as isize);
        });
    }

    /// For a change that may alter how all the host's pods count.
    fn recount(&mut self, name: &Arc<str>, change: impl FnOnce(&mut Host)) {
        self.revision += 1;
        self.census.forget_domains();
        self.hosts.edit(name, |host| {
            host.residents.iter().for_each(|(_, claim)| self.census.count(claim, host, -1));
            self.families.count_host(host, -1);
            change(host);
            self.families.count_host(host, 1);
            host.residents.iter().for_each(|(_, claim)| self.census.count(claim, host, 1));
        });
    }
}
