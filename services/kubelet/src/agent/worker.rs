//! One pod's loop: observe, plan, act, and report once there is nothing quick left to do.
//!
//! What may take long (a pull, a grace period, a write) runs as a job beside the loop, which so stays open to news.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use muster_control::{Severity, Subject};
use muster_objects::{ApiError, Key};
use muster_telemetry::span;
use tokio::sync::Notify;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep};
use tracing::{Instrument, Span};

use super::drain::Draining;
use super::report::Reporting;
use super::roster::{Source, Wanted};
use super::stopping::Stopping;
use super::{Agent, RETRY};
use crate::pod::memory::Memory;
use crate::pod::plan::{Bar, Situation, Step};
use crate::pod::spec::{self, PodExt};
use crate::pod::{sysctls, unsupported};
use crate::runtime::{Fault, Observed, Uid};
use crate::support::{lock, until};

pub struct Worker {
    pub agent: Arc<Agent>,
    pub uid: Uid,
    pub memory: Memory,
    pub reporting: Reporting,
    pub jobs: JoinSet<Job>,
    /// By container.
    pub pulls: HashMap<String, AbortHandle>,
    /// The runtime's count, when this pod last looked for its images.
    pub image_arrivals: u64,
    /// By run.
    pub stops: HashMap<String, Stopping>,
    /// By run, until the stored status has them.
    pub last_words: HashMap<String, String>,
    /// Set from the first stop of a deleted pod.
    pub draining: Option<Draining>,
    /// Set on real nodes, once the object has been read.
    pub subject: Option<Subject>,
    last_steps: Option<Repeated>,
}

/// How a job ended.
pub enum Job {
    Pulled { container: String, image: String, result: Result<Duration> },
    Hooked,
    Stopped { id: String },
    Written(Result<u64, ApiError>),
}

/// Steps that come up again straight after they were taken did not work, and are spaced out.
struct Repeated {
    steps: Vec<Step>,
    times: u32,
    at: Instant,
}

enum Next {
    /// Until there is news, or at most this long.
    Wait(Option<Duration>),
    Retire,
}

impl Worker {
    pub fn new(agent: Arc<Agent>, uid: Uid) -> Self {
        let (mut memory, reporting, jobs) = (Memory::default(), Reporting::default(), JoinSet::new());
        memory.max_back_off = agent.policy.get().map(|policy| policy.max_back_off);
        Self {
            agent,
            uid,
            memory,
            reporting,
            jobs,
            pulls: HashMap::new(),
            image_arrivals: 0,
            stops: HashMap::new(),
            last_words: HashMap::new(),
            draining: None,
            subject: None,
            last_steps: None,
        }
    }

    pub async fn run(mut self, bell: Arc<Notify>) {
        let mut failures = 0_u32;
        loop {
            // Boxed, so that a worker which waits is small.
            let patience = match Box::pin(self.catch_up()).await {
                Ok(Next::Retire) if lock(&self.agent.roster).retire(&self.uid) => {
                    return self.agent.runtime.settled(&self.uid);
                }
                Ok(Next::Retire) => continue,
                Ok(Next::Wait(patience)) => {
                    failures = 0;
                    patience
                }
                Err(error) => {
                    if failures == 0 {
                        tracing::warn!(uid = &*self.uid, error = format!("{error:#}"), "cannot sync a pod");
                    }
                    failures = failures.saturating_add(1);
                    Some(RETRY.delay(failures))
                }
            };
            self.wait(&bell, patience).await;
        }
    }

    /// Returns when the pod deserves another look.
    async fn wait(&mut self, bell: &Notify, patience: Option<Duration>) {
        let mut timer = std::pin::pin!(sleep(patience.unwrap_or_default()));
        loop {
            tokio::select! {
                biased;
                Some(job) = self.jobs.join_next() => match job {
                    Ok(Job::Pulled { container, image, result }) => return self.pulled(&container, &image, result),
                    Ok(Job::Hooked) => return,
                    Ok(Job::Stopped { id }) => return self.stopped(&id),
                    Ok(Job::Written(result)) => if self.written(result) { return },
                    // It was called off.
                    Err(_) => return,
                },
                () = bell.notified() => return,
                () = &mut timer, if patience.is_some() => return,
            }
        }
    }

    /// Takes steps until the pod has to wait, or is settled.
    async fn catch_up(&mut self) -> Result<Next> {
        let mut parsed: Option<(Bytes, Pod)> = None;
        loop {
            let Some(wanted) = lock(&self.agent.roster).take_news(&self.uid) else {
                self.jobs = JoinSet::new();
                self.agent.probers.forget(&self.uid);
                self.agent.clear_away(&self.uid).await?;
                self.agent.end_supply(&self.uid).await?;
                return self.agent.runtime.forget(&self.uid).await.map(|()| Next::Retire);
            };
            let pod = match parsed.take() {
                Some((json, pod)) if json == wanted.json => pod,
                _ => self.agent.as_run_here(spec::parse(&wanted.json).context("cannot read the pod")?),
            };
            if let Some(next) = self.pass(&pod, &wanted).await? {
                return Ok(next);
            }
            parsed = Some((wanted.json, pod));
        }
    }

