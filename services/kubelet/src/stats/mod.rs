//! What the node and its containers use. Nothing is measured until somebody asks.

pub mod storage;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use muster_objects::resources::{EPHEMERAL_STORAGE, MEMORY};
use muster_proto::v1::{ContainerStats, FileSystemStats, GetStatsResponse, NodeStats, PodStats};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use self::storage::Storage;
use crate::agent::{Agent, Bound};
use crate::machine::vitals::Vitals;
use crate::pod::spec::PodExt;
use crate::runtime::{PodFolders, Usage};
use crate::support::blocking;

/// A rate needs two samples. The kernel counts some CPU time in hundredths of a second, so closer ones would be coarse.
const SHORTEST_WINDOW: Duration = Duration::from_millis(500);
/// A client that asks regularly gets the average since its last question, without a wait.
const LONGEST_WINDOW: Duration = Duration::from_secs(30);
/// Bounds the work that any number of callers can cause.
const FRESH_FOR: Duration = Duration::from_secs(1);

pub async fn usage_of(agent: &Agent) -> Result<Vec<Usage>> {
    match agent.runtime.meter() {
        Some(meter) => meter.usage().await,
        None => Ok(Vec::new()),
    }
}

pub fn image_folder(agent: &Agent) -> Option<PathBuf> {
    agent.runtime.image_store()?.folder()
}

struct Sample {
    at: Instant,
    time: SystemTime,
    cpu_nanoseconds: u64,
    node: NodeStats,
    /// Those that are running.
    runs: Vec<Usage>,
}

/// A sample, with the rates since the one before.
struct Measured {
    sample: Sample,
    window: Duration,
    /// By run.
    nanocores: HashMap<String, u64>,
}

#[derive(Default)]
pub struct Sampler(Mutex<Option<Arc<Measured>>>);

impl Sampler {
    pub async fn stats(&self, agent: &Agent, pods: &[Bound], with_storage: bool) -> Result<GetStatsResponse> {
        let Some(vitals) = agent.machine.vitals() else { return simulated(agent, pods) };
        let Measured { sample, window, nanocores } = &*self.measure(agent, vitals).await?;
        let mut described = Vec::new();
        for pod in pods {
            let containers = sample.runs.iter().filter(|run| run.uid == pod.uid).map(|run| ContainerStats {
                name: run.container.clone(),
                cpu_nanocores: nanocores.get(&run.id).copied().unwrap_or(0),
                cpu_nanoseconds: run.cpu_nanoseconds,
                memory_working_set_bytes: run.working_set_bytes,
                memory_rss_bytes: run.rss_bytes,
                writable_layer_bytes: run.writable_layer.bytes,
            });
            let Some(mut stats) = pod_stats(pod, containers.collect()) else { continue };
            if with_storage {
                let storage = Storage::measure(&PodFolders::new(&vitals.data_dir), &pod.uid, &sample.runs).await?;
                stats.ephemeral_storage_bytes = Some(storage.ephemeral().bytes);
                let volumes = storage.on_disk.into_iter().chain(storage.in_memory);
                stats.volume_bytes = volumes.map(|(name, size)| (name, size.bytes)).collect();
            }
            described.push(stats);
        }
        let (time, window) = (Some(sample.time.into()), (*window).try_into().ok());
        Ok(GetStatsResponse { time, window, node: Some(sample.node.clone()), pods: described })
    }

    async fn measure(&self, agent: &Agent, vitals: &Arc<Vitals>) -> Result<Arc<Measured>> {
        let mut last = self.0.lock().await;
        if let Some(fresh) = last.as_ref().filter(|last| last.sample.at.elapsed() < FRESH_FOR) {
            return Ok(fresh.clone());
        }
        let sample = Sample::take(agent, vitals).await?;
        let earlier = last.as_ref().map(|last| &last.sample).filter(|earlier| earlier.at.elapsed() < LONGEST_WINDOW);
        let measured = match earlier.filter(|earlier| sample.runs.iter().all(|run| earlier.run(&run.id).is_some())) {
            Some(earlier) => sample.since(earlier),
            None => {
                sleep(SHORTEST_WINDOW).await;
                Sample::take(agent, vitals).await?.since(&sample)
            }
        };
        Ok(last.insert(Arc::new(measured)).clone())
    }
}

