//! Keeps one node's pods as the store wants them.
//!
//! News from the store or the runtime only wakes a pod's [`worker`], which reads the present state and plans from it.
//! Each pod has its own worker, so none delays another, and a worker ends once its pod is settled.

mod bound;
mod care;
mod drain;
mod last_words;
mod outbox;
mod probers;
mod pulls;
mod report;
mod roster;
mod saved;
mod stale;
mod statics;
mod steps;
mod stopping;
mod supply;
mod worker;

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::Result;
use futures_util::future::{join_all, try_join_all};
use k8s_openapi::api::core::v1::Pod;
use muster_control::{Backoff, Feed, Recorder, Severity, Store, Subject, Update, writes};
use muster_objects::well_known::PODS;
use muster_objects::{ApiError, Key};
use muster_proto::v1::{Collection, Subresource};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

pub use self::bound::Bound;
pub use self::drain::LocalProxy;
use self::outbox::Outbox;
use self::probers::Probers;
pub use self::roster::Entry;
use self::roster::Roster;
pub use self::saved::Saved;
use self::stale::Gate;
pub use self::statics::StaticFlags;
use self::statics::Statics;
pub use self::supply::Supplier;
use self::worker::Worker;
use crate::devices::Devices;
use crate::machine::Machine;
use crate::pod::spec::{self, MIN_GRACE};
use crate::runtime::{Runtime, Uid, Wakes, Woken};
use crate::support::lock;

/// For a runtime or a store that fails. The cap bounds how late its recovery is noticed.
const RETRY: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(5) };
/// A start that was cut short may finish after the first sweep has passed, and a runtime may be restarting. With
/// [`RETRY`] between them, this many span three seconds.
const SHUTDOWN_SWEEPS: u32 = 7;

/// How a real node treats its pods.
pub struct Policy {
    pub max_back_off: Duration,
    /// Patterns.
    pub unsafe_sysctls: Vec<String>,
}

pub struct Agent {
    pub machine: Arc<Machine>,
    pub runtime: Box<dyn Runtime>,
    pub store: Store,
    /// Set at start, on a node that has a proxy.
    pub proxy: OnceLock<LocalProxy>,
    /// Set at start, on a real node.
    pub policy: OnceLock<Policy>,
    /// Set at start, unless the node is simulated.
    pub supplier: OnceLock<Box<Supplier>>,
    /// Set at start, on a real node that can listen for device plugins.
    pub devices: OnceLock<Arc<Devices>>,
    outbox: Outbox,
    events: Option<Recorder>,
    probers: Probers,
    roster: Mutex<Roster>,
    /// Unset on a simulated node.
    saved: Option<Box<Saved>>,
    /// Set at start, on a real node.
    statics: OnceLock<Box<Statics>>,
    unlinked_since: Mutex<Option<Instant>>,
    /// Ends the back-off of writes that failed while the store was away.
    relinked: Arc<Notify>,
}

impl Agent {
    pub fn new(machine: Machine, runtime: Box<dyn Runtime>, store: Store, saved: Option<Box<Saved>>) -> Arc<Self> {
        let is_real = !runtime.is_simulated();
        Arc::new(Self {
            events: is_real.then(|| Recorder::start(&store, "kubelet", &machine.name)),
            proxy: OnceLock::new(),
            policy: OnceLock::new(),
            supplier: OnceLock::new(),
            devices: OnceLock::new(),
            outbox: Outbox::start(&store),
            probers: Probers::default(),
            roster: Roster::new(is_real).into(),
            statics: OnceLock::new(),
            unlinked_since: Some(Instant::now()).into(),
            relinked: Arc::default(),
            saved,
            machine: Arc::new(machine),
            runtime,
            store,
        })
    }

    pub fn feed(&self) -> Feed<Entry> {
        let field_selector = format!("spec.nodeName={}", self.machine.name);
        Feed::new(&self.store, Collection { field_selector, ..Collection::all(PODS) }, Entry::read)
    }

