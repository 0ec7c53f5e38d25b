//! The Kubernetes HTTP API, as a stateless translation onto the store.
//!
//! The gateway learns who is calling, and the store judges what they may do. Nothing here knows one kind from another,
//! except for the routes that only pods have. Objects pass through as the bytes that the store holds.

mod api;
mod authenticate;
mod body;
mod catalog;
mod definitions;
mod delete;
mod describe;
mod discovery;
mod encoding;
mod evict;
mod https;
mod kubelets;
mod list;
mod logs;
mod metrics;
mod negotiate;
mod openapi;
mod overview;
mod query;
mod rate;
mod render;
mod reply;
mod reviews;
mod route;
mod share;
mod tunnel;
mod watch;
mod write;
mod yaml;

use std::net::SocketAddr;

use muster_control::Store;
use muster_rpc::{ServiceFlags, StoreFlags};

use crate::api::Api;

/// Serves the Kubernetes API to kubectl and other clients
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    service: ServiceFlags,
    #[command(flatten)]
    store: StoreFlags,
    /// Address of the Kubernetes API
    #[arg(long, value_name = "IP:PORT")]
    https_listen: SocketAddr,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (credentials, server) = args.service.open()?;
    let listener = muster_rpc::listen(args.https_listen)?;
    tracing::info!(address = %listener.local_addr()?, "serving the Kubernetes API");
    let tls = credentials.https_server_config()?;
    let api = Api::new(Store::connect(&credentials, &args.store)?, credentials);
    server.run_with(https::serve(muster_rpc::listener::accept_tls(listener, tls), api)).await
}
