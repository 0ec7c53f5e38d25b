//! Carries connections in user space.

use std::net::SocketAddr;
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpListener, TcpStream, ToSocketAddrs};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

/// For each port. Each holds two sockets and 16 KiB.
pub const MAX_CONNECTIONS: usize = 1024;
const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
/// Accepting fails while the process is out of files.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves up to `limit` connections at once, for ever. Further ones wait in the kernel.
pub async fn accept_each<F>(listener: &TcpListener, limit: usize, serve: impl Fn(TcpStream, SocketAddr) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let mut connections = Connections(JoinSet::new());
    loop {
        tokio::select! {
            Some(_) = connections.0.join_next() => {}
            accepted = listener.accept(), if connections.0.len() < limit => match accepted {
                Ok((stream, client)) => drop(connections.0.spawn(serve(stream, client))),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            },
        }
    }
}

/// They outlive their listener, as those that the kernel translates outlive their rule.
struct Connections(JoinSet<()>);

impl Drop for Connections {
    fn drop(&mut self) {
        self.0.detach_all();
    }
}

/// Joins the client to the first of `targets` that accepts, until both are done.
pub async fn splice(mut client: TcpStream, targets: impl IntoIterator<Item: ToSocketAddrs>) {
    for target in targets {
        let Ok(Ok(mut server)) = timeout(CONNECT_DEADLINE, TcpStream::connect(target)).await else { continue };
        for stream in [&client, &server] {
            // Neither option is vital. The second frees the connection of a pod that vanished.
            let _ = stream.set_nodelay(true);
            let _ = setsockopt(stream, sockopt::KeepAlive, &true);
        }
        if let Err(error) = tokio::io::copy_bidirectional(&mut client, &mut server).await {
            tracing::debug!(%error, "a relayed connection broke");
        }
        return;
    }
}
