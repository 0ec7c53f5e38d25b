//! A file that holds what a node's process last learnt from the store, for a start while the store is away.
//!
//! It is only a copy, so trouble with it is logged and stops nothing.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use muster_rpc::files;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

/// Adding a field that has a default needs no new format.
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    content: T,
}

/// Clones share the file, and take turns.
#[derive(Clone)]
pub struct Checkpoint(Arc<Mutex<State>>);

struct State {
    file: PathBuf,
    /// Of what the file holds, if that is known.
    digest: Option<u64>,
    is_failing: bool,
}

impl Checkpoint {
    pub fn new(file: PathBuf) -> Self {
        Self(Arc::new(Mutex::new(State { file, digest: None, is_failing: false })))
    }

    /// Unset if the file is absent or damaged.
    pub async fn load<T: DeserializeOwned + Send + 'static>(&self) -> Option<T> {
        self.with_state(|state| {
            let loaded = state.load().inspect_err(|error| {
                tracing::warn!(file = ?state.file, error = format!("{error:#}"), "ignoring an unusable checkpoint");
            });
            loaded.ok().flatten()
        })
        .await
    }

    /// What [`Self::save`] takes. It is a step of its own, so that no lock is held while the disk works.
    pub fn encode(content: &impl Serialize) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(&Envelope { format: FORMAT, content })
    }

    /// Replaces the file durably unless it holds just this, and says whether it now does.
    pub async fn save(&self, encoded: serde_json::Result<Vec<u8>>) -> bool {
        self.with_state(|state| {
            let saved = encoded.map_err(Into::into).and_then(|encoded| state.save(&encoded));
            if let (Err(error), false) = (&saved, state.is_failing) {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "cannot save the checkpoint for a start without the store"
                );
            }
            state.is_failing = saved.is_err();
            saved.is_ok()
        })
        .await
    }

    async fn with_state<T: Default + Send + 'static>(&self, work: impl FnOnce(&mut State) -> T + Send + 'static) -> T {
        let state = self.0.clone();
        let work = move || work(&mut state.lock().unwrap_or_else(PoisonError::into_inner));
        tokio::task::spawn_blocking(work).await.unwrap_or_default()
    }
}

impl State {
    fn load<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let bytes = match fs::read(&self.file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read?,
        };
        self.digest = Some(digest(&bytes));
        let Envelope::<IgnoredAny> { format, .. } = serde_json::from_slice(&bytes).context("it is damaged")?;
        ensure!(format == FORMAT, "it has format {format}, and this version reads format {FORMAT}");
        Ok(Some(serde_json::from_slice::<Envelope<T>>(&bytes).context("it is damaged")?.content))
    }

    fn save(&mut self, encoded: &[u8]) -> Result<()> {
        let new = Some(digest(encoded));
        if self.digest.take() != new {
            files::create_private_dir(self.file.parent().unwrap_or(Path::new(".")))?;
            files::replace_durably(&self.file, encoded)?;
        }
        self.digest = new;
        Ok(())
    }
}

fn digest(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[tokio::test]
    async fn only_a_change_is_written_even_after_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("new/saved.json");
        assert!(Checkpoint::new(file.clone()).save(Checkpoint::encode(&1)).await);
        let first = fs::metadata(&file).unwrap();
        assert_eq!(first.mode() & 0o777, 0o600);

        let restarted = Checkpoint::new(file.clone());
        assert_eq!(restarted.load().await, Some(1));
        assert!(restarted.save(Checkpoint::encode(&1)).await);
        assert_eq!(fs::metadata(&file).unwrap().ino(), first.ino());
        assert!(restarted.save(Checkpoint::encode(&2)).await);
        assert_eq!(restarted.load().await, Some(2));
    }

    #[tokio::test]
    async fn damage_yields_nothing_and_a_failed_save_keeps_the_old_content() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("saved.json");
        let checkpoint = Checkpoint::new(file.clone());
        for damaged in ["", r#"{"format":1,"con"#, r#"{"format":1,"content":"x"}"#, r#"{"format":2,"content":1}"#] {
            fs::write(&file, damaged).unwrap();
            assert_eq!(checkpoint.load::<u8>().await, None, "{damaged}");
        }
        assert!(checkpoint.save(Checkpoint::encode(&1)).await);
        let obstacle = file.with_added_extension("new");
        fs::create_dir(&obstacle).unwrap();
        assert!(!checkpoint.save(Checkpoint::encode(&2)).await);
        assert_eq!(checkpoint.load().await, Some(1));
        fs::remove_dir(obstacle).unwrap();
        assert!(checkpoint.save(Checkpoint::encode(&2)).await);
        assert_eq!(checkpoint.load().await, Some(2));
    }
}
