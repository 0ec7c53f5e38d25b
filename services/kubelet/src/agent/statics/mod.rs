//! Static pods: those that come from the node's own manifests, and run whether or not the store is there.
//!
//! Each runs under a UID of its own. The store holds only its mirror, which gets its status and is never run.

mod book;
mod folder;
mod manifest;
mod shelf;
mod url;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use muster_control::{Backoff, Checkpoint, Severity, Subject, Update, writes};
use muster_objects::well_known::{NODES, PODS};
use muster_objects::{ApiError, Key, Reason};
use muster_proto::v1::{Preconditions, Subresource, Target};
use serde_json::Value;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use self::book::{Book, Chore};
use self::folder::Watcher;
use self::manifest::{Channel, StaticPod};
use self::shelf::{SavedShelf, Shelf};
use super::{Agent, Entry};
use crate::runtime::Uid;
use crate::support::{blocking, lock};

/// As much as the store takes in one object.
const MAX_MANIFEST_BYTES: usize = 1 << 20;
/// An editor may remove a file and then write it.
const SETTLING: Duration = Duration::from_millis(100);
const MIRROR_RETRY: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(10) };

/// A manifest's name, with what it holds.
type Reading<T> = (String, Result<T>);

#[derive(Clone, Debug, clap::Args)]
pub struct StaticFlags {
    /// Folder or file with the manifests of pods that this node runs by itself
    #[arg(long, value_name = "PATH")]
    pod_manifest_path: Option<PathBuf>,
    /// How often to read those again, for changes that the kernel does not announce
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = period)]
    file_check_frequency: Duration,
    /// URL of further such manifests
    #[arg(long, value_name = "URL", value_parser = url::parse_url)]
    manifest_url: Option<http::Uri>,
    /// Header to send there; may be repeated
    #[arg(long, value_name = "NAME:VALUE", value_parser = url::parse_header, requires = "manifest_url")]
    manifest_url_header: Vec<url::Header>,
    /// How often to fetch that URL
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = period)]
    http_check_frequency: Duration,
}

fn period(text: &str) -> Result<Duration, String> {
    let period = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let is_usable = (SETTLING..=Duration::from_secs(86_400)).contains(&period);
    is_usable.then_some(period).ok_or_else(|| "must be from 100ms to 24h".into())
}

pub struct Statics {
    flags: StaticFlags,
    checkpoint: Checkpoint,
    shelf: Mutex<Shelf>,
    book: Mutex<Book>,
    /// The mirrors may need a write.
    due: Notify,
}

impl Agent {
    /// Learns of the static pods before the store answers, so that none is taken for an orphan.
    pub async fn open_static_pods(&self, mut flags: StaticFlags, data_dir: &Path) -> Result<()> {
        flags.pod_manifest_path =
            flags.pod_manifest_path.map(std::path::absolute).transpose().context("--pod-manifest-path")?;
        if let Some(path) = flags.pod_manifest_path.as_ref().filter(|path| !path.exists()) {
            tracing::warn!(?path, "--pod-manifest-path does not exist yet");
        }
        let checkpoint = Checkpoint::new(data_dir.join("static-pods.json"));
        let shelf = Shelf::restore(checkpoint.load::<SavedShelf>().await.unwrap_or_default(), &self.machine.name);
        // Those whose manifests went meanwhile thus get their hooks and grace periods.
        let mut book = Book::default();
        book.want(shelf.pods(), Timestamp::now());
        let statics = Statics { flags, checkpoint, shelf: shelf.into(), book: book.into(), due: Notify::new() };
        let statics = self.statics.get_or_init(|| Box::new(statics));
        self.read_folder(statics).await;
        if statics.flags.manifest_url.is_none() {
            self.shelve(statics, Channel::Http, Ok(Vec::new())).await;
        }
        Ok(())
    }

    /// Follows the manifests, and keeps the mirrors right. It never ends.
    pub async fn keep_static_pods(self: &Arc<Self>) {
        let Some(statics) = self.statics.get() else { return std::future::pending().await };
        self.place(statics);
        tokio::join!(
            Box::pin(self.follow_folder(statics)),
            Box::pin(self.follow_url(statics)),
            Box::pin(self.keep_mirrors(statics))
        );
    }

    pub(super) fn sift_mirrors(self: &Arc<Self>, update: &mut Update<Entry>) {
        if let Some(statics) = self.statics.get().filter(|statics| lock(&statics.book).sift(update)) {
            self.place(statics);
        }
    }

    pub(super) fn static_pod_has_left(self: &Arc<Self>, uid: &Uid) {
        if let Some(statics) = self.statics.get() {
            lock(&statics.book).has_left(uid, Timestamp::now());
            self.place(statics);
        }
    }

