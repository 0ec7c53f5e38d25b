//! Keeps each ReplicationController and ReplicaSet at its number of pods.

mod controller;
mod cover;
mod exemption;
mod host;
mod message;
mod pace;
mod plan;
mod pod;
mod ranking;
mod rebalance;
mod replicas;
mod service;
mod set;
mod slot;
mod steps;

use std::time::Duration;

use muster_control::{Store, lead};
use muster_proto::v1::replication_controller_service_server::ReplicationControllerServiceServer;
use muster_rpc::{Service, ServiceFlags, StoreFlags};

use crate::controller::ReplicaController;

/// What `crates/simulation` drives.
#[doc(hidden)]
pub mod simulated {
    pub use crate::pod::Pod;
    pub use crate::replicas::{Replicas, Uid};
    pub use crate::set::{REPLICA_SET, REPLICATION_CONTROLLER, Set};
}

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    service: ServiceFlags,
    #[command(flatten)]
    store: StoreFlags,
    /// The node controller's timeout. Pods whose template tolerates a lost node for longer get no spare
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    pod_eviction_timeout: Duration,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (credentials, server) = args.service.open()?;
    let store = Store::connect(&credentials, &args.store)?;
    let term = async |store: Store| {
        muster_control::run(ReplicaController::new(&store, args.pod_eviction_timeout), &store).await
    };
    server
        .with(ReplicationControllerServiceServer::new(service::Api::new(store.clone())))
        .run_with(lead(&store, Service::ReplicationController.name(), term))
        .await
}
