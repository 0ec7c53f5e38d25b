//! Makes `crates/schema/fields.txt` by joining three sources: k8s-openapi for JSON names and types, k8s-pb for protobuf
//! numbers and merge markers, and `go_fields.txt` for how Go encodes an unset field, which neither crate records.
//! `descriptions.txt` joins the comments of k8s-openapi with the allowed values in `enums.txt`.

mod descriptions;
mod go_binary;
mod json_types;
mod messages;
mod table;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::Value;

const TABLE: &str = "crates/schema/fields.txt";
const DESCRIPTIONS: &str = "crates/schema/descriptions.txt";
const ENUMS: &str = "xtask/src/schema/enums.txt";
const GO_FIELDS: &str = "xtask/src/schema/go_fields.txt";

#[derive(clap::Args)]
pub struct Args {
    /// Write nothing, and fail if a committed file is stale.
    #[arg(long)]
    check: bool,
    /// Also regenerate go_fields.txt from this 64-bit Linux kube-apiserver, as a new Kubernetes release needs.
    #[arg(long, value_name = "FILE")]
    apiserver: Option<PathBuf>,
    /// Also regenerate enums.txt from this folder, which holds each of a Kubernetes server's /openapi/v3 documents.
    #[arg(long, value_name = "FOLDER")]
    openapi: Option<PathBuf>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let root = xtask::workspace();
    let metadata = xtask::output(xtask::cargo().args(["metadata", "--format-version=1"]))?.parse()?;
    let types = json_types::read(&source_of(&metadata, "k8s-openapi")?.join("src/v1_34"))?;
    let messages = messages::read(&source_of(&metadata, "k8s-pb")?.join("src"))?;
    if let Some(binary) = &args.apiserver {
        let bytes = fs::read(binary).with_context(|| format!("cannot read {}", binary.display()))?;
        publish(root, GO_FIELDS, &go_binary::describe(&bytes, &types)?, args.check)?;
    }
    if let Some(folder) = &args.openapi {
        publish(root, ENUMS, &descriptions::enums(folder)?, args.check)?;
    }
    publish(root, DESCRIPTIONS, &descriptions::render(&types, &read(&root.join(ENUMS))?), args.check)?;
    publish(root, TABLE, &table::render(&types, &messages, &read(&root.join(GO_FIELDS))?)?, args.check)
}

fn publish(root: &Path, file: &str, text: &str, check: bool) -> anyhow::Result<()> {
    let path = root.join(file);
    if fs::read_to_string(&path).is_ok_and(|present| present == text) {
        return Ok(());
    }
    ensure!(!check, "{file} is stale: run the same command without --check");
    fs::write(path, text).with_context(|| format!("cannot write {file}"))
}

fn source_of(metadata: &Value, package: &str) -> anyhow::Result<PathBuf> {
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let manifest = packages.find(|each| each["name"] == package).and_then(|found| found["manifest_path"].as_str());
    let folder = manifest.and_then(|manifest| Path::new(manifest).parent());
    folder.map(Path::to_owned).with_context(|| format!("`cargo metadata` does not list {package}"))
}

fn read(path: &Path) -> anyhow::Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

/// The text of every file below a folder, each with its module's dotted path, such as `api.core.v1`.
fn sources(folder: &Path, module: &str) -> anyhow::Result<Vec<(String, String)>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            let inner = format!("{module}.{}", entry.file_name().display());
            found.extend(sources(&entry.path(), inner.trim_start_matches('.'))?);
        } else {
            found.push((module.to_owned(), read(&entry.path())?));
        }
    }
    Ok(found)
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

/// A Rust path as a type's name in the table, such as `api.core.v1.Pod`. OpenAPI has the same after `io.k8s.`.
fn type_name(path: &str) -> String {
    path.replace("::", ".").replace('_', "-")
}
