//! Channels to gRPC servers. They connect at first use and again after a failure.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::{Credentials, Identity, Service};

/// For the answer to a unary call, or the start of a stream. Callers in a hurry set a shorter one of their own.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// For a restore.
pub(crate) const PATIENT_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// For the handshake with a cluster's only store. While that loads its objects, callers wait in its backlog. If they gave
/// up and called again, thousands of dead connections would fill it, and shut out the living.
const STORE_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
/// The head start that each address has on the next.
const STAGGER: Duration = Duration::from_millis(200);
/// A connection with open streams is pinged after this much silence, and dropped after as much again.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// The same, where another server can take over. The answer may be lost and sent again twice.
const WATCHFUL_PING: Duration = Duration::from_millis(600);
const WATCHFUL_TIMEOUT: Duration = Duration::from_secs(1);
/// An error with all its causes travels in a trailer, and outgrows the default of 16 KiB.
pub(crate) const MAX_HEADER_BYTES: u32 = 64 * 1024;
/// All streams share this window. It is far above one stream's, so that a few slow readers cannot stall the others.
const CONNECTION_WINDOW: u32 = 1 << 30;
const STREAM_WINDOW: u32 = 256 * 1024;

/// A channel to the Muster service or node `server`, which any one of `addresses` (`HOST:PORT`) leads to. Earlier ones
/// are preferred. With several, a server that falls silent is left within two seconds.
pub fn channel(credentials: &Credentials, server: &Identity, addresses: &[String]) -> Result<Channel> {
    let (config, name) = (credentials.client_config(), name_of(server)?);
    match addresses {
        [only] if server.service() == Some(Service::Store) => {
            let dialer =
                Dialer { handshake_timeout: STORE_HANDSHAKE_TIMEOUT, ..Dialer::new(config, &name, addresses)? };
            Ok(dialer.behind(&endpoint(only)?))
        }
        _ => tls_channel(config, &name, addresses),
    }
}

/// As [`channel`], for calls that may take many minutes.
pub fn patient_channel(credentials: &Credentials, server: &Identity, addresses: &[String]) -> Result<Channel> {
    let endpoint = endpoint(first(addresses)?)?.timeout(PATIENT_TIMEOUT);
    dialing(&endpoint, credentials.client_config(), &name_of(server)?, addresses)
}

/// A channel from one replica to another, whose silence it notices within two seconds. It carries the calls of others,
/// which the server's own deadlines bound.
pub fn replica_channel(credentials: &Credentials, address: &str) -> Result<Channel> {
    let endpoint = watchful(endpoint(address)?).timeout(PATIENT_TIMEOUT);
    dialing(&endpoint, credentials.client_config(), &name_of(credentials.identity())?, &[address.into()])
}

/// A channel to a server whose certificate holds `name`.
pub fn tls_channel(config: Arc<ClientConfig>, name: &str, addresses: &[String]) -> Result<Channel> {
    let endpoint = endpoint(first(addresses)?)?;
    dialing(&if addresses.len() > 1 { watchful(endpoint) } else { endpoint }, config, name, addresses)
}

/// A channel without TLS, for an etcd that has none.
pub fn plain_channel(address: &str) -> Result<Channel> {
    Ok(endpoint(address)?.connect_timeout(CONNECT_TIMEOUT).connect_lazy())
}

/// Succeeds if the server reports SERVING.
pub async fn check_health(channel: Channel) -> Result<(), tonic::Status> {
    let status = HealthClient::new(channel).check(HealthCheckRequest::default()).await?.into_inner().status();
    if status == ServingStatus::Serving { Ok(()) } else { Err(tonic::Status::unavailable(status.as_str_name())) }
}

fn name_of(server: &Identity) -> Result<String> {
    server.server_name().with_context(|| format!("{:?} is no server", server.user()))
}

fn first(addresses: &[String]) -> Result<&String> {
    addresses.first().context("there is no address to dial")
}

fn watchful(endpoint: Endpoint) -> Endpoint {
    endpoint.http2_keep_alive_interval(WATCHFUL_PING).keep_alive_timeout(WATCHFUL_TIMEOUT)
}

