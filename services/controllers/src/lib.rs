//! Endpoints, quota checks, garbage collection, namespace deletion and event expiry.

mod budgets;
mod collector;
mod config_roll;
mod deployments;
mod endpoints;
mod events;
mod quota;
mod volumes;
mod workloads;

use std::net::SocketAddrV4;
use std::time::Duration;

use muster_control::{Store, lead};
use muster_objects::network::check_endpoint_address;
use muster_rpc::{Service, ServiceFlags, StoreFlags};

use crate::collector::Collector;
#[doc(hidden)]
pub use crate::deployments::Rollouts;
use crate::endpoints::EndpointsController;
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
    /// How often each quota's status is checked against the objects
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_period)]
    resource_quota_sync_period: Duration,
    /// The gateways' addresses as pods reach them, which become the endpoints of the Service `kubernetes`
    #[arg(long, value_name = "IP:PORT,...", value_delimiter = ',', value_parser = parse_endpoint)]
    advertise_api: Vec<SocketAddrV4>,
}

fn parse_endpoint(text: &str) -> Result<SocketAddrV4, &'static str> {
    let address = text.parse::<SocketAddrV4>().ok().filter(|address| address.port() != 0);
    let address = address.ok_or("expected an IPv4 address and a port, such as 192.0.2.1:6443")?;
    check_endpoint_address((*address.ip()).into()).map(|()| address)
}

fn parse_period(text: &str) -> Result<Duration, String> {
    let period = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if period.is_zero() { Err("must be longer than zero".into()) } else { Ok(period) }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (credentials, server) = args.service.open()?;
    let store = Store::connect(&credentials, &args.store)?;
    let retention = Retention { time_to_live: args.event_ttl, max_events: args.max_events };
    let term = async |store: Store| {
        tokio::select! {
            never = muster_control::run(Collector::new(&store), &store) => never,
            never = muster_control::run(EndpointsController::new(&store, &args.advertise_api), &store) => never,
            never = muster_control::run(EventSweeper::new(&store, retention), &store) => never,
            never = config_roll::run(&store) => never,
            never = deployments::run(&store) => never,
            never = budgets::run(&store) => never,
            never = workloads::run(&store) => never,
            never = quota::run(&store, args.resource_quota_sync_period) => never,
            never = volumes::run(&store) => never,
        }
    };
    server.run_with(lead(&store, Service::Controllers.name(), term)).await
}
