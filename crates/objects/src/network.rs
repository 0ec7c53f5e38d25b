//! The cluster's address ranges and names, on which the store, the controllers and the nodes must agree.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

pub use ipnet::Ipv4Net;

/// Room for 1,024 nodes with a /24 each.
pub const DEFAULT_CLUSTER_CIDR: &str = "10.244.0.0/14";
pub const DEFAULT_SERVICE_RANGE: &str = "10.96.0.0/16";
pub const CLUSTER_DOMAIN: &str = "cluster.local";

/// SSH's, VXLAN's and the defaults of Muster's own servers. A LoadBalancer is served on the nodes' addresses, so on one
/// of these it would lock everyone out of the machines, those who could delete it included.
pub const MACHINE_PORTS: [u16; 9] = [22, 4789, 6443, 6444, 6445, 6446, 6447, 10249, 10250];

/// The first host of a range. In a node's pod range it is the node itself, where pods find their gateway and DNS. In
/// the Service range it is the Service `kubernetes`.
pub fn first_address(range: Ipv4Net) -> Ipv4Addr {
    Ipv4Addr::from_bits(range.network().to_bits().saturating_add(1))
}

pub fn overlap(one: Ipv4Net, other: Ipv4Net) -> bool {
    one.contains(&other.network()) || other.contains(&one.network())
}

/// The two ends of a range of either family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub first: IpAddr,
    pub last: IpAddr,
}

impl Span {
    /// Reads a range such as `10.1.0.0/24` or `fd00::/64`.
    pub fn parse(text: &str) -> Option<Self> {
        text.parse::<IpNet>().ok().map(Self::from)
    }
}

impl<R: Into<IpNet>> From<R> for Span {
    fn from(range: R) -> Self {
        let range = range.into();
        Self { first: range.network(), last: range.broadcast() }
    }
}

/// Whether a Service may lead to this address. Link-local ones would open a node's surroundings, such as a cloud's
/// metadata server, to whoever can reach the Service.
pub fn check_endpoint_address(address: IpAddr) -> Result<(), &'static str> {
    let is_link_local = match address.to_canonical() {
        address if address.is_unspecified() => return Err("may not be the unspecified address"),
        IpAddr::V4(address) => address.is_link_local() || matches!(address.octets(), [224, 0, 0, _]),
        IpAddr::V6(address) => address.is_unicast_link_local() || address.segments()[0] & 0xff0f == 0xff02,
    };
    if is_link_local { Err("may not be a link-local address") } else { Ok(()) }
}

/// Reads a flag such as `10.96.0.0/16`.
pub fn parse_range(text: &str) -> Result<Ipv4Net, String> {
    let range: Ipv4Net = text.parse().map_err(|_| "expected an IPv4 range such as 10.96.0.0/16".to_owned())?;
    if range.prefix_len() > 30 {
        Err("the range has no room for hosts".into())
    } else if range != range.trunc() {
        Err(format!("the range starts at {}", range.trunc()))
    } else {
        Ok(range)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_checked_and_compared() {
        let [pods, services, node] =
            [DEFAULT_CLUSTER_CIDR, DEFAULT_SERVICE_RANGE, "10.245.3.0/24"].map(|text| parse_range(text).unwrap());
        assert!(overlap(node, pods) && overlap(pods, node) && !overlap(pods, services));
        assert_eq!(first_address(node), Ipv4Addr::new(10, 245, 3, 1));
        assert!(["10.0.0.1/24", "10.0.0.0/31", "10.0.0.0", "::/64"].iter().all(|text| parse_range(text).is_err()));
    }
}
