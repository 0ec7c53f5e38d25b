//! An HTTP or HTTPS probe. As in Kubernetes, it checks no certificate, and follows redirects only on the same host.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http::header::{ACCEPT, CONNECTION, HOST, LOCATION, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, Uri};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;

use super::dial;
use crate::pod::probe::Place;

/// Both are Kubernetes' limits.
const MAX_REDIRECTS: usize = 10;
const MAX_BODY_BYTES: usize = 10 << 10;

#[derive(Debug, PartialEq)]
struct Url {
    place: Place,
    is_tls: bool,
    path: String,
}

pub async fn get(place: &Place, is_tls: bool, path: &str, headers: &[(String, String)]) -> Result<()> {
    let mut url = Url { place: place.clone(), is_tls, path: path.into() };
    for _ in 0..=MAX_REDIRECTS {
        let answer = ask(&url, headers).await?;
        let code = answer.status().as_u16();
        ensure!((200..400).contains(&code), "HTTP probe failed with statuscode: {code}");
        let location = answer.headers().get(LOCATION).filter(|_| answer.status().is_redirection());
        match location.and_then(|location| url.follow(location.to_str().ok()?)) {
            Some(next) => url = next,
            None => return Ok(()),
        }
    }
    bail!("stopped after {MAX_REDIRECTS} redirects")
}

/// For a hook, to which any answer will do.
pub async fn call(place: &Place, is_tls: bool, path: &str, headers: &[(String, String)]) -> Result<()> {
    let mut headers = headers.to_vec();
    if !headers.iter().any(|(name, _)| USER_AGENT == name.as_str()) {
        headers.push((USER_AGENT.to_string(), "kube-lifecycle/1.34".into()));
    }
    ask(&Url { place: place.clone(), is_tls, path: path.into() }, &headers).await.map(drop)
}

impl Url {
    /// Unset for another host.
    fn follow(&self, location: &str) -> Option<Self> {
        if !location.contains("://") && !location.starts_with("//") {
            let folder = self.path.split('?').next()?.rsplit_once('/')?.0;
            let path = if location.starts_with('/') { location.into() } else { format!("{folder}/{location}") };
            return Some(Self { place: self.place.clone(), is_tls: self.is_tls, path });
        }
        let uri: Uri = location.parse().ok()?;
        let is_tls = uri.scheme_str()? == "https";
        let port = uri.port_u16().unwrap_or(if is_tls { 443 } else { 80 });
        let path = uri.path_and_query().map_or("/", |path| path.as_str()).into();
        (uri.host()? == self.place.host).then(|| Self { place: Place { port, ..self.place.clone() }, is_tls, path })
    }
}

async fn ask(url: &Url, own_headers: &[(String, String)]) -> Result<Response<()>> {
    let mut request = Request::get(url.path.replace(' ', "%20")).body(Empty::new()).context("invalid path")?;
    *request.headers_mut() = headers(&url.place, own_headers).context("invalid header")?;
    let stream = dial(&url.place).await?;
    if !url.is_tls {
        return exchange(stream, request).await;
    }
    let config = ClientConfig::builder_with_provider(provider().into())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyServer))
        .with_no_client_auth();
    let name = ServerName::try_from(url.place.host.clone())?;
    exchange(TlsConnector::from(Arc::new(config)).connect(name, stream).await?, request).await
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, and a probe has no secret to keep")]
pub fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn headers(place: &Place, own: &[(String, String)]) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (name, value) in own {
        headers.try_append(HeaderName::try_from(name)?, HeaderValue::try_from(value)?)?;
    }
    let host = place.to_string();
    for (name, value) in [(HOST, &*host), (USER_AGENT, "kube-probe/1.34"), (ACCEPT, "*/*"), (CONNECTION, "close")] {
        match headers.get(&name) {
            None => drop(headers.try_insert(name, value.try_into()?)?),
            // An empty value leaves the header out.
            Some(given) if given.is_empty() => drop(headers.remove(name)),
            Some(_) => {}
        }
    }
    Ok(headers)
}

async fn exchange(stream: impl AsyncRead + AsyncWrite + Unpin, request: Request<Empty<Bytes>>) -> Result<Response<()>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream)).await?;
    let answer = async {
        let (head, body) = sender.send_request(request).await?.into_parts();
        // Only the status counts, but servers complain of a client that leaves before the body.
        let _ = Limited::new(body, MAX_BODY_BYTES).collect().await;
        Ok(Response::from_parts(head, ()))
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

/// A pod's certificate does not name its address, and the probe sends nothing secret.
#[derive(Debug)]
struct AnyServer;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    use tokio::net::TcpListener;

    use super::*;

    /// Answers `/CODE` with that code, and redirects `/to?LOCATION` and `/loop`.
    async fn server() -> Place {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (mut stream, mut head) = (BufReader::new(stream), String::new());
                while stream.read_line(&mut head).await.unwrap() > 2 {}
                let (code, location) = match head.split(' ').nth(1).unwrap() {
                    "/loop" => ("302", "/loop"),
                    path => path.strip_prefix("/to?").map_or((&path[1..], ""), |location| ("302", location)),
                };
                let answer = format!("HTTP/1.1 {code} X\r\nLocation: {location}\r\nContent-Length: 0\r\n\r\n");
                stream.write_all(answer.as_bytes()).await.unwrap();
            }
        });
        Place { host: "127.0.0.1".into(), port }
    }

    #[tokio::test]
    async fn the_last_status_on_the_same_host_decides() {
        let place = server().await;
        let ask = async |path: &str| get(&place, false, path, &[]).await.map_err(|error| error.to_string());
        assert_eq!((ask("/204").await, ask("/to?200").await), (Ok(()), Ok(())));
        for path in ["/503", "/to?/503", &format!("/to?http://{place}/503")] {
            assert_eq!(ask(path).await.unwrap_err(), "HTTP probe failed with statuscode: 503");
        }
        assert!(ask("/loop").await.unwrap_err().contains("redirects"));
    }

    #[test]
    fn a_redirect_to_another_host_is_not_followed() {
        let url = Url { place: Place { host: "10.0.0.2".into(), port: 80 }, is_tls: false, path: "/a/b".into() };
        assert_eq!((url.follow("http://example.invalid/"), url.follow("//example.invalid/")), (None, None));
        assert_eq!(url.follow("https://10.0.0.2/c").map(|next| (next.is_tls, next.place.port)), Some((true, 443)));
    }

    #[test]
    fn a_probes_own_headers_replace_the_usual_ones() {
        let own = [("host".into(), "shop".into()), ("Accept".into(), String::new())];
        let found = headers(&Place { host: "10.0.0.2".into(), port: 80 }, &own).unwrap();
        assert!(found[HOST] == "shop" && !found.contains_key(ACCEPT) && found[USER_AGENT] == "kube-probe/1.34");
    }
}
