//! What is kept under which key. An object's key starts with its resource, and the store's own keys sort after all those.

use anyhow::anyhow;
use bytes::Bytes;

use super::{FORMAT, Failure};
use crate::backend::{Backend, Head};
use crate::state::State;

const OWN: &str = "~";
/// While this exists, the staged objects are the store's, and the others are being replaced with them.
pub const RESTORING: &str = "~restoring//";
/// The start of each key of a restore's objects.
pub const STAGED: &str = "~staged/";
/// Where the writer can be reached.
pub const WRITER: &str = "~writer//";

/// Stands for the head of a back end that has none yet.
pub const EMPTY: Head = Head { format: FORMAT, epoch: 0, version: 0 };

/// The head, if this release can read the data under it.
pub async fn head(backend: &mut impl Backend) -> Result<Option<Head>, Failure> {
    let mut found = backend.head().await.map_err(|error| Failure::unreadable(backend, &error))?;
    if found.is_none() && !page(backend, "").await?.is_empty() {
        // Another store may have made its first commit in between.
        found = backend.head().await.map_err(|error| Failure::unreadable(backend, &error))?;
        found.ok_or_else(|| damaged(backend, anyhow!("it holds objects but no head record")))?;
    }
    match found {
        Some(Head { format, .. }) if format != FORMAT => {
            Err(damaged(backend, anyhow!("its data has format {format}, and this release reads format {FORMAT}")))
        }
        _ => Ok(found),
    }
}

/// Reads every object. They are those of `version` only if the head has not moved meanwhile.
pub async fn load(backend: &mut impl Backend, version: u64) -> Result<State, Failure> {
    let prefix = if get(backend, RESTORING).await?.is_some() { STAGED } else { "" };
    let (mut state, mut objects) = (State::new(version), Scan::new(prefix));
    let mut fetched = objects.next(backend).await?;
    while let Some(page) = fetched {
        let parse = async {
            for (key, json) in page {
                state.load(&key[prefix.len()..], &json)?;
                // Other replicas take a store that does not answer their pings for dead.
                tokio::task::consume_budget().await;
            }
            anyhow::Ok(())
        };
        // The back end finds the next page meanwhile.
        let (next, parsed) = tokio::join!(objects.next(backend), parse);
        parsed.map_err(|error| damaged(backend, error))?;
        fetched = next?;
    }
    Ok(state)
}

/// The value of one of the store's own keys.
pub async fn get(backend: &mut impl Backend, key: &str) -> Result<Option<Bytes>, Failure> {
    let first = page(backend, key.trim_end_matches('/')).await?.into_iter().next();
    Ok(first.filter(|(found, _)| found == key).map(|(_, value)| value))
}

pub fn is_own(key: &str) -> bool {
    key.starts_with(OWN)
}

/// Goes through the staged objects, or with no prefix through the stored ones.
pub struct Scan {
    prefix: &'static str,
    after: String,
}

impl Scan {
    pub fn new(prefix: &'static str) -> Self {
        Self { prefix, after: prefix.into() }
    }

    pub async fn next(&mut self, backend: &mut impl Backend) -> Result<Option<Vec<(String, Bytes)>>, Failure> {
        let mut page = page(backend, &self.after).await?;
        page.retain(|(key, _)| key.strip_prefix(self.prefix).is_some_and(|rest| !is_own(rest)));
        let Some((last, _)) = page.last() else { return Ok(None) };
        self.after.clone_from(last);
        Ok(Some(page))
    }
}

async fn page(backend: &mut impl Backend, after: &str) -> Result<Vec<(String, Bytes)>, Failure> {
    backend.page(after).await.map_err(|error| Failure::unreadable(backend, &error))
}

fn damaged(backend: &impl Backend, error: anyhow::Error) -> Failure {
    Failure::Fatal(error.context(format!("cannot open {}", backend.describe())))
}
