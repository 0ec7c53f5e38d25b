//! Requests and watches, with deadlines, and with every failure as an [`ApiError`].

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::{Bytes, BytesMut};
use futures_util::{Stream, stream};
use http::header::{ACCEPT, CONTENT_TYPE, WARNING};
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use muster_objects::{ApiError, Reason};
use serde_json::Value;

use crate::kubeconfig::Kubeconfig;
use crate::output::text;
use crate::transport::{Connection, Transport};

/// For a whole request, or for the start of a stream. A healthy server answers in milliseconds.
pub const DEADLINE: Duration = Duration::from_secs(30);
/// Room for a page of large objects.
const MAX_REPLY_BYTES: usize = 256 << 20;
/// An object is at most 3 MiB.
const MAX_EVENT_BYTES: usize = 16 << 20;

pub const JSON: &str = "application/json";
pub const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

/// A client of one cluster's Kubernetes API. Clones share a connection.
#[derive(Clone)]
pub struct Api {
    transport: Arc<Transport>,
    /// The namespace of the kubeconfig's context.
    pub(crate) namespace: Arc<str>,
}

pub struct Reply {
    pub body: Value,
    pub warnings: Vec<String>,
}

impl Api {
    /// Reads the file, and connects only at the first request.
    pub fn from_kubeconfig(path: &Path) -> anyhow::Result<Self> {
        let api = Kubeconfig::read(path).and_then(|config| {
            Ok(Self { transport: Transport::new(&config)?.into(), namespace: config.namespace.into() })
        });
        api.with_context(|| format!("cannot use the kubeconfig {}", path.display()))
    }