    /// Follows the store and the runtime, for ever.
    pub async fn follow(self: &Arc<Self>, mut feed: Feed<Entry>, wakes: Wakes) -> Result<()> {
        let mut gate = Gate::new();
        loop {
            let deadline = gate.deadline();
            let update = tokio::select! {
                update = feed.next() => {
                    let known = lock(&self.roster).version;
                    let passed = gate.pass(traced(update, feed.traceparent()), known, Instant::now());
                    if passed.is_none() {
                        self.link_is_up();
                    }
                    passed
                }
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                    tracing::warn!("the store has gone back to an older version: following it");
                    gate.release()
                }
                woken = wakes.next() => {
                    self.wake(woken);
                    None
                }
            };
            update.into_iter().for_each(|update| self.take_in(update));
        }
    }

    pub fn take_in(self: &Arc<Self>, mut update: Update<Entry>) {
        self.sift_mirrors(&mut update);
        let (allocatable, is_list) = (self.machine.allocatable(), matches!(update, Update::Listed { .. }));
        let (changed, version) = match update {
            Update::Interrupted(_) => {
                lock(&self.unlinked_since).get_or_insert_with(Instant::now);
                return;
            }
            Update::Changed { changes, version } => (lock(&self.roster).change(changes, &allocatable), version),
            Update::Listed { objects, version } => {
                tokio::spawn(self.clone().find_orphans());
                (lock(&self.roster).replace(objects, &allocatable), version)
            }
        };
        lock(&self.roster).version = version;
        self.link_is_up();
        if let Some(saved) = self.saved.as_ref().filter(|_| is_list || !changed.is_empty()) {
            saved.changed.notify_one();
        }
        changed.into_iter().for_each(|uid| self.wake_pod(uid));
    }

    fn link_is_up(&self) {
        if lock(&self.unlinked_since).take().is_some() {
            self.relinked.notify_waiters();
        }
    }

    /// How long it has been without a watch on its pods. Unset while it has one.
    pub fn unlinked_for(&self) -> Option<Duration> {
        lock(&self.unlinked_since).map(|since| since.elapsed())
    }

    /// One of this node's pods.
    pub async fn pod(&self, key: &Key) -> Result<(Uid, Pod), ApiError> {
        let (uid, kept) = lock(&self.roster).find(key).ok_or_else(|| ApiError::not_found(PODS, &key.name))?;
        let json = match kept {
            Some(json) => json,
            None => self.store.get(writes::target(PODS, key), Subresource::Unspecified).await?.json,
        };
        Ok((uid, spec::parse(&json).map_err(ApiError::internal)?))
    }

    /// Stops every pod and undoes the runtime's set-up. The store is told nothing, so the next start runs them again.
    pub async fn shut_down(&self) -> Result<()> {
        lock(&self.roster).halt();
        self.probers.halt();
        let mut cleared = Ok(());
        for sweep in 0..SHUTDOWN_SWEEPS {
            tokio::time::sleep(RETRY.delay(sweep.saturating_sub(1))).await;
            cleared = match self.runtime.pods().await {
                Ok(pods) => {
                    let found: Result<Vec<_>> =
                        join_all(pods.iter().map(|uid| self.clear_away(uid))).await.into_iter().collect();
                    if found.as_ref().is_ok_and(|found| !found.contains(&true)) {
                        return self.runtime.shut_down().await;
                    }
                    found.map(drop)
                }
                Err(error) => Err(error),
            };
        }
        self.runtime.shut_down().await.and(cleared)
    }

    /// `container` is empty for an event about the whole pod.
    pub fn event(&self, pod: &Subject, container: &str, severity: Severity, reason: &'static str, message: String) {
        if let Some(events) = &self.events {
            let field_path = (!container.is_empty()).then(|| format!("spec.containers{{{container}}}"));
            events.record(Subject { field_path, ..pod.clone() }, severity, reason, message);
        }
    }

    fn wake(self: &Arc<Self>, woken: Woken) {
        let all = if woken.everything { lock(&self.roster).uids() } else { Vec::new() };
        woken.pods.into_iter().chain(all).for_each(|uid| self.wake_pod(uid));
    }

    fn wake_pod(self: &Arc<Self>, uid: Uid) {
        lock(&self.roster)
            .wake(&uid, |bell| tokio::spawn(Worker::new(self.clone(), uid.clone()).run(bell)).abort_handle());
    }

    /// Finds what pods left behind that were removed while nobody was watching.
    async fn find_orphans(self: Arc<Self>) {
        for failures in 1.. {
            match self.runtime.pods().await {
                Ok(pods) => {
                    let orphans: Vec<_> = pods.into_iter().filter(|uid| lock(&self.roster).add_orphan(uid)).collect();
                    return orphans.into_iter().for_each(|uid| self.wake_pod(uid));
                }
                Err(error) if failures == 1 => {
                    tracing::warn!(error = format!("{error:#}"), "cannot list the runtime's pods")
                }
                Err(_) => {}
            }
            RETRY.wait(failures).await;
        }
    }

    /// Quickly stops and removes a pod's runs and sandboxes, and says whether it had any.
    pub async fn clear_away(&self, uid: &Uid) -> Result<bool> {
        let (runtime, seen) = (&self.runtime, self.runtime.observe(uid, None).await?);
        try_join_all(
            seen.runs.iter().filter(|run| run.may_be_running()).map(|run| runtime.stop(uid, &run.id, MIN_GRACE)),
        )
        .await?;
        for run in &seen.runs {
            runtime.remove(uid, &run.id).await?;
        }
        for sandbox in &seen.sandboxes {
            runtime.stop_sandbox(uid, &sandbox.id).await?;
            runtime.remove_sandbox(uid, &sandbox.id).await?;
        }
        Ok(!seen.runs.is_empty() || !seen.sandboxes.is_empty())
    }
}

fn traced(mut update: Update<Entry>, traceparent: &str) -> Update<Entry> {
    if let Update::Changed { changes, .. } = &mut update
        && !traceparent.is_empty()
    {
        for entry in changes.iter_mut().filter_map(|(_, entry)| entry.as_mut()) {
            entry.traceparent = Some(traceparent.into());
        }
    }
    update
}
