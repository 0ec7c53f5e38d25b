//! The node's pods on its own disk, so that it can run them after a restart while the store is away.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use muster_control::Checkpoint;
use muster_objects::Key;
use muster_proto::v1::Object;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::roster::Source;
use super::{Agent, Entry};
use crate::runtime::PodFolders;
use crate::support::lock;

/// The store gets this long to answer first, since it knows which pods were deleted while the node was down.
const STORE_PATIENCE: Duration = Duration::from_secs(5);
/// Changes gather for this long, which keeps the disk out of a pod's start and bounds the rate of writes.
const GATHERING: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_secs(10);

/// What they take from the store is saved by [`crate::supplies`].
#[derive(Serialize, Deserialize)]
struct Content<Json> {
    pods: Vec<SavedObject<Json>>,
}

#[derive(Serialize, Deserialize)]
struct SavedObject<Json> {
    namespace: Arc<str>,
    name: Arc<str>,
    version: u64,
    object: Json,
}

pub struct Saved {
    checkpoint: Checkpoint,
    folders: PodFolders,
    pub(super) changed: Notify,
}

impl Saved {
    pub fn new(data_dir: &Path) -> Box<Self> {
        let checkpoint = Checkpoint::new(data_dir.join("checkpoint.json"));
        Box::new(Self { checkpoint, folders: PodFolders::new(data_dir), changed: Notify::new() })
    }

    /// A pod's folder comes with its first sandbox and goes with its deletion, so it tells even if the file is behind.
    async fn load(&self) -> BTreeMap<Key, Entry> {
        let content: Option<Content<Box<RawValue>>> = self.checkpoint.load().await;
        let present = self.folders.list().await.unwrap_or_default();
        let read = |SavedObject { namespace, name, version, object }: SavedObject<Box<RawValue>>| {
            let key = Key { namespace, name };
            let object = Object { json: Bytes::copy_from_slice(object.get().as_bytes()), resource_version: version };
            let entry =
                Entry::read(&object).inspect_err(|error| tracing::warn!(%key, %error, "a saved pod is damaged"));
            Some((key, entry.ok()?.admitted()))
        };
        let pods = content.into_iter().flat_map(|content| content.pods).filter_map(read);
        pods.filter(|(_, entry)| present.contains(&entry.uid)).collect()
    }

    async fn store(&self, pods: &[(Key, u64, Bytes)]) -> bool {
        let pods = pods.iter().map(|(key, version, json)| {
            let Key { namespace, name } = key.clone();
            Ok(SavedObject { namespace, name, version: *version, object: serde_json::from_slice::<&RawValue>(json)? })
        });
        let encoded = pods.collect::<Result<_, _>>().and_then(|pods| Checkpoint::encode(&Content { pods }));
        self.checkpoint.save(encoded).await
    }
}

impl Agent {
    /// Falls back on the saved pods if the store is away, and saves each change. It never ends.
    pub async fn keep_saved(self: &Arc<Self>) {
        let Some(saved) = &self.saved else { return std::future::pending().await };
        let pods = saved.load().await;
        tokio::select! {
            () = saved.changed.notified() => drop(pods),
            () = sleep(STORE_PATIENCE) => {
                self.resume(pods);
                saved.changed.notified().await;
            }
        }
        loop {
            sleep(GATHERING).await;
            if self.save().await { saved.changed.notified().await } else { sleep(RETRY_PAUSE).await }
        }
    }

    fn resume(self: &Arc<Self>, pods: BTreeMap<Key, Entry>) {
        let allocatable = self.machine.allocatable();
        let resumed = lock(&self.roster).resume(pods, &allocatable);
        if !resumed.is_empty() {
            tracing::warn!(pods = resumed.len(), "the store does not answer: running the saved pods");
        }
        resumed.into_iter().for_each(|uid| self.wake_pod(uid));
    }

    /// Says whether nothing is left to save.
    pub async fn save(&self) -> bool {
        let Some(saved) = self.saved.as_ref().filter(|_| lock(&self.roster).source() == Source::Store) else {
            return true;
        };
        if let Some(supplier) = self.supplier.get() {
            supplier.supplies.save().await;
        }
        let pods = lock(&self.roster).unfinished();
        saved.store(&pods).await
    }

    /// For a node whose pods are no longer its own.
    pub async fn forget_saved(&self) {
        if let Some(saved) = &self.saved {
            saved.store(&[]).await;
        }
    }
}
