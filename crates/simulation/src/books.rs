//! The stored objects, as the checks read them. It shares no view, name or sum with the code under test.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use muster_objects::Key;
use muster_store::simulated::Committed;
use serde::Deserialize;
use serde::de::{DeserializeOwned, Deserializer, Error};

type ByName<T> = BTreeMap<Arc<str>, T>;

#[derive(Default)]
pub struct Books {
    pub version: u64,
    /// What outlasts a crash of the store.
    pub disk: BTreeMap<(&'static str, Key), Committed>,
    pub pods: ByName<Pod>,
    pub nodes: ByName<Node>,
    pub sets: ByName<Set>,
    pub quota: Option<Quota>,
    /// Each set's replica counts, with the versions at which they were stored.
    pub scales: ByName<Vec<(u64, usize)>>,
    /// The names of the pods that have ever been marked lost.
    pub once_lost: BTreeSet<String>,
}

impl Books {
    /// Gives the pod that the change replaced, if any.
    pub fn enter(&mut self, change: Committed) -> Result<Option<Pod>> {
        let (name, mut replaced) = (&change.key.name, None);
        match change.resource {
            "pods" => {
                replaced = put(&mut self.pods, &change)?;
                if let Some(pod) = self.pods.get_mut(name) {
                    pod.version = change.version;
                    self.once_lost.extend(pod.is_lost().then(|| name.to_string()));
                }
            }
            "nodes" => drop(put(&mut self.nodes, &change)?),
            "replicationcontrollers" => {
                put(&mut self.sets, &change)?;
                let replicas = self.sets.get(name).map_or(0, |set| set.spec.replicas);
                self.scales.entry(name.clone()).or_default().push((change.version, replicas));
            }
            "resourcequotas" => self.quota = Some(serde_json::from_slice(&change.json)?),
            _ => {}
        }
        self.version = change.version;
        let place = (change.resource, change.key.clone());
        if change.removed {
            self.disk.remove(&place);
        } else {
            self.disk.insert(place, change);
        }
        Ok(replaced)
    }

    pub fn pods_on(&self, node: &str) -> impl Iterator<Item = &Pod> {
        self.pods.values().filter(move |pod| pod.spec.node_name == node)
    }

    pub fn active_pods_of(&self, set: &str) -> impl Iterator<Item = &Pod> {
        self.pods.values().filter(move |pod| pod.is_active() && pod.set() == set)
    }

    /// Each slot once, at its largest pod. A pod that is finished, or being deleted on a lost node, is free.
    pub fn usage(&self) -> Amounts {
        let mut slots = BTreeMap::<&str, u64>::new();
        for pod in self.pods.values().filter(|pod| !(pod.is_finished() || pod.is_deleting() && pod.is_lost())) {
            let largest = slots.entry(pod.slot()).or_default();
            *largest = pod.spec.cpu().max(*largest);
        }
        Amounts { pods: slots.len() as u64 * WHOLE, cpu: slots.values().sum() }
    }
}

fn put<T: DeserializeOwned>(objects: &mut ByName<T>, change: &Committed) -> Result<Option<T>> {
    Ok(match change.removed {
        true => objects.remove(&change.key.name),
        false => objects.insert(change.key.name.clone(), serde_json::from_slice(&change.json)?),
    })
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Object<Spec: Default, Status: Default> {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
    #[serde(skip)]
    pub version: u64,
}

pub type Pod = Object<PodSpec, Status>;
pub type Node = Object<NodeSpec, Status>;
pub type Set = Object<SetSpec, SetStatus>;
pub type Quota = Object<Limits, Limits>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub uid: String,
    deletion_timestamp: Option<String>,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    /// Empty until it is bound.
    pub node_name: String,
    containers: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    resources: Resources,
}

#[derive(Deserialize)]
struct Resources {
    requests: Amounts,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Status {
    phase: String,
    conditions: Vec<Condition>,
}

#[derive(Deserialize)]
struct Condition {
    r#type: String,
    status: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    pub taints: Vec<serde::de::IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SetSpec {
    pub replicas: usize,
    pub template: Pod,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SetStatus {
    pub replicas: usize,
    pub ready_replicas: usize,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Limits {
    pub hard: Amounts,
    pub used: Amounts,
}

/// One pod, or one CPU.
pub const WHOLE: u64 = 1000;

/// In thousandths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Amounts {
    #[serde(deserialize_with = "thousandths")]
    pub pods: u64,
    #[serde(alias = "requests.cpu", deserialize_with = "thousandths")]
    pub cpu: u64,
}

fn thousandths<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let text = String::deserialize(deserializer)?;
    let (digits, unit) = text.strip_suffix('m').map_or((&*text, WHOLE), |digits| (digits, 1));
    digits.parse().map(|number: u64| number * unit).map_err(D::Error::custom)
}

impl PodSpec {
    pub fn cpu(&self) -> u64 {
        self.containers.iter().map(|container| container.resources.requests.cpu).sum()
    }
}

impl<Spec: Default> Object<Spec, Status> {
    pub fn is_ready(&self) -> bool {
        self.has("Ready")
    }

    fn has(&self, condition: &str) -> bool {
        self.status.conditions.iter().any(|each| each.r#type == condition && each.status == "True")
    }
}

impl Pod {
    pub fn set(&self) -> &str {
        self.metadata.labels.get("app").map_or("", String::as_str)
    }

    pub fn slot(&self) -> &str {
        self.metadata.annotations.get("muster.io/slot").unwrap_or(&self.metadata.uid)
    }

    pub fn covers(&self) -> Option<&str> {
        self.metadata.annotations.get("muster.io/covers").map(String::as_str)
    }

    pub fn is_lost(&self) -> bool {
        self.has("muster.io/NodeLost")
    }

    pub fn is_deleting(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn is_finished(&self) -> bool {
        matches!(&*self.status.phase, "Failed" | "Succeeded")
    }

    pub fn is_active(&self) -> bool {
        !self.is_deleting() && !self.is_finished()
    }

    pub fn summary(&self) -> String {
        let states = [(self.is_ready(), ", ready"), (self.is_lost(), ", lost"), (self.is_deleting(), ", deleting")];
        let states = String::from_iter(states.into_iter().filter_map(|(holds, word)| holds.then_some(word)));
        let covers = self.covers().map(|name| format!(", covers {name}")).unwrap_or_default();
        format!("{} on {:?}, {}m{states}{covers}", self.status.phase, self.spec.node_name, self.spec.cpu())
    }
}
