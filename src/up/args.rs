//! The flags of `muster up`.

use std::net::IpAddr;
use std::path::PathBuf;

use muster_kubelet::RuntimeChoice;

use crate::control_plane::ControlPlaneFlags;
use crate::node::ImageFlags;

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
    /// Number of nodes, each with a kubelet and a proxy of its own
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub nodes: u8,
    /// Number of further nodes that only pretend to run pods
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u16).range(..=25_000))]
    pub simulated_nodes: u16,
    /// What runs the pods. `auto` takes `cri` where it can
    #[arg(long, value_enum, default_value = "auto")]
    pub runtime: RuntimeChoice,
    #[command(flatten)]
    pub images: ImageFlags,
    #[command(flatten)]
    pub control_plane: ControlPlaneFlags,
}
