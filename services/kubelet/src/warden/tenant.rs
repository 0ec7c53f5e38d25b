//! A pod as the warden sees it: what it asked for, and what it holds. It does no I/O.

use std::time::Duration;

use muster_objects::demand::SpecDemand;
use muster_objects::resources::EPHEMERAL_STORAGE;
use muster_objects::{Key, Labels, Quantity};
use serde::Deserialize;

use super::plan::Candidate;
use crate::agent::Bound;
use crate::machine::thresholds::Signal;
use crate::pod::admission::is_critical;
use crate::pod::spec::grace_of;
use crate::runtime::Uid;
use crate::stats::storage::{Size, Storage};

pub struct Tenant {
    pub key: Key,
    pub uid: Uid,
    /// It is never evicted.
    pub is_critical: bool,
    pub grace: Duration,
    priority: i32,
    demand: SpecDemand,
    /// Of `emptyDir` volumes on disk. The kernel holds those in memory to their size.
    volume_limits: Vec<(String, Quantity)>,
}

/// What the end of a pod would free. What was not measured is zero.
#[derive(Default)]
pub struct Holdings {
    /// Without file cache, and without its volumes.
    pub memory: u64,
    /// With shared memory, and with the file cache that is in use.
    pub working_set: u64,
    pub tasks: u64,
    pub storage: Storage,
}

impl Tenant {
    pub fn read(pod: &Bound) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Pod<S> {
            #[serde(default)]
            metadata: Metadata,
            spec: S,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Metadata {
            annotations: Labels,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Spec {
            priority: i32,
            termination_grace_period_seconds: Option<i64>,
            volumes: Vec<Volume>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Volume {
            name: String,
            empty_dir: EmptyDir,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct EmptyDir {
            medium: String,
            size_limit: Option<Quantity>,
        }
        let Pod::<Spec> { metadata, spec } = serde_json::from_slice(&pod.json)?;
        let on_disk = spec.volumes.into_iter().filter(|volume| volume.empty_dir.medium.is_empty());
        let limits = on_disk.filter_map(|volume| Some((volume.name, volume.empty_dir.size_limit?)));
        Ok(Self {
            key: pod.key.clone(),
            uid: pod.uid.clone(),
            is_critical: is_critical(spec.priority, &metadata.annotations),
            grace: grace_of(spec.termination_grace_period_seconds),
            priority: spec.priority,
            demand: serde_json::from_slice::<Pod<SpecDemand>>(&pod.json)?.spec,
            volume_limits: limits.filter(|(_, limit)| limit.units() > 0).collect(),
        })
    }

    pub fn has_storage_limits(&self) -> bool {
        !self.volume_limits.is_empty() || self.demand.limits().ephemeral_storage > 0
    }

    /// The limit that it is over, in Kubernetes' words.
    pub fn overrun(&self, storage: &Storage) -> Option<String> {
        let exceeds = |size: Size, limit: Quantity| limit.units() > 0 && i128::from(size.bytes) > limit.units().into();
        let is_overfull =
            |(name, limit): &&(String, Quantity)| storage.on_disk.get(name).is_some_and(|size| exceeds(*size, *limit));
        if let Some((name, limit)) = self.volume_limits.iter().find(is_overfull) {
            return Some(format!("Usage of EmptyDir volume {name:?} exceeds the limit \"{limit}\". "));
        }
        let total = Quantity::from_bytes(self.demand.limits().ephemeral_storage.try_into().unwrap_or(i64::MAX));
        if exceeds(storage.ephemeral(), total) {
            return Some(format!("Pod ephemeral local storage usage exceeds the total limit of containers {total}. "));
        }
        self.demand.containers().find_map(|container| {
            let (name, limit) = (&*container.name, *container.resources.limits.get(EPHEMERAL_STORAGE)?);
            let message = || format!("Container {name} exceeded its local ephemeral storage limit \"{limit}\". ");
            exceeds(storage.of_container(name), limit).then(message)
        })
    }

    /// `shares_disk` if the images are on the file system of the data directory.
    pub fn candidate(&self, signal: Signal, holds: &Holdings, shares_disk: bool) -> Candidate {
        let disk = match signal {
            _ if shares_disk => holds.storage.ephemeral(),
            Signal::ImageBytes | Signal::ImageInodes => holds.storage.layers.values().copied().sum(),
            _ => holds.storage.in_folder(),
        };
        let used = match signal {
            Signal::Memory => holds.all_memory().max(holds.working_set),
            Signal::Pids => holds.tasks,
            Signal::NodeBytes | Signal::ImageBytes => disk.bytes,
            Signal::NodeInodes | Signal::ImageInodes => disk.inodes,
        };
        let requested = self.demand.requests().get(signal.resource()).try_into().unwrap_or(u64::MAX);
        Candidate { priority: self.priority, requested, used }
    }
}

impl Holdings {
    pub fn all_memory(&self) -> u64 {
        self.memory.saturating_add(self.storage.in_memory.values().copied().sum::<Size>().bytes)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn tenant() -> Tenant {
        let limited = |name, limit| json!({"name": name, "resources": {"limits": {"ephemeral-storage": limit}}});
        let pod = json!({"spec": {
            "containers": [limited("a", "1Ki"), limited("b", "3Ki")],
            "volumes": [
                {"name": "small", "emptyDir": {"sizeLimit": "2Ki"}},
                {"name": "ram", "emptyDir": {"medium": "Memory", "sizeLimit": "1"}},
            ],
        }});
        let json = pod.to_string().into();
        Tenant::read(&Bound { key: Key::new("shop", "app"), uid: "u".into(), json, is_finished: false }).unwrap()
    }

    fn storage(volume: u64, log: u64, layer: u64) -> Storage {
        let one = |name: &str, bytes| [(name.to_owned(), Size { bytes, inodes: 1 })].into();
        Storage {
            on_disk: one("small", volume),
            in_memory: one("ram", 9000),
            logs: one("a", log),
            layers: one("a", layer),
        }
    }

    #[test]
    fn each_storage_limit_holds_to_the_byte() {
        let overrun = |volume, log, layer| tenant().overrun(&storage(volume, log, layer)).unwrap_or_default();
        assert_eq!(overrun(2048, 1000, 24), "");
        assert_eq!(overrun(2049, 0, 0), "Usage of EmptyDir volume \"small\" exceeds the limit \"2Ki\". ");
        assert_eq!(overrun(0, 1000, 25), "Container a exceeded its local ephemeral storage limit \"1Ki\". ");
        assert!(overrun(2048, 2049, 0).ends_with("exceeds the total limit of containers 4Ki. "));
    }

    #[test]
    fn a_pod_is_charged_only_for_what_it_holds_of_the_resource_that_is_short() {
        let holds = Holdings { memory: 5, working_set: 0, tasks: 3, storage: storage(100, 20, 1) };
        let used = |signal, shares_disk| tenant().candidate(signal, &holds, shares_disk).used;
        assert_eq!(
            [used(Signal::Memory, true), used(Signal::Pids, true), used(Signal::NodeInodes, true)],
            [9005, 3, 3]
        );
        assert_eq!(
            [used(Signal::NodeBytes, true), used(Signal::NodeBytes, false), used(Signal::ImageBytes, false)],
            [121, 120, 1]
        );
    }
}
