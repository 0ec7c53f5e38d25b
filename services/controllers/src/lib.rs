//! Garbage collection, namespace deletion and event expiry.

mod collector;
mod events;

use std::time::Duration;

use muster_control::{Store, lead};
use muster_rpc::{Service, ServiceFlags, StoreFlags};

use crate::collector::Collector;
use crate::events::{EventSweeper, Retention};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    service: ServiceFlags,
    #[command(flatten)]
    store: StoreFlags,
    /// How long an event is kept after it last happened
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
    event_ttl: Duration,
    /// The most events kept; beyond it, the oldest go early
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    max_events: usize,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (credentials, server) = args.service.open()?;
    let store = Store::connect(&credentials, &args.store)?;
    let retention = Retention { time_to_live: args.event_ttl, max_events: args.max_events };
    let term = async |store: Store| {
        tokio::select! {
            never = muster_control::run(Collector::new(&store), &store) => never,
            never = muster_control::run(EventSweeper::new(&store, retention), &store) => never,
        }
    };
    server.run_with(lead(&store, Service::Controllers.name(), term)).await
}
