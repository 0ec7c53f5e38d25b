//! The status that tells the truth about a pod, and whether the stored one already does.

use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    ContainerState, ContainerStateRunning, ContainerStateTerminated, ContainerStateWaiting, ContainerStatus, HostIP,
    PodCondition, PodIP, PodStatus,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use muster_objects::pod::Phase;
use muster_objects::time::whole_seconds;

use super::history::Track;
use super::memory::{PULL_FAILED, Pull};
use super::plan::{Bar, Situation};
use super::probe::PostStart;
use super::spec::{PodExt, Role, image_of};
use super::unsupported::is_filled;
use crate::runtime::{Fault, Run, State};

pub const CRASH_BACK_OFF: &str = "CrashLoopBackOff";
pub const PULL_BACK_OFF: &str = "ImagePullBackOff";

/// The reason and the message of a condition that is false.
type WhyNot = (Option<&'static str>, Option<String>);

impl Situation<'_> {
    /// The fields that the kubelet owns, as the body of a `SetStatus` write. Unset if the stored ones are right.
    pub fn status_change(&self, host: IpAddr) -> Option<PodStatus> {
        let stored = self.pod.stored_status();
        let has_never_run = self.tracks.iter().all(|track| track.latest.is_none());
        let status = match self.bar {
            _ if self.stored_outcome().is_some() && has_never_run => {
                return None;
            }
            Some(Bar::Rejected { reason, message }) if has_never_run && stored.container_statuses.is_none() => {
                PodStatus {
                    phase: Some("Failed".into()),
                    reason: Some(reason.clone()),
                    message: Some(message.clone()),
                    start_time: Some(self.start_time()),
                    ..PodStatus::default()
                }
            }
            _ => self.status(host),
        };
        (!agrees(&status, stored)).then_some(status)
    }

    fn status(&self, host: IpAddr) -> PodStatus {
        let phase = self.phase();
        let statuses: Vec<_> = self.tracks.iter().map(|track| self.container_status(track)).collect();
        let conditions = self.conditions(phase, &statuses);
        let mut init = statuses;
        let ephemeral = init.split_off(init.len() - self.with_role(Role::Ephemeral).count());
        let main = init.split_off(init.len() - self.with_role(Role::Main).count());
        let failure = self.failure().filter(|_| phase == Phase::Failed);
        let own_address =
            self.seen.ready_sandbox().and_then(|sandbox| sandbox.address.as_ref()).or(self.memory.address.as_ref());
        let address = if self.pod.on_host_network() { Some(host.to_string()) } else { own_address.cloned() };
        PodStatus {
            phase: Some(format!("{phase:?}")),
            reason: failure.map(|(reason, _)| reason.into()),
            message: failure.map(|(_, message)| message.into()),
            conditions: Some(conditions),
            host_ip: Some(host.to_string()),
            host_ips: Some(vec![HostIP { ip: host.to_string() }]),
            pod_ips: address.clone().map(|ip| vec![PodIP { ip }]),
            pod_ip: address,
            start_time: Some(self.start_time()),
            qos_class: Some(self.pod.qos_class().into()),
            observed_generation: self.pod.metadata.generation,
            init_container_statuses: Some(init).filter(|init| !init.is_empty()),
            container_statuses: Some(main),
            ephemeral_container_statuses: Some(ephemeral).filter(|ephemeral| !ephemeral.is_empty()),
            ..PodStatus::default()
        }
    }

    /// No later than the first container's start, which may come before the first status.
    pub fn start_time(&self) -> Time {
        let sandboxes =
            self.seen.sandboxes.iter().map(|sandbox| sandbox.created).filter(|time| *time != Timestamp::UNIX_EPOCH);
        let first = sandboxes.chain(self.seen.runs.iter().filter_map(|run| run.started)).min();
        self.pod.stored_status().start_time.clone().unwrap_or_else(|| time(first.unwrap_or(self.now)))
    }

    /// A pod has finished only once nothing of it runs.
    fn phase(&self) -> Phase {
        if let Some(stored) = self.stored_outcome() {
            stored
        } else if self.is_ending() && !self.anything_runs() {
            self.outcome().unwrap_or_else(|| self.by_exit_codes())
        } else if self.with_role(Role::Main).all(|track| track.previous.is_some() || is_past_post_start(track)) {
            Phase::Running
        } else {
            Phase::Pending
        }
    }

    fn container_status(&self, track: &Track) -> ContainerStatus {
        let latest = track.latest.as_ref();
        let is_waiting = latest.is_none() || (track.wants_run && !self.is_ending());
        let (state, last) = match latest {
            Some(_) if !is_past_post_start(track) => (self.waiting(track), track.previous.as_ref()),
            Some(run) if !is_waiting => (state_of(run), track.previous.as_ref()),
            _ => (self.waiting(track), latest),
        };
        let started = latest.is_some_and(|run| run.state == State::Running) && track.verdict.has_started();
        ContainerStatus {
            name: track.spec.name.clone(),
            image: latest.map_or(image_of(track.spec), |run| &run.image).into(),
            image_id: latest.map(|run| run.image_id.clone()).unwrap_or_default(),
            container_id: latest.map(|run| run.id.clone()),
            restart_count: latest.map_or(0, |run| run.attempt.try_into().unwrap_or(i32::MAX)),
            ready: match track.role {
                Role::Init => track.exit_code() == Some(0),
                Role::Sidecar | Role::Main => started && track.verdict.ready,
                Role::Ephemeral => false,
            },
            started: Some(started),
            state: Some(state),
            last_state: Some(last.map(state_of).unwrap_or_default()),
            ..ContainerStatus::default()
        }
    }

    fn waiting(&self, track: &Track) -> ContainerState {
        let has_init = track.role != Role::Ephemeral && is_filled(&self.pod.spec().init_containers);
        let (reason, message) = match self.obstacle(track) {
            Some(fault) => (fault.reason, Some(fault.message)),
            None => {
                let why = self.memory.sandbox_setback.as_ref().map(|setback| setback.fault.message.clone());
                (if has_init { "PodInitializing" } else { "ContainerCreating" }, why)
            }
        };
        ContainerState {
            waiting: Some(ContainerStateWaiting { reason: Some(reason.into()), message }),
            ..ContainerState::default()
        }
    }

    fn obstacle(&self, track: &Track) -> Option<Fault> {
        if track.verdict.post_start == PostStart::Failed {
            return Some(Fault::new("PostStartHookError", "PostStartHook failed"));
        }
        if let Some(Bar::Unsupported(fault)) = self.bar {
            return Some(fault.clone());
        }
        if let Some((pause, _)) = track.back_off(self.now) {
            let (seconds, container, pod) = (pause.as_secs(), &track.spec.name, self.pod.name());
            return Some(Fault::new(
                CRASH_BACK_OFF,
                format_args!("back-off {seconds}s restarting failed container={container} pod={pod}"),
            ));
        }
        let start = self.memory.start(track.spec, track.next_attempt())?;
        let setback =
            start.setback.as_ref().filter(|setback| start.pull != Pull::Done || setback.fault.reason != PULL_FAILED)?;
        Some(if setback.shows_as_back_off_at().is_some_and(|time| time <= self.now) {
            Fault::new(
                PULL_BACK_OFF,
                format_args!("Back-off pulling image {:?}: {}", image_of(track.spec), setback.fault.message),
            )
        } else {
            setback.fault.clone()
        })
    }

    fn conditions(&self, phase: Phase, statuses: &[ContainerStatus]) -> Vec<PodCondition> {
        let unready = |leave_out: Role, what: &str| {
            let all = self.tracks.iter().zip(statuses);
            let names: Vec<_> = all
                .filter(|(track, status)| ![leave_out, Role::Ephemeral].contains(&track.role) && !status.ready)
                .map(|(_, status)| &*status.name)
                .collect();
            (!names.is_empty()).then(|| format!("containers with {what} status: [{}]", names.join(" ")))
        };
        let has_begun = self.with_role(Role::Main).any(|track| track.latest.is_some());
        let initialized = unready(Role::Main, "incomplete")
            .filter(|_| !has_begun)
            .map(|why| (Some("ContainersNotInitialized"), Some(why)));
        let ready = match phase {
            Phase::Succeeded => Some((Some("PodCompleted"), None)),
            Phase::Failed => Some((Some("PodFailed"), None)),
            _ => unready(Role::Init, "unready").map(|why| (Some("ContainersNotReady"), Some(why))),
        };
        let faults = [
            ("PodReadyToStartContainers", self.seen.ready_sandbox().is_none().then_some((None, None))),
            ("Initialized", initialized),
            ("Ready", ready.clone().or_else(|| self.closed_gates())),
            ("ContainersReady", ready),
            ("PodScheduled", None),
        ];
        let condition = |(kind, fault): (&str, Option<WhyNot>)| {
            let status = if fault.is_some() { "False" } else { "True" };
            let (reason, message) = fault.unwrap_or_default();
            PodCondition {
                type_: kind.into(),
                status: status.into(),
                reason: reason.map(Into::into),
                message,
                ..PodCondition::default()
            }
        };
        faults.into_iter().map(condition).chain(self.disruption()).collect()
    }

    fn closed_gates(&self) -> Option<WhyNot> {
        let closed = self.pod.spec().readiness_gates.iter().flatten().filter_map(|gate| {
            let (kind, mut stored) = (&gate.condition_type, self.pod.stored_status().conditions.iter().flatten());
            match stored.find(|each| each.type_ == *kind).map(|each| each.status.as_str()) {
                None => Some(format!("corresponding condition of pod readiness gate {kind:?} does not exist.")),
                Some("True") => None,
                Some(other) => Some(format!("the status of pod readiness gate {kind:?} is not \"True\", but {other}")),
            }
        });
        let closed: Vec<_> = closed.collect();
        (!closed.is_empty()).then(|| (Some("ReadinessGatesNotReady"), Some(closed.join(", "))))
    }
}

