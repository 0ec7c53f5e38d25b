//! The flags of `muster up`.

use std::fs::File;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use muster_kubelet::{RuntimeChoice, check_cri};
use muster_store::EtcdFlags;

pub const DEFAULT_DATA_DIR: &str = ".muster";

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  muster up -f examples/hello.yaml
  muster up --nodes 1 --runtime cri --image-archive app.tar
  muster up --nodes 0 --simulated-nodes 100 --etcd http://127.0.0.1:2379")]
pub struct Args {
    /// Manifests to apply once the cluster is up: files or folders
    #[arg(short, long, value_name = "PATH")]
    pub filename: Vec<PathBuf>,
    /// Folder for the objects, certificates, logs and kubeconfig
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DATA_DIR)]
    pub data_dir: PathBuf,
    /// Port of the Kubernetes API, or 0 for a free one. Every other port is a free one on loopback
    #[arg(long, value_name = "N", default_value_t = 6443)]
    pub port: u16,
    /// Address of the Kubernetes API
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    pub bind_address: IpAddr,
    /// Another name or address under which clients reach the Kubernetes API
    #[arg(long, value_name = "HOST")]
    pub tls_san: Vec<String>,
    /// Number of nodes, each with a kubelet process of its own
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub nodes: u8,
    /// Number of further nodes that only pretend to run pods
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub simulated_nodes: u16,
    /// What runs the pods. `auto` takes `cri` where it can
    #[arg(long, value_enum, default_value = "auto")]
    pub runtime: RuntimeChoice,
    /// Image archive for every node to import, as `docker save` writes it
    #[arg(long, value_name = "FILE")]
    pub image_archive: Vec<PathBuf>,
    /// How long a node may stay dead before its pods are deleted
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    pub pod_eviction_timeout: humantime::Duration,
    #[command(flatten)]
    pub etcd: EtcdFlags,
}

impl Args {
    /// Checks what can be checked at once, and settles the runtime. Gives a note if that falls short of containers.
    pub fn resolve(&mut self) -> Result<Option<String>> {
        for archive in &self.image_archive {
            let found = File::open(archive).and_then(|file| file.metadata());
            let found = found.with_context(|| format!("--image-archive: cannot read {}", archive.display()))?;
            ensure!(found.is_file(), "--image-archive: {} is not a file", archive.display());
        }
        if self.nodes == 0 {
            return Ok(None);
        }
        let why = match self.runtime {
            RuntimeChoice::Process => "as asked".to_owned(),
            RuntimeChoice::Cri => return check_cri().map(|()| None).map_err(|why| anyhow!("--runtime cri: {why}")),
            RuntimeChoice::Auto => match check_cri() {
                Ok(()) => {
                    self.runtime = RuntimeChoice::Cri;
                    return Ok(None);
                }
                Err(why) => why,
            },
        };
        self.runtime = RuntimeChoice::Process;
        Ok(Some(format!("Pods run as plain processes on this machine, with no images and no isolation ({why}).")))
    }
}
