//! A back end in memory whose commits fail on request, for testing what stands above.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};
use bytes::Bytes;

use super::{Backend, Entry, Head, MAX_COMMIT_BYTES, MAX_COMMIT_ENTRIES, Refused};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    RequestLost,
    ReplyLost,
    /// The commit arrives just before the next one.
    Delayed,
}

#[derive(Default)]
pub struct Contents {
    pub head: Option<Head>,
    pub objects: BTreeMap<String, Bytes>,
    /// One is used up by each commit.
    pub faults: VecDeque<Option<Fault>>,
    pub down: bool,
    pub commits: usize,
    /// It is full from this many commits on.
    pub room: Option<usize>,
    delayed: Option<(Option<Head>, Head, Vec<Entry>)>,
}

impl Contents {
    fn apply(&mut self, expected: Option<Head>, next: Head, entries: Vec<Entry>) -> bool {
        let keys: std::collections::HashSet<_> = entries.iter().map(|entry| &entry.key).collect();
        let bytes: usize =
            entries.iter().map(|entry| entry.key.len() + entry.value.as_ref().map_or(0, Bytes::len)).sum();
        assert!(keys.len() == entries.len() && entries.len() <= MAX_COMMIT_ENTRIES && bytes <= MAX_COMMIT_BYTES);
        if self.head != expected {
            return false;
        }
        self.head = Some(next);
        self.commits += 1;
        for Entry { key, value } in entries {
            match value {
                Some(value) => self.objects.insert(key, value),
                None => self.objects.remove(&key),
            };
        }
        true
    }
}

#[derive(Clone, Default)]
pub struct Memory(pub Arc<Mutex<Contents>>);

impl Backend for Memory {
    fn describe(&self) -> String {
        "memory".into()
    }

    async fn head(&mut self) -> Result<Option<Head>> {
        let contents = self.0.lock().unwrap();
        if contents.down { bail!("it is down") } else { Ok(contents.head) }
    }

    async fn commit(&mut self, expected: Option<Head>, next: Head, entries: Vec<Entry>) -> Result<bool> {
        tokio::task::yield_now().await;
        let mut contents = self.0.lock().unwrap();
        if contents.down {
            bail!("it is down");
        }
        if contents.room.is_some_and(|room| contents.commits >= room) {
            bail!(Refused("it is full".into()));
        }
        if let Some((expected, next, entries)) = contents.delayed.take() {
            contents.apply(expected, next, entries);
        }
        match contents.faults.pop_front().flatten() {
            None => return Ok(contents.apply(expected, next, entries)),
            Some(Fault::RequestLost) => {}
            Some(Fault::ReplyLost) => drop(contents.apply(expected, next, entries)),
            Some(Fault::Delayed) => contents.delayed = Some((expected, next, entries)),
        }
        bail!("no answer")
    }

    async fn page(&mut self, after: &str) -> Result<Vec<(String, Bytes)>> {
        let contents = self.0.lock().unwrap();
        anyhow::ensure!(!contents.down, "it is down");
        let later = contents.objects.iter().filter(|(key, _)| key.as_str() > after);
        Ok(later.take(3).map(|(key, value)| (key.clone(), value.clone())).collect())
    }
}
