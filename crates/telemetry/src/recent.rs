//! The process's latest log lines, for a service that serves its own log. Nothing is kept until [`keep`] is called.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::OnceLock;

use tokio::sync::watch;

/// About a thousand lines.
const MAX_BYTES: usize = 128 << 10;

static KEPT: OnceLock<watch::Sender<Lines>> = OnceLock::new();

#[derive(Default)]
pub struct Lines {
    lines: VecDeque<Box<str>>,
    bytes: usize,
    /// How many older ones have made room.
    dropped: u64,
}

impl Lines {
    /// The number that the next line will have.
    pub fn end(&self) -> u64 {
        self.dropped + self.lines.len() as u64
    }

    /// What is still kept, from the line of this number on.
    pub fn text_from(&self, number: u64) -> String {
        let skipped = usize::try_from(number.saturating_sub(self.dropped)).unwrap_or(usize::MAX);
        self.lines.iter().skip(skipped).map(|line| &**line).collect()
    }

    fn push(&mut self, line: &str) {
        self.bytes += line.len();
        self.lines.push_back(line.into());
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self.lines.pop_front()
        {
            self.bytes -= oldest.len();
            self.dropped += 1;
        }
    }
}

/// Keeps lines from the first call on. Nothing may be logged while they are borrowed.
pub fn keep() -> watch::Receiver<Lines> {
    KEPT.get_or_init(watch::Sender::default).subscribe()
}

/// Standard error, and the kept lines. The formatter hands over each record whole.
pub(crate) struct Output;

impl Write for Output {
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        if let Some(kept) = KEPT.get() {
            let text = String::from_utf8_lossy(record);
            kept.send_modify(|lines| text.split_inclusive('\n').for_each(|line| lines.push(line)));
        }
        io::stderr().write_all(record).map(|()| record.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_lines_make_room_and_the_others_keep_their_numbers() {
        let mut lines = Lines::default();
        (0..100_000).for_each(|number| lines.push(&format!("{number}\n")));
        assert_eq!((lines.end(), lines.text_from(99_998).as_str()), (100_000, "99998\n99999\n"));
        assert!((MAX_BYTES - 6..=MAX_BYTES).contains(&lines.text_from(0).len()));
    }
}
