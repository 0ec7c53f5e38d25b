//! The four kinds, and the shape that their views share.

use muster_objects::well_known::{CRON_JOBS, DAEMON_SETS, JOBS, STATEFUL_SETS};
use muster_objects::{Key, Meta, OwnerReference};
use serde::{Deserialize, Serialize, Serializer};

use crate::deployments::view::Annotated;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    DaemonSet,
    StatefulSet,
    Job,
    CronJob,
}

pub type Id = (Kind, Key);
pub type Member<'a, V> = (&'a Key, &'a V);

impl Kind {
    pub const ALL: [Self; 4] = [Self::DaemonSet, Self::StatefulSet, Self::Job, Self::CronJob];

    pub fn of(owner: &OwnerReference) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| (kind.api_version(), kind.name()) == (&owner.api_version, &owner.kind))
    }

    pub fn name(self) -> &'static str {
        ["DaemonSet", "StatefulSet", "Job", "CronJob"][self as usize]
    }

    pub fn api_version(self) -> &'static str {
        match self {
            Self::DaemonSet | Self::StatefulSet => "apps/v1",
            Self::Job | Self::CronJob => "batch/v1",
        }
    }

    pub fn resource(self) -> &'static str {
        [DAEMON_SETS, STATEFUL_SETS, JOBS, CRON_JOBS][self as usize]
    }

    /// The source of its events.
    pub fn component(self) -> &'static str {
        ["daemonset-controller", "statefulset-controller", "job-controller", "cronjob-controller"][self as usize]
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Workload<Spec, Status> {
    pub metadata: Annotated,
    pub spec: Spec,
    pub status: Status,
}

impl<Spec, Status> Workload<Spec, Status> {
    pub fn meta(&self) -> &Meta {
        &self.metadata.meta
    }
}

/// For a status field that Kubernetes leaves out when it is empty. A null removes it.
pub fn null_if_empty<T: Default + PartialEq + Serialize, S: Serializer>(value: &T, out: S) -> Result<S::Ok, S::Error> {
    Some(value).filter(|value| **value != T::default()).serialize(out)
}
