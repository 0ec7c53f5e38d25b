//! Gives a pod what it takes from the store: its variables, and its volumes with their files.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod};
use muster_control::Severity::Warning;
use muster_control::Store;
use muster_objects::Resources;
use muster_objects::pod::SOURCE_ANNOTATION;
use tokio::time::{Instant, sleep};

use super::Agent;
use super::roster::Source;
use super::worker::Worker;
use crate::pod::environment::{Resolved, Surroundings};
use crate::pod::memory::PULL_FAILED;
use crate::pod::spec::PodExt;
use crate::pod::{service_links, token_volume};
use crate::runtime::{Fault, MountSource, Observed, Run, Sandbox, Uid, Wakes};
use crate::supplies::need::Need;
use crate::supplies::{Stock, Supplies};
use crate::support::lock;
use crate::volumes::{FAILED_MOUNT, Volumes};

/// How long a start waits for a store that seems to be there. A later answer wakes the pod.
const STORE_PATIENCE: Duration = Duration::from_secs(3);
/// A refresh that failed is reported and tried again at this pace, besides whenever a source changes.
const REFRESH_RETRY: Duration = Duration::from_secs(60);

/// What a real node has for this.
pub struct Supplier {
    pub(super) supplies: Arc<Supplies>,
    volumes: Volumes,
    /// The runtime can mount volumes into containers.
    can_mount: bool,
    wakes: Wakes,
    /// When each pod whose refresh has failed is next tried.
    failing: Mutex<HashMap<Uid, Instant>>,
}

impl Supplier {
    pub async fn open(data_dir: &Path, store: &Store, wakes: &Wakes, can_mount: bool) -> Result<Box<Self>> {
        Ok(Box::new(Self {
            supplies: Supplies::open(data_dir, store.clone(), wakes.clone()).await,
            volumes: Volumes::open(data_dir, store.clone())?,
            can_mount,
            wakes: wakes.clone(),
            failing: Mutex::default(),
        }))
    }

    /// Says whether the failure is due to be reported.
    fn retry_refresh(&self, uid: &Uid) -> bool {
        let (mut failing, now) = (lock(&self.failing), Instant::now());
        let is_due = failing.get(uid).is_none_or(|next| *next <= now);
        if is_due {
            failing.insert(uid.clone(), now + REFRESH_RETRY);
            let (wakes, uid) = (self.wakes.clone(), uid.clone());
            tokio::spawn(async move {
                sleep(REFRESH_RETRY).await;
                wakes.pod(uid);
            });
        }
        is_due
    }
}

/// What [`Surroundings`] borrows.
struct Known {
    stock: Stock,
    host_address: String,
    allocatable: Resources,
}

impl Known {
    fn new(agent: &Agent, stock: Stock) -> Self {
        Self { stock, host_address: agent.machine.address.to_string(), allocatable: agent.machine.allocatable() }
    }

    fn around<'a>(&'a self, pod: &'a Pod, sandbox: Option<&'a Sandbox>) -> Surroundings<'a> {
        let Self { stock, host_address, allocatable } = self;
        let own = sandbox.and_then(|sandbox| sandbox.address.as_ref()).filter(|_| !pod.on_host_network());
        Surroundings { pod, pod_address: own.unwrap_or(host_address), host_address, allocatable, stock }
    }
}

impl Agent {
    /// The pod as this node runs it.
    pub(super) fn as_run_here(&self, pod: Pod) -> Pod {
        if self.supplier.get().is_some_and(|supplier| supplier.can_mount) { pod } else { token_volume::left_out(pod) }
    }

    /// For a pod of which nothing will run again.
    pub(super) async fn end_supply(&self, uid: &Uid) -> Result<()> {
        let Some(supplier) = self.supplier.get() else { return Ok(()) };
        supplier.supplies.release(uid);
        lock(&supplier.failing).remove(uid);
        supplier.volumes.tear_down(uid).await
    }

