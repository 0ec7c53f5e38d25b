//! What the scheduler needs to know of a pod: very little, once it is placed.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;
use std::sync::Arc;

use jiff::Timestamp;
use muster_objects::pod::{ContainerDemand, Phase, requests};
use muster_objects::slot::SlotMarks;
use muster_objects::well_known::NODE_LOST_CONDITION;
use muster_objects::{Condition, Labels, OwnerReference, Resources};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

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
    pub footprint: Footprint,
    /// Unset while the pod is being deleted or is lost, since its replacement need not avoid it.
    pub family: Option<Family>,
    /// Whether it is marked lost, and waits for its node's return.
    pub is_lost: bool,
}

/// A hash of a controller's UID. A collision would only spread two families as one.
pub type Family = u64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pending {
    pub uid: Box<str>,
    pub version: u64,
    pub priority: i32,
    pub created: Timestamp,
    pub family: Option<Family>,
    pub demand: Arc<Demand>,
    /// The stored reason why it fits nowhere.
    pub verdict: Option<String>,
}

/// All that decides where a pod fits. Pods with equal demands wait, and are retried, as one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Demand {
    pub footprint: Footprint,
    pub node_selector: Labels,
    pub tolerations: Vec<Toleration>,
    pub is_spare: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub requests: Resources,
    pub ports: Box<[HostPort]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct HostPort {
    #[serde(rename = "hostPort")]
    number: i32,
    protocol: Box<str>,
    #[serde(rename = "hostIP")]
    address: Box<str>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct Toleration {
    key: Box<str>,
    operator: Box<str>,
    value: Box<str>,
    effect: Box<str>,
}

impl Pod {
    pub fn claim(&self) -> Option<&Claim> {
        if let Self::Placed(claim) = self { Some(claim) } else { None }
    }
}

impl Pending {
    pub fn claim_on(&self, node: Arc<str>) -> Claim {
        Claim { node, footprint: self.demand.footprint.clone(), family: self.family, is_lost: false }
    }
}

impl Demand {
    pub fn tolerates(&self, key: &str, value: &str, effect: &str) -> bool {
        self.tolerations.iter().any(|each| {
            (each.effect.is_empty() || *each.effect == *effect)
                && (each.key.is_empty() || *each.key == *key)
                && (&*each.operator == "Exists" || *each.value == *value)
        })
    }
}

impl Hash for Footprint {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.requests.iter().for_each(|amount| amount.hash(hasher));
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

/// Raw parts are parsed only for the pods that need them.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored<'a> {
    #[serde(borrow)]
    metadata: Metadata<'a>,
    #[serde(borrow)]
    spec: Spec<'a>,
    #[serde(borrow)]
    status: Status<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata<'a> {
    uid: Box<str>,
    resource_version: &'a str,
    annotations: SlotMarks,
    owner_references: Vec<OwnerReference>,
    creation_timestamp: Timestamp,
    deletion_timestamp: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec<'a> {
    node_name: String,
    scheduler_name: Option<String>,
    scheduling_gates: Vec<serde::de::IgnoredAny>,
    priority: i32,
    overhead: Resources,
    node_selector: Labels,
    #[serde(borrow)]
    containers: Option<&'a RawValue>,
    #[serde(borrow)]
    init_containers: Option<&'a RawValue>,
    #[serde(borrow)]
    tolerations: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status<'a> {
    phase: Phase,
    #[serde(borrow)]
    conditions: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerPorts {
    ports: Vec<HostPort>,
    restart_policy: String,
}

fn list<T: DeserializeOwned>(raw: Option<&RawValue>) -> serde_json::Result<Vec<T>> {
    raw.map_or(Ok(Vec::new()), |raw| serde_json::from_str(raw.get()))
}

impl Spec<'_> {
    fn footprint(&self) -> serde_json::Result<Footprint> {
        let with_ports =
            |raw: Option<&RawValue>| list::<ContainerPorts>(raw.filter(|raw| raw.get().contains("hostPort")));
        let sidecars = with_ports(self.init_containers)?.into_iter().filter(|each| each.restart_policy == "Always");
        let ports = with_ports(self.containers)?.into_iter().chain(sidecars).flat_map(|each| each.ports);
        Ok(Footprint {
            requests: requests(
                &list::<ContainerDemand>(self.containers)?,
                &list(self.init_containers)?,
                &self.overhead,
            ),
            ports: ports.filter(|port| port.number > 0).collect(),
        })
    }
}

impl Stored<'_> {
    fn view(self) -> serde_json::Result<Pod> {
        let Self { metadata, spec, status } = self;
        if status.phase.is_finished() {
            return Ok(Pod::Ignored);
        }
        let is_deleting = metadata.deletion_timestamp.is_some();
        let marked = list(status.conditions.filter(|raw| !is_deleting && raw.get().contains(NODE_LOST_CONDITION)))?;
        let is_lost = Condition::find(&marked, NODE_LOST_CONDITION).is_some_and(Condition::is_true);
        let controller = metadata.owner_references.iter().find(|owner| owner.controller);
        let family = controller.filter(|_| !is_deleting && !is_lost).map(|owner| {
            let mut hasher = DefaultHasher::new();
            owner.uid.hash(&mut hasher);
            hasher.finish()
        });
        if !spec.node_name.is_empty() {
            return Ok(Pod::Placed(Claim {
                footprint: spec.footprint()?,
                node: spec.node_name.into(),
                family,
                is_lost,
            }));
        }
        let is_foreign = spec.scheduler_name.as_deref().is_some_and(|name| name != SCHEDULER_NAME);
        if is_foreign || is_deleting || !spec.scheduling_gates.is_empty() {
            return Ok(Pod::Ignored);
        }
        let is_verdict = |it: &Condition| it.kind == POD_SCHEDULED && !it.is_true() && it.reason == UNSCHEDULABLE;
        Ok(Pod::Pending(Arc::new(Pending {
            uid: metadata.uid,
            version: metadata.resource_version.parse().unwrap_or(0),
            priority: spec.priority,
            created: metadata.creation_timestamp,
            family,
            verdict: list(status.conditions)?.into_iter().find(is_verdict).map(|verdict| verdict.message),
            demand: Arc::new(Demand {
                footprint: spec.footprint()?,
                tolerations: list(spec.tolerations)?,
                node_selector: spec.node_selector,
                is_spare: metadata.annotations.is_spare(),
            }),
        })))
    }
}

impl<'de> Deserialize<'de> for Pod {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Stored::deserialize(deserializer)?.view().map_err(D::Error::custom)
    }
}
