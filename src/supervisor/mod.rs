//! Keeps the children of `up`, `server` and `join` running, and stops them in order.

mod child;
mod logs;
pub mod roster;
mod stop;

use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use muster_control::Backoff;
use muster_rpc::Credentials;
use muster_rpc::client::{channel, check_health};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::ChildStdout;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

pub use self::child::{Child, Home, KUBELET, NODE_STOP_PATIENCE, PROXY, dialled, listen, wait_for_release};
pub use self::logs::ERROR_PREFIX;
use self::roster::Process;
pub use self::roster::Roster;
pub use self::stop::{Pods, Stop, follow_supervisor};
use crate::console::{say, warn};

/// The first restart is at once. These delays keep a child that cannot start from spinning.
const RESTART: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(5) };
/// A child that ran this long was working, and starts again without delay.
const STEADY: Duration = Duration::from_secs(2);
const HEALTH_RETRY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    /// A child that ends now is taken to be unable to start.
    Starting,
    Running,
    /// Nodes go first, while the store still answers them.
    StoppingNodes,
    StoppingAll,
}

#[derive(PartialEq)]
enum Ending {
    /// It stopped as asked, or said why it could not start.
    Orderly,
    Abrupt,
}

pub struct Supervisor {
    shared: Arc<Shared>,
    nodes: Mutex<JoinSet<()>>,
    services: Mutex<JoinSet<()>>,
}

struct Shared {
    executable: PathBuf,
    phase: watch::Sender<Phase>,
    pods: Mutex<Pods>,
    roster: Mutex<Roster>,
    first_failure: Mutex<Option<Error>>,
    failed: Notify,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Supervisor {
    /// Calls `start`, which starts the children, and supervises them until it fails or the process is told to stop.
    pub async fn run(
        home: &Home,
        roster: Roster,
        stop: Stop,
        start: impl AsyncFnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        let shared = Shared {
            executable: std::env::current_exe().context("cannot find this program's own file")?,
            phase: watch::Sender::new(Phase::Starting),
            pods: Mutex::new(stop.usually),
            roster: Mutex::new(roster),
            first_failure: Mutex::default(),
            failed: Notify::new(),
        };
        let supervisor = Self { shared: Arc::new(shared), nodes: Mutex::default(), services: Mutex::default() };
        let operate = async {
            Box::pin(start(&supervisor)).await?;
            logs::keep_trimmed(&home.logs).await
        };
        let (result, pods) = tokio::select! {
            failed = operate => (failed, stop.after_failure),
            failed = supervisor.failure() => (Err(failed), stop.after_failure),
            pods = stop.asked => {
                say("stopping", "Stopping.", serde_json::json!({}));
                (Ok(()), pods)
            }
        };
        *lock(&supervisor.shared.pods) = pods;
        supervisor.stop().await;
        result
    }

    pub fn start(&self, children: &[Arc<Child>]) -> Result<()> {
        for child in children {
            let process = self.shared.launch(child)?;
            let is_node = child.identity.node_name().or(child.identity.proxy_node()).is_some();
            let (tasks, last) =
                if is_node { (&self.nodes, Phase::StoppingNodes) } else { (&self.services, Phase::StoppingAll) };
            lock(tasks).spawn(self.shared.clone().supervise(child.clone(), process, last));
        }
        Ok(())
    }

    /// It sets no deadline: each child bounds its own start, and [`Self::run`] ends if one gives up.
    pub async fn until_healthy(&self, children: &[Arc<Child>], credentials: &Path) -> Result<()> {
        for child in children {
            // The credentials may be renewed meanwhile.
            let dial = || channel(&Credentials::load(credentials)?, &child.identity, &[child.grpc.to_string()]);
            while check_health(dial()?).await.is_err() {
                sleep(HEALTH_RETRY).await;
            }
        }
        Ok(())
    }

    pub fn restart_from_now_on(&self) {
        self.shared.phase.send_replace(Phase::Running);
    }

    /// Why a child could not start, if that ever happens.
    async fn failure(&self) -> Error {
        loop {
            if let Some(error) = lock(&self.shared.first_failure).take() {
                return error;
            }
            self.shared.failed.notified().await;
        }
    }

    async fn stop(self) {
        for (phase, tasks) in [(Phase::StoppingNodes, self.nodes), (Phase::StoppingAll, self.services)] {
            self.shared.phase.send_replace(phase);
            tasks.into_inner().unwrap_or_else(PoisonError::into_inner).join_all().await;
        }
        report(lock(&self.shared.roster).clear());
    }
}

impl Shared {
    fn pods(&self) -> Pods {
        *lock(&self.pods)
    }