/// A run shows as such only once its hook has succeeded, or it has ended.
fn is_past_post_start(track: &Track) -> bool {
    track.latest.is_some() && track.verdict.post_start == PostStart::Done
}

fn state_of(run: &Run) -> ContainerState {
    let started_at = run.started.map(time);
    let text = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    let mut state = ContainerState::default();
    match &run.state {
        State::Running => state.running = Some(ContainerStateRunning { started_at }),
        State::Exited(exit) => {
            state.terminated = Some(ContainerStateTerminated {
                container_id: text(&run.id),
                exit_code: exit.code,
                reason: text(&exit.reason),
                message: text(&exit.message),
                started_at,
                finished_at: exit.finished.map(time),
                signal: None,
            });
        }
        State::Created | State::Unknown => {
            state.waiting =
                Some(ContainerStateWaiting { reason: Some("ContainerStatusUnknown".into()), message: None });
        }
    }
    state
}

fn time(time: Timestamp) -> Time {
    Time(whole_seconds(time))
}

/// Whether writing `wanted` would change nothing. Its unset fields, and conditions of other types, are left as they are.
fn agrees(wanted: &PodStatus, stored: &PodStatus) -> bool {
    fn same<T: PartialEq>(wanted: &Option<T>, stored: &Option<T>) -> bool {
        wanted.is_none() || wanted == stored
    }
    let is_stored = |wanted: &PodCondition| {
        let says = |each: &PodCondition| {
            (each.status.clone(), each.reason.clone().unwrap_or_default(), each.message.clone().unwrap_or_default())
        };
        stored.conditions.iter().flatten().any(|each| each.type_ == wanted.type_ && says(each) == says(wanted))
    };
    same(&wanted.phase, &stored.phase)
        && same(&wanted.host_ip, &stored.host_ip)
        && same(&wanted.host_ips, &stored.host_ips)
        && same(&wanted.pod_ip, &stored.pod_ip)
        && same(&wanted.pod_ips, &stored.pod_ips)
        && same(&wanted.start_time, &stored.start_time)
        && same(&wanted.qos_class, &stored.qos_class)
        && same(&wanted.observed_generation, &stored.observed_generation)
        && same(&wanted.init_container_statuses, &stored.init_container_statuses)
        && same(&wanted.container_statuses, &stored.container_statuses)
        && same(&wanted.ephemeral_container_statuses, &stored.ephemeral_container_statuses)
        && wanted.conditions.iter().flatten().all(is_stored)
}
