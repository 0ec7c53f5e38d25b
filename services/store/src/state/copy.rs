//! The state as it travels: to and from a back end, a backup or another replica.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use muster_objects::Key;
use muster_proto::v1::{BackupObject, Proposal, StoredChange};
use tokio::sync::watch;

use super::State;
use crate::backend::Head;
use crate::record::{Change, Record};

/// A message ends with the object that takes it past this. With the largest object it stays under 3 MiB.
const PART_BYTES: usize = 256 * 1024;
/// Removals cost a commit next to nothing, so one may hold more than a message does. It is then not proposed.
const MAX_PROPOSAL_BYTES: usize = 3 * 1024 * 1024;

/// `resource/namespace/name`.
pub fn stored_key(record: &Record) -> String {
    format!("{}/{}/{}", record.kind.resource, record.key.namespace, record.key.name)
}

pub fn split_key(key: &str) -> Result<(&str, Key)> {
    let parts = key.split_once('/').and_then(|(resource, rest)| Some((resource, rest.split_once('/')?)));
    let (resource, (namespace, name)) = parts.with_context(|| format!("the key {key:?} is damaged"))?;
    Ok((resource, Key::new(namespace, name)))
}

/// Every object at one version. It shares their bytes with the state.
pub struct Snapshot {
    pub version: u64,
    records: Vec<Arc<Record>>,
    foreign: Vec<BackupObject>,
}

impl Snapshot {
    /// How many objects are left.
    pub fn remaining(&self) -> usize {
        self.records.len() + self.foreign.len()
    }

    pub fn next_object(&mut self) -> Option<BackupObject> {
        self.records.pop().map(|record| to_object(&record)).or_else(|| self.foreign.pop())
    }

    /// As many of the next objects as make a message.
    pub fn next_part(&mut self) -> Vec<BackupObject> {
        part(std::iter::from_fn(|| self.next_object()), |object| object.key.len() + object.json.len())
    }
}

impl State {
    /// Takes in an object as a back end keeps it.
    pub fn load(&mut self, key: &str, json: &[u8]) -> Result<()> {
        match self.parse(key, json)? {
            Some(record) => self.restore(record),
            None => drop(self.foreign.insert(key.into(), Bytes::copy_from_slice(json))),
        }
        Ok(())
    }

    /// Becomes `other`. No watch can go on across that.
    pub fn replace(&mut self, other: Self) {
        let old = std::mem::replace(self, other);
        (self.watchers, self.moved) = (old.watchers, old.moved);
        self.watchers.expire();
        self.announce(None);
    }

    pub fn snapshot(&self) -> Snapshot {
        let foreign = self.foreign.iter().map(|(key, json)| BackupObject { key: key.clone(), json: json.clone() });
        let records = self.tables.values().flat_map(|table| table.all().cloned()).collect();
        Snapshot { version: self.version, records, foreign: foreign.collect() }
    }

    /// Whether there is an object under this stored key.
    pub fn holds(&self, stored: &str) -> bool {
        let is_known = |(resource, key)| self.tables.get(resource).is_some_and(|table| table.get(&key).is_some());
        self.foreign.contains_key(stored) || split_key(stored).is_ok_and(is_known)
    }

    /// As many of the changes after a version as make a message, or `None` if history cannot lead from there to here.
    pub fn changes_for_follower(&self, version: u64) -> Option<Vec<StoredChange>> {
        let changes = self.history.all_after(version).filter(|_| version <= self.version)?;
        Some(part(changes.map(to_stored), size))
    }

    /// Applies the next change of another replica.
    pub fn replay(&mut self, change: StoredChange) -> Result<()> {
        let StoredChange { object, version, removed, traceparent } = change;
        ensure!(version == self.version + 1, "version {version} does not follow version {}", self.version);
        let BackupObject { key, json } = object.unwrap_or_default();
        if let Some(after) = self.parse(&key, &json)? {
            let (before, traceparent) = (self.get(after.kind, &after.key).cloned(), Some(traceparent));
            let traceparent = traceparent.filter(|parent| !parent.is_empty()).map(Arc::from);
            self.apply(Change { before, after, removed, traceparent });
            return Ok(());
        }
        if removed {
            self.foreign.remove(&key);
        } else {
            self.foreign.insert(key, Bytes::copy_from_slice(&json));
        }
        self.version = version;
        self.history.skip(version);
        self.announce(None);
        Ok(())
    }

    /// Shows followers the commit that would lead to `head`. Gives whether there are any to show it to.
    pub fn propose(&mut self, head: Head, changes: &[Change]) -> bool {
        let is_followed = self.moved.receiver_count() > 0;
        if is_followed {
            let changes: Vec<_> = changes.iter().map(to_stored).collect();
            let fits = changes.iter().map(size).sum::<usize>() <= MAX_PROPOSAL_BYTES;
            self.announce(fits.then_some(Proposal { epoch: head.epoch, version: head.version, changes }));
        }
        is_followed
    }

    pub fn proposal(&self) -> Option<&Proposal> {
        self.proposal.as_ref()
    }

    /// Signals each new version and proposal.
    pub fn moves(&self) -> watch::Receiver<()> {
        self.moved.subscribe()
    }

    pub(super) fn announce(&mut self, proposal: Option<Proposal>) {
        self.proposal = proposal;
        let _ = self.moved.send(());
    }

    /// `None` for a resource that this release does not know, or whose definition is not here.
    fn parse(&self, stored: &str, json: &[u8]) -> Result<Option<Arc<Record>>> {
        let (resource, key) = split_key(stored)?;
        let record = self.kind(resource).ok().map(|kind| Record::restore(kind, key, json).map(Arc::new));
        record.transpose().with_context(|| format!("the object {stored:?} is damaged"))
    }
}

fn to_object(record: &Record) -> BackupObject {
    BackupObject { key: stored_key(record), json: record.json.clone() }
}

fn to_stored(change: &Change) -> StoredChange {
    StoredChange {
        object: Some(to_object(&change.after)),
        version: change.after.version,
        removed: change.removed,
        traceparent: change.traceparent.as_deref().unwrap_or_default().into(),
    }
}

fn size(change: &StoredChange) -> usize {
    change.traceparent.len() + change.object.as_ref().map_or(0, |object| object.key.len() + object.json.len())
}

fn part<T>(mut items: impl Iterator<Item = T>, size: impl Fn(&T) -> usize) -> Vec<T> {
    let (mut part, mut bytes) = (Vec::new(), 0);
    while bytes < PART_BYTES
        && let Some(item) = items.next()
    {
        bytes += size(&item);
        part.push(item);
    }
    part
}
