//! Admits nodes and gives them pod ranges, renews certificates, probes the kubelets, records what they report, and
//! evicts the pods of dead nodes.

mod board;
mod controller;
mod fleet;
mod join;
mod liveness;
mod pressure;
mod prober;
mod ranges;
mod registry;
mod renewal;
mod service;
mod sources;
mod status;
mod views;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use muster_control::{Store, lead};
use muster_proto::v1::certificate_service_server::CertificateServiceServer;
use muster_proto::v1::join_service_server::JoinServiceServer;
use muster_proto::v1::node_status_service_server::NodeStatusServiceServer;
use muster_rpc::authority::LifetimeFlag;
use muster_rpc::flags::host_and_port;
use muster_rpc::{Authority, Certificate, Credentials, Service, ServiceFlags, StoreFlags, joining};
use tokio::sync::mpsc;

use crate::board::Board;
use crate::controller::NodeController;
use crate::join::Door;
use crate::liveness::Timing;
pub use crate::ranges::RangeFlags;
use crate::registry::Registry;
use crate::renewal::Renewer;
use crate::sources::Source;
pub use crate::sources::SourceFlags;

/// What `crates/simulation` drives.
#[doc(hidden)]
pub mod simulated {
    pub use crate::fleet::{Fleet, Name};
    pub use crate::liveness::{Question, Testimony, Timing};
    pub use crate::views::{Node, Pod};
}

/// Joins that wait for this process to lead. Further ones wait in their calls.
const MAX_QUEUED_JOINS: usize = 64;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    service: ServiceFlags,
    #[command(flatten)]
    store: StoreFlags,
    /// How often each kubelet is probed
    #[arg(long, value_name = "DURATION", default_value = "500ms", value_parser = probe_time)]
    node_monitor_period: Duration,
    /// How long a kubelet may be silent before its node is Unknown; at least three periods
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = probe_time)]
    node_monitor_grace_period: Duration,
    /// How long a node may be Unknown before its pods are deleted
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    pod_eviction_timeout: Duration,
    #[command(flatten)]
    ranges: RangeFlags,
    #[command(flatten)]
    sources: SourceFlags,
    /// Folder that holds the cluster's ca.crt and ca.key, with which to renew certificates and admit nodes
    #[arg(long, value_name = "DIR")]
    ca_dir: Option<PathBuf>,
    #[command(flatten)]
    lifetime: LifetimeFlag,
    /// Address at which machines join
    #[arg(long, value_name = "IP:PORT", requires_all = ["ca_dir", "advertise_store", "advertise_renewal"])]
    join_listen: Option<SocketAddr>,
    /// Addresses at which joined nodes reach the store
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', value_parser = host_and_port)]
    advertise_store: Vec<String>,
    /// Address at which joined nodes reach this service's gRPC server
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    advertise_renewal: Option<String>,
}

fn probe_time(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let sensible = Duration::from_millis(10)..=Duration::from_secs(3600);
    if sensible.contains(&time) { Ok(time) } else { Err("must be between 10ms and 1h".into()) }
}

/// A token with which machines can join, for `ttl`, the cluster whose authority is in `ca_dir`.
pub fn join_token(ca_dir: &Path, ttl: Duration) -> Result<String> {
    Ok(Authority::load(ca_dir)?.token(ttl)?.reveal())
}

pub async fn run(mut args: Args) -> Result<()> {
    let timing = Timing {
        period: args.node_monitor_period,
        silence: args.node_monitor_grace_period,
        eviction_timeout: args.pod_eviction_timeout,
    };
    // With fewer, one late answer would make a node Unknown.
    anyhow::ensure!(
        timing.silence >= 3 * timing.period,
        "--node-monitor-grace-period must be at least three times --node-monitor-period"
    );
    args.ranges.check()?;
    let source = Source::open(&args.sources)?;
    let authority = args.ca_dir.as_deref().map(Authority::load).transpose()?;
    let authority = authority.map(|authority| Arc::new(authority.with_lifetime(args.lifetime)));
    if authority.is_some() {
        args.service.renew_from = None;
    }
    let (credentials, server) = args.service.open()?;
    if let Some(authority) = &authority {
        renew_own_certificate(&credentials, authority.clone(), args.service.credentials)?;
    }
    let store = Store::connect(&credentials, &args.store)?;
    let (credentials, board) = (Arc::new(credentials), Board::default());
    let server = server
        .with(NodeStatusServiceServer::new(service::Api::new(store.clone(), board.clone())))
        .with(CertificateServiceServer::new(Renewer { authority: authority.clone(), store: store.clone() }));

    let (applications, mut applied) = mpsc::channel(MAX_QUEUED_JOINS);
    let join_port = args.join_listen.map(muster_rpc::listen).transpose()?;
    let admit = async {
        let (Some(listener), Some(authority), Some(renewal_address)) = (join_port, authority, args.advertise_renewal)
        else {
            return std::future::pending().await;
        };
        let (ca, store, ranges) = (authority.certificate().to_owned(), store.clone(), args.ranges.clone());
        let door =
            Door { authority, store, ranges, store_addresses: args.advertise_store, renewal_address, applications };
        let door = JoinServiceServer::new(door).max_decoding_message_size(join::MAX_REQUEST_BYTES);
        joining::serve(listener, &credentials, &ca, door).await
    };
    let term = async |store: Store| {
        let health = NodeController::new(&store, credentials.clone(), timing, board.clone());
        tokio::select! {
            never = muster_control::run(health, &store) => never,
            never = muster_control::run(Registry::new(&store, &args.ranges, &mut applied), &store) => never,
            never = sources::run(source.as_ref(), &store, timing.silence) => never,
        }
    };
    let work = async {
        tokio::select! {
            ended = admit => ended,
            never = lead(&store, Service::NodeController.name(), term) => never,
        }
    };
    server.run_with(work).await
}

/// It needs no connection for this, so it recovers even from a certificate that has expired.
fn renew_own_certificate(credentials: &Credentials, authority: Arc<Authority>, folder: PathBuf) -> Result<()> {
    let Certificate { identity, hosts, .. } = credentials.certificate()?;
    let certify = move |public_key: Vec<u8>| std::future::ready(authority.certify(&identity, &hosts, &public_key));
    tokio::spawn(muster_rpc::renewal::keep_fresh(credentials.clone(), folder, certify));
    Ok(())
}
