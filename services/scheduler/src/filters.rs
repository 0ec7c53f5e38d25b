//! Whether a pod fits a node, and if not, why.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::ControlFlow::{self, Break, Continue};

use muster_objects::placement::{CORDON_TAINT, NO_SCHEDULE};
use muster_objects::well_known::NOT_READY_TAINT;

use crate::hosts::Host;
use crate::node::Node;
use crate::outlook::{Check, Outlook, Test};
use crate::pod::{Claim, Footprint, Profile};
use crate::refusal::{Refusal, summary};
use crate::rules::Wish;
use crate::volumes::{Place, unmet};

/// A pod on a node, as it would be.
pub struct Trial<'a> {
    outlook: &'a Outlook<'a>,
    pub host: &'a Host,
    pub node: &'a Node,
    taken: Cow<'a, Footprint>,
    /// How much each check's count falls without the pods that have been taken off. Empty while none has.
    relief: Vec<i64>,
}

impl<'a> Trial<'a> {
    pub fn new(outlook: &'a Outlook<'a>, host: &'a Host) -> Option<Self> {
        let node = host.node.as_deref()?;
        let mut trial = Self { outlook, host, node, taken: Cow::Borrowed(&host.taken), relief: Vec::new() };
        for rival in trial.rivals() {
            trial.taken.to_mut().add(&rival.footprint);
        }
        Some(trial)
    }

    pub fn take_off(&mut self, pod: &Claim) {
        self.taken.to_mut().subtract(&pod.profile.footprint);
        self.relieve(pod, 1);
    }

    pub fn put_back(&mut self, pod: &Claim) {
        self.taken.to_mut().add(&pod.profile.footprint);
        self.relieve(pod, -1);
    }

    pub fn fits(&self) -> bool {
        self.first_refusal().is_none()
    }

