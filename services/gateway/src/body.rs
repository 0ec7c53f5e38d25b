//! Reads request bodies within limits of size and time, and turns each encoding into JSON.

use std::fmt::Display;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Body;
use muster_objects::{ApiError, Reason};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::negotiate::media_type;
use crate::share::{Pool, Share};
use crate::yaml;

pub const JSON: &str = "application/json";
pub const YAML: &str = "application/yaml";
pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

/// As kube-apiserver. It fits one gRPC message.
pub const MAX_BYTES: usize = 3 * 1024 * 1024;
/// Of all requests under way.
const MAX_TOTAL_BYTES: usize = 64 * 1024 * 1024;
/// The sender of more than this may see a reset instead of the refusal.
const MAX_DISCARDED_BYTES: usize = 256 * 1024 * 1024;
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// Short, since anyone can send such a body.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);
/// A larger YAML or protobuf body takes long enough to convert that other requests would notice.
const MAX_INLINE_CONVERSION_BYTES: usize = 64 * 1024;

pub trait RequestBody: Body<Data = Bytes, Error: Display> {}

impl<B: Body<Data = Bytes, Error: Display>> RequestBody for B {}

/// The memory that request bodies may take.
pub fn budget() -> Pool {
    Pool::new("bytes of request bodies under way", MAX_TOTAL_BYTES / 2, MAX_TOTAL_BYTES)
}

/// The whole body, which counts against the budget until the share is dropped.
pub async fn read(body: impl RequestBody, share: Share) -> Result<(Bytes, Share), ApiError> {
    let mut body = pin!(body);
    let is_too_large = body.size_hint().lower() > MAX_BYTES as u64;
    let mut outcome = if is_too_large { Err(too_large()) } else { Ok((Vec::new(), share)) };
    // A refused body is still read, and thrown away, so that its sender gets to hear the refusal.
    let reading = async {
        let mut received = 0;
        while received <= MAX_DISCARDED_BYTES
            && let Some(frame) = body.frame().await
        {
            let frame = frame.map_err(|error| ApiError::bad_request(format_args!("cannot read the body: {error}")))?;
            let Some(data) = frame.data_ref() else { continue };
            received += data.len();
            if let Ok((bytes, share)) = &mut outcome {
                match if received > MAX_BYTES { Err(too_large()) } else { share.grow(data.len()) } {
                    Ok(()) => bytes.extend_from_slice(data),
                    Err(refusal) => outcome = Err(refusal),
                }
            }
        }
        Ok(())
    };
    let late = |_| Err(ApiError::new(Reason::Timeout, format_args!("the body took over {READ_TIMEOUT:?} to arrive")));
    let ended = timeout(READ_TIMEOUT, reading).await.unwrap_or_else(late);
    let (bytes, share) = outcome?;
    ended.map(|()| (bytes.into(), share))
}

/// Lets the sender finish, so that it hears an answer that needs no body, and not a reset. Nothing is kept.
pub async fn discard(body: impl RequestBody) {
    let (mut body, mut received) = (pin!(body), 0);
    let reading = async {
        while received <= MAX_BYTES
            && let Some(Ok(frame)) = body.frame().await
        {
            received += frame.data_ref().map_or(0, Bytes::len);
        }
    };
    let _ = timeout(DISCARD_TIMEOUT, reading).await;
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
    let is_small = body.len() <= MAX_INLINE_CONVERSION_BYTES;
    let (convert, is_quick): (fn(&[u8]) -> _, _) = match media_type(content_type).as_str() {
        "" | JSON => return Ok(body),
        // Aliases make much of little.
        YAML => (yaml::to_json, is_small && !body.contains(&b'*')),
        PROTOBUF => (|body| Ok(muster_schema::protobuf_to_json(body)?.to_string().into_bytes()), is_small),
        other => return Err(unsupported(other, &[JSON, YAML, PROTOBUF])),
    };
    let json = if is_quick { convert(&body) } else { in_turn(move || convert(&body)).await }?;
    if json.len() > MAX_BYTES { Err(too_large()) } else { Ok(json.into()) }
}

/// Runs a long conversion beside the requests, and one at a time, which bounds their memory.
pub async fn in_turn<T: Send + 'static>(
    convert: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    static TURN: Semaphore = Semaphore::const_new(1);
    let turn = TURN.acquire().await.map_err(ApiError::internal)?;
    let conversion = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        convert()
    });
    conversion.await.map_err(ApiError::internal)?
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures_util::stream;
    use http_body_util::{Full, StreamBody};
    use hyper::body::Frame;

    use super::*;

    async fn refusal(body: impl RequestBody, share: Share) -> Reason {
        read(body, share).await.err().unwrap().reason
    }

    fn sized(bytes: usize) -> Full<Bytes> {
        Full::new(vec![b' '; bytes].into())
    }

    #[tokio::test]
    async fn a_body_may_reach_the_limit_but_not_pass_it() {
        let share = || budget().share("a");
        assert_eq!(read(sized(MAX_BYTES), share()).await.unwrap().0.len(), MAX_BYTES);
        assert_eq!(refusal(sized(MAX_BYTES + 1), share()).await, Reason::RequestEntityTooLarge);
        let piece = Bytes::from(vec![0; 1 << 20]);
        let endless = stream::repeat_with(|| Ok::<_, Infallible>(Frame::data(piece.clone())));
        assert_eq!(refusal(StreamBody::new(endless), share()).await, Reason::RequestEntityTooLarge);
    }

    #[tokio::test]
    async fn bodies_share_a_budget_until_their_requests_end() {
        let budget = Pool::new("bytes", 10, 10);
        let first = read(sized(6), budget.share("a")).await.unwrap();
        assert_eq!(refusal(sized(6), budget.share("a")).await, Reason::TooManyRequests);
        drop(first);
        assert!(read(sized(6), budget.share("a")).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_that_never_ends_times_out() {
        let silent = StreamBody::new(stream::pending::<Result<Frame<Bytes>, Infallible>>());
        assert_eq!(refusal(silent, budget().share("a")).await, Reason::Timeout);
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
