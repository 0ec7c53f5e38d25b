//! Keeps a node from running out of memory, disk or PIDs, and pods within their storage limits.
//!
//! A round on a healthy node reads a few kernel files and nothing else. Pods are measured only under pressure, or if
//! they have a storage limit or the node a memory reservation.

mod collect;
mod oom;
mod plan;
mod policy;
mod tenant;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use muster_control::Severity;
use muster_objects::Quantity;
use tokio::time::{Instant, sleep};

use self::plan::{Judge, Levels, Shortage};
pub use self::policy::Policy;
use self::tenant::{Holdings, Tenant};
use crate::agent::{Agent, Bound};
use crate::machine::thresholds::{Pressure, Signal};
use crate::machine::vitals::{Level, Vitals};
use crate::pod::admission::LOW_ON_RESOURCE;
use crate::runtime::{PodFolders, Uid};
use crate::stats::storage::Storage;
use crate::stats::{self, usage_of};
use crate::support::blocking;

/// Kubernetes' grace period for a pod that must go at once.
const HARD_GRACE: Duration = Duration::from_secs(1);
/// How long after its grace period a pod that will not end holds up the next eviction.
const CLEAR_UP_PATIENCE: Duration = Duration::from_secs(30);
/// The longest pause while an eviction is under way.
const BUSY_INTERVAL: Duration = Duration::from_secs(1);
/// Folders are walked for at most one part in this many of the time.
const WALKING_SHARE: u32 = 20;

pub struct Warden {
    agent: Arc<Agent>,
    vitals: Arc<Vitals>,
    folders: PodFolders,
    policy: Policy,
    judge: Judge,
    pressures: BTreeSet<Pressure>,
    leaving: HashMap<Uid, Leaving>,
    next_walk: Instant,
}

/// An evicted pod that has not freed what it holds yet.
struct Leaving {
    is_hard: bool,
    awaited_until: Instant,
}

impl Leaving {
    fn is_awaited(&self) -> bool {
        self.awaited_until > Instant::now()
    }
}

struct Reading {
    levels: Levels,
    /// The images are on the file system of the data directory.
    shares_disk: bool,
}

impl Warden {
    /// Measures once, so that a kubelet which restarts under pressure never denies it.
    pub async fn start(agent: Arc<Agent>, vitals: Arc<Vitals>, policy: Policy) -> Result<Self> {
        let (folders, next_walk) = (PodFolders::new(&vitals.data_dir), Instant::now());
        let (judge, pressures, leaving) = Default::default();
        let mut warden = Self { agent, vitals, folders, policy, judge, pressures, leaving, next_walk };
        let shortages = warden.judge.shortages(&warden.policy, &warden.read().await?.levels);
        warden.publish(shortages.iter().map(|shortage| shortage.signal.pressure()).collect());
        Ok(warden)
    }

    /// Runs for ever.
    pub async fn run(mut self) {
        let agent = self.agent.clone();
        let rounds = async {
            let mut was_failing = false;
            loop {
                let outcome = Box::pin(self.round()).await;
                if let Some(error) = outcome.as_ref().err().filter(|_| !was_failing) {
                    tracing::warn!(error = format!("{error:#}"), "cannot check the node's resources");
                }
                was_failing = outcome.is_err();
                let is_busy = self.leaving.values().any(Leaving::is_awaited);
                sleep(self.policy.interval.min(if is_busy { BUSY_INTERVAL } else { Duration::MAX })).await;
            }
        };
        tokio::join!(rounds, oom::watch(&agent));
    }

