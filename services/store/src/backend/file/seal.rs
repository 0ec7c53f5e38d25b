//! The latest version, kept outside the data file.
//!
//! redb takes a damaged last commit for one that a crash cut short, and falls back to the one before. The seal tells
//! the two apart: it is written once a commit is durable, so the data can never rightly be behind it. For that it needs
//! no sync of its own.

use anyhow::Result;
use redb::StorageBackend;

/// A line of twenty digits. It is written twice, so that damage shows as a difference.
const LINE_BYTES: usize = 21;

pub struct Seal(pub Box<dyn StorageBackend>);

impl Seal {
    /// Zero if it is new or damaged. It then proves nothing, which is no reason to refuse sound data.
    pub fn read(&self) -> Result<u64> {
        let mut lines = [0; 2 * LINE_BYTES];
        if self.0.len()? >= lines.len() as u64 {
            self.0.read(0, &mut lines)?;
        }
        let (line, copy) = lines.split_at(LINE_BYTES);
        Ok(String::from_utf8_lossy(line).trim_end().parse().ok().filter(|_| line == copy).unwrap_or(0))
    }

    pub fn write(&self, version: u64) -> Result<()> {
        Ok(self.0.write(0, format!("{version:020}\n").repeat(2).as_bytes())?)
    }
}
