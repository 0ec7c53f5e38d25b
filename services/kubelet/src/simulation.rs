//! `muster simulated-nodes`: many nodes in one process, each with its own identity, server and link to the store.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use muster_control::Store;
use muster_objects::resources::{CPU, EPHEMERAL_STORAGE, MEMORY, PODS};
use muster_proto::v1::SystemInfo;
use muster_rpc::process::stop_signal;
use muster_rpc::{Authority, Credentials, Identity, Server, StoreFlags, listen};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::agent::Agent;
use crate::logs::Changes;
use crate::machine::capacity::Amounts;
use crate::machine::network::PodRange;
use crate::machine::{Gauge, Machine, system};
use crate::node::Node;
use crate::runtime::Wakes;
use crate::runtime::simulated::Simulated;

/// Each node's pods get a /24 from here on, which is never dialled.
const FIRST_POD_RANGE: Ipv4Addr = Ipv4Addr::new(10, 128, 0, 0);
/// Their ranges then end below those of real nodes, at 10.244.0.0.
const MAX_COUNT: i64 = 25_000;
/// More handshakes at once would only make each miss its deadline.
const STARTING_AT_ONCE: usize = 32;

/// Run nodes on which pods are Running at once, for tests at scale
#[derive(Debug, clap::Args)]
pub struct SimulatedArgs {
    /// Folder that holds the cluster's ca.crt and ca.key, from which each node gets its credentials
    #[arg(long, value_name = "DIR")]
    ca_dir: PathBuf,
    /// How many nodes to run, named from sim-1 on
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_COUNT))]
    count: u32,
    /// Address of sim-1's gRPC server; the other nodes take free ports on the same IP
    #[arg(long, value_name = "IP:PORT")]
    listen: SocketAddr,
    #[command(flatten)]
    store: StoreFlags,
}

pub async fn run_simulated(args: SimulatedArgs) -> Result<()> {
    let stop = stop_signal()?;
    tokio::select! {
        ended = run_nodes(&args) => ended,
        () = stop => Ok(()),
    }
}

async fn run_nodes(args: &SimulatedArgs) -> Result<()> {
    let authority = Authority::load(&args.ca_dir)?;
    let (starting, mut nodes) = (Arc::new(Semaphore::new(STARTING_AT_ONCE)), JoinSet::new());
    for number in 1..=args.count {
        let turn = starting.clone().acquire_owned().await?;
        nodes.spawn(node(args, &authority, number).with_context(|| format!("cannot start sim-{number}"))?.run(turn));
    }
    tracing::info!(count = args.count, "serving");
    nodes.join_next().await.unwrap_or(Ok(Ok(())))?
}

fn node(args: &SimulatedArgs, authority: &Authority, number: u32) -> Result<Node> {
    let (name, ip) = (format!("sim-{number}"), args.listen.ip());
    let address = if ip.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { ip };
    let credentials = Credentials::from_pems(&authority.issue(&Identity::node(&name), &[address.to_string()])?)?;
    let server = Server::new(listen(if number == 1 { args.listen } else { SocketAddr::new(ip, 0) })?, &credentials)?;
    let capacity = Amounts::of([
        (CPU, Some(32_000)),
        (MEMORY, Some(128 << 30)),
        (EPHEMERAL_STORAGE, Some(500 << 30)),
        (PODS, Some(110)),
    ]);
    let system = SystemInfo { os_image: "Simulated".into(), kernel_version: "simulated".into(), ..system::basics() };
    let machine = Machine::measure(&name, address, system, Gauge::Fixed(capacity), Vec::new());
    let runtime = Simulated::new(PodRange::around(Ipv4Addr::from_bits(FIRST_POD_RANGE.to_bits() + (number << 8))));
    let agent = Agent::new(machine, Box::new(runtime), Store::connect(&credentials, &args.store)?, None);
    Ok(Node {
        agent,
        server,
        credentials,
        wakes: Wakes::default(),
        log_changes: Changes::default(),
        labels: Vec::new(),
        range: None,
        is_joined: false,
    })
}
