//! What `muster server` and `muster join` must know of this machine before any kubelet runs.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::path::Path;

use anyhow::{Context, Result, bail};
use muster_objects::resources::{CPU, EPHEMERAL_STORAGE, MEMORY, PODS};

/// A kubelet's default.
const MAX_PODS: u64 = 110;

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().to_lowercase()
}

/// For a Node's first version. The kubelet's own reading, which heeds cgroups, replaces it before the node is Ready.
pub fn capacity(data_dir: &Path) -> Result<BTreeMap<String, String>> {
    let cpus = rustix::thread::sched_getaffinity(None).context("cannot count the CPUs")?.count();
    let disk = rustix::fs::statvfs(data_dir).with_context(|| format!("cannot measure {}", data_dir.display()))?;
    let system = rustix::system::sysinfo();
    let amounts = [
        (CPU, cpus.to_string()),
        (MEMORY, (u128::from(system.totalram) * u128::from(system.mem_unit)).to_string()),
        (EPHEMERAL_STORAGE, disk.f_blocks.saturating_mul(disk.f_frsize).to_string()),
        (PODS, MAX_PODS.to_string()),
    ];
    Ok(amounts.into_iter().map(|(resource, amount)| (resource.into(), amount)).collect())
}

/// That of the default route's interface.
pub fn default_address() -> Result<Ipv4Addr> {
    match muster_kubelet::default_node_ip()? {
        IpAddr::V4(address) if !address.is_loopback() => Ok(address),
        _ => bail!("this machine has no default route: give --advertise-address"),
    }
}

/// The address from which this machine reaches `server` (`HOST:PORT`). Nothing is sent to it.
pub async fn address_towards(server: &str) -> Result<Ipv4Addr> {
    let mut found = tokio::net::lookup_host(server).await.with_context(|| format!("cannot find {server}"))?;
    let target = found.find(|address| address.is_ipv4()).with_context(|| format!("{server} has no IPv4 address"))?;
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.connect(target).with_context(|| format!("there is no route to {server}"))?;
    match socket.local_addr()?.ip() {
        IpAddr::V4(own) => Ok(own),
        IpAddr::V6(_) => bail!("this machine has no IPv4 address towards {server}"),
    }
}

pub fn has_address(address: Ipv4Addr) -> Result<bool> {
    let mut entries = nix::ifaddrs::getifaddrs().context("cannot list this machine's addresses")?;
    Ok(address.is_loopback()
        || entries.any(|entry| entry.address.and_then(|own| Some(own.as_sockaddr_in()?.ip())) == Some(address)))
}
