//! This machine's addresses and interfaces, and ranges of pod addresses.

use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;
use std::{fmt, fs};

use anyhow::{Context, Result};

/// The addresses of one node's pods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PodRange {
    pub first: Ipv4Addr,
    pub prefix: u8,
}

impl PodRange {
    /// The /24 that holds an address.
    pub fn around(address: Ipv4Addr) -> Self {
        Self { first: Ipv4Addr::from_bits(address.to_bits() & !0xff), prefix: 24 }
    }

    /// The node's own address in it, where pods find their gateway and their name server.
    pub fn gateway(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.first.to_bits() + 1)
    }

    pub fn contains(self, address: Ipv4Addr) -> bool {
        address.to_bits().wrapping_sub(self.first.to_bits()) < self.size()
    }

    /// The same range under other first two bytes.
    pub fn moved_to(self, first: u8, second: u8) -> Self {
        let [_, _, third, fourth] = self.first.octets();
        Self { first: Ipv4Addr::new(first, second, third, fourth), ..self }
    }

    /// The next address after `last` that is not taken. It goes round, so that a freed address rests before reuse.
    pub fn next_free(self, last: Ipv4Addr, is_taken: impl Fn(Ipv4Addr) -> bool) -> Option<Ipv4Addr> {
        let start = last.to_bits().wrapping_sub(self.first.to_bits()) % self.size();
        let offsets = (1..=self.size()).map(|step| (start + step) % self.size());
        // The first two and the last are the network's, the gateway's and the broadcast address.
        let usable = offsets.filter(|offset| (2..self.size() - 1).contains(offset));
        usable.map(|offset| Ipv4Addr::from_bits(self.first.to_bits() + offset)).find(|address| !is_taken(*address))
    }

    fn size(self) -> u32 {
        1 << (32 - self.prefix)
    }
}

impl FromStr for PodRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.split_once('/').and_then(|(first, prefix)| first.parse().ok().zip(prefix.parse().ok()));
        let (first, prefix) = parts.ok_or("must be an IPv4 range, such as 10.244.1.0/24")?;
        let range = Self { first, prefix };
        if !(16..=30).contains(&prefix) {
            Err("must have a prefix length from 16 to 30".into())
        } else if !first.to_bits().is_multiple_of(range.size()) {
            Err("must name the first address of its range".into())
        } else {
            Ok(range)
        }
    }
}

impl fmt::Display for PodRange {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.first, self.prefix)
    }
}

/// Each address of this machine, with its interface's name.
pub fn addresses() -> Result<Vec<(String, IpAddr)>> {
    let entries = nix::ifaddrs::getifaddrs().context("listing this machine's addresses")?;
    let addresses = entries.filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
        Some((entry.interface_name, v4.or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))?))
    });
    Ok(addresses.collect())
}

/// The IPv4 address of the default route's interface. A machine with no such route has only loopback to offer.
pub fn default_node_ip() -> Result<IpAddr> {
    let routes = fs::read_to_string("/proc/net/route").context("reading the routing table")?;
    let interface = default_interface(&routes);
    let found = addresses()?.into_iter().find(|(name, address)| Some(name.as_str()) == interface && address.is_ipv4());
    Ok(found.map_or(Ipv4Addr::LOCALHOST.into(), |(_, address)| address))
}

fn default_interface(routes: &str) -> Option<&str> {
    let defaults = routes.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [interface, "00000000", _, _, _, _, metric, "00000000", ..] => Some((metric.parse::<u32>().ok()?, interface)),
        _ => None,
    });
    defaults.min().map(|(_, interface)| interface)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_route_with_the_lowest_metric_wins() {
        let routes = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU\n\
                      lan0 0000A8C0 00000000 0001 0 0 0 00FFFFFF 0\n\
                      wlan0 00000000 0100A8C0 0003 0 0 600 00000000 0\n\
                      eth0 00000000 0100A8C0 0003 0 0 100 00000000 0\n";
        assert_eq!(default_interface(routes), Some("eth0"));
    }

    #[test]
    fn addresses_are_handed_out_once_until_the_range_is_full() {
        let range: PodRange = "10.244.3.8/29".parse().unwrap();
        let (mut taken, mut last) = (Vec::new(), Ipv4Addr::new(10, 244, 3, 12));
        while let Some(free) = range.next_free(last, |address| taken.contains(&address)) {
            taken.push(free);
            last = free;
        }
        assert_eq!(taken.iter().map(|address| address.octets()[3]).collect::<Vec<_>>(), [13, 14, 10, 11, 12]);
    }

    #[test]
    fn malformed_ranges_are_refused() {
        for text in ["10.244.1.0", "10.244.1.1/24", "10.0.0.0/8", "10.244.1.0/33", "fd00::/64"] {
            assert!(text.parse::<PodRange>().is_err(), "{text}");
        }
    }
}
