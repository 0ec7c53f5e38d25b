//! The commands for people without kubectl. They speak the Kubernetes API over HTTPS, and but for `status` and `why`
//! know kinds only through discovery and the server's tables.

mod api;
mod apply;
mod commands;
mod discovery;
mod kubeconfig;
mod manifest;
pub mod output;
mod results;
mod table;
mod transport;

pub use api::Api;
pub use apply::apply_manifests;
pub use commands::{Command, run};
pub use kubeconfig::{failover_kubeconfig_text, kubeconfig_text};
pub use manifest::{Manifest, parse_manifests, read_manifests};
