//! The DaemonSet planner: one pod on each node that suits the template, replaced within the strategy's bounds.

use std::collections::BTreeMap;

use muster_control::Cache;
use muster_objects::placement::{CORDON_TAINT, NO_EXECUTE, NO_SCHEDULE, NodeRules, NodeTraits};
use muster_objects::well_known::{NOT_READY_TAINT, UNREACHABLE_TAINT};
use muster_objects::workload::Bound;
use muster_objects::{Condition, LabelSelector};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::blueprint::Blueprint;
use super::history::{History, Latest, Wish};
use super::kind::{Member, Workload, null_if_empty};
use super::pod::{Pod, REVISION_LABEL};
use super::steps::{Dependents, Steps};
use crate::deployments::template::Template;

const TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";
const TOLERATED: [(&str, &str); 6] = [
    (NOT_READY_TAINT, NO_EXECUTE),
    (UNREACHABLE_TAINT, NO_EXECUTE),
    ("node.kubernetes.io/disk-pressure", NO_SCHEDULE),
    ("node.kubernetes.io/memory-pressure", NO_SCHEDULE),
    ("node.kubernetes.io/pid-pressure", NO_SCHEDULE),
    (CORDON_TAINT, NO_SCHEDULE),
];
const TOLERATED_ON_HOST_NETWORK: (&str, &str) = ("node.kubernetes.io/network-unavailable", NO_SCHEDULE);

pub type DaemonSet = Workload<Spec, Status>;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub selector: LabelSelector,
    template: Template,
    min_ready_seconds: i64,
    revision_history_limit: i64,
    update_strategy: Strategy,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Strategy {
    r#type: Box<str>,
    rolling_update: Bounds,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Bounds {
    max_surge: Bound,
    max_unavailable: Bound,
}

impl Strategy {
    fn bounds(&self) -> Option<&Bounds> {
        (&*self.r#type == "RollingUpdate").then_some(&self.rolling_update)
    }

    fn surges(&self) -> bool {
        self.bounds().is_some_and(|bounds| !bounds.max_surge.is_zero())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    #[serde(serialize_with = "null_if_empty")]
    observed_generation: i64,
    desired_number_scheduled: usize,
    current_number_scheduled: usize,
    number_misscheduled: usize,
    number_ready: usize,
    #[serde(serialize_with = "null_if_empty")]
    updated_number_scheduled: usize,
    #[serde(serialize_with = "null_if_empty")]
    number_available: usize,
    #[serde(serialize_with = "null_if_empty")]
    number_unavailable: usize,
    #[serde(serialize_with = "null_if_empty")]
    collision_count: u32,
    #[serde(skip_serializing)]
    pub conditions: Vec<Condition>,
}

/// A node, with the set's pods on it.
#[derive(Default)]
struct Post<'a> {
    /// False for a node that the mirror lacks.
    is_known: bool,
    is_wanted: bool,
    may_stay: bool,
    /// Placed ones first, and then the oldest.
    pods: Vec<Member<'a, Pod>>,
}

/// A wanted node, as a rollout sees it: its active pods, of the latest template and of another.
struct Slot<'a> {
    node: &'a str,
    new: Option<Member<'a, Pod>>,
    old: Option<Member<'a, Pod>>,
}

struct Planner<'a, 's, 'k> {
    set: &'a DaemonSet,
    hash: &'a str,
    blueprint: Blueprint,
    steps: &'s mut Steps<'k>,
}

pub fn plan(
    set: &DaemonSet,
    pods: &Dependents<'_, Pod>,
    history: &History<'_>,
    nodes: &Cache<NodeTraits>,
    steps: &mut Steps<'_>,
) {
    let Spec { selector, template, .. } = &set.spec;
    steps.claim_pods(pods, |(_, pod)| selector.matches(&pod.meta.labels));
    let collisions = set.status.collision_count;
    let wish = Wish { template, selector, annotations: &set.metadata.annotations, collisions };
    let (key, revision) = match history.latest(&wish, steps) {
        Latest::Found(revision) => revision,
        Latest::Awaited => return,
        Latest::Collides => {
            let status = Status { collision_count: collisions.saturating_add(1), ..set.status.clone() };
            return steps.report(&set.status, &status);
        }
    };
    let hash = revision.metadata.labels.get(REVISION_LABEL).unwrap_or(&key.name);
    let mut planner = Planner { set, hash, blueprint: blueprint(set, hash), steps };
    let posts = posts(&planner.blueprint, &pods.owned, nodes);
    planner.report(&posts);
    if !set.meta().is_deleting() {
        let slots = Vec::from_iter(posts.iter().filter_map(|(node, post)| planner.staff(node, post)));
        planner.roll(&slots, &posts);
        let in_use = pods.owned.iter().map(|(_, pod)| pod.revision()).chain([&*key.name]);
        history.prune(set.spec.revision_history_limit, in_use, steps);
    }
}

