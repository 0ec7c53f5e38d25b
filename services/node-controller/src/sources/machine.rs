//! What a provider says of one machine.

use std::collections::BTreeMap;
use std::net::IpAddr;

use muster_objects::Quantity;
use serde::{Deserialize, Serialize};

const INTERNAL_IP: &str = "InternalIP";
const EXTERNAL_IP: &str = "ExternalIP";
const HOSTNAME: &str = "Hostname";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine {
    /// As the provider spells it.
    pub name: String,
    pub id: Option<String>,
    /// In the order of preference, which must not change by chance.
    pub addresses: Vec<Address>,
    /// A host name that has to be looked up for the addresses.
    pub host: Option<String>,
    pub kubelet_port: Option<u16>,
    pub capacity: BTreeMap<String, Quantity>,
}

impl Machine {
    /// One whose name is its address, or leads to it.
    pub fn at(host: &str) -> Self {
        let ip = host.parse().ok();
        let addresses = Vec::from_iter(ip.map(Address::internal));
        Self { name: host.into(), addresses, host: ip.is_none().then(|| host.into()), ..Self::default() }
    }
}

/// An entry of a Node's `status.addresses`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Address {
    pub r#type: String,
    pub address: String,
}

impl Address {
    pub fn internal(ip: IpAddr) -> Self {
        Self { r#type: INTERNAL_IP.into(), address: ip.to_string() }
    }

    pub fn hostname(name: &str) -> Self {
        Self { r#type: HOSTNAME.into(), address: name.into() }
    }

    pub fn is_hostname(&self) -> bool {
        self.r#type == HOSTNAME
    }

    pub fn is_valid(&self) -> bool {
        match &*self.r#type {
            INTERNAL_IP | EXTERNAL_IP => self.ip().is_some(),
            HOSTNAME | "InternalDNS" | "ExternalDNS" => (1..=253).contains(&self.address.len()),
            _ => false,
        }
    }

    pub fn ip(&self) -> Option<IpAddr> {
        let ip = self.address.parse().ok().filter(|ip: &IpAddr| !ip.is_unspecified() && !ip.is_multicast());
        ip.filter(|_| [INTERNAL_IP, EXTERNAL_IP].contains(&&*self.r#type))
    }
}

/// The address to dial: the first internal one, or else the first external one.
pub fn preferred_ip(addresses: &[Address]) -> Option<IpAddr> {
    let internal = addresses.iter().filter(|each| each.r#type == INTERNAL_IP);
    internal.chain(addresses).find_map(Address::ip)
}
