//! Metrics in Prometheus' text format.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result};
use http::{HeaderValue, Response, StatusCode, header};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use opentelemetry_prometheus::PrometheusExporter;
use prometheus::{Registry, TextEncoder};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

pub const PATH: &str = "/metrics";
const MAX_CONNECTIONS: usize = 16;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);
/// `accept` fails at once while descriptors are used up, so retrying at once would spin.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

static REGISTRY: LazyLock<Registry> = LazyLock::new(Registry::new);

pub fn reader() -> Result<PrometheusExporter> {
    Ok(opentelemetry_prometheus::exporter().with_registry(REGISTRY.clone()).scope_info_enabled(false).build()?)
}

/// The answer to `GET /metrics`.
pub fn page() -> Response<String> {
    match TextEncoder::new().encode_to_string(&REGISTRY.gather()) {
        Ok(text) => reply(StatusCode::OK, text),
        Err(error) => reply(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
    }
}

fn reply(status: StatusCode, text: String) -> Response<String> {
    let mut response = Response::new(text);
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(prometheus::TEXT_FORMAT));
    response
}

/// Serves the page without TLS, on the current runtime.
pub fn serve((host, port): &(String, u16)) -> Result<()> {
    let listener = std::net::TcpListener::bind((host.as_str(), *port)).and_then(|listener| {
        listener.set_nonblocking(true)?;
        TcpListener::from_std(listener)
    });
    let listener = listener.with_context(|| format!("cannot serve metrics on {host}:{port}"))?;
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    tokio::spawn(async move {
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            };
            let service = hyper::service::service_fn(async |request| {
                let found = request.uri().path() == PATH;
                Ok::<_, Infallible>(if found { page() } else { reply(StatusCode::NOT_FOUND, format!("try {PATH}\n")) })
            });
            let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
            tokio::spawn(async move { drop((tokio::time::timeout(SCRAPE_TIMEOUT, connection).await, place)) });
        }
    });
    Ok(())
}
