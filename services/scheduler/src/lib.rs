//! Places pods on nodes, and says why one fits nowhere.

mod cluster;
mod controller;
mod filters;
mod node;
mod planner;
mod pod;
mod queue;

use muster_control::{Store, lead};
use muster_rpc::{Service, ServiceFlags, StoreFlags};

use crate::controller::Scheduler;

/// What `crates/simulation` drives.
#[doc(hidden)]
pub mod simulated {
    pub use crate::controller::write_for;
    pub use crate::node::Node;
    pub use crate::planner::{Decision, Planner};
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
    let term = async |store: Store| muster_control::run(Scheduler::new(&store), &store).await;
    server.run_with(lead(&store, Service::Scheduler.name(), term)).await
}
