//! Clears stale UDP flows. The kernel translates a flow once, and a client that keeps sending from one port would keep
//! it alive for ever, whether it leads to a pod that is gone or, having begun too early, to no pod at all.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddrV4;

use nix::libc::AF_INET;
use nix::sys::socket::SockProtocol;

use crate::frontends::Change;
use crate::netlink::{Body, NESTED, Socket, attribute, fixed};
use crate::views::Protocol;

// From linux/netfilter/nfnetlink_conntrack.h.
const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const ZONE: u16 = 18;
const ADDRESSES: u16 = 1;
const TRANSPORT: u16 = 2;
const PROTOCOL: u16 = 1;
/// The attributes of an address, and of its port.
const SOURCE: (u16, u16) = (1, 2);
const DESTINATION: (u16, u16) = (2, 3);
const HEADER: [u8; 4] = [AF_INET as u8, 0, 0, 0];

/// UDP frontends that may have stale flows, with the back ends that are still good.
#[derive(Debug, PartialEq)]
pub struct Suspects(BTreeMap<SocketAddrV4, Vec<SocketAddrV4>>);

impl Suspects {
    pub fn among(changes: &[Change]) -> Option<Self> {
        let suspects = changes.iter().filter(|change| change.frontend.protocol == Protocol::Udp).filter_map(|change| {
            let [old, new] = [&change.old, &change.new].map(|route| match route {
                Some(route) => [&route.backends, route.outside.as_deref().unwrap_or_default()].concat(),
                None => Vec::new(),
            });
            (old.is_empty() || old.iter().any(|backend| !new.contains(backend)))
                .then_some((change.frontend.address, new))
        });
        Some(Self(suspects.collect())).filter(|suspects| !suspects.0.is_empty())
    }

    /// It blocks while the kernel walks its table.
    pub fn clear(&self) -> io::Result<()> {
        let (mut socket, mut stale) = (Socket::open(SockProtocol::NetlinkNetFilter)?, Vec::new());
        socket.dump(GET, &Body::new(&[&HEADER]), |flow| stale.extend(self.deletion(flow)))?;
        stale.iter().try_for_each(|flow| socket.delete(DELETE, flow))
    }

    fn deletion(&self, flow: &[u8]) -> Option<Body> {
        let flow = flow.get(HEADER.len()..)?;
        let original = attribute(flow, ORIGINAL)?;
        let good = self.0.get(&udp_end(original, DESTINATION)?)?;
        if good.contains(&udp_end(attribute(flow, REPLY)?, SOURCE)?) {
            return None;
        }
        let deletion = Body::new(&[&HEADER]).with(ORIGINAL | NESTED, original);
        Some(attribute(flow, ZONE).into_iter().fold(deletion, |deletion, zone| deletion.with(ZONE, zone)))
    }
}

fn udp_end(tuple: &[u8], (address, port): (u16, u16)) -> Option<SocketAddrV4> {
    let transport = attribute(tuple, TRANSPORT).filter(|it| fixed(it, PROTOCOL) == Some([Protocol::Udp.number()]))?;
    let address = fixed::<4>(attribute(tuple, ADDRESSES)?, address)?;
    Some(SocketAddrV4::new(address.into(), u16::from_be_bytes(fixed(transport, port)?)))
}
