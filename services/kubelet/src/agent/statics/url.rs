//! Fetches the manifests at `--manifest-url`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http::header::HOST;
use http::{HeaderName, HeaderValue, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::MAX_MANIFEST_BYTES;
use crate::probes::provider;
use crate::support::blocking;

/// Kubernetes' limit.
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
/// Where Debian and Fedora keep the machine's authorities.
const AUTHORITY_FILES: [&str; 2] = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];

pub type Header = (HeaderName, HeaderValue);

pub fn parse_url(text: &str) -> Result<Uri, &'static str> {
    let url: Uri = text.parse().map_err(|_| "must be a URL")?;
    if !matches!(url.scheme_str(), Some("http" | "https")) || url.host().is_none_or(str::is_empty) {
        return Err("must start with http:// or https:// and a host");
    }
    let has_user = url.authority().is_some_and(|authority| authority.as_str().contains('@'));
    if has_user { Err("must hold no user or password: use --manifest-url-header") } else { Ok(url) }
}

pub fn parse_header(text: &str) -> Result<Header, &'static str> {
    let read = |(name, value): (&str, &str)| name.parse().ok().zip(value.trim().parse().ok());
    text.split_once(':').and_then(read).ok_or("must be NAME:VALUE")
}

pub async fn fetch(url: &Uri, headers: &[Header]) -> Result<Bytes> {
    let answer = timeout(FETCH_TIMEOUT, get(url, headers)).await.ok();
    answer.with_context(|| format!("no answer within {} seconds", FETCH_TIMEOUT.as_secs()))?
}

async fn get(url: &Uri, headers: &[Header]) -> Result<Bytes> {
    let (authority, is_tls) = (url.authority().context("it has no host")?, url.scheme_str() == Some("https"));
    let mut request = Request::get(url.path_and_query().map_or("/", |path| path.as_str())).body(Empty::new())?;
    request.headers_mut().extend(headers.iter().cloned());
    request.headers_mut().entry(HOST).or_insert(authority.as_str().try_into()?);
    let host = authority.host().trim_matches(['[', ']']);
    let stream = TcpStream::connect((host, url.port_u16().unwrap_or(if is_tls { 443 } else { 80 }))).await?;
    if !is_tls {
        return exchange(stream, request).await;
    }
    let config = ClientConfig::builder_with_provider(provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(blocking(authorities).await?)
        .with_no_client_auth();
    let name = ServerName::try_from(host.to_owned())?;
    exchange(TlsConnector::from(Arc::new(config)).connect(name, stream).await?, request).await
}

fn authorities() -> Result<RootCertStore> {
    let usual = || AUTHORITY_FILES.into_iter().find(|file| std::path::Path::new(file).exists()).map(Into::into);
    let file = std::env::var_os("SSL_CERT_FILE").or_else(usual).context("this machine lists no authorities")?;
    let certificates =
        CertificateDer::pem_file_iter(&file).map_err(|error| anyhow!("cannot read {file:?}: {error}"))?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates.flatten());
    Ok(roots)
}

async fn exchange(stream: impl AsyncRead + AsyncWrite + Unpin, request: Request<Empty<Bytes>>) -> Result<Bytes> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let answer = async {
        let answer = sender.send_request(request).await?;
        ensure!(answer.status() == StatusCode::OK, "the server answered {}", answer.status());
        let body = Limited::new(answer.into_body(), MAX_MANIFEST_BYTES).collect().await;
        Ok(body.map_err(|error| anyhow!("cannot read the answer: {error}"))?.to_bytes())
    };
    let driving = async {
        // Its failure reaches the request too.
        let _ = connection.await;
        std::future::pending().await
    };
    tokio::select! {
        answer = answer => answer,
        never = driving => never,
    }
}