fn blueprint(set: &DaemonSet, hash: &str) -> Blueprint {
    let mut pod = Blueprint::of(&set.spec.template);
    pod.label(REVISION_LABEL, hash);
    pod.label("pod-template-generation", set.metadata.annotations.get(TEMPLATE_GENERATION).unwrap_or("1"));
    let uses_host_network = pod.spec.get("hostNetwork").is_some_and(|uses| *uses == true);
    pod.edit_list("tolerations", |tolerations| {
        for (key, effect) in TOLERATED.into_iter().chain(uses_host_network.then_some(TOLERATED_ON_HOST_NETWORK)) {
            // One of the template's own may have a time limit.
            tolerations.retain(|own| own["key"] != key || own["effect"] != effect || own["operator"] != "Exists");
            tolerations.push(json!({"key": key, "operator": "Exists", "effect": effect}));
        }
    });
    pod
}

fn posts<'a>(pod: &Blueprint, pods: &[Member<'a, Pod>], nodes: &'a Cache<NodeTraits>) -> BTreeMap<&'a str, Post<'a>> {
    let rules = NodeRules::deserialize(&pod.spec).unwrap_or_default();
    let only = pod.spec.get("nodeName").and_then(Value::as_str);
    let post = |node: &NodeTraits| {
        let may_stay = only.is_none_or(|only| only == &*node.name) && rules.may_stay_on(node);
        Post { is_known: true, is_wanted: may_stay && rules.may_start_on(node), may_stay, pods: Vec::new() }
    };
    let mut posts = BTreeMap::from_iter(nodes.iter().map(|(key, node)| (&*key.name, post(node))));
    // One that has stopped, and that only a finalizer holds, is in nobody's way.
    for &member in pods.iter().filter(|(_, pod)| !(pod.meta.is_deleting() && pod.phase.is_finished())) {
        posts.entry(&member.1.node).or_default().pods.push(member);
    }
    for post in posts.values_mut() {
        post.pods.sort_by_key(|(_, pod)| (!pod.is_bound, pod.meta.creation_timestamp));
    }
    posts
}

impl<'a> Planner<'a, '_, '_> {
    fn is_available(&mut self, pod: Option<Member<'_, Pod>>) -> bool {
        pod.is_some_and(|(_, pod)| self.steps.is_available(pod, self.set.spec.min_ready_seconds))
    }

    fn create(&mut self, node: &str) {
        if !self.steps.has_room() {
            return;
        }
        let mut pod = self.blueprint.clone();
        let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        let affinity = &mut pod.spec.entry("affinity").or_insert(Value::Null)["nodeAffinity"];
        affinity["requiredDuringSchedulingIgnoredDuringExecution"] = json!({"nodeSelectorTerms": [term]});
        self.steps.create_pod(pod, format!("{}-", self.steps.key.name), None, &self.set.spec.selector);
    }

