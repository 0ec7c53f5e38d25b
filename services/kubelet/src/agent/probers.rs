//! Runs the `postStart` hook and then the probes of each run that has any, in a task of its own. The pod's worker is woken
//! only when a verdict changes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use muster_control::{Severity, Subject};
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, sleep_until};

use super::Agent;
use crate::pod::hook::{self, Hook};
use crate::pod::probe::{Check, Kind, PostStart, Streak, Verdict};
use crate::pod::spec::{PodExt, Role};
use crate::probes::{self, Finding};
use crate::runtime::{Observed, Run, State, Uid};
use crate::support::{after, lock, until};

/// A check that comes this late shows that the kubelet was not running.
const PAUSE: Duration = Duration::from_secs(1);
/// Far longer than any start should take.
const POST_START_TIMEOUT: Duration = Duration::from_secs(3600);

/// By pod.
#[derive(Default)]
pub struct Probers(Mutex<HashMap<Uid, Vec<Probed>>>);

/// Dropping it ends the probing.
struct Probed {
    run: String,
    shared: Arc<Mutex<Shared>>,
    task: AbortHandle,
}

struct Shared {
    verdict: Verdict,
    /// The pod is being deleted, so only its readiness still matters.
    is_ending: bool,
}

impl Drop for Probed {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Probers {
    pub fn forget(&self, uid: &Uid) {
        lock(&self.0).remove(uid);
    }

    pub fn halt(&self) {
        lock(&self.0).clear();
    }
}

impl Agent {
    /// Where a run's probes and hooks find it.
    pub(super) fn address_of(&self, pod: &Pod, seen: &Observed, run: &Run) -> Option<String> {
        if pod.on_host_network() {
            return Some(self.machine.address.to_string());
        }
        seen.sandboxes.iter().find(|each| each.id == run.sandbox)?.address.clone()
    }

    /// Probes just those runs of a pod that are running, and gives their verdicts.
    pub(super) fn follow_probes(
        self: &Arc<Self>,
        uid: &Uid,
        subject: &Subject,
        pod: &Pod,
        seen: &Observed,
    ) -> HashMap<String, Verdict> {
        let mut all = lock(&self.probers.0);
        let (mut before, mut now) = (all.remove(uid).unwrap_or_default(), Vec::new());
        for run in seen.runs.iter().filter(|run| run.state == State::Running) {
            if let Some(position) = before.iter().position(|probed| probed.run == run.id) {
                now.push(before.swap_remove(position));
                continue;
            }
            let found = pod.containers().find(|(role, each)| *role != Role::Init && each.name == run.container);
            let Some((_, container)) = found else { continue };
            let address = self.address_of(pod, seen, run);
            let checks = [Kind::Startup, Kind::Readiness, Kind::Liveness]
                .map(|kind| Check::of(kind, container, address.as_deref()));
            let verdict = Verdict::initial(pod, container, &run.id);
            let hook = hook::post_start(container).filter(|_| verdict.post_start == PostStart::UnderWay);
            let hook = hook.map(|handler| Box::new(Hook::of(handler, container, address.as_deref())));
            if hook.is_some() || checks.iter().any(Option::is_some) {
                let shared = Arc::new(Mutex::new(Shared { verdict, is_ending: false }));
                let prober = Prober {
                    agent: self.clone(),
                    uid: uid.clone(),
                    subject: subject.clone(),
                    container: container.name.clone(),
                    run: run.id.clone(),
                    started: run.started.unwrap_or_else(Timestamp::now),
                    shared: shared.clone(),
                };
                now.push(Probed {
                    run: run.id.clone(),
                    shared,
                    task: tokio::spawn(prober.run(hook, checks)).abort_handle(),
                });
            }
        }
        let verdicts = now.iter().map(|probed| {
            let mut shared = lock(&probed.shared);
            shared.is_ending = pod.metadata.deletion_timestamp.is_some();
            (probed.run.clone(), shared.verdict)
        });
        let verdicts = verdicts.collect();
        if !now.is_empty() {
            all.insert(uid.clone(), now);
        }
        verdicts
    }
}

struct Prober {
    agent: Arc<Agent>,
    uid: Uid,
    subject: Subject,
    container: String,
    run: String,
    started: Timestamp,
    shared: Arc<Mutex<Shared>>,
}

impl Prober {
    async fn run(self, hook: Option<Box<Hook>>, [startup, readiness, liveness]: [Option<Check>; 3]) {
        if let Some(hook) = hook
            && Box::pin(self.post_start(&hook)).await == PostStart::Failed
        {
            return;
        }
        if !self.verdict().started {
            self.repeat(startup).await;
        }
        if self.verdict().started {
            tokio::join!(self.repeat(readiness), self.repeat(liveness));
        }
    }

