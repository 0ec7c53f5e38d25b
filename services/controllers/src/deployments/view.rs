//! What the planner needs to know of Deployments and ReplicaSets.

use jiff::Timestamp;
use muster_objects::workload::{Bound, REVISION_ANNOTATION};
use muster_objects::{LabelSelector, Labels, Meta};
use serde::{Deserialize, Deserializer, Serialize};

use super::template::{Digest, Template};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Annotated {
    #[serde(deserialize_with = "without_last_applied")]
    pub annotations: Labels,
    #[serde(flatten)]
    pub meta: Meta,
}

fn without_last_applied<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Labels, D::Error> {
    Ok(Labels::deserialize(deserializer)?.iter().filter(|(name, _)| *name != LAST_APPLIED).collect())
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Deployment {
    pub metadata: Annotated,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub replicas: usize,
    pub min_ready_seconds: i64,
    pub paused: bool,
    pub progress_deadline_seconds: i64,
    pub revision_history_limit: usize,
    pub selector: LabelSelector,
    pub strategy: Strategy,
    pub template: Template,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Strategy {
    /// Absent for `Recreate`.
    pub rolling_update: Option<RollingUpdate>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RollingUpdate {
    pub max_surge: Bound,
    pub max_unavailable: Bound,
}

impl Spec {
    pub fn recreates(&self) -> bool {
        self.strategy.rolling_update.is_none()
    }

    /// Whether the strategy never lets a pod run beside the one that it replaces.
    pub fn forbids_surge(&self) -> bool {
        self.strategy.rolling_update.as_ref().is_none_or(|rolling| rolling.max_surge.is_zero())
    }

    pub fn most_pods(&self) -> usize {
        let rolling = self.strategy.rolling_update.as_ref().filter(|_| self.replicas > 0);
        let surge = rolling.map_or(0, |rolling| rolling.max_surge.rounded_up(self.replicas));
        self.replicas.saturating_add(surge).min(i32::MAX as usize)
    }

    pub fn fewest_available(&self) -> usize {
        let Some(rolling) = &self.strategy.rolling_update else { return self.replicas };
        // If both bounds round to nothing, a rollout could never start.
        let at_least = usize::from(self.most_pods() == self.replicas);
        self.replicas.saturating_sub(rolling.max_unavailable.rounded_down(self.replicas).max(at_least))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub observed_generation: i64,
    pub replicas: usize,
    pub updated_replicas: usize,
    pub ready_replicas: usize,
    pub available_replicas: usize,
    pub unavailable_replicas: usize,
    pub collision_count: u32,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_update_time: Timestamp,
}

pub fn find<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.kind == kind)
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ReplicaSet {
    pub metadata: Annotated,
    pub spec: SetSpec,
    pub status: SetStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SetSpec {
    pub replicas: usize,
    pub min_ready_seconds: i64,
    pub template: Digest,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SetStatus {
    pub observed_generation: i64,
    pub replicas: usize,
    pub ready_replicas: usize,
    pub available_replicas: usize,
    pub terminating_replicas: usize,
    pub conditions: Vec<Condition>,
}

impl ReplicaSet {
    pub fn meta(&self) -> &Meta {
        &self.metadata.meta
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.metadata.annotations.get(name)
    }

    pub fn revision(&self) -> u64 {
        self.annotation(REVISION_ANNOTATION).and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    /// Whether its status can be built on. A status is written with the deletes that it calls for, so one that counts
    /// too many pods also counts some as available that are gone.
    pub fn is_settled(&self) -> bool {
        self.status.observed_generation >= self.meta().generation && self.status.replicas <= self.spec.replicas
    }

    /// Whether nothing of it runs, or is about to.
    pub fn is_empty(&self) -> bool {
        self.is_settled() && self.spec.replicas == 0 && self.status.terminating_replicas == 0
    }
}
