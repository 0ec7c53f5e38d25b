//! `muster backup` and `muster restore`.

mod format;
mod restore;
mod save;
mod target;

use std::io::Write;
use std::path::Path;

use anyhow::{Error, anyhow};
use muster_proto::v1::BackupSummary;
use muster_rpc::status::from_status;

pub use self::restore::{RestoreArgs, restore};
pub use self::save::{BackupArgs, backup};

fn is_standard_stream(file: &Path) -> bool {
    file == Path::new("-")
}

fn contents(summary: BackupSummary) -> String {
    format!("{} objects of version {}", summary.objects, summary.version)
}

fn failure(status: tonic::Status) -> Error {
    anyhow!(from_status(status).message)
}

/// On standard error, since standard output may carry the backup.
fn tell(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}
