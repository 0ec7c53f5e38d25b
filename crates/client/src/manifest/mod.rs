//! Reading manifests from files, folders and standard input, with faults that name the file, line and field.

mod document;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use muster_objects::{ApiError, Cause};
use muster_schema::Schema;
use serde_json::Value;

use self::document::Lines;
pub(crate) use self::document::parse_documents;
use crate::output::{Faults, printable, text};

/// Larger than the largest bundles that people ship, and it ends the reading of a device or an endless pipe.
const MAX_FILE_BYTES: u64 = 64 << 20;
const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// One object from a file. It has an `apiVersion`, a `kind` and a name.
#[derive(Clone, Debug)]
pub struct Manifest {
    /// The file and the line where the object starts, such as `web.yaml:12`.
    pub origin: String,
    pub object: Value,
    file: Arc<str>,
    lines: Arc<Lines>,
}

/// Reads the objects in files, in folders' `.yaml`, `.yml` and `.json` files, and for `-` in standard input.
///
/// It fails if there are none, or if any has an unknown field or a value of the wrong type.
pub fn read_manifests(paths: &[PathBuf]) -> anyhow::Result<Vec<Manifest>> {
    let manifests = read_unchecked(paths)?;
    Faults::check(manifests.iter().flat_map(Manifest::schema_faults).collect())?;
    Ok(manifests)
}

/// As [`read_manifests`], for content that is at hand, and may hold no object. Faults call it `name`.
pub fn parse_manifests(name: &str, content: &[u8]) -> anyhow::Result<Vec<Manifest>> {
    let (name, mut manifests) = (Arc::from(printable(name)), Vec::new());
    let documents = parse_documents(content).map_err(|error| anyhow!("{name}:{}: {}", error.line, error.why))?;
    for document in documents {
        Manifest::new(&name, document.value, document.lines).unpack(&mut manifests);
    }
    Faults::check(manifests.iter().filter_map(Manifest::identity_fault).collect())?;
    Faults::check(manifests.iter().flat_map(Manifest::schema_faults).collect())?;
    Ok(manifests)
}

/// As [`read_manifests`], for a command that needs only to know which objects are meant.
pub(crate) fn read_unchecked(paths: &[PathBuf]) -> anyhow::Result<Vec<Manifest>> {
    let (mut manifests, mut faults) = (Vec::new(), Vec::new());
    for path in paths {
        for file in files_at(path).with_context(|| format!("cannot read {}", printable(path.display())))? {
            let name: Arc<str> = shown_name(&file).into();
            match parse_documents(&contents(&file).with_context(|| format!("cannot read {name}"))?) {
                Ok(documents) => documents
                    .into_iter()
                    .for_each(|document| Manifest::new(&name, document.value, document.lines).unpack(&mut manifests)),
                Err(error) => faults.push(format!("{name}:{}: {}", error.line, error.why)),
            }
        }
    }
    faults.extend(manifests.iter().filter_map(Manifest::identity_fault));
    if manifests.is_empty() && faults.is_empty() {
        let places: Vec<_> = paths.iter().map(|path| shown_name(path)).collect();
        faults.push(format!("there are no objects in {}", places.join(", ")));
    }
    Faults::check(faults)?;
    Ok(manifests)
}

fn shown_name(path: &Path) -> String {
    if path == Path::new("-") { "<stdin>".into() } else { printable(path.display()) }
}

fn files_at(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    ensure!(!path.starts_with("https://") && !path.starts_with("http://"), "URLs are not fetched: pipe it to `-f -`");
    if path == Path::new("-") || !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| {
        // Editors and archivers leave hidden companions, such as `.#web.yaml` and `._web.yaml`.
        let hidden = file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        let listed = file.extension().is_some_and(|ours| EXTENSIONS.iter().any(|each| ours.eq_ignore_ascii_case(each)));
        listed && !hidden && !file.is_dir()
    });
    files.sort();
    Ok(files)
}

fn contents(file: &Path) -> anyhow::Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
    let mut bytes = Vec::new();
    source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is larger than {} MiB", MAX_FILE_BYTES >> 20);
    Ok(bytes)
}

