//! A pod's lifecycle, as pure functions: from its object, what the runtime shows and the time, to the next steps and
//! the status. Nothing here does I/O.

pub mod admission;
pub mod ending;
pub mod environment;
pub mod history;
pub mod hook;
pub mod memory;
pub mod names;
pub mod plan;
pub mod probe;
pub mod projection;
pub mod pull_secrets;
pub mod service_links;
pub mod spec;
pub mod status;
pub mod sysctls;
pub mod token_volume;
pub mod unsupported;

#[cfg(test)]
mod tests;
