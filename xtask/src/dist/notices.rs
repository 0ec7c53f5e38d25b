//! The licences of the crates in the binary, most of which ask to be passed on with it.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{cargo, output};

const HEADING: &str = "Muster holds the Kubernetes API's field names and descriptions, by The Kubernetes Authors, and the gRPC\n\
    contracts of etcd and the Container Runtime Interface, all under Apache-2.0. It is built from these crates:\n\n";
const FILES: [&str; 4] = ["COPYING", "LICENCE", "LICENSE", "NOTICE"];

pub fn gather() -> Result<String> {
    let tree = output(cargo().args(["tree", "--locked", "--package=muster", "--edges=normal", "--prefix=none"]))?;
    let used: HashSet<_> = tree.lines().map(|line| Vec::from_iter(line.split(' ').take(2)).join(" ")).collect();
    let metadata =
        output(cargo().args(["metadata", "--locked", "--format-version=1", "--filter-platform=host-tuple"]))?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let (mut list, mut texts) = (String::from(HEADING), BTreeMap::<String, Vec<String>>::new());
    for package in metadata["packages"].as_array().into_iter().flatten().filter(|package| !package["source"].is_null())
    {
        let [name, version, licence, manifest] =
            ["name", "version", "license", "manifest_path"].map(|field| package[field].as_str().unwrap_or_default());
        if !used.contains(&format!("{name} v{version}")) {
            continue;
        }
        list += &format!("{name} {version}: {licence}\n");
        for entry in fs::read_dir(Path::new(manifest).parent().context("a manifest has no folder")?)? {
            let entry = entry?;
            let file = entry.file_name().to_string_lossy().to_uppercase();
            if FILES.iter().any(|start| file.starts_with(start)) && entry.path().is_file() {
                texts
                    .entry(String::from_utf8_lossy(&fs::read(entry.path())?).trim().into())
                    .or_default()
                    .push(name.into());
            }
        }
    }
    Ok(texts.iter().fold(list, |all, (text, crates)| all + &format!("\n---- {}\n\n{text}\n", crates.join(", "))))
}
