//! Serves HTTP/1.1 and HTTP/2 on accepted connections, within limits on their number and their silence.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use muster_rpc::listener::Connection;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::api::Api;
use crate::reply;

/// Room for a client on each node of the largest cluster, twice over.
const MAX_CONNECTIONS: usize = 10_000;
/// Counted apart and cut short, so that strangers can never take the places of users. They only check health.
/// A connection stops being one of them with its first good token.
const MAX_ANONYMOUS_CONNECTIONS: usize = 256;
const ANONYMOUS_LIFETIME: Duration = Duration::from_secs(30);
/// For the requests under way on a connection that has reached that age.
const CLOSING_TIME: Duration = Duration::from_secs(5);
/// As kube-apiserver. Clients open another connection beyond it.
const MAX_STREAMS_PER_CONNECTION: u32 = 100;
/// Room for the longest selector, percent-encoded.
const MAX_HEADER_BYTES: u32 = 128 * 1024;
/// For the next HTTP/1.1 request's head. Go's clients drop an idle connection first, after 90 seconds.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// Frees the HTTP/2 streams of a client that vanished.
const KEEP_ALIVE: Duration = Duration::from_secs(60);

/// A connection's place among the known or the anonymous ones.
struct Place {
    held: Mutex<OwnedSemaphorePermit>,
    known: Arc<Semaphore>,
}

impl Place {
    fn is_known(&self) -> bool {
        Arc::ptr_eq(self.held.lock().unwrap_or_else(PoisonError::into_inner).semaphore(), &self.known)
    }

    fn promote(&self) {
        if !self.is_known()
            && let Ok(place) = self.known.clone().try_acquire_owned()
        {
            *self.held.lock().unwrap_or_else(PoisonError::into_inner) = place;
        }
    }
}

pub async fn serve(connections: impl Stream<Item = Connection>, api: Api) -> anyhow::Result<()> {
    let shared = Arc::new((protocols(), api));
    let [known, anonymous] = [MAX_CONNECTIONS, MAX_ANONYMOUS_CONNECTIONS].map(|limit| Arc::new(Semaphore::new(limit)));
    let mut connections = pin!(connections);
    while let Some(connection) = connections.next().await {
        let places = if connection.peer().is_some() { &known } else { &anonymous };
        let Ok(place) = places.clone().try_acquire_owned() else {
            tracing::debug!(anonymous = connection.peer().is_none(), "closing a connection: too many are open");
            continue;
        };
        let place = Place { held: Mutex::new(place), known: known.clone() };
        tokio::spawn(converse(connection, Arc::new(place), shared.clone()));
    }
    anyhow::bail!("the HTTPS listener closed")
}

fn protocols() -> Builder<TokioExecutor> {
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(MAX_HEADER_BYTES as usize);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEP_ALIVE)
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
        .max_header_list_size(MAX_HEADER_BYTES);
    builder
}

async fn converse(connection: Connection, place: Arc<Place>, shared: Arc<(Builder<TokioExecutor>, Api)>) {
    let for_requests = (shared.clone(), place.clone(), connection.peer().cloned());
    let service = service_fn(move |request: http::Request<hyper::body::Incoming>| {
        let (shared, place, mut caller) = for_requests.clone();
        // Boxed, so that an idle connection does not hold room for the largest handler.
        Box::pin(async move {
            if caller.is_none() {
                match shared.1.token_holder(request.headers()).await {
                    Ok(holder) => caller = holder.inspect(|_| place.promote()),
                    Err(error) => {
                        crate::body::discard(request.into_body()).await;
                        return Ok(reply::failure(&error));
                    }
                }
            }
            Ok::<_, Infallible>(shared.1.answer(caller, request).await)
        })
    });
    let mut served = pin!(shared.0.serve_connection_with_upgrades(TokioIo::new(connection), service));
    let ended = match timeout(ANONYMOUS_LIFETIME, &mut served).await {
        Ok(ended) => ended,
        Err(_) if place.is_known() => served.await,
        Err(_) => {
            served.as_mut().graceful_shutdown();
            match timeout(CLOSING_TIME, &mut served).await {
                // Its first token was still being checked.
                Err(_) if place.is_known() => served.await,
                ended => ended.unwrap_or(Ok(())),
            }
        }
    };
    if let Err(error) = ended {
        tracing::debug!(%error, "a connection failed");
    }
}
