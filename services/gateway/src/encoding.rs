//! The last steps of a JSON reply: YAML for a client that prefers it, and gzip for a large one.

use std::io::{self, Write};

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use futures_util::stream;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, VARY};
use http::{HeaderValue, Response as Head};
use http_body_util::{BodyExt, LengthLimitError, Limited, StreamBody};
use hyper::body::{Body as _, Frame};
use muster_objects::ApiError;

use crate::body::{self, YAML};
use crate::negotiate::accepts_gzip;
use crate::reply::{self, Body, Response};
use crate::yaml;

/// As kube-apiserver. A smaller reply is not worth the time.
const MIN_GZIP_BYTES: u64 = 128 * 1024;
/// Other requests get a turn after this much.
const SLICE_BYTES: usize = 64 * 1024;

/// Marks a streamed reply that is one large document. Any other stream must reach its client piece by piece.
#[derive(Clone)]
pub struct LargeDocument;

pub async fn as_yaml(response: Response) -> Result<Response, ApiError> {
    let (mut head, json) = response.into_parts();
    let json = Limited::new(json, yaml::MAX_REPLY_BYTES).collect().await.map_err(|error| {
        if error.is::<LengthLimitError>() { yaml::reply_too_large() } else { ApiError::unavailable(error) }
    })?;
    let text = body::in_turn(move || yaml::from_json(&json.to_bytes())).await?;
    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static(YAML));
    Ok(Head::from_parts(head, reply::full(text)))
}

pub fn compressed_if_worthwhile(mut response: Response, accept_encoding: &str) -> Response {
    let is_large =
        response.body().size_hint().lower() >= MIN_GZIP_BYTES || response.extensions().get::<LargeDocument>().is_some();
    if !is_large || !accepts_gzip(accept_encoding) {
        return response;
    }
    response.headers_mut().insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
    response.headers_mut().append(VARY, HeaderValue::from_static("Accept-Encoding"));
    response.map(|body| {
        let start = Gzip { body, unread: Bytes::new(), encoder: GzEncoder::new(Vec::new(), Compression::fast()) };
        let frames = stream::try_unfold(Some(start), async |gzip| {
            let Some(mut gzip) = gzip else { return Ok(None) };
            io::Result::Ok(Some(match gzip.next_piece().await? {
                Some(piece) => (Frame::data(piece), Some(gzip)),
                None => (Frame::data(gzip.encoder.finish()?.into()), None),
            }))
        });
        StreamBody::new(frames).boxed_unsync()
    })
}

struct Gzip {
    body: Body,
    unread: Bytes,
    encoder: GzEncoder<Vec<u8>>,
}

impl Gzip {
    async fn next_piece(&mut self) -> io::Result<Option<Bytes>> {
        while self.encoder.get_ref().is_empty() {
            if self.unread.is_empty() {
                let Some(frame) = self.body.frame().await else { return Ok(None) };
                self.unread = frame?.into_data().unwrap_or_default();
            }
            self.encoder.write_all(&self.unread.split_to(self.unread.len().min(SLICE_BYTES)))?;
            tokio::task::yield_now().await;
        }
        Ok(Some(std::mem::take(self.encoder.get_mut()).into()))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use http::StatusCode;

    use super::*;

    #[tokio::test]
    async fn only_a_large_reply_to_a_willing_client_is_compressed() {
        let large = String::from_iter((0..50_000).map(|number| format!("{number},")));
        let answer =
            |text: &str, accepted| compressed_if_worthwhile(reply::json(StatusCode::OK, text.to_owned()), accepted);
        for (text, accepted) in [("{}", "gzip"), (&large, ""), (&large, "br, gzip;q=0")] {
            assert!(!answer(text, accepted).headers().contains_key(CONTENT_ENCODING), "{accepted}");
        }
        let (packed, mut text) = (answer(&large, "deflate, gzip").collect().await.unwrap().to_bytes(), String::new());
        flate2::read::GzDecoder::new(&*packed).read_to_string(&mut text).unwrap();
        assert!(text == large && packed.len() < large.len() / 2);
    }

    #[tokio::test]
    async fn a_stream_that_breaks_off_gets_no_proper_end() {
        let mut response =
            reply::streamed(body::JSON, async |sink| sink.send("[").await.and(Err(ApiError::unavailable("gone"))));
        response.extensions_mut().insert(LargeDocument);
        assert!(compressed_if_worthwhile(response, "gzip").collect().await.is_err());
    }
}