    /// Gives a node the pod that it lacks, and takes away those that it should not have.
    fn staff(&mut self, node: &'a str, post: &Post<'a>) -> Option<Slot<'a>> {
        if !post.may_stay {
            // The mirror of nodes may be behind. If the node really is gone, the node controller removes its pods.
            let doomed = post.pods.iter().filter(|(_, pod)| post.is_known || !pod.is_bound);
            doomed.for_each(|pod| self.steps.delete_pod(*pod));
            return None;
        }
        let (surges, mut slot) = (self.set.spec.update_strategy.surges(), Slot { node, new: None, old: None });
        for &member @ (_, pod) in post.pods.iter().filter(|(_, pod)| !pod.meta.is_deleting()) {
            let is_crowded = !surges && slot.new.or(slot.old).is_some();
            let place = if pod.revision() == self.hash { &mut slot.new } else { &mut slot.old };
            if pod.phase.is_finished() {
                self.steps.clear_finished_pod(member, "FailedDaemonPod");
            } else if place.is_some() || is_crowded {
                self.steps.delete_pod(member);
            } else {
                *place = Some(member);
            }
        }
        // Unless it may surge, a pod waits for the one before it, which may hold a port or a lock of the node.
        if post.is_wanted && post.pods.iter().all(|(_, pod)| surges && pod.meta.is_deleting()) {
            self.create(node);
        }
        post.is_wanted.then_some(slot)
    }

    fn roll(&mut self, slots: &[Slot<'_>], posts: &BTreeMap<&str, Post<'_>>) {
        let Some(bounds) = self.set.spec.update_strategy.bounds() else { return };
        if bounds.max_surge.is_zero() {
            self.replace(slots, bounds.max_unavailable.rounded_up(slots.len()).max(1));
        } else {
            self.surge(slots, bounds.max_surge.rounded_up(slots.len()), posts);
        }
        // Pods that nothing will replace go last, once the new template has proved itself.
        if slots.iter().all(|slot| slot.old.is_none() && self.is_available(slot.new)) {
            let kept = posts.values().filter(|post| post.may_stay && !post.is_wanted).flat_map(|post| &post.pods);
            let outdated = kept.filter(|(_, pod)| pod.is_active() && pod.revision() != self.hash);
            outdated.for_each(|pod| self.steps.delete_pod(*pod));
        }
    }

    fn replace(&mut self, slots: &[Slot<'_>], max_unavailable: usize) {
        let unavailable = slots.iter().filter(|slot| !self.is_available(slot.new.or(slot.old))).count();
        let mut budget = max_unavailable.saturating_sub(unavailable);
        for old in slots.iter().filter_map(|slot| slot.old) {
            let cost = usize::from(self.is_available(Some(old)));
            if cost <= budget {
                budget -= cost;
                self.steps.delete_pod(old);
            }
        }
    }

    fn surge(&mut self, slots: &[Slot<'_>], max_surge: usize, posts: &BTreeMap<&str, Post<'_>>) {
        // A new pod that has failed keeps its place in the surge until it is cleared away.
        let is_doubled = |slot: &Slot<'_>| {
            let pods = posts.get(slot.node).into_iter().flat_map(|post| &post.pods);
            slot.old.is_some() && pods.filter(|(_, pod)| !pod.meta.is_deleting()).count() > 1
        };
        let mut budget = max_surge.saturating_sub(slots.iter().filter(|slot| is_doubled(slot)).count());
        for slot in slots {
            let Some(old) = slot.old else { continue };
            if slot.new.is_some() && (self.is_available(slot.new) || old.1.ready_since.is_none()) {
                self.steps.delete_pod(old);
            } else if !is_doubled(slot) {
                let cost = usize::from(old.1.ready_since.is_some());
                if cost <= budget {
                    budget -= cost;
                    self.create(slot.node);
                }
            }
        }
    }

    fn report(&mut self, posts: &BTreeMap<&str, Post<'_>>) {
        let stored = &self.set.status;
        let mut status = Status {
            observed_generation: self.set.meta().generation,
            collision_count: stored.collision_count,
            conditions: stored.conditions.clone(),
            ..Status::default()
        };
        for post in posts.values().filter(|post| post.is_known) {
            if !post.is_wanted {
                status.number_misscheduled += usize::from(!post.pods.is_empty());
                continue;
            }
            let active = || post.pods.iter().copied().filter(|(_, pod)| pod.is_active());
            let is_updated = active().next().is_some() && active().all(|(_, pod)| pod.revision() == self.hash);
            status.desired_number_scheduled += 1;
            status.current_number_scheduled += usize::from(!post.pods.is_empty());
            status.updated_number_scheduled += usize::from(is_updated);
            status.number_ready += usize::from(active().any(|(_, pod)| pod.ready_since.is_some()));
            status.number_available += usize::from(active().any(|pod| self.is_available(Some(pod))));
        }
        status.number_unavailable = status.desired_number_scheduled - status.number_available;
        self.steps.report(stored, &status);
    }
}
