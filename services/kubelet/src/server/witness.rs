//! A second opinion on a silent node. "Cannot get through" starts a failover, so whatever is in doubt is an error.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http_body_util::Full;
use hyper_util::rt::{TokioExecutor, TokioIo};
use muster_proto::v1::witness_service_server::{WitnessService, WitnessServiceServer};
use muster_proto::v1::{WitnessRequest, WitnessResponse};
use muster_rpc::{Credentials, Identity, Service};
use rustls::CertificateError;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tokio_rustls::TlsConnector;
use tonic::{Request, Response, Status};

use crate::pauses::noticing_pauses;

const MAX_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_AT_ONCE: usize = 128;
/// A lost SYN is sent again only after a second, so several connections race.
const ATTEMPTS: u32 = 4;
const MAX_STAGGER: Duration = Duration::from_millis(200);
/// A gRPC frame with an empty message.
const EMPTY_MESSAGE: &[u8] = &[0; 5];

pub struct Witness {
    tls: TlsConnector,
    places: Semaphore,
}

pub fn service(credentials: &Credentials) -> WitnessServiceServer<Witness> {
    WitnessServiceServer::new(Witness::new(credentials))
}

#[tonic::async_trait]
impl WitnessService for Witness {
    async fn witness(&self, request: Request<WitnessRequest>) -> Result<Response<WitnessResponse>, Status> {
        let caller = Identity::of(&request)?;
        if caller.service() != Some(Service::NodeController) && !caller.is_administrator() {
            return Err(Status::permission_denied(format!("User {:?} cannot ask for a witness", caller.user())));
        }
        let WitnessRequest { node, address, timeout } = request.into_inner();
        let name = Identity::node(&node).server_name().and_then(|name| ServerName::try_from(name).ok());
        let name = name.ok_or_else(|| Status::invalid_argument(format!("node: {node:?} is not a node's name")))?;
        let address =
            address.parse().map_err(|_| Status::invalid_argument(format!("address: {address:?} is not IP:PORT")))?;
        let timeout = timeout.and_then(|timeout| Duration::try_from(timeout).ok());
        let timeout = timeout.filter(|timeout| !timeout.is_zero() && *timeout <= MAX_TIMEOUT).ok_or_else(|| {
            Status::invalid_argument(format!("timeout: must be above zero and at most {MAX_TIMEOUT:?}"))
        })?;
        let _place = self.places.try_acquire().map_err(|_| {
            Status::resource_exhausted(format!("this witness is already trying {MAX_AT_ONCE} other nodes"))
        })?;
        let finding = match noticing_pauses(timeout, self.race(&name, address, timeout)).await {
            (Finding::Silent(_), Some(pause)) => Finding::Unsure(format!("this kubelet stood still for {pause:.1?}")),
            (finding, _) => finding,
        };
        match finding {
            Finding::Answered => Ok(Response::new(WitnessResponse { reached: true, cause: String::new() })),
            Finding::Absent(cause) | Finding::Silent(cause) => {
                Ok(Response::new(WitnessResponse { reached: false, cause: format!("{address}: {cause}") }))
            }
            Finding::Unsure(cause) => Err(Status::unavailable(format!("cannot try {address}: {cause}"))),
        }
    }
}

#[derive(Debug)]
enum Finding {
    Answered,
    /// The address answers, and the kubelet is not there.
    Absent(String),
    /// Another attempt may yet get through.
    Silent(String),
    /// The fault may be this machine's.
    Unsure(String),
}

impl Witness {
    fn new(credentials: &Credentials) -> Self {
        Self { tls: credentials.client_config().into(), places: Semaphore::new(MAX_AT_ONCE) }
    }

    async fn race(&self, name: &ServerName<'static>, address: SocketAddr, timeout: Duration) -> Finding {
        let stagger = (timeout / (ATTEMPTS + 1)).min(MAX_STAGGER);
        let attempt = async |number: u32| {
            if number > 0 {
                sleep(stagger * number).await;
            }
            self.call(name.clone(), address).await.map_or_else(|error| judge(&error), |()| Finding::Answered)
        };
        let mut attempts: FuturesUnordered<_> = (0..ATTEMPTS).map(attempt).collect();
        let mut waiting = std::pin::pin!(sleep(timeout));
        let mut finding = Finding::Silent(format!("no answer within {timeout:?}"));
        loop {
            tokio::select! {
                biased;
                ended = attempts.next() => match ended {
                    Some(certain @ (Finding::Answered | Finding::Absent(_))) => return certain,
                    Some(_) if matches!(finding, Finding::Unsure(_)) => {}
                    Some(latest) => finding = latest,
                    None => return finding,
                },
                () = &mut waiting => return finding,
            }
        }
    }

