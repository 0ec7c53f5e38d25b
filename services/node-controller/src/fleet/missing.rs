//! A node that does not exist, though pods may name it.

use std::time::Duration;

use muster_control::writes;
use muster_objects::Key;
use muster_objects::well_known::PODS;
use muster_proto::v1::Preconditions;

use super::{Sequel, Step};
use crate::liveness::Liveness;
use crate::views::Pod;

/// For a node that pods name to appear.
const GRACE: Duration = Duration::from_secs(30);

pub struct Missing {
    since: Duration,
    /// A store version at which it was seen to be deleted, or zero. A later pod may be meant for a new node of the name.
    absent_at: u64,
    overdue: bool,
}

impl Missing {
    pub fn new(since: Duration, absent_at: u64) -> Self {
        Self { since, absent_at, overdue: false }
    }

    pub fn was_seen_deleted(&self) -> bool {
        self.absent_at > 0
    }

    pub fn has_waited(&self, clock: Duration) -> bool {
        clock - self.since >= GRACE
    }

    /// Decides whether the next plan removes all of its pods.
    pub fn falls_due(&mut self, liveness: &Liveness) -> bool {
        self.overdue = self.has_waited(liveness.clock()) && liveness.may_touch_pods();
        self.overdue
    }

    /// No kubelet will ever confirm that these pods have stopped, so they get no grace period.
    pub fn remove_pods(&mut self, pods: &[(&Key, &Pod)], clock: Duration) -> Vec<Step> {
        // Replacements that name the same node get a grace of their own.
        let overdue = std::mem::take(&mut self.overdue);
        if overdue {
            self.since = clock;
        }
        pods.iter()
            .filter(|(_, pod)| pod.grace_seconds != Some(0) && (overdue || pod.version <= self.absent_at))
            .map(|(key, pod)| writes::delete(writes::target(PODS, key), Preconditions::uid(&pod.uid), Some(0)))
            .map(|write| (write, Sequel::Nothing))
            .collect()
    }
}
