//! Turns the bytes of a YAML or JSON file into values, and remembers the line of every field.

use std::fmt;
use std::sync::Arc;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};
use serde_saphyr::{Spanned, UserMessageFormatter};

pub struct Document {
    pub value: Value,
    pub lines: Arc<Lines>,
}

/// The line of a value, and those of its fields by name or its items by number.
#[derive(Debug, Default)]
pub struct Lines {
    pub line: u64,
    parts: Vec<(String, Arc<Lines>)>,
}

impl Lines {
    /// The value at a path such as `spec.ports[0].name`, or the last one on the way there that the file has.
    pub fn nearest<'a>(self: &'a Arc<Self>, path: &str) -> &'a Arc<Self> {
        let path = path.trim_start_matches(['.', '[', ']']);
        // A label's key may hold dots, so the path cannot be split without looking at the names.
        let steps = self.parts.iter().filter_map(|(name, part)| Some((path.strip_prefix(name.as_str())?, part)));
        let whole_steps = steps.filter(|(rest, _)| rest.is_empty() || rest.starts_with(['.', '[', ']']));
        whole_steps.min_by_key(|(rest, _)| rest.len()).map_or(self, |(rest, part)| part.nearest(rest))
    }
}

#[derive(Debug)]
pub struct SyntaxError {
    pub line: u64,
    pub why: String,
}

impl fmt::Display for SyntaxError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "line {}: {}", self.line, self.why)
    }
}

impl std::error::Error for SyntaxError {}

/// The documents that are not empty.
pub fn parse_documents(bytes: &[u8]) -> Result<Vec<Document>, SyntaxError> {
    let text = decode(bytes)?;
    // Scalars are read as kubectl reads them, by YAML 1.1: 0644 is octal, and a bare `no` is false.
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        with_snippet: false,
        emit_comments: false,
        // Room for a bundle of large CustomResourceDefinitions. The other limits stay, and bound what aliases expand to.
        budget: serde_saphyr::budget! {
            max_documents: 100_000,
            max_nodes: 2_000_000,
            max_events: 4_000_000,
            max_depth: 100,
            enforce_alias_anchor_ratio: false,
        },
    };
    match serde_saphyr::from_str_multiple_with_options::<Spanned<Node>, Vec<_>>(&text, options) {
        Ok(nodes) => {
            let documents = nodes.into_iter().map(|node| node.value.at(node.referenced.line()));
            Ok(documents.filter(|document| !document.value.is_null()).collect())
        }
        Err(error) => json_sequence(&text, &error).ok_or_else(|| SyntaxError {
            line: error.location().map_or(1, |location| location.line()),
            why: error.render_with_formatter(&UserMessageFormatter),
        }),
    }
}

/// JSON objects one after another, as `jq` prints them, which YAML does not allow.
fn json_sequence(text: &str, yaml_error: &serde_saphyr::Error) -> Option<Vec<Document>> {
    if matches!(yaml_error.without_snippet(), serde_saphyr::Error::DuplicateMappingKey { .. }) {
        return None;
    }
    let (mut documents, mut line, mut rest) = (Vec::new(), 1, text);
    while let Some(start) = rest.find(|each: char| !each.is_ascii_whitespace()) {
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<Map<String, Value>>();
        let value = values.next()?.ok()?.into();
        let lines = Lines { line: line + line_breaks(&rest.as_bytes()[..start]), parts: Vec::new() };
        documents.push(Document { value, lines: lines.into() });
        let (read, unread) = rest.split_at_checked(values.byte_offset())?;
        (line, rest) = (line + line_breaks(read.as_bytes()), unread);
    }
    Some(documents)
}

fn line_breaks(text: &[u8]) -> u64 {
    text.iter().filter(|byte| **byte == b'\n').count() as u64
}

/// UTF-8, or the UTF-16 that PowerShell and Notepad write.
fn decode(bytes: &[u8]) -> Result<String, SyntaxError> {
    let not_text = |before: &[u8]| SyntaxError {
        line: line_breaks(before) + 1,
        why: "this is not UTF-8 or UTF-16 text: save the file as UTF-8".into(),
    };
    let unit_of: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => u16::from_be_bytes,
        _ => return str::from_utf8(bytes).map(without_marks).map_err(|error| not_text(&bytes[..error.valid_up_to()])),
    };
    let (pairs, odd_byte) = bytes.as_chunks();
    let text = String::from_utf16(&pairs.iter().copied().map(unit_of).collect::<Vec<_>>()).ok();
    text.filter(|text| odd_byte.is_empty() && !text.contains('\0')).as_deref().map(without_marks).ok_or(not_text(&[]))
}

/// Files that were joined keep a byte order mark at the start of each.
fn without_marks(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n")
}

/// A value whose own line is not known yet.
#[derive(Default)]
struct Node {
    value: Value,
    parts: Vec<(String, Arc<Lines>)>,
}

impl Node {
    fn at(self, line: u64) -> Document {
        Document { value: self.value, lines: Lines { line, parts: self.parts }.into() }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

macro_rules! visit_scalars {
    ($($method:ident: $scalar:ty),*) => {$(
        fn $method<E>(self, scalar: $scalar) -> Result<Node, E> {
            Ok(Node { value: scalar.into(), parts: Vec::new() })
        }
    )*};
}

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a value that JSON can hold")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_str: &str);

    /// Generators write `80.0` for 80, which kubectl takes and a server does not.
    fn visit_f64<E>(self, number: f64) -> Result<Node, E> {
        let is_whole = number.fract() == 0.0 && number.abs() < i64::MAX as f64;
        Ok(Node { value: if is_whole { (number as i64).into() } else { number.into() }, parts: Vec::new() })
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::default())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Node, A::Error> {
        let (mut items, mut parts) = (Vec::new(), Vec::new());
        while let Some(item) = source.next_element::<Spanned<Node>>()? {
            let item = item.value.at(item.referenced.line());
            parts.push((items.len().to_string(), item.lines));
            items.push(item.value);
        }
        Ok(Node { value: items.into(), parts })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Node, A::Error> {
        let (mut fields, mut parts) = (Map::new(), Vec::new());
        while let Some(key) = source.next_key::<Spanned<String>>()? {
            let field = source.next_value::<Node>()?.at(key.referenced.line());
            parts.push((key.value.clone(), field.lines));
            fields.insert(key.value, field.value);
        }
        Ok(Node { value: fields.into(), parts })
    }
}
