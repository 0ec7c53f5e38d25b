//! Decides the next steps for one pod.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod};

use super::history::{self, Track};
use super::hook;
use super::memory::{Memory, NEVER_PULLED, Pull};
use super::probe::{Kind, PostStart};
use super::spec::{self, PodExt, Role, image_of};
use crate::runtime::{Fault, Observed, Run, Sandbox, State};
use crate::support::after;

/// Keeps a sandbox that dies at once from being made again in a tight loop.
const SANDBOX_SPACING: Duration = Duration::from_secs(2);

/// Everything that is known of a pod at one moment.
pub struct Situation<'a> {
    pub pod: &'a Pod,
    pub seen: &'a Observed,
    pub memory: &'a Memory,
    pub bar: Option<&'a Bar>,
    pub now: Timestamp,
    pub tracks: Vec<Track<'a>>,
}

/// Why a pod may not start.
#[derive(Clone, Debug, PartialEq)]
pub enum Bar {
    /// The node will not have it, so it is stopped and fails.
    Rejected { reason: String, message: String },
    /// It asks for what the node cannot do, so it waits.
    Unsupported(Fault),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    StartSandbox {
        attempt: u32,
    },
    StopSandbox {
        id: String,
    },
    RemoveSandbox {
        id: String,
    },
    /// `container` is a position in [`PodExt::containers`].
    Start {
        container: usize,
        attempt: u32,
        streak: u32,
    },
    Stop {
        id: String,
        container: String,
        kill_at: Timestamp,
        to_replace: bool,
        /// The probe that it failed, if that is the reason.
        failed: Option<Kind>,
    },
    Remove {
        id: String,
    },
}

impl Step {
    /// Whether it would do harm if the pod's object were a saved one that has fallen behind.
    pub fn needs_current_object(&self, pod: &Pod) -> bool {
        match self {
            // It may have run already, and a power cut have taken the record.
            Self::StartSandbox { .. } | Self::Start { .. } => pod.spec().restart_policy.as_deref() == Some("Never"),
            // What runs may have the newer image.
            Self::Stop { to_replace, failed, .. } => *to_replace && failed.is_none(),
            Self::StopSandbox { .. } | Self::RemoveSandbox { .. } | Self::Remove { .. } => false,
        }
    }
}

#[derive(Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// When the plan or the status changes even if nothing else does.
    pub review_at: Option<Timestamp>,
    /// Set once the pod is to run no more.
    pub kill_at: Option<Timestamp>,
}

impl Plan {
    /// Whether the time is still ahead, in which case the plan is reviewed then.
    fn waits_for(&mut self, time: Option<Timestamp>, now: Timestamp) -> bool {
        let ahead = time.filter(|time| *time > now);
        self.review_at = self.review_at.into_iter().chain(ahead).min();
        ahead.is_some()
    }
}

impl<'a> Situation<'a> {
    pub fn new(pod: &'a Pod, seen: &'a Observed, memory: &'a Memory, bar: Option<&'a Bar>, now: Timestamp) -> Self {
        Self { pod, seen, memory, bar, now, tracks: history::tracks(pod, seen, memory) }
    }

    pub fn plan(&self) -> Plan {
        let mut plan = Plan::default();
        if self.is_ending() {
            self.wind_down(&mut plan);
        } else {
            plan.waits_for(self.deadline(), self.now);
            self.keep_running(&mut plan);
        }
        self.collect_garbage(&mut plan);
        plan
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &Track<'a>> {
        self.tracks.iter().filter(move |track| track.role == role)
    }

    pub fn anything_runs(&self) -> bool {
        self.seen.runs.iter().any(Run::may_be_running)
    }

    /// Sidecars outlast the other containers, and then stop one by one, the last first.
    fn wind_down(&self, plan: &mut Plan) {
        let fresh = after(self.now, spec::grace(self.pod));
        let kill_at = self.memory.kill_at.map_or(fresh, |earlier| earlier.min(fresh));
        plan.kill_at = Some(kill_at);
        let sidecar_position =
            |run: &Run| self.with_role(Role::Sidecar).position(|track| track.spec.name == run.container);
        let running = || self.seen.runs.iter().filter(|run| run.may_be_running());
        let turn = |run: &Run| sidecar_position(run).unwrap_or(usize::MAX);
        let first_turn = running().map(turn).max();
        let out_of_grace = self.now >= kill_at;
        plan.steps.extend(
            running().filter(|run| out_of_grace || Some(turn(run)) == first_turn).map(|run| stop(run, kill_at, false)),
        );
        if first_turn.is_none() {
            self.release(plan, self.seen.sandboxes.iter());
        }
    }

