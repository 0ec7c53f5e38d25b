//! Which of the browser's requests go on to the gateway. They carry the kubeconfig's rights, so only the page's own do.

use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use http::header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use muster_objects::names::check_dns_subdomain;
use muster_objects::{ApiError, Reason};
use serde_json::json;
use subtle::ConstantTimeEq;

use crate::Api;
use crate::api::JSON;

type Answer = Response<Either<Incoming, Full<Bytes>>>;

pub struct Door {
    api: Api,
    pub token: String,
    /// Can be traded for the token, once.
    pub code: String,
    is_code_used: AtomicBool,
}

#[derive(Debug, PartialEq)]
enum Asked {
    File,
    Session,
    Data,
}

impl Asked {
    fn at(path: &str) -> Option<Self> {
        let is_one_name = |name| check_dns_subdomain(name).is_ok();
        match Vec::from_iter(path.split('/'))[1..] {
            ["ui", "session"] => Some(Self::Session),
            ["ui", file] if file.is_empty() || is_one_name(file) => Some(Self::File),
            ["muster", "v1", "feed"] | ["apis", "metrics.k8s.io", "v1beta1", "nodes"] => Some(Self::Data),
            ["apis", "metrics.k8s.io", "v1beta1", "nodes", node] if is_one_name(node) => Some(Self::Data),
            _ => None,
        }
    }
}

impl Door {
    pub fn new(api: Api) -> Self {
        let secret = || uuid::Uuid::new_v4().simple().to_string();
        Self { api, token: secret(), code: secret(), is_code_used: AtomicBool::new(false) }
    }

    pub async fn answer(&self, head: &Parts) -> Answer {
        self.admit(head).await.unwrap_or_else(|error| {
            let code = StatusCode::from_u16(error.reason.http_code()).unwrap_or(StatusCode::BAD_GATEWAY);
            whole(code, json!({"message": error.message}).to_string())
        })
    }

    async fn admit(&self, head: &Parts) -> Result<Answer, ApiError> {
        let given = head.headers.get(AUTHORIZATION).and_then(|header| header.as_bytes().strip_prefix(b"Bearer "));
        let shows = |secret: &String| given.is_some_and(|given| given.ct_eq(secret.as_bytes()).into());
        match Asked::at(head.uri.path()).filter(|_| head.method == Method::GET) {
            None => Err(ApiError::new(
                Reason::NotFound,
                "this serves only the status page, at the link that `muster ui` prints",
            )),
            Some(Asked::Session) if shows(&self.code) && !self.is_code_used.swap(true, Ordering::SeqCst) => {
                Ok(whole(StatusCode::OK, self.token.clone()))
            }
            Some(asked) if asked == Asked::File || (asked == Asked::Data && shows(&self.token)) => {
                let path = head.uri.path_and_query().map_or("", |path| path.as_str());
                Ok(self.api.open_with_head(path, JSON).await?.map(Either::Left))
            }
            Some(_) => Err(ApiError::new(Reason::Unauthorized, "Unauthorized")),
        }
    }
}

fn whole(code: StatusCode, body: String) -> Answer {
    let mut response = Response::new(Either::Right(Full::from(body)));
    *response.status_mut() = code;
    let headers = [(CONTENT_TYPE, "text/plain"), (CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_but_the_page_and_its_data_passes() {
        assert_eq!((Asked::at("/ui/"), Asked::at("/ui/app.js")), (Some(Asked::File), Some(Asked::File)));
        assert_eq!(Asked::at("/apis/metrics.k8s.io/v1beta1/nodes/a.b"), Some(Asked::Data));
        let others = ["", "*", "/", "/api/v1/secrets", "/ui/..", "/ui/../api", "/ui/%2e%2e", "/muster/v1/feed/x"];
        assert!(others.into_iter().all(|path| Asked::at(path).is_none()));
    }
}
