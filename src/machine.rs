//! What `muster server` and `muster join` must know of this machine before any kubelet runs.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, bail};
use muster_objects::network::{Ipv4Net, overlap};
pub use muster_rpc::host::{address_towards, host_name};
use nix::net::if_::InterfaceFlags;

/// Of the pods' bridges and the VXLAN device.
const OWN_DEVICE_PREFIX: &str = "muster";

/// That of the default route's interface.
pub fn default_address() -> Result<Ipv4Addr> {
    match muster_kubelet::default_node_ip()? {
        IpAddr::V4(address) if !address.is_loopback() => Ok(address),
        _ => bail!("this machine has no default route: give --advertise-address"),
    }
}

pub fn has_address(address: Ipv4Addr) -> Result<bool> {
    let mut entries = nix::ifaddrs::getifaddrs().context("cannot list this machine's addresses")?;
    Ok(address.is_loopback()
        || entries.any(|entry| entry.address.and_then(|own| Some(own.as_sockaddr_in()?.ip())) == Some(address)))
}

/// Each IPv4 network but those of loopback, with its interface.
pub fn networks() -> Result<Vec<(String, Ipv4Net)>> {
    let entries = nix::ifaddrs::getifaddrs().context("cannot list this machine's addresses")?;
    let networks = entries.filter(|entry| !entry.flags.contains(InterfaceFlags::IFF_LOOPBACK)).filter_map(|entry| {
        let (address, mask) = (entry.address?.as_sockaddr_in()?.ip(), entry.netmask?.as_sockaddr_in()?.ip());
        Some((entry.interface_name, Ipv4Net::with_netmask(address, mask).ok()?.trunc()))
    });
    Ok(networks.collect())
}

/// The cluster's routes and rules would take the traffic of a network that overlaps one of its ranges.
pub fn check_networks(networks: &[(String, Ipv4Net)], pods: Ipv4Net, services: Ipv4Net) -> Result<()> {
    for (interface, network) in networks.iter().filter(|(interface, _)| !interface.starts_with(OWN_DEVICE_PREFIX)) {
        for (flag, range) in [("--cluster-cidr", pods), ("--service-cluster-ip-range", services)] {
            if overlap(*network, range) {
                bail!("this machine's network {network} on {interface} overlaps the cluster's {flag} {range}");
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_musters_own_devices_may_overlap_the_clusters_ranges() {
        let check = |interface: &str, network: &str| {
            let [network, pods, services] = [network, "10.244.0.0/14", "10.96.0.0/16"].map(|it| it.parse().unwrap());
            check_networks(&[(interface.into(), network)], pods, services).map_err(|error| error.to_string())
        };
        assert_eq!([check("eth0", "192.0.2.0/24"), check("muster-vxlan", "10.244.1.0/32")], [Ok(()), Ok(())]);
        assert!(check("eth1", "10.0.0.0/8").unwrap_err().contains("on eth1 overlaps the cluster's --cluster-cidr"));
        assert!(check("tun0", "10.96.3.0/24").unwrap_err().contains("--service-cluster-ip-range"));
    }
}
