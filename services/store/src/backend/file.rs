//! The embedded back end: one redb file.

use std::fs;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bytes::Bytes;
use muster_rpc::files::sync_parent;
use redb::{Builder, Database, ReadableDatabase, ReadableTable, TableDefinition};

use super::{Backend, Entry, Head};

const FILE_NAME: &str = "muster.redb";
const OBJECTS: TableDefinition<&str, &[u8]> = TableDefinition::new("objects");
const META: TableDefinition<&str, &[u8]> = TableDefinition::new("meta");
const HEAD_KEY: &str = "head";
/// Reads are served from memory elsewhere, so this holds little more than the pages of one commit.
const CACHE_BYTES: usize = 1024 * 1024;
const PAGE_BYTES: usize = 1024 * 1024;

pub struct DataFile {
    path: PathBuf,
    /// Closed after any error, since redb refuses further work until it is opened again.
    open: Option<Database>,
}

impl DataFile {
    pub fn new(folder: &Path) -> Self {
        Self { path: folder.join(FILE_NAME), open: None }
    }

    /// Does the work on a thread that may block.
    async fn with<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&Database) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (already_open, path) = (self.open.take(), self.path.clone());
        let task = tokio::task::spawn_blocking(move || {
            let database = already_open.map_or_else(|| open(&path), Ok)?;
            work(&database).map(|result| (database, result))
        });
        let (database, result) = task.await??;
        self.open = Some(database);
        Ok(result)
    }
}

/// A new file gets its name only once it is whole. So an empty or damaged file is an error, and is never started afresh.
fn open(path: &Path) -> Result<Database> {
    if !fs::exists(path)? {
        let aside = path.with_added_extension("new");
        fs::write(&aside, [])?;
        let database = Builder::new().create(&aside)?;
        let transaction = database.begin_write()?;
        transaction.open_table(OBJECTS)?;
        transaction.open_table(META)?;
        transaction.commit()?;
        database.close()?;
        fs::rename(&aside, path)?;
        sync_parent(path)?;
    }
    Ok(Builder::new().set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true).open(path)?)
}

fn head_in(meta: &impl ReadableTable<&'static str, &'static [u8]>) -> Result<Option<Head>> {
    meta.get(HEAD_KEY)?.map(|json| Head::decode(json.value())).transpose()
}

impl Backend for DataFile {
    fn describe(&self) -> String {
        format!("the data file {}", self.path.display())
    }

    async fn head(&mut self) -> Result<Option<Head>> {
        self.with(|database| head_in(&database.begin_read()?.open_table(META)?)).await
    }

    async fn commit(&mut self, expected: Option<Head>, next: Head, entries: Vec<Entry>) -> Result<bool> {
        self.with(move |database| {
            let transaction = database.begin_write()?;
            {
                let (mut meta, mut objects) = (transaction.open_table(META)?, transaction.open_table(OBJECTS)?);
                if head_in(&meta)? != expected {
                    return Ok(false);
                }
                meta.insert(HEAD_KEY, next.encode()?.as_slice())?;
                for Entry { key, value } in &entries {
                    match value {
                        Some(value) => objects.insert(key.as_str(), &**value)?,
                        None => objects.remove(key.as_str())?,
                    };
                }
            }
            transaction.commit()?;
            Ok(true)
        })
        .await
    }

    async fn page(&mut self, after: &str) -> Result<Vec<(String, Bytes)>> {
        let after = after.to_owned();
        self.with(move |database| {
            let objects = database.begin_read()?.open_table(OBJECTS)?;
            let (mut page, mut bytes) = (Vec::new(), 0);
            for entry in objects.range((Bound::Excluded(after.as_str()), Bound::Unbounded))? {
                let (key, value) = entry?;
                page.push((key.value().to_owned(), Bytes::copy_from_slice(value.value())));
                bytes += value.value().len();
                if bytes >= PAGE_BYTES {
                    break;
                }
            }
            Ok(page)
        })
        .await
    }
}
