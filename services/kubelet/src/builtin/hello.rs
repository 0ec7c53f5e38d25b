//! A web server for first steps and tests. It says who it is, and logs each request.

use std::convert::Infallible;
use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use muster_rpc::process::stop_signal;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

/// Together they bound what idle or slow clients can hold.
const MAX_CONNECTIONS: usize = 256;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(10);

pub async fn serve(address: SocketAddr) -> Result<()> {
    // As a container's first process it gets only the signals that it handles.
    let stop = stop_signal()?;
    let name = ["POD_NAME", "HOSTNAME"].into_iter().find_map(|variable| std::env::var(variable).ok());
    let name = name.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned());
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    log(format_args!("{name} is listening on {}", listener.local_addr()?));
    tokio::select! {
        () = stop => Ok(()),
        ended = accept(listener, name.into()) => ended,
    }
}

async fn accept(listener: TcpListener, name: Arc<str>) -> Result<()> {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let place = room.clone().acquire_owned().await?;
        let (stream, peer) = listener.accept().await.context("cannot accept a connection")?;
        let answering = tokio::time::timeout(CONNECTION_LIFETIME, answer(stream, peer, name.clone()));
        tokio::spawn(async move { (answering.await, place) });
    }
}

async fn answer(stream: TcpStream, peer: SocketAddr, name: Arc<str>) -> hyper::Result<()> {
    let service = service_fn(|request: Request<_>| {
        log(format_args!("{} {:?} from {}", request.method(), request.uri().path(), peer.ip()));
        std::future::ready(Ok::<_, Infallible>(Response::new(format!("Hello from {name}\n"))))
    });
    http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service).await
}

/// A log that nobody reads is no reason to stop serving.
fn log(line: std::fmt::Arguments) {
    let _ = writeln!(std::io::stdout(), "{line}");
}
