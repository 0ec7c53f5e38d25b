//! An answer: a sentence, with the findings behind it.

use std::collections::HashSet;
use std::fmt::{self, Display, Formatter};

use serde::Serialize;
use serde_json::Value;

use crate::output::{Tone, printable, text};

const MAX_EVENTS: usize = 3;
const MAX_NAMES: usize = 3;

#[derive(Debug, Serialize)]
pub struct Finding {
    pub healthy: bool,
    /// One word, for scripts.
    pub reason: String,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub because: Vec<Finding>,
    /// The scheduler's whole answer.
    #[serde(skip_serializing_if = "Value::is_null")]
    pub placement: Value,
}

impl Finding {
    pub fn wrong(reason: &str, message: impl Display) -> Self {
        let (reason, message) = (reason.into(), sentence(message));
        Self { healthy: false, reason, message, remedy: None, because: Vec::new(), placement: Value::Null }
    }

    pub fn fine(reason: &str, message: impl Display) -> Self {
        Self { healthy: true, ..Self::wrong(reason, message) }
    }

    pub fn because(mut self, findings: impl IntoIterator<Item = Self>) -> Self {
        self.because.extend(findings);
        self
    }

    pub fn remedy(self, remedy: impl Display) -> Self {
        Self { remedy: Some(sentence(remedy)), ..self }
    }

    fn write_rest(&self, out: &mut Formatter<'_>, indent: usize) -> fmt::Result {
        for finding in &self.because {
            writeln!(out, "{:indent$}- {}", "", printable(&finding.message))?;
            finding.write_rest(out, indent + 2)?;
        }
        self.remedy.iter().try_for_each(|remedy| writeln!(out, "{:indent$}{}", "", Tone::Doubtful.paint(remedy)))
    }
}

impl Display for Finding {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}", if self.healthy { Tone::Good } else { Tone::Bad }.paint(&self.message))?;
        self.write_rest(out, 0)
    }
}

fn sentence(text: impl Display) -> String {
    format!("{}.", text.to_string().trim_end().trim_end_matches(['.', ':']))
}

/// In the words of whoever set it.
pub fn from_condition(condition: &Value) -> Finding {
    let [kind, status, reason, message] = ["type", "status", "reason", "message"].map(|field| text(&condition[field]));
    let reason = if reason.is_empty() { kind } else { reason };
    Finding::wrong(reason, if message.is_empty() { format!("{kind} is {status} ({reason})") } else { message.into() })
}

pub fn warnings(events: &[Value]) -> Vec<Finding> {
    latest(events, |event| event["type"] == "Warning")
}

/// The last of each reason, among events that come newest first.
pub fn latest(events: &[Value], is_wanted: impl Fn(&Value) -> bool) -> Vec<Finding> {
    let mut reasons = HashSet::new();
    let wanted = events.iter().filter(|event| is_wanted(event) && reasons.insert(text(&event["reason"])));
    let finding = |event| {
        let muster_objects::summary::Event { time, reason, message, count, is_warning, .. } =
            muster_objects::summary::Event::of(event);
        let when = if count > 1 { format!("{count} times, last at {time}") } else { format!("at {time}") };
        Finding {
            healthy: !is_warning,
            ..Finding::wrong(&reason, format!("{} ({when})", message.trim_end().trim_end_matches('.')))
        }
    };
    wanted.take(MAX_EVENTS).map(finding).collect()
}

/// Some names, and a count of all, without keeping the rest.
#[derive(Default)]
pub struct Names {
    first: Vec<String>,
    pub count: usize,
}

impl Names {
    pub fn add(&mut self, name: impl Display) {
        self.first.extend((self.count < MAX_NAMES).then(|| name.to_string()));
        self.count += 1;
    }
}

/// Such as `a, b, c and 4 more`.
impl Display for Names {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        out.write_str(&self.first.join(", "))?;
        if self.count > MAX_NAMES { write!(out, " and {} more", self.count - MAX_NAMES) } else { Ok(()) }
    }
}

/// Such as `1 pod` or `2 pods`.
pub fn counted(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn causes_are_indented_and_cannot_forge_a_line() {
        let cause = Finding::wrong("B", "b\n- forged\u{1b}[2J").because([Finding::wrong("C", "c.")]);
        let shown = Finding::wrong("A", "a").because([cause]).to_string();
        assert!(shown.ends_with("\n- b\\n- forged\\u{1b}[2J.\n  - c.\n"), "{shown}");
    }
}
