//! Times as the API shows them.

use jiff::Timestamp;

/// The time without its fraction. Objects hold whole seconds, so only these compare equal after a round trip.
pub fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}

/// Such as `2026-01-02T03:04:05Z`.
pub fn format(time: Timestamp) -> String {
    whole_seconds(time).to_string()
}
