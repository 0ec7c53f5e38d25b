//! The StatefulSet planner: first the pods that should exist, then those that should not, then the rollout.

use std::collections::{BTreeMap, BTreeSet};

use muster_control::writes;
use muster_objects::well_known::PODS;
use serde_json::json;

use super::{Claims, Spec, StatefulSet, Status, claims, identity};
use crate::workloads::blueprint::Blueprint;
use crate::workloads::history::{History, Latest, Revision, Wish};
use crate::workloads::kind::Member;
use crate::workloads::pod::{Pod, REVISION_LABEL};
use crate::workloads::steps::{Dependents, Steps};

const POD_NAME_LABEL: &str = "statefulset.kubernetes.io/pod-name";
const POD_INDEX_LABEL: &str = "apps.kubernetes.io/pod-index";
/// Bounds the work of a plan in which no pod can be made, since each waits for a claim.
const MAX_VACANCIES_A_PLAN: usize = 1000;

struct Planner<'a, 's, 'k> {
    spec: &'a Spec,
    pods: BTreeMap<u32, Member<'a, Pod>>,
    claims: &'a Claims<'a>,
    /// The revision from before the rollout, and the one that it leads to.
    current: Member<'a, Revision>,
    update: Member<'a, Revision>,
    steps: &'s mut Steps<'k>,
}

pub fn plan(
    set: &StatefulSet,
    pods: &Dependents<'_, Pod>,
    history: &History<'_>,
    claims: &Claims<'_>,
    steps: &mut Steps<'_>,
) {
    let (spec @ Spec { selector, template, .. }, name) = (&set.spec, &*steps.key.name);
    let ordinal = |pod: &str| identity(pod).filter(|(set, _)| *set == name).map(|(_, ordinal)| ordinal);
    steps.claim_pods(pods, |(key, pod)| ordinal(&key.name).is_some() && selector.matches(&pod.meta.labels));
    let collisions = set.status.collision_count;
    let wish = Wish { template, selector, annotations: &set.metadata.annotations, collisions };
    let update = match history.latest(&wish, steps) {
        Latest::Found(revision) => revision,
        Latest::Awaited => return,
        Latest::Collides => {
            let status = Status { collision_count: collisions.saturating_add(1), ..set.status.clone() };
            return steps.report(&set.status, &status);
        }
    };
    let current = history.revisions.owned.iter().find(|(key, _)| *key.name == *set.status.current_revision);
    let current = current.copied().unwrap_or(update);
    let by_ordinal = pods.owned.iter().filter_map(|&pod| Some((ordinal(&pod.0.name)?, pod))).collect();
    let mut planner = Planner { spec, pods: by_ordinal, claims, current, update, steps };
    planner.report(set);
    if !set.meta().is_deleting() {
        planner.act();
        let in_use = pods.owned.iter().map(|(_, pod)| pod.revision()).chain([&*current.0.name, &*update.0.name]);
        history.prune(spec.revision_history_limit, in_use, steps);
    }
}

