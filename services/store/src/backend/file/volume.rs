//! The open data file and its seal, on any storage. Every call blocks.

use std::io::ErrorKind;
use std::ops::Bound;

use anyhow::{Error, Result, anyhow, ensure};
use bytes::Bytes;
use redb::{
    Builder, Database, DatabaseError, ReadableDatabase, ReadableTable, StorageBackend, StorageError, TableDefinition,
};

use super::SEAL_NAME;
use super::held::Held;
use super::seal::Seal;
use crate::backend::{Entry, Head};

const OBJECTS: TableDefinition<&str, &[u8]> = TableDefinition::new("objects");
const META: TableDefinition<&str, &[u8]> = TableDefinition::new("meta");
const HEAD_KEY: &str = "head";
/// Reads are served from memory elsewhere, so this holds little more than the pages of one commit.
const CACHE_BYTES: usize = 1024 * 1024;
const PAGE_BYTES: usize = 1024 * 1024;

pub struct Volume {
    database: Database,
    file: Held,
    seal: Seal,
    head: Option<Head>,
}

impl Volume {
    /// Lays out an empty file.
    pub fn create(file: impl StorageBackend) -> Result<()> {
        let database = Builder::new().create_with_backend(file)?;
        let transaction = database.begin_write()?;
        transaction.open_table(OBJECTS)?;
        transaction.open_table(META)?;
        transaction.commit()?;
        Ok(database.close()?)
    }

    /// Verifies the whole file. Nothing is written to it before the first commit.
    pub fn open(file: impl StorageBackend, seal: impl StorageBackend) -> Result<Self> {
        ensure!(file.len()? > 0, damaged("it is empty"));
        // The last process may have died between a commit's writes and its sync, and that commit is about to be shown.
        file.sync_data()?;
        let (file, seal) = (Held::new(file), Seal(Box::new(seal)));
        let opened = Builder::new()
            .set_cache_size(CACHE_BYTES)
            .set_check_integrity_on_open(true)
            .create_with_backend(file.clone());
        let database = opened.map_err(|error| match error {
            DatabaseError::Storage(StorageError::Io(error))
                if ![ErrorKind::InvalidData, ErrorKind::UnexpectedEof].contains(&error.kind()) =>
            {
                error.into()
            }
            error => damaged(error),
        })?;
        let head = stored_head(&database).map_err(damaged)?;
        let (version, sealed) = (head.map_or(0, |head| head.version), seal.read()?);
        ensure!(
            version >= sealed,
            "it is damaged or an older copy, and was left as it is: it ends at version {version}, but version {sealed} \
             was stored. Restore a backup, or remove {SEAL_NAME} to go on without the later changes"
        );
        Ok(Self { database, file, seal, head })
    }

    pub fn head(&self) -> Option<Head> {
        self.head
    }

    /// After an error the volume must be opened again.
    pub fn commit(&mut self, expected: Option<Head>, next: Head, entries: &[Entry]) -> Result<bool> {
        if self.head != expected {
            return Ok(false);
        }
        self.file.release()?;
        let transaction = self.database.begin_write()?;
        {
            let (mut meta, mut objects) = (transaction.open_table(META)?, transaction.open_table(OBJECTS)?);
            meta.insert(HEAD_KEY, next.encode()?.as_slice())?;
            for Entry { key, value } in entries {
                match value {
                    Some(value) => objects.insert(key.as_str(), &**value)?,
                    None => objects.remove(key.as_str())?,
                };
            }
        }
        transaction.commit()?;
        self.head = Some(next);
        // The commit stands all the same, and an older seal is still true.
        if let Err(error) = self.seal.write(next.version) {
            tracing::warn!(error = format!("{error:#}"), "cannot write {SEAL_NAME}");
        }
        Ok(true)
    }

    pub fn page(&self, after: &str) -> Result<Vec<(String, Bytes)>> {
        let objects = self.database.begin_read()?.open_table(OBJECTS)?;
        let (mut page, mut bytes) = (Vec::new(), 0);
        for entry in objects.range((Bound::Excluded(after), Bound::Unbounded))? {
            let (key, value) = entry?;
            page.push((key.value().to_owned(), Bytes::copy_from_slice(value.value())));
            bytes += value.value().len();
            if bytes >= PAGE_BYTES {
                break;
            }
        }
        Ok(page)
    }
}

fn stored_head(database: &Database) -> Result<Option<Head>> {
    let meta = database.begin_read()?.open_table(META)?;
    meta.get(HEAD_KEY)?.map(|json| Head::decode(json.value())).transpose()
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    anyhow!("it is damaged, and was left as it is ({cause:#}). Move its folder aside, and restore a backup")
}
