//! A node's two processes, the kubelet and the proxy, and what the machine must have for them.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, bail, ensure};
use muster_kubelet::{RegistryMirror, RuntimeChoice, check_cri};
use muster_objects::network::Ipv4Net;
use muster_proxy::check_nftables;
use serde::{Deserialize, Serialize};

use crate::supervisor::Child;

#[derive(Debug, clap::Args)]
pub struct ImageFlags {
    /// Image archive to import at start, as `docker save` writes it; may be repeated
    #[arg(long, value_name = "FILE")]
    image_archive: Vec<PathBuf>,
    /// Server to try before a registry, such as docker.io=https://mirror.example:5000; may be repeated
    #[arg(long, value_name = "REGISTRY=URL")]
    registry_mirror: Vec<RegistryMirror>,
    /// Folder from which to import every image archive that is there or appears there
    #[arg(long, value_name = "DIR")]
    image_dir: Option<PathBuf>,
    /// A flag for each kubelet, such as --kubelet-arg=--system-reserved=memory=1Gi; may be repeated
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    kubelet_arg: Vec<String>,
}

impl ImageFlags {
    pub fn check(&self) -> Result<()> {
        for archive in &self.image_archive {
            let found = File::open(archive).and_then(|file| file.metadata());
            let found = found.with_context(|| format!("--image-archive: cannot read {}", archive.display()))?;
            ensure!(found.is_file(), "--image-archive: {} is not a file", archive.display());
        }
        if let Some(folder) = &self.image_dir {
            fs::read_dir(folder).with_context(|| format!("--image-dir: cannot read {}", folder.display()))?;
        }
        Ok(())
    }
}

/// What runs the pods, once `auto` is settled.
pub enum Runtime {
    Containers,
    /// With the reason why there are no containers.
    Processes(String),
}

impl Runtime {
    pub fn settle(choice: RuntimeChoice) -> Result<Self> {
        if choice == RuntimeChoice::Process {
            return Ok(Self::Processes("as asked".into()));
        }
        match check_cri().and_then(|()| check_nftables()) {
            Ok(()) => Ok(Self::Containers),
            Err(why) if choice == RuntimeChoice::Auto => Ok(Self::Processes(why)),
            Err(why) => bail!("--runtime cri: {why}"),
        }
    }

    pub fn describe(&self) -> String {
        match self {
            Self::Containers => "Pods run in containers, through containerd.".into(),
            Self::Processes(why) => {
                format!("Pods run as plain processes on this machine, with no images and no isolation ({why}).")
            }
        }
    }
}

/// What a node knows of its cluster.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Uplink {
    pub store_addresses: Vec<String>,
    /// One or more, separated by commas.
    pub renewal_address: String,
    pub cluster_cidr: Ipv4Net,
    /// Set if pods cannot reach the API themselves, so that the proxy relays to it.
    #[serde(skip)]
    pub relayed_api: Option<SocketAddr>,
}

/// Adds every flag but the credentials. The two share the folder `dir`.
pub fn configure(
    [kubelet, proxy]: &mut [Child; 2],
    runtime: &Runtime,
    images: &ImageFlags,
    uplink: &Uplink,
    dir: &Path,
) -> Result<()> {
    kubelet.keep_data_in(dir.into());
    kubelet.flag("--proxy-port", proxy.grpc.port().to_string());
    proxy.flag("--data-dir", dir);
    let (choice, mode) = match runtime {
        Runtime::Containers => (RuntimeChoice::Cri, "nftables"),
        Runtime::Processes(_) => (RuntimeChoice::Process, "userspace"),
    };
    kubelet.flag("--runtime", choice.to_string());
    for mirror in &images.registry_mirror {
        kubelet.flag("--registry-mirror", mirror.to_string());
    }
    for archive in &images.image_archive {
        kubelet.flag("--image-archive", absolute(archive)?);
    }
    if let Some(folder) = &images.image_dir {
        kubelet.flag("--image-dir", absolute(folder)?);
    }
    for flag in &images.kubelet_arg {
        kubelet.switch(&format!("--{}", flag.trim_start_matches('-')));
    }
    proxy.flag("--mode", mode);
    proxy.flag("--cluster-cidr", uplink.cluster_cidr.to_string());
    if let Some(api) = uplink.relayed_api {
        proxy.flag("--api-address", api.to_string());
    }
    for child in [kubelet, proxy] {
        child.flag("--store", uplink.store_addresses.join(","));
        child.flag("--renew-from", &uplink.renewal_address);
    }
    Ok(())
}
