//! Pod affinity, anti-affinity and topology spread, reduced to one form: a wish about the count of a term.

use std::collections::HashMap;
use std::sync::Arc;

use muster_objects::placement::{Affinity, NodeAffinity, NodeRules, NodeTraits, Taint};
use muster_objects::{LabelSelector, Labels};
use serde::Deserialize;

use crate::pod::Profile;

/// The labels of each namespace.
pub type Namespaces = HashMap<Box<str>, Labels>;

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    pub wish: Wish,
    pub term: Arc<Term>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Wish {
    Near,
    Apart,
    /// Negative for anti-affinity.
    Prefer(i32),
    Spread {
        max_skew: i32,
        min_domains: i32,
    },
    SpreadIfPossible,
}

impl Wish {
    pub fn is_required(self) -> bool {
        matches!(self, Self::Near | Self::Apart | Self::Spread { .. })
    }
}

/// Some pods, counted for each value of a node label. Such a value is a domain.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Term {
    /// A pod must be in all of them.
    selections: Arc<[Selection]>,
    pub topology_key: Box<str>,
    /// Set for a spread constraint, which counts on some nodes only.
    pub scope: Option<Arc<Scope>>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Selection {
    /// An absent selector selects nothing.
    labels: Option<LabelSelector>,
    namespaces: Vec<Box<str>>,
    namespace_selector: Option<LabelSelector>,
}

/// The nodes whose domains a spread constraint evens out.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Scope {
    topology_key: Box<str>,
    /// Those of all the pod's constraints that are equally binding. A node must have each.
    keys: Vec<Box<str>>,
    nodes: NodeRules,
    honors_taints: bool,
}

impl Term {
    pub fn selects(&self, pod: &Profile, namespaces: &Namespaces) -> bool {
        self.selections.iter().all(|Selection { labels, namespaces: named, namespace_selector }| {
            let by_label = |selector: &LabelSelector| {
                selector.matches(namespaces.get(&pod.namespace).unwrap_or(&Labels::default()))
            };
            labels.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
                && (named.contains(&pod.namespace) || namespace_selector.as_ref().is_some_and(by_label))
        })
    }

    /// The domain in which pods on this node count, if they do.
    pub fn domain_of<'a>(&self, node: &'a NodeTraits) -> Option<&'a str> {
        match &self.scope {
            Some(scope) => scope.domain_of(node),
            None => node.labels.get(&self.topology_key),
        }
    }

    /// Labels that every selected pod has.
    pub fn pins(&self) -> impl Iterator<Item = (&str, &str)> {
        self.selections.iter().filter_map(|selection| selection.labels.as_ref()).flat_map(LabelSelector::pins)
    }

    pub fn reads_namespace_labels(&self) -> bool {
        self.selections.iter().any(|selection| selection.namespace_selector.is_some())
    }
}

impl Scope {
    pub fn domain_of<'a>(&self, node: &'a NodeTraits) -> Option<&'a str> {
        let is_in = self.keys.iter().all(|key| node.labels.get(key).is_some())
            && self.nodes.selects(node)
            && (!self.honors_taints || self.nodes.untolerated(node).all(Taint::only_discourages));
        node.labels.get(&self.topology_key).filter(|_| is_in)
    }
}

