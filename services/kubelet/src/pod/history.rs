//! Each container's last two runs, and whether it should run again.
//!
//! The runtime is believed first. What it has forgotten, as after a reboot, comes from the stored status, so that
//! restart counts keep rising and what has finished stays finished.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, ContainerStateTerminated, Pod};

use super::memory::Memory;
use super::probe::Verdict;
use super::spec::{PodExt, Role, container_statuses, image_of};
use crate::runtime::{Exit, Observed, Run, State};
use crate::support::after;

/// Kubernetes' reason for a run that vanished. It did not end by itself, so it runs again under any restart policy.
const LOST: &str = "ContainerStatusUnknown";
/// The pause before the second restart in a row. The first comes at once, and later ones double.
const FIRST_BACK_OFF: Duration = Duration::from_secs(10);
/// A mended dependency is noticed this soon, and a broken container still costs next to nothing.
pub const DEFAULT_MAX_BACK_OFF: Duration = Duration::from_secs(30);
/// A run of this length, and of twice the longest pause, ends a streak of crashes.
const HEALTHY_RUN: Duration = Duration::from_secs(60);

pub struct Track<'a> {
    pub role: Role,
    pub spec: &'a Container,
    pub latest: Option<Run>,
    pub previous: Option<Run>,
    /// It is not running, and its restart policy wants it to.
    pub wants_run: bool,
    /// On its latest run.
    pub verdict: Verdict,
    max_back_off: Duration,
}

/// One for each container, in the order in which they start.
pub fn tracks<'a>(pod: &'a Pod, seen: &Observed, memory: &Memory) -> Vec<Track<'a>> {
    let track = |(role, spec): (Role, &'a Container)| {
        let mut runs: Vec<_> =
            seen.runs.iter().filter(|run| run.container == spec.name && run.state != State::Created).cloned().collect();
        let (current, last) = recorded(pod, &spec.name);
        for run in [current, last].into_iter().flatten() {
            if runs.iter().all(|known| known.id != run.id && known.attempt != run.attempt) {
                runs.push(if run.may_be_running() { lost(run) } else { run });
            }
        }
        // What really runs comes last, whatever a stored status claims.
        runs.sort_by_key(|run| (run.may_be_running(), run.attempt));
        let (latest, previous) = (runs.pop(), runs.pop());
        let wants_run = latest.as_ref().is_none_or(|run| restarts(pod, role, run, memory));
        let verdict = latest.as_ref().and_then(|run| memory.verdicts.get(&run.id).copied()).unwrap_or(Verdict::PASSED);
        Track {
            role,
            spec,
            latest,
            previous,
            wants_run,
            verdict,
            max_back_off: memory.max_back_off.unwrap_or(DEFAULT_MAX_BACK_OFF),
        }
    };
    pod.containers().map(track).collect()
}

fn restarts(pod: &Pod, role: Role, run: &Run, memory: &Memory) -> bool {
    let Some(exit) = run.exit() else { return false };
    let by_policy = match (role, pod.spec().restart_policy.as_deref()) {
        (Role::Ephemeral, _) => return false,
        (Role::Sidecar, _) => true,
        (_, Some("Never")) => false,
        (Role::Init, _) | (_, Some("OnFailure")) => exit.code != 0,
        (Role::Main, _) => true,
    };
    // A container that must never run twice stays lost, and its pod fails.
    let is_redone = exit.reason == LOST && pod.spec().restart_policy.as_deref() != Some("Never");
    by_policy || is_redone || memory.replaced.contains(&run.id)
}

fn lost(run: Run) -> Run {
    let message = "The container was not found on its node".into();
    Run { state: State::Exited(Exit { code: Exit::KILLED, reason: LOST.into(), message, finished: None }), ..run }
}

/// A container's latest run and the one before, as the stored status has them.
pub fn recorded(pod: &Pod, container: &str) -> (Option<Run>, Option<Run>) {
    let Some(status) = container_statuses(pod.stored_status()).find(|status| status.name == container) else {
        return (None, None);
    };
    let attempt = u32::try_from(status.restart_count).unwrap_or(0);
    let run = |id: &Option<String>, attempt, started, state| Run {
        id: id.clone().unwrap_or_default(),
        container: container.into(),
        attempt,
        image: status.image.clone(),
        image_id: status.image_id.clone(),
        started,
        state,
        ..Run::default()
    };
    let ended = |end: &ContainerStateTerminated, attempt| {
        let exit = Exit {
            code: end.exit_code,
            reason: end.reason.clone().unwrap_or_default(),
            message: end.message.clone().unwrap_or_default(),
            finished: end.finished_at.as_ref().map(|time| time.0),
        };
        run(&end.container_id, attempt, end.started_at.as_ref().map(|time| time.0), State::Exited(exit))
    };
    let last = status.last_state.as_ref().and_then(|state| state.terminated.as_ref());
    let current = status.state.as_ref().and_then(|state| match (&state.running, &state.terminated) {
        (Some(running), _) => {
            Some(run(&status.container_id, attempt, running.started_at.as_ref().map(|time| time.0), State::Running))
        }
        (None, end) => end.as_ref().map(|end| ended(end, attempt)),
    });
    match current {
        Some(current) => (Some(current), last.zip(attempt.checked_sub(1)).map(|(end, attempt)| ended(end, attempt))),
        None => (last.map(|end| ended(end, attempt)), None),
    }
}

impl Track<'_> {
    pub fn may_be_running(&self) -> bool {
        self.latest.as_ref().is_some_and(Run::may_be_running)
    }

    pub fn exit_code(&self) -> Option<i32> {
        Some(self.latest.as_ref()?.exit()?.code)
    }

    pub fn ran_in(&self, sandbox: &str) -> bool {
        self.latest.as_ref().is_some_and(|run| run.sandbox == sandbox)
    }

    pub fn next_attempt(&self) -> u32 {
        self.latest.as_ref().map_or(0, |run| run.attempt.saturating_add(1))
    }

    /// The number of short runs straight before the next one.
    pub fn next_streak(&self) -> u32 {
        self.crash().map_or(0, |(streak, _)| streak.saturating_add(1))
    }

    /// The pause that the next run must sit out and when it ends, if that is still ahead.
    pub fn back_off(&self, now: Timestamp) -> Option<(Duration, Timestamp)> {
        let (streak, finished) = self.crash()?;
        let pause = FIRST_BACK_OFF.saturating_mul(2_u32.saturating_pow(streak.checked_sub(1)?)).min(self.max_back_off);
        let end = after(finished, pause);
        // An exit far in the future means that the clock was set back.
        (now < end && finished < after(now, pause)).then_some((pause, end))
    }

    /// The streak before the latest run and when that ended, unless the container has earned a fresh start.
    fn crash(&self) -> Option<(u32, Timestamp)> {
        let run = self.latest.as_ref().filter(|run| run.image == image_of(self.spec))?;
        let exit = run.exit().filter(|exit| exit.code != 0 || self.role != Role::Init)?;
        let finished = exit.finished?;
        let was_healthy =
            run.started.is_some_and(|started| finished >= after(started, HEALTHY_RUN.max(2 * self.max_back_off)));
        Some((if was_healthy { 0 } else { run.streak }, finished))
    }
}
