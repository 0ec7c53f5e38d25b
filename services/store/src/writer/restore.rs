//! A restore: all of it is checked as it arrives, and only then does the writer see it.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use muster_objects::network::first_address;
use muster_objects::{ApiError, Key};
use muster_proto::v1::{BackupObject, BackupSummary};
use serde_json::Value;
use tokio::sync::oneshot;

use super::{Writer, Writes, gone};
use crate::backend::{Backend, Entry};
use crate::claims::{Claim, Pool, claims_of};
use crate::journal::layout::is_own;
use crate::journal::{FORMAT, Failure};
use crate::record::{text, to_json};
use crate::state::split_key;
use crate::write::api_service;

const MAX_OBJECTS: u64 = 2_000_000;
const MAX_BYTES: usize = 2 << 30;
/// Above what any write can make of an object, and it still fits one commit.
const MAX_OBJECT_BYTES: usize = 1450 * 1024;
const MAX_KEY_BYTES: usize = 768;
/// Leaves room to count on from there, also for clients that read a version as a signed number.
const MAX_VERSION: u64 = 1 << 62;
/// A store that was lost went on counting after its backup was made, and its watchers remember those versions.
const VERSION_GAP: u64 = 1_000_000_000;

pub(super) type Restore = (Contents, oneshot::Sender<Result<u64, ApiError>>);

/// The checked objects of a backup.
pub struct Contents {
    summary: BackupSummary,
    objects: BTreeMap<String, Bytes>,
    bytes: usize,
    cluster_ips: BTreeMap<u32, Key>,
}

impl Contents {
    pub fn new(summary: BackupSummary) -> Result<Self> {
        let BackupSummary { format, version, objects } = summary;
        ensure!(format == FORMAT, "it has format {format}, and this release reads format {FORMAT}");
        ensure!(version <= MAX_VERSION, "its version, {version}, is too high");
        ensure!(objects <= MAX_OBJECTS, "it has {objects} objects, and the limit is {MAX_OBJECTS}");
        Ok(Self { summary, objects: BTreeMap::new(), bytes: 0, cluster_ips: BTreeMap::new() })
    }

    pub fn add(&mut self, BackupObject { key, json }: BackupObject) -> Result<()> {
        ensure!((self.objects.len() as u64) < self.summary.objects, "it has more objects than its summary says");
        ensure!(key.len() <= MAX_KEY_BYTES, "a key takes {} bytes, and the limit is {MAX_KEY_BYTES}", key.len());
        let json = self.check(&key, &json).with_context(|| format!("the object {key:?}"))?;
        self.bytes += key.len() + json.len();
        ensure!(self.bytes <= MAX_BYTES, "it takes more than {MAX_BYTES} bytes");
        self.objects.insert(key, json);
        Ok(())
    }

    pub fn check_whole(&self) -> Result<()> {
        let (got, promised) = (self.objects.len(), self.summary.objects);
        ensure!(got as u64 == promised, "it ends after {got} of its {promised} objects");
        Ok(())
    }

    /// Gives the object in canonical form.
    fn check(&mut self, stored: &str, json: &[u8]) -> Result<Bytes> {
        let (resource, key) = split_key(stored)?;
        let is_plain = resource.starts_with(|first: char| first.is_ascii_alphanumeric()) && !is_own(stored);
        ensure!(is_plain && !key.name.is_empty() && !key.name.contains('/'), "that is no object's key");
        ensure!(!self.objects.contains_key(stored), "it appears twice");
        let object: Value = serde_json::from_slice(json).context("it is not JSON")?;
        let metadata = &object["metadata"];
        ensure!(metadata.is_object(), "it has no metadata");
        if let Ok(version) = text(&metadata["resourceVersion"]).parse::<u64>() {
            ensure!(version <= MAX_VERSION, "its version, {version}, is too high");
            self.summary.version = self.summary.version.max(version);
        }
        if let Some(kind) = muster_kinds::by_resource(resource) {
            let named = Key::new(text(&metadata["namespace"]), text(&metadata["name"]));
            ensure!(named == key, "its metadata names {named}");
            ensure!(kind.namespaced != key.namespace.is_empty(), "its namespace does not suit its resource");
            for claim in claims_of(kind, &object) {
                if let Claim::Number(Pool::ClusterIps, address) = claim
                    && let Some(other) = self.cluster_ips.insert(address, key.clone())
                {
                    bail!("the Service {other} has the same cluster IP");
                }
            }
        }
        let json = to_json(&object);
        ensure!(json.len() <= MAX_OBJECT_BYTES, "it takes {} bytes, and the limit is {MAX_OBJECT_BYTES}", json.len());
        Ok(Bytes::copy_from_slice(&json))
    }
}

impl Writes {
    /// Gives the store's version afterwards.
    pub async fn restore(&self, contents: Contents) -> Result<u64, ApiError> {
        let (reply, answer) = oneshot::channel();
        let _ = self.restores.send((contents, reply)).await;
        answer.await.unwrap_or_else(|_| Err(gone()))
    }
}

impl<B: Backend> Writer<B> {
    /// Breaks if this writer's memory may no longer match the back end.
    pub(super) async fn restore(&mut self, (contents, reply): Restore) -> ControlFlow<Result<()>> {
        let address = first_address(self.policy.ranges.cluster_ips);
        if let Some(holder) = contents.cluster_ips.get(&address.to_bits()).filter(|holder| **holder != api_service()) {
            let _ = reply.send(Err(ApiError::bad_request(format_args!(
                "the backup's Service {holder} has {address}, the first address of --service-cluster-ip-range, which is \
                 for the API: start the store with the range that the backup was made with"
            ))));
            return ControlFlow::Continue(());
        }
        let first = self.state().lock().version().max(contents.summary.version) + VERSION_GAP;
        let version = first + contents.objects.len() as u64;
        let objects =
            contents.objects.into_iter().zip(first..).map(|((key, json), version)| stamped(key, json, version));
        let flipped = async {
            self.journal.stage(objects).await?;
            if reply.is_closed() {
                return Err(Failure::Unavailable(ApiError::unavailable("the caller has given up")));
            }
            self.journal.flip(version).await
        };
        let (answer, next) = match flipped.await {
            Ok(Ok(())) => (Ok(version), ControlFlow::Break(Ok(()))),
            Ok(Err(Failure::Unavailable(error))) => (Err(error), ControlFlow::Break(Ok(()))),
            Err(Failure::Unavailable(error)) => (Err(error), ControlFlow::Continue(())),
            Ok(Err(Failure::Fatal(error))) | Err(Failure::Fatal(error)) => {
                (Err(gone()), ControlFlow::Break(Err(error)))
            }
        };
        let _ = reply.send(answer);
        if next.is_continue() {
            // What this cannot drop, the next restore or writer will.
            let _ = self.journal.finish_restore().await;
        }
        next
    }
}

fn stamped(key: String, json: Bytes, version: u64) -> Entry {
    let stamp = |mut object: Value| {
        object.get_mut("metadata")?.as_object_mut()?.insert("resourceVersion".into(), version.to_string().into());
        Some(to_json(&object).into())
    };
    // It was checked, so it parses.
    Entry { key, value: Some(serde_json::from_slice(&json).ok().and_then(stamp).unwrap_or(json)) }
}
