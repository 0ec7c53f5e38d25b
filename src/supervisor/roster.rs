//! `cluster.json`: the running processes, and the credentials that reach them.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use muster_rpc::credentials::{CA_FILE, CERTIFICATE_FILE, KEY_FILE};
use muster_rpc::files;
use serde::{Deserialize, Serialize};

const FILE: &str = "cluster.json";

#[derive(Deserialize, Serialize)]
pub struct Roster {
    #[serde(skip)]
    file: PathBuf,
    tls: Tls,
    processes: Vec<Process>,
}

#[derive(Deserialize, Serialize)]
struct Tls {
    ca: PathBuf,
    cert: PathBuf,
    key: PathBuf,
}

#[derive(Deserialize, Serialize)]
pub struct Process {
    pub service: String,
    pub name: String,
    pub pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grpc: Option<SocketAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics_port: Option<u16>,
}

impl Roster {
    pub fn new(data_dir: &Path, credentials: &Path) -> Self {
        let [ca, cert, key] = [CA_FILE, CERTIFICATE_FILE, KEY_FILE].map(|name| credentials.join(name));
        Self { file: data_dir.join(FILE), tls: Tls { ca, cert, key }, processes: Vec::new() }
    }

    /// Where a running service can be reached, and the folder of credentials for it.
    pub fn look_up(data_dir: &Path, service: &str) -> Result<(Vec<String>, PathBuf)> {
        let file = data_dir.join(FILE);
        let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(&file)?)?);
        let Self { tls, processes, .. } = read().with_context(|| format!("cannot read {}", file.display()))?;
        let addresses =
            processes.iter().filter(|process| process.service == service).filter_map(|process| process.grpc);
        let credentials = tls.cert.parent().with_context(|| format!("{} names no certificate", file.display()))?;
        Ok((addresses.map(|address| address.to_string()).collect(), credentials.into()))
    }

    /// Adds a process, in the place of its predecessor if it has one.
    pub fn enter(&mut self, process: Process) -> Result<()> {
        match self.processes.iter_mut().find(|each| (&each.service, &each.name) == (&process.service, &process.name)) {
            Some(predecessor) => *predecessor = process,
            None => self.processes.push(process),
        }
        self.save()
    }

    pub fn clear(&mut self) -> Result<()> {
        self.processes.clear();
        self.save()
    }

    fn save(&self) -> Result<()> {
        files::replace(&self.file, &serde_json::to_vec_pretty(self)?)
    }
}
