//! How a PodDisruptionBudget stands. The store decides evictions by this, and a controller shows it in the status.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::LabelSelector;
use crate::pod::Phase;
use crate::slot::SlotMarks;
use crate::well_known::{DEPLOYMENTS, REPLICA_SETS, REPLICATION_CONTROLLERS, STATEFUL_SETS};
use crate::workload::Bound;
use crate::{Condition, Labels, Meta, OwnerReference};

/// The cause of an eviction that a budget has refused.
pub const BUDGET_CAUSE: &str = "DisruptionBudget";
/// The kinds whose `spec.replicas` says how many pods there should be, each with its resource.
pub const SCALED_KINDS: [(&str, &str); 4] = [
    ("ReplicationController", REPLICATION_CONTROLLERS),
    ("ReplicaSet", REPLICA_SETS),
    ("Deployment", DEPLOYMENTS),
    ("StatefulSet", STATEFUL_SETS),
];

/// A slim view of a budget's `spec`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BudgetSpec {
    selector: Option<LabelSelector>,
    min_available: Option<Bound>,
    max_unavailable: Option<Bound>,
    unhealthy_pod_eviction_policy: Box<str>,
}

/// A slim view of a pod.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "StoredPod")]
pub struct Member {
    pub labels: Labels,
    slot: Box<str>,
    owner: Option<Box<OwnerReference>>,
    is_healthy: bool,
    /// It has not started, has ended or is being deleted, so no budget protects it.
    pub is_idle: bool,
}

/// A slim view of one of [`SCALED_KINDS`].
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "StoredWorkload")]
pub struct Scaled {
    uid: Box<str>,
    replicas: usize,
    deployment: Option<OwnerReference>,
}

/// Counts of slots.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Standing {
    pub expected: usize,
    pub desired: usize,
    pub healthy: usize,
}

impl Standing {
    pub fn allowed(self) -> usize {
        if self.expected == 0 { 0 } else { self.healthy.saturating_sub(self.desired) }
    }
}

impl BudgetSpec {
    /// An absent selector covers no pod, and an empty one all of the namespace.
    pub fn covers(&self, labels: &Labels) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(labels))
    }

    /// `find` looks a workload up by resource and name. It fails if the bound needs a scale that a pod's owner lacks.
    pub fn standing(
        &self,
        members: &[&Member],
        find: impl Fn(&str, &str) -> Option<Scaled>,
    ) -> Result<Standing, String> {
        let mut slots = BTreeMap::<&str, bool>::new();
        members.iter().for_each(|member| *slots.entry(&member.slot).or_default() |= member.is_healthy);
        let (expected, desired) = match (&self.max_unavailable, &self.min_available) {
            (Some(most), _) => scale(members, find).map(|all| (all, all.saturating_sub(most.rounded_up(all))))?,
            (_, Some(least @ Bound::Share(_))) => scale(members, find).map(|all| (all, least.rounded_up(all)))?,
            (_, Some(least)) => (slots.len(), least.rounded_up(0)),
            (None, None) => (0, 0),
        };
        Ok(Standing { expected, desired, healthy: slots.values().filter(|is_healthy| **is_healthy).count() })
    }

    /// Whether `pod`, one of `members`, may go whatever the numbers are.
    pub fn is_indifferent_to(&self, pod: &Member, members: &[&Member]) -> bool {
        let healthy_in_slot = members.iter().filter(|other| other.is_healthy && other.slot == pod.slot).count();
        healthy_in_slot > usize::from(pod.is_healthy)
            || (!pod.is_healthy && &*self.unhealthy_pod_eviction_policy == "AlwaysAllow")
    }
}

impl Member {
    pub fn may_go(&self, standing: Standing) -> bool {
        standing.allowed() > 0 || (!self.is_healthy && standing.desired > 0 && standing.healthy >= standing.desired)
    }
}

