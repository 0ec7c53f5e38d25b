//! Counts of pods for each distinct term and domain, kept up to date pod by pod. It is empty while no pod has a rule.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use muster_control::Index;
use muster_objects::Labels;

use crate::hosts::{Host, Hosts};
use crate::pod::{Claim, Profile};
use crate::rules::{Namespaces, Rule, Scope, Term, Wish};

/// A hash of a label. A collision only costs a needless look.
type Mark = u64;

fn mark(label: (&str, &str)) -> Mark {
    let mut hasher = DefaultHasher::new();
    label.hash(&mut hasher);
    hasher.finish()
}

/// A number as an ordinary pod sees it, and as a spare does, which overlooks lost nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Count([i64; 2]);

impl Count {
    pub fn seen_by(self, is_spare: bool) -> i64 {
        self.0[usize::from(is_spare)]
    }

    fn add(&mut self, amount: i64, is_lost: bool) {
        self.0[0] += amount;
        self.0[1] += if is_lost { 0 } else { amount };
    }
}

#[derive(Debug, Default)]
pub struct Tally {
    /// Without zeros.
    domains: HashMap<Box<str>, Count>,
    pub total: Count,
}

impl Tally {
    pub fn get(&self, domain: &str, is_spare: bool) -> i64 {
        self.domains.get(domain).map_or(0, |count| count.seen_by(is_spare))
    }

    /// The counts that are not zero.
    pub fn counts(&self, is_spare: bool) -> impl Iterator<Item = i64> {
        self.domains.values().map(move |count| count.seen_by(is_spare)).filter(|count| *count != 0)
    }

    pub fn is_empty(&self) -> bool {
        self.domains.is_empty()
    }

    fn add(&mut self, term: &Term, host: &Host, amount: i64) {
        let Some(domain) = host.node.as_ref().and_then(|node| term.domain_of(&node.traits)) else { return };
        let count = self.domains.entry(domain.into()).or_default();
        count.add(amount, host.is_lost());
        if *count == Count::default() {
            self.domains.remove(domain);
        }
        self.total.add(amount, host.is_lost());
    }
}

#[derive(Debug)]
pub struct Entry {
    pub term: Arc<Term>,
    /// The pods that the term selects. They are first counted when a waiting pod has the term.
    pub selected: Option<Tally>,
    /// The pods that have it as a required anti-affinity.
    pub repelling: Tally,
    /// The weights of the pods that have it as another affinity.
    pub drawing: Tally,
    /// The placed pods that have it.
    holders: i64,
    /// A label without which no pod is selected.
    anchor: Option<Mark>,
}

#[derive(Default)]
pub struct Census {
    pub namespaces: Namespaces,
    ids: HashMap<Arc<Term>, u64>,
    entries: HashMap<u64, Entry>,
    next_id: u64,
    /// So that a pod is held only against the terms that could select it.
    by_anchor: Index<Option<Mark>, u64>,
    /// How many pods have each label on each node, so that a new term is held only against pods that it could select.
    bearers: Option<HashMap<Mark, HashMap<Arc<str>, i64>>>,
    domain_counts: HashMap<Arc<Scope>, Count>,
    /// For the topology keys of preferred anti-affinities: how many values each has, if every node has one.
    value_counts: HashMap<Box<str>, Option<usize>>,
    maybe_unheld: HashSet<u64>,
}

impl Census {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether the pod is one of those that the term counts. Spread leaves out pods that are being deleted.
    pub fn counts(&self, term: &Term, pod: &Claim) -> bool {
        counts(term, pod, &self.namespaces)
    }

    /// After [`Self::prepare`].
    pub fn selected_by(&self, term: &Term) -> Option<&Tally> {
        self.entries.get(self.ids.get(term)?)?.selected.as_ref()
    }

    /// After [`Self::prepare`].
    pub fn domain_count(&self, term: &Term) -> Count {
        term.scope.as_ref().and_then(|scope| self.domain_counts.get(scope).copied()).unwrap_or_default()
    }

    /// Whether every node is known to be in one of the tally's domains.
    pub fn is_everywhere(&self, term: &Term, tally: &Tally, is_spare: bool) -> bool {
        let values = self.value_counts.get(&term.topology_key).copied().flatten();
        values.is_some_and(|values| tally.domains.len() == values && tally.counts(is_spare).count() == values)
    }

    /// The terms that select this pod.
    pub fn selecting(&self, pod: &Profile) -> Vec<&Entry> {
        let entries = self.candidates(&pod.labels).into_iter().filter_map(|id| self.entries.get(&id));
        entries.filter(|entry| entry.term.selects(pod, &self.namespaces)).collect()
    }

    /// Counts a pod in with 1, and out with -1. The host must be the same both times.
    pub fn count(&mut self, pod: &Claim, host: &Host, sign: i64) {
        for Rule { wish, term } in &pod.profile.rules {
            let id = self.register(term);
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            match wish {
                Wish::Apart => entry.repelling.add(term, host, sign),
                Wish::Near => entry.drawing.add(term, host, sign),
                Wish::Prefer(weight) => entry.drawing.add(term, host, sign * i64::from(*weight)),
                Wish::Spread { .. } | Wish::SpreadIfPossible => {}
            }
            entry.holders += sign;
            self.maybe_unheld.extend((entry.holders == 0).then_some(id));
        }
        let Some(bearers) = &mut self.bearers else { return };
        count_labels(bearers, pod, host, sign);
        for id in self.candidates(&pod.profile.labels) {
            if let Some(Entry { term, selected: Some(tally), .. }) = self.entries.get_mut(&id)
                && counts(term, pod, &self.namespaces)
            {
                tally.add(term, host, sign);
            }
        }
    }

