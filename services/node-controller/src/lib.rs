//! Probes the kubelets, records what they report, and evicts the pods of dead nodes.

mod board;
mod controller;
mod fleet;
mod liveness;
mod prober;
mod service;
mod status;
mod views;

use std::sync::Arc;
use std::time::Duration;

use muster_control::{Store, lead};
use muster_proto::v1::node_status_service_server::NodeStatusServiceServer;
use muster_rpc::{Service, ServiceFlags, StoreFlags};

use crate::board::Board;
use crate::controller::NodeController;
use crate::liveness::Timing;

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
}

fn probe_time(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let sensible = Duration::from_millis(10)..=Duration::from_secs(3600);
    if sensible.contains(&time) { Ok(time) } else { Err("must be between 10ms and 1h".into()) }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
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
    let (credentials, server) = args.service.open()?;
    let store = Store::connect(&credentials, &args.store)?;
    let (credentials, board) = (Arc::new(credentials), Board::default());
    let term = async |store: Store| {
        muster_control::run(NodeController::new(&store, credentials.clone(), timing, board.clone()), &store).await
    };
    server
        .with(NodeStatusServiceServer::new(service::Api::new(store.clone(), board.clone())))
        .run_with(lead(&store, Service::NodeController.name(), term))
        .await
}
