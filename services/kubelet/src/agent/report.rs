//! Tells the store of a pod's status, and of its end.
//!
//! Each status names the version that it was worked out from, so it never overwrites a phase that someone else has
//! made final. The next one waits until the watch has shown the outcome.

use k8s_openapi::api::core::v1::{ContainerStateWaiting, PodStatus};
use muster_control::Severity::{Normal, Warning};
use muster_control::writes;
use muster_objects::well_known::PODS;
use muster_objects::{ApiError, Reason};
use muster_proto::v1::{Preconditions, Target, Write};

use super::RETRY;
use super::roster::Wanted;
use super::worker::{Job, Worker};
use crate::pod::admission::EVICTED;
use crate::pod::ending::DEADLINE_EXCEEDED;
use crate::pod::plan::{Bar, Situation};
use crate::pod::spec::{PodExt, container_statuses};
use crate::pod::status::{CRASH_BACK_OFF, PULL_BACK_OFF};
use crate::pod::sysctls;
use crate::support::digest;

#[derive(Default)]
pub struct Reporting {
    /// The version from which the write under way was worked out, and a digest of that write.
    under_way: Option<(u64, u64)>,
    /// The store is known to hold at least this version.
    awaited: u64,
    /// The digest of a write that the store found to change nothing, and which is therefore not sent again.
    needless: Option<u64>,
    /// The latest version that the worker has acted on.
    seen: u64,
    /// How many lists the store had sent by then.
    lists: u64,
    failures: u32,
}

impl Reporting {
    /// A store that was restored has lost writes, and its watch will never show them.
    pub fn note_lists(&mut self, lists: u64) {
        if std::mem::replace(&mut self.lists, lists) != lists {
            (self.awaited, self.needless) = (0, None);
        }
    }

    pub fn has_caught_up(&self, version: u64) -> bool {
        self.under_way.is_none() && version >= self.awaited
    }
}

fn fingerprint(write: &Write) -> u64 {
    digest(&prost::Message::encode_to_vec(write))
}

impl Worker {
    /// The write that is due, if any.
    pub fn report(&self, situation: &Situation, wanted: &Wanted, holds_sandbox: bool) -> Option<Write> {
        let (pod, metadata, version) = (situation.pod, &situation.pod.metadata, wanted.version);
        let is_deleting = metadata.deletion_timestamp.is_some();
        let can_go = is_deleting && !situation.anything_runs() && !holds_sandbox;
        if wanted.is_static && can_go {
            self.agent.static_pod_has_left(&self.uid);
        }
        if !self.reporting.has_caught_up(version) || (wanted.is_static && version == 0) {
            return None;
        }
        let target = Target::new(PODS, pod.namespace(), pod.name());
        // A simulated pod that is about to vanish has no last words.
        let is_silent =
            is_deleting && self.agent.runtime.is_simulated() && metadata.finalizers.iter().flatten().next().is_none();
        if !is_silent && let Some(status) = situation.status_change(self.agent.machine.address) {
            // A mirror has another UID, and its version names it well enough.
            let uid = if wanted.is_static { String::new() } else { self.uid.to_string() };
            let preconditions = Preconditions { uid, resource_version: version };
            let write = writes::set_status(target.clone(), preconditions, &status, &[]);
            if self.reporting.needless.is_none_or(|needless| needless != fingerprint(&write)) {
                self.announce(situation, &status);
                return Some(write);
            }
        }
        let is_due = can_go && metadata.deletion_grace_period_seconds != Some(0);
        let delete = is_due.then(|| writes::delete(target, Preconditions::uid(&self.uid), Some(0)));
        delete.filter(|write| self.reporting.needless != Some(fingerprint(write)))
    }

