//! Keeps memory and the back end in step: changes become visible only once they are durable, and a commit of unknown
//! outcome is settled before any other.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use muster_objects::{ApiError, Key};
use tokio::time::{Instant, sleep};

use crate::backend::{Backend, Entry, Head, Refused};
use crate::record::{Change, Record};
use crate::state::{SharedState, State};

/// The layout of the stored data. Raising it needs a migration from every earlier one.
pub const FORMAT: u32 = 1;
/// How long writes wait for the back end before they fail. It covers an etcd election.
const PATIENCE: Duration = Duration::from_secs(5);
pub const RETRY: Duration = Duration::from_millis(100);
/// Only another store that starts at the same moment, or our own late commit, can move the head under a takeover.
const MAX_TAKEOVER_TRIES: usize = 8;
/// A new store starts a new multiple of this, and a fence adds one. So no store can take another's start for its own
/// fence.
const EPOCHS_A_START: u64 = 1 << 32;

pub enum Failure {
    /// The back end does not answer, or refuses to write. It may recover.
    Unavailable(ApiError),
    /// The back end no longer holds what memory does, so this process must stop.
    Superseded(anyhow::Error),
}

pub struct Journal<B> {
    backend: B,
    state: SharedState,
    head: Head,
    /// A commit that may have happened, or may yet.
    doubt: Option<Vec<Change>>,
}

impl<B: Backend> Journal<B> {
    /// Takes over as the one writer, then loads every object.
    pub async fn open(mut backend: B) -> anyhow::Result<Self> {
        let opened = async {
            let head = take_over(&mut backend).await?;
            anyhow::Ok((head, load(&mut backend, head.version).await?))
        };
        let (head, state) = opened.await.with_context(|| format!("cannot open {}", backend.describe()))?;
        Ok(Self { backend, state: SharedState::new(state), head, doubt: None })
    }

    pub fn state(&self) -> &SharedState {
        &self.state
    }

    pub fn epoch(&self) -> u64 {
        self.head.epoch
    }

    /// Whether [`Self::settle`] must succeed before anything else is decided.
    pub fn is_in_doubt(&self) -> bool {
        self.doubt.is_some()
    }

    /// Makes changes durable and then visible. They follow the current version in order.
    pub async fn commit(&mut self, mut changes: Vec<Change>) -> Result<(), Failure> {
        let began = Instant::now();
        let give_up = began + PATIENCE;
        while !changes.is_empty() {
            let next = Head { version: self.head.version + changes.len() as u64, ..self.head };
            let error = match self.backend.commit(Some(self.head), next, changes.iter().map(entry).collect()).await {
                Ok(true) => {
                    muster_telemetry::metrics::commit(changes.len(), began.elapsed());
                    self.publish(next, changes);
                    break;
                }
                Ok(false) => return Err(self.superseded()),
                Err(error) if error.is::<Refused>() => return Err(self.unavailable(&error)),
                Err(error) => error,
            };
            tracing::warn!(error = format!("{error:#}"), "a commit's outcome is unknown");
            self.doubt = Some(changes);
            changes = loop {
                match self.settle().await {
                    Err(Failure::Unavailable(_)) if Instant::now() < give_up => sleep(RETRY).await,
                    settled => break settled?,
                }
            };
            if !changes.is_empty() {
                if Instant::now() >= give_up {
                    return Err(self.unavailable(&error));
                }
                sleep(RETRY).await;
            }
        }
        Ok(())
    }

    /// Raises the epoch, so that the commit in doubt can no longer land, and learns from the head whether it did.
    /// Gives back the changes that did not.
    pub async fn settle(&mut self) -> Result<Vec<Change>, Failure> {
        while let Some(doubt) = &self.doubt {
            let versions = [self.head.version, self.head.version + doubt.len() as u64];
            let found = self.backend.head().await.map_err(|error| self.unavailable(&error))?;
            let Some(found) = found.filter(|found| versions.contains(&found.version)) else {
                return Err(self.superseded());
            };
            let fenced = Head { epoch: self.head.epoch + 1, ..found };
            let is_fenced = if found.epoch == self.head.epoch {
                self.backend.commit(Some(found), fenced, Vec::new()).await.map_err(|error| self.unavailable(&error))?
            } else if found == fenced {
                // An earlier try landed, and only its answer was lost.
                true
            } else {
                return Err(self.superseded());
            };
            if let Some(changes) = self.doubt.take_if(|_| is_fenced) {
                let (landed, lost) =
                    if found.version == versions[0] { (Vec::new(), changes) } else { (changes, Vec::new()) };
                self.publish(fenced, landed);
                return Ok(lost);
            }
        }
        Ok(Vec::new())
    }

    fn publish(&mut self, head: Head, changes: Vec<Change>) {
        self.head = head;
        let mut state = self.state.lock();
        changes.into_iter().for_each(|change| state.apply(change));
    }

    fn unavailable(&self, error: &anyhow::Error) -> Failure {
        Failure::Unavailable(ApiError::unavailable(format_args!(
            "cannot write to {}: {error:#}",
            self.backend.describe()
        )))
    }

    fn superseded(&self) -> Failure {
        Failure::Superseded(anyhow!(
            "another store has taken over {}, or its data was replaced",
            self.backend.describe()
        ))
    }
}

async fn take_over(backend: &mut impl Backend) -> anyhow::Result<Head> {
    for _ in 0..MAX_TAKEOVER_TRIES {
        let found = backend.head().await?;
        let last = match found {
            Some(head) => head,
            None if backend.page("").await?.is_empty() => Head { format: FORMAT, epoch: 0, version: 0 },
            None => bail!("it holds objects but no head record"),
        };
        ensure!(last.format == FORMAT, "its data has format {}, and this release reads format {FORMAT}", last.format);
        let epoch =
            (last.epoch / EPOCHS_A_START + 1).checked_mul(EPOCHS_A_START).context("the head record is damaged")?;
        let next = Head { epoch, ..last };
        if backend.commit(found, next, Vec::new()).await? {
            return Ok(next);
        }
    }
    bail!("another store keeps writing to it")
}

async fn load(backend: &mut impl Backend, version: u64) -> anyhow::Result<State> {
    let (mut state, mut after) = (State::new(version), String::new());
    loop {
        let page = backend.page(&after).await?;
        let Some((last, _)) = page.last() else { return Ok(state) };
        after.clone_from(last);
        for (key, json) in page {
            let (resource, namespace, name) = split(&key).with_context(|| format!("the key {key:?} is damaged"))?;
            // Left in place: a later release may have stored it, and will find it again.
            let Some(kind) = muster_kinds::by_resource(resource) else { continue };
            let record = Record::restore(kind, Key::new(namespace, name), &json);
            state.restore(Arc::new(record.with_context(|| format!("the object {key:?} is damaged"))?));
        }
    }
}

/// The key is `resource/namespace/name`.
fn entry(change: &Change) -> Entry {
    let Record { kind, key, .. } = &*change.after;
    Entry {
        key: format!("{}/{}/{}", kind.resource, key.namespace, key.name),
        value: change.live().map(|live| live.json.clone()),
    }
}

fn split(key: &str) -> Option<(&str, &str, &str)> {
    let (resource, rest) = key.split_once('/')?;
    let (namespace, name) = rest.split_once('/')?;
    Some((resource, namespace, name))
}
