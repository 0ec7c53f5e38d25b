//! Turns a container's output, in whatever pieces it arrives, into what is printed.

use serde_json::json;

use crate::output::{json_line, printable_lines};

/// A longer line becomes several records.
const MAX_LINE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub enum Form<'a> {
    Raw,
    Printable,
    /// A record for each line, which must start with its time.
    Json {
        pod: &'a str,
        container: &'a str,
    },
}

pub struct Shaper<'a> {
    form: Form<'a>,
    /// The start of a character, or of a line.
    held: Vec<u8>,
}

impl<'a> Shaper<'a> {
    pub fn new(form: Form<'a>) -> Self {
        Self { form, held: Vec::new() }
    }

    pub fn push(&mut self, piece: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(piece);
        let all = self.held.len();
        let ready = match self.form {
            Form::Printable if self.held.ends_with(b"\r") => all - 1,
            Form::Printable => all - self.held.utf8_chunks().last().map_or(0, |last| last.invalid().len()),
            Form::Json { .. } if all < MAX_LINE_BYTES => {
                self.held.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1)
            }
            Form::Raw | Form::Json { .. } => all,
        };
        let rest = self.held.split_off(ready);
        let whole = std::mem::replace(&mut self.held, rest);
        self.form.shape(whole)
    }

    pub fn finish(self) -> Vec<u8> {
        self.form.shape(self.held)
    }
}

impl Form<'_> {
    fn shape(self, bytes: Vec<u8>) -> Vec<u8> {
        match self {
            Self::Raw => bytes,
            Self::Printable => printable_lines(&String::from_utf8_lossy(&bytes)).into(),
            Self::Json { pod, container } => {
                let record = |line: &str| {
                    let timed = line.split_once(' ').filter(|(time, _)| humantime::parse_rfc3339(time).is_ok());
                    let (time, line) = timed.map_or((None, line), |(time, rest)| (Some(time), rest));
                    json_line(&json!({"pod": pod, "container": container, "time": time, "line": line}))
                };
                String::from_iter(String::from_utf8_lossy(&bytes).lines().map(record)).into()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shaped(form: Form, input: &str, piece_bytes: usize) -> String {
        let mut shaper = Shaper::new(form);
        let output = Vec::from_iter(input.as_bytes().chunks(piece_bytes).flat_map(|piece| shaper.push(piece)));
        String::from_utf8([output, shaper.finish()].concat()).unwrap()
    }

    #[test]
    fn no_split_lets_a_control_character_through_or_spoils_another() {
        let input = "é\u{1b}[2J\t€\r\n\u{9b}\rx";
        for size in 1..input.len() {
            assert_eq!(shaped(Form::Printable, input, size), "é\\u{1b}[2J\t€\n\\u{9b}\\rx");
            assert_eq!(shaped(Form::Raw, input, size), input);
        }
    }

    #[test]
    fn each_line_is_one_record_with_or_without_its_end() {
        let input = "2026-01-02T03:04:05.000000001Z a b\n2026-01-02T03:04:06Z c";
        for size in 1..input.len() {
            let output = shaped(Form::Json { pod: "p", container: "c" }, input, size);
            let records: Vec<serde_json::Value> = output.lines().map(|line| line.parse().unwrap()).collect();
            assert_eq!(Vec::from_iter(records.iter().map(|record| &record["line"])), ["a b", "c"]);
            assert_eq!(records[1]["time"], "2026-01-02T03:04:06Z");
        }
    }
}
