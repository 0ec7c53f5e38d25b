//! A disk in memory that loses power.

use std::io;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use redb::{BackendError, StorageBackend};

const SECTOR: usize = 512;

/// How many more writes and syncs the disks on it will take.
#[derive(Clone, Debug)]
pub struct Power(Arc<Mutex<usize>>);

impl Power {
    pub fn lasting(steps: usize) -> Self {
        Self(Arc::new(Mutex::new(steps)))
    }

    pub fn is_off(&self) -> bool {
        *self.0.lock().unwrap() == 0
    }

    fn draw(&self) -> Result<(), BackendError> {
        let mut left = self.0.lock().unwrap();
        *left = left.checked_sub(1).ok_or_else(|| BackendError::Io(io::Error::other("the power is off")))?;
        Ok(())
    }
}

#[derive(Debug)]
enum Change {
    Write(usize, Vec<u8>),
    SetLen(usize),
}

impl Change {
    fn apply(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Write(offset, data) => {
                grow(bytes, offset + data.len());
                bytes[*offset..][..data.len()].copy_from_slice(data);
            }
            Self::SetLen(length) => {
                bytes.truncate(*length);
                grow(bytes, *length);
            }
        }
    }
}

/// Far quicker than `resize` in a debug build.
fn grow(bytes: &mut Vec<u8>, length: usize) {
    bytes.extend_from_slice(&vec![0; length.saturating_sub(bytes.len())]);
}

#[derive(Debug)]
struct Contents {
    cached: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Change>,
}

/// Clones share one file.
#[derive(Clone, Debug)]
pub struct Disk {
    contents: Arc<Mutex<Contents>>,
    power: Power,
    pub ignores_syncs: bool,
}

impl Disk {
    pub fn holding(bytes: Vec<u8>) -> Self {
        let contents = Contents { cached: bytes.clone(), durable: bytes, unsynced: Vec::new() };
        Self { contents: Arc::new(Mutex::new(contents)), power: Power::lasting(usize::MAX), ignores_syncs: false }
    }

    pub fn on(&self, power: &Power) -> Self {
        Self { power: power.clone(), ..self.clone() }
    }

    /// What a reader sees, which is also what a killed process leaves.
    pub fn bytes(&self) -> Vec<u8> {
        self.contents.lock().unwrap().cached.clone()
    }

    /// Keeps what was synced. Each later change is kept, lost, or torn into sectors of which only some are kept.
    pub fn cut_power(&self, random: &mut Rng) {
        let Contents { cached, durable, unsynced } = &mut *self.contents.lock().unwrap();
        let kept_in_four = random.u8(0..=4);
        for change in unsynced.drain(..) {
            match change {
                Change::Write(offset, data) if random.u8(..4) == 0 => {
                    for (index, sector) in data.chunks(SECTOR).enumerate().filter(|_| random.bool()) {
                        Change::Write(offset + index * SECTOR, sector.to_vec()).apply(durable);
                    }
                }
                whole if random.u8(..4) < kept_in_four => whole.apply(durable),
                _ => {}
            }
        }
        cached.clone_from(durable);
    }

    fn change(&self, change: Change) -> Result<(), BackendError> {
        self.power.draw()?;
        let mut contents = self.contents.lock().unwrap();
        change.apply(&mut contents.cached);
        contents.unsynced.push(change);
        Ok(())
    }
}

impl StorageBackend for Disk {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.contents.lock().unwrap().cached.len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let contents = self.contents.lock().unwrap();
        let found = contents.cached.get(offset as usize..offset as usize + out.len());
        out.copy_from_slice(found.ok_or(BackendError::Io(io::ErrorKind::UnexpectedEof.into()))?);
        Ok(())
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.change(Change::SetLen(length as usize))
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.change(Change::Write(offset as usize, data.to_vec()))
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.power.draw()?;
        if !self.ignores_syncs {
            let Contents { durable, unsynced, .. } = &mut *self.contents.lock().unwrap();
            unsynced.drain(..).for_each(|change| change.apply(durable));
        }
        Ok(())
    }
}
