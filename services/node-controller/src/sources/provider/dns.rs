//! Machines from the A or SRV records of a name.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use super::Provider;
use crate::sources::machine::{Address, Machine};

const PORT: u16 = 53;
/// For each server and transport.
const DEADLINE: Duration = Duration::from_secs(2);
/// As in the C library.
const MAX_SERVERS: usize = 3;
/// Some servers send more than the 512 bytes that a plain question allows.
const MAX_DATAGRAM_BYTES: usize = 4096;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Settings {
    a: Option<String>,
    srv: Option<String>,
    short_names: bool,
    servers: Vec<String>,
    resolv_conf: Option<PathBuf>,
}

enum Servers {
    Given(Vec<SocketAddr>),
    /// Read for each question, since it changes with the network.
    InFile(PathBuf),
}

pub struct Dns {
    query: Query,
    short_names: bool,
    servers: Servers,
}

impl Dns {
    pub fn new(settings: Settings, folder: &Path) -> Result<Self> {
        let query = match (&settings.a, &settings.srv) {
            (Some(name), None) => query(name, RecordType::A)?,
            (None, Some(name)) => query(name, RecordType::SRV)?,
            _ => bail!("give either a or srv, with the name whose records list the nodes"),
        };
        ensure!(!settings.short_names || settings.srv.is_some(), "shortNames needs srv");
        let servers = if settings.servers.is_empty() {
            let file = folder.join(settings.resolv_conf.unwrap_or_else(|| "/etc/resolv.conf".into()));
            servers_in(&file, std::fs::read(&file))?;
            Servers::InFile(file)
        } else {
            ensure!(settings.resolv_conf.is_none(), "give servers or resolvConf, not both");
            let parse = |text: &String| server(text).with_context(|| format!("servers: {text:?} is not IP or IP:PORT"));
            Servers::Given(settings.servers.iter().map(parse).collect::<Result<_>>()?)
        };
        Ok(Self { query, short_names: settings.short_names, servers })
    }

    /// The reply of the first server that knows.
    async fn ask(&self, query: Query) -> Result<Message> {
        let servers = match &self.servers {
            Servers::Given(servers) => servers.clone(),
            Servers::InFile(file) => servers_in(file, tokio::fs::read(file).await)?,
        };
        let (name, mut failures) = (query.name.clone(), Vec::new());
        let mut question = Message::new(fastrand::u16(..), MessageType::Query, OpCode::Query);
        question.metadata.recursion_desired = true;
        question.queries.push(query);
        for server in servers {
            match exchange(server, &question).await {
                Ok(reply) => return Ok(reply),
                Err(error) => failures.push(format!("{server}: {error:#}")),
            }
        }
        bail!("cannot look up {name}: {}", failures.join("; "))
    }

    fn machine(&self, record: &Record, reply: &Message) -> Option<Machine> {
        let (host, mut machine) = match &record.data {
            RData::A(address) if self.query.query_type == RecordType::A => {
                (address.0.to_string(), Machine::at(&address.0.to_string()))
            }
            // The root as a target says that there is no such service.
            RData::SRV(service) if !service.target.is_root() => {
                let host = service.target.to_lowercase().to_ascii().trim_end_matches('.').to_owned();
                let known = addresses(reply.additionals.iter().filter(|record| record.name == service.target));
                let machine = Machine {
                    name: host.split('.').next().filter(|_| self.short_names).unwrap_or(&host).into(),
                    host: known.is_empty().then(|| host.clone()),
                    addresses: known.into_iter().map(Address::internal).collect(),
                    kubelet_port: Some(service.port).filter(|port| *port != 0),
                    ..Machine::default()
                };
                (host, machine)
            }
            _ => return None,
        };
        machine.id = Some(host);
        Some(machine)
    }
}

#[tonic::async_trait]
impl Provider for Dns {
    async fn list(&self) -> Result<Vec<Machine>> {
        let reply = self.ask(self.query.clone()).await?;
        Ok(reply.answers.iter().filter_map(|record| self.machine(record, &reply)).collect())
    }

    async fn resolve(&self, host: &str) -> Result<Vec<IpAddr>> {
        Ok(addresses(self.ask(query(host, RecordType::A)?).await?.answers.iter()))
    }
}

fn query(text: &str, kind: RecordType) -> Result<Query> {
    let name = Name::from_ascii(text).ok().filter(|name| name.num_labels() > 0);
    let mut name = name.with_context(|| format!("{text:?} is no DNS name"))?;
    name.set_fqdn(true);
    Ok(Query::query(name, kind))
}

/// Sorted, since servers rotate them.
fn addresses<'a>(records: impl Iterator<Item = &'a Record>) -> Vec<IpAddr> {
    let address = |record: &Record| if let RData::A(address) = record.data { Some(address.0.into()) } else { None };
    let mut addresses: Vec<IpAddr> = records.filter_map(address).collect();
    addresses.sort_unstable();
    addresses
}

fn server(text: &str) -> Option<SocketAddr> {
    text.parse().ok().or_else(|| Some(SocketAddr::new(text.parse().ok()?, PORT)))
}

fn servers_in(file: &Path, content: std::io::Result<Vec<u8>>) -> Result<Vec<SocketAddr>> {
    let content = content.with_context(|| format!("cannot read {}", file.display()))?;
    let named = |line: &str| server(line.trim().strip_prefix("nameserver")?.split(['#', ';']).next()?.trim());
    let servers: Vec<_> = String::from_utf8_lossy(&content).lines().filter_map(named).take(MAX_SERVERS).collect();
    ensure!(!servers.is_empty(), "{} has no nameserver", file.display());
    Ok(servers)
}

/// A whole reply, over TCP if UDP gives none.
async fn exchange(server: SocketAddr, question: &Message) -> Result<Message> {
    let reply = match timeout(DEADLINE, over_udp(server, question)).await {
        Ok(Ok(reply)) if !reply.truncation => reply,
        _ => timeout(DEADLINE, over_tcp(server, question))
            .await
            .map_err(|_| anyhow!("no answer within {DEADLINE:?}"))??,
    };
    ensure!(!reply.truncation, "the answer is too long for DNS");
    ensure!(matches!(reply.response_code, ResponseCode::NoError | ResponseCode::NXDomain), "{}", reply.response_code);
    // A referral to other servers has no answers either.
    ensure!(reply.authoritative || reply.recursion_available || !reply.answers.is_empty(), "it does not know the name");
    Ok(reply)
}

async fn over_udp(server: SocketAddr, question: &Message) -> Result<Message> {
    let any = if server.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&question.to_vec()?).await?;
    let mut datagram = Vec::with_capacity(MAX_DATAGRAM_BYTES);
    socket.recv_buf(&mut datagram).await?;
    reply_to(question, &datagram)
}

async fn over_tcp(server: SocketAddr, question: &Message) -> Result<Message> {
    let (mut stream, bytes) = (TcpStream::connect(server).await?, question.to_vec()?);
    stream.write_all(&[&u16::try_from(bytes.len())?.to_be_bytes()[..], &bytes].concat()).await?;
    let mut frame = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut frame).await?;
    reply_to(question, &frame)
}

fn reply_to(question: &Message, bytes: &[u8]) -> Result<Message> {
    let reply = Message::from_vec(bytes)?;
    let is_reply = reply.message_type == MessageType::Response && reply.id == question.id;
    ensure!(is_reply && reply.queries == question.queries, "it answered another question");
    Ok(reply)
}

#[cfg(test)]
mod tests;
