//! What a node keeps of its cluster, in its data directory.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use muster_rpc::files;
use serde::{Deserialize, Serialize};

use crate::node::Uplink;

/// Written last in a join and removed first in a leave, so it exists only beside whole credentials.
const FILE: &str = "membership.json";
const CLAIM_FILE: &str = "claim";

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Membership {
    pub name: String,
    /// Each `HOST:PORT` that the join was given, separated by commas.
    pub server: String,
    pub node_ip: Ipv4Addr,
    #[serde(flatten)]
    pub uplink: Uplink,
}

/// The kubelet's, and the proxy's.
pub fn credential_dirs(dir: &Path) -> [PathBuf; 2] {
    ["pki/kubelet", "pki/proxy"].map(|folder| dir.join(folder))
}

impl Membership {
    pub fn load(dir: &Path) -> Result<Option<Self>> {
        let file = dir.join(FILE);
        match fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => {
                let text = read.with_context(|| format!("cannot read {}", file.display()))?;
                serde_json::from_slice(&text).with_context(|| format!("{} is damaged", file.display()))
            }
        }
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        files::replace_durably(&dir.join(FILE), &serde_json::to_vec_pretty(self)?)
    }

    /// The claim stays, so that with a token the machine can have its Node back.
    pub fn forget(dir: &Path) -> Result<()> {
        files::remove(&dir.join(FILE))?;
        let pki = dir.join("pki");
        if !pki.is_dir() {
            return Ok(());
        }
        fs::remove_dir_all(&pki).with_context(|| format!("cannot remove {}", pki.display()))
    }
}

/// The secret that ties a Node to this machine. It is on disk before it is sent, so a join that was cut off can be repeated.
pub fn claim(dir: &Path) -> Result<Vec<u8>> {
    let file = dir.join(CLAIM_FILE);
    if !fs::exists(&file)? {
        let mut claim = [0; 32];
        File::open("/dev/urandom")
            .and_then(|mut random| random.read_exact(&mut claim))
            .context("cannot read /dev/urandom")?;
        files::replace_durably(&file, &claim)?;
    }
    fs::read(&file).with_context(|| format!("cannot read {}", file.display()))
}
