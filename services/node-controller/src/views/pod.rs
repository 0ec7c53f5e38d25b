//! What the node controller needs to know of a pod.

use std::time::Duration;

use muster_objects::pod::Phase;
use muster_objects::well_known::{NODE_LOST_CONDITION, UNREACHABLE_TAINT};
use serde::Deserialize;

use super::{HEALTH_TAINTS, NO_EXECUTE, READY, Taint};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "StoredPod")]
pub struct Pod {
    pub uid: Box<str>,
    pub version: u64,
    pub node: Option<Box<str>>,
    pub ready: bool,
    /// It has the condition that says that its node is lost.
    pub is_marked: bool,
    pub is_finished: bool,
    /// Set once it is being deleted.
    pub grace_seconds: Option<i64>,
    /// The `tolerationSeconds` of the toleration that matches a lost node, if one does.
    loss_toleration: Option<Option<i64>>,
    /// Those that could match a user's NoExecute taint. Most pods have none.
    tolerations: Box<[Toleration]>,
}

impl Pod {
    /// How long it may be lost. `None` is for ever.
    pub fn tolerates_loss_for(&self, default: Duration) -> Option<Duration> {
        self.loss_toleration.map_or(Some(default), |limit| limit.map(seconds))
    }

    /// How long it may stay under a NoExecute taint. `None` is for ever. As in Kubernetes, the first match decides.
    pub fn tolerates(&self, taint: &Taint) -> Option<Duration> {
        let toleration = self.tolerations.iter().find(|each| each.matches(&taint.key, &taint.value));
        toleration.map_or(Some(Duration::ZERO), |toleration| toleration.toleration_seconds.map(seconds))
    }
}

fn seconds(count: i64) -> Duration {
    Duration::from_secs(count.try_into().unwrap_or(0))
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Toleration {
    key: Box<str>,
    operator: Box<str>,
    value: Box<str>,
    effect: Box<str>,
    toleration_seconds: Option<i64>,
}

impl Toleration {
    fn matches(&self, key: &str, value: &str) -> bool {
        ["", key].contains(&&*self.key) && (&*self.operator == "Exists" || &*self.value == value)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredPod {
    metadata: PodMeta,
    spec: PodSpec,
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodMeta {
    uid: Box<str>,
    resource_version: String,
    deletion_grace_period_seconds: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    node_name: Option<Box<str>>,
    tolerations: Vec<Toleration>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodStatus {
    phase: Phase,
    conditions: Vec<PodCondition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodCondition {
    r#type: String,
    status: String,
}

impl From<StoredPod> for Pod {
    fn from(StoredPod { metadata, spec, status }: StoredPod) -> Self {
        let holds = |kind| status.conditions.iter().any(|each| each.r#type == kind && each.status == "True");
        let mut tolerations = spec.tolerations;
        tolerations.retain(|each| ["", NO_EXECUTE].contains(&&*each.effect));
        let of_loss = tolerations.iter().find(|each| each.matches(UNREACHABLE_TAINT, ""));
        Self {
            uid: metadata.uid,
            version: metadata.resource_version.parse().unwrap_or(0),
            node: spec.node_name.filter(|name| !name.is_empty()),
            ready: holds(READY),
            is_marked: holds(NODE_LOST_CONDITION),
            is_finished: status.phase.is_finished(),
            grace_seconds: metadata.deletion_grace_period_seconds,
            loss_toleration: of_loss.map(|toleration| toleration.toleration_seconds),
            tolerations: tolerations.into_iter().filter(|each| !HEALTH_TAINTS.contains(&&*each.key)).collect(),
        }
    }
}