impl Sample {
    async fn take(agent: &Agent, vitals: &Arc<Vitals>) -> Result<Self> {
        let (vitals, images, mut runs) = (vitals.clone(), image_folder(agent), usage_of(agent).await?);
        runs.retain(|run| run.is_running);
        blocking(move || {
            let (memory, pids) = (vitals.memory().unwrap_or_default(), vitals.pids().unwrap_or_default());
            let node = NodeStats {
                cpu_nanocores: 0,
                memory_working_set_bytes: memory.used(),
                memory_available_bytes: memory.available,
                pids: pids.used(),
                pids_available: pids.available,
                file_systems: vitals.file_systems(images.as_deref()),
            };
            let cpu_nanoseconds = vitals.cpu_nanoseconds().unwrap_or(0);
            Ok(Self { at: Instant::now(), time: SystemTime::now(), cpu_nanoseconds, node, runs })
        })
        .await
    }

    fn run(&self, id: &str) -> Option<&Usage> {
        self.runs.iter().find(|run| run.id == id)
    }

    /// A run that the earlier sample lacks has used all its time since.
    fn since(mut self, earlier: &Self) -> Measured {
        let window = self.at - earlier.at;
        let rate = |now: u64, before| (now.saturating_sub(before) as f64 / window.as_secs_f64()) as u64;
        self.node.cpu_nanocores = rate(self.cpu_nanoseconds, earlier.cpu_nanoseconds);
        let before = |run: &Usage| earlier.run(&run.id).map_or(0, |run| run.cpu_nanoseconds);
        let nanocores = self.runs.iter().map(|run| (run.id.clone(), rate(run.cpu_nanoseconds, before(run)))).collect();
        Measured { sample: self, window, nanocores }
    }
}

/// Unset if nothing of it runs.
fn pod_stats(pod: &Bound, mut containers: Vec<ContainerStats>) -> Option<PodStats> {
    containers.sort_by(|one, other| one.name.cmp(&other.name));
    let (namespace, name, uid) = (pod.key.namespace.to_string(), pod.key.name.to_string(), pod.uid.to_string());
    (!containers.is_empty()).then(|| PodStats { namespace, name, uid, containers, ..PodStats::default() })
}

/// Nothing runs, so nothing is used.
fn simulated(agent: &Agent, pods: &[Bound]) -> Result<GetStatsResponse> {
    let mut described = Vec::new();
    for bound in pods {
        let pod: Pod = serde_json::from_slice(&bound.json)?;
        let status = pod.stored_status();
        let all = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
        let running = all.filter(|each| each.state.as_ref().is_some_and(|state| state.running.is_some()));
        let idle = running.map(|each| ContainerStats { name: each.name.clone(), ..ContainerStats::default() });
        described.extend(pod_stats(bound, idle.collect()));
    }
    let [memory, disk] = [MEMORY, EPHEMERAL_STORAGE].map(|name| agent.machine.capacity_of(name));
    let file_systems =
        vec![FileSystemStats { capacity_bytes: disk, available_bytes: disk, ..FileSystemStats::default() }];
    let node = NodeStats { memory_available_bytes: memory, file_systems, ..NodeStats::default() };
    let (time, window) = (Some(SystemTime::now().into()), SHORTEST_WINDOW.try_into().ok());
    Ok(GetStatsResponse { time, window, node: Some(node), pods: described })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_of_the_time_between_two_samples_and_never_negative() {
        let start = Instant::now();
        let sample = |second, cpu_nanoseconds, runs: &[(&str, u64)]| {
            let run =
                |&(id, cpu_nanoseconds): &(&str, u64)| Usage { id: id.into(), cpu_nanoseconds, ..Usage::default() };
            let (at, runs) = (start + Duration::from_secs(second), runs.iter().map(run).collect());
            Sample { at, time: SystemTime::UNIX_EPOCH, cpu_nanoseconds, node: NodeStats::default(), runs }
        };
        let earlier = sample(0, 1000, &[("old", 100), ("shrunk", 50)]);
        let measured = sample(2, 5000, &[("old", 700), ("shrunk", 40), ("new", 80)]).since(&earlier);
        assert_eq!(measured.sample.node.cpu_nanocores, 2000);
        assert_eq!(["old", "shrunk", "new"].map(|id| measured.nanocores[id]), [300, 0, 40]);
    }
}