fn dialing(endpoint: &Endpoint, config: Arc<ClientConfig>, name: &str, addresses: &[String]) -> Result<Channel> {
    Ok(Dialer::new(config, name, addresses)?.behind(endpoint))
}

fn endpoint(address: &str) -> Result<Endpoint> {
    let endpoint =
        Endpoint::from_shared(format!("http://{address}")).with_context(|| format!("{address:?} is no address"))?;
    Ok(endpoint
        .timeout(CALL_TIMEOUT)
        .http2_keep_alive_interval(KEEP_ALIVE)
        .keep_alive_timeout(KEEP_ALIVE)
        .http2_max_header_list_size(MAX_HEADER_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .initial_stream_window_size(STREAM_WINDOW))
}

pub(crate) struct Dialer {
    tls: TlsConnector,
    server_name: ServerName<'static>,
    addresses: Box<[String]>,
    handshake_timeout: Duration,
}

impl Dialer {
    fn new(config: Arc<ClientConfig>, name: &str, addresses: &[String]) -> Result<Self> {
        let server_name =
            ServerName::try_from(name.to_owned()).with_context(|| format!("{name:?} is no server name"))?;
        Ok(Self { tls: config.into(), server_name, addresses: addresses.into(), handshake_timeout: CONNECT_TIMEOUT })
    }

    /// The dialer does the TLS, so to tonic this is plain HTTP/2.
    fn behind(self, endpoint: &Endpoint) -> Channel {
        let dialer = Arc::new(self);
        endpoint.connect_with_connector_lazy(tower::service_fn(move |_| dialer.clone().dial()))
    }

    pub(crate) fn of(credentials: &Credentials, server: &Identity, address: &str) -> Result<Arc<Self>> {
        Self::new(credentials.client_config(), &name_of(server)?, &[address.into()]).map(Arc::new)
    }

    /// Takes the first handshake to complete. The next address is dialled as soon as one fails or dawdles.
    pub(crate) async fn dial(self: Arc<Self>) -> io::Result<TokioIo<TlsStream<TcpStream>>> {
        let (mut racing, mut failures) = (FuturesUnordered::new(), Vec::new());
        for index in 0.. {
            racing.extend(self.addresses.get(index).map(|address| self.attempt(address)));
            tokio::select! {
                ended = racing.next() => match ended {
                    Some(Ok(stream)) => return Ok(TokioIo::new(stream)),
                    Some(Err(failure)) => failures.push(failure),
                    None => break,
                },
                () = sleep(STAGGER), if index + 1 < self.addresses.len() => {}
            }
        }
        Err(io::Error::other(format!("cannot connect to {}", failures.join(", or to "))))
    }

    async fn attempt(&self, address: &str) -> Result<TlsStream<TcpStream>, String> {
        self.connect(address).await.map_err(|error| format!("{address}: {error}"))
    }

    async fn connect(&self, address: &str) -> io::Result<TlsStream<TcpStream>> {
        let late = |limit: Duration| io::Error::other(format!("no answer within {limit:?}"));
        let socket =
            timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await.map_err(|_| late(CONNECT_TIMEOUT))??;
        socket.set_nodelay(true)?;
        let handshake = self.tls.connect(self.server_name.clone(), socket);
        timeout(self.handshake_timeout, handshake).await.map_err(|_| late(self.handshake_timeout))?
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Authority;
    use crate::status::root_cause;

    #[tokio::test(start_paused = true)]
    async fn only_a_sole_store_is_waited_for_in_its_backlog() {
        let folder = tempfile::tempdir().unwrap();
        let pems = Authority::load_or_create(folder.path()).unwrap().issue(&Identity::administrator(), &[]).unwrap();
        let (credentials, mute) =
            (Credentials::from_pems(&pems).unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        for (server, count, limit) in
            [(Service::Store, 1, "20s"), (Service::Store, 2, "5s"), (Service::Gateway, 1, "5s")]
        {
            let addresses = vec![mute.local_addr().unwrap().to_string(); count];
            let failure =
                check_health(channel(&credentials, &server.identity(), &addresses).unwrap()).await.unwrap_err();
            assert!(root_cause(&failure).ends_with(&format!("no answer within {limit}")), "{failure:?}");
        }
    }
}
