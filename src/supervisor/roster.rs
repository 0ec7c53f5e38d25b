//! `cluster.json`: the running processes, and the credentials that reach them.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use muster_rpc::credentials::{CA_FILE, CERTIFICATE_FILE, KEY_FILE};
use muster_rpc::files;
use serde::Serialize;

#[derive(Serialize)]
pub struct Roster {
    #[serde(skip)]
    file: PathBuf,
    tls: Tls,
    processes: Vec<Process>,
}

#[derive(Serialize)]
struct Tls {
    ca: PathBuf,
    cert: PathBuf,
    key: PathBuf,
}

#[derive(Serialize)]
pub struct Process {
    pub service: &'static str,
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
        Self { file: data_dir.join("cluster.json"), tls: Tls { ca, cert, key }, processes: Vec::new() }
    }

    /// Adds a process, in the place of its predecessor if it has one.
    pub fn enter(&mut self, process: Process) -> Result<()> {
        match self.processes.iter_mut().find(|each| (each.service, &each.name) == (process.service, &process.name)) {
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
