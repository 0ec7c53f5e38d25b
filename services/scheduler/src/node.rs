//! What the scheduler needs to know of a node.

use muster_objects::placement::{NodeTraits, Taint};
use muster_objects::{Condition, Labels, Resources};
use serde::Deserialize;
use serde::de::IgnoredAny;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Stored")]
pub struct Node {
    pub traits: NodeTraits,
    pub ready: bool,
    pub cordoned: bool,
    pub allocatable: Resources,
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
    name: Box<str>,
    labels: Labels,
    deletion_timestamp: Option<IgnoredAny>,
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
            cordoned: spec.unschedulable || metadata.deletion_timestamp.is_some(),
            traits: NodeTraits { name: metadata.name, labels: metadata.labels, taints: spec.taints },
            allocatable: status.allocatable,
        }
    }
}
