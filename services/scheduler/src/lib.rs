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

use muster_control::{Store, lead};
use muster_proto::v1::scheduler_service_server::SchedulerServiceServer;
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
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (credentials, server) = args.service.open()?;
    let store = Store::connect(&credentials, &args.store)?;
    let leader = Leader::default();
    let api = SchedulerServiceServer::new(Api { store: store.clone(), leader: leader.clone() });
    let term = async |store: Store| muster_control::run(Scheduler::new(&store, &leader), &store).await;
    server.with(api).run_with(lead(&store, Service::Scheduler.name(), term)).await
}
