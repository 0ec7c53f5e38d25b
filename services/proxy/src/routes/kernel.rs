//! The kernel's routes, neighbours and VXLAN device. Every call blocks.

use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;

use muster_objects::network::Ipv4Net;
use nix::libc::{
    AF_BRIDGE, AF_INET, IFF_UP, IFLA_ADDRESS, IFLA_IFNAME, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINKINFO, IFLA_MTU,
    NDA_DST, NDA_LLADDR, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, NTF_SELF, NUD_PERMANENT, RT_SCOPE_HOST,
    RT_SCOPE_NOWHERE, RT_SCOPE_UNIVERSE, RT_TABLE_LOCAL, RT_TABLE_MAIN, RTA_DST, RTA_GATEWAY, RTA_OIF, RTA_PREFSRC,
    RTA_PRIORITY, RTM_DELLINK, RTM_DELNEIGH, RTM_DELROUTE, RTM_GETROUTE, RTM_NEWLINK, RTM_NEWNEIGH, RTM_NEWROUTE,
    RTN_LOCAL, RTN_UNICAST,
};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockProtocol;

use super::TUNNEL;
use super::plan::{Attachment, Mac};
use crate::netlink::{Body, Socket, fixed};

/// Marks routes as Muster's. No routing daemon has this number.
const ROUTE_PROTOCOL: u8 = 109;
const ROUTE_HEADER_BYTES: usize = 12;
const RTNH_F_ONLINK: u32 = 4;
/// Above that of the route which comes with a bridge's address, so that the two can coexist.
const GATEWAY_METRIC: u32 = 1024;
const LOOPBACK_INDEX: u32 = 1;
const IFLA_VXLAN_ID: u16 = 1;
const IFLA_VXLAN_LEARNING: u16 = 7;
const IFLA_VXLAN_PORT: u16 = 15;
const VXLAN_ID: u32 = 109;
pub const VXLAN_PORT: u16 = 4789;
/// That of pods: Ethernet's, less VXLAN's headers.
const MTU: u32 = 1450;

#[derive(Clone, Copy, PartialEq)]
pub struct Hop {
    pub gateway: Ipv4Addr,
    pub interface: u32,
}

pub struct Link {
    pub index: u32,
    pub mac: Option<Mac>,
    pub is_up: bool,
}

/// This machine's interfaces by name, and their addresses.
pub fn machine() -> io::Result<(BTreeMap<String, Link>, Vec<Attachment>)> {
    let (mut links, mut attachments) = (BTreeMap::new(), Vec::new());
    for entry in nix::ifaddrs::getifaddrs()? {
        let ipv4 = |address: Option<nix::sys::socket::SockaddrStorage>| Some(address?.as_sockaddr_in()?.ip());
        if let Some(link) = entry.address.as_ref().and_then(|address| address.as_link_addr()) {
            let is_up = entry.flags.contains(InterfaceFlags::IFF_UP);
            links.insert(entry.interface_name, Link { index: link.ifindex() as u32, mac: link.addr(), is_up });
        } else if let Some((address, mask)) = ipv4(entry.address).zip(ipv4(entry.netmask))
            && let Ok(network) = Ipv4Net::with_netmask(address, mask)
        {
            // An address may bear a label, as in `eth0:1`.
            let interface = entry.interface_name.split(':').next().unwrap_or_default().to_owned();
            attachments.push(Attachment { interface, network });
        }
    }
    Ok((links, attachments))
}

/// Says whether the kernel can make a `bridge`, a `veth` or a `vxlan` device. It tries in a network namespace that ends
/// with the call, and so changes nothing. It needs root.
pub fn check_device(kind: &'static str) -> io::Result<()> {
    let attempt = move || {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET)?;
        if kind == "vxlan" {
            return Kernel::open()?.create_tunnel([2, 0, 0, 0, 0, 1]).map(drop);
        }
        let link = Body::new(&[&[0; 16]]).with(IFLA_LINKINFO, Body::default().with(IFLA_INFO_KIND, kind).0);
        Kernel::open()?.0.request(RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, &link)
    };
    std::thread::Builder::new().spawn(attempt)?.join().unwrap_or_else(|_| Err(io::Error::other("the check crashed")))
}

pub struct Kernel(Socket);

impl Kernel {
    pub fn open() -> io::Result<Self> {
        Socket::open(SockProtocol::NetlinkRoute).map(Self)
    }

    /// Muster's routes to parts of `cluster`.
    pub fn routes(&mut self, cluster: Ipv4Net) -> io::Result<BTreeMap<Ipv4Net, Hop>> {
        let read = |route: &[u8]| {
            let (&[_, prefix, _, _, table, protocol, ..], rest) = route.split_first_chunk::<ROUTE_HEADER_BYTES>()?;
            let range = Ipv4Net::new(fixed::<4>(rest, RTA_DST)?.into(), prefix).ok()?;
            let (gateway, interface) =
                (fixed::<4>(rest, RTA_GATEWAY)?.into(), u32::from_ne_bytes(fixed(rest, RTA_OIF)?));
            let is_ours = (table, protocol) == (RT_TABLE_MAIN, ROUTE_PROTOCOL) && cluster.contains(&range);
            is_ours.then_some((range, Hop { gateway, interface }))
        };
        let (all, mut routes) = (Body::new(&[&[AF_INET as u8], &[0; ROUTE_HEADER_BYTES - 1]]), BTreeMap::new());
        self.0.dump(RTM_GETROUTE, &all, |route| routes.extend(read(route)))?;
        Ok(routes)
    }