    fn keep_running(&self, plan: &mut Plan) {
        let sandbox = self.seen.ready_sandbox();
        let kill_at = after(self.now, spec::grace(self.pod));
        for run in self.seen.runs.iter().filter(|run| run.may_be_running()) {
            let track =
                self.tracks.iter().find(|track| track.latest.as_ref().is_some_and(|latest| latest.id == run.id));
            let outdated = track.is_some_and(|track| image_of(track.spec) != run.image);
            let stray = track.is_none() || sandbox.is_none_or(|sandbox| sandbox.id != run.sandbox);
            let hook_failed = track.is_some_and(|track| track.verdict.post_start == PostStart::Failed);
            if outdated || stray || hook_failed || run.state == State::Unknown {
                plan.steps.push(stop(run, kill_at, outdated));
            } else if let Some((track, kind)) = track.and_then(|track| Some((track, track.verdict.failed?))) {
                plan.steps.push(self.stop_unhealthy(track, run, kind));
            }
        }
        let occupied = |each: &Sandbox| self.seen.runs.iter().any(|run| run.sandbox == each.id && run.may_be_running());
        self.release(plan, self.seen.sandboxes.iter().filter(|each| Some(*each) != sandbox && !occupied(each)));
        match sandbox {
            _ if self.bar.is_some() => {}
            Some(sandbox) => {
                self.start_containers(plan, &sandbox.id);
                self.start_ephemeral_containers(plan);
            }
            None if plan.steps.is_empty() => self.start_sandbox(plan),
            None => {}
        }
    }

    /// Even if it then exits with zero it has failed, and runs again unless it is never to.
    fn stop_unhealthy(&self, track: &Track, run: &Run, kind: Kind) -> Step {
        let own_grace = kind.of(track.spec).and_then(|probe| probe.termination_grace_period_seconds);
        Step::Stop {
            id: run.id.clone(),
            container: run.container.clone(),
            kill_at: after(self.now, spec::grace_of(own_grace.or(self.pod.spec().termination_grace_period_seconds))),
            to_replace: track.role == Role::Sidecar || self.pod.spec().restart_policy.as_deref() != Some("Never"),
            failed: Some(kind),
        }
    }