/// The replicas that the members' owners want between them. A Deployment stands for all its ReplicaSets.
fn scale(members: &[&Member], find: impl Fn(&str, &str) -> Option<Scaled>) -> Result<usize, String> {
    let resolve = |owner: &OwnerReference| {
        let (_, resource) = SCALED_KINDS.iter().find(|(kind, _)| **kind == *owner.kind)?;
        find(resource, &owner.name).filter(|found| found.uid == owner.uid)
    };
    let owners = BTreeMap::from_iter(members.iter().filter_map(|it| it.owner.as_deref()).map(|it| (&it.uid, it)));
    let mut scales = BTreeMap::new();
    for owner in owners.into_values() {
        let found = resolve(owner).ok_or_else(|| format!("found no scale for {} {:?}", owner.kind, owner.name))?;
        let top = found.deployment.as_ref().and_then(resolve).unwrap_or(found);
        scales.insert(top.uid, top.replicas);
    }
    Ok(scales.into_values().fold(0, usize::saturating_add))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredPod {
    metadata: PodMetadata,
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodMetadata {
    uid: Box<str>,
    labels: Labels,
    annotations: SlotMarks,
    owner_references: Vec<OwnerReference>,
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodStatus {
    phase: Phase,
    conditions: Vec<Condition>,
}

impl From<StoredPod> for Member {
    fn from(StoredPod { metadata, status }: StoredPod) -> Self {
        let is_over = metadata.deletion_timestamp.is_some() || status.phase.is_finished();
        let is_healthy = !is_over && Condition::find(&status.conditions, "Ready").is_some_and(Condition::is_true);
        Self {
            labels: metadata.labels,
            slot: metadata.annotations.slot.unwrap_or(metadata.uid),
            owner: metadata.owner_references.into_iter().find(|owner| owner.controller).map(Box::new),
            is_healthy,
            is_idle: is_over || (status.phase == Phase::Pending && !is_healthy),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredWorkload {
    metadata: Meta,
    spec: Replicas,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Replicas {
    replicas: usize,
}

impl From<StoredWorkload> for Scaled {
    fn from(StoredWorkload { metadata, spec }: StoredWorkload) -> Self {
        let deployment = metadata.controller().filter(|owner| &*owner.kind == "Deployment").cloned();
        Self { uid: metadata.uid, replicas: spec.replicas, deployment }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn owned_by(kind: &str, name: &str) -> Value {
        json!([{"kind": kind, "name": name, "uid": name, "controller": true}])
    }

    fn member(slot: &str, set: &str, ready: &str) -> Member {
        let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": ready}]});
        let metadata = json!({"uid": slot, "ownerReferences": owned_by("ReplicaSet", set)});
        from_value(json!({"metadata": metadata, "status": status})).unwrap()
    }

    fn find(resource: &str, name: &str) -> Option<Scaled> {
        let (replicas, owners) = match (resource, name) {
            (DEPLOYMENTS, "web") => (5, json!([])),
            (REPLICA_SETS, "old" | "new") => (3, owned_by("Deployment", "web")),
            _ => return None,
        };
        from_value(json!({"metadata": {"uid": name, "ownerReferences": owners}, "spec": {"replicas": replicas}})).ok()
    }

    #[test]
    fn bounds_count_slots_against_the_scale_of_the_deployment() {
        let pods =
            [("a", "old"), ("a", "old"), ("b", "old"), ("c", "new")].map(|(slot, set)| member(slot, set, "True"));
        for (spec, expected, desired, allowed) in [
            (json!({"minAvailable": 1}), 3, 1, 2),
            (json!({"minAvailable": "30%"}), 5, 2, 1),
            (json!({"maxUnavailable": 2}), 5, 3, 0),
            (json!({"maxUnavailable": "50%"}), 5, 2, 1),
            (json!({}), 0, 0, 0),
        ] {
            let standing = from_value::<BudgetSpec>(spec.clone()).unwrap().standing(&pods.each_ref(), find).unwrap();
            assert_eq!((standing, standing.allowed()), (Standing { expected, desired, healthy: 3 }, allowed), "{spec}");
        }
        let share: BudgetSpec = from_value(json!({"minAvailable": "1%"})).unwrap();
        assert!(share.standing(&[&member("a", "gone", "True")], find).unwrap_err().contains("gone"));
    }

    #[test]
    fn a_pod_goes_freely_if_its_slot_stays_healthy_or_the_policy_says_so() {
        let [lost, spare, sick] = [("a", "False"), ("a", "True"), ("b", "False")].map(|it| member(it.0, "old", it.1));
        let all = [&lost, &spare, &sick];
        let lenient: BudgetSpec = from_value(json!({"unhealthyPodEvictionPolicy": "AlwaysAllow"})).unwrap();
        assert_eq!(all.map(|pod| BudgetSpec::default().is_indifferent_to(pod, &all)), [true, false, false]);
        assert_eq!(all.map(|pod| lenient.is_indifferent_to(pod, &all)), [true, false, true]);
        assert_eq!([1, 2].map(|desired| sick.may_go(Standing { expected: 2, desired, healthy: 1 })), [true, false]);
    }
}
