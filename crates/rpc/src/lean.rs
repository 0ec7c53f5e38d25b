//! A channel for small unary calls, for a process that keeps one to every node. tonic's own queues each call twice on
//! its way to the connection, which doubles the memory of an idle channel.

use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use h2::RecvStream;
use h2::client::SendRequest;
use http::uri::{Authority, Scheme};
use http::{Request, Response, Uri};
use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Frame};
use tokio::sync::oneshot;
use tokio::task::AbortHandle;
use tokio::time::Instant;
use tower::BoxError;

use crate::client::{Dialer, MAX_HEADER_BYTES};
use crate::{Credentials, Identity};

/// A connection that has left calls unanswered for this long is replaced at the next one.
const PATIENCE: Duration = Duration::from_secs(20);

/// It connects at first use, and again after a failure. Its calls have no deadline but their callers'.
#[derive(Clone)]
pub struct LeanChannel(Arc<Route>);

struct Route {
    dialer: Arc<Dialer>,
    authority: Authority,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    connection: Option<Arc<Connection>>,
    unanswered_since: Option<Instant>,
}

/// It lasts until the channel and all calls over it have let go.
struct Connection {
    opened: Shared<oneshot::Receiver<Result<SendRequest<Bytes>, String>>>,
    task: AbortHandle,
}

impl Connection {
    /// A task of its own dials, so that a handshake can outlast the call that began it.
    fn open(dialer: Arc<Dialer>) -> Self {
        let (announce, opened) = oneshot::channel();
        // Both are boxed, or else the task would keep room for each of them twice.
        let handshake = Box::pin(async {
            let stream = dialer.dial().await?.into_inner();
            let mut settings = h2::client::Builder::new();
            settings.enable_push(false).max_header_list_size(MAX_HEADER_BYTES);
            let (sender, connection) = settings.handshake(stream).await?;
            Ok::<_, BoxError>((sender, Box::pin(connection)))
        });
        let task = tokio::spawn(async {
            match handshake.await {
                Ok((sender, connection)) => {
                    let _ = announce.send(Ok(sender));
                    // Its calls report how it ended.
                    let _ = connection.await;
                }
                Err(error) => drop(announce.send(Err(error.to_string()))),
            }
        });
        Self { opened: opened.shared(), task: task.abort_handle() }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl LeanChannel {
    pub fn new(credentials: &Credentials, server: &Identity, address: &str) -> anyhow::Result<Self> {
        let dialer = Dialer::of(credentials, server, address)?;
        Ok(Self(Arc::new(Route { dialer, authority: address.parse()?, state: Mutex::default() })))
    }
}

impl Route {
    fn connection(&self) -> Arc<Connection> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let is_stalled = state.unanswered_since.is_some_and(|since| since.elapsed() >= PATIENCE);
        if is_stalled || state.connection.as_ref().is_some_and(|connection| connection.task.is_finished()) {
            *state = State::default();
        }
        state.unanswered_since.get_or_insert_with(Instant::now);
        state.connection.get_or_insert_with(|| Arc::new(Connection::open(self.dialer.clone()))).clone()
    }

    async fn call(self: Arc<Self>, request: Request<tonic::body::Body>) -> Result<Response<Answer>, BoxError> {
        let ((mut head, body), connection) = (request.into_parts(), self.connection());
        let mut uri = head.uri.into_parts();
        (uri.scheme, uri.authority) = (Some(Scheme::HTTP), Some(self.authority.clone()));
        head.uri = Uri::from_parts(uri)?;
        let message = body.collect().await?.to_bytes();
        let mut sender = connection.opened.clone().await??.ready().await?;
        let (response, mut sending) = sender.send_request(Request::from_parts(head, ()), false)?;
        sending.send_data(message, true)?;
        let response = response.await?;
        self.state.lock().unwrap_or_else(PoisonError::into_inner).unanswered_since = None;
        Ok(response.map(|stream| Answer { stream, has_ended: false, _connection: connection }))
    }
}

impl tower::Service<Request<tonic::body::Body>> for LeanChannel {
    type Response = Response<Answer>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<tonic::body::Body>) -> Self::Future {
        self.0.clone().call(request).boxed()
    }
}

pub struct Answer {
    stream: RecvStream,
    has_ended: bool,
    _connection: Arc<Connection>,
}

impl Body for Answer {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        if let Some(data) = ready!(self.stream.poll_data(task)).transpose()? {
            self.stream.flow_control().release_capacity(data.len())?;
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        let trailers = ready!(self.stream.poll_trailers(task))?;
        self.has_ended = true;
        Poll::Ready(trailers.map(|trailers| Ok(Frame::trailers(trailers))))
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code;
    use tonic_health::pb::HealthCheckRequest;
    use tonic_health::pb::health_client::HealthClient;

    use super::*;
    use crate::status::root_cause;
    use crate::{Server, Service, listen};

    #[tokio::test]
    async fn it_carries_answers_and_refusals_and_leaves_a_failed_or_stalled_connection() {
        let folder = tempfile::tempdir().unwrap();
        let authority = crate::Authority::load_or_create(folder.path()).unwrap();
        let credentials = |identity| Credentials::from_pems(&authority.issue(&identity, &[]).unwrap()).unwrap();
        let address = listen(([127, 0, 0, 1], 0).into()).unwrap().local_addr().unwrap();
        let caller = credentials(Service::NodeController.identity());
        let channel = LeanChannel::new(&caller, &Identity::node("a"), &address.to_string()).unwrap();
        let check = async |service: &str| {
            HealthClient::new(channel.clone()).check(HealthCheckRequest { service: service.into() }).await
        };
        assert!(root_cause(&check("").await.unwrap_err()).contains("cannot connect to"));

        tokio::spawn(Server::new(listen(address).unwrap(), &credentials(Identity::node("a"))).unwrap().serve());
        check("").await.unwrap();
        assert_eq!(check("other").await.unwrap_err().code(), Code::NotFound);

        let first = channel.0.connection();
        assert!(Arc::ptr_eq(&first, &channel.0.connection()));
        tokio::time::pause();
        tokio::time::advance(PATIENCE).await;
        assert!(!Arc::ptr_eq(&first, &channel.0.connection()));
    }
}
