//! HTTPS connections to the server that a kubeconfig names.

use std::sync::{Arc, Mutex};

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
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

use crate::kubeconfig::Kubeconfig;

pub type Connection = http1::SendRequest<Full<Bytes>>;

pub struct Transport {
    pub url: String,
    host: String,
    port: u16,
    /// The URL's own path, where a proxy serves the API below one.
    prefix: String,
    server_name: ServerName<'static>,
    tls: TlsConnector,
    headers: HeaderMap,
    /// Commands send one request at a time, so one spare connection saves every handshake but the first.
    idle: Mutex<Option<Connection>>,
}

impl Transport {
    pub fn new(config: &Kubeconfig) -> anyhow::Result<Self> {
        let url = config.server.parse::<Uri>().ok().filter(|url| url.scheme_str() == Some("https"));
        let authority = url.as_ref().and_then(Uri::authority);
        let authority = authority.with_context(|| format!("the server {:?} is not an https:// URL", config.server))?;
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        let has_port = authority.as_str() != authority.host();
        let mut headers = HeaderMap::new();
        headers.insert(HOST, authority.as_str().parse()?);
        headers.insert(USER_AGENT, HeaderValue::from_static(concat!("muster/", env!("CARGO_PKG_VERSION"))));
        if let Some(token) = &config.token {
            headers.insert(AUTHORIZATION, format!("Bearer {token}").parse().context("its token is malformed")?);
        }
        Ok(Self {
            url: config.server.clone(),
            port: if has_port { authority.port_u16().context("its server's port is malformed")? } else { 443 },
            prefix: url.as_ref().map_or("", Uri::path).trim_end_matches('/').into(),
            server_name: config.server_name.clone().unwrap_or_else(|| host.clone()).try_into()?,
            host,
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
        let socket = TcpStream::connect((self.host.as_str(), self.port)).await;
        let socket = socket.map_err(|error| anyhow!("{error}. Is the cluster running?"))?;
        socket.set_nodelay(true)?;
        let handshake = self.tls.connect(self.server_name.clone(), socket).await;
        let stream = handshake.map_err(|error| anyhow!("{error}. Is the kubeconfig for this cluster?"))?;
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
