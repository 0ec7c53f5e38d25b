//! What this machine is called, and where others reach it.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};

use anyhow::{Context, Result, bail};

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().to_lowercase()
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
