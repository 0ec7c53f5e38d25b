//! One machine's Service rules, pod routes and DNS.

mod catalog;
mod dns;
mod drain;
mod frontends;
mod netlink;
mod program;
mod proxy;
mod relay;
mod routes;
mod rules;
mod saved;
mod topology;
mod trouble;
mod userspace;
mod views;

use std::path::PathBuf;

use anyhow::Context;
use muster_control::Store;
use muster_objects::network::{DEFAULT_CLUSTER_CIDR, Ipv4Net, parse_range};
use muster_proto::v1::drain_service_server::DrainServiceServer;
use muster_rpc::flags::host_and_port;
use muster_rpc::{ServiceFlags, StoreFlags};
use tokio::signal::unix::{SignalKind, signal};

use crate::drain::Drainer;
use crate::proxy::Proxy;
pub use crate::routes::kernel::{VXLAN_PORT, check_device};
pub use crate::rules::check_nftables;
use crate::trouble::Alarm;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    service: ServiceFlags,
    #[command(flatten)]
    store: StoreFlags,
    /// How Services are served
    #[arg(long, value_enum, default_value_t = Mode::Nftables)]
    mode: Mode,
    /// The range that holds every node's pod range
    #[arg(long, value_name = "RANGE", default_value = DEFAULT_CLUSTER_CIDR, value_parser = parse_range)]
    cluster_cidr: Ipv4Net,
    /// Relay the Service `kubernetes` to this address, for a gateway that pods cannot reach themselves
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    api_address: Option<String>,
    /// File that names the DNS servers for names outside the cluster
    #[arg(long, value_name = "FILE", default_value = "/etc/resolv.conf")]
    resolv_conf: PathBuf,
    /// Folder in which to keep the last Services and routes, for a start while the store is away [default: keep nothing]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Mode {
    /// Kernel rules, pod routes and cluster DNS. It needs root
    Nftables,
    /// Only node ports and load balancer ports, relayed on loopback, for the `process` runtime
    Userspace,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut removal = signal(SignalKind::user_defined1()).context("cannot handle SIGUSR1")?;
    let (credentials, server) = args.service.open()?;
    let identity = credentials.identity();
    let node = identity.proxy_node().with_context(|| format!("{:?} is not a proxy's identity", identity.user()))?;
    let mut _lock = None;
    if args.mode == Mode::Nftables {
        tokio::task::spawn_blocking(check_nftables).await?.map_err(anyhow::Error::msg)?;
        _lock = Some(rules::lock(node, args.cluster_cidr)?);
    }
    let store = Store::connect(&credentials, &args.store)?;
    let proxy = Proxy {
        node: node.into(),
        mode: args.mode,
        cluster: args.cluster_cidr,
        api_address: args.api_address,
        resolv_conf: args.resolv_conf,
        alarm: Alarm::new(&store, node),
        checkpoint: args.data_dir.as_deref().map(saved::checkpoint),
        catalog: Default::default(),
        topology: Default::default(),
        peers: Default::default(),
    };
    let drainer = Drainer::new(node, credentials.clone(), proxy.catalog.subscribe(), proxy.peers.subscribe());
    let server = server.with(DrainServiceServer::new(drainer));
    // On SIGTERM the rules stay, so that a restart interrupts no Service.
    let ended = tokio::select! {
        ended = server.run_with(proxy.run(&store)) => Some(ended),
        _ = removal.recv() => None,
    };
    proxy.save().await;
    match ended {
        Some(ended) => ended,
        None => proxy.clean_up().await,
    }
}