    /// A node that knows that the store is away does not wait for it.
    pub(super) async fn stock(&self, uid: &Uid, pod: &Pod) -> Stock {
        let Some(supplier) = self.supplier.get() else { return Stock::default() };
        let patience = if self.unlinked_for().is_some() { Duration::ZERO } else { STORE_PATIENCE };
        supplier.supplies.collect(uid, pod, patience).await
    }

    async fn set_up_volumes(
        &self,
        supplier: &Supplier,
        uid: &Uid,
        pod: &Pod,
        user: Option<&Container>,
    ) -> Result<Known, Fault> {
        let known = Known::new(self, self.stock(uid, pod).await);
        let is_cut_off = lock(&self.roster).source() != Source::Store;
        supplier.volumes.set_up(uid, &known.around(pod, None), user, is_cut_off).await.map(|()| known)
    }
}

impl Worker {
    /// Follows what the pod needs while it may run. News ends the pause after a failed start, and updates its files.
    pub async fn keep_supplied(&mut self, pod: &Pod, seen: &Observed) -> Result<()> {
        let agent = self.agent.clone();
        let Some(supplier) = agent.supplier.get() else { return Ok(()) };
        let has_finished = matches!(pod.stored_status().phase.as_deref(), Some("Succeeded" | "Failed"));
        if has_finished && !seen.runs.iter().any(Run::may_be_running) {
            return agent.end_supply(&self.uid).await;
        }
        let (stock, news) = (supplier.supplies.order(&self.uid, pod), supplier.supplies.take_news(&self.uid));
        if !news.is_empty() {
            let has_new_login = Need::pull_secrets(pod).any(|need| news.iter().any(|new| **new == need));
            let may_be_over = |fault: &Fault| match fault.reason {
                PULL_FAILED => has_new_login,
                other => other == FAILED_MOUNT || other == Fault::CONFIG,
            };
            self.memory.retry_now(Timestamp::now(), may_be_over);
        }
        if seen.ready_sandbox().is_some() {
            match supplier.volumes.refresh(&self.uid, &Known::new(&agent, stock).around(pod, None)).await {
                Err(fault) if supplier.retry_refresh(&self.uid) => {
                    self.event("", Warning, fault.reason, format_args!("{}", fault.message))
                }
                Err(_) => {}
                Ok(()) => drop(lock(&supplier.failing).remove(&self.uid)),
            }
        }
        Ok(())
    }

    /// It comes before the sandbox, so that a pod which waits for a volume holds no address.
    pub async fn set_up_volumes(&self, pod: &Pod) -> Result<(), Fault> {
        let Some(supplier) = self.agent.supplier.get() else { return Ok(()) };
        // Boxed, so that the workers of simulated nodes stay small.
        Box::pin(self.agent.set_up_volumes(supplier, &self.uid, pod, None)).await.map(drop)
    }

    /// The container's variables and command line, and where its mounts come from.
    pub async fn resolve(
        &self,
        pod: &Pod,
        container: &Container,
        sandbox: &Sandbox,
    ) -> Result<(Resolved, Vec<MountSource>), Fault> {
        let Some(supplier) = self.agent.supplier.get() else { return Ok(Default::default()) };
        let known = Box::pin(self.agent.set_up_volumes(supplier, &self.uid, pod, Some(container))).await;
        let known = known.map_err(|fault| Fault { reason: Fault::CONFIG, ..fault })?;
        let links = match service_links::variables(pod, &known.stock) {
            // A pod that can run without the store must not wait for it over these.
            Err(_) if self.agent.unlinked_for().is_some() || is_static(pod) => Ok(Default::default()),
            other => other,
        };
        let resolved = links.and_then(|links| known.around(pod, Some(sandbox)).resolve(container, links));
        let resolved = resolved.map_err(|why| Fault::new(Fault::CONFIG, why))?;
        let mounts = supplier.volumes.mounts(&self.uid, pod, container, &resolved.env).await?;
        Ok((resolved, mounts))
    }
}

fn is_static(pod: &Pod) -> bool {
    pod.metadata.annotations.as_ref().is_some_and(|all| all.contains_key(SOURCE_ANNOTATION))
}
