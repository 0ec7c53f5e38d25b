//! Splices a gRPC stream to the runtime's streaming server. What is spoken in it is between the client and the runtime.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use http::header::HOST;
use http::{Method, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use muster_objects::{ApiError, Key};
use muster_proto::v1::tunnel_opening::Destination;
use muster_proto::v1::tunnel_request::Content;
use muster_proto::v1::{Console, HttpHeader, TunnelRequest, TunnelResponse};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tonic::{Status, Streaming};

use crate::agent::Agent;
use crate::pod::spec::PodExt;
use crate::runtime::{Observed, State};

/// As much as the runtime writes at once.
const READ_BYTES: usize = 32 << 10;
const MAX_REFUSAL_BYTES: usize = 1000;

pub struct Opening {
    pub pod: Key,
    destination: Destination,
    headers: Vec<HttpHeader>,
}

impl Opening {
    pub fn read(first: Option<TunnelRequest>) -> Result<Self, ApiError> {
        let Some(Content::Opening(opening)) = first.and_then(|first| first.content) else {
            return Err(ApiError::bad_request("the first message must be an opening"));
        };
        match opening.destination.filter(|_| !opening.namespace.is_empty() && !opening.pod.is_empty()) {
            None => Err(ApiError::bad_request("namespace, pod and a destination are required")),
            // It would be an attachment, which is authorized apart.
            Some(Destination::Exec(console)) if console.command.is_empty() => {
                Err(ApiError::bad_request("you must specify at least one command for the container"))
            }
            Some(destination) => {
                Ok(Self { pod: Key::new(&opening.namespace, &opening.pod), destination, headers: opening.headers })
            }
        }
    }

    pub fn subresource(&self) -> &'static str {
        match self.destination {
            Destination::Exec(_) => "exec",
            Destination::Attach(_) => "attach",
            Destination::PortForward(_) => "portforward",
        }
    }
}

pub async fn open(
    agent: &Arc<Agent>,
    opening: Opening,
    requests: Streaming<TunnelRequest>,
) -> Result<BoxStream<'static, Result<TunnelResponse, Status>>, ApiError> {
    let (runtime, what) = (&agent.runtime, opening.subresource());
    let streams = runtime.streams().ok_or_else(|| {
        ApiError::bad_request(format_args!("this node (runtime: {}) does not support {what}", runtime.name()))
    })?;
    let failed = |error| ApiError::internal(format_args!("the container runtime refused the {what}: {error:#}"));
    let (uid, pod) = agent.pod(&opening.pod).await?;
    let seen = runtime.observe(&uid, Some(&pod)).await.map_err(failed)?;
    let url = match opening.destination {
        Destination::Exec(console) => streams.to_run(running(&pod, &seen, &console.container)?, console).await,
        Destination::Attach(console) => {
            let run = running(&pod, &seen, &console.container)?;
            streams.to_run(run, Console { command: Vec::new(), ..console }).await
        }
        Destination::PortForward(forwarded) => {
            let stopped = || ApiError::bad_request(format_args!("pod {} is not running", pod.name()));
            streams.to_ports(&seen.ready_sandbox().ok_or_else(stopped)?.id, forwarded.ports).await
        }
    };
    let (headers, connection) = upgrade(&url.map_err(failed)?, opening.headers).await.map_err(failed)?;
    Ok(stream::iter([Ok(TunnelResponse { headers, data: Bytes::new() })]).chain(splice(connection, requests)).boxed())
}

/// The ID of the container's present run.
fn running<'a>(pod: &Pod, seen: &'a Observed, container: &str) -> Result<&'a str, ApiError> {
    let (name, pod_name) = (super::container_name(pod, container)?, pod.name());
    match seen.runs.iter().find(|run| run.container == name && run.state == State::Running) {
        Some(run) => Ok(&run.id),
        None if pod.containers().any(|(_, each)| each.name == name) => {
            Err(ApiError::bad_request(format_args!("container {name:?} in pod {pod_name:?} is not running")))
        }
        None => Err(ApiError::bad_request(format_args!("container {name:?} is not valid for pod {pod_name}"))),
    }
}

async fn upgrade(url: &str, headers: Vec<HttpHeader>) -> Result<(Vec<HttpHeader>, Upgraded)> {
    let url: Uri = url.parse().context("its streaming URL is malformed")?;
    ensure!(url.scheme_str() == Some("http"), "its streaming server does not speak plain HTTP");
    let address = url.authority().context("its streaming URL has no address")?.as_str();
    let is_websocket = headers.iter().any(|header| header.name == "sec-websocket-key");
    let method = if is_websocket { Method::GET } else { Method::POST };
    let request = Request::builder().method(method).uri(url.path()).header(HOST, address);
    let request = headers.into_iter().fold(request, |request, header| request.header(header.name, header.value));

    let socket = TcpStream::connect(address).await.with_context(|| format!("cannot connect to {address}"))?;
    socket.set_nodelay(true)?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
    // It ends at the upgrade, or when `sender` is dropped.
    tokio::spawn(connection.with_upgrades());
    let answer = sender.send_request(request.body(Empty::<Bytes>::new())?).await?;
    let status = answer.status();
    if status != StatusCode::SWITCHING_PROTOCOLS {
        let body = Limited::new(answer.into_body(), MAX_REFUSAL_BYTES).collect().await;
        bail!("{status} {}", String::from_utf8_lossy(&body.map(|body| body.to_bytes()).unwrap_or_default()).trim());
    }
    let headers = (answer.headers().iter())
        .filter_map(|(name, value)| Some(HttpHeader { name: name.to_string(), value: value.to_str().ok()?.into() }));
    Ok((headers.collect(), hyper::upgrade::on(answer).await?))
}

/// Dropping the stream closes the connection.
fn splice(
    connection: Upgraded,
    mut requests: Streaming<TunnelRequest>,
) -> BoxStream<'static, Result<TunnelResponse, Status>> {
    let (from_runtime, mut to_runtime) = tokio::io::split(TokioIo::new(connection));
    let mut upload = JoinSet::new();
    upload.spawn(async move {
        while let Ok(Some(TunnelRequest { content: Some(Content::Data(data)) })) = requests.message().await {
            to_runtime.write_all(&data).await?;
        }
        to_runtime.shutdown().await
    });
    let download = stream::unfold((from_runtime, upload), async |(mut from_runtime, upload)| {
        let mut data = BytesMut::with_capacity(READ_BYTES);
        // The protocol inside tells the client whether the end was a proper one.
        from_runtime.read_buf(&mut data).await.ok().filter(|length| *length > 0)?;
        Some((Ok(TunnelResponse { headers: Vec::new(), data: data.freeze() }), (from_runtime, upload)))
    });
    download.boxed()
}
