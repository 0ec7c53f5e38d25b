//! The vocabulary that every service shares: errors, keys, metadata, quantities and selectors. It does no I/O.

pub mod budget;
pub mod deletion;
pub mod demand;
pub mod error;
pub mod json;
mod label_selector;
mod labels;
pub mod meta;
pub mod names;
pub mod network;
pub mod placement;
pub mod pod;
pub mod quantity;
pub mod quota;
pub mod resources;
pub mod selector;
pub mod slot;
pub mod storage;
pub mod summary;
pub mod time;
pub mod well_known;
pub mod workload;

pub use error::{ApiError, Cause, Reason};
pub use label_selector::LabelSelector;
pub use labels::Labels;
pub use meta::{Condition, Key, Meta, OwnerReference};
pub use quantity::Quantity;
pub use resources::Resources;
pub use selector::Selector;
