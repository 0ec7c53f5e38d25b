//! Reads a pod's state from the runtime, and watches whatever of it is running.
//!
//! Not every runtime has CRI's event stream, but each tells a container's process number, and the kernel tells when
//! that process ends. Only where the number is of no use, as from another PID namespace, is the runtime asked at intervals.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use muster_control::Backoff;
use muster_foreign_proto::cri::{
    ContainerFilter, ContainerState, ContainerStatus, ContainerStatusRequest, ContainerStatusResponse,
    ListContainersRequest, ListPodSandboxRequest, PodSandbox, PodSandboxFilter, PodSandboxState,
    PodSandboxStatusRequest, PodSandboxStatusResponse, ReopenContainerLogRequest,
};
use muster_objects::error::shortened;
use serde::Deserialize;
use tokio::time::sleep;

use super::client::{CALL_TIMEOUT, Client, call, call_if_present};
use super::config::{IMAGE_ANNOTATION, NODE_LABEL, STREAK_ANNOTATION, UID_LABEL};
use crate::logs::{Changes, Rotation};
use crate::runtime::exits::{Exits, Process};
use crate::runtime::{Exit, Observed, Run, Sandbox, State, Uid};

/// A runtime records an exit a few milliseconds after the kernel. The cap is the interval where there is no process to watch.
const CONFIRMATION: Backoff = Backoff { first: Duration::from_millis(4), longest: Duration::from_secs(1) };
/// A log that grows is measured at most this often, and a quiet one never.
const ROTATION_PAUSE: Duration = Duration::from_secs(1);
const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Clone)]
pub struct Observer {
    pub client: Client,
    pub node: String,
    /// Such as `containerd://`.
    pub id_prefix: String,
    pub exits: Exits,
    pub log_changes: Changes,
    pub rotation: Rotation,
}

impl Observer {
    /// This node's sandboxes, of one pod or of all.
    pub async fn sandboxes(&self, uid: Option<&str>) -> Result<Vec<PodSandbox>> {
        let filter = Some(PodSandboxFilter { label_selector: self.selector(uid), ..PodSandboxFilter::default() });
        Ok(call(self.client.runtime().list_pod_sandbox(ListPodSandboxRequest { filter })).await?.items)
    }

    pub async fn observe(&self, uid: &Uid) -> Result<Observed> {
        let mut seen = Observed::default();
        for listed in self.sandboxes(Some(uid)).await? {
            seen.sandboxes.extend(self.sandbox(uid, listed.id).await?);
        }
        if !seen.sandboxes.is_empty() {
            let filter =
                Some(ContainerFilter { label_selector: self.selector(Some(uid)), ..ContainerFilter::default() });
            for listed in
                call(self.client.runtime().list_containers(ListContainersRequest { filter })).await?.containers
            {
                seen.runs.extend(self.run(uid, listed.id, listed.pod_sandbox_id).await?);
            }
        }
        Ok(seen)
    }

    fn selector(&self, uid: Option<&str>) -> HashMap<String, String> {
        [(NODE_LABEL, &*self.node)]
            .into_iter()
            .chain(uid.map(|uid| (UID_LABEL, uid)))
            .map(|(key, value)| (key.into(), value.into()))
            .collect()
    }

    async fn sandbox(&self, uid: &Uid, id: String) -> Result<Option<Sandbox>> {
        let is_new = !self.exits.awaits(&id);
        let Some(PodSandboxStatusResponse { status: Some(status), info, .. }) =
            self.sandbox_status(&id, is_new).await?
        else {
            return Ok(None);
        };
        let ready = status.state() == PodSandboxState::SandboxReady;
        if ready {
            self.exits.wake_after(uid, &id, self.clone().sandbox_end(id.clone(), process_in(&info, &id)));
        }
        Ok(Some(Sandbox {
            id,
            attempt: status.metadata.map_or(0, |metadata| metadata.attempt),
            created: time(status.created_at).unwrap_or_default(),
            ready,
            address: status.network.map(|network| network.ip).filter(|address| !address.is_empty()),
        }))
    }

    async fn run(&self, uid: &Uid, bare_id: String, sandbox: String) -> Result<Option<Run>> {
        let id = format!("{}{bare_id}", self.id_prefix);
        let is_new = !self.exits.awaits(&id);
        let Some(ContainerStatusResponse { status: Some(status), info }) = self.run_status(&bare_id, is_new).await?
        else {
            return Ok(None);
        };
        if status.state() == ContainerState::ContainerRunning {
            let process = process_in(&info, &bare_id);
            self.exits.wake_after(uid, &id, self.clone().run_end(bare_id, process, status.log_path.clone().into()));
        }
        Ok(Some(run_from(status, id, sandbox)))
    }

