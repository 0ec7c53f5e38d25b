//! `muster leave`: the end of a node.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use muster_rpc::files::DirectoryLock;
use rustix::process::{Pid, kill_process};
use tokio::time::{Instant, sleep};

use super::DEFAULT_DATA_DIR;
use super::membership::Membership;
use crate::console::say;
use crate::supervisor::{NODE_STOP_PATIENCE, Pods};

const POLL: Duration = Duration::from_millis(50);

#[derive(Debug, clap::Args)]
pub struct LeaveArgs {
    /// The folder of the running `muster join`
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DATA_DIR)]
    data_dir: PathBuf,
}

pub async fn leave(LeaveArgs { data_dir }: LeaveArgs) -> Result<()> {
    let shown = data_dir.display();
    let membership = Membership::load(&data_dir)?.with_context(|| format!("there is no node in {shown}"))?;
    // Only its kubelet and its proxy know which pods and rules are theirs.
    let holder = DirectoryLock::holder(&data_dir).and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
    let holder = holder.with_context(|| {
        format!("the node in {shown} is not running: start `muster join`, which needs no token, and then leave")
    })?;
    kill_process(holder, Pods::Stop.signal()).context("cannot signal `muster join`")?;
    let give_up = Instant::now() + 2 * NODE_STOP_PATIENCE;
    while DirectoryLock::holder(&data_dir).is_some() {
        ensure!(Instant::now() < give_up, "`muster join` has not stopped");
        sleep(POLL).await;
    }
    let _lock = DirectoryLock::take(&data_dir)?;
    Membership::forget(&data_dir)?;
    say(&format!(
        "This machine has left. To free its name and its pod range:\n  kubectl delete node {}",
        membership.name
    ));
    Ok(())
}