    /// `path` may hold a query. The body of a `PATCH` is a merge patch.
    pub async fn request(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value, ApiError> {
        Ok(self.exchange(method, path, JSON, body).await?.body)
    }

    /// The events of a watch, each with a `type` and an `object`. The query must hold `watch=true`.
    ///
    /// The stream ends when the server ends the watch, or after its first error. An `ERROR` event is such an error.
    pub async fn watch(
        &self,
        path_with_query: &str,
    ) -> Result<impl Stream<Item = Result<Value, ApiError>> + Unpin + use<>, ApiError> {
        let events = Events::open(self, path_with_query, JSON).await?;
        Ok(Box::pin(stream::try_unfold(events, |mut events| async {
            Ok(events.next().await?.map(|event| (event, events)))
        })))
    }

    pub(crate) async fn exchange(
        &self,
        method: Method,
        path: &str,
        accept: &str,
        body: Option<&Value>,
    ) -> Result<Reply, ApiError> {
        self.in_time(async {
            let (response, connection) = self.send(method, path, accept, body).await?;
            let headers = response.headers().get_all(WARNING).iter();
            let warnings = headers.map(|header| warning_text(&String::from_utf8_lossy(header.as_bytes()))).collect();
            let body = serde_json::from_slice(&self.read(response, connection).await?);
            Ok(Reply { body: body.map_err(not_json)?, warnings })
        })
        .await
    }

    /// The body of a successful `GET`, to be read as it arrives.
    pub(crate) async fn open(&self, path: &str, accept: &str) -> Result<Incoming, ApiError> {
        Ok(self.open_with_head(path, accept).await?.into_body())
    }

    pub(crate) async fn open_with_head(&self, path: &str, accept: &str) -> Result<Response<Incoming>, ApiError> {
        self.in_time(async { Ok(self.send(Method::GET, path, accept, None).await?.0) }).await
    }

    /// Of every gateway.
    pub(crate) fn url(&self) -> &str {
        &self.transport.url
    }

    /// Returns only a successful response.
    async fn send(
        &self,
        method: Method,
        path: &str,
        accept: &str,
        body: Option<&Value>,
    ) -> Result<(Response<Incoming>, Connection), ApiError> {
        let content_type = if method == Method::PATCH { "application/merge-patch+json" } else { JSON };
        let request = Request::builder().method(method).uri(path).header(ACCEPT, accept);
        let request = match body {
            Some(body) => request.header(CONTENT_TYPE, content_type).body(Full::from(body.to_string())),
            None => request.body(Full::default()),
        };
        let request =
            request.map_err(|error| ApiError::bad_request(format_args!("cannot make the request: {error}")))?;
        let (response, connection) = self.transport.send(request).await.map_err(|error| self.unreachable(error))?;
        if response.status().is_success() {
            return Ok((response, connection));
        }
        let code = response.status();
        let body = self.read(response, connection).await?;
        Err(match serde_json::from_slice::<Value>(&body) {
            Ok(status) if status["message"].is_string() => refusal(code.as_u16(), &status),
            _ => {
                let message = format!("the server answered {code}: {}", String::from_utf8_lossy(&body).trim());
                ApiError::new(reason_of_code(code.as_u16()), message)
            }
        })
    }

    async fn read(&self, response: Response<Incoming>, connection: Connection) -> Result<Bytes, ApiError> {
        let body = Limited::new(response.into_body(), MAX_REPLY_BYTES).collect().await;
        let body = body.map_err(|error| self.unreachable(anyhow::Error::from_boxed(error)))?;
        self.transport.keep(connection);
        Ok(body.to_bytes())
    }

    pub(crate) async fn in_time<T>(&self, call: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
        tokio::time::timeout(DEADLINE, call).await.unwrap_or_else(|_| {
            let message = format!("{} did not answer within {DEADLINE:?}", self.transport.url);
            Err(ApiError::new(Reason::Timeout, message))
        })
    }

    fn unreachable(&self, error: anyhow::Error) -> ApiError {
        ApiError::unavailable(format_args!("cannot reach {}: {error:#}", self.transport.url))
    }
}

/// The next piece of a streamed body.
pub async fn next_chunk(body: &mut Incoming) -> Result<Option<Bytes>, ApiError> {
    let frame = body.frame().await.transpose();
    let frame = frame.map_err(|_| ApiError::unavailable("the connection to the server broke"))?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

/// The body of a watch: one event a line.
pub struct Events {
    body: Incoming,
    buffer: BytesMut,
}

impl Events {
    pub async fn open(api: &Api, path: &str, accept: &str) -> Result<Self, ApiError> {
        Ok(Self { body: api.open(path, accept).await?, buffer: BytesMut::new() })
    }

    pub async fn next(&mut self) -> Result<Option<Value>, ApiError> {
        let mut searched = 0;
        let line = loop {
            if let Some(end) = self.buffer.iter().skip(searched).position(|byte| *byte == b'\n') {
                break self.buffer.split_to(searched + end + 1);
            }
            searched = self.buffer.len();
            if searched > MAX_EVENT_BYTES {
                return Err(ApiError::internal("the server sent an event that is larger than any object"));
            }
            match next_chunk(&mut self.body).await? {
                Some(chunk) => self.buffer.extend_from_slice(&chunk),
                None if self.buffer.is_empty() => return Ok(None),
                None => break self.buffer.split(),
            }
        };
        let event: Value = serde_json::from_slice(&line).map_err(not_json)?;
        if event["type"] == "ERROR" {
            let code = event["object"]["code"].as_u64().and_then(|code| code.try_into().ok());
            return Err(refusal(code.unwrap_or_default(), &event["object"]));
        }
        Ok(Some(event))
    }
}

fn not_json(error: serde_json::Error) -> ApiError {
    ApiError::internal(format_args!("the server's reply is not JSON: {error}"))
}

fn refusal(code: u16, status: &Value) -> ApiError {
    let reason = Reason::from_name(text(&status["reason"])).unwrap_or(reason_of_code(code));
    let details = &status["details"];
    let error = ApiError::new(reason, text(&status["message"])).about(text(&details["kind"]), text(&details["name"]));
    ApiError { causes: serde_json::from_value(details["causes"].clone()).unwrap_or_default(), ..error }
}

/// For a reply that names no reason, such as one from a proxy.
fn reason_of_code(code: u16) -> Reason {
    use Reason::*;
    let reasons = [
        BadRequest,
        Unauthorized,
        Forbidden,
        NotFound,
        Conflict,
        Expired,
        TooManyRequests,
        ServiceUnavailable,
        Timeout,
    ];
    reasons.into_iter().find(|reason| reason.http_code() == code).unwrap_or(InternalError)
}

/// The text of a header such as `299 - "a \"word\""`.
fn warning_text(header: &str) -> String {
    let quoted = header.find('"').map_or(header, |start| &header[start..]);
    serde_json::from_str(quoted).unwrap_or_else(|_| quoted.into())
}
