//! Whether a pod is to run no more, and in which phase and for which reason it ends.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodCondition;
use muster_objects::pod::Phase;

use super::admission::LOW_ON_RESOURCE;
use super::history::Track;
use super::plan::{Bar, Situation};
use super::spec::{PodExt, Role};
use crate::support::after;

pub const DEADLINE_EXCEEDED: &str = "DeadlineExceeded";

impl Situation<'_> {
    pub fn is_ending(&self) -> bool {
        self.pod.metadata.deletion_timestamp.is_some() || self.outcome().is_some()
    }

    /// The phase in which the pod ends, once that is certain. A stored one is final, whoever wrote it.
    pub fn outcome(&self) -> Option<Phase> {
        self.stored_outcome().or_else(|| self.failure().map(|_| Phase::Failed)).or_else(|| self.own_outcome())
    }

    /// The reason and the message for which the node fails the pod, whatever its containers do.
    pub fn failure(&self) -> Option<(&str, &str)> {
        match self.bar {
            _ if self.stored_outcome().is_some() => None,
            Some(Bar::Rejected { reason, message }) => Some((reason, message)),
            _ => self
                .is_overdue()
                .then_some((DEADLINE_EXCEEDED, "Pod was active on the node longer than the specified deadline")),
        }
    }

    /// Tells a Job's failure policy that the node is to blame, and not the pod.
    pub fn disruption(&self) -> Option<PodCondition> {
        let (_, message) = self.failure().filter(|(_, message)| message.starts_with(LOW_ON_RESOURCE))?;
        Some(PodCondition {
            type_: "DisruptionTarget".into(),
            status: "True".into(),
            reason: Some("TerminationByKubelet".into()),
            message: Some(message.into()),
            ..PodCondition::default()
        })
    }

    /// From `activeDeadlineSeconds`.
    pub fn deadline(&self) -> Option<Timestamp> {
        let seconds = self.pod.spec().active_deadline_seconds?.try_into().ok()?;
        Some(after(self.start_time().0, Duration::from_secs(seconds)))
    }

    /// A container that is stopped at the deadline may exit with zero, which is no success.
    fn is_overdue(&self) -> bool {
        let Some(deadline) = self.deadline().filter(|deadline| *deadline <= self.now) else { return false };
        let deciding = self.with_role(Role::Init).chain(self.with_role(Role::Main));
        let mut ends = deciding.filter_map(|track| track.latest.as_ref()?.exit()?.finished);
        self.own_outcome().is_none() || ends.any(|finished| finished >= deadline)
    }

    fn own_outcome(&self) -> Option<Phase> {
        let has_failed = |track: &Track| !track.wants_run && track.exit_code().is_some_and(|code| code != 0);
        if self.with_role(Role::Init).any(has_failed) {
            return Some(Phase::Failed);
        }
        self.with_role(Role::Main)
            .all(|track| !track.wants_run && !track.may_be_running())
            .then(|| self.by_exit_codes())
    }

    pub fn stored_outcome(&self) -> Option<Phase> {
        match self.pod.stored_status().phase.as_deref() {
            Some("Succeeded") => Some(Phase::Succeeded),
            Some("Failed") => Some(Phase::Failed),
            _ => None,
        }
    }

    pub fn by_exit_codes(&self) -> Phase {
        if self.with_role(Role::Main).all(|track| track.exit_code() == Some(0)) {
            Phase::Succeeded
        } else {
            Phase::Failed
        }
    }
}
