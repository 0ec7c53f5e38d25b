//! Both ends of the join port, where a machine that has no certificate yet meets a server that it knows by a hash.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tonic::body::Body;
use tonic::transport::Channel;
use tower::{Service, ServiceExt};

use crate::credentials::provider;
use crate::token::{Token, sha256};
use crate::{Credentials, client, listener};

/// Further ones wait in the kernel.
const MAX_CONNECTIONS: usize = 64;
/// Keeps one machine from taking every place.
const MAX_CONNECTIONS_OF_ONE_ADDRESS: usize = 8;
/// From the first byte to the last. A join is one call.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(10);
const MAX_HEADER_BYTES: u32 = 4096;

const WRONG_AUTHORITY: &str = "its certificate authority is not the one that the token names";
const NO_AUTHORITY: &str = "it shows no certificate authority, so this is not a join port";

/// Serves one generated server to anyone, for ever. The server must bound its messages.
pub async fn serve<S>(listener: TcpListener, credentials: &Credentials, ca: &str, service: S) -> Result<()>
where
    S: Service<http::Request<Incoming>, Response = http::Response<Body>, Error = Infallible, Future: Send + 'static>,
    S: Clone + Send + 'static,
{
    let acceptor = TlsAcceptor::from(credentials.join_server_config(ca)?);
    let (mut open, mut by_address) = (FuturesUnordered::new(), HashMap::<IpAddr, usize>::new());
    loop {
        tokio::select! {
            (socket, peer) = listener::accept(&listener), if open.len() < MAX_CONNECTIONS => {
                let count = by_address.entry(peer.ip()).or_default();
                if *count < MAX_CONNECTIONS_OF_ONE_ADDRESS {
                    *count += 1;
                    let talk = converse(acceptor.clone(), socket, service.clone());
                    open.push(async move { (peer, tokio::time::timeout(CONNECTION_LIFETIME, talk).await) });
                }
            }
            Some((peer, ended)) = open.next() => {
                tracing::debug!(%peer, ?ended, "a connection to the join port ended");
                by_address.entry(peer.ip()).and_modify(|count| *count -= 1);
                by_address.retain(|_, count| *count > 0);
            }
        }
    }
}

async fn converse<S>(acceptor: TlsAcceptor, socket: TcpStream, service: S) -> Result<()>
where
    S: Service<http::Request<Incoming>, Response = http::Response<Body>, Error = Infallible, Future: Send + 'static>,
    S: Clone + Send + 'static,
{
    socket.set_nodelay(true)?;
    let stream = TokioIo::new(acceptor.accept(socket).await?);
    let service = hyper::service::service_fn(move |request| service.clone().oneshot(request));
    let mut http2 = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    http2.max_concurrent_streams(1).max_header_list_size(MAX_HEADER_BYTES);
    Ok(http2.serve_connection(stream, service).await?)
}

/// A channel that carries nothing until the server has proved to be the node controller of the token's cluster.
pub fn channel(address: &str, token: &Token) -> Result<Channel> {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(KnownByHash(token.ca_hash)))
        .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".to_vec()];
    let name = crate::Service::NodeController.identity().server_name().context("the node controller has no name")?;
    client::tls_channel(Arc::new(config), &name, &[address.to_owned()])
}

/// Why the server is not to be trusted, if that is what made a call on a [`channel`] fail.
pub fn distrust(failure: &str) -> Option<&'static str> {
    [WRONG_AUTHORITY, NO_AUTHORITY].into_iter().find(|reason| failure.contains(reason))
}

/// Finds the authority among the certificates that the server shows, and then verifies as usual.
#[derive(Debug)]
struct KnownByHash([u8; 32]);

impl ServerCertVerifier for KnownByHash {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let authority = others.iter().find(|certificate| sha256(certificate) == self.0);
        let missing = || Error::General(if others.is_empty() { NO_AUTHORITY } else { WRONG_AUTHORITY }.into());
        let mut roots = RootCertStore::empty();
        roots.add(authority.ok_or_else(missing)?.clone())?;
        let usual = WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider()).build();
        usual.map_err(|error| Error::General(error.to_string()))?.verify_server_cert(own, &[], name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &provider().signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &provider().signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
