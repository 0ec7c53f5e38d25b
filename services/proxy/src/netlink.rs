//! Just enough netlink for routes, neighbours, one VXLAN device and connection tracking.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc::{
    ENOBUFS, ENODEV, ENOENT, ESRCH, NLA_TYPE_MASK, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
};
use nix::sys::socket::{self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, sockopt};
use nix::sys::time::TimeVal;
use tokio::net::UdpSocket;

const HEADER_BYTES: usize = 16;
/// The largest datagram in which the kernel sends a dump.
const BUFFER_BYTES: usize = 32 * 1024;
const DEADLINE: TimeVal = TimeVal::new(10, 0);
/// Set in the type of an attribute that holds others.
pub const NESTED: u16 = 0x8000;

/// A message's body, or the value of a nested attribute.
#[derive(Default)]
pub struct Body(pub Vec<u8>);

impl Body {
    /// Starts with the family's fixed header.
    pub fn new(header: &[&[u8]]) -> Self {
        Self(header.concat())
    }

    pub fn with(mut self, kind: u16, value: impl AsRef<[u8]>) -> Self {
        let value = value.as_ref();
        self.0.extend([(value.len() + 4) as u16, kind].map(u16::to_ne_bytes).as_flattened());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }
}

/// The value of the first attribute of that type.
pub fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let length = usize::from(u16::from_ne_bytes(bytes_at(attributes, 0)?));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes(bytes_at(attributes, 2)?) & NLA_TYPE_MASK as u16 == wanted {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

/// The same, for a value of a fixed size.
pub fn fixed<const N: usize>(attributes: &[u8], wanted: u16) -> Option<[u8; N]> {
    attribute(attributes, wanted)?.try_into().ok()
}

fn bytes_at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// Its calls block.
pub struct Socket {
    socket: OwnedFd,
    buffer: Vec<u8>,
}

impl Socket {
    pub fn open(protocol: SockProtocol) -> io::Result<Self> {
        let socket = socket::socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
        socket::setsockopt(&socket, sockopt::ReceiveTimeout, &DEADLINE)?;
        Ok(Self { socket, buffer: vec![0; BUFFER_BYTES] })
    }

    pub fn request(&mut self, kind: u16, flags: i32, body: &Body) -> io::Result<()> {
        self.exchange(kind, flags | NLM_F_ACK, body, |_| {})
    }

    /// Succeeds too if there is nothing to delete.
    pub fn delete(&mut self, kind: u16, body: &Body) -> io::Result<()> {
        match self.request(kind, 0, body) {
            Err(error) if matches!(error.raw_os_error(), Some(ENOENT | ESRCH | ENODEV)) => Ok(()),
            other => other,
        }
    }

    /// Shows `each` the body of every answer.
    pub fn dump(&mut self, kind: u16, body: &Body, each: impl FnMut(&[u8])) -> io::Result<()> {
        self.exchange(kind, NLM_F_DUMP, body, each)
    }

    fn exchange(&mut self, kind: u16, flags: i32, Body(body): &Body, mut each: impl FnMut(&[u8])) -> io::Result<()> {
        let (length, flags) = ((HEADER_BYTES + body.len()) as u32, (flags | NLM_F_REQUEST) as u16);
        let request = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
        socket::send(self.socket.as_raw_fd(), &request, MsgFlags::empty())?;
        loop {
            let received = match socket::recv(self.socket.as_raw_fd(), &mut self.buffer, MsgFlags::empty()) {
                Err(Errno::EINTR) => continue,
                other => other?,
            };
            let mut rest = self.buffer.get(..received).unwrap_or_default();
            while let Some((length, kind)) = bytes_at(rest, 0).zip(bytes_at(rest, 4)) {
                let length = u32::from_ne_bytes(length) as usize;
                let body = rest.get(HEADER_BYTES..length).ok_or(io::ErrorKind::InvalidData)?;
                if let NLMSG_DONE | NLMSG_ERROR = i32::from(u16::from_ne_bytes(kind)) {
                    return match bytes_at(body, 0).map_or(0, i32::from_ne_bytes) {
                        0.. => Ok(()),
                        code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                    };
                }
                each(body);
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

/// The kernel's notices in some multicast groups. A netlink socket is read as any datagram socket is.
pub struct Notices(UdpSocket);

impl Notices {
    pub fn subscribe(protocol: SockProtocol, groups: u32) -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = socket::socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        Ok(Self(UdpSocket::from_std(socket.into())?))
    }

    /// Waits for some, and discards them: the caller reads the state itself. It is safe to cancel.
    pub async fn next(&self) -> io::Result<()> {
        // ENOBUFS says only that some were lost.
        let tolerate_loss = |error: io::Error| if error.raw_os_error() == Some(ENOBUFS) { Ok(0) } else { Err(error) };
        self.0.recv(&mut [0]).await.or_else(tolerate_loss)?;
        while self.0.try_recv(&mut [0]).or_else(tolerate_loss).is_ok() {}
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_are_read_back_and_a_cut_one_is_absent() {
        let Body(bytes) = Body::default().with(1, [7]).with(2 | NESTED, Body::default().with(5, [1, 2]).0);
        assert_eq!(fixed(&bytes, 1), Some([7]));
        assert_eq!(fixed(attribute(&bytes, 2).unwrap(), 5), Some([1, 2]));
        assert!((0..bytes.len()).all(|cut| attribute(&bytes[..cut], 2).is_none()));
        assert_eq!(attribute(&[0; 8], 1), None);
    }
}
