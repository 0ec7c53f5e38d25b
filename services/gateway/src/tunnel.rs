//! A pod's `exec`, `attach` and `portforward` routes. The gateway takes the HTTP upgrade, and carries the connection's
//! bytes to the pod's kubelet without reading them.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::{StreamExt, stream};
use http::header::{SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use muster_control::Store;
use muster_objects::{ApiError, Reason};
use muster_proto::v1::tunnel_opening::Destination;
use muster_proto::v1::tunnel_request::Content;
use muster_proto::v1::{Console, ForwardedPorts, HttpHeader, TunnelOpening, TunnelRequest, TunnelResponse};
use muster_rpc::Credentials;
use muster_rpc::status::from_status;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;
use tonic::Streaming;

use crate::catalog::Part;
use crate::kubelets::Kubelet;
use crate::query::Query;
use crate::reply::{self, Response};
use crate::route::Address;

/// An upgraded connection no longer counts among the server's own, and holds another to a kubelet.
const MAX_TUNNELS: usize = 1000;
/// Twice what one TLS record holds.
const READ_BYTES: usize = 32 << 10;
/// Once either side has closed, the other has this long to follow. To close first could reset the connection, and
/// lose the last output.
const CLOSING_TIME: Duration = Duration::from_secs(10);
/// Nothing else passes between a client and a node, in either direction: above all, no credentials.
const UPGRADE_HEADERS: [&str; 7] = [
    "connection",
    "upgrade",
    "x-stream-protocol-version",
    "sec-websocket-accept",
    "sec-websocket-key",
    "sec-websocket-protocol",
    "sec-websocket-version",
];
/// Not every runtime speaks it. kubectl offers no other, and after a refusal turns to SPDY at once, so it is refused
/// here without troubling the node.
const NEWEST_PROTOCOL: &str = "v5.channel.k8s.io";

pub struct Tunnels(Arc<Semaphore>);

impl Default for Tunnels {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_TUNNELS)))
    }
}

impl Tunnels {
    /// The caller has been authorized. `store` has the gateway's own identity.
    pub async fn open(
        &self,
        store: &Store,
        credentials: &Credentials,
        address: &Address,
        query: &Query<'_>,
        head: &Parts,
    ) -> Result<Response, ApiError> {
        let upgrade = head.extensions.get::<OnUpgrade>().filter(|_| head.headers.contains_key(UPGRADE)).cloned();
        let upgrade = upgrade.ok_or_else(|| ApiError::bad_request("Upgrade request required"))?;
        let opening = TunnelOpening {
            namespace: address.namespace.clone(),
            pod: address.name.clone(),
            headers: offer(&head.headers)?,
            destination: Some(destination(address.part, query)?),
        };
        let full = |_| ApiError::new(Reason::TooManyRequests, format_args!("{MAX_TUNNELS} streams to pods are open"));
        let place = self.0.clone().try_acquire_owned().map_err(full)?;
        let unplaced = || ApiError::bad_request(format_args!("pod {} does not have a host assigned", address.name));
        let mut kubelet = Kubelet::of(address.target(), store, credentials).await?.ok_or_else(unplaced)?;

        let (to_kubelet, mut outgoing) = mpsc::channel(1);
        let contents = stream::iter([Content::Opening(opening)])
            .chain(stream::poll_fn(move |context| outgoing.poll_recv(context)));
        let call = kubelet.client.tunnel(contents.map(request)).await;
        let mut from_kubelet = call.map_err(|status| kubelet.failure(status))?.into_inner();
        let accepted = from_kubelet.message().await.map_err(from_status)?;
        let accepted = accepted.ok_or_else(|| ApiError::internal("the kubelet closed the stream"))?;
        tokio::spawn(async move {
            if let Err(error) = carry(upgrade, to_kubelet, from_kubelet).await {
                tracing::debug!(%error, "a stream to a pod broke");
            }
            drop(place);
        });
        Ok(switch(accepted.headers))
    }
}

fn request(content: Content) -> TunnelRequest {
    TunnelRequest { content: Some(content) }
}

fn destination(part: Option<Part>, query: &Query) -> Result<Destination, ApiError> {
    if part == Some(Part::PortForward) {
        let port = |text: &str| {
            let port = text.parse::<std::num::NonZeroU16>().map(|port| port.get().into());
            port.map_err(|_| ApiError::bad_request(format_args!("ports holds {text:?}, which is no port")))
        };
        let ports = query.all("ports").flat_map(|list| list.split(',')).map(port).collect::<Result<_, _>>()?;
        return Ok(Destination::PortForward(ForwardedPorts { ports }));
    }
    let [stdin, stdout, stderr, tty] = ["stdin", "stdout", "stderr", "tty"].map(|name| query.flag(name));
    if !(stdin || stdout || stderr) {
        return Err(ApiError::bad_request("you must specify at least 1 of stdin, stdout, stderr"));
    }
    let (container, command) =
        (query.get("container").unwrap_or_default().into(), query.all("command").map(Into::into).collect());
    let console = Console { container, command, stdin, stdout, stderr, tty };
    Ok(if part == Some(Part::Exec) { Destination::Exec(console) } else { Destination::Attach(console) })
}

