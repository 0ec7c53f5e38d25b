//! The children's log files.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::Duration;

/// Starts the line with which a process says why it ends.
pub const ERROR_PREFIX: &str = "error: ";
const TAIL_BYTES: u64 = 8192;
/// A longer log moves to `NAME.log.1`, in place of the one there.
const MAX_BYTES: u64 = 8 * 1024 * 1024;
const TRIM_PERIOD: Duration = Duration::from_secs(60);

/// The message on a log's last line, if that is an error.
pub fn last_error(log: &Path) -> Option<String> {
    let (mut file, mut tail) = (File::open(log).ok()?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(TAIL_BYTES))).ok()?;
    file.read_to_end(&mut tail).ok()?;
    String::from_utf8_lossy(&tail).lines().next_back()?.strip_prefix(ERROR_PREFIX).map(str::to_owned)
}

/// Runs for ever.
pub async fn keep_trimmed<T>(folder: &Path) -> T {
    loop {
        tokio::time::sleep(TRIM_PERIOD).await;
        if let Err(error) = trim(folder, MAX_BYTES) {
            tracing::warn!(%error, folder = %folder.display(), "cannot trim the logs");
        }
    }
}

/// Copies and empties, since a child would go on writing to a renamed file.
fn trim(folder: &Path, max_bytes: u64) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let log = entry?.path();
        if log.extension().is_some_and(|extension| extension == "log") && fs::metadata(&log)?.len() > max_bytes {
            fs::copy(&log, log.with_added_extension("1"))?;
            OpenOptions::new().write(true).open(&log)?.set_len(0)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_error_on_the_last_line_explains_an_end() {
        let folder = tempfile::tempdir().unwrap();
        let log = folder.path().join("store.log");
        fs::write(&log, format!("{}\nerror: no etcd\n", "x".repeat(100_000))).unwrap();
        assert_eq!(last_error(&log).as_deref(), Some("no etcd"));
        fs::write(&log, "error: of an earlier run\nINFO serving\n").unwrap();
        assert_eq!(last_error(&log), None);
    }

    #[test]
    fn a_long_log_moves_aside() {
        let folder = tempfile::tempdir().unwrap();
        let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
        fs::write(folder.path().join("long.log"), "0123456789").unwrap();
        fs::write(folder.path().join("short.log"), "0").unwrap();
        trim(folder.path(), 5).unwrap();
        assert_eq!(["long.log", "long.log.1", "short.log"].map(read), ["", "0123456789", "0"]);
    }
}
