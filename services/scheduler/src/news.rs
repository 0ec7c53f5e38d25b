//! What has changed since the last plan, and which waiting pods that could help.

use std::collections::HashSet;
use std::sync::Arc;

use crate::cluster::Cluster;
use crate::filters::Trial;
use crate::outlook::Outlook;
use crate::pod::{Claim, Demand, Profile};
use crate::rules::{Rule, Wish};

#[derive(Default, PartialEq)]
pub struct News {
    /// Nodes that may have room which they did not have before.
    pub improved: HashSet<Arc<str>>,
    /// Any count may have moved, since a node or a namespace has changed.
    pub has_new_topology: bool,
    pub has_new_storage: bool,
    arrived: HashSet<Arc<Profile>>,
    departed: HashSet<Arc<Profile>>,
}

impl News {
    pub fn arrival(&mut self, pod: &Claim) {
        self.has_new_topology |= pod.is_lost;
        self.arrived.insert(pod.profile.clone());
    }

    pub fn departure(&mut self, pod: &Claim) {
        self.has_new_topology |= pod.is_lost;
        self.has_new_storage |= !pod.profile.volume_claims.is_empty();
        self.improved.insert(pod.node.clone());
        self.departed.insert(pod.profile.clone());
    }

    /// It errs only towards yes.
    pub fn may_help(&self, demand: &Demand, cluster: &Cluster) -> bool {
        let (pod, census) = (&demand.profile, cluster.census());
        let selects = |rule: &Rule, other: &Profile| rule.term.selects(other, &census.namespaces);
        let is_eased = |rule: &Rule| {
            self.has_new_topology
                || self.departed.iter().any(|other| selects(rule, other))
                || (rule.wish != Wish::Apart && self.arrived.iter().any(|other| selects(rule, other)))
        };
        let repels = |rule: &Rule| rule.wish == Wish::Apart && selects(rule, pod);
        (self.has_new_storage && !pod.volume_claims.is_empty())
            || pod.rules.iter().filter(|rule| rule.wish.is_required()).any(is_eased)
            || self.departed.iter().any(|other| other.rules.iter().any(repels))
            || (self.has_new_topology && !census.is_empty())
            || self.has_room_for(demand, cluster)
    }

    fn has_room_for(&self, demand: &Demand, cluster: &Cluster) -> bool {
        let outlook = Outlook::local(cluster, demand);
        let may_preempt = demand.may_preempt && cluster.has_pods_below(demand);
        let is_promising = |name: &Arc<str>| {
            let trial = cluster.hosts().get(name).and_then(|host| Trial::new(&outlook, host));
            trial.is_some_and(|it| it.first_refusal().is_none_or(|it| may_preempt && it.may_yield_to_preemption()))
        };
        // The node on which it waits for its victims may have become useless, and another worth preempting on.
        demand.nominated.as_ref().is_some_and(|name| self.improved.contains(name))
            || match demand.nodes.pinned_node() {
                Some(name) => self.improved.get(name).is_some_and(is_promising),
                None => self.improved.iter().any(is_promising),
            }
    }
}
