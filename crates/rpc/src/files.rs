//! Files that a crash or a second process must not damage.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail};

/// Creates a folder, and its parents, that only the owner can enter.
pub fn create_private_dir(folder: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.with_context(|| format!("cannot create the folder {}", folder.display()))
}

pub fn check_writable(folder: &Path) -> Result<()> {
    let allowed = rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).map_err(io::Error::from);
    allowed.with_context(|| format!("cannot write in {}", folder.display()))
}

/// How much this process may still write to a folder's disk, if its file system tells.
pub fn free_bytes(folder: &Path) -> Option<u64> {
    let disk = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0)?;
    let blocks = if rustix::process::geteuid().is_root() { disk.f_bfree } else { disk.f_bavail };
    Some(blocks.saturating_mul(disk.f_frsize))
}

/// Succeeds if the file is gone afterwards.
pub fn remove(file: &Path) -> Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(error).context(format!("cannot remove {}", file.display()))
        }
        _ => Ok(()),
    }
}

/// Replaces a file in one step, so that readers see the old content or the new. Only the owner can read it.
pub fn replace(file: &Path, content: &[u8]) -> Result<()> {
    write_aside_and_rename(file, content, |_| Ok(()))
}

/// As [`replace`], and the file then survives a power cut.
pub fn replace_durably(file: &Path, content: &[u8]) -> Result<()> {
    write_aside_and_rename(file, content, File::sync_all)?;
    sync_parent(file)
}

/// Makes a new or renamed file's name survive a power cut.
pub fn sync_parent(file: &Path) -> Result<()> {
    let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    File::open(folder).and_then(|open| open.sync_all()).with_context(|| format!("cannot sync {}", folder.display()))
}

fn write_aside_and_rename(file: &Path, content: &[u8], finish: fn(&File) -> io::Result<()>) -> Result<()> {
    let aside = file.with_added_extension("new");
    let write = || {
        let mut open = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&aside)?;
        open.write_all(content)?;
        finish(&open)?;
        fs::rename(&aside, file)
    };
    write().with_context(|| format!("cannot write {}", file.display()))
}

/// Holds a data directory for this process. The kernel releases it however the process ends.
#[must_use = "dropping it releases the directory"]
pub struct DirectoryLock(#[expect(dead_code, reason = "held for its lock")] File);

impl DirectoryLock {
    /// Creates the directory if need be.
    pub fn take(folder: &Path) -> Result<Self> {
        create_private_dir(folder)?;
        let path = folder.join("lock");
        let opened = OpenOptions::new().write(true).create(true).truncate(false).open(&path);
        let mut file = opened.with_context(|| format!("cannot write in the data directory {}", folder.display()))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                let pid = fs::read_to_string(&path).ok().and_then(|text| text.trim().parse::<u32>().ok());
                let holder = pid.map_or("another process".to_owned(), |pid| format!("process {pid}"));
                bail!("the data directory {} is in use by {holder}", folder.display())
            }
            Err(TryLockError::Error(error)) => return Err(error).context(format!("cannot lock {}", path.display())),
        }
        // The number only improves the message above, so a full disk must not stop a start here.
        let _ = file.set_len(0).and_then(|()| write!(file, "{}", std::process::id()));
        Ok(Self(file))
    }

    /// The process that holds a directory, if one does.
    pub fn holder(folder: &Path) -> Option<u32> {
        let file = File::open(folder.join("lock")).ok()?;
        let is_held = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        io::read_to_string(file).ok()?.trim().parse().ok().filter(|_| is_held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_has_one_holder_at_a_time() {
        let folder = tempfile::tempdir().unwrap();
        let held = DirectoryLock::take(folder.path()).unwrap();
        let refusal = DirectoryLock::take(folder.path()).err().unwrap().to_string();
        assert!(refusal.ends_with(&format!("is in use by process {}", std::process::id())), "{refusal}");
        assert_eq!(DirectoryLock::holder(folder.path()), Some(std::process::id()));
        drop(held);
        assert_eq!(DirectoryLock::holder(folder.path()), None);
        assert!(DirectoryLock::take(folder.path()).is_ok());
    }
}