    pub fn first_refusal(&self) -> Option<Refusal<'a>> {
        self.judge(Break).break_value()
    }

    pub fn refusals(&self) -> Vec<Refusal<'a>> {
        let mut all = Vec::new();
        let _: ControlFlow<()> = self.judge(|refusal| {
            all.push(refusal);
            Continue(())
        });
        all
    }

    /// Reports each refusal, in Kubernetes' order, until told to stop.
    fn judge<B>(&self, mut report: impl FnMut(Refusal<'a>) -> ControlFlow<B>) -> ControlFlow<B> {
        let (demand, node, outlook) = (self.outlook.demand, self.node, self.outlook);
        let (rules, footprint) = (&demand.nodes, &demand.profile.footprint);
        // No toleration helps a spare, which is of use only if it starts now.
        if !node.ready && (demand.is_spare || !rules.tolerates(NOT_READY_TAINT, "", NO_SCHEDULE)) {
            report(Refusal::NotReady)?;
        }
        if demand.is_spare && self.host.is_lost() {
            report(Refusal::Lost)?;
        }
        if node.cordoned && !rules.tolerates(CORDON_TAINT, "", NO_SCHEDULE) {
            report(Refusal::Cordoned)?;
        }
        for taint in rules.untolerated(&node.traits).filter(|taint| !taint.only_discourages()) {
            report(Refusal::Tainted(taint))?;
        }
        if !rules.selects(&node.traits) {
            report(Refusal::NotSelected)?;
        }
        for port in footprint.ports.iter().filter(|port| self.taken.ports.iter().any(|it| it.clashes_with(port))) {
            report(Refusal::PortTaken(port))?;
        }
        for (resource, wanted) in footprint.requests.iter() {
            let (taken, allocatable) = (self.taken.requests.get(resource), node.allocatable.get(resource));
            if wanted > allocatable - taken {
                report(Refusal::Insufficient { resource, wanted, taken, allocatable })?;
            }
        }
        for need in unmet(&outlook.needs, &node.traits) {
            let (claim, is_open) = (&*need.claim.name, !matches!(need.place, Place::Bound(_)));
            report(if is_open { Refusal::NoVolume { claim } } else { Refusal::VolumeElsewhere { claim } })?;
        }
        for (index, check) in outlook.checks.iter().enumerate() {
            self.failure(index, check).map_or(Continue(()), &mut report)?;
        }
        for rival in self.rivals() {
            if let Some(key) = self.keeps_away(&demand.profile, rival) {
                report(Refusal::NotApart { key, pods: 1 })?;
            } else if let Some(key) = self.keeps_away(rival, &demand.profile) {
                report(Refusal::Repelled { key, pods: 1 })?;
            }
        }
        Continue(())
    }

    fn failure(&self, index: usize, check: &Check<'a>) -> Option<Refusal<'a>> {
        let key = &*check.term.topology_key;
        let count = self.outlook.count(check.term, check.tally, &self.node.traits).map(|all| all - self.relief(index));
        match (check.test, count) {
            (Test::Spread { .. }, None) => Some(Refusal::Unlabelled { key }),
            (Test::Spread { max_skew, least }, Some(count)) => {
                let skew = count + i64::from(check.selects_itself) - least.min(count);
                (skew > max_skew).then_some(Refusal::Skewed { key, skew, max_skew })
            }
            (Test::Near, None) => Some(Refusal::NotNear { key }),
            (Test::Near, Some(0)) if !self.is_first_of_its_kind() => Some(Refusal::NotNear { key }),
            (Test::Apart, Some(pods @ 1..)) => Some(Refusal::NotApart { key, pods }),
            (Test::Repelled, Some(pods @ 1..)) => Some(Refusal::Repelled { key, pods }),
            _ => None,
        }
    }

    /// Pods that want to be near each other could never start, unless the first may go anywhere.
    fn is_first_of_its_kind(&self) -> bool {
        let mut near = self.outlook.checks.iter().enumerate().filter(|(_, check)| check.test == Test::Near);
        near.all(|(index, check)| {
            check.selects_itself && check.tally.total.seen_by(self.outlook.demand.is_spare) == self.relief(index)
        })
    }

    /// The other pods for which room is being made here, unless this one outranks them.
    fn rivals(&self) -> impl Iterator<Item = &'a Profile> + use<'a> {
        let demand = self.outlook.demand;
        let mut is_among_them = demand.nominated.as_ref() == Some(&self.host.name);
        let others = self.host.nominees.iter().filter(move |nominee| {
            let is_itself = is_among_them && **nominee == demand.profile;
            is_among_them &= !is_itself;
            !is_itself && nominee.priority >= demand.profile.priority
        });
        others.map(|nominee| &**nominee)
    }

    /// The topology key of a required anti-affinity by which the two could not share this node.
    fn keeps_away(&self, pod: &'a Profile, other: &Profile) -> Option<&'a str> {
        let namespaces = &self.outlook.cluster.census().namespaces;
        let mut terms = pod.rules.iter().filter(|rule| rule.wish == Wish::Apart).map(|rule| &*rule.term);
        let term = terms.find(|term| term.selects(other, namespaces) && term.domain_of(&self.node.traits).is_some());
        term.map(|term| &*term.topology_key)
    }

    fn relief(&self, index: usize) -> i64 {
        self.relief.get(index).copied().unwrap_or(0)
    }

    fn relieve(&mut self, pod: &Claim, sign: i64) {
        self.relief.resize(self.outlook.checks.len(), 0);
        for (relief, check) in self.relief.iter_mut().zip(&self.outlook.checks) {
            *relief += sign * self.outlook.share(check, pod, &self.node.traits);
        }
    }
}

/// Why a pod fits no node. As in Kubernetes, a node gives its first reason, or each resource that it is short of.
pub fn verdict(outlook: &Outlook) -> String {
    let (nodes, mut reasons) = (outlook.cluster.hosts().node_count(), HashMap::new());
    let mut unnamed = nodes;
    for trial in outlook.hosts().filter_map(|host| Trial::new(outlook, host)) {
        unnamed -= 1;
        let is_shortage = |refusal: &Refusal| matches!(refusal, Refusal::Insufficient { .. });
        let mut all = trial.refusals();
        all.truncate(all.iter().take_while(|refusal| is_shortage(refusal)).count().max(1));
        all.into_iter().for_each(|refusal| *reasons.entry(refusal.reason()).or_default() += 1);
    }
    reasons.insert("node(s) didn't satisfy plugin(s) [NodeAffinity]".into(), unnamed);
    summary(nodes, reasons)
}
