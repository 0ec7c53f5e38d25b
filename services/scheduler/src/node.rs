//! What the scheduler needs to know of a node.

use muster_objects::{Condition, Labels, Meta, Resources};
use serde::Deserialize;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Stored")]
pub struct Node {
    pub labels: Labels,
    pub ready: bool,
    pub cordoned: bool,
    pub taints: Box<[Taint]>,
    pub allocatable: Resources,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: Box<str>,
    pub value: Box<str>,
    pub effect: Box<str>,
}

impl Taint {
    pub fn only_discourages(&self) -> bool {
        &*self.effect == "PreferNoSchedule"
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    unschedulable: bool,
    taints: Box<[Taint]>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    allocatable: Resources,
    conditions: Vec<Condition>,
}

impl From<Stored> for Node {
    fn from(Stored { metadata, spec, status }: Stored) -> Self {
        Self {
            ready: Condition::find(&status.conditions, "Ready").is_some_and(Condition::is_true),
            cordoned: spec.unschedulable || metadata.is_deleting(),
            labels: metadata.labels,
            taints: spec.taints,
            allocatable: status.allocatable,
        }
    }
}
