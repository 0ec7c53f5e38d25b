//! HTTP responses: whole and streamed bodies, `Status` objects and warnings.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER, WARNING, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use muster_objects::error::shortened;
use muster_objects::{ApiError, Reason};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::body::JSON;

pub const TEXT: &str = "text/plain; charset=utf-8";

/// Together these keep a response's head within what proxies and client libraries take.
const MAX_WARNINGS: usize = 40;
const MAX_WARNING_BYTES: usize = 300;
/// A client that reads nothing for this long loses its stream, which frees what the store has sent for it.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

pub type Body = UnsyncBoxBody<Bytes, io::Error>;
pub type Response = http::Response<Body>;

fn response(code: StatusCode, content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = code;
    let headers =
        [(CONTENT_TYPE, content_type), (CACHE_CONTROL, "no-cache, private"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

pub fn whole(code: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    response(code, content_type, full(body))
}

pub fn full(body: impl Into<Bytes>) -> Body {
    Full::new(body.into()).map_err(|never| match never {}).boxed_unsync()
}

pub fn json(code: StatusCode, body: impl Into<Bytes>) -> Response {
    whole(code, JSON, body)
}

pub fn text(code: StatusCode, body: &'static str) -> Response {
    whole(code, TEXT, body)
}

/// Where the pieces of a streamed body go. `None` marks its proper end.
pub struct Sink(mpsc::Sender<Option<Bytes>>);

impl Sink {
    pub async fn send(&self, piece: impl Into<Bytes>) -> Result<(), ApiError> {
        let piece = piece.into();
        if piece.is_empty() { Ok(()) } else { self.deliver(Some(piece)).await }
    }

    async fn deliver(&self, piece: Option<Bytes>) -> Result<(), ApiError> {
        self.0.send_timeout(piece, STALL_TIMEOUT).await.map_err(|_| ApiError::unavailable("the client stopped reading"))
    }
}

/// A body that `produce` writes at the client's pace. It is dropped when the client leaves. If it fails, the response
/// is broken off, so that no client takes a part for the whole.
pub fn streamed<F>(content_type: &'static str, produce: impl FnOnce(Sink) -> F) -> Response
where
    F: Future<Output = Result<(), ApiError>> + Send + 'static,
{
    let (sender, mut pieces) = mpsc::channel(1);
    let (production, sink) = (produce(Sink(sender.clone())), Sink(sender));
    tokio::spawn(async move {
        let produced = tokio::select! {
            produced = production => produced,
            () = sink.0.closed() => return,
        };
        match produced {
            Ok(()) => drop(sink.deliver(None).await),
            Err(error) => tracing::debug!(?error, "a response was broken off"),
        }
    });
    let frames = stream::poll_fn(move |context| {
        pieces.poll_recv(context).map(|received| match received {
            Some(piece) => piece.map(|piece| Ok(Frame::data(piece))),
            None => Some(Err(io::Error::other("the response was broken off"))),
        })
    });
    response(StatusCode::OK, content_type, StreamBody::new(frames).boxed_unsync())
}

pub fn failure(error: &ApiError) -> Response {
    let code = StatusCode::from_u16(error.reason.http_code()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let mut response = json(code, status(error).to_string());
    // Clients repeat any request that gets this header, so it suits only one that certainly did nothing.
    if error.reason == Reason::TooManyRequests && error.is_transient() {
        response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}

/// The error as a Kubernetes `Status`.
pub fn status(error: &ApiError) -> Value {
    let reason = if error.reason == Reason::NotLeader { Reason::Conflict } else { error.reason };
    let mut details = details(&error.kind, &error.name);
    if !error.causes.is_empty() {
        details["causes"] = json!(error.causes);
    }
    json!({
        "apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure",
        "code": reason.http_code(), "reason": reason.as_str(), "message": error.message, "details": details,
    })
}

/// A `Status` for a write that leaves no object to show.
pub fn success(code: StatusCode, details: Value) -> Response {
    let status = json!({
        "apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Success",
        "code": code.as_u16(), "details": details,
    });
    json(code, status.to_string())
}

/// The `details` of a `Status`. `kind` is a kind, or a resource as the store names it.
pub fn details(kind: &str, name: &str) -> Value {
    let (kind, group) = kind.split_once('.').unwrap_or((kind, ""));
    [("kind", kind), ("group", group), ("name", name)].into_iter().filter(|(_, value)| !value.is_empty()).collect()
}

pub fn with_warnings(mut response: Response, warnings: Vec<String>) -> Response {
    for warning in warnings.into_iter().take(MAX_WARNINGS) {
        let text = shortened(warning, MAX_WARNING_BYTES).replace(char::is_control, " ");
        let quoted = text.replace('\\', r"\\").replace('"', "\\\"");
        if let Ok(value) = HeaderValue::try_from(format!("299 - \"{quoted}\"").into_bytes()) {
            response.headers_mut().append(WARNING, value);
        }
    }
    response
}

#[cfg(test)]
mod tests {
    use muster_objects::Cause;
    use tokio::sync::oneshot;

    use super::*;

    #[test]
    fn a_status_carries_the_code_the_subject_and_the_causes() {
        let invalid = status(&ApiError::invalid("Pod", "web", vec![Cause::required("spec.containers", "")]));
        assert_eq!((&invalid["code"], &invalid["reason"]), (&json!(422), &json!("Invalid")));
        assert_eq!(invalid["details"]["causes"][0]["field"], "spec.containers");
        let missing = status(&ApiError::not_found("deployments.apps", "web"));
        assert_eq!(missing["details"], json!({"kind": "deployments", "group": "apps", "name": "web"}));
    }

    #[test]
    fn a_users_text_stays_inside_its_warning() {
        let response = with_warnings(text(StatusCode::OK, ""), vec!["unknown field \"é\\\r\nX: y\"".into()]);
        assert_eq!(response.headers()[WARNING].as_bytes(), r#"299 - "unknown field \"é\\  X: y\"""#.as_bytes());
    }

    #[tokio::test]
    async fn a_stream_ends_properly_only_if_its_producer_succeeds() {
        let produce =
            |ending| streamed(TEXT, async move |sink| sink.send("part").await.and(ending)).into_body().collect();
        assert_eq!(produce(Ok(())).await.unwrap().to_bytes(), "part");
        assert!(produce(Err(ApiError::unavailable("gone"))).await.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn a_producer_is_dropped_when_its_client_leaves_or_stalls() {
        for leaves in [true, false] {
            let (held, dropped) = oneshot::channel::<()>();
            let response = streamed(TEXT, async move |sink| {
                let _held = held;
                loop {
                    if leaves { std::future::pending().await } else { sink.send("more").await? }
                }
            });
            let _unread = (!leaves).then_some(response);
            assert!(tokio::time::timeout(STALL_TIMEOUT * 2, dropped).await.is_ok());
        }
    }
}
