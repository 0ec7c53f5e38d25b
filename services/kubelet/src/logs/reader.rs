//! Reads the chosen part of a log as the container wrote it. Its calls block.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::rotation::{MOST_FILES, part};
use crate::support::if_present;

/// Large enough to be efficient, and small enough for many readers at once.
const PIECE_BYTES: usize = 32 << 10;
/// Runtimes split lines at 16 KiB unless told otherwise. What a record holds beyond this is dropped.
const MAX_RECORD_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub tail_lines: Option<u64>,
    pub since: Option<Timestamp>,
    pub timestamps: bool,
    pub limit_bytes: Option<u64>,
}

pub struct Reader {
    path: PathBuf,
    /// Oldest first. The last stays open at its end, where more may come.
    files: VecDeque<BufReader<File>>,
    record: Vec<u8>,
    selection: Selection,
    lines_to_skip: u64,
    inside_line: bool,
}

struct Record<'a> {
    time: &'a [u8],
    ends_line: bool,
    text: &'a [u8],
}

fn parse(record: &[u8]) -> Option<Record<'_>> {
    let mut fields = record.strip_suffix(b"\n").unwrap_or(record).splitn(4, |byte| *byte == b' ');
    Some(Record {
        time: fields.next()?,
        ends_line: !fields.nth(1)?.starts_with(b"P"),
        text: fields.next().unwrap_or_default(),
    })
}

impl Reader {
    /// A log that does not exist is empty.
    pub fn open(path: &Path, selection: Selection) -> io::Result<Self> {
        let mut reader = Self {
            path: path.into(),
            files: VecDeque::new(),
            record: Vec::new(),
            selection,
            lines_to_skip: 0,
            inside_line: false,
        };
        reader.open_successors()?;
        if let Some(tail) = reader.selection.tail_lines {
            reader.lines_to_skip = reader.keep_files_with(tail)?.saturating_sub(tail);
        }
        Ok(reader)
    }

    /// Whether `limit_bytes` has been reached.
    pub fn is_spent(&self) -> bool {
        self.selection.limit_bytes == Some(0)
    }

    /// Unset if there is no more at present.
    pub fn next_piece(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut piece = Vec::new();
        while piece.len() < PIECE_BYTES && !self.is_spent() && self.next_record()? {
            self.select(&mut piece)?;
            self.record.clear();
        }
        if let Some(left) = &mut self.selection.limit_bytes {
            piece.truncate(usize::try_from(*left).unwrap_or(usize::MAX));
            *left -= piece.len() as u64;
        }
        Ok(Some(piece).filter(|piece| !piece.is_empty()))
    }

    fn select(&mut self, piece: &mut Vec<u8>) -> io::Result<()> {
        let Some(record) = parse(&self.record) else { return Ok(()) };
        if self.lines_to_skip > 0 {
            self.lines_to_skip -= u64::from(record.ends_line);
            return Ok(());
        }
        if self.selection.since.is_some() || self.selection.timestamps {
            let time = str::from_utf8(record.time).ok().and_then(|time| time.parse::<Timestamp>().ok());
            let Some(time) = time.filter(|time| Some(*time) >= self.selection.since) else { return Ok(()) };
            if self.selection.timestamps && !self.inside_line {
                write!(piece, "{time:.9} ")?;
            }
        }
        piece.extend_from_slice(record.text);
        piece.extend(record.ends_line.then_some(b'\n'));
        self.inside_line = !record.ends_line;
        Ok(())
    }

    fn next_record(&mut self) -> io::Result<bool> {
        loop {
            if let Some(file) = self.files.front_mut()
                && read_record(file, &mut self.record)?
            {
                return Ok(true);
            }
            if self.files.len() > 1 {
                self.files.pop_front();
                self.record.clear();
            } else if !self.open_successors()? {
                return Ok(false);
            }
        }
    }

    /// Queues the parts that are newer than the last one that is open, and says whether there were any.
    fn open_successors(&mut self) -> io::Result<bool> {
        let last = self.files.back().map(|file| file.get_ref().metadata()).transpose()?.map(|last| last.ino());
        let (mut newer, mut follows_gap) = (Vec::<(u64, File)>::new(), false);
        // From the newest on, the way that a rotation moves them, so that one may be met twice but is not missed.
        for age in 0..MOST_FILES {
            let file = if_present(File::open(part(&self.path, age)))?;
            let inode = file.as_ref().map(File::metadata).transpose()?.map(|found| found.ino());
            if (inode.is_none() && follows_gap) || (inode.is_some() && inode == last) {
                break;
            }
            follows_gap = inode.is_none();
            let is_new = newer.iter().all(|(known, _)| Some(*known) != inode);
            newer.extend(inode.zip(file).filter(|_| is_new));
        }
        let has_news = !newer.is_empty();
        self.files.extend(newer.into_iter().rev().map(|(_, file)| BufReader::new(file)));
        Ok(has_news)
    }

    /// Closes the files that come before the last `tail` lines, and counts the lines of the others.
    fn keep_files_with(&mut self, tail: u64) -> io::Result<u64> {
        let (mut ended, mut ends_inside_line, mut kept) = (0, None, 0);
        for file in self.files.iter_mut().rev() {
            let (mut record, mut inside_line) = (Vec::new(), None);
            while read_record(file, &mut record)? {
                if let Some(record) = parse(&record) {
                    ended += u64::from(record.ends_line);
                    inside_line = Some(!record.ends_line);
                }
                record.clear();
            }
            file.rewind()?;
            (ends_inside_line, kept) = (ends_inside_line.or(inside_line), kept + 1);
            // The first line of a file may have begun in the one before.
            if ended > tail {
                break;
            }
        }
        self.files.drain(..self.files.len() - kept);
        Ok(ended + u64::from(ends_inside_line == Some(true)))
    }
}

/// Adds to `record`, and says whether it is now whole. One that is still being written is finished by a later call.
fn read_record(file: &mut BufReader<File>, record: &mut Vec<u8>) -> io::Result<bool> {
    file.by_ref().take(MAX_RECORD_BYTES.saturating_sub(record.len()) as u64).read_until(b'\n', record)?;
    Ok(record.ends_with(b"\n") || (record.len() >= MAX_RECORD_BYTES && file.skip_until(b'\n')? > 0))
}
