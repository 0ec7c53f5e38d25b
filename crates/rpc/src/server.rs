//! The gRPC server that every service runs: mutual TLS, the shared layers, health and reflection.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use rustls::ServerConfig;
use tokio::net::TcpListener;
use tonic::body::Body;
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic_health::ServingStatus;
use tower::{Service, ServiceBuilder};

use crate::layers::{Deadline, Identify, LimitPerUser, Trace, layer};
use crate::listener::accept_unless_shedding;
use crate::reflection::Reflection;
use crate::{Credentials, Shedding, process};

/// Frees the streams of a peer that vanished. Clients notice a dead server sooner, by their own pings.
const KEEP_ALIVE: Duration = Duration::from_secs(60);
/// The gateway carries the watches of all its clients on one connection.
const MAX_STREAMS_PER_CONNECTION: u32 = 20_000;

pub struct Server {
    listener: TcpListener,
    tls: Arc<ServerConfig>,
    routes: Routes,
    names: Vec<&'static str>,
    shedding: Option<Shedding>,
}

impl Server {
    pub fn new(listener: TcpListener, credentials: &Credentials) -> Result<Self> {
        let names = vec![tonic_health::pb::health_server::SERVICE_NAME];
        Ok(Self { listener, tls: credentials.grpc_server_config()?, routes: Routes::default(), names, shedding: None })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        self.listener.local_addr().context("cannot read the listening address")
    }

    /// Adds a generated server. Its handlers get their caller from [`crate::Identity::of`].
    pub fn with<S>(mut self, service: S) -> Self
    where
        S: Service<http::Request<Body>, Response = http::Response<Body>, Error = Infallible, Future: Send + 'static>,
        S: NamedService + Clone + Send + Sync + 'static,
    {
        self.names.push(S::NAME);
        Self { routes: self.routes.add_service(service), ..self }
    }

    /// Sends clients to other replicas whenever this is on.
    pub fn shedding(self, shedding: Shedding) -> Self {
        Self { shedding: Some(shedding), ..self }
    }

    /// Serves until the future is dropped. Health is SERVING from the first answer, so call it once ready: until then,
    /// connections wait in the kernel.
    pub async fn serve(self) -> Result<()> {
        let (reporter, health) = tonic_health::server::health_reporter();
        for name in &self.names {
            reporter.set_service_status(name, ServingStatus::Serving).await;
        }
        let services: Arc<[_]> = self.names.into();
        let routes = self
            .routes
            .add_service(health)
            .add_service(Reflection::<false> { services: services.clone() })
            .add_service(Reflection::<true> { services });
        let stack = ServiceBuilder::new()
            .layer(layer(Identify))
            .layer(layer(Trace))
            .layer(layer(LimitPerUser::default()))
            .layer(layer(Deadline))
            .service(routes.prepare());
        let connections = accept_unless_shedding(self.listener, self.tls, self.shedding);
        tonic::transport::Server::builder()
            .http2_keepalive_interval(Some(KEEP_ALIVE))
            .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
            .serve_with_incoming(stack, connections.map(Ok::<_, Infallible>))
            .await
            .context("the gRPC server failed")
    }

    /// Serves beside a service's own work, until that ends or the process is told to stop.
    ///
    /// Calls under way are cut, not drained: nothing is acknowledged before it is durable, and every client retries.
    pub async fn run_with(self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let stop = process::stop_signal()?;
        tracing::info!(address = %self.address()?, "serving");
        tokio::select! {
            ended = self.serve() => ended,
            ended = work => ended,
            () = stop => Ok(()),
        }
    }
}