    fn launch(self: &Arc<Self>, child: &Child) -> Result<tokio::process::Child> {
        let mut process = child.spawn(&self.executable, self.pods())?;
        if let Some(output) = process.stdout.take() {
            tokio::spawn(self.clone().follow_output(child.name.clone(), output));
        }
        let pid = process.id().unwrap_or_default();
        report(lock(&self.roster).enter(Process {
            service: child.service.into(),
            name: child.name.clone(),
            pid,
            grpc: Some(child.grpc),
            metrics_port: child.metrics_port,
        }));
        Ok(process)
    }

    /// A kubelet names the containerd that it starts or adopts.
    async fn follow_output(self: Arc<Self>, name: String, output: ChildStdout) {
        let mut lines = BufReader::new(output).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            if let Some(pid) = line.strip_prefix("containerd ").and_then(|pid| pid.parse().ok()) {
                report(lock(&self.roster).enter(Process {
                    service: "containerd".into(),
                    name: name.clone(),
                    pid,
                    grpc: None,
                    metrics_port: None,
                }));
            }
        }
    }

    async fn supervise(self: Arc<Self>, child: Arc<Child>, process: tokio::process::Child, last: Phase) {
        if self.keep_running(&child, process, last).await == Ending::Abrupt && child.stops_pods(self.pods()) {
            self.clean_up_after(&child).await;
        }
    }

    /// Only a kubelet can stop its pods, and only a proxy remove its rules, so one that is down runs once more.
    async fn clean_up_after(self: &Arc<Self>, child: &Child) {
        let mut is_clean = false;
        if let Ok(mut process) = self.launch(child) {
            // Before it handles the signal, that would only kill it.
            let pid = process.id().unwrap_or_default();
            let listening = until_it_handles(pid, self.pods().signal());
            tokio::select! {
                _ = process.wait() => {}
                _ = timeout(NODE_STOP_PATIENCE, listening) => is_clean = child.stop(&mut process, self.pods()).await,
            }
        }
        if !is_clean {
            warn(&format!(
                "{} could not clean up, so its pods or rules may remain: see {}",
                child.label(),
                child.log.display()
            ));
        }
    }

    async fn keep_running(self: &Arc<Self>, child: &Child, mut process: tokio::process::Child, last: Phase) -> Ending {
        let mut quick_deaths = 0u32;
        loop {
            let started = Instant::now();
            let status = tokio::select! {
                status = process.wait() => status.ok(),
                () = self.reached(last) => return if child.stop(&mut process, self.pods()).await { Ending::Orderly } else { Ending::Abrupt },
            };
            let why = explain(child, status);
            if *self.phase.borrow() == Phase::Starting
                && status.is_some_and(|status| status.code().is_some_and(|code| code != 0))
            {
                lock(&self.first_failure).get_or_insert(anyhow!("{}: {why}", child.label()));
                self.failed.notify_one();
                return Ending::Orderly;
            }
            warn(&format!("{} ended, and starts again: {why}", child.label()));
            quick_deaths = if started.elapsed() < STEADY { quick_deaths.saturating_add(1) } else { 0 };
            process = loop {
                tokio::select! {
                    biased;
                    () = RESTART.wait(quick_deaths) => {}
                    () = self.reached(last) => return Ending::Abrupt,
                }
                match self.launch(child) {
                    Ok(process) => break process,
                    Err(error) => warn(&format!("{}: {error:#}", child.label())),
                }
                quick_deaths = quick_deaths.saturating_add(1);
            };
        }
    }

    async fn reached(&self, phase: Phase) {
        let _ = self.phase.subscribe().wait_for(|now| *now >= phase).await;
    }
}

async fn until_it_handles(pid: u32, signal: rustix::process::Signal) {
    let caught = || {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("SigCgt:"))?.trim(), 16).ok()
    };
    while caught().is_none_or(|mask| mask >> (signal.as_raw() - 1) & 1 == 0) {
        sleep(HEALTH_RETRY).await;
    }
}

/// A child that ends by itself leaves the reason as the last line of its log.
fn explain(child: &Child, status: Option<ExitStatus>) -> String {
    let own_words = status.and_then(|status| status.code()).and_then(|_| logs::last_error(&child.log));
    let status = status.map_or("its end is unknown".to_owned(), |status| status.to_string());
    own_words.unwrap_or_else(|| format!("{status} (see {})", child.log.display()))
}

/// A stale `cluster.json` is no reason to stop a cluster.
fn report(result: Result<()>) {
    if let Err(error) = result {
        warn(&format!("{error:#}"));
    }
}
