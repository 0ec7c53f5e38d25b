//! Reads protobuf field numbers, and the `+marker=value` lines of comments, from the sources of k8s-pb.

use std::collections::BTreeMap;
use std::mem;
use std::path::Path;

use anyhow::Context;

use super::{between, sources, type_name};

pub type Messages = BTreeMap<String, Message>;

#[derive(Default)]
pub struct Message {
    pub markers: Markers,
    pub fields: Vec<MessageField>,
}

pub struct MessageField {
    /// In the form of [`comparable`].
    pub name: String,
    pub number: u8,
    /// The type, if the field is one message.
    pub message: Option<String>,
    pub repeated: bool,
    pub markers: Markers,
}

#[derive(Default)]
pub struct Markers(Vec<(String, String)>);

impl Markers {
    /// The marker's values, joined by commas.
    pub fn get(&self, name: &str) -> Option<String> {
        let values: Vec<_> = self.0.iter().filter(|(each, _)| each == name).map(|(_, value)| value.as_str()).collect();
        (!values.is_empty()).then(|| values.join(","))
    }
}

/// A field's name without what differs between its JSON and Rust spellings.
pub fn comparable(name: &str) -> String {
    name.trim_start_matches("r#").chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_lowercase()
}

pub fn read(folder: &Path) -> anyhow::Result<Messages> {
    let mut messages = Messages::new();
    for (module, text) in sources(folder, "")? {
        parse(&module, &text, &mut messages).with_context(|| format!("cannot understand k8s-pb's {module}"))?;
    }
    Ok(messages)
}

/// The key of the message at a path relative to a module. It is in lower case, since prost respells `CSIDriver`.
fn key(module: &str, path: &str) -> String {
    match path.strip_prefix("super::") {
        Some(rest) => key(module.rsplit_once('.').map_or("", |(parent, _)| parent), rest),
        None => type_name(format!("{module}.{path}").trim_start_matches('.')).to_lowercase(),
    }
}

fn parse(module: &str, text: &str, messages: &mut Messages) -> Option<()> {
    let mut markers = Markers::default();
    let mut current = String::new();
    let mut lines = text.lines().map(str::trim);
    while let Some(line) = lines.next() {
        if let Some((name, value)) = line.strip_prefix("/// +").and_then(|marker| marker.split_once('=')) {
            markers.0.push((name.into(), value.into()));
        } else if let Some(header) = line.strip_prefix("pub struct ") {
            current = key(module, header.split(' ').next()?);
            messages.insert(current.clone(), Message { markers: mem::take(&mut markers), fields: Vec::new() });
        } else if line.starts_with("#[prost(") {
            let mut declaration = lines.next()?.to_owned();
            while declaration.matches('<').count() > declaration.matches('>').count() {
                declaration.push_str(lines.next()?.trim_end_matches(','));
            }
            let message = between(&declaration, "Option<", ">").filter(|_| line.contains("(message, optional"));
            messages.get_mut(&current)?.fields.push(MessageField {
                name: comparable(between(&declaration, "pub ", ":")?),
                number: between(line, "tag = \"", "\"")?.parse().ok()?,
                message: message.map(|path| key(module, path)),
                repeated: line.contains("repeated"),
                markers: mem::take(&mut markers),
            });
        }
    }
    Some(())
}
