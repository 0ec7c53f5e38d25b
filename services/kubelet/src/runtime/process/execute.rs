//! Runs a probe's command with the surroundings of a container's own.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::timeout;

use super::record;
use crate::runtime::Executed;

/// Dropping it kills the command, and whatever that started.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        // It fails if nothing is left.
        let _ = self.0.map(|group| kill_process_group(group, Signal::KILL));
    }
}

/// `folder` is the run's. Unset if the time ran out.
pub async fn beside(folder: &Path, command: &[String], time: Duration) -> Result<Option<Executed>> {
    let mut child = tokio::process::Command::new("/proc/self/exe")
        .arg0("muster")
        .arg("shim")
        .arg(folder)
        .arg("--")
        .args(Some(command).filter(|words| !words.is_empty()).context("there is no command")?)
        .env_clear()
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context("cannot start the command")?;
    let group = Group(child.id().and_then(record::pid));
    let (output, errors) = (child.stdout.take(), child.stderr.take());
    let ended = async move {
        let status = child.wait().await;
        // What it left behind would hold its output open.
        drop(group);
        status
    };
    let all = async { tokio::join!(ended, start_of(output), start_of(errors)) };
    let Ok((status, output, errors)) = timeout(time, all).await else { return Ok(None) };
    let status = status?;
    Ok(Some(Executed::new(status.code().unwrap_or(128 + status.signal().unwrap_or(0)), [&output, &errors])))
}

/// Reads to the end, so that the command never blocks, and keeps the start.
async fn start_of(pipe: Option<impl AsyncRead + Unpin>) -> Vec<u8> {
    let mut start = Vec::new();
    if let Some(mut pipe) = pipe {
        // A broken pipe only shortens the output.
        let _ = (&mut pipe).take(Executed::MAX_OUTPUT_BYTES as u64).read_to_end(&mut start).await;
        let _ = tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await;
    }
    start
}
