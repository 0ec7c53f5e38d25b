//! Finds the node on which a pod would fit at the least cost to pods of lower priority.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use muster_objects::Key;
use muster_objects::budget::BudgetSpec;
use serde::Deserialize;

use crate::filters::Trial;
use crate::hosts::Host;
use crate::outlook::Outlook;
use crate::pod::Claim;
use crate::refusal::summary;

/// The search ends once so many nodes would do without breaking a budget.
const ENOUGH_CANDIDATES: usize = 100;

/// A slim view of a PodDisruptionBudget.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Budget {
    spec: BudgetSpec,
    status: BudgetStatus,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct BudgetStatus {
    disruptions_allowed: usize,
}

/// The budgets, and the victims that the mirrors do not show yet.
#[derive(Default)]
pub struct Disruptions {
    pub budgets: BTreeMap<Key, Arc<Budget>>,
    spent: HashMap<Key, usize>,
    doomed: HashSet<Key>,
}

pub struct Preemption {
    pub node: Arc<str>,
    /// Empty if the pods in the way are leaving already.
    pub victims: Vec<(Key, Claim)>,
    broken_budgets: usize,
}

impl Preemption {
    fn cost(&self) -> impl Ord + use<> {
        let priorities = || self.victims.iter().map(|(_, victim)| i64::from(victim.profile.priority));
        (self.broken_budgets, priorities().max(), self.victims.len(), priorities().sum::<i64>())
    }
}

impl Disruptions {
    pub fn begin_batch(&mut self) {
        self.spent.clear();
        self.doomed.clear();
    }

    pub fn doom(&mut self, key: &Key, victim: &Claim) {
        for budget in Vec::from_iter(self.covering(victim).map(|(budget, _)| budget.clone())) {
            *self.spent.entry(budget).or_default() += 1;
        }
        self.doomed.insert(key.clone());
    }

    /// The cheapest preemption, or why there is none.
    pub fn search(&self, outlook: &Outlook) -> Result<Preemption, String> {
        let nominated = outlook.demand.nominated.as_ref().and_then(|name| outlook.cluster.hosts().get(name));
        if let Some(under_way) =
            nominated.and_then(|host| self.on(outlook, host).ok()).filter(|it| it.victims.is_empty())
        {
            return Ok(under_way);
        }
        let (nodes, mut reasons, mut candidates) = (outlook.cluster.hosts().node_count(), HashMap::new(), Vec::new());
        let mut harmless = 0;
        for host in outlook.hosts() {
            match self.on(outlook, host) {
                Ok(candidate) => {
                    harmless += usize::from(candidate.broken_budgets == 0);
                    candidates.push(candidate);
                }
                Err(Some(reason)) => *reasons.entry(reason).or_default() += 1,
                Err(None) => {}
            }
            if harmless == ENOUGH_CANDIDATES {
                break;
            }
        }
        candidates.into_iter().min_by_key(Preemption::cost).ok_or_else(|| {
            let others = nodes - reasons.values().sum::<usize>();
            reasons.insert("Preemption is not helpful for scheduling".into(), others);
            summary(nodes, reasons)
        })
    }

    /// Takes every lower pod off the node, and then puts back as many as still leave room, the dearest first.
    fn on(&self, outlook: &Outlook, host: &Host) -> Result<Preemption, Option<Cow<'static, str>>> {
        let mut trial = Trial::new(outlook, host).ok_or(None)?;
        trial.first_refusal().filter(|refusal| refusal.may_yield_to_preemption()).ok_or(None)?;
        let is_lower = |(_, pod): &&(Key, Claim)| pod.profile.priority < outlook.demand.profile.priority;
        let mut lower = Vec::from_iter(host.residents.iter().filter(is_lower));
        if lower.is_empty() {
            return Err(Some("No preemption victims found for incoming pod".into()));
        }
        lower.iter().for_each(|(_, pod)| trial.take_off(pod));
        if let Some(refusal) = trial.first_refusal() {
            return Err(Some(refusal.reason()));
        }
        lower.retain(|(key, pod)| !pod.is_deleting && !self.doomed.contains(key));
        // Sparing small pods first leaves the fewest victims.
        lower.sort_by_key(|(key, pod)| {
            let requests = &pod.profile.footprint.requests;
            (Reverse(pod.profile.priority), requests.cpu_millis, requests.memory, key)
        });
        let mut spent = HashMap::new();
        let (protected, others): (Vec<_>, Vec<_>) = lower.into_iter().partition(|it| self.breaks(&it.1, &mut spent));
        let mut victims = Vec::new();
        for (key, pod) in protected.into_iter().chain(others) {
            trial.put_back(pod);
            if !trial.fits() {
                trial.take_off(pod);
                victims.push((key.clone(), pod.clone()));
            }
        }
        spent.clear();
        let broken_budgets = victims.iter().filter(|(_, pod)| self.breaks(pod, &mut spent)).count();
        Ok(Preemption { node: host.name.clone(), victims, broken_budgets })
    }

    /// Charges a victim to its budgets, and says whether that overdraws one.
    fn breaks<'a>(&'a self, victim: &Claim, spent: &mut HashMap<&'a Key, usize>) -> bool {
        let mut is_overdrawn = false;
        for (key, budget) in self.covering(victim) {
            let spent = spent.entry(key).or_insert_with(|| self.spent.get(key).copied().unwrap_or(0));
            *spent += 1;
            is_overdrawn |= *spent > budget.status.disruptions_allowed;
        }
        is_overdrawn
    }

    fn covering<'a, 'p>(&'a self, pod: &'p Claim) -> impl Iterator<Item = (&'a Key, &'a Arc<Budget>)> + use<'a, 'p> {
        let from = self.budgets.range(Key::new(&pod.profile.namespace, "")..);
        let nearby = from.take_while(|(key, _)| *key.namespace == *pod.profile.namespace);
        nearby.filter(|(_, budget)| budget.spec.covers(&pod.profile.labels))
    }
}