    fn release<'s>(&self, plan: &mut Plan, sandboxes: impl Iterator<Item = &'s Sandbox>) {
        let held = sandboxes.filter(|sandbox| self.is_held(sandbox));
        plan.steps.extend(held.map(|sandbox| Step::StopSandbox { id: sandbox.id.clone() }));
    }

    /// A sandbox that died by itself keeps its address until it is stopped.
    fn is_held(&self, sandbox: &Sandbox) -> bool {
        (sandbox.ready || sandbox.address.is_some()) && !self.memory.released.contains(&sandbox.id)
    }

    fn start_sandbox(&self, plan: &mut Plan) {
        let last = self.seen.sandboxes.iter().max_by_key(|sandbox| sandbox.attempt);
        let spaced = last.filter(|last| last.created <= self.now).map(|last| after(last.created, SANDBOX_SPACING));
        let retry_at = self.memory.sandbox_setback.as_ref().map(|setback| setback.retry_at);
        if !plan.waits_for(spaced.max(retry_at), self.now) {
            plan.steps.push(Step::StartSandbox { attempt: last.map_or(0, |last| last.attempt.saturating_add(1)) });
        }
    }

    /// Init containers take turns, and do so again in each new sandbox.
    fn start_containers(&self, plan: &mut Plan, sandbox: &str) {
        let furthest = self.tracks.iter().rposition(|track| track.role != Role::Ephemeral && track.ran_in(sandbox));
        for (position, track) in self.tracks.iter().enumerate() {
            let passed = furthest.is_some_and(|furthest| furthest > position);
            let (due, holds_up_the_rest) = match track.role {
                Role::Init if passed || (track.ran_in(sandbox) && track.exit_code() == Some(0) && !track.wants_run) => {
                    continue;
                }
                Role::Init => (!track.may_be_running(), true),
                Role::Sidecar => {
                    let is_up = track.may_be_running() && track.ran_in(sandbox) && track.verdict.has_started();
                    (track.wants_run, !(passed || is_up))
                }
                Role::Main => (track.wants_run, !passed && self.awaits_post_start(track, sandbox)),
                Role::Ephemeral => return,
            };
            if due {
                self.start_container(plan, position, track);
            }
            if holds_up_the_rest {
                return;
            }
        }
    }

    /// As in Kubernetes, the next container starts only after this one's hook. A container that cannot start holds up none.
    fn awaits_post_start(&self, track: &Track, sandbox: &str) -> bool {
        if track.ran_in(sandbox) {
            return track.may_be_running() && track.verdict.post_start == PostStart::UnderWay;
        }
        let start = self.memory.start(track.spec, track.next_attempt());
        hook::post_start(track.spec).is_some() && track.wants_run && start.is_none_or(|start| start.setback.is_none())
    }

    /// They wait for no other container, since a stuck one may be what they are to look into.
    fn start_ephemeral_containers(&self, plan: &mut Plan) {
        for (position, track) in self.tracks.iter().enumerate() {
            if track.role == Role::Ephemeral && track.wants_run {
                self.start_container(plan, position, track);
            }
        }
    }

    fn start_container(&self, plan: &mut Plan, position: usize, track: &Track) {
        let attempt = track.next_attempt();
        let start = self.memory.start(track.spec, attempt);
        let setback = start.and_then(|start| start.setback.as_ref());
        plan.waits_for(setback.and_then(|setback| setback.shows_as_back_off_at()), self.now);
        let not_before = track.back_off(self.now).map(|(_, end)| end).max(setback.map(|setback| setback.retry_at));
        let half_made =
            self.seen.runs.iter().any(|run| run.container == track.spec.name && run.state == State::Created);
        if !plan.waits_for(not_before, self.now) && !half_made && start.is_none_or(|start| start.pull != Pull::UnderWay)
        {
            plan.steps.push(Step::Start { container: position, attempt, streak: track.next_streak() });
        }
    }

    /// Each container keeps its last two runs, and a stopped sandbox stays while it holds any.
    fn collect_garbage(&self, plan: &mut Plan) {
        let is_kept = |run: &Run| {
            self.tracks
                .iter()
                .flat_map(|track| [&track.latest, &track.previous])
                .flatten()
                .any(|kept| kept.id == run.id)
        };
        let spent = self.seen.runs.iter().filter(|run| !run.may_be_running() && !is_kept(run));
        plan.steps.extend(spent.map(|run| Step::Remove { id: run.id.clone() }));
        let newest = self.seen.sandboxes.iter().map(|sandbox| sandbox.attempt).max();
        let is_empty = |sandbox: &Sandbox| self.seen.runs.iter().all(|run| run.sandbox != sandbox.id);
        let spent = self
            .seen
            .sandboxes
            .iter()
            .filter(|each| Some(each.attempt) != newest && !each.ready && !self.is_held(each) && is_empty(each));
        plan.steps.extend(spent.map(|sandbox| Step::RemoveSandbox { id: sandbox.id.clone() }));
    }
}

fn stop(run: &Run, kill_at: Timestamp, to_replace: bool) -> Step {
    Step::Stop { id: run.id.clone(), container: run.container.clone(), kill_at, to_replace, failed: None }
}

/// Whether a container's image must be pulled before it starts, or why it cannot start at all.
pub fn needs_pull(container: &Container, is_present: bool, pull: Pull) -> Result<bool, Fault> {
    let image = image_of(container);
    match container.image_pull_policy.as_deref() {
        _ if !is_well_formed(image) => Err(Fault::new(
            "InvalidImageName",
            format_args!("Failed to parse image name {image:?}: invalid reference format"),
        )),
        Some("Never") if !is_present => {
            let message = format!("Container image {image:?} is not present with pull policy of Never");
            Err(Fault::new(NEVER_PULLED, message))
        }
        Some("Always") if pull != Pull::Done => Ok(true),
        _ => Ok(!is_present),
    }
}

/// Catches the usual slips. The runtime has the last word.
fn is_well_formed(image: &str) -> bool {
    let name = image.split('@').next().unwrap_or(image);
    let repository = name.rsplit('/').next().and_then(|last| last.split(':').next()).unwrap_or(name);
    image.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/:@+[]".contains(&byte))
        && !image.ends_with([':', '@'])
        && name.split('/').all(|part| !part.is_empty())
        && repository.starts_with(|first: char| first.is_ascii_alphanumeric())
        && !repository.contains(|each: char| each.is_ascii_uppercase())
}