    async fn post_start(&self, hook: &Hook) -> PostStart {
        let result = probes::run_hook(hook, &*self.agent.runtime, &self.uid, &self.run, POST_START_TIMEOUT).await;
        let outcome = result.map_or_else(
            |error| {
                let message = format!("PostStartHook failed: {error:#}");
                self.agent.event(&self.subject, &self.container, Severity::Warning, "FailedPostStartHook", message);
                PostStart::Failed
            },
            |()| PostStart::Done,
        );
        lock(&self.shared).verdict.post_start = outcome;
        self.agent.wake_pod(self.uid.clone());
        outcome
    }

    fn verdict(&self) -> Verdict {
        lock(&self.shared).verdict
    }

    /// Returns when the probe has nothing more to decide.
    async fn repeat(&self, check: Option<Check>) {
        let Some(check) = check else { return };
        // The bound is for a clock that was set back.
        let delay = until(after(self.started, check.delay)).min(check.delay);
        let (mut due, mut streak) = (Instant::now() + delay.max(check.period), Streak::default());
        sleep(delay).await;
        if self.passes_early(&check, due).await && self.conclude(check.kind, true) {
            return;
        }
        loop {
            due = due.max(Instant::now());
            sleep_until(due).await;
            let overslept = std::mem::replace(&mut due, Instant::now() + check.period).elapsed() > PAUSE;
            // The container may have stood still too, and gets a period to come to.
            if overslept && check.kind != Kind::Readiness {
                continue;
            }
            if check.kind != Kind::Readiness && lock(&self.shared).is_ending {
                return;
            }
            let passed = match self.ask(&check).await {
                Finding::Passed => true,
                Finding::Failed(why) => {
                    self.complain(check.kind, "failed", &why);
                    false
                }
                // That says nothing about the container.
                Finding::Unknown(why) => {
                    self.complain(check.kind, "errored", &why);
                    continue;
                }
            };
            if streak.add(passed, &check).is_some_and(|passed| self.conclude(check.kind, passed)) {
                return;
            }
        }
    }

    async fn passes_early(&self, check: &Check, due: Instant) -> bool {
        if check.kind == Kind::Readiness && self.verdict().ready {
            return false;
        }
        let mut pauses = check.early_pauses(due.saturating_duration_since(Instant::now()));
        let mut pause = Duration::ZERO;
        while let Some(next) = pauses.next().filter(|_| Instant::now() + pause < due) {
            sleep(std::mem::replace(&mut pause, next)).await;
            if let Finding::Passed = self.ask(check).await {
                return true;
            }
        }
        false
    }

    /// Boxed, so that a prober which waits is small.
    async fn ask(&self, check: &Check) -> Finding {
        Box::pin(probes::carry_out(check, &*self.agent.runtime, &self.uid, &self.run)).await
    }

    /// Takes a result that has reached its threshold, and says whether it is the probe's last.
    fn conclude(&self, kind: Kind, passed: bool) -> bool {
        let (before, mut after) = (self.verdict(), self.verdict());
        match (kind, passed) {
            (Kind::Readiness, _) => after.ready = passed,
            (Kind::Startup, true) => after.started = true,
            (Kind::Liveness, true) => {}
            (_, false) => after.failed = Some(kind),
        }
        if after != before {
            lock(&self.shared).verdict = after;
            self.agent.wake_pod(self.uid.clone());
        }
        kind == Kind::Startup || after.failed == Some(kind)
    }

    fn complain(&self, kind: Kind, what: &str, why: &str) {
        let message = format!("{kind:?} probe {what}: {why}");
        self.agent.event(&self.subject, &self.container, Severity::Warning, "Unhealthy", message);
    }
}