    /// The node's own packets take `source`, so that the replies come back the same way.
    pub fn set_route(&mut self, range: Ipv4Net, hop: Hop, source: Option<Ipv4Addr>) -> io::Result<()> {
        let route = route(range, RT_TABLE_MAIN, RT_SCOPE_UNIVERSE, RTN_UNICAST, RTNH_F_ONLINK)
            .with(RTA_GATEWAY, hop.gateway.octets())
            .with(RTA_OIF, hop.interface.to_ne_bytes());
        let route = source.into_iter().fold(route, |route, source| route.with(RTA_PREFSRC, source.octets()));
        self.0.request(RTM_NEWROUTE, NLM_F_CREATE | NLM_F_REPLACE, &route)
    }

    pub fn delete_route(&mut self, range: Ipv4Net) -> io::Result<()> {
        self.0.delete(RTM_DELROUTE, &route(range, RT_TABLE_MAIN, RT_SCOPE_NOWHERE, RTN_UNICAST, 0))
    }

    /// It takes only a route, since a kubelet refuses a range of which some other interface has an address.
    pub fn claim(&mut self, gateway: Ipv4Addr) -> io::Result<()> {
        self.0.request(RTM_NEWROUTE, NLM_F_CREATE | NLM_F_REPLACE, &local_route(gateway))
    }

    pub fn release(&mut self, gateway: Ipv4Addr) -> io::Result<()> {
        self.0.delete(RTM_DELROUTE, &local_route(gateway))
    }

    /// Gives the new device's index.
    pub fn create_tunnel(&mut self, mac: Mac) -> io::Result<u32> {
        let settings = Body::default()
            .with(IFLA_VXLAN_ID, VXLAN_ID.to_ne_bytes())
            .with(IFLA_VXLAN_LEARNING, [0])
            .with(IFLA_VXLAN_PORT, VXLAN_PORT.to_be_bytes());
        let kind = Body::default().with(IFLA_INFO_KIND, "vxlan").with(IFLA_INFO_DATA, settings.0);
        let link = tunnel().with(IFLA_ADDRESS, mac).with(IFLA_MTU, MTU.to_ne_bytes()).with(IFLA_LINKINFO, kind.0);
        self.0.request(RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, &link)?;
        Ok(nix::net::if_::if_nametoindex(TUNNEL)?)
    }

    /// Its routes and neighbours go with it.
    pub fn delete_tunnel(&mut self) -> io::Result<()> {
        self.0.delete(RTM_DELLINK, &tunnel())
    }

    /// Says that the hop's gateway has this MAC, and that frames for it go to `node`.
    pub fn set_far_end(&mut self, hop: Hop, mac: Mac, node: Ipv4Addr) -> io::Result<()> {
        [(AF_INET, hop.gateway), (AF_BRIDGE, node)].into_iter().try_for_each(|(family, address)| {
            let entry = neighbour(family, hop).with(NDA_DST, address.octets()).with(NDA_LLADDR, mac);
            self.0.request(RTM_NEWNEIGH, NLM_F_CREATE | NLM_F_REPLACE, &entry)
        })
    }

    pub fn delete_far_end(&mut self, hop: Hop, mac: Mac) -> io::Result<()> {
        self.0.delete(RTM_DELNEIGH, &neighbour(AF_INET, hop).with(NDA_DST, hop.gateway.octets()))?;
        self.0.delete(RTM_DELNEIGH, &neighbour(AF_BRIDGE, hop).with(NDA_LLADDR, mac))
    }
}

/// An `rtmsg` and its destination.
fn route(range: Ipv4Net, table: u8, scope: u8, kind: u8, flags: u32) -> Body {
    let header = [AF_INET as u8, range.prefix_len(), 0, 0, table, ROUTE_PROTOCOL, scope, kind];
    Body::new(&[&header, &flags.to_ne_bytes()]).with(RTA_DST, range.network().octets())
}

fn local_route(address: Ipv4Addr) -> Body {
    route(address.into(), RT_TABLE_LOCAL, RT_SCOPE_HOST, RTN_LOCAL, 0)
        .with(RTA_OIF, LOOPBACK_INDEX.to_ne_bytes())
        .with(RTA_PRIORITY, GATEWAY_METRIC.to_ne_bytes())
}

/// An `ifinfomsg` that names the tunnel, and sets it up.
fn tunnel() -> Body {
    Body::new(&[&[0; 8], &IFF_UP.to_ne_bytes(), &IFF_UP.to_ne_bytes()]).with(IFLA_IFNAME, format!("{TUNNEL}\0"))
}

/// An `ndmsg`.
fn neighbour(family: i32, hop: Hop) -> Body {
    let flags = if family == AF_BRIDGE { NTF_SELF } else { 0 };
    Body::new(&[&[family as u8, 0, 0, 0], &hop.interface.to_ne_bytes(), &NUD_PERMANENT.to_ne_bytes(), &[flags, 0]])
}
