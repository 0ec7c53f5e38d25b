//! Durable storage: a flat map of objects, and a head that guards every commit.

pub mod encrypted;
pub mod etcd;
pub mod file;
#[cfg(test)]
pub mod memory;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// etcd takes 128 operations a transaction, and the head is one of them.
pub const MAX_COMMIT_ENTRIES: usize = 127;
/// etcd takes 1.5 MiB a transaction. The rest is for the head and the framing.
pub const MAX_COMMIT_BYTES: usize = 1500 * 1024;

/// The state of the whole store, kept as JSON under one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    /// The layout of the stored data.
    pub format: u32,
    /// Rises whenever a writer takes over or fences itself, which voids every commit still on its way.
    pub epoch: u64,
    /// The resource version of the latest change.
    pub version: u64,
}

/// A store that takes over starts a new multiple of this, and a fence adds one. So no store can take another's start for
/// its own fence.
const EPOCHS_A_REIGN: u64 = 1 << 32;

/// What all the epochs of one writer have in common.
pub fn reign_of(epoch: u64) -> u64 {
    epoch / EPOCHS_A_REIGN
}

impl Head {
    /// The head with which the next writer takes over.
    pub fn succeeded(self) -> Result<Self> {
        let epoch = (reign_of(self.epoch) + 1).checked_mul(EPOCHS_A_REIGN).context("the head record is damaged")?;
        Ok(Self { epoch, ..self })
    }

    fn encode(self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(&self)?)
    }

    fn decode(json: &[u8]) -> Result<Self> {
        serde_json::from_slice(json).context("the head record is damaged")
    }
}

/// One key's new value, or `None` to remove it.
#[derive(Clone)]
pub struct Entry {
    pub key: String,
    pub value: Option<Bytes>,
}

/// The error of a commit that certainly did not happen and never will. It holds a message for users.
#[derive(Debug)]
pub struct Refused(pub String);

impl std::fmt::Display for Refused {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Refused {}

pub trait Backend: Sized {
    /// Names it in a message, such as "etcd at 10.0.0.1:2379".
    fn describe(&self) -> String;

    /// A second way to the same data, if other stores can reach it too.
    fn share(&self) -> Option<Self> {
        None
    }

    /// `None` if nothing was ever committed.
    async fn head(&mut self) -> Result<Option<Head>>;

    /// Makes all of it durable at once if the head is `expected`, and otherwise does nothing and gives `false`. After
    /// any error but [`Refused`] it may have happened, or may yet happen. The entries have distinct keys, and fit the
    /// limits above.
    async fn commit(&mut self, expected: Option<Head>, next: Head, entries: Vec<Entry>) -> Result<bool>;

    /// Some of the keys after `after` with their values, in order. Empty at the end.
    async fn page(&mut self, after: &str) -> Result<Vec<(String, Bytes)>>;
}

/// A replica lends its back end to each of its reigns as the writer.
impl<B: Backend> Backend for &mut B {
    fn describe(&self) -> String {
        B::describe(self)
    }

    async fn head(&mut self) -> Result<Option<Head>> {
        B::head(self).await
    }

    async fn commit(&mut self, expected: Option<Head>, next: Head, entries: Vec<Entry>) -> Result<bool> {
        B::commit(self, expected, next, entries).await
    }

    async fn page(&mut self, after: &str) -> Result<Vec<(String, Bytes)>> {
        B::page(self, after).await
    }
}
