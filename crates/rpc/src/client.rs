//! Channels to gRPC servers. They connect at first use and again after a failure.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::{Credentials, Identity};

/// For the answer to a unary call, or the start of a stream. Callers in a hurry set a shorter one of their own.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection with open streams is pinged after this much silence, and dropped after as much again.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// An error with all its causes travels in a trailer, and outgrows the default of 16 KiB.
const MAX_HEADER_BYTES: u32 = 64 * 1024;
/// All streams share this window. It is far above one stream's, so that a few slow readers cannot stall the others.
const CONNECTION_WINDOW: u32 = 1 << 30;
const STREAM_WINDOW: u32 = 256 * 1024;

/// A channel to the Muster service or node `server`, which any one of `addresses` (`HOST:PORT`) leads to.
pub fn channel(credentials: &Credentials, server: &Identity, addresses: &[String]) -> Result<Channel> {
    let name = server.server_name().with_context(|| format!("{:?} is no server", server.user()))?;
    tls_channel(credentials.client_config(), &name, addresses)
}

/// A channel to a server whose certificate holds `name`. Each new connection starts with the next address.
pub fn tls_channel(config: Arc<ClientConfig>, name: &str, addresses: &[String]) -> Result<Channel> {
    let server_name = ServerName::try_from(name.to_owned()).with_context(|| format!("{name:?} is no server name"))?;
    let dialer =
        Arc::new(Dialer { tls: config.into(), server_name, addresses: addresses.into(), next: AtomicUsize::new(0) });
    // The dialer does the TLS, so to tonic this is plain HTTP/2.
    let endpoint = endpoint(addresses.first().context("there is no address to dial")?)?;
    Ok(endpoint.connect_with_connector_lazy(tower::service_fn(move |_| dialer.clone().dial())))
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

struct Dialer {
    tls: TlsConnector,
    server_name: ServerName<'static>,
    addresses: Box<[String]>,
    next: AtomicUsize,
}

impl Dialer {
    async fn dial(self: Arc<Self>) -> io::Result<TokioIo<TlsStream<TcpStream>>> {
        let mut failures = Vec::new();
        for _ in &self.addresses {
            let address = &self.addresses[self.next.fetch_add(1, Ordering::Relaxed) % self.addresses.len()];
            match tokio::time::timeout(CONNECT_TIMEOUT, self.connect(address)).await {
                Ok(Ok(stream)) => return Ok(TokioIo::new(stream)),
                Ok(Err(error)) => failures.push(format!("{address}: {error}")),
                Err(_) => failures.push(format!("{address}: no answer within {CONNECT_TIMEOUT:?}")),
            }
        }
        Err(io::Error::other(format!("cannot connect to {}", failures.join(", or to "))))
    }

    async fn connect(&self, address: &str) -> io::Result<TlsStream<TcpStream>> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        self.tls.connect(self.server_name.clone(), socket).await
    }
}
