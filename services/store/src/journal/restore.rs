//! Replaces every object at once, although a commit takes only a few: the new ones are staged beside the old, one
//! commit flips to them, and whichever store writes next moves them into place.

use super::layout::{self, RESTORING, STAGED, Scan};
use super::{Failure, Journal};
use crate::backend::{Backend, Entry, Head, MAX_COMMIT_BYTES, MAX_COMMIT_ENTRIES, Refused};

/// What an entry takes in a commit beside its key and value.
const FRAMING_BYTES: usize = 64;

impl<B: Backend> Journal<B> {
    /// Changes nothing that any store would load.
    pub async fn stage(&mut self, objects: impl Iterator<Item = Entry>) -> Result<(), Failure> {
        self.remove(STAGED, |_| true).await?;
        self.put_all(objects.map(|entry| Entry { key: format!("{STAGED}{}", entry.key), ..entry })).await
    }

    /// Makes the staged objects the store's. The outer error means that this certainly did not happen. Otherwise memory
    /// may be out of date, and the journal must not be used again.
    pub async fn flip(&mut self, version: u64) -> Result<Result<(), Failure>, Failure> {
        let next = Head { epoch: self.head.epoch + 1, version, ..self.head };
        let mark = Entry { key: RESTORING.into(), value: Some("{}".into()) };
        match self.backend.commit(Some(self.head), next, vec![mark]).await {
            Ok(true) => Ok(Ok(())),
            Ok(false) => Err(self.superseded()),
            Err(error) if error.is::<Refused>() => Err(self.unavailable(&error)),
            Err(error) => Ok(Err(self.unavailable(&error))),
        }
    }

    /// Completes a restore that has flipped, from memory, and drops what is staged. It is safe to repeat.
    pub async fn finish_restore(&mut self) -> Result<(), Failure> {
        if layout::get(&mut self.backend, RESTORING).await?.is_some() {
            let state = self.state.clone();
            self.remove("", |key| !state.lock().holds(key)).await?;
            let mut snapshot = state.lock().snapshot();
            let objects = std::iter::from_fn(|| snapshot.next_object());
            self.put_all(objects.map(|object| Entry { key: object.key, value: Some(object.json) })).await?;
            self.put(vec![Entry { key: RESTORING.into(), value: None }]).await?;
        }
        self.remove(STAGED, |_| true).await
    }

    async fn remove(&mut self, prefix: &'static str, is_unwanted: impl Fn(&str) -> bool) -> Result<(), Failure> {
        let mut scan = Scan::new(prefix);
        while let Some(page) = scan.next(&mut self.backend).await? {
            let keys = page.into_iter().map(|(key, _)| key).filter(|key| is_unwanted(key));
            self.put_all(keys.map(|key| Entry { key, value: None })).await?;
        }
        Ok(())
    }

    async fn put_all(&mut self, entries: impl Iterator<Item = Entry>) -> Result<(), Failure> {
        let (mut commit, mut bytes) = (Vec::new(), 0);
        for entry in entries {
            let size = FRAMING_BYTES + entry.key.len() + entry.value.as_ref().map_or(0, |value| value.len());
            if commit.len() == MAX_COMMIT_ENTRIES || bytes + size > MAX_COMMIT_BYTES {
                self.put(std::mem::take(&mut commit)).await?;
                bytes = 0;
            }
            bytes += size;
            commit.push(entry);
        }
        if commit.is_empty() { Ok(()) } else { self.put(commit).await }
    }
}
