//! `muster backup`.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use muster_client::output::progress;
use muster_proto::v1::{BackupRequest, BackupSummary};
use muster_rpc::files::sync_parent;
use tokio::fs::File;
use tokio::io::AsyncWrite;
use tokio::signal::unix::{SignalKind, signal};

use super::format::Writer;
use super::target::{Target, TargetFlags};
use super::{contents, failure, is_standard_stream, tell};

/// For each part of the snapshot.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
pub struct BackupArgs {
    /// The file to write, or - for standard output
    file: PathBuf,
    #[command(flatten)]
    target: TargetFlags,
}

pub async fn backup(BackupArgs { file, target }: BackupArgs) -> Result<()> {
    let mut target = target.connect()?;
    let place = if is_standard_stream(&file) { "standard output".into() } else { file.display().to_string() };
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // Dropping the work removes its unfinished file.
    let saved = tokio::select! {
        saved = save(&mut target, &file) => saved,
        _ = interrupt.recv() => bail!("the backup was interrupted"),
        _ = terminate.recv() => bail!("the backup was interrupted"),
    };
    let summary = saved.with_context(|| format!("cannot back up {} to {place}", target.name))?;
    // A pipe or a device may be standard output under another name.
    tell(
        "saved",
        &format!("Saved {} to {place}.", contents(summary)),
        summary,
        !is_standard_stream(&file) && file.is_file(),
    );
    Ok(())
}

async fn save(target: &mut Target, file: &Path) -> Result<BackupSummary> {
    if is_standard_stream(file) {
        return copy(target, tokio::io::stdout()).await;
    }
    // A rename would replace a pipe or a device, and not write to it.
    if fs::metadata(file).is_ok_and(|found| !found.is_file()) {
        return copy(target, File::options().write(true).open(file).await?).await;
    }
    let file = fs::canonicalize(file).or_else(|_| std::path::absolute(file))?;
    let folder = file.parent().context("that is no file's name")?;
    // Only its owner can read it.
    let aside = tempfile::Builder::new().prefix(".muster-backup-").tempfile_in(folder)?;
    let summary = copy(target, File::from_std(aside.as_file().try_clone()?)).await?;
    aside.as_file().sync_all()?;
    aside.persist(&file).map_err(|failed| failed.error)?;
    sync_parent(&file)?;
    Ok(summary)
}

async fn copy(target: &mut Target, output: impl AsyncWrite + Unpin) -> Result<BackupSummary> {
    let mut responses = target.client.backup(BackupRequest {}).await.map_err(failure)?.into_inner();
    let mut next = async || {
        let response = tokio::time::timeout(PATIENCE, responses.message()).await;
        response.ok().with_context(|| format!("the store sent nothing for {PATIENCE:?}"))?.map_err(failure)
    };
    let mut response = next().await?;
    let summary = response.as_ref().and_then(|first| first.summary).context("the store sent no summary")?;
    let mut writer = Writer::start(output, summary).await?;
    let bar = progress("Saving", summary.objects);
    while let Some(part) = response {
        bar.inc(part.objects.len() as u64);
        for object in part.objects {
            writer.add(object).await?;
        }
        response = next().await?;
    }
    writer.finish().await?;
    Ok(summary)
}
