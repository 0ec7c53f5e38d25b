//! Reads a stored pod. Raw parts are parsed only for the pods that need them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use jiff::Timestamp;
use muster_objects::placement::NodeRules;
use muster_objects::pod::{ContainerDemand, Phase, requests};
use muster_objects::well_known::NODE_LOST_CONDITION;
use muster_objects::{Condition, Labels, OwnerReference, Resources};
use serde::de::{DeserializeOwned, Error, IgnoredAny};
use serde::{Deserialize, Deserializer};
use serde_json::Result;
use serde_json::value::RawValue;

use super::{
    Claim, ClaimName, Demand, Footprint, HostPort, POD_SCHEDULED, Pending, Pod, Profile, SCHEDULER_NAME, UNSCHEDULABLE,
};
use crate::rules::{Constraint, PodAffinity};
use crate::shared::Pool;

thread_local! {
    static PROFILES: Pool<Profile> = Pool::default();
    static NODE_NAMES: Pool<str> = Pool::default();
}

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
    namespace: &'a str,
    name: &'a str,
    uid: &'a str,
    resource_version: &'a str,
    labels: Labels,
    annotations: Marks,
    owner_references: Vec<OwnerReference>,
    creation_timestamp: Timestamp,
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Marks {
    #[serde(rename = "muster.io/covers")]
    covers: Option<IgnoredAny>,
    #[serde(rename = "muster.io/replaces")]
    replaces: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec<'a> {
    node_name: &'a str,
    scheduler_name: Option<String>,
    scheduling_gates: Vec<IgnoredAny>,
    priority: i32,
    preemption_policy: &'a str,
    overhead: Resources,
    #[serde(borrow)]
    node_selector: Option<&'a RawValue>,
    #[serde(borrow)]
    containers: Option<&'a RawValue>,
    #[serde(borrow)]
    init_containers: Option<&'a RawValue>,
    #[serde(borrow)]
    tolerations: Option<&'a RawValue>,
    #[serde(borrow)]
    affinity: Option<&'a RawValue>,
    #[serde(borrow)]
    topology_spread_constraints: Option<&'a RawValue>,
    #[serde(borrow)]
    volumes: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status<'a> {
    phase: Phase,
    nominated_node_name: String,
    #[serde(borrow)]
    conditions: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerPorts {
    ports: Vec<HostPort>,
    restart_policy: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    name: Box<str>,
    persistent_volume_claim: Option<ClaimSource>,
    ephemeral: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimSource {
    claim_name: Box<str>,
}

fn read<T: DeserializeOwned + Default>(raw: Option<&RawValue>) -> Result<T> {
    raw.map_or_else(|| Ok(T::default()), |raw| serde_json::from_str(raw.get()))
}

fn read_if_it_mentions<T: DeserializeOwned + Default>(raw: Option<&RawValue>, text: &str) -> Result<T> {
    read(raw.filter(|raw| raw.get().contains(text)))
}

impl Spec<'_> {
    fn footprint(&self) -> Result<Footprint> {
        let with_ports = |raw| read_if_it_mentions::<Vec<ContainerPorts>>(raw, "hostPort");
        let sidecars = with_ports(self.init_containers)?.into_iter().filter(|each| each.restart_policy == "Always");
        let ports = with_ports(self.containers)?.into_iter().chain(sidecars).flat_map(|each| each.ports);
        let (main, init): (Vec<ContainerDemand>, Vec<_>) = (read(self.containers)?, read(self.init_containers)?);
        Ok(Footprint {
            requests: requests(&main, &init, &self.overhead),
            ports: ports.filter(|port| port.number > 0).collect(),
        })
    }

    fn node_rules(&self) -> Result<NodeRules> {
        let (node_selector, affinity) = (read(self.node_selector)?, read(self.affinity)?);
        Ok(NodeRules { node_selector, affinity, tolerations: read(self.tolerations)? })
    }
}

impl Stored<'_> {
    fn volume_claims(&self) -> Result<Box<[ClaimName]>> {
        let Metadata { name: pod, uid, .. } = self.metadata;
        let claim = |volume: Volume| match volume.persistent_volume_claim {
            Some(source) => Some(ClaimName { name: source.claim_name, owner: None }),
            None => volume
                .ephemeral
                .map(|_| ClaimName { name: format!("{pod}-{}", volume.name).into(), owner: Some(uid.into()) }),
        };
        // Both `persistentVolumeClaim` and `volumeClaimTemplate` have the word.
        Ok(read_if_it_mentions::<Vec<Volume>>(self.spec.volumes, "Claim")?.into_iter().filter_map(claim).collect())
    }

    fn profile(&mut self) -> Result<Arc<Profile>> {
        let volume_claims = self.volume_claims()?;
        let Self { metadata, spec, .. } = self;
        let (namespace, labels) = (metadata.namespace, std::mem::take(&mut metadata.labels));
        let family = metadata.owner_references.iter().find(|owner| owner.controller).map(|owner| {
            let mut hasher = DefaultHasher::new();
            owner.uid.hash(&mut hasher);
            hasher.finish()
        });
        let mut rules = read_if_it_mentions::<PodAffinity>(spec.affinity, "podA")?.rules(namespace, &labels);
        if spec.topology_spread_constraints.is_some() {
            let constraints: Vec<Constraint> = read(spec.topology_spread_constraints)?;
            rules.extend(Constraint::rules(&constraints, namespace, &labels, &spec.node_rules()?));
        }
        let (priority, footprint, rules) = (spec.priority, spec.footprint()?, rules.into());
        let profile =
            Profile { namespace: namespace.into(), labels, priority, family, footprint, rules, volume_claims };
        Ok(PROFILES.with(|pool| pool.share(profile)))
    }

    fn view(mut self) -> Result<Pod> {
        let is_deleting = self.metadata.deletion_timestamp.is_some();
        let is_foreign = self.spec.scheduler_name.as_deref().is_some_and(|name| name != SCHEDULER_NAME);
        let is_held = is_foreign || is_deleting || !self.spec.scheduling_gates.is_empty();
        if self.status.phase.is_finished() || (self.spec.node_name.is_empty() && is_held) {
            return Ok(Pod::Ignored);
        }
        let profile = self.profile()?;
        let Self { metadata, spec, status } = self;
        if !spec.node_name.is_empty() {
            let marked: Vec<_> = read_if_it_mentions(status.conditions, NODE_LOST_CONDITION)?;
            return Ok(Pod::Placed(Claim {
                node: NODE_NAMES.with(|pool| pool.share(spec.node_name)),
                uid: metadata.uid.parse().unwrap_or_default(),
                profile,
                is_lost: !is_deleting && Condition::find(&marked, NODE_LOST_CONDITION).is_some_and(Condition::is_true),
                is_deleting,
            }));
        }
        let is_verdict = |it: &Condition| it.kind == POD_SCHEDULED && !it.is_true() && it.reason == UNSCHEDULABLE;
        let Marks { covers, replaces } = metadata.annotations;
        Ok(Pod::Pending(Arc::new(Pending {
            uid: metadata.uid.into(),
            version: metadata.resource_version.parse().unwrap_or(0),
            created: metadata.creation_timestamp,
            verdict: read::<Vec<_>>(status.conditions)?.into_iter().find(is_verdict).map(|verdict| verdict.message),
            demand: Arc::new(Demand {
                profile,
                nodes: spec.node_rules()?,
                is_spare: covers.is_some(),
                // Neither a spare nor a pod that only moves a replica is worth a running pod.
                may_preempt: spec.preemption_policy != "Never" && covers.is_none() && replaces.is_none(),
                nominated: Some(status.nominated_node_name).filter(|name| !name.is_empty()).map(Arc::from),
            }),
        })))
    }
}

impl<'de> Deserialize<'de> for Pod {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        Stored::deserialize(deserializer)?.view().map_err(D::Error::custom)
    }
}
