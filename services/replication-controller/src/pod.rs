//! What the planner needs to know of a pod.

use jiff::Timestamp;
use muster_objects::Labels;
use muster_objects::pod::Phase;
use muster_objects::slot::SlotMarks;
use muster_objects::well_known::NODE_LOST_CONDITION;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::exemption::Volume;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Stored")]
pub struct Pod {
    pub uid: Box<str>,
    pub version: u64,
    pub labels: Labels,
    /// The UID of its controller.
    pub controller: Option<Box<str>>,
    pub created: Timestamp,
    pub deleting: bool,
    pub deletion_cost: i32,
    /// Empty until it is placed.
    pub node: Box<str>,
    pub phase: Phase,
    pub ready_since: Option<Timestamp>,
    /// Of the container that restarted most.
    pub restarts: i32,
    /// Whether its node is lost, or back and not yet steady.
    pub lost: bool,
    pub marks: SlotMarks,
    pub has_claim: bool,
    /// Whether it was made to move a replica.
    pub is_replacement: bool,
    pub is_unschedulable: bool,
}

impl Pod {
    /// Whether it counts as a replica.
    pub fn is_active(&self) -> bool {
        !self.deleting && !self.phase.is_finished()
    }

    pub fn slot(&self) -> &str {
        self.marks.slot_of(&self.uid)
    }

    pub fn is_adoptable(&self) -> bool {
        self.controller.is_none() && self.is_active()
    }

    /// Whether the two differ only in what decides the order of deletion, which by itself calls for no plan.
    pub fn counts_like(&self, other: &Self) -> bool {
        (&self.controller, &self.labels, self.deleting, self.phase.is_finished(), self.ready_since)
            == (&other.controller, &other.labels, other.deleting, other.phase.is_finished(), other.ready_since)
            && (&self.uid, self.lost, &self.marks) == (&other.uid, other.lost, &other.marks)
            && (!self.is_replacement || (&self.node, self.is_unschedulable) == (&other.node, other.is_unschedulable))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    uid: Box<str>,
    resource_version: String,
    labels: Labels,
    annotations: Annotations,
    owner_references: Vec<Owner>,
    creation_timestamp: Timestamp,
    deletion_timestamp: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotations {
    #[serde(rename = "controller.kubernetes.io/pod-deletion-cost")]
    deletion_cost: String,
    #[serde(rename = "muster.io/replaces")]
    replaces: Option<IgnoredAny>,
    #[serde(flatten)]
    marks: SlotMarks,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Owner {
    uid: Box<str>,
    controller: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Box<str>,
    volumes: Vec<Volume>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: Phase,
    conditions: Vec<Condition>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    r#type: String,
    status: String,
    last_transition_time: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    restart_count: i32,
}

impl From<Stored> for Pod {
    fn from(Stored { metadata, spec, status }: Stored) -> Self {
        let holding = |kind: &str| status.conditions.iter().find(|each| each.r#type == kind && each.status == "True");
        let ready = holding("Ready");
        Self {
            uid: metadata.uid,
            version: metadata.resource_version.parse().unwrap_or(0),
            labels: metadata.labels,
            controller: metadata.owner_references.into_iter().find(|owner| owner.controller).map(|owner| owner.uid),
            created: metadata.creation_timestamp,
            deleting: metadata.deletion_timestamp.is_some(),
            deletion_cost: metadata.annotations.deletion_cost.parse().unwrap_or(0),
            node: spec.node_name,
            phase: status.phase,
            ready_since: ready.map(|ready| ready.last_transition_time.unwrap_or(metadata.creation_timestamp)),
            restarts: status.container_statuses.iter().map(|each| each.restart_count).max().unwrap_or(0),
            lost: holding(NODE_LOST_CONDITION).is_some(),
            marks: metadata.annotations.marks,
            has_claim: spec.volumes.iter().any(Volume::is_claim),
            is_replacement: metadata.annotations.replaces.is_some(),
            is_unschedulable: status.conditions.iter().any(|it| it.r#type == "PodScheduled" && it.status == "False"),
        }
    }
}