    /// Brings the roster in line with the book.
    fn place(self: &Arc<Self>, statics: &Statics) {
        let objects = lock(&statics.book).objects();
        let entries = objects.into_iter().filter_map(|(key, object)| Some((key, Entry::read(&object).ok()?)));
        let allocatable = self.machine.allocatable();
        let changed = lock(&self.roster).replace_static(entries.collect(), &allocatable);
        changed.into_iter().for_each(|uid| self.wake_pod(uid));
        statics.due.notify_one();
    }

    async fn follow_folder(self: &Arc<Self>, statics: &Statics) {
        let Some(path) = &statics.flags.pod_manifest_path else { return };
        let watcher = Watcher::new();
        loop {
            watcher.watch(path);
            self.read_folder(statics).await;
            self.place(statics);
            let _ = timeout(statics.flags.file_check_frequency, watcher.changed()).await;
            sleep(SETTLING).await;
        }
    }

    async fn read_folder(&self, statics: &Statics) {
        let (path, node) = (statics.flags.pod_manifest_path.clone(), self.machine.name.clone());
        let parse = move |name: &str, content: &[u8]| manifest::read(name, content, Channel::File, &node);
        let readings = match path {
            Some(path) => blocking(move || folder::scan(&path, parse)).await,
            None => Ok(Vec::new()),
        };
        self.shelve(statics, Channel::File, readings).await;
    }

    async fn follow_url(self: &Arc<Self>, statics: &Statics) {
        // The URL itself may hold a secret, and faults become events.
        const NAME: &str = "--manifest-url";
        let Some(url) = &statics.flags.manifest_url else { return };
        loop {
            let content = url::fetch(url, &statics.flags.manifest_url_header).await.context(NAME);
            let node = self.machine.name.clone();
            let pods = blocking(move || manifest::read(NAME, &content?, Channel::Http, &node)).await;
            self.shelve(statics, Channel::Http, Ok(vec![(NAME.into(), pods)])).await;
            self.place(statics);
            sleep(statics.flags.http_check_frequency).await;
        }
    }

    /// A pod is on disk before it starts, so that the next kubelet knows it.
    async fn shelve(&self, statics: &Statics, channel: Channel, readings: Result<Vec<Reading<Vec<StaticPod>>>>) {
        let was_empty = lock(&statics.shelf).pods().is_empty();
        let faults = lock(&statics.shelf).take(channel, readings);
        faults.into_iter().for_each(|fault| self.complain("InvalidStaticPod", fault));
        let saved = lock(&statics.shelf).saved();
        if !(was_empty && saved.is_empty()) {
            statics.checkpoint.save(Checkpoint::encode(&saved)).await;
        }
        let pods = lock(&statics.shelf).pods();
        lock(&statics.book).want(pods, Timestamp::now());
    }

    async fn keep_mirrors(&self, statics: &Statics) {
        let (mut failures, mut last_fault) = (0_u32, None);
        loop {
            let chores = lock(&statics.book).chores();
            let Err(error) = self.carry_out(&chores).await else {
                (failures, last_fault) = (0, None);
                statics.due.notified().await;
                continue;
            };
            // A first failure may only mean that the watch is behind.
            if failures > 0
                && !error.is_transient()
                && last_fault.replace(error.message.clone()).as_ref() != Some(&error.message)
            {
                self.complain("FailedMirrorPod", format!("cannot show a static pod in the API: {error}"));
            }
            failures = failures.saturating_add(1);
            let _ = timeout(MIRROR_RETRY.delay(failures), statics.due.notified()).await;
        }
    }

    async fn carry_out(&self, chores: &[Chore]) -> Result<(), ApiError> {
        if chores.is_empty() {
            return Ok(());
        }
        let name = &self.machine.name;
        let node = self.store.get(Target::new(NODES, "", name), Subresource::Unspecified).await?;
        let node: Value = serde_json::from_slice(&node.json).map_err(ApiError::internal)?;
        let node_uid = node["metadata"]["uid"].as_str().unwrap_or_default();
        let write = |chore: &Chore| match chore {
            Chore::Create(pod) => writes::create(PODS, &pod.key.namespace, &pod.mirror(name, node_uid)),
            Chore::Delete(key, uid) => writes::delete(writes::target(PODS, key), Preconditions::uid(uid), Some(0)),
        };
        let outcomes = self.store.try_writes(&Vec::from_iter(chores.iter().map(write))).await;
        chores.iter().zip(outcomes).try_for_each(|(chore, outcome)| match (chore, outcome.result) {
            (Chore::Delete(..), Err(error)) if error.reason == Reason::NotFound => Ok(()),
            (_, result) => result.map(drop),
        })
    }

    fn complain(&self, reason: &'static str, fault: String) {
        tracing::warn!(?fault, "trouble with a static pod");
        let name = &self.machine.name;
        self.event(&Subject::new("Node", &Key::cluster_wide(name), name), "", Severity::Warning, reason, fault);
    }
}
