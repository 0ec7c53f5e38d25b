//! Keeps memory and the back end in step: changes become visible only once they are durable, and a commit of unknown
//! outcome is settled before any other.

pub mod layout;
mod restore;

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use muster_objects::ApiError;
use tokio::time::{Instant, sleep};

use crate::backend::encrypted::WrongKey;
use crate::backend::{Backend, Entry, Head, Refused};
use crate::lease::Lease;
use crate::record::Change;
use crate::state::{SharedState, stored_key};

/// The layout of the stored data. Raising it needs a migration from every earlier one.
pub const FORMAT: u32 = 1;
/// How long writes wait for the back end before they fail. It covers an etcd election.
const PATIENCE: Duration = Duration::from_secs(5);
pub const RETRY: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub enum Failure {
    /// The back end does not answer, or refuses to write. It may recover.
    Unavailable(ApiError),
    /// Trying again will not help: the data is damaged, or this writer is [`Superseded`].
    Fatal(anyhow::Error),
}

impl Failure {
    pub fn unreadable(backend: &impl Backend, error: &anyhow::Error) -> Self {
        if error.is::<WrongKey>() {
            return Self::Fatal(anyhow!("cannot open {}: {error}", backend.describe()));
        }
        Self::Unavailable(ApiError::unavailable(format_args!("cannot read {}: {error:#}", backend.describe())))
    }

    pub fn unwritable(backend: &impl Backend, error: &anyhow::Error) -> Self {
        Self::Unavailable(ApiError::unavailable(format_args!("cannot write to {}: {error:#}", backend.describe())))
    }
}

/// The back end no longer holds what this writer's memory does. It names the back end.
#[derive(Debug)]
pub struct Superseded(pub String);

impl std::fmt::Display for Superseded {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "another store has taken over {}, or its data was replaced", self.0)
    }
}

pub struct Journal<B> {
    backend: B,
    state: SharedState,
    head: Head,
    /// A commit that may have happened, or may yet.
    doubt: Option<Vec<Change>>,
    /// Followers were told of a commit that was then refused. No other may lead to the same head.
    needs_fence: bool,
    lease: Option<Arc<Lease>>,
}

impl<B: Backend> Journal<B> {
    /// `state` holds what the back end does at `head`, with which this store has taken over.
    pub fn new(backend: B, state: SharedState, head: Head, lease: Option<Arc<Lease>>) -> Self {
        Self { backend, state, head, doubt: None, needs_fence: false, lease }
    }

    /// Loads every object and takes over, with no regard for other stores.
    #[cfg(test)]
    pub async fn open(mut backend: B) -> anyhow::Result<Self> {
        let opened = async {
            let found = layout::head(&mut backend).await?;
            Ok((found, layout::load(&mut backend, found.unwrap_or(layout::EMPTY).version).await?))
        };
        let (found, state) = opened.await.map_err(|failure| match failure {
            Failure::Unavailable(error) => error.into(),
            Failure::Fatal(error) => error,
        })?;
        let head = found.unwrap_or(layout::EMPTY).succeeded()?;
        assert!(backend.commit(found, head, Vec::new()).await?);
        Ok(Self::new(backend, SharedState::new(state), head, None))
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
            if self.needs_fence {
                self.put(Vec::new()).await?;
            }
            let next = Head { version: self.head.version + changes.len() as u64, ..self.head };
            let is_proposed = self.state.lock().propose(next, &changes);
            let error = match self.backend.commit(Some(self.head), next, changes.iter().map(entry).collect()).await {
                Ok(true) => {
                    muster_telemetry::metrics::commit(changes.len(), began.elapsed());
                    self.lease.iter().for_each(|lease| lease.extend(began));
                    self.publish(next, changes);
                    break;
                }
                Ok(false) => return Err(self.superseded()),
                Err(error) if error.is::<Refused>() => {
                    self.needs_fence = is_proposed;
                    return Err(self.unavailable(&error));
                }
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

    /// Commits entries that change no version, and are safe to write twice. It raises the epoch as a fence does.
    async fn put(&mut self, entries: Vec<Entry>) -> Result<(), Failure> {
        let give_up = Instant::now() + PATIENCE;
        loop {
            match self.put_once(entries.clone()).await {
                Err(Failure::Unavailable(_)) if self.is_in_doubt() && Instant::now() < give_up => sleep(RETRY).await,
                ended => return ended,
            }
        }
    }

    async fn put_once(&mut self, entries: Vec<Entry>) -> Result<(), Failure> {
        self.settle().await?;
        let next = Head { epoch: self.head.epoch + 1, ..self.head };
        match self.backend.commit(Some(self.head), next, entries).await {
            Ok(true) => {
                (self.head, self.needs_fence) = (next, false);
                Ok(())
            }
            Ok(false) => Err(self.superseded()),
            Err(error) => {
                self.doubt = (!error.is::<Refused>()).then(Vec::new);
                Err(self.unavailable(&error))
            }
        }
    }

    fn publish(&mut self, head: Head, changes: Vec<Change>) {
        self.head = head;
        let mut state = self.state.lock();
        changes.into_iter().for_each(|change| state.apply(change));
    }

    fn unavailable(&self, error: &anyhow::Error) -> Failure {
        Failure::unwritable(&self.backend, error)
    }

    fn superseded(&self) -> Failure {
        Failure::Fatal(anyhow!(Superseded(self.backend.describe())))
    }
}

fn entry(change: &Change) -> Entry {
    Entry { key: stored_key(&change.after), value: change.live().map(|live| live.json.clone()) }
}
