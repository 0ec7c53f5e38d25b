//! The DNS server that a node's pods ask, over UDP and TCP.

mod forward;
mod zone;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hickory_proto::op::{Edns, Message, MessageType, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::DNSClass;
use muster_objects::network::Ipv4Net;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use self::forward::Upstream;
use self::zone::{Answer, End, Zone};
use crate::catalog::Catalog;
use crate::relay::accept_each;

pub const PORT: u16 = 53;
/// The largest datagram that is sent or asked for. It fits any path unfragmented.
const MAX_PAYLOAD: u16 = 1232;
/// Leaves room for a server that sends more than it was asked to.
const MAX_DATAGRAM_BYTES: usize = 4096;
const MIN_RECORD_BYTES: usize = 12;
const MAX_CONNECTIONS: usize = 128;
/// For one question and its answer over TCP, the wait for the question included.
const TURN: Duration = Duration::from_secs(10);
/// More than the questions that can wait for other servers, so that those never hold up the cluster's own names.
const MAX_QUESTIONS: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Transport {
    Udp,
    Tcp,
}

pub struct Server {
    catalog: watch::Receiver<Catalog>,
    pods: Ipv4Net,
    upstream: Upstream,
}

pub async fn bind(address: SocketAddr) -> Result<(UdpSocket, TcpListener)> {
    let both = async { io::Result::Ok((UdpSocket::bind(address).await?, TcpListener::bind(address).await?)) };
    both.await.with_context(|| format!("pods have no DNS: cannot listen on {address}"))
}

impl Server {
    pub fn new(
        catalog: watch::Receiver<Catalog>,
        pods: Ipv4Net,
        resolv_conf: PathBuf,
        address: SocketAddr,
    ) -> Arc<Self> {
        Arc::new(Self { catalog, pods, upstream: Upstream::new(resolv_conf, address) })
    }

    /// Runs for ever.
    pub async fn serve(self: Arc<Self>, (udp, tcp): (UdpSocket, TcpListener)) {
        let streams = accept_each(&tcp, MAX_CONNECTIONS, |stream, _| self.clone().converse(stream));
        tokio::join!(streams, self.answer_datagrams(Arc::new(udp)));
    }

    async fn answer_datagrams(self: &Arc<Self>, socket: Arc<UdpSocket>) {
        let (mut questions, mut buffer) = (JoinSet::new(), vec![0; MAX_DATAGRAM_BYTES]);
        loop {
            let Ok((length, client)) = socket.recv_from(&mut buffer).await else { continue };
            while questions.try_join_next().is_some() {}
            if questions.len() < MAX_QUESTIONS {
                let (server, socket, question) = (self.clone(), socket.clone(), buffer[..length].to_vec());
                questions.spawn(async move {
                    let reply = server.reply(&question, Transport::Udp).await?;
                    socket.send_to(&reply, client).await.ok()
                });
            }
        }
    }

    async fn converse(self: Arc<Self>, mut stream: TcpStream) {
        loop {
            let turn = async {
                let reply = self.reply(&read_frame(&mut stream).await.ok()?, Transport::Tcp).await?;
                write_frame(&mut stream, &reply).await.ok()
            };
            let Ok(Some(())) = timeout(TURN, turn).await else { return };
        }
    }

    /// None for what is no question at all.
    async fn reply(&self, bytes: &[u8], transport: Transport) -> Option<Vec<u8>> {
        let Ok(question) = Message::from_vec(bytes) else {
            let &[high, low, flags, ..] = bytes.first_chunk::<12>()?;
            let error = Message::error_msg(u16::from_be_bytes([high, low]), OpCode::Query, ResponseCode::FormErr);
            return error.to_vec().ok().filter(|_| flags & 0x80 == 0);
        };
        if question.message_type != MessageType::Query {
            return None;
        }
        let mut reply = Message::response(question.id, question.op_code);
        reply.metadata = Metadata::response_from_request(&question.metadata);
        reply.metadata.recursion_available = true;
        reply.edns = question.edns.as_ref().map(|asked| {
            let mut edns = Edns::new();
            edns.set_max_payload(MAX_PAYLOAD).set_dnssec_ok(asked.flags().dnssec_ok);
            edns
        });
        reply.metadata.response_code = match &question.queries[..] {
            _ if question.op_code != OpCode::Query => ResponseCode::NotImp,
            [query] => {
                reply.queries.push(query.clone());
                match query.query_class {
                    _ if question.version() > 0 => ResponseCode::BADVERS,
                    DNSClass::IN | DNSClass::ANY => self.resolve(query, transport, &mut reply).await,
                    _ => ResponseCode::Refused,
                }
            }
            _ => ResponseCode::FormErr,
        };
        encode(reply, if transport == Transport::Udp { question.max_payload().min(MAX_PAYLOAD) } else { u16::MAX })
    }

    async fn resolve(&self, query: &Query, transport: Transport, reply: &mut Message) -> ResponseCode {
        let Answer { mut records, additional, end } =
            Zone { catalog: &self.catalog.borrow(), pods: self.pods }.answer(&query.name, query.query_type);
        // Most clients take the first address, so this spreads them over a headless Service. Aliases stay in front.
        let aliases = records.iter().take_while(|record| record.record_type().is_cname()).count();
        fastrand::shuffle(&mut records[aliases..]);
        reply.metadata.authoritative = !(records.is_empty() && matches!(end, End::Outside(_)));
        (reply.answers, reply.additionals) = (records, additional);
        match end {
            End::Found => ResponseCode::NoError,
            End::Ring => ResponseCode::ServFail,
            End::NoData | End::NoName => {
                reply.authorities.push(zone::start_of_authority());
                if end == End::NoName { ResponseCode::NXDomain } else { ResponseCode::NoError }
            }
            End::Outside(name) => {
                let mut onward = Message::new(0, MessageType::Query, OpCode::Query);
                onward.metadata.recursion_desired = true;
                onward.metadata.checking_disabled = reply.checking_disabled;
                onward.queries.push(Query::query(name, query.query_type));
                onward.edns = reply.edns.clone();
                let Some(found) = self.upstream.ask(onward, transport).await else {
                    // An ExternalName's alias is true whether or not its target can be looked up.
                    return if aliases > 0 { ResponseCode::NoError } else { ResponseCode::ServFail };
                };
                reply.metadata.truncation = found.truncation;
                reply.answers.extend(found.answers);
                (reply.authorities, reply.additionals) = (found.authorities, found.additionals);
                found.metadata.response_code
            }
        }
    }
}

/// Drops additional records if the reply is too long, and then answers, which it admits to. Those that fit are kept,
/// since some clients never ask again over TCP.
fn encode(mut reply: Message, limit: u16) -> Option<Vec<u8>> {
    // The encoder stops compressing names in a long message, which would spoil the estimate below.
    let most = usize::from(limit) / MIN_RECORD_BYTES;
    reply.metadata.truncation |= reply.answers.len() > most;
    reply.answers.truncate(most);
    loop {
        let bytes = reply.to_vec().ok()?;
        if bytes.len() <= limit.into() {
            return Some(bytes);
        }
        if !reply.additionals.is_empty() {
            reply.additionals.clear();
        } else if reply.answers.is_empty() {
            return reply.truncate().to_vec().ok();
        } else {
            reply.metadata.truncation = true;
            reply.answers.truncate(reply.answers.len() * usize::from(limit) / bytes.len());
        }
    }
}

async fn read_frame(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn write_frame(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}

#[cfg(test)]
mod tests;
