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
use crate::console;

fn is_standard_stream(file: &Path) -> bool {
    file == Path::new("-")
}

fn contents(summary: BackupSummary) -> String {
    format!("{} objects of version {}", summary.objects, summary.version)
}

fn failure(status: tonic::Status) -> Error {
    anyhow!(from_status(status).message)
}

/// Text goes to standard error. So does JSON if standard output carries the backup.
fn tell(event: &str, line: &str, summary: BackupSummary, is_output_free: bool) {
    let facts = serde_json::json!({"objects": summary.objects, "version": summary.version});
    if console::is_json() && is_output_free {
        return console::say(event, line, facts);
    }
    let _ = std::io::stderr().write_all(console::news(event, line, facts).as_bytes());
}
