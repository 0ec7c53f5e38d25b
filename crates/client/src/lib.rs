//! The commands for people without kubectl. They speak the Kubernetes API over HTTPS, and know kinds only through
//! discovery and the server's tables.

mod api;
mod apply;
mod commands;
mod discovery;
mod kubeconfig;
mod manifest;
mod output;
mod table;
mod transport;

pub use api::Api;
pub use apply::apply_manifests;
pub use commands::{Command, run};
pub use kubeconfig::{failover_kubeconfig_text, kubeconfig_text};
pub use manifest::{Manifest, parse_manifests, read_manifests};
