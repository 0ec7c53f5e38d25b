//! One child process: how it is started, and how it is stopped.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::fs::OpenOptions;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use command_fds::{CommandFdExt, FdMapping};
use muster_rpc::Identity;
use muster_rpc::files::{DirectoryLock, create_private_dir};
use muster_telemetry::{Logging, PROMETHEUS_PORT_VARIABLE, prometheus_port};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Command;
use tokio::time::{Instant, sleep};

use super::Pods;

pub const KUBELET: &str = "kubelet";
pub const PROXY: &str = "proxy";
pub const NODE_STOP_PATIENCE: Duration = Duration::from_secs(15);
const STOP_PATIENCE: Duration = Duration::from_secs(3);
const LOCK_RETRY: Duration = Duration::from_millis(50);
/// Where inherited sockets begin, in systemd's convention.
const FIRST_SOCKET: i32 = 3;

/// What the children of one supervisor share.
pub struct Home {
    /// Absolute, as the paths in `cluster.json` must be.
    pub dir: PathBuf,
    pub(super) logs: PathBuf,
    logging: Logging,
    next_metrics_port: Cell<Option<u16>>,
}

impl Home {
    pub fn new(data_dir: &Path, logging: Logging) -> Result<Self> {
        let dir = std::path::absolute(data_dir)?;
        let logs = dir.join("logs");
        create_private_dir(&logs)?;
        Ok(Self { dir, logs, logging, next_metrics_port: Cell::new(prometheus_port()) })
    }

    /// A child that serves gRPC on `listener`.
    pub fn child(&self, service: &'static str, name: &str, identity: Identity, listener: TcpListener) -> Result<Child> {
        let (name, grpc, (listeners, log, data_dir, args)) =
            (name.into(), dialled(listener.local_addr()?), Default::default());
        let mut child = Child {
            service,
            name,
            identity,
            grpc,
            listeners,
            log,
            data_dir,
            args,
            metrics_port: self.next_metrics_port.get(),
        };
        self.next_metrics_port.set(child.metrics_port.and_then(|port| port.checked_add(1)));
        child.log = self.logs.join(format!("{}.log", child.label()));
        child.also_listen("--listen", listener)?;
        child.args.extend(self.logging.flags().map(OsString::from));
        Ok(child)
    }
}

pub struct Child {
    /// Its subcommand.
    pub service: &'static str,
    pub name: String,
    pub identity: Identity,
    pub grpc: SocketAddr,
    /// Held here for as long as the cluster runs. Nobody else can take the port of a child that is restarting, and its
    /// clients wait in the backlog meanwhile.
    listeners: Vec<TcpListener>,
    pub(super) log: PathBuf,
    data_dir: Option<PathBuf>,
    args: Vec<OsString>,
    /// Where it serves metrics without TLS, if the environment asks for that.
    pub(super) metrics_port: Option<u16>,
}

impl Child {
    /// Its name in messages and files. A proxy has the same `name` as its kubelet.
    pub fn label(&self) -> String {
        if self.service == PROXY { format!("{}-{PROXY}", self.name) } else { self.name.clone() }
    }

    pub fn flag(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.args.extend([OsString::from(name), value.as_ref().into()]);
    }

    pub fn switch(&mut self, name: &str) {
        self.args.push(name.into());
    }

    /// Hands it a socket, whose address is the value of `flag`.
    pub fn also_listen(&mut self, flag: &str, listener: TcpListener) -> Result<()> {
        self.flag(flag, listener.local_addr()?.to_string());
        self.listeners.push(listener);
        Ok(())
    }

    pub fn keep_data_in(&mut self, folder: PathBuf) {
        self.flag("--data-dir", &folder);
        self.data_dir = Some(folder);
    }

    pub async fn wait_for_earlier_run(&self) -> Result<()> {
        match &self.data_dir {
            Some(folder) => wait_for_release(folder).await,
            None => Ok(()),
        }
    }

    pub(super) fn stops_pods(&self, pods: Pods) -> bool {
        pods == Pods::Stop && [KUBELET, PROXY].contains(&self.service)
    }

    /// `pods` holds if the supervisor dies.
    pub(super) fn spawn(&self, executable: &Path, pods: Pods) -> Result<tokio::process::Child> {
        let log = OpenOptions::new().append(true).create(true).open(&self.log);
        let log = log.with_context(|| format!("cannot open {}", self.log.display()))?;
        let mut sockets = Vec::new();
        for (listener, child_fd) in self.listeners.iter().zip(FIRST_SOCKET..) {
            sockets.push(FdMapping { parent_fd: listener.try_clone()?.into(), child_fd });
        }
        let mut command = Command::new(executable);
        command.arg("--supervisor").arg(std::process::id().to_string());
        command.args(self.stops_pods(pods).then_some("--stop-pods-with-supervisor")).arg(self.service).args(&self.args);
        command.env("LISTEN_FDS", sockets.len().to_string()).env_remove("LISTEN_PID").fd_mappings(sockets)?;
        command.envs(self.metrics_port.map(|port| (PROMETHEUS_PORT_VARIABLE, port.to_string())));
        // A group of its own keeps Ctrl-C from reaching it directly, so that children stop in order.
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log);
        command.spawn().with_context(|| format!("cannot start {}", executable.display()))
    }

    /// Asks it to stop, and kills it if it does not. Says whether it ended well.
    pub(super) async fn stop(&self, process: &mut tokio::process::Child, pods: Pods) -> bool {
        let (signal, patience) =
            if self.stops_pods(pods) { (pods.signal(), NODE_STOP_PATIENCE) } else { (Signal::TERM, STOP_PATIENCE) };
        if let Some(pid) = process.id().and_then(|pid| Pid::from_raw(pid.try_into().ok()?)) {
            // It may have been paused. If it has just ended, the wait below says so.
            let _ = kill_process(pid, signal).and_then(|()| kill_process(pid, Signal::CONT));
        }
        let ended = tokio::time::timeout(patience, process.wait()).await;
        if ended.is_err() {
            tracing::warn!(name = self.label(), "killing a process that did not stop within {patience:?}");
            let _ = process.kill().await;
        }
        ended.is_ok_and(|status| status.is_ok_and(|status| status.success()))
    }
}

/// The children of a supervisor that was killed take a moment to stop and release their folders.
pub async fn wait_for_release(folder: &Path) -> Result<()> {
    let give_up = Instant::now() + NODE_STOP_PATIENCE;
    while let Err(error) = DirectoryLock::take(folder) {
        if Instant::now() >= give_up || !folder.join("lock").exists() {
            return Err(error);
        }
        sleep(LOCK_RETRY).await;
    }
    Ok(())
}

pub fn listen(address: SocketAddr) -> Result<TcpListener> {
    Ok(muster_rpc::listen(address)?.into_std()?)
}

/// Where this machine reaches a listener.
pub fn dialled(address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, address.port()).into() } else { address }
}
