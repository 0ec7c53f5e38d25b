//! Reads request bodies within limits of size and time, and turns each encoding into JSON.

use std::fmt::Display;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Body;
use muster_objects::{ApiError, Reason};
use serde_json::Value;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::negotiate::media_type;

pub const JSON: &str = "application/json";
pub const YAML: &str = "application/yaml";
pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

/// As kube-apiserver. It fits one gRPC message.
const MAX_BYTES: usize = 3 * 1024 * 1024;
/// Of all requests under way.
const MAX_TOTAL_BYTES: usize = 64 * 1024 * 1024;
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// A larger YAML or protobuf body takes long enough to convert that other requests would notice.
const MAX_INLINE_CONVERSION_BYTES: usize = 64 * 1024;

pub trait RequestBody: Body<Data = Bytes, Error: Display> {}

impl<B: Body<Data = Bytes, Error: Display>> RequestBody for B {}

/// The memory that request bodies may take.
pub struct Budget(Semaphore);

impl Default for Budget {
    fn default() -> Self {
        Self(Semaphore::new(MAX_TOTAL_BYTES))
    }
}

impl Budget {
    /// The whole body, which counts against the budget until the permit is dropped.
    pub async fn read(&self, body: impl RequestBody) -> Result<(Bytes, SemaphorePermit<'_>), ApiError> {
        let mut body = pin!(body);
        let mut outcome = self.reserve(0).map(|permit| (Vec::new(), permit));
        // A refused body is still read to its end, and thrown away, so that its sender gets to hear the refusal.
        let reading = async {
            while let Some(frame) = body.frame().await {
                let frame =
                    frame.map_err(|error| ApiError::bad_request(format_args!("cannot read the body: {error}")))?;
                if let (Ok((bytes, permit)), Some(data)) = (&mut outcome, frame.data_ref()) {
                    let more =
                        if bytes.len() + data.len() > MAX_BYTES { Err(too_large()) } else { self.reserve(data.len()) };
                    match more {
                        Ok(more) => {
                            permit.merge(more);
                            bytes.extend_from_slice(data);
                        }
                        Err(refusal) => outcome = Err(refusal),
                    }
                }
            }
            Ok(())
        };
        let late =
            |_| Err(ApiError::new(Reason::Timeout, format_args!("the body took over {READ_TIMEOUT:?} to arrive")));
        let ended = timeout(READ_TIMEOUT, reading).await.unwrap_or_else(late);
        let (bytes, permit) = outcome?;
        ended.map(|()| (bytes.into(), permit))
    }

    fn reserve(&self, bytes: usize) -> Result<SemaphorePermit<'_>, ApiError> {
        let permit = u32::try_from(bytes).ok().and_then(|bytes| self.0.try_acquire_many(bytes).ok());
        permit.ok_or_else(|| ApiError::new(Reason::TooManyRequests, "too many large requests are under way"))
    }
}

fn too_large() -> ApiError {
    ApiError::new(Reason::RequestEntityTooLarge, format_args!("the body is larger than {MAX_BYTES} bytes"))
}

pub fn unsupported(media_type: &str, supported: &[&str]) -> ApiError {
    let message = format!("the Content-Type {media_type:?} is not supported here: use {}", supported.join(", or "));
    ApiError::new(Reason::UnsupportedMediaType, message)
}

/// A JSON body passes through unread: the store has to parse it anyway.
pub async fn to_json(content_type: &str, body: Bytes) -> Result<Bytes, ApiError> {
    let convert: fn(&[u8]) -> Result<Value, ApiError> = match media_type(content_type).as_str() {
        "" | JSON => return Ok(body),
        YAML => from_yaml,
        PROTOBUF => muster_schema::protobuf_to_json,
        other => return Err(unsupported(other, &[JSON, YAML, PROTOBUF])),
    };
    let is_small = body.len() <= MAX_INLINE_CONVERSION_BYTES;
    let conversion = move || convert(&body).map(|value| value.to_string());
    let json = if is_small {
        conversion()
    } else {
        tokio::task::spawn_blocking(conversion).await.map_err(ApiError::internal)?
    }?;
    if json.len() > MAX_BYTES { Err(too_large()) } else { Ok(json.into()) }
}

fn from_yaml(body: &[u8]) -> Result<Value, ApiError> {
    // Manifests write file modes as `0644`.
    let options = serde_saphyr::options! { legacy_octal_numbers: true, with_snippet: false };
    serde_saphyr::from_slice_with_options(body, options)
        .map_err(|error| ApiError::bad_request(format_args!("the body is not valid YAML: {error}")))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures_util::stream;
    use http_body_util::{Full, StreamBody};
    use hyper::body::Frame;

    use super::*;

    fn sized(bytes: usize) -> Full<Bytes> {
        Full::new(vec![b' '; bytes].into())
    }

    #[tokio::test]
    async fn a_body_may_reach_the_limit_but_not_pass_it() {
        let budget = Budget::default();
        assert_eq!(budget.read(sized(MAX_BYTES)).await.unwrap().0.len(), MAX_BYTES);
        assert_eq!(budget.read(sized(MAX_BYTES + 1)).await.unwrap_err().reason, Reason::RequestEntityTooLarge);
    }

    #[tokio::test]
    async fn bodies_share_a_budget_until_their_requests_end() {
        let budget = Budget(Semaphore::new(10));
        let first = budget.read(sized(6)).await.unwrap();
        assert_eq!(budget.read(sized(6)).await.unwrap_err().reason, Reason::TooManyRequests);
        drop(first);
        assert!(budget.read(sized(6)).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_that_never_ends_times_out() {
        let silent = StreamBody::new(stream::pending::<Result<Frame<Bytes>, Infallible>>());
        assert_eq!(Budget::default().read(silent).await.unwrap_err().reason, Reason::Timeout);
    }

    #[tokio::test]
    async fn yaml_becomes_json_with_octal_modes() {
        let json = to_json("application/YAML; charset=utf-8", "mode: 0644\nname: '1'\n".into()).await.unwrap();
        assert_eq!(json, r#"{"mode":420,"name":"1"}"#);
    }

    #[tokio::test]
    async fn bad_encodings_are_refused() {
        let reason =
            async |content_type, body: &'static str| to_json(content_type, body.into()).await.unwrap_err().reason;
        assert_eq!(reason(YAML, "a: [").await, Reason::BadRequest);
        assert_eq!(reason(PROTOBUF, "{}").await, Reason::BadRequest);
        assert_eq!(reason("text/plain", "{}").await, Reason::UnsupportedMediaType);
    }
}
