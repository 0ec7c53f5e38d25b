//! Taking a port, and turning its connections into authenticated TLS streams.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::task::{Context as TaskContext, Poll};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::{AbortHandle, Abortable, Aborted, BoxFuture, Fuse, FusedFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use listenfd::ListenFd;
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{Instant, sleep_until};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tonic::transport::server::Connected;

use crate::{Identity, Shedding};

/// Lets every node of a large cluster reconnect at once after a restart. The kernel caps it at `somaxconn`.
const BACKLOG: u32 = 8192;
const MAX_HANDSHAKES: usize = 512;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The deadline while every place is taken. It still covers a round trip to the other side of the world.
const CROWDED_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(1);
/// `accept` fails at once while descriptors are used up, so retrying at once would spin.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Sockets handed over in systemd's way (`LISTEN_FDS`), as `muster up` does so that a restarted service keeps its port.
static INHERITED: LazyLock<Mutex<Vec<std::net::TcpListener>>> = LazyLock::new(|| {
    let mut passed = ListenFd::from_env();
    Mutex::new((0..passed.len()).filter_map(|index| passed.take_tcp_listener(index).ok().flatten()).collect())
});

/// Claims inherited sockets, so that no child inherits them in turn. It edits the environment: call it before any
/// thread starts.
pub fn claim_inherited() {
    LazyLock::force(&INHERITED);
}

/// Listens on an address, with an inherited socket if one has that address.
pub fn listen(address: SocketAddr) -> Result<TcpListener> {
    let mut inherited = INHERITED.lock().unwrap_or_else(PoisonError::into_inner);
    let listener = match inherited.iter().position(|socket| socket.local_addr().is_ok_and(|own| own == address)) {
        Some(index) => {
            let socket = inherited.swap_remove(index);
            socket.set_nonblocking(true).and_then(|()| TcpListener::from_std(socket))
        }
        None => bind(address),
    };
    listener.with_context(|| format!("cannot listen on {address}"))
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// The connections that complete a handshake, for ever. Handshakes run side by side, each under a deadline. That is
/// short while every place is taken, so that peers who connect and say nothing hold up others only briefly.
pub fn accept_tls(listener: TcpListener, config: Arc<ServerConfig>) -> impl Stream<Item = Connection> + Send {
    accept_unless_shedding(listener, config, None)
}

pub(crate) fn accept_unless_shedding(
    listener: TcpListener,
    config: Arc<ServerConfig>,
    shedding: Option<Shedding>,
) -> impl Stream<Item = Connection> + Send {
    let (acceptor, handshakes, oldest_first) = (config.into(), FuturesUnordered::new(), VecDeque::new());
    let door = Door { listener, acceptor, shedding, handshakes, oldest_first };
    stream::unfold(door, async |mut door| Some((door.next().await, door)))
}

struct Door {
    listener: TcpListener,
    acceptor: TlsAcceptor,
    shedding: Option<Shedding>,
    handshakes: FuturesUnordered<Abortable<BoxFuture<'static, io::Result<Connection>>>>,
    /// When each began. Those that have ended are marked as aborted.
    oldest_first: VecDeque<(Instant, AbortHandle)>,
}

impl Door {
    async fn next(&mut self) -> Connection {
        loop {
            // A crowd of honest peers is served in turn, and only one who dawdles is turned away.
            let is_full = self.handshakes.len() >= MAX_HANDSHAKES;
            let dawdling =
                self.oldest_first.front().map(|(began, _)| *began + CROWDED_HANDSHAKE_TIMEOUT).filter(|_| is_full);
            tokio::select! {
                biased;
                Some(ended) = self.handshakes.next() => {
                    self.oldest_first.retain(|(_, handle)| !handle.is_aborted());
                    match ended {
                        Ok(Ok(connection)) => return connection,
                        Ok(Err(error)) => tracing::debug!(%error, "no handshake"),
                        Err(Aborted) => tracing::debug!("no handshake in time, while others wait"),
                    }
                }
                () = sleep_until(dawdling.unwrap_or_else(Instant::now)), if dawdling.is_some() => {
                    self.oldest_first.pop_front().into_iter().for_each(|(_, handle)| handle.abort());
                }
                (socket, _) = accept(&self.listener), if !is_full => {
                    let (handle, registration) = AbortHandle::new_pair();
                    self.oldest_first.push_back((Instant::now(), handle.clone()));
                    let shaking = handshake(self.acceptor.clone(), socket, self.shedding.clone());
                    let shaking = shaking.inspect(move |_| handle.abort());
                    self.handshakes.push(Abortable::new(shaking.boxed(), registration));
                }
            }
        }
    }
}

pub(crate) async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) => tracing::warn!(%error, "cannot accept a connection"),
        }
        tokio::time::sleep(ACCEPT_RETRY).await;
    }
}

async fn handshake(acceptor: TlsAcceptor, socket: TcpStream, shedding: Option<Shedding>) -> io::Result<Connection> {
    if let Some(shedding) = &shedding {
        shedding.hesitate().await;
    }
    socket.set_nodelay(true)?;
    let stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(socket)).await??;
    let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let identity = certificate.and_then(|certificate| Identity::from_certificate(certificate));
    let peer = Peer(identity, certificate.map(|certificate| certificate.as_ref().into()));
    Ok(Connection { stream, peer, cut: shedding.map(|shedding| shedding.cut().boxed().fuse()) })
}

/// An accepted TLS stream.
pub struct Connection {
    stream: TlsStream<TcpStream>,
    peer: Peer,
    cut: Option<Fuse<BoxFuture<'static, ()>>>,
}

/// The identity in a peer's verified certificate, if it showed one, and that certificate.
#[derive(Clone)]
pub struct Peer(pub Option<Identity>, pub(crate) Option<Arc<[u8]>>);

impl Connection {
    pub fn peer(&self) -> Option<&Identity> {
        self.peer.0.as_ref()
    }
}

impl Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut TaskContext<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.cut.as_mut().is_some_and(|cut| cut.is_terminated() || cut.poll_unpin(context).is_ready()) {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut TaskContext<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut TaskContext<'_>,
        data: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, data)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut TaskContext<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut TaskContext<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