    /// Asks for the kubelet's health, which every member of the cluster may. What the answer says does not matter.
    async fn call(&self, name: ServerName<'static>, address: SocketAddr) -> io::Result<()> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let stream = TokioIo::new(self.tls.connect(name, socket).await?);
        let request = http::Request::post("https://kubelet/grpc.health.v1.Health/Check")
            .header(http::header::CONTENT_TYPE, "application/grpc")
            .body(Full::new(Bytes::from_static(EMPTY_MESSAGE)))
            .map_err(io::Error::other)?;
        let exchange = async {
            let (mut sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await?;
            tokio::join!(async move { sender.send_request(request).await.map(drop) }, connection).0
        };
        // The named node has just proved itself, so if it hangs up, that is a refusal. Only silence is no answer.
        exchange.await.or_else(|error| {
            tracing::debug!(%address, error = &error as &dyn Error, "a kubelet hung up on its witness");
            Ok(())
        })
    }
}

fn judge(error: &io::Error) -> Finding {
    use CertificateError::{BadSignature, NotValidForName, NotValidForNameContext, UnknownIssuer};
    let cause = error.to_string();
    match (error.get_ref().and_then(|inner| inner.downcast_ref()), error.kind()) {
        (
            Some(
                rustls::Error::InvalidMessage(_)
                | rustls::Error::InvalidCertificate(
                    NotValidForName | NotValidForNameContext { .. } | UnknownIssuer | BadSignature,
                ),
            ),
            _,
        ) => Finding::Absent(format!("something else answers there: {cause}")),
        (None, ErrorKind::ConnectionRefused) => Finding::Absent(cause),
        (
            None,
            ErrorKind::HostUnreachable
            | ErrorKind::NetworkUnreachable
            | ErrorKind::TimedOut
            | ErrorKind::ConnectionReset
            | ErrorKind::BrokenPipe
            | ErrorKind::UnexpectedEof,
        ) => Finding::Silent(cause),
        // Such as no descriptors or ports left, or a certificate's dates, which depend on this machine's clock.
        _ => Finding::Unsure(cause),
    }
}

#[cfg(test)]
mod tests {
    use muster_rpc::{Authority, Server, listen};
    use tempfile::TempDir;
    use tokio::net::TcpListener;
    use tonic::Code;

    use super::*;

    struct Cluster(TempDir);

    impl Cluster {
        fn new() -> Self {
            Self(TempDir::new().unwrap())
        }

        fn credentials(&self, node: &str) -> Credentials {
            let authority = Authority::load_or_create(self.0.path()).unwrap();
            Credentials::from_pems(&authority.issue(&Identity::node(node), &[]).unwrap()).unwrap()
        }

        fn serve(&self, node: &str, listener: TcpListener) {
            tokio::spawn(Server::new(listener, &self.credentials(node)).unwrap().serve());
        }

        async fn ask(&self, caller: Identity, address: SocketAddr, timeout: Duration) -> Result<bool, Code> {
            let timeout = timeout.try_into().ok();
            let mut request = Request::new(WitnessRequest { node: "b".into(), address: address.to_string(), timeout });
            request.extensions_mut().insert(caller);
            let answer = Witness::new(&self.credentials("a")).witness(request).await;
            answer.map(|answer| answer.into_inner().reached).map_err(|status| status.code())
        }

        async fn reaches(&self, address: SocketAddr) -> Result<bool, Code> {
            self.ask(Service::NodeController.identity(), address, MAX_TIMEOUT).await
        }
    }

    fn port() -> (TcpListener, SocketAddr) {
        let listener = listen(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.local_addr().unwrap();
        (listener, address)
    }

    #[tokio::test]
    async fn only_the_named_node_counts() {
        let (cluster, foreign) = (Cluster::new(), Cluster::new());
        for (home, node, expected) in [(&cluster, "b", true), (&cluster, "c", false), (&foreign, "b", false)] {
            let (listener, address) = port();
            home.serve(node, listener);
            assert_eq!(cluster.reaches(address).await, Ok(expected), "{node}");
        }
        let closed = port().1;
        assert_eq!(cluster.reaches(closed).await, Ok(false));
    }

    #[tokio::test]
    async fn a_stalled_connection_is_overtaken() {
        let (cluster, (listener, address)) = (Cluster::new(), port());
        let (reached, _stalled) = tokio::join!(cluster.reaches(address), async {
            let stalled = listener.accept().await.unwrap();
            cluster.serve("b", listener);
            stalled
        });
        assert_eq!(reached, Ok(true));
    }

    #[tokio::test(start_paused = true)]
    async fn a_port_that_only_accepts_is_not_reached_unless_the_witness_stood_still() {
        let (cluster, (_listener, address)) = (Cluster::new(), port());
        assert_eq!(cluster.reaches(address).await, Ok(false));
        let (answer, ()) = tokio::join!(biased; cluster.reaches(address), tokio::time::advance(MAX_TIMEOUT));
        assert_eq!(answer, Err(Code::Unavailable));
    }

    #[tokio::test]
    async fn other_callers_and_bad_timeouts_are_refused() {
        let (cluster, (_listener, address)) = (Cluster::new(), port());
        for caller in [Identity::node("c"), Service::Gateway.identity(), Identity::new("someone", &[])] {
            assert_eq!(cluster.ask(caller, address, MAX_TIMEOUT).await, Err(Code::PermissionDenied));
        }
        for timeout in [Duration::ZERO, MAX_TIMEOUT * 2] {
            assert_eq!(cluster.ask(Identity::administrator(), address, timeout).await, Err(Code::InvalidArgument));
        }
    }

    #[test]
    fn local_trouble_proves_nothing() {
        use rustix::io::Errno;
        let expired = io::Error::new(ErrorKind::InvalidData, rustls::Error::from(CertificateError::Expired));
        for error in [Errno::MFILE.into(), Errno::NOBUFS.into(), Errno::ADDRNOTAVAIL.into(), expired] {
            assert!(matches!(judge(&error), Finding::Unsure(_)), "{error}");
        }
    }
}
