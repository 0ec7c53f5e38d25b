//! `muster restore`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use muster_client::output::progress;
use muster_proto::v1::{BackupSummary, RestoreRequest};
use muster_rpc::status::from_status;
use tokio::fs::File;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::sync::mpsc;

use super::format::Reader;
use super::target::{Target, TargetFlags};
use super::{contents, is_standard_stream, tell};

const MAX_ANSWER_BYTES: u64 = 100;

type Input = Box<dyn AsyncRead + Unpin>;

#[derive(Debug, clap::Args)]
pub struct RestoreArgs {
    /// A file from `muster backup`, or - for standard input
    file: PathBuf,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    /// Only check that the file is whole, which needs no cluster
    #[arg(long, conflicts_with = "yes")]
    check: bool,
    #[command(flatten)]
    target: TargetFlags,
}

pub async fn restore(RestoreArgs { file, yes, check, target }: RestoreArgs) -> Result<()> {
    let is_piped = is_standard_stream(&file);
    ensure!(yes || check || !is_piped, "a restore from standard input cannot ask for confirmation: give --yes");
    let source = if is_piped { "standard input".into() } else { file.display().to_string() };
    let unusable = || format!("cannot restore from {source}");
    let verify = async || open(&file).await?.verify().await;
    if check {
        let summary = verify().await.with_context(unusable)?;
        tell("checked", &format!("The backup is whole, and holds {}.", contents(summary)), summary, true);
        return Ok(());
    }
    // What can be read twice is refused before the store hears of it.
    if !is_piped && file.is_file() {
        verify().await.with_context(unusable)?;
    }
    let mut target = target.connect()?;
    let reader = open(&file).await.with_context(unusable)?;
    let summary = reader.summary();
    if !yes {
        confirm(&target, summary).await?;
    }
    let answer = send(&mut target, reader).await.with_context(unusable)?;
    let version = answer.map_err(|status| {
        let error = from_status(status);
        let outcome =
            if error.is_transient() { "may or may not have happened, and can be repeated" } else { "was refused" };
        anyhow!("the restore to {} {outcome}: {}", target.name, error.message)
    })?;
    let line = format!("Restored {} to {}, which is now at version {version}.", contents(summary), target.name);
    tell("restored", &line, BackupSummary { version, ..summary }, true);
    Ok(())
}

async fn open(file: &Path) -> Result<Reader<Input>> {
    let input: Input =
        if is_standard_stream(file) { Box::new(tokio::io::stdin()) } else { Box::new(File::open(file).await?) };
    Reader::start(input).await
}

async fn confirm(target: &Target, summary: BackupSummary) -> Result<()> {
    write!(std::io::stderr(), "Replace everything in {} with {}? [y/N] ", target.name, contents(summary))?;
    let mut answer = Vec::new();
    BufReader::new(tokio::io::stdin().take(MAX_ANSWER_BYTES)).read_until(b'\n', &mut answer).await?;
    let agrees = ["y", "yes"].iter().any(|word| answer.trim_ascii().eq_ignore_ascii_case(word.as_bytes()));
    ensure!(agrees, "nothing was restored: answer yes, or give --yes");
    Ok(())
}

/// The outer error is the file's. The store then gets too few objects, and so changes nothing.
async fn send(target: &mut Target, mut reader: Reader<Input>) -> Result<Result<u64, tonic::Status>> {
    let (requests, mut queue) = mpsc::channel(1);
    let mut summary = Some(reader.summary());
    let bar = &progress("Restoring", reader.summary().objects);
    bar.enable_steady_tick(std::time::Duration::from_secs(1));
    let feed = async move {
        while let Some(objects) = reader.part().await? {
            bar.inc(objects.len() as u64);
            // If the store has stopped listening, the call says why.
            let _ = requests.send(RestoreRequest { summary: summary.take(), objects }).await;
        }
        anyhow::Ok(())
    };
    let call = target.client.restore(futures_util::stream::poll_fn(move |context| queue.poll_recv(context)));
    tokio::pin!(call);
    let answer = tokio::select! {
        fed = feed => {
            fed?;
            call.await
        }
        early = &mut call => early,
    };
    Ok(answer.map(|response| response.into_inner().version))
}
