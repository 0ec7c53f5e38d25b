//! One child process: how it is started, and how it is stopped.

use std::ffi::OsString;
use std::fs::OpenOptions;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use command_fds::{CommandFdExt, FdMapping};
use muster_rpc::Identity;
use rustix::process::{Pid, Signal, getppid, kill_process, set_parent_process_death_signal};
use tokio::process::Command;

pub const KUBELET: &str = "kubelet";
/// SIGTERM leaves a kubelet's pods running, for the next kubelet to adopt.
pub const STOP_WITH_PODS: Signal = Signal::USR1;
pub const NODE_STOP_PATIENCE: Duration = Duration::from_secs(15);
const STOP_PATIENCE: Duration = Duration::from_secs(3);
/// Where inherited sockets begin, in systemd's convention.
const FIRST_SOCKET: i32 = 3;

pub struct Child {
    /// Its subcommand.
    pub service: &'static str,
    pub name: String,
    pub identity: Identity,
    pub grpc: SocketAddr,
    /// Held here for as long as the cluster runs. Nobody else can take the port of a child that is restarting, and its
    /// clients wait in the backlog meanwhile.
    pub listeners: Vec<TcpListener>,
    pub log: PathBuf,
    pub data_dir: Option<PathBuf>,
    pub args: Vec<OsString>,
}

impl Child {
    pub fn spawn(&self, executable: &Path) -> Result<tokio::process::Child> {
        let log = OpenOptions::new().append(true).create(true).open(&self.log);
        let log = log.with_context(|| format!("cannot open {}", self.log.display()))?;
        let mut sockets = Vec::new();
        for (listener, child_fd) in self.listeners.iter().zip(FIRST_SOCKET..) {
            sockets.push(FdMapping { parent_fd: listener.try_clone()?.into(), child_fd });
        }
        let mut command = Command::new(executable);
        command.arg("--supervisor").arg(std::process::id().to_string()).arg(self.service).args(&self.args);
        command.env("LISTEN_FDS", sockets.len().to_string()).env_remove("LISTEN_PID").fd_mappings(sockets)?;
        // A group of its own keeps Ctrl-C from reaching it directly, so that children stop in order.
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log);
        command.spawn().with_context(|| format!("cannot start {}", executable.display()))
    }

    /// Asks it to stop, and kills it if it does not.
    pub async fn stop(&self, process: &mut tokio::process::Child) {
        let (signal, patience) =
            if self.service == KUBELET { (STOP_WITH_PODS, NODE_STOP_PATIENCE) } else { (Signal::TERM, STOP_PATIENCE) };
        if let Some(pid) = process.id().and_then(|pid| Pid::from_raw(pid.try_into().ok()?)) {
            // It may have been paused. If it has just ended, the wait below says so.
            let _ = kill_process(pid, signal).and_then(|()| kill_process(pid, Signal::CONT));
        }
        if tokio::time::timeout(patience, process.wait()).await.is_err() {
            tracing::warn!(name = self.name, "killing a process that did not stop within {patience:?}");
            let _ = process.kill().await;
        }
    }
}

/// In a child: asks the kernel for `signal` when the supervisor ends, however that happens.
pub fn follow_supervisor(parent: i32, signal: Signal) -> Result<()> {
    set_parent_process_death_signal(Some(signal)).context("cannot follow the supervisor")?;
    ensure!(getppid() == Pid::from_raw(parent.max(0)), "the supervisor, process {parent}, has ended");
    Ok(())
}
