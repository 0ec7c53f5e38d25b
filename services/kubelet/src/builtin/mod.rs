//! Small programs inside the `muster` executable, so that a node needs no registry and no other binary.

mod hello;
pub mod image;

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use muster_rpc::process::stop_signal;
use rustix::process::{WaitOptions, wait};
use tokio::signal::unix::{SignalKind, signal};

use crate::runtime::process::shim;

/// What the executable does inside or beside a pod.
#[derive(Debug, clap::Subcommand)]
pub enum Builtin {
    /// Hold a pod's namespaces open, as its sandbox's first process
    #[command(hide = true)]
    Pause,
    /// Answer each HTTP request with the name of the pod
    #[command(hide = true)]
    Hello {
        /// Address to listen on
        #[arg(long, value_name = "IP:PORT", default_value = "0.0.0.0:8080")]
        listen: SocketAddr,
    },
    /// Run one container's command for the process runtime, and record its output and its end
    #[command(hide = true)]
    Shim {
        /// The run's folder
        folder: PathBuf,
        /// Only run this, in the same surroundings
        #[arg(last = true)]
        instead: Vec<String>,
    },
}

/// Call it before any async runtime or thread starts.
pub fn run_builtin(builtin: Builtin) -> Result<()> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    match builtin {
        Builtin::Pause => runtime()?.block_on(pause()),
        Builtin::Hello { listen } => runtime()?.block_on(hello::serve(listen)),
        Builtin::Shim { folder, instead } => {
            shim::close_inherited_descriptors()?;
            if instead.is_empty() {
                runtime()?.block_on(shim::run(&folder))
            } else {
                shim::replace_with(&folder, &instead)
            }
        }
    }
}

/// Where a pod's containers share their processes, it inherits their orphans and must reap them.
async fn pause() -> Result<()> {
    let (mut stop, mut child_ended) = (std::pin::pin!(stop_signal()?), signal(SignalKind::child())?);
    loop {
        tokio::select! {
            () = &mut stop => return Ok(()),
            _ = child_ended.recv() => while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {},
        }
    }
}
