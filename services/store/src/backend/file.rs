//! The embedded back end: one redb file, and a note of its version beside it.

mod held;
mod seal;
#[cfg(test)]
mod tests;
mod volume;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use muster_rpc::files::{free_bytes, sync_parent};
use redb::backends::FileBackend;

use self::volume::Volume;
use super::{Backend, Entry, Head, Refused};

const FILE_NAME: &str = "muster.redb";
const SEAL_NAME: &str = "muster.version";
/// Left free for the pages around a commit's own, and for the small files of the store's neighbours.
const MARGIN_BYTES: u64 = 1024 * 1024;

pub struct DataFile {
    folder: PathBuf,
    /// Closed after any error, since redb refuses further work until it is opened again.
    open: Option<Volume>,
}

impl DataFile {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), open: None }
    }

    /// Does the work on a thread that may block.
    async fn with<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Volume) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (already_open, folder) = (self.open.take(), self.folder.clone());
        let task = tokio::task::spawn_blocking(move || {
            let mut volume = already_open.map_or_else(|| open(&folder), Ok)?;
            work(&mut volume).map(|result| (volume, result))
        });
        let (volume, result) = task.await??;
        self.open = Some(volume);
        Ok(result)
    }
}

/// A new file gets its name only once it is whole. So an empty or damaged file is an error, and is never started afresh.
fn open(folder: &Path) -> Result<Volume> {
    let (path, seal) = (folder.join(FILE_NAME), folder.join(SEAL_NAME));
    if !fs::exists(&path)? {
        ensure!(
            !fs::exists(&seal)?,
            "it is missing, though {SEAL_NAME} shows that there was one. To start with no objects, remove that too"
        );
        let aside = path.with_added_extension("new");
        fs::write(&aside, [])?;
        Volume::create(disk(&aside)?)?;
        fs::rename(&aside, &path)?;
        sync_parent(&path)?;
    }
    if !fs::exists(&seal)? {
        fs::write(&seal, [])?;
        sync_parent(&seal)?;
    }
    Volume::open(disk(&path)?, disk(&seal).with_context(|| format!("cannot open {SEAL_NAME}"))?)
}

fn disk(path: &Path) -> io::Result<FileBackend> {
    File::options().read(true).write(true).open(path).map(FileBackend::new)
}

/// redb meets a full disk halfway through a commit, and must then verify the whole file. To ask first costs less, and
/// the answer is certain.
fn check_room(folder: &Path, entries: &[Entry]) -> Result<()> {
    let Some(free) = free_bytes(folder) else { return Ok(()) };
    let bytes: usize = entries.iter().map(|entry| entry.value.as_ref().map_or(0, Bytes::len)).sum();
    // A page's size is a power of two.
    let needed = MARGIN_BYTES + 2 * bytes as u64;
    ensure!(
        free >= needed,
        "the disk is full (no space left on device): {} KiB are free, and this write needs {} KiB",
        free / 1024,
        needed.div_ceil(1024)
    );
    Ok(())
}

impl Backend for DataFile {
    fn describe(&self) -> String {
        format!("the data file {}", self.folder.join(FILE_NAME).display())
    }

    async fn head(&mut self) -> Result<Option<Head>> {
        self.with(|volume| Ok(volume.head())).await
    }

    async fn commit(&mut self, expected: Option<Head>, next: Head, entries: Vec<Entry>) -> Result<bool> {
        check_room(&self.folder, &entries).map_err(|full| Refused(full.to_string()))?;
        let error = match self.with(move |volume| volume.commit(expected, next, &entries)).await {
            Ok(landed) => return Ok(landed),
            Err(error) => error,
        };
        // Nothing is on its way to a local file, so what that holds now is final.
        let is_unchanged = self.head().await.is_ok_and(|found| found == expected);
        Err(if is_unchanged { Refused(format!("{error:#}")).into() } else { error })
    }

    async fn page(&mut self, after: &str) -> Result<Vec<(String, Bytes)>> {
        let after = after.to_owned();
        self.with(move |volume| volume.page(&after)).await
    }
}
