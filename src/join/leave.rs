//! The end of a node: `muster leave`, and a first start that fails.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::select_ok;
use muster_proto::v1::WithdrawRequest;
use muster_proto::v1::join_service_client::JoinServiceClient;
use muster_rpc::files::DirectoryLock;
use muster_rpc::joining;
use muster_rpc::status::from_status;
use muster_rpc::token::Token;
use rustix::process::{Pid, kill_process};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::DEFAULT_DATA_DIR;
use super::membership::{Membership, claim};
use crate::console::{say, warn};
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
    let Membership { name, .. } = membership;
    let line = format!("This machine has left. To free its name and its pod range:\n  kubectl delete node {name}");
    say("left", &line, json!({"name": name}));
    Ok(())
}

/// Undoes a join that the server has admitted. It only warns, since the caller has the error that matters.
pub async fn withdraw(dir: &Path, name: &str, servers: &str, token: &Token) {
    let undo = async {
        let request = WithdrawRequest { token: token.reveal(), name: name.into(), claim: claim(dir)?.into() };
        let call = async |server: &str| {
            let answer = JoinServiceClient::new(joining::channel(server, token)?).withdraw(request.clone()).await;
            answer.map_err(|status| anyhow!(from_status(status).message).context("the Node stays for the next start"))
        };
        select_ok(servers.split(',').map(|server| Box::pin(call(server)))).await?;
        Membership::forget(dir)
    };
    if let Err(error) = undo.await {
        warn(&format!("cannot undo the join: {error:#}"));
    }
}
