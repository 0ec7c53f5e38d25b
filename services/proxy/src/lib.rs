//! One machine's Service rules, pod routes and DNS.

use std::path::PathBuf;

use muster_objects::network::{DEFAULT_CLUSTER_CIDR, Ipv4Net, parse_range};
use muster_rpc::{ServiceFlags, StoreFlags};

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
    #[arg(long, value_name = "HOST:PORT")]
    api_address: Option<String>,
    /// File that names the DNS servers for names outside the cluster
    #[arg(long, value_name = "FILE", default_value = "/etc/resolv.conf")]
    resolv_conf: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Mode {
    /// Kernel rules, pod routes and cluster DNS. It needs root
    Nftables,
    /// Only node ports and load balancer ports, relayed on loopback, for the `process` runtime
    Userspace,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (_, server) = args.service.open()?;
    tracing::debug!(?args);
    server.run_with(std::future::pending()).await
}

/// Says why this machine cannot serve Services with nftables.
pub fn check_nftables() -> Result<(), String> {
    Ok(())
}
