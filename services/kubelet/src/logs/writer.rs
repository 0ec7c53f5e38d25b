//! Writes and rotates a log, for the `process` runtime.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use jiff::Timestamp;

pub struct Writer {
    path: PathBuf,
    file: File,
    size: u64,
    max_size: u64,
}

impl Writer {
    pub fn create(path: &Path, max_size: u64) -> io::Result<Self> {
        Ok(Self { path: path.into(), file: File::create(path)?, size: 0, max_size })
    }

    /// Records output as it comes, so that a line which is not ended yet can be read too.
    pub fn write(&mut self, stream: &str, output: &[u8]) -> io::Result<()> {
        if self.size >= self.max_size {
            fs::rename(&self.path, super::rotated(&self.path))?;
            *self = Self::create(&self.path, self.max_size)?;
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
