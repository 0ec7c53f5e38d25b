//! The two ways in which a supervisor is told to stop, and how its children learn of its end.

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use muster_rpc::process::stop_signal;
use rustix::process::{Pid, Signal, getppid, set_parent_process_death_signal};
use tokio::signal::unix::{SignalKind, signal};

/// What becomes of the pods and the Service rules when a node's processes end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pods {
    /// They run on, for the next start to adopt.
    Stay,
    Stop,
}

impl Pods {
    /// The one that asks this of a kubelet, a proxy or a supervisor.
    pub fn signal(self) -> Signal {
        match self {
            Self::Stay => Signal::TERM,
            Self::Stop => Signal::USR1,
        }
    }
}

pub struct Stop {
    /// After SIGTERM, Ctrl-C or the supervisor's death. SIGUSR1 always stops the pods.
    pub(super) usually: Pods,
    /// After a start that fails. It is the usual, unless changed.
    pub after_failure: Pods,
    pub(super) asked: BoxFuture<'static, Pods>,
}

impl Stop {
    pub fn listen(usually: Pods) -> Result<Self> {
        let plain = stop_signal()?;
        let mut with_pods = signal(SignalKind::user_defined1()).context("cannot handle SIGUSR1")?;
        let asked = async move {
            tokio::select! {
                () = plain => usually,
                _ = with_pods.recv() => Pods::Stop,
            }
        };
        Ok(Self { usually, after_failure: usually, asked: asked.boxed() })
    }
}

/// In a child: asks the kernel for a signal when the supervisor ends, however that happens.
pub fn follow_supervisor(parent: i32, pods: Pods) -> Result<()> {
    set_parent_process_death_signal(Some(pods.signal())).context("cannot follow the supervisor")?;
    ensure!(getppid() == Pid::from_raw(parent.max(0)), "the supervisor, process {parent}, has ended");
    Ok(())
}
