//! Writes and rotates a log, for the `process` runtime.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::Rotation;

pub struct Writer {
    path: PathBuf,
    file: File,
    size: u64,
    rotation: Rotation,
}

impl Writer {
    pub fn create(path: &Path, rotation: Rotation) -> io::Result<Self> {
        Ok(Self { path: path.into(), file: File::create(path)?, size: 0, rotation })
    }

    /// Records output as it comes, so that a line which is not ended yet can be read too.
    pub fn write(&mut self, stream: &str, output: &[u8]) -> io::Result<()> {
        if self.size >= self.rotation.max_bytes {
            // If the new file could not be made last time, another shift would only cost an older part.
            if self.path.exists() {
                self.rotation.shift(&self.path)?;
            }
            *self = Self::create(&self.path, self.rotation)?;
        }
        let (start, mut records) = (format!("{:.9} {stream} ", Timestamp::now()), Vec::new());
        for line in output.split_inclusive(|byte| *byte == b'\n') {
            let (tag, end): (&[u8], &[u8]) = if line.ends_with(b"\n") { (b"F ", b"") } else { (b"P ", b"\n") };
            [start.as_bytes(), tag, line, end].iter().for_each(|part| records.extend_from_slice(part));
        }
        self.size += records.len() as u64;
        self.file.write_all(&records)
    }
}