/// The client's headers for the runtime.
fn offer(headers: &HeaderMap) -> Result<Vec<HttpHeader>, ApiError> {
    let values = |name| headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    let header = |name: &str, value: &str| HttpHeader { name: name.into(), value: value.into() };
    let plain = UPGRADE_HEADERS.into_iter().filter(|name| *name != SEC_WEBSOCKET_PROTOCOL);
    let mut offer: Vec<_> = plain.flat_map(|name| values(name).map(move |value| header(name, value))).collect();
    if headers.contains_key(SEC_WEBSOCKET_PROTOCOL) {
        let protocols = values("sec-websocket-protocol").flat_map(|list| list.split(',')).map(str::trim);
        let known: Vec<_> =
            protocols.filter(|name| name.ends_with("channel.k8s.io") && *name != NEWEST_PROTOCOL).collect();
        if known.is_empty() {
            return Err(ApiError::bad_request("use SPDY, or a WebSocket protocol up to v4.channel.k8s.io"));
        }
        offer.push(header(SEC_WEBSOCKET_PROTOCOL.as_str(), &known.join(", ")));
    }
    Ok(offer)
}

fn switch(accepted: Vec<HttpHeader>) -> Response {
    let mut response = reply::text(StatusCode::SWITCHING_PROTOCOLS, "");
    response.headers_mut().clear();
    for HttpHeader { name, value } in accepted {
        if let Some((name, value)) =
            UPGRADE_HEADERS.iter().find(|known| **known == name).zip(HeaderValue::try_from(value).ok())
        {
            response.headers_mut().insert(HeaderName::from_static(name), value);
        }
    }
    response
}

async fn carry(
    upgrade: OnUpgrade,
    to_kubelet: mpsc::Sender<Content>,
    mut from_kubelet: Streaming<TunnelResponse>,
) -> anyhow::Result<()> {
    let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(upgrade.await?));
    let mut upload = std::pin::pin!(async move {
        loop {
            let mut data = BytesMut::with_capacity(READ_BYTES);
            if from_client.read_buf(&mut data).await? == 0 {
                return anyhow::Ok(());
            }
            // Input for a command that has ended is read and dropped.
            let _ = to_kubelet.send(Content::Data(data.freeze())).await;
        }
    });
    let mut download = std::pin::pin!(async move {
        while let Some(piece) = from_kubelet.message().await? {
            to_client.write_all(&piece.data).await?;
            to_client.flush().await?;
        }
        anyhow::Ok(to_client.shutdown().await?)
    });
    tokio::select! {
        ended = &mut upload => timeout(CLOSING_TIME, async { ended?; download.await }).await?,
        ended = &mut download => timeout(CLOSING_TIME, async { ended?; upload.await }).await?,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offered(headers: &[(&'static str, &'static str)]) -> Result<Vec<String>, ApiError> {
        let headers =
            headers.iter().map(|(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value)));
        Ok(offer(&headers.collect())?.into_iter().map(|header| format!("{}: {}", header.name, header.value)).collect())
    }

    #[test]
    fn only_the_upgrade_is_passed_on() {
        let version = "x-stream-protocol-version";
        let found =
            offered(&[("authorization", "Bearer x"), ("upgrade", "SPDY/3.1"), (version, "v4"), (version, "v3")]);
        assert_eq!(
            found.unwrap(),
            ["upgrade: SPDY/3.1", "x-stream-protocol-version: v4", "x-stream-protocol-version: v3"]
        );
    }

    #[test]
    fn a_websocket_needs_a_protocol_that_every_runtime_speaks() {
        let with = |protocols| offered(&[("sec-websocket-protocol", protocols)]);
        assert_eq!(with("v5.channel.k8s.io").unwrap_err().reason, Reason::BadRequest);
        assert_eq!(with("SPDY/3.1+portforward.k8s.io").unwrap_err().reason, Reason::BadRequest);
        let mixed = "v5.channel.k8s.io, base64url.bearer.authorization.k8s.io.eA, v4.channel.k8s.io";
        assert_eq!(with(mixed).unwrap(), ["sec-websocket-protocol: v4.channel.k8s.io"]);
    }

    #[test]
    fn a_command_keeps_its_words_and_bad_options_are_refused() {
        let read = |part, query| destination(Some(part), &Query::parse(Some(query)));
        let expected = Console { command: vec!["a b".into(), String::new()], stdout: true, ..Console::default() };
        assert_eq!(read(Part::Exec, "command=a+b&command=&stdout=true"), Ok(Destination::Exec(expected)));
        assert!(read(Part::Attach, "tty=true").is_err() && read(Part::PortForward, "ports=80,0").is_err());
    }
}
