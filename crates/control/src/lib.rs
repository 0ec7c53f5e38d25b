//! The controller library: store client, list-and-watch, work queue, back-off, leadership and events.
//!
//! A controller keeps [`Mirror`]s of slim views, implements [`Controller`] with a pure planner, and hands itself to
//! [`run`] inside [`lead`].

mod backoff;
mod causes;
mod checkpoint;
mod controller;
mod demand;
mod events;
mod feed;
mod index;
mod leader;
mod mirror;
mod pace;
mod queue;
mod store;
pub mod writes;

pub use backoff::Backoff;
pub use checkpoint::Checkpoint;
pub use controller::{Controller, Plan, run};
pub use demand::{while_any, while_any_of};
pub use events::{Recorder, Severity, Subject};
pub use feed::{Feed, Update};
pub use index::Index;
pub use leader::{lead, lead_at};
pub use mirror::{Cache, Change, Mirror};
pub use pace::Pace;
pub use queue::WorkQueue;
pub use store::{Outcome, Store, Watch};

/// What `crates/simulation` drives.
#[doc(hidden)]
pub mod simulated {
    pub use crate::controller::{Batch, Executor};
    pub use crate::feed::Progress;
}
