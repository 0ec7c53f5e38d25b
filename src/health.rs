//! `muster health`: a health check for images that hold no other program.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use muster_rpc::Credentials;
use muster_rpc::client::{channel, check_health};
use muster_rpc::flags::host_and_port;
use muster_rpc::status::root_cause;
use serde_json::json;

use crate::console;

const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Address of the process's gRPC server
    #[arg(value_name = "HOST:PORT", value_parser = host_and_port)]
    address: String,
    /// That process's own folder with ca.crt, tls.crt and tls.key
    #[arg(long, value_name = "DIR")]
    credentials: PathBuf,
}

pub async fn run(Args { address, credentials }: Args) -> Result<()> {
    let credentials = Credentials::load(&credentials)?;
    let check = check_health(channel(&credentials, credentials.identity(), std::slice::from_ref(&address))?);
    let answer = tokio::time::timeout(PATIENCE, check).await;
    let answer = answer.ok().with_context(|| format!("{address} gave no answer within {PATIENCE:?}"))?;
    answer.map_err(|status| anyhow!("{address} is not serving: {}", root_cause(&status)))?;
    if console::is_json() { console::answer("", json!({"address": address, "serving": true})) } else { Ok(()) }
}
