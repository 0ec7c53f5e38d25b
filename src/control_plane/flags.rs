//! The flags that `muster up` and `muster server` share.

use std::ops::RangeInclusive;

use muster_node_controller::{RangeFlags, SourceFlags};
use muster_rpc::authority::LifetimeFlag;
use muster_store::{EtcdFlags, parse_ports};

#[derive(Debug, clap::Args)]
pub struct ControlPlaneFlags {
    /// Another name or address under which clients reach the Kubernetes API
    #[arg(long, value_name = "HOST")]
    pub tls_san: Vec<String>,
    /// How long a node may stay dead before its pods are deleted
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    pub pod_eviction_timeout: humantime::Duration,
    /// How long an event is kept after it last happened
    #[arg(long, value_name = "DURATION", default_value = "1h")]
    pub event_ttl: humantime::Duration,
    /// How often each quota's status is checked against the objects
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    pub resource_quota_sync_period: humantime::Duration,
    /// Add a JSON line to this file for each write, with who asked and how it ended
    #[arg(long, value_name = "FILE")]
    pub audit_log_path: Option<std::path::PathBuf>,
    #[command(flatten)]
    pub ranges: RangeFlags,
    /// Ports that Services may take on every node
    #[arg(long, value_name = "FIRST-LAST", default_value = "30000-32767", value_parser = parse_ports)]
    pub service_node_port_range: RangeInclusive<u32>,
    #[command(flatten)]
    pub lifetime: LifetimeFlag,
    #[command(flatten)]
    pub etcd: EtcdFlags,
    #[command(flatten, next_help_heading = "Nodes from a list or a provider")]
    pub sources: SourceFlags,
}
