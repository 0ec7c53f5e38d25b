//! A file whose writes wait in memory until they are released.
//!
//! redb repairs a file as it opens it. Through this, the repair reaches the disk only once the result is accepted.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use redb::{BackendError, StorageBackend};

#[derive(Debug)]
enum Step {
    Write(u64, Vec<u8>),
    SetLen(u64),
    Sync,
}

/// Clones share one file.
#[derive(Clone, Debug)]
pub struct Held {
    file: Arc<dyn StorageBackend>,
    /// `None` once released. An open takes only a few steps.
    steps: Arc<Mutex<Option<Vec<Step>>>>,
}

impl Held {
    pub fn new(file: impl StorageBackend) -> Self {
        Self { file: Arc::new(file), steps: Arc::new(Mutex::new(Some(Vec::new()))) }
    }

    /// Takes the steps in their order, so a crash meanwhile is one that redb expects. Later ones go straight through.
    pub fn release(&self) -> Result<(), BackendError> {
        let mut steps = self.steps();
        for step in steps.iter().flatten() {
            match step {
                Step::Write(offset, data) => self.file.write(*offset, data)?,
                Step::SetLen(length) => self.file.set_len(*length)?,
                Step::Sync => self.file.sync_data()?,
            }
        }
        *steps = None;
        Ok(())
    }

    fn steps(&self) -> MutexGuard<'_, Option<Vec<Step>>> {
        self.steps.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn hold(&self, step: impl FnOnce() -> Step) -> bool {
        self.steps().as_mut().map(|steps| steps.push(step())).is_some()
    }
}

/// Copies what `data`, which lies at `from`, has in common with `out`, which lies at `to`.
fn overlay(data: &[u8], from: u64, out: &mut [u8], to: u64) {
    let skipped = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
    let data = data.iter().skip(skipped(to.saturating_sub(from)));
    out.iter_mut().skip(skipped(from.saturating_sub(to))).zip(data).for_each(|(out, byte)| *out = *byte);
}

/// The parts of `out`, which lies at `offset`, before and after `place`.
fn split(out: &mut [u8], offset: u64, place: u64) -> (&mut [u8], &mut [u8]) {
    out.split_at_mut(place.saturating_sub(offset).min(out.len() as u64) as usize)
}

impl StorageBackend for Held {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.steps().iter().flatten().fold(self.file.len()?, |length, step| match step {
            Step::Write(offset, data) => length.max(offset.saturating_add(data.len() as u64)),
            Step::SetLen(length) => *length,
            Step::Sync => length,
        }))
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        if self.steps().is_none() {
            return self.file.read(offset, out);
        }
        if offset.saturating_add(out.len() as u64) > self.len()? {
            return Err(BackendError::Io(io::ErrorKind::UnexpectedEof.into()));
        }
        let (stored, beyond) = split(out, offset, self.file.len()?);
        beyond.fill(0);
        if !stored.is_empty() {
            self.file.read(offset, stored)?;
        }
        for step in self.steps().iter().flatten() {
            match step {
                Step::Write(from, data) => overlay(data, *from, out, offset),
                Step::SetLen(length) => split(out, offset, *length).1.fill(0),
                Step::Sync => {}
            }
        }
        Ok(())
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        if self.hold(|| Step::SetLen(length)) { Ok(()) } else { self.file.set_len(length) }
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        if self.hold(|| Step::Sync) { Ok(()) } else { self.file.sync_data() }
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        if self.hold(|| Step::Write(offset, data.to_vec())) { Ok(()) } else { self.file.write(offset, data) }
    }
}
