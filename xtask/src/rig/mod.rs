//! Throw-away compose clusters, and the faults to put them through. Nothing here touches the host's own network rules.

mod network;
mod project;
mod replicated;
mod writes;

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;

pub use self::network::Packets;
pub use self::project::{ComposeFile, Images, Project};
pub use self::replicated::{MACHINES, NODES, Replicated, condition, is_ready};
pub use self::writes::{Outage, lose_machine};

/// Long enough for a busy machine. It only bounds how long a failure takes to show.
const PATIENCE: Duration = Duration::from_secs(120);
/// A probe starts a process, so it is not cheap.
const POLL: Duration = Duration::from_millis(300);

pub fn docker(words: &[&str]) -> Result<String> {
    crate::output(Command::new("docker").args(words))
}

/// The first success of `probe`, or in the end its last error.
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Result<T>) -> Result<T> {
    let give_up = Instant::now() + PATIENCE;
    loop {
        match probe() {
            Err(_) if Instant::now() < give_up => std::thread::sleep(POLL),
            last => return last.map_err(|error| error.context(format!("not within {PATIENCE:?}: {what}"))),
        }
    }
}
