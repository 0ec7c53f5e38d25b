//! What is remembered of a pod while work on it is under way. Losing it, as in a restart, only brings a retry forward
//! or starts a grace period anew.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Container;

use super::probe::Verdict;
use super::spec::image_of;
use crate::runtime::Fault;
use crate::support::after;

pub const PULL_FAILED: &str = "ErrImagePull";
pub const NEVER_PULLED: &str = "ErrImageNeverPull";
/// Registries are shared and rate-limited, so pulls back off as in Kubernetes: from 10 seconds to 5 minutes.
const PULL_BACK_OFF: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(300));
/// Other faults are local, cheap to retry and often brief.
const LOCAL_BACK_OFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
/// How long a failed pull shows as such before it shows as a back-off.
const PULL_FAILURE_SHOWN: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub struct Memory {
    /// The node's own cap on the pause between crashes.
    pub max_back_off: Option<Duration>,
    /// When a pod that is ending runs out of grace.
    pub kill_at: Option<Timestamp>,
    /// Runs that were stopped to make way for another: for a changed image, or a failed probe.
    pub replaced: HashSet<String>,
    /// Of the runs that are probed.
    pub verdicts: HashMap<String, Verdict>,
    /// Sandboxes that have been stopped.
    pub released: HashSet<String>,
    /// The pod's address, which a short pod gives back before its first status is written.
    pub address: Option<String>,
    pub sandbox_setback: Option<Setback>,
    starts: HashMap<String, Start>,
}

/// Progress towards one run of a container.
#[derive(Debug, Default)]
pub struct Start {
    attempt: u32,
    image: String,
    pub pull: Pull,
    pub setback: Option<Setback>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Pull {
    #[default]
    NotBegun,
    UnderWay,
    Done,
}

/// The last of one or more failures in a row.
#[derive(Debug)]
pub struct Setback {
    pub fault: Fault,
    pub retry_at: Timestamp,
    at: Timestamp,
    pause: Duration,
}

impl Setback {
    pub fn record(slot: &mut Option<Self>, fault: Fault, now: Timestamp) {
        let (first, longest) = if fault.reason == PULL_FAILED { PULL_BACK_OFF } else { LOCAL_BACK_OFF };
        let pause = slot.as_ref().map_or(first, |earlier| (earlier.pause * 2).clamp(first, longest));
        *slot = Some(Self { fault, retry_at: after(now, pause), at: now, pause });
    }

    /// When a failed pull comes to show as a back-off.
    pub fn shows_as_back_off_at(&self) -> Option<Timestamp> {
        (self.fault.reason == PULL_FAILED).then(|| after(self.at, PULL_FAILURE_SHOWN))
    }
}

impl Memory {
    pub fn start(&self, container: &Container, attempt: u32) -> Option<&Start> {
        self.starts.get(&container.name).filter(|start| start.attempt == attempt && start.image == image_of(container))
    }

    /// Progress towards another run, or with another image, is dropped.
    pub fn start_mut(&mut self, container: &Container, attempt: u32) -> &mut Start {
        if self.start(container, attempt).is_none() {
            self.starts.insert(
                container.name.clone(),
                Start { attempt, image: image_of(container).into(), ..Start::default() },
            );
        }
        self.starts.entry(container.name.clone()).or_default()
    }

    /// Forgets that a container's image could not be had, so that its start comes at once.
    pub fn start_afresh(&mut self, container: &Container) {
        self.starts.remove(&container.name);
    }

    /// Ends the pause after each of these faults.
    pub fn retry_now(&mut self, now: Timestamp, may_be_over: impl Fn(&Fault) -> bool) {
        let setbacks = self.starts.values_mut().map(|start| &mut start.setback).chain([&mut self.sandbox_setback]);
        setbacks.flatten().filter(|setback| may_be_over(&setback.fault)).for_each(|setback| setback.retry_at = now);
    }

    /// Whether the image's presence is all that the container's start lacks.
    pub fn awaits_image(&self, container: &Container) -> bool {
        let is_missing = |setback: &Setback| matches!(setback.fault.reason, PULL_FAILED | NEVER_PULLED);
        let awaits = |start: &Start| start.pull == Pull::UnderWay || start.setback.as_ref().is_some_and(is_missing);
        container.image_pull_policy.as_deref() != Some("Always") && self.starts.get(&container.name).is_some_and(awaits)
    }

    /// The start that waits for this pull, if one still does.
    pub fn pulling(&mut self, container: &str, image: &str) -> Option<&mut Start> {
        self.starts.get_mut(container).filter(|start| start.image == image && start.pull == Pull::UnderWay)
    }
}
