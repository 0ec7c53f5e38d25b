//! Whether a pod fits a node, and if not, why. A new rule is one function and one entry of [`FILTERS`].

use std::collections::BTreeMap;
use std::fmt;

use muster_objects::error::shortened;
use muster_objects::resources::PODS;
use muster_objects::well_known::UNREACHABLE_TAINT;

use crate::cluster::Usage;
use crate::node::Node;
use crate::pod::Demand;

/// Tolerating it lets a pod onto a cordoned node.
const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";
/// Nodes may have as many different taints as there are nodes.
const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refusal<'a> {
    NotReady,
    Lost,
    Cordoned,
    Tainted { key: &'a str, value: &'a str },
    NotSelected,
    PortTaken,
    Insufficient(&'a str),
}

impl fmt::Display for Refusal<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NotReady => out.write_str("node(s) were not ready"),
            Self::Lost => out.write_str("node(s) were lost"),
            Self::Cordoned => out.write_str("node(s) were unschedulable"),
            Self::Tainted { key, value } => write!(out, "node(s) had untolerated taint {{{key}: {value}}}"),
            Self::NotSelected => out.write_str("node(s) didn't match Pod's node affinity/selector"),
            Self::PortTaken => out.write_str("node(s) didn't have free ports for the requested pod ports"),
            Self::Insufficient(PODS) => out.write_str("Too many pods"),
            Self::Insufficient(resource) => write!(out, "Insufficient {resource}"),
        }
    }
}

/// A pod on a node, as it would be.
#[derive(Clone, Copy)]
pub struct Trial<'a> {
    pub demand: &'a Demand,
    pub node: &'a Node,
    pub usage: &'a Usage,
}

/// As in Kubernetes, a node's reason is that of the first filter to refuse it. Resources come last.
const FILTERS: &[fn(Trial<'_>) -> Option<Refusal<'_>>] = &[readiness, loss, cordon, taints, node_selector, host_ports];

fn readiness(trial: Trial<'_>) -> Option<Refusal<'_>> {
    (!trial.node.ready).then_some(Refusal::NotReady)
}

/// No toleration helps a spare. The marks on pods count too, since news of the node may come later than they do.
fn loss(Trial { demand, node, usage }: Trial<'_>) -> Option<Refusal<'_>> {
    let is_lost = || usage.lost_pods > 0 || node.taints.iter().any(|taint| &*taint.key == UNREACHABLE_TAINT);
    (demand.is_spare && is_lost()).then_some(Refusal::Lost)
}

fn cordon(Trial { demand, node, .. }: Trial<'_>) -> Option<Refusal<'_>> {
    (node.cordoned && !demand.tolerates(CORDON_TAINT, "", "NoSchedule")).then_some(Refusal::Cordoned)
}

fn taints(Trial { demand, node, .. }: Trial<'_>) -> Option<Refusal<'_>> {
    let mut repelling = node.taints.iter().filter(|taint| !taint.only_discourages());
    let taint = repelling.find(|taint| !demand.tolerates(&taint.key, &taint.value, &taint.effect))?;
    Some(Refusal::Tainted { key: &taint.key, value: &taint.value })
}

fn node_selector(Trial { demand, node, .. }: Trial<'_>) -> Option<Refusal<'_>> {
    (!node.labels.includes(&demand.node_selector)).then_some(Refusal::NotSelected)
}

fn host_ports(Trial { demand, usage, .. }: Trial<'_>) -> Option<Refusal<'_>> {
    let clash = demand.footprint.ports.iter().any(|port| usage.ports.iter().any(|taken| taken.clashes_with(port)));
    clash.then_some(Refusal::PortTaken)
}

impl<'a> Trial<'a> {
    pub fn fits(self) -> bool {
        self.refusals().next().is_none()
    }

    fn refusals(self) -> impl Iterator<Item = Refusal<'a>> {
        let first = FILTERS.iter().find_map(|filter| filter(self));
        let requests = &self.demand.footprint.requests;
        let shortfalls = first.is_none().then(|| requests.shortfalls(&self.node.allocatable, &self.usage.requests));
        first.into_iter().chain(shortfalls.into_iter().flatten().map(Refusal::Insufficient))
    }
}

/// Why a pod fits none of the nodes, given its trial on each.
pub fn explain<'a>(trials: impl Iterator<Item = Trial<'a>>) -> String {
    let (mut nodes, mut counts) = (0, BTreeMap::<Refusal<'a>, usize>::new());
    for trial in trials {
        nodes += 1;
        trial.refusals().for_each(|refusal| *counts.entry(refusal).or_default() += 1);
    }
    if nodes == 0 {
        return "no nodes available to schedule pods".into();
    }
    let mut reasons: Vec<_> = counts.iter().map(|(refusal, count)| format!("{count} {refusal}")).collect();
    reasons.sort();
    shortened(format!("0/{nodes} nodes are available: {}.", reasons.join(", ")), MAX_MESSAGE_BYTES)
}
