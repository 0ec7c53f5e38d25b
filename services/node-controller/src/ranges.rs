//! The flags that name the cluster's address ranges.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use muster_objects::network::{DEFAULT_CLUSTER_CIDR, DEFAULT_SERVICE_RANGE, Ipv4Net, overlap, parse_range};

/// Bounds the pool at 65,536 blocks, as Kubernetes does.
const MAX_BLOCK_BITS: u8 = 16;

#[derive(Clone, Debug, clap::Args)]
pub struct RangeFlags {
    /// Addresses of all pods. Each node gets a part
    #[arg(long, value_name = "CIDR", default_value = DEFAULT_CLUSTER_CIDR, value_parser = parse_range)]
    pub cluster_cidr: Ipv4Net,
    /// Prefix length of each node's part
    #[arg(long, value_name = "BITS", default_value_t = 24, value_parser = clap::value_parser!(u8).range(16..=30))]
    pub node_cidr_mask_size: u8,
    /// Addresses of Services
    #[arg(long, visible_alias = "portal-net", value_name = "CIDR", default_value = DEFAULT_SERVICE_RANGE, value_parser = parse_range)]
    pub service_cluster_ip_range: Ipv4Net,
}

impl RangeFlags {
    pub fn check(&self) -> Result<()> {
        let Self { cluster_cidr: pods, node_cidr_mask_size: mask, service_cluster_ip_range: services } = *self;
        ensure!(!overlap(pods, services), "--cluster-cidr {pods} overlaps --service-cluster-ip-range {services}");
        ensure!(pods.prefix_len() <= mask, "--cluster-cidr {pods} is too small for one node's /{mask}");
        ensure!(
            mask - pods.prefix_len() <= MAX_BLOCK_BITS,
            "--cluster-cidr {pods} holds more than 65536 ranges of --node-cidr-mask-size {mask}"
        );
        Ok(())
    }

    /// A machine inside either range would lose its traffic to the cluster's routes and rules.
    pub fn check_machine(&self, address: Ipv4Addr) -> Result<()> {
        let ranges =
            [("--cluster-cidr", self.cluster_cidr), ("--service-cluster-ip-range", self.service_cluster_ip_range)];
        for (flag, range) in ranges {
            ensure!(
                !range.contains(&address),
                "this machine's address {address} overlaps the cluster's {flag} {range}"
            );
        }
        Ok(())
    }
}
