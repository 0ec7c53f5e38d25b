//! The audit log's files. A thread of its own writes them, so a slow or full disk costs lines and never holds up a write.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use serde_json::{Value, json};

const MAX_FILE_BYTES: u64 = 64 * 1024 * 1024;
const OLD_FILES: u32 = 3;
const MAX_WAITING_LINES: usize = 8192;

pub struct Log {
    lines: SyncSender<String>,
    lost: Arc<AtomicU64>,
}

impl Log {
    pub fn open(path: PathBuf) -> Self {
        let ((lines, waiting), lost) = (sync_channel(MAX_WAITING_LINES), Arc::new(AtomicU64::new(0)));
        let (files, counted) = (Files { path, max_bytes: MAX_FILE_BYTES }, lost.clone());
        if let Err(error) =
            std::thread::Builder::new().name("audit".into()).spawn(move || files.keep(&waiting, &counted))
        {
            tracing::error!(%error, "cannot start the audit log");
        }
        Self { lines, lost }
    }

    pub fn append(&self, line: &Value) {
        if self.lines.try_send(format!("{line}\n")).is_err() {
            self.lost.fetch_add(1, Ordering::Relaxed);
        }
    }
}

struct Files {
    path: PathBuf,
    max_bytes: u64,
}

impl Files {
    fn keep(&self, waiting: &Receiver<String>, lost: &AtomicU64) {
        let mut is_failing = false;
        // The first turn has nothing to write, and shows at once whether the file can be opened.
        for first in std::iter::once(String::new()).chain(waiting) {
            let lines = Vec::from_iter(std::iter::once(first).chain(waiting.try_iter().take(256)));
            let gap = lost.swap(0, Ordering::Relaxed);
            let notice = if gap > 0 { format!("{}\n", json!({"lostLines": gap})) } else { String::new() };
            let written = self.append(&(notice + &lines.concat()));
            if let Err(error) = &written {
                lost.fetch_add(gap + lines.iter().filter(|line| !line.is_empty()).count() as u64, Ordering::Relaxed);
                if !is_failing {
                    tracing::error!(%error, path = %self.path.display(), "cannot write the audit log, so lines are lost");
                }
            }
            is_failing = written.is_err();
        }
    }

    /// It opens the file each time, so that someone else may move or delete it.
    fn append(&self, text: &str) -> io::Result<()> {
        let is_full = |found: fs::Metadata| found.is_file() && found.size() + text.len() as u64 > self.max_bytes;
        if fs::symlink_metadata(&self.path).is_ok_and(is_full) {
            let old = |age: u32| self.path.with_added_extension(age.to_string());
            (1..OLD_FILES).rev().try_for_each(|age| move_if_there(&old(age), &old(age + 1)))?;
            move_if_there(&self.path, &old(1))?;
        }
        let mut file = File::options().append(true).create(true).mode(0o600).open(&self.path)?;
        let before = file.metadata()?.size();
        // Half a line would spoil the next one.
        file.write_all(text.as_bytes()).inspect_err(|_| drop(file.set_len(before)))
    }
}

fn move_if_there(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_files_move_aside_and_the_oldest_goes() {
        let folder = tempfile::tempdir().unwrap();
        let files = Files { path: folder.path().join("log"), max_bytes: 4 };
        (0..10).for_each(|line| files.append(&format!("{line}\n")).unwrap());
        let kept = ["log", "log.1", "log.2", "log.3"].map(|name| fs::read_to_string(folder.path().join(name)).unwrap());
        assert_eq!(kept, ["8\n9\n", "6\n7\n", "4\n5\n", "2\n3\n"]);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 4);
    }

    #[test]
    fn a_log_that_comes_back_says_how_many_lines_it_lost() {
        let folder = tempfile::tempdir().unwrap();
        let (files, lost) = (Files { path: folder.path().join("later/log"), max_bytes: 100 }, AtomicU64::new(0));
        let write = |line: &str| {
            let (lines, waiting) = sync_channel(1);
            lines.send(line.into()).unwrap();
            drop(lines);
            files.keep(&waiting, &lost);
        };
        write("1\n");
        fs::create_dir(folder.path().join("later")).unwrap();
        write("2\n");
        assert_eq!(fs::read_to_string(&files.path).unwrap(), "{\"lostLines\":1}\n2\n");
    }
}
