//! Stops a run: the proxies let its pod go, its `preStop` hook runs, and then come SIGTERM and SIGKILL.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use muster_control::Severity::{Normal, Warning};
use tokio::time::{sleep, timeout};

use super::RETRY;
use super::worker::{Job, Worker};
use crate::pod::hook::{self, Hook};
use crate::pod::probe::Kind;
use crate::pod::spec::{self, MIN_GRACE, PodExt};
use crate::probes::run_hook;
use crate::runtime::{Observed, State};
use crate::support::until;

/// Progress in stopping one run.
#[derive(Default)]
pub struct Stopping {
    /// Set while a job is under way.
    kill_at: Option<Timestamp>,
    finished_jobs: u32,
    is_announced: bool,
    hook: Option<Shared<BoxFuture<'static, ()>>>,
}

impl Worker {
    pub fn announce_stop(&mut self, id: &str, container: &str, to_replace: bool, failed: Option<Kind>) {
        if std::mem::replace(&mut self.stops.entry(id.into()).or_default().is_announced, true) {
            return;
        }
        let message = match (failed, to_replace) {
            (Some(kind), true) => format!("Container {container} failed {kind} probe, will be restarted"),
            (Some(kind), false) => format!("Container {container} failed {kind} probe"),
            (None, true) => format!("Container {container} definition changed, will be restarted"),
            (None, false) => format!("Stopping container {container}"),
        };
        self.event(container, Normal, "Killing", format_args!("{message}"));
    }

    /// Starts what comes before a run's SIGTERM, once.
    pub fn prepare_stop(&mut self, pod: &Pod, seen: &Observed, id: &str, kill_at: Timestamp) {
        if self.draining.is_none() {
            self.draining = self.agent.proxy.get().and_then(|proxy| proxy.drain(pod, until(kill_at)));
        }
        let Some(run) = seen.runs.iter().find(|run| run.id == id && run.state == State::Running) else { return };
        let Some((_, container)) = pod.containers().find(|(_, each)| each.name == run.container) else { return };
        let Some((handler, subject)) = hook::pre_stop(container).zip(self.subject.clone()) else { return };
        let stopping = self.stops.entry(id.into()).or_default();
        if stopping.hook.is_some() || spec::grace_seconds(pod) == Some(0) {
            return;
        }
        let hook = Hook::of(handler, container, self.agent.address_of(pod, seen, run).as_deref());
        let (agent, uid, run, draining) = (self.agent.clone(), self.uid.clone(), run.clone(), self.draining.clone());
        let hook = async move {
            let running = async {
                if let Some(draining) = draining {
                    draining.await;
                }
                run_hook(&hook, &*agent.runtime, &uid, &run.id, until(kill_at).max(Duration::from_secs(1))).await
            };
            tokio::select! {
                biased;
                () = agent.runtime.ended(&run.id) => {}
                result = running => if let Err(error) = result {
                    let message = format!("PreStopHook failed: {error:#}");
                    agent.event(&subject, &run.container, Warning, "FailedPreStopHook", message);
                }
            }
        };
        let hook = stopping.hook.insert(hook.boxed().shared()).clone();
        self.jobs.spawn(hook.map(|()| Job::Hooked));
    }

    /// A stop that is under way is joined by another only if the grace period has been shortened.
    pub fn stop(&mut self, id: String, kill_at: Timestamp) {
        let stopping = self.stops.entry(id.clone()).or_default();
        if stopping.kill_at.is_some_and(|planned| planned <= kill_at) {
            return;
        }
        stopping.kill_at = Some(kill_at);
        let (agent, uid, pause) = (self.agent.clone(), self.uid.clone(), RETRY.delay(stopping.finished_jobs));
        let (draining, hook) = (self.draining.clone(), stopping.hook.clone());
        self.jobs.spawn(async move {
            if let Some(draining) = draining {
                let _ = timeout(until(kill_at) / 2, draining).await;
            }
            if let Some(hook) = hook {
                let _ = timeout(until(kill_at), hook).await;
            }
            if !pause.is_zero() {
                sleep(pause).await;
            }
            // A run whose hook, or whose wait for its turn, took the whole grace period still gets SIGTERM first.
            if let Err(error) = agent.runtime.stop(&uid, &id, until(kill_at).max(MIN_GRACE)).await {
                tracing::warn!(id, error = format!("{error:#}"), "cannot stop a container");
            }
            Job::Stopped { id }
        });
    }

    pub fn stopped(&mut self, id: &str) {
        if let Some(stopping) = self.stops.get_mut(id) {
            (stopping.kill_at, stopping.finished_jobs) = (None, stopping.finished_jobs.saturating_add(1));
        }
    }

    /// Keeps the memory of a pod that crashes for ever from growing.
    pub fn forget_removed_runs(&mut self, seen: &Observed) {
        let exists = |id: &String| seen.runs.iter().any(|run| run.id == *id);
        self.stops.retain(|id, _| exists(id));
        self.last_words.retain(|id, _| exists(id));
    }
}
