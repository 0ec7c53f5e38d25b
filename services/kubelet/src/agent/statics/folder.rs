//! Reads the manifests at `--pod-manifest-path`, and learns from the kernel when they change.

use std::fs::File;
use std::io::Read;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::unix::AsyncFd;

use super::{MAX_MANIFEST_BYTES, Reading};
use crate::support::{awaitable, names_in};

/// Far more than a node has room for.
const MAX_FILES: usize = 1000;

/// Gives each file to `parse`. The path may be a folder, a file, or absent.
pub fn scan<T>(path: &Path, parse: impl Fn(&str, &[u8]) -> Result<T>) -> Result<Vec<Reading<T>>> {
    let mut files = vec![path.to_owned()];
    if !path.is_file() {
        let names = names_in(path).with_context(|| format!("cannot list {}", path.display()))?;
        let listed = names.iter().filter(|name| !name.starts_with('.')).map(|name| path.join(name));
        files = listed.filter(|file| file.is_file()).collect();
    }
    ensure!(files.len() <= MAX_FILES, "{} holds more than {MAX_FILES} files", path.display());
    let reading = |file: PathBuf| {
        let name = file.display().to_string();
        let content = content_of(&file).with_context(|| format!("cannot read {name}"));
        let result = content.and_then(|content| parse(&name, &content));
        (name, result)
    };
    Ok(files.into_iter().map(reading).collect())
}

fn content_of(file: &Path) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    File::open(file)?.take(MAX_MANIFEST_BYTES as u64 + 1).read_to_end(&mut content)?;
    ensure!(content.len() <= MAX_MANIFEST_BYTES, "it is larger than {MAX_MANIFEST_BYTES} bytes");
    // It may be in the middle of being rewritten.
    ensure!(!content.is_empty(), "it is empty");
    Ok(content)
}

/// Without inotify it never fires, and the periodic scan finds the change.
pub struct Watcher(Option<AsyncFd<OwnedFd>>);

impl Watcher {
    pub fn new() -> Self {
        let descriptor = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self(descriptor.and_then(|descriptor| awaitable(descriptor).ok()))
    }

    /// Called before each scan, since the folder may be new. A file is watched through its folder.
    pub fn watch(&self, path: &Path) {
        let folder = if path.is_dir() { Some(path) } else { path.parent() };
        let events = WatchFlags::CLOSE_WRITE | WatchFlags::MOVE | WatchFlags::CREATE | WatchFlags::DELETE;
        if let Some((descriptor, folder)) = self.0.as_ref().zip(folder) {
            let _ = inotify::add_watch(descriptor, folder, events | WatchFlags::MOVE_SELF);
        }
    }

    pub async fn changed(&self) {
        let Some(descriptor) = &self.0 else { return std::future::pending().await };
        let Ok(mut ready) = descriptor.readable().await else { return std::future::pending().await };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(descriptor, &mut buffer);
        while events.next().is_ok() {}
        ready.clear_ready();
    }
}