/// A slim view of `spec.affinity`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodAffinity {
    pod_affinity: StatedTerms,
    pod_anti_affinity: StatedTerms,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StatedTerms {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Vec<StatedTerm>,
    #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
    preferred: Vec<WeightedTerm>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WeightedTerm {
    weight: i32,
    pod_affinity_term: StatedTerm,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StatedTerm {
    label_selector: Option<LabelSelector>,
    match_label_keys: Vec<Box<str>>,
    mismatch_label_keys: Vec<Box<str>>,
    namespaces: Vec<Box<str>>,
    namespace_selector: Option<LabelSelector>,
    topology_key: Box<str>,
}

impl StatedTerm {
    fn selection(&self, namespace: &str, own: &Labels) -> Selection {
        let mut labels = self.label_selector.clone();
        if let Some(selector) = &mut labels {
            selector.narrow(&self.match_label_keys, "In", own);
            selector.narrow(&self.mismatch_label_keys, "NotIn", own);
        }
        let names_none = self.namespaces.is_empty() && self.namespace_selector.is_none();
        let namespaces = if names_none { vec![namespace.into()] } else { self.namespaces.clone() };
        Selection { labels, namespaces, namespace_selector: self.namespace_selector.clone() }
    }

    fn rule(&self, wish: Wish, selections: Arc<[Selection]>) -> Rule {
        Rule { wish, term: Arc::new(Term { selections, topology_key: self.topology_key.clone(), scope: None }) }
    }
}

impl PodAffinity {
    pub fn rules(&self, namespace: &str, own: &Labels) -> Vec<Rule> {
        let (near, apart) = (&self.pod_affinity, &self.pod_anti_affinity);
        let alone = |term: &StatedTerm, wish| term.rule(wish, [term.selection(namespace, own)].into());
        let mut rules = Vec::from_iter(apart.required.iter().map(|term| alone(term, Wish::Apart)));
        if !near.required.is_empty() {
            // As in Kubernetes, a pod counts for a required affinity only if it meets all the terms.
            let all = Arc::from_iter(near.required.iter().map(|term| term.selection(namespace, own)));
            rules.extend(near.required.iter().map(|term| term.rule(Wish::Near, Arc::clone(&all))));
        }
        for (terms, sign) in [(near, 1), (apart, -1)] {
            let wish = |term: &WeightedTerm| Wish::Prefer(term.weight.saturating_mul(sign));
            rules.extend(terms.preferred.iter().map(|term| alone(&term.pod_affinity_term, wish(term))));
        }
        rules
    }
}

/// An entry of `spec.topologySpreadConstraints`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Constraint {
    max_skew: i32,
    min_domains: i32,
    topology_key: Box<str>,
    when_unsatisfiable: Box<str>,
    label_selector: Option<LabelSelector>,
    match_label_keys: Vec<Box<str>>,
    node_affinity_policy: Box<str>,
    node_taints_policy: Box<str>,
}

impl Constraint {
    pub fn rules(all: &[Self], namespace: &str, own: &Labels, nodes: &NodeRules) -> Vec<Rule> {
        let rule = |constraint: &Self| {
            let Self { max_skew, min_domains, .. } = *constraint;
            let is_binding = &*constraint.when_unsatisfiable != "ScheduleAnyway";
            let mut labels = constraint.label_selector.clone();
            labels.iter_mut().for_each(|selector| selector.narrow(&constraint.match_label_keys, "In", own));
            // As in Kubernetes, a spread with an empty selector counts no pod.
            labels.take_if(|selector| *selector == LabelSelector::default());
            let term = Term {
                selections: [Selection { labels, namespaces: vec![namespace.into()], namespace_selector: None }].into(),
                topology_key: constraint.topology_key.clone(),
                scope: Some(Arc::new(constraint.scope(all, nodes))),
            };
            let wish = if is_binding { Wish::Spread { max_skew, min_domains } } else { Wish::SpreadIfPossible };
            Rule { wish, term: Arc::new(term) }
        };
        all.iter().map(rule).collect()
    }

    fn scope(&self, all: &[Self], pods_own: &NodeRules) -> Scope {
        let (mut nodes, honors_taints) = (NodeRules::default(), &*self.node_taints_policy == "Honor");
        if &*self.node_affinity_policy != "Ignore" {
            let required = pods_own.affinity.node_affinity.required.clone();
            nodes.affinity = Affinity { node_affinity: NodeAffinity { required, preferred: Vec::new() } };
            nodes.node_selector = pods_own.node_selector.clone();
        }
        if honors_taints {
            nodes.tolerations.clone_from(&pods_own.tolerations);
        }
        let peers = all.iter().filter(|other| other.when_unsatisfiable == self.when_unsatisfiable);
        let keys = peers.map(|peer| peer.topology_key.clone()).collect();
        Scope { topology_key: self.topology_key.clone(), keys, nodes, honors_taints }
    }
}
