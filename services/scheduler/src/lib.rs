//! Places pods on nodes, and says why one fits nowhere.

mod census;
mod cluster;
mod controller;
mod decision;
mod explain;
mod families;
mod filters;
mod hosts;
mod news;
mod node;
mod outlook;
mod planner;
mod pod;
mod preemption;
mod queue;
mod ranking;
mod refusal;
mod rules;
mod shared;
mod volumes;

use std::net::SocketAddr;

use muster_control::{Store, lead_at};
use muster_proto::v1::scheduler_service_server::SchedulerServiceServer;
use muster_rpc::host::address_towards;
use muster_rpc::{Service, ServiceFlags, StoreFlags};

use crate::controller::Scheduler;
use crate::explain::{Api, Leader};

/// What `crates/simulation` and the benchmark drive.
#[doc(hidden)]
pub mod simulated {
    pub use crate::decision::{Decision, Step, write_for};
    pub use crate::node::Node;
    pub use crate::planner::Planner;
    pub use crate::pod::Pod;
}

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    service: ServiceFlags,
    #[command(flatten)]
    store: StoreFlags,
    /// Where gateways reach this scheduler [default: its own address towards the store, at the port that it listens on]
    #[arg(long, value_name = "HOST:PORT", value_parser = muster_rpc::flags::host_and_port)]
    advertise_address: Option<String>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (credentials, server) = args.service.open()?;
    let store = Store::connect(&credentials, &args.store)?;
    let leader = Leader::default();
    let api = SchedulerServiceServer::new(Api { store: store.clone(), leader: leader.clone() });
    let term = async |store: Store| muster_control::run(Scheduler::new(&store, &leader), &store).await;
    let listening = server.address()?;
    let address = async || match &args.advertise_address {
        Some(given) => given.clone(),
        None => reachable(listening, &args.store).await.to_string(),
    };
    server.with(api).run_with(lead_at(&store, Service::Scheduler.name(), address, term)).await
}

async fn reachable(listening: SocketAddr, StoreFlags { store }: &StoreFlags) -> SocketAddr {
    for address in store.iter().filter(|_| listening.ip().is_unspecified()) {
        if let Ok(own) = address_towards(address).await {
            return (own, listening.port()).into();
        }
    }
    listening
}
