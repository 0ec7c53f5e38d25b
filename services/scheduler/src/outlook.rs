//! What one waiting pod faces: the counts that its rules, and those of placed pods, turn on.

use muster_objects::placement::NodeTraits;

use crate::census::Tally;
use crate::cluster::Cluster;
use crate::hosts::Host;
use crate::pod::{Claim, Demand};
use crate::rules::{Rule, Term, Wish};
use crate::volumes::Need;

/// A count that must come out right in the node's domain.
pub struct Check<'a> {
    pub test: Test,
    pub term: &'a Term,
    pub tally: &'a Tally,
    /// Whether the term selects the waiting pod itself.
    pub selects_itself: bool,
}

/// In the order in which Kubernetes reports them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Test {
    /// `least` is the count of the emptiest domain.
    Spread {
        max_skew: i64,
        least: i64,
    },
    Near,
    Apart,
    /// By the anti-affinity of placed pods.
    Repelled,
}

/// A count that makes a node better, or with a negative weight worse.
pub struct Pull<'a> {
    pub term: &'a Term,
    pub tally: &'a Tally,
    pub weight: i64,
}

/// A count that should be low.
pub struct Crowd<'a> {
    pub term: &'a Term,
    pub tally: &'a Tally,
    pub least: i64,
}

pub struct Outlook<'a> {
    pub cluster: &'a Cluster,
    pub demand: &'a Demand,
    pub needs: Vec<Need<'a>>,
    pub checks: Vec<Check<'a>>,
    pub pulls: Vec<Pull<'a>>,
    pub crowds: Vec<Crowd<'a>>,
}

impl<'a> Outlook<'a> {
    /// Without volumes and the rules between pods. A node that it refuses is refused in full too.
    pub fn local(cluster: &'a Cluster, demand: &'a Demand) -> Self {
        Self { cluster, demand, needs: Vec::new(), checks: Vec::new(), pulls: Vec::new(), crowds: Vec::new() }
    }

    /// The cluster must be prepared for the demand.
    pub fn full(cluster: &'a Cluster, demand: &'a Demand, needs: Vec<Need<'a>>) -> Self {
        let (census, mut outlook) = (cluster.census(), Self { needs, ..Self::local(cluster, demand) });
        for Rule { wish, term } in &demand.profile.rules {
            let Some(tally) = census.selected_by(term) else { continue };
            let least = |min_domains: i32| {
                let domains = census.domain_count(term).seen_by(demand.is_spare);
                let (occupied, least) =
                    tally.counts(demand.is_spare).fold((0, i64::MAX), |(n, least), count| (n + 1, least.min(count)));
                if occupied < domains.max(1) || domains < min_domains.into() { 0 } else { least }
            };
            let selects_itself = term.selects(&demand.profile, &census.namespaces);
            let check = |test| Check { test, term, tally, selects_itself };
            match *wish {
                Wish::Near => outlook.checks.push(check(Test::Near)),
                Wish::Apart => outlook.checks.push(check(Test::Apart)),
                Wish::Spread { max_skew, min_domains } => {
                    outlook.checks.push(check(Test::Spread { max_skew: max_skew.into(), least: least(min_domains) }));
                }
                Wish::Prefer(weight) => outlook.pulls.push(Pull { term, tally, weight: weight.into() }),
                Wish::SpreadIfPossible => outlook.crowds.push(Crowd { term, tally, least: least(0) }),
            }
        }
        for entry in census.selecting(&demand.profile) {
            let term = &*entry.term;
            if !entry.repelling.is_empty() {
                outlook.checks.push(Check {
                    test: Test::Repelled,
                    term,
                    tally: &entry.repelling,
                    selects_itself: true,
                });
            }
            if !entry.drawing.is_empty() {
                outlook.pulls.push(Pull { term, tally: &entry.drawing, weight: 1 });
            }
        }
        outlook.checks.sort_by_key(|check| check.test);
        outlook
    }

    /// The hosts worth a look, the least loaded first: just one for a pod that names its node.
    pub fn hosts(&self) -> impl Iterator<Item = &'a Host> + use<'a> {
        let (hosts, pin) = (self.cluster.hosts(), self.demand.nodes.pinned_node());
        let all = pin.is_none().then(|| hosts.iter());
        pin.and_then(|name| hosts.get(name)).into_iter().chain(all.into_iter().flatten())
    }

    /// The count in the node's domain, or `None` if the node lacks the label.
    pub fn count(&self, term: &Term, tally: &Tally, node: &NodeTraits) -> Option<i64> {
        Some(tally.get(node.labels.get(&term.topology_key)?, self.demand.is_spare))
    }

    /// What a pod on this node adds to a check's count.
    pub fn share(&self, check: &Check, pod: &Claim, node: &NodeTraits) -> i64 {
        let holds = |rule: &&Rule| rule.wish == Wish::Apart && *rule.term == *check.term;
        match check.test {
            _ if check.term.domain_of(node).is_none() => 0,
            Test::Repelled => pod.profile.rules.iter().filter(holds).count() as i64,
            _ => self.cluster.census().counts(check.term, pod).into(),
        }
    }
}
