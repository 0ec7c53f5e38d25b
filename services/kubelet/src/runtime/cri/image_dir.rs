//! Imports every archive that is in a folder, or comes to be. One that is bad, or half copied, is only logged.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use tokio::io::unix::AsyncFd;
use tokio::time::timeout;

use super::client::Client;
use super::containerd::Containerd;
use super::import::Importer;
use crate::builtin::image::stamp;
use crate::runtime::Wakes;
use crate::support::{awaitable, blocking, names_in};

/// The fault may have been containerd's, which takes less than these pauses to restart.
const MAX_TRIES: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_secs(10);

pub struct ImageDir {
    folder: PathBuf,
    inotify: AsyncFd<OwnedFd>,
    client: Client,
    private: Option<Containerd>,
    /// The stamps of the files that are in the runtime.
    imported: HashSet<String>,
    /// By stamp, so that a file which changes is tried anew.
    failures: HashMap<String, u32>,
    is_unfinished: bool,
}

impl ImageDir {
    /// Imports what is there now.
    pub async fn open(folder: &Path, client: &Client, private: Option<&Containerd>) -> Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).context("cannot use inotify")?;
        let mut this = Self {
            folder: folder.into(),
            inotify: awaitable(inotify)?,
            client: client.clone(),
            private: private.cloned(),
            imported: HashSet::new(),
            failures: HashMap::new(),
            is_unfinished: false,
        };
        let recorded = this.record().and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default();
        this.imported = recorded.split_inclusive('\n').map(Into::into).collect();
        this.catch_up(&Wakes::default()).await?;
        Ok(this)
    }

    pub async fn follow(mut self, wakes: Wakes) {
        let mut is_failing = false;
        loop {
            let patience = if is_failing || self.is_unfinished { RETRY_PAUSE } else { Duration::MAX };
            let _ = timeout(patience, self.changed()).await;
            let caught_up = self.catch_up(&wakes).await;
            if let Some(error) = caught_up.as_ref().err().filter(|_| !is_failing) {
                tracing::warn!(error = format!("{error:#}"), "cannot follow the image folder");
            }
            is_failing = caught_up.is_err();
        }
    }

    fn record(&self) -> Option<PathBuf> {
        self.private.as_ref().map(|private| private.beside_images("imported-from-folder"))
    }

    async fn catch_up(&mut self, wakes: &Wakes) -> Result<()> {
        // Watched first, so that no file falls between. A folder that was replaced needs a new watch.
        let events = WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO | WatchFlags::CREATE | WatchFlags::MOVE_SELF;
        inotify::add_watch(&self.inotify, &self.folder, events | WatchFlags::ONLYDIR)
            .with_context(|| format!("cannot watch {}", self.folder.display()))?;
        let folder = self.folder.clone();
        let archives = blocking(move || archives_in(&folder)).await?;
        let is_present = |stamp: &String| archives.iter().any(|(_, present)| present == stamp);
        self.imported.retain(is_present);
        self.failures.retain(|stamp, _| is_present(stamp));
        for (file, stamp) in archives {
            if self.imported.contains(&stamp) || self.failures.get(&stamp) == Some(&MAX_TRIES) {
                continue;
            }
            if let Err(error) = (Importer { client: &self.client, private: self.private.as_ref() }).import(&file).await
            {
                let failures = self.failures.entry(stamp).or_default();
                *failures += 1;
                if *failures == 1 {
                    tracing::warn!(?file, error = format!("{error:#}"), "cannot import an image archive");
                }
                continue;
            }
            tracing::info!(?file, "imported an image archive");
            self.failures.remove(&stamp);
            self.imported.insert(stamp);
            self.client.count_arrival();
            wakes.everything();
            if let Some(record) = self.record() {
                muster_rpc::files::replace(&record, self.imported.iter().cloned().collect::<String>().as_bytes())?;
            }
        }
        self.is_unfinished = self.failures.values().any(|failures| *failures < MAX_TRIES);
        Ok(())
    }

    /// Resolves once a file is whole. A link is so from its creation, and any other file only once it is closed.
    async fn changed(&self) {
        let is_link = |name: &std::ffi::CStr| {
            let found = fs::symlink_metadata(self.folder.join(std::ffi::OsStr::from_bytes(name.to_bytes())));
            found.is_ok_and(|found| found.is_symlink() || found.nlink() > 1)
        };
        let mut has_changed = false;
        while !has_changed && let Ok(mut ready) = self.inotify.readable().await {
            let mut buffer = [MaybeUninit::uninit(); 4096];
            let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
            while let Ok(event) = events.next() {
                has_changed |= !event.events().contains(ReadFlags::CREATE) || event.file_name().is_some_and(is_link);
            }
            ready.clear_ready();
        }
    }
}

/// Each with its stamp, by name. Hidden files are where tools keep a copy until it is whole.
fn archives_in(folder: &Path) -> Result<Vec<(PathBuf, String)>> {
    let mut names = names_in(folder).with_context(|| format!("cannot list {}", folder.display()))?;
    names.sort();
    let files = names.into_iter().filter(|name| !name.starts_with('.')).map(|name| folder.join(name));
    Ok(files.filter(|file| file.is_file()).filter_map(|file| stamp(&file).ok().map(|stamp| (file, stamp))).collect())
}
