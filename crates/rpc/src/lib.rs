//! What makes a process a Muster service: identity, mutual TLS, and the gRPC server and client stacks.

pub mod authority;
mod certificate;
pub mod client;
pub mod credentials;
pub mod files;
pub mod flags;
pub mod host;
pub mod identity;
pub mod joining;
mod layers;
pub mod lean;
pub mod listener;
pub mod process;
mod reflection;
pub mod renewal;
pub mod server;
mod shedding;
pub mod status;
pub mod token;

pub use authority::Authority;
pub use certificate::Certificate;
pub use credentials::Credentials;
pub use flags::{ServiceFlags, StoreFlags};
pub use identity::{Identity, Service};
pub use listener::listen;
pub use server::Server;
pub use shedding::Shedding;
