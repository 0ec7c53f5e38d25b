//! The tower middleware that every call to a [`crate::Server`] passes, outermost first: identity, tracing, the
//! per-user limit and the deadline.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use muster_objects::{ApiError, Reason};
use muster_telemetry::{metrics, span, trace};
use tonic::body::Body;
use tonic::metadata::MetadataMap;
use tonic::{Code, Status};
use tower::layer::layer_fn;
use tower::{Layer, Service};
use tracing::{Instrument, Span};

use crate::Identity;
use crate::client::PATIENT_TIMEOUT;
use crate::listener::Peer;
use crate::status::to_status;

/// Unanswered calls of one user. It bounds the memory and the queue places that a flood can take from everyone else.
pub(crate) const MAX_CALLS_PER_USER: usize = 512;
/// For the answer to a unary call, or the start of a stream. A caller's own `grpc-timeout` can only shorten it.
const DEADLINE: Duration = Duration::from_secs(30);
/// The one call that takes as long as the cluster is large.
const RESTORE_PATH: &str = "/muster.v1.BackupService/Restore";

type Request = http::Request<Body>;
type Response = http::Response<Body>;
type Reply = BoxFuture<'static, Response>;

/// One concern. It may answer by itself, or call `next`.
pub(crate) trait Middleware: Clone {
    fn handle(&self, request: Request, next: impl FnOnce(Request) -> Reply) -> Reply;
}

pub(crate) fn layer<M: Middleware, S>(middleware: M) -> impl Layer<S, Service = Wrapped<M, S>> + Clone {
    layer_fn(move |inner| Wrapped { middleware: middleware.clone(), inner })
}

#[derive(Clone)]
pub(crate) struct Wrapped<M, S> {
    middleware: M,
    inner: S,
}

impl<M, S> Service<Request> for Wrapped<M, S>
where
    M: Middleware,
    S: Service<Request, Response = Response, Error = std::convert::Infallible, Future: Send + 'static>,
{
    type Response = Response;
    type Error = S::Error;
    type Future = futures_util::future::Map<Reply, fn(Response) -> Result<Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let next = |request| self.inner.call(request).map(|Ok(response)| response).boxed();
        self.middleware.handle(request, next).map(Ok)
    }
}

fn refusal(error: ApiError) -> Response {
    to_status(error).into_http()
}

/// Puts the caller's [`Identity`] into the request's extensions.
#[derive(Clone)]
pub(crate) struct Identify;

impl Middleware for Identify {
    fn handle(&self, mut request: Request, next: impl FnOnce(Request) -> Reply) -> Reply {
        let peer = request.extensions().get::<Peer>().and_then(|peer| peer.0.clone());
        let peer = peer.ok_or_else(|| ApiError::new(Reason::Unauthorized, "the client certificate has no common name"));
        let metadata = MetadataMap::from_headers(std::mem::take(request.headers_mut()));
        let caller = peer.and_then(|peer| peer.acting_for(&metadata));
        *request.headers_mut() = metadata.into_headers();
        match caller {
            Ok(caller) => {
                request.extensions_mut().insert(caller);
                next(request)
            }
            Err(error) => ready(refusal(error)).boxed(),
        }
    }
}

/// Times each call, runs it in a span, and serves the process's metrics.
#[derive(Clone)]
pub(crate) struct Trace;

impl Middleware for Trace {
    fn handle(&self, request: Request, next: impl FnOnce(Request) -> Reply) -> Reply {
        if request.uri().path() == metrics::PATH {
            return ready(metrics::page().map(Body::new)).boxed();
        }
        let (method, began) = (request.uri().path().trim_start_matches('/').to_owned(), Instant::now());
        let parent = request.headers().get(trace::HEADER).and_then(|parent| parent.to_str().ok()).unwrap_or_default();
        // Probes, watches and health checks would bury the traces that someone looks for.
        let from_a_server =
            || request.extensions().get::<Identity>().is_some_and(|caller| caller.server_name().is_some());
        let span = if trace::is_enabled() && (!parent.is_empty() || (method.starts_with("muster.") && !from_a_server()))
        {
            span!(parent, method, otel.kind = "server", user = ?user_of(&request))
        } else {
            Span::none()
        };
        let reply = span.in_scope(|| next(request)).inspect(move |response| {
            let code =
                response.headers().get(Status::GRPC_STATUS).map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
            tracing::debug!(?method, ?code, "answered");
            // Any text can be sent as a method's name.
            let method = if code == Code::Unimplemented { "_OTHER".into() } else { method };
            metrics::grpc_call(method, format!("{code:?}"), began.elapsed());
        });
        reply.instrument(span).boxed()
    }
}

fn user_of(request: &Request) -> &str {
    request.extensions().get::<Identity>().map_or("", Identity::user)
}

/// Refuses a user's calls beyond [`MAX_CALLS_PER_USER`].
#[derive(Clone, Default)]
pub(crate) struct LimitPerUser(Arc<Mutex<HashMap<String, usize>>>);

struct Slot {
    limit: LimitPerUser,
    user: String,
}

impl LimitPerUser {
    fn admit(&self, user: &str) -> Option<Slot> {
        let mut counts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let count = counts.entry(user.to_owned()).or_default();
        (*count < MAX_CALLS_PER_USER).then(|| {
            *count += 1;
            Slot { limit: self.clone(), user: user.to_owned() }
        })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut counts = self.limit.0.lock().unwrap_or_else(PoisonError::into_inner);
        match counts.get_mut(&self.user) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(counts.remove(&self.user)),
        }
    }
}

impl Middleware for LimitPerUser {
    fn handle(&self, request: Request, next: impl FnOnce(Request) -> Reply) -> Reply {
        match self.admit(user_of(&request)) {
            Some(slot) => next(request).inspect(move |_| drop(slot)).boxed(),
            None => {
                let message = format!("User {:?} already has {MAX_CALLS_PER_USER} calls under way", user_of(&request));
                ready(refusal(ApiError::new(Reason::TooManyRequests, message))).boxed()
            }
        }
    }
}

/// Ends a call that is not answered within [`DEADLINE`].
#[derive(Clone)]
pub(crate) struct Deadline;

impl Middleware for Deadline {
    fn handle(&self, request: Request, next: impl FnOnce(Request) -> Reply) -> Reply {
        let limit = if request.uri().path() == RESTORE_PATH { PATIENT_TIMEOUT } else { DEADLINE };
        let late = move |_| refusal(ApiError::new(Reason::Timeout, format_args!("no answer within {limit:?}")));
        tokio::time::timeout(limit, next(request)).map(move |answer| answer.unwrap_or_else(late)).boxed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flooding_user_is_refused_and_others_are_not() {
        let limit = LimitPerUser::default();
        let flood: Vec<_> = (0..MAX_CALLS_PER_USER).map(|_| limit.admit("flood").unwrap()).collect();
        assert!(limit.admit("flood").is_none());
        assert!(limit.admit("other").is_some());
        drop(flood);
        assert!(limit.0.lock().unwrap().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_that_hangs_ends_with_deadline_exceeded() {
        let response = Deadline.handle(Request::default(), |_| std::future::pending().boxed()).await;
        assert_eq!(tonic::Status::from_header_map(response.headers()).unwrap().code(), tonic::Code::DeadlineExceeded);
    }
}