impl Manifest {
    fn new(file: &Arc<str>, object: Value, lines: Arc<Lines>) -> Self {
        Self { origin: format!("{file}:{}", lines.line), object, file: file.clone(), lines }
    }

    /// Adds this object, or the items of this list.
    fn unpack(mut self, manifests: &mut Vec<Self>) {
        let (api_version, kind) = (self.object["apiVersion"].clone(), self.kind().to_owned());
        let item_kind = kind.strip_suffix("List");
        let Some((item_kind, items)) = item_kind.zip(self.object.get_mut("items")) else { return manifests.push(self) };
        let items = match items {
            Value::Null => Vec::new(),
            Value::Array(items) => std::mem::take(items),
            _ => return manifests.push(self),
        };
        for (index, mut item) in items.into_iter().enumerate() {
            // The items of a list such as a PodList do not repeat their kind.
            if let Some(fields) = item.as_object_mut().filter(|_| !item_kind.is_empty()) {
                fields.entry("apiVersion").or_insert_with(|| api_version.clone());
                fields.entry("kind").or_insert_with(|| item_kind.into());
            }
            Self::new(&self.file, item, self.lines.nearest(&format!("items[{index}]")).clone()).unpack(manifests);
        }
    }

    pub(crate) fn api_version(&self) -> &str {
        text(&self.object["apiVersion"])
    }

    pub(crate) fn kind(&self) -> &str {
        text(&self.object["kind"])
    }

    pub(crate) fn name(&self) -> &str {
        text(&self.object["metadata"]["name"])
    }

    fn identity_fault(&self) -> Option<String> {
        if !self.object.is_object() {
            return Some(format!("{}: expected an object with an apiVersion, a kind and metadata", self.origin));
        }
        let (object, metadata) = (&self.object, &self.object["metadata"]);
        let fields = [
            ("apiVersion", &object["apiVersion"], true),
            ("kind", &object["kind"], true),
            ("metadata.name", &metadata["name"], true),
            ("metadata.namespace", &metadata["namespace"], false),
        ];
        fields.into_iter().find_map(|(field, value, required)| {
            let why = match value {
                Value::String(word) if word == "." || word == ".." => "must not be '.' or '..'",
                Value::String(word) if !word.is_empty() => return None,
                Value::String(_) | Value::Null if !required => return None,
                Value::String(_) | Value::Null => "Required value",
                _ => "must be a string: put it in quotes",
            };
            Some(format!("{}: {field}: {why}", self.place_of(field)))
        })
    }

    fn schema_faults(&self) -> Vec<String> {
        let Some(schema) = Schema::of(self.api_version(), self.kind()) else { return Vec::new() };
        match schema.conform(&mut self.object.clone(), "") {
            Ok(unknown) => unknown.iter().map(|field| self.fault(field, "unknown field")).collect(),
            Err(causes) => causes.iter().map(|cause| self.fault(&cause.field, with_advice(cause))).collect(),
        }
    }

    /// The server's refusal of this object, as one line for each cause.
    pub(crate) fn explain(&self, error: &ApiError) -> Vec<String> {
        if error.causes.is_empty() || error.causes.iter().any(|cause| cause.field.is_empty()) {
            return vec![format!("{}: {} {:?}: {error}", self.origin, self.kind(), self.name())];
        }
        error.causes.iter().map(|cause| self.fault(&cause.field, &cause.message)).collect()
    }

    pub(crate) fn fault(&self, field: &str, why: impl Display) -> String {
        format!("{}: {} {:?}: {field}: {why}", self.place_of(field), self.kind(), self.name())
    }

    pub(crate) fn place_of(&self, field: &str) -> String {
        format!("{}:{}", self.file, self.lines.nearest(field).line)
    }
}

fn with_advice(cause: &Cause) -> String {
    let value = cause.message.strip_prefix("Invalid value: ").unwrap_or_default();
    if cause.message.ends_with("must be a string") && !value.starts_with(['[', '{']) {
        format!("{}. Put it in quotes: YAML reads a bare no, on or 1.10 as a boolean or a number", cause.message)
    } else {
        cause.message.clone()
    }
}
