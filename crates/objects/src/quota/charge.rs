//! What one object takes, under each name that a quota can limit.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::scope::Traits;
use super::{COMPUTE, COUNTED, LOAD_BALANCERS, NODE_PORTS, OF_CLASS, REQUESTED_STORAGE};
use crate::demand::{SpecDemand, StatedDemand};
use crate::pod::Phase;
use crate::resources::{CPU, HUGE_PAGES, MEMORY};
use crate::well_known::{NODE_LOST_CONDITION, PERSISTENT_VOLUME_CLAIMS, PODS, SERVICES, SLOT_ANNOTATION};
use crate::{Quantity, Resources};

const UNIT: i128 = 1000;

#[derive(Debug, Default)]
pub struct Charge {
    pub(super) uid: Box<str>,
    /// A spare's. Any other object has a slot to itself.
    slot: Option<Box<str>>,
    /// In thousandths.
    amounts: BTreeMap<String, i128>,
    pub(super) traits: Traits,
    demand: SpecDemand,
}

impl Charge {
    /// For a stored object of any resource. Most are only counted, and their JSON is not read.
    pub fn of(resource: &str, uid: &str, json: &[u8]) -> serde_json::Result<Self> {
        let mut charge = Self { uid: uid.into(), ..Self::default() };
        charge.amounts.insert(format!("count/{resource}"), UNIT);
        if COUNTED.contains(&resource) {
            charge.amounts.insert(resource.into(), UNIT);
        }
        match resource {
            PODS => charge.add_pod(serde_json::from_slice(json)?),
            SERVICES => charge.add_service(&serde_json::from_slice(json)?),
            PERSISTENT_VOLUME_CLAIMS => charge.add_claim(&serde_json::from_slice(json)?),
            _ => {}
        }
        Ok(charge)
    }

    /// For the same object once it is gone.
    pub fn released(self) -> Self {
        Self { amounts: BTreeMap::new(), ..self }
    }

    pub(super) fn slot(&self) -> &str {
        self.slot.as_ref().unwrap_or(&self.uid)
    }

    pub(super) fn amount(&self, name: &str) -> i128 {
        self.amounts.get(name).copied().unwrap_or(0)
    }

    /// Only CPU and memory must be stated where they are limited.
    pub(super) fn containers_without(&self, name: &str) -> Vec<&str> {
        let (list, resource) = name.split_once('.').unwrap_or(("requests", name));
        if ![CPU, MEMORY].contains(&resource) {
            return Vec::new();
        }
        let open = self.demand.containers().filter(|container| match list {
            "requests" => !container.resources.requests.contains_key(resource),
            "limits" => !container.resources.limits.contains_key(resource),
            _ => false,
        });
        let mut names = Vec::from_iter(open.map(|container| &*container.name));
        names.sort_unstable();
        names
    }

    fn add_pod(&mut self, Pod { metadata, spec, status }: Pod) {
        let is_lost = status.conditions.iter().any(|it| &*it.r#type == NODE_LOST_CONDITION && &*it.status == "True");
        let demand =
            SpecDemand { containers: spec.containers, init_containers: spec.init_containers, overhead: spec.overhead };
        let (requests, limits) = (demand.requests(), demand.limits());
        if is_lost && metadata.deletion_timestamp.is_some() {
            // Nothing can confirm its end, so it would hold its share for as long as its node is away.
            self.amounts.clear();
        } else if status.phase.is_finished() {
            self.amounts.remove(PODS);
        } else {
            self.add_compute(&requests, &limits);
        }
        self.slot = metadata.annotations.get(SLOT_ANNOTATION).cloned();
        self.traits = Traits::Pod {
            has_deadline: spec.active_deadline_seconds.is_some(),
            is_best_effort: demand.is_best_effort(),
            looks_across_namespaces: looks_across_namespaces(&spec.affinity),
            priority_class: spec.priority_class_name.filter(|name| !name.is_empty()),
        };
        self.demand = demand;
    }

    fn add_compute(&mut self, requests: &Resources, limits: &Resources) {
        let millis = |name, amount: i128| if name == CPU { amount } else { amount.saturating_mul(UNIT) };
        for (name, amount) in requests.iter() {
            self.amounts.insert(format!("requests.{name}"), millis(name, amount));
            if COMPUTE.contains(&name) || name.starts_with(HUGE_PAGES) {
                self.amounts.insert(name.into(), millis(name, amount));
            }
        }
        for name in COMPUTE {
            self.amounts.insert(format!("limits.{name}"), millis(name, limits.get(name)));
        }
    }

    fn add_service(&mut self, service: &Value) {
        let ports = service["spec"]["ports"].as_array().into_iter().flatten();
        let node_ports = ports.filter(|port| port["nodePort"].as_u64().is_some_and(|number| number > 0));
        self.amounts.insert(NODE_PORTS.into(), node_ports.map(|_| UNIT).sum());
        if service["spec"]["type"] == "LoadBalancer" {
            self.amounts.insert(LOAD_BALANCERS.into(), UNIT);
        }
    }

    fn add_claim(&mut self, claim: &Value) {
        let (spec, status) = (&claim["spec"], &claim["status"]);
        let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(Box::<str>::from);
        // A volume that was expanded stays large when its claim asks for less again.
        let sizes = [&spec["resources"]["requests"]["storage"], &status["allocatedResources"]["storage"]];
        let bytes = sizes.into_iter().filter_map(|size| size.as_str()?.parse().ok()).map(Quantity::units).max();
        let storage = i128::from(bytes.unwrap_or(0)) * UNIT;
        self.amounts.insert(REQUESTED_STORAGE.into(), storage);
        let annotated = text(&claim["metadata"]["annotations"][crate::storage::OLD_CLASS_ANNOTATION]);
        if let Some(class) = text(&spec["storageClassName"]).or(annotated) {
            self.amounts.insert(format!("{class}{OF_CLASS}{PERSISTENT_VOLUME_CLAIMS}"), UNIT);
            self.amounts.insert(format!("{class}{OF_CLASS}{REQUESTED_STORAGE}"), storage);
        }
        let classes = [
            &spec["volumeAttributesClassName"],
            &status["currentVolumeAttributesClassName"],
            &status["modifyVolumeStatus"]["targetVolumeAttributesClassName"],
        ];
        self.traits = Traits::Claim { attributes_classes: classes.into_iter().filter_map(text).collect() };
    }
}

fn looks_across_namespaces(affinity: &Value) -> bool {
    ["podAffinity", "podAntiAffinity"].iter().any(|sense| {
        let list = |name| affinity[sense][name].as_array().into_iter().flatten();
        let preferred = list("preferredDuringSchedulingIgnoredDuringExecution").map(|it| &it["podAffinityTerm"]);
        let mut terms = list("requiredDuringSchedulingIgnoredDuringExecution").chain(preferred);
        terms.any(|term| !term["namespaces"][0].is_null() || !term["namespaceSelector"].is_null())
    })
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pod {
    metadata: PodMetadata,
    spec: PodSpec,
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodMetadata {
    annotations: BTreeMap<Box<str>, Box<str>>,
    deletion_timestamp: Option<Box<str>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    containers: Vec<StatedDemand>,
    init_containers: Vec<StatedDemand>,
    overhead: Resources,
    active_deadline_seconds: Option<i64>,
    priority_class_name: Option<Box<str>>,
    affinity: Value,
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
    r#type: Box<str>,
    status: Box<str>,
}