    /// Makes sure of the counts that a waiting pod's rules need.
    pub fn prepare(&mut self, pod: &Profile, hosts: &Hosts) {
        for Rule { wish, term } in &pod.rules {
            self.bearers.get_or_insert_with(|| {
                let mut bearers = HashMap::new();
                for host in hosts.iter() {
                    host.residents.iter().for_each(|(_, pod)| count_labels(&mut bearers, pod, host, 1));
                }
                bearers
            });
            if let Some(scope) = &term.scope {
                self.domain_counts.entry(scope.clone()).or_insert_with(|| count_domains(scope, hosts));
            }
            if let Wish::Prefer(..0) = wish {
                let key = &term.topology_key;
                self.value_counts.entry(key.clone()).or_insert_with(|| count_values(key, hosts));
            }
            let id = self.register(term);
            let Some(entry) = self.entries.get_mut(&id).filter(|entry| entry.selected.is_none()) else { continue };
            let likely: Vec<_> = match entry.anchor.zip(self.bearers.as_ref()) {
                Some((anchor, all)) => {
                    all.get(&anchor).into_iter().flatten().filter_map(|it| hosts.get(it.0)).collect()
                }
                None => hosts.iter().collect(),
            };
            let tally = entry.selected.insert(Tally::default());
            for host in likely {
                let found = host.residents.iter().filter(|(_, pod)| counts(term, pod, &self.namespaces)).count();
                tally.add(term, host, found as i64);
            }
        }
    }

    /// A node has come, gone or changed.
    pub fn forget_domains(&mut self) {
        self.domain_counts.clear();
        self.value_counts.clear();
    }

    pub fn set_namespace(&mut self, name: &str, labels: Option<Labels>) {
        match labels {
            Some(labels) => self.namespaces.insert(name.into(), labels),
            None => self.namespaces.remove(name),
        };
        let stale = self.entries.values_mut().filter(|entry| entry.term.reads_namespace_labels());
        stale.for_each(|entry| entry.selected = None);
    }

    /// Drops the terms that no placed pod has.
    pub fn tidy(&mut self) {
        for id in std::mem::take(&mut self.maybe_unheld) {
            if self.entries.get(&id).is_some_and(|entry| entry.holders == 0)
                && let Some(entry) = self.entries.remove(&id)
            {
                self.ids.remove(&entry.term);
                self.by_anchor.remove(&entry.anchor, &id);
            }
        }
        if self.domain_counts.len() + self.value_counts.len() > self.entries.len() {
            self.forget_domains();
        }
        self.bearers.take_if(|_| self.entries.is_empty());
    }

    fn candidates(&self, labels: &Labels) -> Vec<u64> {
        if self.is_empty() {
            return Vec::new();
        }
        let anchors = labels.iter().map(|label| Some(mark(label))).chain([None]);
        anchors.flat_map(|anchor| self.by_anchor.get(&anchor)).copied().collect()
    }

    fn register(&mut self, term: &Arc<Term>) -> u64 {
        if let Some(id) = self.ids.get(term) {
            return *id;
        }
        // The rarest label tells terms apart best: an application's name, say, and not its tier.
        let popularity = |anchor: &Mark| {
            let nodes = self.bearers.as_ref().and_then(|all| all.get(anchor)).map_or(0, HashMap::len);
            nodes + self.by_anchor.get(&Some(*anchor)).take(64).count()
        };
        let (id, anchor) = (self.next_id, term.pins().map(mark).min_by_key(popularity));
        let (repelling, drawing) = Default::default();
        self.next_id += 1;
        self.ids.insert(term.clone(), id);
        self.entries.insert(id, Entry { term: term.clone(), selected: None, repelling, drawing, holders: 0, anchor });
        self.by_anchor.insert(anchor, id);
        self.maybe_unheld.insert(id);
        id
    }
}

fn counts(term: &Term, pod: &Claim, namespaces: &Namespaces) -> bool {
    !(pod.is_deleting && term.scope.is_some()) && term.selects(&pod.profile, namespaces)
}

fn count_labels(bearers: &mut HashMap<Mark, HashMap<Arc<str>, i64>>, pod: &Claim, host: &Host, sign: i64) {
    for label in pod.profile.labels.iter().map(mark) {
        let nodes = bearers.entry(label).or_default();
        let count = nodes.entry(host.name.clone()).or_default();
        *count += sign;
        if *count == 0 && nodes.remove(&host.name).is_some() && nodes.is_empty() {
            bearers.remove(&label);
        }
    }
}

fn count_values(key: &str, hosts: &Hosts) -> Option<usize> {
    let values = hosts.iter().filter_map(|host| host.node.as_ref()).map(|node| node.traits.labels.get(key));
    Some(values.collect::<Option<HashSet<_>>>()?.len())
}

/// A domain is lost if all its nodes are.
fn count_domains(scope: &Scope, hosts: &Hosts) -> Count {
    let mut domains = HashMap::new();
    for host in hosts.iter() {
        if let Some(domain) = host.node.as_ref().and_then(|node| scope.domain_of(&node.traits)) {
            *domains.entry(domain).or_insert(true) &= host.is_lost();
        }
    }
    let mut count = Count::default();
    domains.into_values().for_each(|is_lost| count.add(1, is_lost));
    count
}
