//! StatefulSets. A pod's name is its identity, and the store keeps a name taken until the pod's kubelet has stopped it,
//! so no plan can make two pods of one identity.

mod claims;
mod plan;

use std::ops::Range;

use muster_objects::workload::Bound;
use muster_objects::{Condition, LabelSelector};
use serde::{Deserialize, Serialize};

pub use self::claims::{Claim, Claims};
pub use self::plan::plan;
use super::blueprint::Blueprint;
use super::kind::{Workload, null_if_empty};
use crate::deployments::template::Template;

pub type StatefulSet = Workload<Spec, Status>;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub selector: LabelSelector,
    template: Template,
    replicas: u32,
    ordinals: Ordinals,
    service_name: String,
    pod_management_policy: Box<str>,
    min_ready_seconds: i64,
    revision_history_limit: i64,
    update_strategy: Strategy,
    pub volume_claim_templates: Vec<Blueprint>,
    #[serde(rename = "persistentVolumeClaimRetentionPolicy")]
    retention: Retention,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Ordinals {
    start: u32,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Strategy {
    r#type: Box<str>,
    rolling_update: Rolling,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rolling {
    partition: u32,
    max_unavailable: Option<Bound>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Retention {
    when_deleted: Fate,
    when_scaled: Fate,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
enum Fate {
    #[default]
    Retain,
    Delete,
}

impl Spec {
    fn wanted(&self) -> Range<u32> {
        self.ordinals.start..self.ordinals.start.saturating_add(self.replicas)
    }

    /// The ordinals that get the latest template.
    fn updated(&self) -> Range<u32> {
        self.ordinals.start.saturating_add(self.update_strategy.rolling_update.partition)..self.wanted().end
    }

    fn is_ordered(&self) -> bool {
        &*self.pod_management_policy != "Parallel"
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    #[serde(serialize_with = "null_if_empty")]
    observed_generation: i64,
    replicas: usize,
    #[serde(serialize_with = "null_if_empty")]
    ready_replicas: usize,
    available_replicas: usize,
    #[serde(serialize_with = "null_if_empty")]
    current_replicas: usize,
    #[serde(serialize_with = "null_if_empty")]
    updated_replicas: usize,
    #[serde(serialize_with = "null_if_empty")]
    current_revision: String,
    #[serde(serialize_with = "null_if_empty")]
    update_revision: String,
    collision_count: u32,
    #[serde(skip_serializing)]
    pub conditions: Vec<Condition>,
}

/// The set that a pod of this name would belong to, and its ordinal there.
pub fn identity(pod: &str) -> Option<(&str, u32)> {
    let (set, digits) = pod.rsplit_once('-')?;
    (digits == "0" || !digits.starts_with(['0', '+'])).then_some((set, digits.parse().ok()?))
}
