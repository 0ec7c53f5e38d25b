//! Whether the runtime can run pods, and keeping a private containerd alive.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use muster_control::Backoff;
use muster_foreign_proto::cri::{StatusRequest, VersionRequest};
use tokio::time::{Instant, sleep};

use super::client::{Client, call_within};
use super::containerd::Containerd;
use crate::runtime::Wakes;
use crate::runtime::exits::Process;
use crate::support::lock;

/// A runtime that hangs sends no news, so it has to be asked. Kubernetes asks as often.
const CHECK_PERIOD: Duration = Duration::from_secs(5);
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);
const RECHECK: Backoff = Backoff { first: Duration::from_millis(10), longest: Duration::from_secs(1) };
/// With [`RECHECK`] between them, this many span half a second.
const RECOVERY_CHECKS: u32 = 7;
/// A runtime that starts with the kubelet, as at boot, may take a while to read back its containers.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// The first restart is all but immediate, and a containerd that cannot stay up costs little.
const RESTART: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(10) };

#[derive(Default)]
pub struct Health {
    pub version: String,
    pub problem: Option<String>,
}

/// Waits until the runtime answers at all, and gives its version.
pub async fn first_answer(client: &Client) -> Result<String> {
    let (deadline, mut failures) = (Instant::now() + FIRST_ANSWER_TIMEOUT, 0);
    loop {
        match version(client).await {
            Err(_) if Instant::now() < deadline && client.socket.exists() => failures += 1,
            answer => {
                return answer.with_context(|| format!("no container runtime answers at {}", client.socket.display()));
            }
        }
        sleep(RECHECK.delay(failures)).await;
    }
}

async fn version(client: &Client) -> Result<String> {
    let answer = call_within(CHECK_TIMEOUT, client.runtime().version(VersionRequest::default())).await?;
    Ok(format!("{}://{}", answer.runtime_name, answer.runtime_version.trim_start_matches('v')))
}

pub async fn check(client: &Client) -> Result<()> {
    let answer = call_within(CHECK_TIMEOUT, client.runtime().status(StatusRequest::default())).await;
    let conditions = answer.context("container runtime is down")?.status.unwrap_or_default().conditions;
    for (kind, what) in [("RuntimeReady", "container runtime"), ("NetworkReady", "container runtime network")] {
        if let Some(failing) = conditions.iter().find(|condition| condition.r#type == kind && !condition.status) {
            bail!("{what} not ready: {} {}", failing.reason, failing.message);
        }
    }
    Ok(())
}

/// Waits a moment for the runtime to take up new settings, which [`monitor`] might notice only a second later.
pub async fn await_recovery(client: &Client, health: &Mutex<Health>) {
    for failures in 0..RECOVERY_CHECKS {
        sleep(RECHECK.delay(failures)).await;
        if check(client).await.is_ok() {
            lock(health).problem = None;
            return;
        }
    }
}

/// Keeps `health` current, for ever.
pub async fn monitor(client: Client, health: Arc<Mutex<Health>>, wakes: Wakes) {
    let mut failures = u32::from(lock(&health).problem.is_some());
    loop {
        sleep(if failures == 0 { CHECK_PERIOD } else { RECHECK.delay(failures) }).await;
        let problem = check(&client).await.err().map(|error| format!("{error:#}"));
        match &problem {
            Some(problem) if failures == 0 => tracing::warn!(problem, "the node cannot run pods"),
            None if failures > 0 => {
                // It may have come back as another version.
                if let Ok(version) = version(&client).await {
                    lock(&health).version = version;
                }
                wakes.everything();
            }
            _ => {}
        }
        failures = if problem.is_some() { failures.saturating_add(1) } else { 0 };
        lock(&health).problem = problem;
    }
}

/// Starts a private containerd again whenever it ends. Its containers run on meanwhile.
pub async fn keep_alive(containerd: Containerd, mut process: Process) {
    let mut failures = 0_u32;
    loop {
        let since = Instant::now();
        process.ended().await;
        tracing::warn!("containerd ended: starting it again");
        if since.elapsed() > RESTART.longest {
            failures = 0;
        }
        process = loop {
            failures = failures.saturating_add(1);
            sleep(RESTART.delay(failures)).await;
            match containerd.ensure_running().await {
                Ok(process) => break process,
                Err(error) => tracing::error!(error = format!("{error:#}"), "cannot start containerd"),
            }
        };
    }
}
