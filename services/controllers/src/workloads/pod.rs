//! What the planners need to know of a pod.

use jiff::{SignedDuration, Timestamp};
use muster_objects::placement::{Affinity, NodeRules};
use muster_objects::pod::Phase;
use muster_objects::well_known::JOB_TRACKING_FINALIZER;
use muster_objects::{Condition, Meta, OwnerReference};
use serde::Deserialize;

use super::kind::Kind;

/// On a DaemonSet's pod, its revision's hash. On a StatefulSet's, its revision's name.
pub const REVISION_LABEL: &str = "controller-revision-hash";

#[derive(Debug, Default, Deserialize)]
#[serde(from = "Stored")]
pub struct Pod {
    pub meta: Meta,
    /// The node that it is bound to, or else pinned to. Empty if there is none.
    pub node: Box<str>,
    pub is_bound: bool,
    pub phase: Phase,
    /// `None` once it has finished or is being deleted.
    pub ready_since: Option<Timestamp>,
    /// It would be gone, but for its Job's finalizer.
    pub is_remnant: bool,
    /// Of all its containers together.
    pub restarts: u32,
    pub index: Option<u32>,
    pub earlier_failures: Failures,
    /// Present once it has finished or is being deleted.
    pub ending: Option<Box<Ending>>,
}

/// Of one index of a Job.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Failures {
    pub counted: u32,
    pub ignored: u32,
}

impl Failures {
    pub fn total(self) -> u32 {
        self.counted.saturating_add(self.ignored)
    }
}

#[derive(Debug, Default)]
pub struct Ending {
    pub time: Timestamp,
    /// Each container that ended with a code other than 0.
    pub exits: Vec<(Box<str>, i32)>,
    /// Each condition's type and status.
    pub conditions: Vec<(String, String)>,
}

impl Pod {
    /// `None` for the pod of some other controller, as most pods are.
    pub fn read(json: &[u8]) -> serde_json::Result<Option<Self>> {
        let owners = serde_json::from_slice::<Glance>(json)?.metadata.owner_references;
        let is_foreign = owners.iter().any(|owner| owner.controller && Kind::of(owner).is_none());
        if is_foreign { Ok(None) } else { serde_json::from_slice(json).map(Some) }
    }

    pub fn is_active(&self) -> bool {
        !self.meta.is_deleting() && !self.phase.is_finished()
    }

    /// Whether it is being deleted and may still be running.
    pub fn is_terminating(&self) -> bool {
        self.meta.is_deleting() && !self.phase.is_finished() && !self.is_remnant
    }

    pub fn is_tracked(&self) -> bool {
        self.meta.finalizers.iter().any(|name| &**name == JOB_TRACKING_FINALIZER)
    }

    pub fn revision(&self) -> &str {
        self.meta.labels.get(REVISION_LABEL).unwrap_or_default()
    }

    pub fn available_at(&self, min_ready_seconds: i64) -> Option<Timestamp> {
        match min_ready_seconds {
            // A node's clock may be ahead.
            0 => self.ready_since.map(|_| Timestamp::MIN),
            seconds => self.ready_since?.checked_add(SignedDuration::from_secs(seconds)).ok(),
        }
    }
}

#[derive(Deserialize)]
struct Glance {
    metadata: Owners,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Owners {
    owner_references: Vec<OwnerReference>,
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
    annotations: Annotations,
    deletion_grace_period_seconds: Option<i64>,
    #[serde(flatten)]
    meta: Meta,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotations {
    #[serde(rename = "batch.kubernetes.io/job-completion-index")]
    index: String,
    #[serde(rename = "batch.kubernetes.io/job-index-failure-count")]
    counted: String,
    #[serde(rename = "batch.kubernetes.io/job-index-ignored-failure-count")]
    ignored: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Option<Box<str>>,
    affinity: Affinity,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: Phase,
    conditions: Vec<Condition>,
    container_statuses: Vec<Container>,
    init_container_statuses: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: Box<str>,
    restart_count: i64,
    state: State,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct State {
    terminated: Option<Exit>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Exit {
    exit_code: i32,
    finished_at: Option<Timestamp>,
}

impl Status {
    fn containers(&self) -> impl Iterator<Item = &Container> {
        self.container_statuses.iter().chain(&self.init_container_statuses)
    }

    fn ending(&self, created: Timestamp) -> Ending {
        let exits = || self.containers().filter_map(|each| Some((&each.name, each.state.terminated.as_ref()?)));
        let unready = Condition::find(&self.conditions, "Ready").and_then(|ready| ready.last_transition_time);
        let failures = exits().filter(|(_, exit)| exit.exit_code != 0);
        Ending {
            time: exits().filter_map(|(_, exit)| exit.finished_at).max().or(unready).unwrap_or(created).max(created),
            exits: failures.map(|(name, exit)| (name.clone(), exit.exit_code)).collect(),
            conditions: self.conditions.iter().map(|each| (each.kind.clone(), each.status.clone())).collect(),
        }
    }
}

impl From<Stored> for Pod {
    fn from(Stored { metadata, spec, status }: Stored) -> Self {
        let Metadata { annotations, deletion_grace_period_seconds: grace, meta } = metadata;
        let is_active = !meta.is_deleting() && !status.phase.is_finished();
        let ready = Condition::find(&status.conditions, "Ready").filter(|ready| is_active && ready.is_true());
        let rules = NodeRules { affinity: spec.affinity, ..NodeRules::default() };
        let restarts = status.containers().map(|each| u32::try_from(each.restart_count).unwrap_or(0));
        Self {
            is_bound: spec.node_name.is_some(),
            node: spec.node_name.or_else(|| rules.pinned_node().map(Box::from)).unwrap_or_default(),
            phase: status.phase,
            ready_since: ready.map(|ready| ready.last_transition_time.unwrap_or(meta.creation_timestamp)),
            is_remnant: grace == Some(0) && meta.finalizers.iter().all(|name| &**name == JOB_TRACKING_FINALIZER),
            restarts: restarts.fold(0, u32::saturating_add),
            index: annotations.index.parse().ok(),
            earlier_failures: Failures {
                counted: annotations.counted.parse().unwrap_or(0),
                ignored: annotations.ignored.parse().unwrap_or(0),
            },
            ending: (!is_active).then(|| Box::new(status.ending(meta.creation_timestamp))),
            meta,
        }
    }
}
