//! What every command prints with. Text that came from objects or files cannot steer the terminal.

use std::collections::HashSet;
use std::fmt::{Display, Write as _};
use std::io::{self, ErrorKind, Write};

use anstyle::AnsiColor;
pub use indicatif::ProgressBar;
use indicatif::ProgressStyle;
pub(crate) use muster_objects::json::{items, text};
use serde_json::Value;

/// The `-o` of every command but `get`.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Output {
    /// What to print
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

impl Output {
    pub fn is_json(self) -> bool {
        self.output == Format::Json
    }
}

/// A command has done its work, and has printed that something is wrong.
#[derive(Debug)]
pub struct Unhealthy;

impl Unhealthy {
    /// 1 is for an error, and 2 for a wrong command line.
    pub const EXIT_CODE: u8 = 3;
}

impl Display for Unhealthy {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("something is wrong")
    }
}

impl std::error::Error for Unhealthy {}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tone {
    Good,
    Doubtful,
    Bad,
}

impl Tone {
    /// Printable text, in colour if standard output is a terminal and `NO_COLOR` and its relatives allow that.
    pub fn paint(self, text: impl Display) -> String {
        let colour = match self {
            _ if anstream::AutoStream::choice(&io::stdout()) == anstream::ColorChoice::Never => return printable(text),
            Self::Good => AnsiColor::Green,
            Self::Doubtful => AnsiColor::Yellow,
            Self::Bad => AnsiColor::Red,
        };
        format!("{0}{1}{0:#}", colour.on_default(), printable(text))
    }
}

/// A bar on standard error, drawn only on a terminal and erased when it is dropped.
pub fn progress(what: &'static str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix:17} [{bar:40}] {pos}/{len} {elapsed}");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
    ProgressBar::new(total).with_prefix(what).with_style(style)
}

/// Control characters, and those that reorder the text around them.
fn steers_terminal(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The text on one line, with escapes for what a terminal would act on.
pub fn printable(text: impl Display) -> String {
    let mut shown = String::new();
    for character in text.to_string().chars() {
        if steers_terminal(character) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// As [`printable`], for text of several lines, which may be indented with tabs.
pub fn printable_lines(text: &str) -> String {
    let line = |line: &str| Vec::from_iter(line.split('\t').map(printable)).join("\t");
    Vec::from_iter(text.replace("\r\n", "\n").split('\n').map(line)).join("\n")
}

/// An error of one line for each fault, all safe to print.
#[derive(Debug)]
pub struct Faults(pub Vec<String>);

impl Faults {
    /// More would scroll the first, which often causes the rest, off the screen.
    const MAX_SHOWN: usize = 20;

    pub fn check(mut faults: Vec<String>) -> anyhow::Result<()> {
        let mut seen = HashSet::new();
        faults.retain(|fault| seen.insert(fault.clone()));
        if faults.is_empty() { Ok(()) } else { Err(Self(faults).into()) }
    }

    pub fn from_error(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self(vec![format!("{error:#}")]))
    }
}

impl Display for Faults {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut lines: Vec<_> = self.0.iter().take(Self::MAX_SHOWN).map(printable).collect();
        if self.0.len() > lines.len() {
            lines.push(format!("and {} more", self.0.len() - lines.len()));
        }
        out.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for Faults {}

/// Tells of a change. A reader that has gone is no reason to leave the remaining changes undone.
pub fn report(out: &mut dyn Write, line: impl Display) -> io::Result<()> {
    print(out, &(printable(line) + "\n"))
}

/// Writes text that is safe already. A reader that has gone changes no exit code.
pub fn print(out: &mut dyn Write, text: &str) -> io::Result<()> {
    out.write_all(text.as_bytes()).or_else(|error| match error.kind() {
        ErrorKind::BrokenPipe => Ok(()),
        _ => Err(error),
    })
}

/// A line on standard error. If that is closed, there is nowhere left to complain.
pub fn remark(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}

pub fn json(value: &Value) -> String {
    escape_in_strings(&format!("{value:#}\n"))
}

/// JSON on one line, for a stream of them.
pub fn json_line(value: &Value) -> String {
    escape_in_strings(&format!("{value}\n"))
}

/// YAML that kubectl and `muster apply` read back as the same value.
pub(crate) fn yaml(value: &Value) -> anyhow::Result<String> {
    let yaml = serde_saphyr::to_string(value)?;
    // JSON is YAML too, and there every string is quoted, so that anything in it can be escaped.
    Ok(if yaml.contains(|each| steers_terminal(each) && each != '\n' && each != '\t') { json(value) } else { yaml })
}

/// JSON itself escapes only the controls below the space.
fn escape_in_strings(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if character != '\n' && steers_terminal(character) {
            let _ = write!(escaped, "\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::manifest::parse_documents;

    #[test]
    fn no_format_lets_an_escape_code_through() {
        for hostile in ["\u{1b}[2J", "a\n\u{9b}31m\n", "\u{202e}txt", "\u{7f}\r"] {
            let object = json!({hostile: hostile});
            for shown in
                [printable(hostile), json(&object), yaml(&object).unwrap(), Faults(vec![hostile.into()]).to_string()]
            {
                assert!(!shown.replace('\n', "").contains(steers_terminal), "{shown:?}");
            }
            assert_eq!(parse_documents(yaml(&object).unwrap().as_bytes()).unwrap()[0].value, object);
        }
    }

    #[test]
    fn yaml_keeps_text_that_looks_like_something_else() {
        let long = "word ".repeat(40);
        let texts =
            ["no", "y", "on", "0644", "1e3", "1_000", "null", "~", "", " a", "a\n b\n\n", "1.10", "a: b", &long];
        let object = json!({"texts": texts, "<<": "key", "empty": {}, "none": []});
        assert_eq!(parse_documents(yaml(&object).unwrap().as_bytes()).unwrap()[0].value, object);
    }
}
