//! HTTPS connections to the gateways that a kubeconfig names.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use futures_util::future::select_ok;
use http::header::{AUTHORIZATION, HOST, USER_AGENT};
use http::{HeaderMap, HeaderValue, Request, Response, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::kubeconfig::Kubeconfig;

pub type Connection = http1::SendRequest<Full<Bytes>>;

/// How long each gateway is ahead of the next. A dead machine refuses nothing, so waiting for it would take minutes.
const HEAD_START: Duration = Duration::from_millis(300);

pub struct Transport {
    /// Of every gateway, for messages.
    pub url: String,
    gateways: Vec<Gateway>,
    /// The URL's own path, where a proxy serves the API below one.
    prefix: String,
    tls: TlsConnector,
    headers: HeaderMap,
    /// Commands send one request at a time, so one spare connection saves every handshake but the first.
    idle: Mutex<Option<Connection>>,
}

struct Gateway {
    url: Uri,
    host: String,
    port: u16,
    server_name: ServerName<'static>,
}

impl Gateway {
    fn parse(text: &str, server_name: Option<&String>) -> anyhow::Result<Self> {
        let not_https = || format!("the server {text:?} is not an https:// URL");
        let url = text.parse::<Uri>().ok().filter(|url| url.scheme_str() == Some("https")).with_context(not_https)?;
        let authority = url.authority().with_context(not_https)?;
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        let has_port = authority.as_str() != authority.host();
        Ok(Self {
            port: if has_port { authority.port_u16().context("its server's port is malformed")? } else { 443 },
            server_name: server_name.unwrap_or(&host).clone().try_into()?,
            host,
            url,
        })
    }

    async fn handshake(&self, tls: &TlsConnector) -> anyhow::Result<TlsStream<TcpStream>> {
        let socket = TcpStream::connect((self.host.as_str(), self.port)).await;
        let socket = socket.map_err(|error| anyhow!("{error}. Is the cluster running?"))?;
        socket.set_nodelay(true)?;
        let stream = tls.connect(self.server_name.clone(), socket).await;
        stream.map_err(|error| anyhow!("{error}. Is the kubeconfig for this cluster?"))
    }
}

impl Transport {
    pub fn new(config: &Kubeconfig) -> anyhow::Result<Self> {
        let parse = |url: &String| Gateway::parse(url, config.server_name.as_ref());
        let first = parse(&config.server)?;
        let mut headers = HeaderMap::new();
        headers.insert(HOST, first.url.authority().map_or("", |authority| authority.as_str()).parse()?);
        headers.insert(USER_AGENT, HeaderValue::from_static(concat!("muster/", env!("CARGO_PKG_VERSION"))));
        if let Some(token) = &config.token {
            headers.insert(AUTHORIZATION, format!("Bearer {token}").parse().context("its token is malformed")?);
        }
        Ok(Self {
            url: config.failover.iter().fold(config.server.clone(), |urls, next| urls + " or " + next),
            prefix: first.url.path().trim_end_matches('/').into(),
            gateways: [Ok(first)].into_iter().chain(config.failover.iter().map(parse)).collect::<Result<_, _>>()?,
            tls: Arc::new(tls_config(config)?).into(),
            headers,
            idle: Mutex::default(),
        })
    }

    /// Sends a request. Hand the connection to [`Self::keep`] once the whole reply is read.
    pub async fn send(&self, mut request: Request<Full<Bytes>>) -> anyhow::Result<(Response<Incoming>, Connection)> {
        *request.uri_mut() = format!("{}{}", self.prefix, request.uri()).parse()?;
        request.headers_mut().extend(self.headers.clone());
        let idle = self.idle.lock().ok().and_then(|mut idle| idle.take());
        if let Some(mut connection) = idle
            && connection.ready().await.is_ok()
        {
            match connection.try_send_request(request).await {
                Ok(response) => return Ok((response, connection)),
                // Only a request that never left can safely be sent again.
                Err(mut error) => request = error.take_message().ok_or_else(|| error.into_error())?,
            }
        }
        let mut connection = self.connect().await?;
        Ok((connection.send_request(request).await?, connection))
    }

    pub fn keep(&self, connection: Connection) {
        if let Ok(mut idle) = self.idle.lock() {
            *idle = Some(connection);
        }
    }

    async fn connect(&self) -> anyhow::Result<Connection> {
        let attempts = self.gateways.iter().zip(0..).map(|(gateway, place)| {
            Box::pin(async move {
                if place > 0 {
                    tokio::time::sleep(HEAD_START * place).await;
                }
                gateway.handshake(&self.tls).await
            })
        });
        let (stream, _) = select_ok(attempts).await?;
        let (connection, driver) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(driver);
        Ok(connection)
    }
}

fn tls_config(config: &Kubeconfig) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&config.ca_pem).flatten());
    ensure!(!roots.is_empty(), "its certificate-authority holds no certificate");
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but it builds with a C compiler alone")]
    let provider = rustls::crypto::ring::default_provider();
    let builder = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    let builder = builder.with_root_certificates(roots);
    let Some((cert, key)) = &config.cert_and_key_pem else { return Ok(builder.with_no_client_auth()) };
    let chain = CertificateDer::pem_slice_iter(cert).collect::<Result<_, _>>().context("in its client-certificate")?;
    let key = PrivateKeyDer::from_pem_slice(key).context("in its client-key")?;
    builder.with_client_auth_cert(chain, key).context("its client-certificate and client-key cannot be used")
}