    /// A part that fails, as with a runtime that is down, does not keep the others from their turn.
    async fn round(&mut self) -> Result<()> {
        let pods = self.agent.bound_pods().await;
        // Until the pods are known, nothing can be told to be unused.
        let (knows_pods, pods) = (pods.is_ok(), pods.unwrap_or_default());
        let mut outcome = self.clear_up(&pods).await;
        let mut reading = self.read().await?;
        reading.levels.get(&Signal::NodeBytes).inspect(|disk| self.agent.machine.set_disk_size(disk.capacity));
        if knows_pods && self.lacks_disk(&reading) {
            outcome = outcome.and(self.collect_garbage(&pods).await);
            reading = self.read().await?;
        }
        let mut tenants: Vec<_> = pods.iter().filter(|pod| !pod.is_finished).flat_map(Tenant::read).collect();
        outcome = outcome.and(self.heed_reservation(&tenants, &mut reading.levels).await);
        let verdict = self.judge.judge(&self.policy, &reading.levels, Instant::now());
        self.publish(verdict.pressures);

        tenants.retain(|pod| !pod.is_critical && self.leaving.get(&pod.uid).is_none_or(|leaving| !leaving.is_hard));
        outcome = outcome.and(self.enforce_limits(&tenants).await);
        for shortage in &verdict.due {
            let holds_it_up = |pod: &Leaving| pod.is_awaited() && (pod.is_hard || !shortage.is_hard);
            if !self.leaving.values().any(holds_it_up) {
                outcome = outcome.and(self.relieve(shortage, &tenants, reading.shares_disk).await);
            }
        }
        outcome
    }

    async fn read(&self) -> Result<Reading> {
        let (vitals, images) = (self.vitals.clone(), stats::image_folder(&self.agent));
        blocking(move || {
            let disks = vitals.file_systems(images.as_deref());
            let mut levels = Levels::new();
            levels.extend(vitals.memory().map(|level| (Signal::Memory, level)));
            levels.extend(vitals.pids().map(|level| (Signal::Pids, level)));
            for (disk, bytes, inodes) in [
                (disks.first(), Signal::NodeBytes, Signal::NodeInodes),
                (disks.last(), Signal::ImageBytes, Signal::ImageInodes),
            ] {
                let Some(disk) = disk else { continue };
                levels.insert(bytes, Level { capacity: disk.capacity_bytes, available: disk.available_bytes });
                levels.insert(inodes, Level { capacity: disk.inodes, available: disk.inodes_free });
            }
            Ok(Reading { levels, shares_disk: disks.len() < 2 })
        })
        .await
    }

    /// Reserved memory is not available to pods, even while it is free.
    async fn heed_reservation(&self, tenants: &[Tenant], levels: &mut Levels) -> Result<()> {
        let Some((level, room)) = levels.get_mut(&Signal::Memory).zip(self.agent.machine.unreserved_memory()) else {
            return Ok(());
        };
        let held = self.holdings(tenants, Signal::Memory).await?.iter().map(Holdings::all_memory).sum();
        level.available = level.available.min(room.saturating_sub(held));
        Ok(())
    }

    fn lacks_disk(&self, reading: &Reading) -> bool {
        self.judge.shortages(&self.policy, &reading.levels).iter().any(|it| it.signal.pressure() == Pressure::Disk)
    }

    fn publish(&mut self, pressures: BTreeSet<Pressure>) {
        if pressures == self.pressures {
            return;
        }
        for pressure in pressures.symmetric_difference(&self.pressures) {
            let (reason, _) = pressure.words(pressures.contains(pressure));
            let message = format!("Node {} status is now: {reason}", self.agent.machine.name);
            tracing::warn!("{message}");
            self.agent.node_event(Severity::Normal, reason, message);
        }
        self.agent.set_pressures(&pressures);
        self.pressures = pressures;
    }

    async fn clear_up(&mut self, pods: &[Bound]) -> Result<()> {
        // A controller may delete the pod at once, while its files take a while to go.
        self.leaving.retain(|uid, leaving| {
            pods.iter().any(|pod| pod.uid == *uid) || (leaving.is_awaited() && self.folders.of(uid).exists())
        });
        for pod in pods {
            let Some(leaving) = self.leaving.get(&pod.uid) else { continue };
            if pod.is_finished {
                self.leaving.remove(&pod.uid);
                collect::remains(&self.agent, &pod.uid).await?;
            } else if !leaving.is_awaited() {
                // Its end has not been stored, perhaps since it has filled the store's own disk.
                collect::remains(&self.agent, &pod.uid).await?;
            }
        }
        Ok(())
    }

