//! A whole cluster in one thread, on a virtual clock. A seed decides its shape, its faults and what its users do.
//!
//! ```text
//! faults, users --> world --> processes --> planners (real) --> calls --> store (real)
//!                     |           ^------------ watches <-----------------------+
//!                     +--> kubelets, probes               checks <-- books <----+
//! ```

mod books;
mod calls;
mod checks;
mod faults;
mod kubelets;
mod network;
mod planners;
mod probes;
mod processes;
mod report;
mod users;
mod watches;
mod world;

pub use crate::report::{Check, Counts, Report, Violation};
use crate::world::World;

/// A fault in the simulation's own wiring, which shows that a check can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Plant {
    /// Writes do not carry their leader's term
    NoFencing,
    /// A key is planned again before the mirrors have seen its writes
    NoCatchUp,
    /// A create of unknown outcome is repeated under a new name
    RenamedRetry,
    /// Witnesses never admit to reaching a node
    LyingWitness,
    /// The store loads no quota when it restarts
    ForgottenQuota,
    /// Kubelets report room for one pod too many
    InflatedRoom,
    /// Watches drop some events
    WatchGaps,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub plant: Option<Plant>,
    /// Whether to fill [`Report::trace`].
    pub trace: bool,
}

/// Runs one seed until the cluster has converged, or a check fails.
pub fn run(seed: u64, options: Options) -> Report {
    let mut report = Report::new(options.trace);
    let ended = World::new(seed, options.plant, &mut report).and_then(|mut world| world.run());
    report.violation = ended.err().map(|error| {
        error.downcast().unwrap_or_else(|error| Violation { check: Check::Model, message: format!("{error:#}") })
    });
    report
}