    pub fn send(&mut self, write: Option<Write>, version: u64, traceparent: &str) {
        self.reporting.seen = version;
        let Some(mut write) = write else { return };
        self.reporting.under_way = Some((version, fingerprint(&write)));
        let span = muster_telemetry::span!(traceparent, format_args!("{} pods", write.verb()));
        write.traceparent = muster_telemetry::trace::parent_text(&span);
        let (outbox, failures) = (self.agent.outbox.clone(), self.reporting.failures);
        let relinked = self.agent.relinked.clone().notified_owned();
        self.jobs.spawn(async move {
            let result = outbox.send(write).await;
            drop(span);
            if result.as_ref().is_err_and(|error| !is_overtaken(error)) {
                tokio::select! {
                    () = RETRY.wait(failures.saturating_add(1)) => {}
                    () = relinked => {}
                }
            }
            Job::Written(result)
        });
    }

    /// Says whether the pod needs another look now. Otherwise the watch will bring the write back.
    pub fn written(&mut self, result: Result<u64, ApiError>) -> bool {
        let reporting = &mut self.reporting;
        let Some((base, fingerprint)) = reporting.under_way.take() else { return true };
        let failures = std::mem::take(&mut reporting.failures);
        match result {
            Ok(version) if version == base => reporting.needless = Some(fingerprint),
            Ok(version) => reporting.awaited = version,
            Err(error) if is_overtaken(&error) => reporting.awaited = base + 1,
            Err(error) => {
                if failures == 0 && !error.is_transient() {
                    tracing::warn!(uid = &*self.uid, %error, "the store refused a write to a pod");
                }
                reporting.failures = failures.saturating_add(1);
            }
        }
        reporting.seen >= reporting.awaited
    }

    /// Records an event for each obstacle that the stored status does not show yet.
    fn announce(&self, situation: &Situation, status: &PodStatus) {
        if let Some(Bar::Rejected { reason, message }) = situation.bar.filter(|_| status.reason.is_some()) {
            let known = [
                "OutOfcpu",
                "OutOfmemory",
                "OutOfpods",
                "OutOfephemeral-storage",
                "NodePorts",
                EVICTED,
                sysctls::FORBIDDEN,
            ];
            let reason = known.into_iter().find(|known| known == reason);
            return self.event("", Warning, reason.unwrap_or("OutOfResource"), format_args!("{message}"));
        }
        if let (Some(DEADLINE_EXCEEDED), Some(message)) = (status.reason.as_deref(), &status.message) {
            self.event("", Normal, DEADLINE_EXCEEDED, format_args!("{message}"));
        }
        let stored = situation.pod.stored_status();
        for (container, now) in waiting(status).filter(|now| waiting(stored).all(|before| before != *now)) {
            match (now.reason.as_deref(), situation.bar) {
                (Some(CRASH_BACK_OFF), _) => {
                    self.event(
                        container,
                        Warning,
                        "BackOff",
                        format_args!("Back-off restarting failed container {container}"),
                    );
                }
                (Some(PULL_BACK_OFF), _) => {
                    let spec = situation.pod.containers().find(|(_, each)| each.name == container);
                    let image = spec.map(|(_, spec)| crate::pod::spec::image_of(spec)).unwrap_or_default();
                    self.event(container, Normal, "BackOff", format_args!("Back-off pulling image {image:?}"));
                    self.event(container, Warning, "Failed", format_args!("Error: {PULL_BACK_OFF}"));
                }
                (_, Some(Bar::Unsupported(fault))) => {
                    return self.event("", Warning, "Failed", format_args!("Error: {}", fault.message));
                }
                _ => {}
            }
        }
    }
}

/// The object has changed or gone, which the watch is about to show.
fn is_overtaken(error: &ApiError) -> bool {
    matches!(error.reason, Reason::Conflict | Reason::NotFound)
}

fn waiting(status: &PodStatus) -> impl Iterator<Item = (&str, &ContainerStateWaiting)> {
    container_statuses(status).filter_map(|each| Some((each.name.as_str(), each.state.as_ref()?.waiting.as_ref()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_a_restore_lost_is_not_awaited_for_ever() {
        let mut reporting = Reporting { awaited: 9, lists: 1, ..Reporting::default() };
        reporting.note_lists(1);
        assert!(!reporting.has_caught_up(5));
        reporting.note_lists(2);
        assert!(reporting.has_caught_up(5));
    }
}