    async fn sandbox_status(&self, id: &str, verbose: bool) -> Result<Option<PodSandboxStatusResponse>> {
        call_if_present(
            CALL_TIMEOUT,
            self.client.runtime().pod_sandbox_status(PodSandboxStatusRequest { pod_sandbox_id: id.into(), verbose }),
        )
        .await
    }

    async fn run_status(&self, id: &str, verbose: bool) -> Result<Option<ContainerStatusResponse>> {
        call_if_present(
            CALL_TIMEOUT,
            self.client.runtime().container_status(ContainerStatusRequest { container_id: id.into(), verbose }),
        )
        .await
    }

    async fn sandbox_end(self, id: String, process: Option<Process>) {
        let has_ended = || async {
            let status = Box::pin(self.sandbox_status(&id, false)).await?.and_then(|answer| answer.status);
            Ok(status.is_none_or(|status| status.state() != PodSandboxState::SandboxReady))
        };
        confirmed_end(process, has_ended).await;
    }

    async fn run_end(self, id: String, process: Option<Process>, log: PathBuf) {
        let has_ended = || async {
            let status = Box::pin(self.run_status(&id, false)).await?.and_then(|answer| answer.status);
            Ok(status.is_none_or(|status| status.state() != ContainerState::ContainerRunning))
        };
        let rotating = async {
            loop {
                let grown = self.log_changes.after_now(&log);
                if let Err(error) = Box::pin(self.rotate(&id, &log)).await {
                    tracing::warn!(?log, error = format!("{error:#}"), "cannot rotate a log");
                }
                grown.await;
                sleep(ROTATION_PAUSE).await;
            }
        };
        tokio::select! {
            () = confirmed_end(process, has_ended) => {}
            () = rotating => {}
        }
    }

    /// A log that is absent was renamed by a rotation that did not finish, and the runtime still writes to the old one.
    async fn rotate(&self, id: &str, log: &Path) -> Result<()> {
        match crate::support::if_present(tokio::fs::metadata(log).await)? {
            Some(found) if found.len() < self.rotation.max_bytes => return Ok(()),
            Some(_) => {
                let (rotation, log) = (self.rotation, log.to_owned());
                crate::support::blocking(move || Ok(rotation.shift(&log)?)).await?;
            }
            None => {}
        }
        call(self.client.runtime().reopen_container_log(ReopenContainerLogRequest { container_id: id.into() }))
            .await
            .map(drop)
    }
}

async fn confirmed_end<F: Future<Output = Result<bool>>>(process: Option<Process>, has_ended: impl Fn() -> F) {
    if let Some(process) = process {
        process.ended().await;
    }
    let mut tries = 0_u32;
    while !has_ended().await.unwrap_or(false) {
        tries = tries.saturating_add(1);
        sleep(CONFIRMATION.delay(tries)).await;
    }
}

/// The process number in a verbose status, which may be of another PID namespace.
pub fn pid_in(info: &HashMap<String, String>) -> Option<u32> {
    #[derive(Deserialize)]
    struct Info {
        pid: u32,
    }
    serde_json::from_str::<Info>(info.get("info")?).ok().map(|info| info.pid)
}

/// The process that a verbose status names, if its cgroup proves that the number means the same here.
fn process_in(info: &HashMap<String, String>, id: &str) -> Option<Process> {
    let pid = pid_in(info)?;
    let process = Process::open(pid).ok()?;
    std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?.contains(id).then_some(process)
}

fn run_from(mut status: ContainerStatus, id: String, sandbox: String) -> Run {
    let state = match status.state() {
        ContainerState::ContainerCreated => State::Created,
        ContainerState::ContainerRunning => State::Running,
        ContainerState::ContainerUnknown => State::Unknown,
        ContainerState::ContainerExited => State::Exited(Exit {
            code: status.exit_code,
            reason: status.reason,
            message: shortened(status.message, MAX_MESSAGE_BYTES),
            finished: time(status.finished_at).or(time(status.created_at)),
        }),
    };
    let metadata = status.metadata.unwrap_or_default();
    Run {
        id,
        container: metadata.name,
        sandbox,
        attempt: metadata.attempt,
        streak: status.annotations.get(STREAK_ANNOTATION).and_then(|streak| streak.parse().ok()).unwrap_or(0),
        image: status.annotations.remove(IMAGE_ANNOTATION).unwrap_or_default(),
        image_id: status.image_ref,
        started: time(status.started_at),
        state,
    }
}

fn time(nanoseconds: i64) -> Option<Timestamp> {
    Timestamp::from_nanosecond(nanoseconds.into()).ok().filter(|_| nanoseconds > 0)
}
