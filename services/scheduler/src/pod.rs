//! What the scheduler needs to know of a pod: very little, once it is placed.

mod stored;

use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::sync::Arc;

use jiff::Timestamp;
use muster_objects::placement::NodeRules;
use muster_objects::{Labels, Resources};
use serde::Deserialize;
use uuid::Uuid;

use crate::rules::Rule;

pub const SCHEDULER_NAME: &str = "default-scheduler";
pub const POD_SCHEDULED: &str = "PodScheduled";
pub const UNSCHEDULABLE: &str = "Unschedulable";

#[derive(Clone, Debug, PartialEq)]
pub enum Pod {
    Placed(Claim),
    Pending(Arc<Pending>),
    /// It takes no room, and is not this scheduler's to place now.
    Ignored,
}

/// A pod's share of a node.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub node: Arc<str>,
    /// A quarter of the memory that its text would take.
    pub uid: Uuid,
    pub profile: Arc<Profile>,
    /// Whether it is marked lost, and waits for its node's return.
    pub is_lost: bool,
    pub is_deleting: bool,
}

/// What other pods see of a pod. Replicas share one.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct Profile {
    pub namespace: Box<str>,
    pub labels: Labels,
    pub priority: i32,
    pub family: Option<Family>,
    pub footprint: Footprint,
    pub rules: Box<[Rule]>,
    pub volume_claims: Box<[ClaimName]>,
}

/// A PersistentVolumeClaim that a pod uses.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct ClaimName {
    pub name: Box<str>,
    /// For an `ephemeral` volume: the UID of the pod, which must own the claim.
    pub owner: Option<Box<str>>,
}

/// A hash of a controller's UID. A collision would only spread two families as one.
pub type Family = u64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pending {
    pub uid: Box<str>,
    pub version: u64,
    pub created: Timestamp,
    pub demand: Arc<Demand>,
    /// The stored reason why it fits nowhere.
    pub verdict: Option<String>,
}

/// All that decides where a pod fits. Pods with equal demands wait, and are retried, as one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Demand {
    pub profile: Arc<Profile>,
    pub nodes: NodeRules,
    pub is_spare: bool,
    pub may_preempt: bool,
    /// Where it has preempted others.
    pub nominated: Option<Arc<str>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub requests: Resources,
    pub ports: Vec<HostPort>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct HostPort {
    #[serde(rename = "hostPort")]
    pub number: i32,
    pub protocol: Box<str>,
    #[serde(rename = "hostIP")]
    address: Box<str>,
}

impl Pod {
    pub fn claim(&self) -> Option<&Claim> {
        if let Self::Placed(claim) = self { Some(claim) } else { None }
    }
}

impl Claim {
    /// Unset while the pod is being deleted or is lost, since its replacement need not avoid it.
    pub fn family(&self) -> Option<Family> {
        self.profile.family.filter(|_| !self.is_deleting && !self.is_lost)
    }
}

impl Pending {
    pub fn claim_on(&self, node: Arc<str>) -> Claim {
        let (uid, profile) = (self.uid.parse().unwrap_or_default(), self.demand.profile.clone());
        Claim { node, uid, profile, is_lost: false, is_deleting: false }
    }
}

impl Footprint {
    pub fn add(&mut self, other: &Self) {
        self.requests.add(&other.requests);
        self.ports.extend_from_slice(&other.ports);
    }

    pub fn subtract(&mut self, other: &Self) {
        self.requests.subtract(&other.requests);
        for port in &other.ports {
            if let Some(index) = self.ports.iter().position(|taken| taken == port) {
                self.ports.swap_remove(index);
            }
        }
    }
}

impl Hash for Footprint {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.requests.iter().for_each(|(_, amount)| amount.hash(hasher));
        self.ports.hash(hasher);
    }
}

impl HostPort {
    pub fn clashes_with(&self, other: &Self) -> bool {
        let specific = |port: &Self| port.address.parse::<IpAddr>().ok().filter(|address| !address.is_unspecified());
        (self.number, &self.protocol) == (other.number, &other.protocol)
            && specific(self).zip(specific(other)).is_none_or(|(one, other)| one == other)
    }
}