    /// Dead containers go first, since they hold on to their images.
    async fn collect_garbage(&self, pods: &[Bound]) -> Result<()> {
        let collected = collect::dead_containers(&self.agent, &self.folders, pods).await;
        let Some(store) = self.agent.runtime.image_store() else { return collected };
        for image in store.unused(&collect::wanted_images(pods)?).await? {
            if !self.lacks_disk(&self.read().await?) {
                break;
            }
            tracing::info!(image, "removing an unused image to free disk space");
            store.remove(&image).await?;
        }
        collected
    }

    async fn enforce_limits(&mut self, tenants: &[Tenant]) -> Result<()> {
        let limited: Vec<_> = tenants.iter().filter(|pod| pod.has_storage_limits()).collect();
        if limited.is_empty() || Instant::now() < self.next_walk {
            return Ok(());
        }
        let (runs, began) = (usage_of(&self.agent).await?, Instant::now());
        for pod in limited {
            if let Some(message) = pod.overrun(&Storage::measure(&self.folders, &pod.uid, &runs).await?) {
                self.evict(pod, message, true);
            }
        }
        self.next_walk = began + began.elapsed() * WALKING_SHARE;
        Ok(())
    }

    async fn relieve(&mut self, shortage: &Shortage, tenants: &[Tenant], shares_disk: bool) -> Result<()> {
        let (signal, holdings) = (shortage.signal, self.holdings(tenants, shortage.signal).await?);
        let candidates: Vec<_> =
            tenants.iter().zip(&holdings).map(|(pod, holds)| pod.candidate(signal, holds, shares_disk)).collect();
        let (victims, resource) = (plan::victims(&candidates, shortage), signal.resource());
        if !victims.is_empty() {
            self.agent.node_event(
                Severity::Warning,
                "EvictionThresholdMet",
                format!("Attempting to reclaim {resource}"),
            );
        }
        let show = |amount: u64| {
            let amount = amount.try_into().unwrap_or(i64::MAX);
            if matches!(resource, "pids" | "inodes") {
                Quantity::from_units(amount)
            } else {
                Quantity::from_bytes(amount)
            }
        };
        for (pod, candidate) in
            victims.into_iter().filter_map(|position| tenants.get(position).zip(candidates.get(position)))
        {
            let [threshold, available, used, requested] =
                [shortage.threshold, shortage.available, candidate.used, candidate.requested].map(show);
            let message = format!(
                "{LOW_ON_RESOURCE}: {resource}. Threshold quantity: {threshold}, available: {available}. \
                 The pod was using {used}, request is {requested}. "
            );
            self.evict(pod, message, shortage.is_hard);
        }
        Ok(())
    }

    /// Measures only what bears on the signal.
    async fn holdings(&self, tenants: &[Tenant], signal: Signal) -> Result<Vec<Holdings>> {
        let (runs, mut all) = (usage_of(&self.agent).await?, Vec::new());
        for Tenant { uid, .. } in tenants {
            let (mut holds, own) = (Holdings::default(), runs.iter().filter(|run| run.uid == *uid && run.is_running));
            match (signal.pressure(), self.agent.runtime.meter()) {
                (Pressure::Memory, _) => {
                    holds.memory = own.clone().map(|run| run.rss_bytes).sum();
                    holds.working_set = own.map(|run| run.working_set_bytes).sum();
                    holds.storage = Storage::measure_memory(&self.folders, uid).await?;
                }
                (Pressure::Disk, _) => holds.storage = Storage::measure(&self.folders, uid, &runs).await?,
                (Pressure::Pid, Some(meter)) => {
                    for run in own {
                        holds.tasks += meter.tasks(run).await?;
                    }
                }
                (Pressure::Pid, None) => {}
            }
            all.push(holds);
        }
        Ok(all)
    }

    fn evict(&mut self, pod: &Tenant, message: String, is_hard: bool) {
        let longest = Duration::from_secs(if is_hard { 0 } else { self.policy.max_pod_grace_seconds.into() });
        let grace = pod.grace.min(longest).max(HARD_GRACE);
        tracing::warn!(pod = %pod.key, why = message, "evicting a pod");
        self.agent.evict(&pod.uid, message, grace);
        self.leaving
            .insert(pod.uid.clone(), Leaving { is_hard, awaited_until: Instant::now() + grace + CLEAR_UP_PATIENCE });
    }
}
