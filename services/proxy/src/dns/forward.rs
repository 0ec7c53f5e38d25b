//! Asks the machine's own DNS servers.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use hickory_proto::op::{Message, MessageType, ResponseCode};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, timeout};

use super::{Transport, read_frame, write_frame};

/// With three servers, all are tried within the five seconds that a client waits.
const DEADLINE: Duration = Duration::from_millis(1500);
/// As in the C library.
const MAX_SERVERS: usize = 3;
/// Each holds a socket. The limit also ends a loop through a server that forwards back here.
const MAX_IN_FLIGHT: usize = 256;
/// A laptop changes its servers with its network. The file is read again only when a question comes.
const REREAD_AFTER: Duration = Duration::from_secs(5);

pub struct Upstream {
    resolv_conf: PathBuf,
    /// This server's own address, which is never asked. The others listen on the same port.
    own: SocketAddr,
    servers: Mutex<Option<(Instant, Vec<IpAddr>)>>,
    slots: Semaphore,
}

impl Upstream {
    pub fn new(resolv_conf: PathBuf, own: SocketAddr) -> Self {
        Self { resolv_conf, own, servers: Mutex::new(None), slots: Semaphore::new(MAX_IN_FLIGHT) }
    }

    /// The first server's reply that is of use, under an id that the client could not choose.
    pub async fn ask(&self, mut question: Message, transport: Transport) -> Option<Message> {
        let _slot = self.slots.try_acquire().ok()?;
        question.metadata.id = fastrand::u16(..);
        let (bytes, mut last) = (question.to_vec().ok()?, None);
        for address in self.servers().await {
            let server = SocketAddr::new(address, self.own.port());
            match timeout(DEADLINE, exchange(server, &question, &bytes, transport)).await {
                Ok(Ok(reply)) if matches!(reply.response_code, ResponseCode::ServFail | ResponseCode::Refused) => {
                    last = Some(reply);
                }
                Ok(Ok(reply)) => return Some(reply),
                failure => tracing::debug!(%server, ?failure, "no reply from a DNS server"),
            }
        }
        last
    }

    async fn servers(&self) -> Vec<IpAddr> {
        let mut known = self.servers.lock().await;
        if let Some((_, servers)) = known.as_ref().filter(|(read, _)| read.elapsed() < REREAD_AFTER) {
            return servers.clone();
        }
        let text = tokio::fs::read(&self.resolv_conf).await;
        let servers = servers_in(&String::from_utf8_lossy(text.as_deref().unwrap_or_default()), self.own.ip());
        if servers.is_empty() && known.as_ref().is_none_or(|(_, before)| !before.is_empty()) {
            let error = text.err().map(tracing::field::display);
            tracing::warn!(file = ?self.resolv_conf, error, "found no nameserver, so pods cannot look up outside names");
        }
        known.insert((Instant::now(), servers)).1.clone()
    }
}

fn servers_in(resolv_conf: &str, own: IpAddr) -> Vec<IpAddr> {
    let named = resolv_conf.lines().filter_map(|line| {
        let mut words = line.split(['#', ';']).next()?.split_whitespace();
        words.next().filter(|word| *word == "nameserver").and(words.next())?.parse().ok()
    });
    named.filter(|server| *server != own).take(MAX_SERVERS).collect()
}

async fn exchange(server: SocketAddr, question: &Message, bytes: &[u8], transport: Transport) -> io::Result<Message> {
    let as_reply = |bytes: &[u8]| {
        let reply = Message::from_vec(bytes).ok().filter(|reply| reply.message_type == MessageType::Response)?;
        (reply.id == question.id && reply.queries == question.queries).then_some(reply)
    };
    if transport == Transport::Tcp {
        let mut stream = TcpStream::connect(server).await?;
        write_frame(&mut stream, bytes).await?;
        return as_reply(&read_frame(&mut stream).await?).ok_or(io::ErrorKind::InvalidData.into());
    }
    // A new socket has a new random port, which a forger would have to guess.
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(bytes).await?;
    loop {
        let mut datagram = Vec::with_capacity(super::MAX_DATAGRAM_BYTES);
        socket.recv_buf(&mut datagram).await?;
        if let Some(reply) = as_reply(&datagram) {
            return Ok(reply);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_three_servers_other_than_this_one_are_used() {
        let text = "#nameserver 192.0.2.9\nsearch a\nnameserver\t127.0.0.11 # Docker\nnameserver 10.244.0.1\n\
                    nameserver junk\nnameserver ::1\nnameserver 192.0.2.1\nnameserver 192.0.2.2\n";
        let servers = super::servers_in(text, [10, 244, 0, 1].into());
        assert_eq!(format!("{servers:?}"), "[127.0.0.11, ::1, 192.0.2.1]");
    }
}
