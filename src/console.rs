//! What the commands outside the client print: lines for a person, or with `-o json` one JSON object a line.

use std::io::{Write, stderr, stdout};
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use muster_client::output::{self, Output, json_line, printable_lines};
use serde_json::{Value, json};

static OUTPUT: OnceLock<Output> = OnceLock::new();

pub fn set_output(output: Output) {
    OUTPUT.get_or_init(|| output);
}

pub fn is_json() -> bool {
    OUTPUT.get().is_some_and(|output| output.is_json())
}

/// A command's result, as text that is safe to print or as JSON.
pub fn answer(text: &str, facts: Value) -> Result<()> {
    let shown = if is_json() { json_line(&facts) } else { format!("{text}\n") };
    output::print(&mut stdout(), &shown).context("cannot write to standard output")
}

/// News of a command that runs on. A closed output must not stop a cluster, so this cannot fail.
pub fn say(event: &str, message: &str, facts: Value) {
    let _ = stdout().write_all(news(event, message, facts).as_bytes());
}

pub fn warn(message: &str) {
    let line = if is_json() {
        news("warning", message, json!({}))
    } else {
        format!("warning: {}\n", printable_lines(message))
    };
    let _ = stderr().write_all(line.as_bytes());
}

/// `facts` is an object.
pub fn news(event: &str, message: &str, mut facts: Value) -> String {
    if !is_json() {
        return printable_lines(message) + "\n";
    }
    (facts["event"], facts["message"]) = (event.into(), message.trim().into());
    json_line(&facts)
}

/// A path as one word for a shell.
pub fn quoted(path: &Path) -> String {
    let path = path.to_string_lossy();
    let is_plain = path.chars().all(|each| each.is_ascii_alphanumeric() || "/._-".contains(each));
    if is_plain { path.into() } else { format!("'{}'", path.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suggested_path_stays_one_word() {
        assert_eq!(
            [".muster/a-1", "my $HOME's"].map(|path| quoted(Path::new(path))),
            [".muster/a-1", r"'my $HOME'\''s'"]
        );
    }
}