impl Planner<'_, '_, '_> {
    fn is_available(&mut self, pod: &Pod) -> bool {
        self.steps.is_available(pod, self.spec.min_ready_seconds)
    }

    fn act(&mut self) {
        let (spec, wanted) = (self.spec, self.spec.wanted());
        // Their claims must have the right owner before these pods may go.
        let mut unsettled = BTreeSet::new();
        for (ordinal, &pod) in &self.pods {
            if !self.claims.settle(spec, pod, wanted.contains(ordinal), self.steps) {
                unsettled.insert(*ordinal);
            }
        }
        self.claims.retain_podless(spec, |ordinal| self.pods.contains_key(&ordinal), self.steps);
        if !self.fill() && spec.is_ordered() {
            return;
        }
        for (ordinal, &pod) in self.pods.iter().rev().filter(|(ordinal, _)| !wanted.contains(ordinal)) {
            if !unsettled.contains(ordinal) {
                self.steps.delete_pod(pod);
            }
            if spec.is_ordered() {
                return;
            }
        }
        if &*spec.update_strategy.r#type == "RollingUpdate" && unsettled.is_empty() {
            self.roll();
        }
    }

    /// Sees to the wanted pods, from the lowest up. Says whether all are available.
    fn fill(&mut self) -> bool {
        let (mut is_whole, mut vacancies) = (true, 0);
        for ordinal in self.spec.wanted() {
            let pod = self.pods.get(&ordinal).copied();
            match pod {
                Some(pod) => self.tend(ordinal, pod),
                None if self.steps.has_room() && vacancies < MAX_VACANCIES_A_PLAN => {
                    vacancies += 1;
                    self.create(ordinal);
                }
                None => return false,
            }
            is_whole &= pod.is_some_and(|(_, pod)| self.is_available(pod));
            if !is_whole && self.spec.is_ordered() {
                break;
            }
        }
        is_whole
    }

    fn tend(&mut self, ordinal: u32, member @ (key, pod): Member<'_, Pod>) {
        if pod.phase.is_finished() {
            return self.steps.clear_finished_pod(member, "RecreatingFailedPod");
        }
        if pod.is_active() && !pod.is_bound {
            self.claims.provide(self.spec, &key.name, self.steps);
        }
        if pod.is_active() && pod.meta.labels.get(POD_NAME_LABEL) != Some(&key.name) {
            let labels = json!({POD_NAME_LABEL: *key.name, POD_INDEX_LABEL: ordinal.to_string()});
            let patch = json!({"metadata": {"uid": pod.meta.uid, "labels": labels}});
            self.steps.write(writes::merge_patch(writes::target(PODS, key), &patch), None);
        }
    }

    fn create(&mut self, ordinal: u32) {
        let (spec, prefix) = (self.spec, format!("{}-", self.steps.key.name));
        let name = format!("{prefix}{ordinal}");
        if !self.claims.provide(spec, &name, self.steps) {
            return;
        }
        let (key, revision) = if spec.updated().contains(&ordinal) { self.update } else { self.current };
        let mut pod = Blueprint::of(&revision.template);
        pod.label(REVISION_LABEL, &key.name);
        pod.label(POD_NAME_LABEL, &name);
        pod.label(POD_INDEX_LABEL, ordinal);
        pod.spec.insert("hostname".into(), name.clone().into());
        pod.spec.insert("subdomain".into(), json!(Some(&spec.service_name).filter(|name| !name.is_empty())));
        claims::mount(spec, &name, &mut pod);
        self.steps.create_pod(pod, prefix, Some(name), &spec.selector);
    }

    /// Deletes outdated pods, from the highest down.
    fn roll(&mut self) {
        let (spec, latest) = (self.spec, &*self.update.0.name);
        let is_outdated = |pod: &Pod| pod.is_active() && pod.revision() != latest;
        let Some(bound) = &spec.update_strategy.rolling_update.max_unavailable else {
            for ordinal in spec.updated().rev() {
                match self.pods.get(&ordinal).copied() {
                    Some(pod) if is_outdated(pod.1) => return self.steps.delete_pod(pod),
                    Some((_, pod)) if self.is_available(pod) => {}
                    _ => return,
                }
            }
            return;
        };
        let wanted = Vec::from_iter(self.pods.range(spec.wanted()).map(|(ordinal, pod)| (*ordinal, *pod)));
        let replicas = spec.replicas as usize;
        let unavailable = replicas - wanted.iter().filter(|(_, (_, pod))| self.is_available(pod)).count();
        let mut budget = bound.rounded_down(replicas).max(1).saturating_sub(unavailable);
        for &(_, pod) in wanted.iter().rev().filter(|(at, (_, pod))| spec.updated().contains(at) && is_outdated(pod)) {
            let cost = usize::from(self.is_available(pod.1));
            if cost <= budget {
                budget -= cost;
                self.steps.delete_pod(pod);
            }
        }
    }

    fn report(&mut self, set: &StatefulSet) {
        let pods = Vec::from_iter(self.pods.values().map(|(_, pod)| *pod));
        let having = |name: &str| pods.iter().filter(|pod| !pod.meta.is_deleting() && pod.revision() == name).count();
        let (update, ready) = (&*self.update.0.name, pods.iter().filter(|pod| pod.ready_since.is_some()).count());
        let is_rolled_out = [pods.len(), having(update), ready] == [self.spec.replicas as usize; 3];
        let current = if is_rolled_out { update } else { &*self.current.0.name };
        let status = Status {
            observed_generation: set.meta().generation,
            replicas: pods.len(),
            ready_replicas: ready,
            available_replicas: pods.iter().filter(|pod| self.is_available(pod)).count(),
            current_replicas: having(current),
            updated_replicas: having(update),
            current_revision: current.into(),
            update_revision: update.into(),
            ..set.status.clone()
        };
        self.steps.report(&set.status, &status);
    }
}