    /// Unset if it took steps, whose effect is yet to be observed.
    async fn pass(&mut self, pod: &Pod, wanted: &Wanted) -> Result<Option<Next>> {
        if self.subject.is_none() && self.agent.events.is_some() {
            self.subject = Some(Subject::new("Pod", &Key::new(pod.namespace(), pod.name()), &self.uid));
        }
        self.reporting.note_lists(wanted.lists);
        self.notice_new_images(pod).await?;
        let mut seen = self.agent.runtime.observe(&self.uid, Some(pod)).await?;
        self.forget_removed_runs(&seen);
        self.add_last_words(pod, &mut seen).await;
        self.keep_supplied(pod, &seen).await?;
        if let Some(sandbox) = seen.ready_sandbox() {
            self.memory.address.clone_from(&sandbox.address);
        }
        if let Some(subject) = &self.subject {
            self.memory.verdicts = self.agent.follow_probes(&self.uid, subject, pod, &seen);
        }
        let (bar, now) = (wanted.rejection.clone().or_else(|| self.bar(pod, &seen)), Timestamp::now());
        self.memory.kill_at = self.memory.kill_at.into_iter().chain(wanted.kill_at).min();
        let mut plan = Situation::new(pod, &seen, &self.memory, bar.as_ref(), now).plan();
        let is_saved = wanted.source == Source::Checkpoint && !wanted.is_static;
        plan.steps.retain(|step| !(is_saved && step.needs_current_object(pod)));
        self.memory.kill_at = plan.kill_at;
        if plan.kill_at.is_some() {
            self.pulls.drain().for_each(|(_, pull)| pull.abort());
        }

        let traceparent = wanted.traceparent.as_deref().unwrap_or_default();
        let holds_sandbox = plan.steps.iter().any(|step| matches!(step, Step::StopSandbox { .. }));
        let (stops, steps): (Vec<_>, Vec<_>) =
            plan.steps.into_iter().partition(|step| matches!(step, Step::Stop { .. }));
        let hold_off = self.hold_off(&steps);
        let takes_steps = !steps.is_empty() && hold_off.is_none();
        for step in stops.into_iter().chain(steps.into_iter().filter(|_| takes_steps)) {
            let span = span_of(&step, pod, traceparent);
            self.take(step, pod, &seen).instrument(span).await;
        }
        if let Some(kill_at) = plan.kill_at {
            // A sidecar's hook runs at once, though its SIGTERM waits its turn.
            let running = seen.runs.iter().filter(|run| run.may_be_running());
            running.for_each(|run| self.prepare_stop(pod, &seen, &run.id, kill_at));
        }
        if takes_steps {
            return Ok(None);
        }

        let situation = Situation::new(pod, &seen, &self.memory, bar.as_ref(), now);
        let report = if is_saved { None } else { self.report(&situation, wanted, holds_sandbox) };
        self.send(report, wanted.version, traceparent);
        let patience = plan.review_at.map(until).into_iter().chain(hold_off).min();
        let is_settled = patience.is_none() && self.jobs.is_empty() && self.reporting.has_caught_up(wanted.version);
        Ok(Some(if is_settled { Next::Retire } else { Next::Wait(patience) }))
    }

    /// A pod that is running keeps its sysctls, even under a kubelet that allows fewer.
    fn bar(&self, pod: &Pod, seen: &Observed) -> Option<Bar> {
        let policy = self.agent.policy.get().filter(|_| seen.sandboxes.is_empty());
        let objection = policy.and_then(|policy| sysctls::objection(pod, &policy.unsafe_sysctls));
        objection.or_else(|| self.unsupported(pod, None).map(Bar::Unsupported))
    }

    /// What keeps one ephemeral container from starting or, for `None`, the pod.
    pub fn unsupported(&self, pod: &Pod, ephemeral: Option<&str>) -> Option<Fault> {
        let mut fields = self.agent.runtime.unsupported(pod);
        fields.retain(|field| unsupported::concerns(field, ephemeral));
        (!fields.is_empty()).then(|| {
            let runtime = self.agent.runtime.name();
            Fault::new(
                Fault::CONFIG,
                format_args!("this node (runtime: {runtime}) cannot honour {}", fields.join(", ")),
            )
        })
    }

    /// How long these steps must wait. If they need not, they count as taken.
    fn hold_off(&mut self, steps: &[Step]) -> Option<Duration> {
        let last = self.last_steps.take().filter(|last| last.steps == steps);
        let times = last.as_ref().map_or(0, |last| last.times);
        let left = last.as_ref().and_then(|last| RETRY.delay(times).checked_sub(last.at.elapsed()));
        let taken = || Repeated { steps: steps.to_vec(), times: times.saturating_add(1), at: Instant::now() };
        self.last_steps = if left.is_some() { last } else { (!steps.is_empty()).then(taken) };
        left
    }

    /// `container` is empty for an event about the whole pod.
    pub fn event(&self, container: &str, severity: Severity, reason: &'static str, message: std::fmt::Arguments) {
        if let Some(subject) = &self.subject {
            self.agent.event(subject, container, severity, reason, message.to_string());
        }
    }
}

fn span_of(step: &Step, pod: &Pod, parent: &str) -> Span {
    let name = match step {
        Step::StartSandbox { .. } => "start sandbox",
        Step::Start { .. } => "start container",
        _ => return Span::none(),
    };
    span!(parent, name, k8s.namespace.name = pod.namespace(), k8s.pod.name = pod.name())
}
