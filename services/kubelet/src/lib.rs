//! One machine's facts and pods.
//!
//! | Module | Owns |
//! |---|---|
//! | `machine` | Capacity, addresses and system facts |
//! | `pod` | The lifecycle rules, as pure functions |
//! | `runtime` | The trait that carries out single steps, and its `cri`, `process` and `simulated` forms |
//! | `agent` | The loop between the store, the rules and the runtime |
//! | `supplies`, `volumes` | What pods take from the store, and their folders and mounts on the node |
//! | `probes` | The checks of running containers |
//! | `warden`, `stats`, `devices` | Pressure and eviction, what is in use, and device plugins |
//! | `server`, `registration`, `pod_range` | The gRPC services, the Node object, and the addresses that it assigns |

mod agent;
mod builtin;
mod devices;
mod kubelet;
mod logs;
mod machine;
mod node;
mod pauses;
mod pod;
mod pod_flags;
mod pod_range;
mod probes;
mod registration;
mod runtime;
mod server;
mod simulation;
mod stats;
mod supplies;
mod support;
#[cfg(test)]
mod testing;
mod volumes;
mod warden;

pub use builtin::{Builtin, run_builtin};
pub use kubelet::{Args, RuntimeChoice, run};
pub use machine::capacity::default_capacity;
pub use machine::network::default_node_ip;
pub use runtime::cri::{RegistryMirror, check_cri};
pub use simulation::{SimulatedArgs, run_simulated};

/// What a node needs of its machine, one thing at a time.
pub mod host {
    pub use crate::machine::cgroup::cgroup_version;
    pub use crate::runtime::cri::{check_cgroups, check_privileges, check_programs, cni_folder, overlay_works};
}
