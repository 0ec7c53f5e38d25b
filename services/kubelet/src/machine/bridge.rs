//! Makes and removes the pods' bridge. It takes three netlink messages, which spares nodes the need for `ip`.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, bail};
use nix::libc;
use nix::net::if_::if_nametoindex;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};

use super::network::{self, PodRange};

/// Ethernet's, less VXLAN's headers.
pub const MTU: u32 = 1450;

/// The CNI plugin would make it for the first pod, but pods on the host's network need its address for DNS too.
pub fn ensure(name: &str, range: PodRange) -> Result<()> {
    let mut is_there = false;
    for (interface, address) in network::addresses()? {
        match address {
            IpAddr::V4(address) if interface == name => is_there |= address == range.gateway(),
            IpAddr::V4(address) if range.contains(address) => {
                bail!(
                    "the pod range {range} is in use by the interface {interface}, which may belong to another cluster"
                )
            }
            _ => {}
        }
    }
    if is_there {
        return Ok(());
    }
    delete(name).and_then(|()| create(name, range)).with_context(|| match if_nametoindex(name) {
        Ok(_) => format!("cannot give the bridge {name} its address"),
        Err(_) => format!("cannot create the bridge {name}, for which the kernel needs its `bridge` module"),
    })
}

fn create(name: &str, range: PodRange) -> io::Result<()> {
    // Left to itself, a bridge changes its hardware address as pods come and go, and the others lose their gateway.
    let hardware: Vec<_> = [0x02, 0x6d].into_iter().chain(range.gateway().octets()).collect();
    let bridge = [
        link(0, libc::IFF_UP as u32),
        attribute(libc::IFLA_IFNAME, format!("{name}\0").as_bytes()),
        attribute(libc::IFLA_MTU, &MTU.to_ne_bytes()),
        attribute(libc::IFLA_ADDRESS, &hardware),
        attribute(libc::IFLA_LINKINFO, &attribute(libc::IFLA_INFO_KIND, b"bridge")),
    ];
    request(libc::RTM_NEWLINK, libc::NLM_F_CREATE, &bridge.concat())?;
    // An `ifaddrmsg`, then the address.
    let address = [
        vec![libc::AF_INET as u8, range.prefix, 0, 0],
        if_nametoindex(name)?.to_ne_bytes().into(),
        attribute(libc::IFA_LOCAL, &range.gateway().octets()),
    ];
    request(libc::RTM_NEWADDR, libc::NLM_F_CREATE, &address.concat())
}

/// Succeeds too if there is none.
pub fn delete(name: &str) -> io::Result<()> {
    if_nametoindex(name).map_or(Ok(()), |index| request(libc::RTM_DELLINK, 0, &link(index, 0)))
}

/// An `ifinfomsg` that turns these flags on.
fn link(index: u32, flags: u32) -> Vec<u8> {
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn request(kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
    let (length, flags) = (16 + body.len() as u32, (libc::NLM_F_REQUEST | libc::NLM_F_ACK | flags) as u16);
    let message = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
    let kernel =
        socket::socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute)?;
    socket::send(kernel.as_raw_fd(), &message, MsgFlags::empty())?;
    let mut reply = [0; 256];
    socket::recv(kernel.as_raw_fd(), &mut reply, MsgFlags::MSG_DONTWAIT)?;
    match i32::from_ne_bytes([reply[16], reply[17], reply[18], reply[19]]) {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(-code)),
    }
}
