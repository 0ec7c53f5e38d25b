//! Registry mirrors for a private containerd, which reads `REGISTRY/hosts.toml` in this folder at each pull.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::Result;
use muster_rpc::files;

use crate::support::names_in;

const SETTINGS: &str = "hosts.toml";
/// Tells the kubelet's own files from those that someone put there.
const HEADER: &str = "# From --registry-mirror. Remove this line to keep your own changes.\n";

/// A server to try before a registry.
#[derive(Clone, Debug, PartialEq)]
pub struct RegistryMirror {
    registry: String,
    url: String,
}

impl FromStr for RegistryMirror {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (registry, url) =
            text.split_once('=').ok_or("must be REGISTRY=URL, as in docker.io=https://mirror:5000")?;
        let is_made_of =
            |text: &str, signs: &str| text.chars().all(|it| it.is_ascii_alphanumeric() || signs.contains(it));
        if !registry.starts_with(|first: char| first.is_ascii_alphanumeric()) || !is_made_of(registry, ".-:") {
            return Err("the registry must be a host, perhaps with a port, as it stands in an image's name");
        }
        let is_web = |url: http::Uri| matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some();
        if !url.parse().is_ok_and(is_web) || !is_made_of(url, ".-_:/[]") {
            return Err("the mirror must be an http or https URL, with no password and no query");
        }
        Ok(Self { registry: registry.into(), url: url.into() })
    }
}

impl std::fmt::Display for RegistryMirror {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}={}", self.registry, self.url)
    }
}

pub fn folder(data_dir: &Path) -> PathBuf {
    data_dir.join("registries")
}

/// Makes these the mirrors that come from flags.
pub fn configure(data_dir: &Path, mirrors: &[RegistryMirror]) -> Result<()> {
    let (folder, mut settings) = (folder(data_dir), BTreeMap::new());
    for RegistryMirror { registry, url } in mirrors {
        let (text, entry) =
            (settings.entry(registry).or_insert_with(|| HEADER.to_owned()), format!("[host.{url:?}]\n"));
        if !text.contains(&entry) {
            text.extend([&entry, "capabilities = [\"pull\", \"resolve\"]\n"]);
        }
    }
    for registry in names_in(&folder)?.iter().filter(|registry| !settings.contains_key(registry)) {
        let file = folder.join(registry).join(SETTINGS);
        if fs::read_to_string(&file).is_ok_and(|text| text.starts_with(HEADER)) {
            files::remove(&file)?;
            // It stays if it holds certificates.
            let _ = fs::remove_dir(folder.join(registry));
        }
    }
    settings.into_iter().try_for_each(|(registry, text)| {
        let file = folder.join(registry).join(SETTINGS);
        let is_foreign = fs::read_to_string(&file).is_ok_and(|present| !present.starts_with(HEADER));
        anyhow::ensure!(!is_foreign, "{} already sets the hosts of {registry}", file.display());
        files::create_private_dir(&folder.join(registry))?;
        files::replace(&file, text.as_bytes())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::folder_with;

    #[test]
    fn flags_replace_their_own_files_and_no_others() {
        let data_dir = folder_with(&[("registries/own.io/hosts.toml", "mine")]);
        let set =
            |flags: &[&str]| configure(data_dir.path(), &Vec::from_iter(flags.iter().map(|it| it.parse().unwrap())));
        set(&["docker.io=https://b", "docker.io=http://a:5000", "docker.io=https://b"]).unwrap();
        let written = fs::read_to_string(folder(data_dir.path()).join("docker.io/hosts.toml")).unwrap();
        let hosts: Vec<_> = written.lines().filter(|line| line.starts_with('[')).collect();
        assert_eq!(hosts, [r#"[host."https://b"]"#, r#"[host."http://a:5000"]"#]);
        assert!(set(&["own.io=https://b"]).unwrap_err().to_string().contains("already sets"));
        assert_eq!(names_in(&folder(data_dir.path())).unwrap(), ["own.io"]);
        for bad in
            ["docker.io", "../x=https://b", "=https://b", "a=b", "a=ftp://b", "a=https://u:p@b", "a=https://b/\""]
        {
            assert!(bad.parse::<RegistryMirror>().is_err(), "{bad}");
        }
    }
}
