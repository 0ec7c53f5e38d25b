//! The CronJob planner. A run's Job is named for its time, so no run is started twice.

use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use muster_kinds::{Schedule, time_zone};
use muster_objects::well_known::JOBS;
use muster_proto::v1::{Preconditions, Propagation};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use super::blueprint::Blueprint;
use super::job::{COMPLETE, Job};
use super::kind::{Member, Workload, null_if_empty};
use super::steps::{Creation, Note, Steps, delete_with};
use crate::deployments::template::Template;

const SCHEDULED_ANNOTATION: &str = "batch.kubernetes.io/cronjob-scheduled-timestamp";
/// Timers run on the monotonic clock. This bounds how late a run is after the wall clock has jumped.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
const MANY_MISSED_RUNS: usize = 100;

pub type CronJob = Workload<Spec, Status>;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    schedule: Box<str>,
    #[serde(deserialize_with = "named_zone")]
    time_zone: Option<TimeZone>,
    suspend: bool,
    concurrency_policy: Box<str>,
    starting_deadline_seconds: Option<i64>,
    successful_jobs_history_limit: usize,
    failed_jobs_history_limit: usize,
    job_template: Template,
}

fn named_zone<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<TimeZone>, D::Error> {
    let name = String::deserialize(deserializer)?;
    time_zone(&name).map(Some).ok_or_else(|| D::Error::custom(format_args!("unknown time zone {name:?}")))
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    #[serde(serialize_with = "null_if_empty")]
    active: Vec<Reference>,
    last_schedule_time: Option<Timestamp>,
    last_successful_time: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Reference {
    api_version: Box<str>,
    kind: Box<str>,
    namespace: Box<str>,
    name: Box<str>,
    uid: Box<str>,
}

/// `started` is the last run that this leader started. Its Job may be gone before the mirror has shown it.
pub fn plan(cron_job: &CronJob, jobs: &[Member<'_, Job>], started: Option<Timestamp>, steps: &mut Steps<'_>) {
    let (spec, stored) = (&cron_job.spec, &cron_job.status);
    let is_listed = |job: &Job| stored.active.iter().any(|listed| listed.uid == job.meta().uid);
    // One that was made by hand from the CronJob is no run of it.
    let is_run = |job: &Job| job.metadata.annotations.get(SCHEDULED_ANNOTATION).is_some() || is_listed(job);
    let active = Vec::from_iter(jobs.iter().copied().filter(|(_, job)| job.end().is_none() && is_run(job)));
    let successes = jobs.iter().filter_map(|(_, job)| job.status.completion_time);
    let mut status = Status {
        active: active.iter().copied().map(reference).collect(),
        last_schedule_time: stored.last_schedule_time,
        last_successful_time: successes.chain(stored.last_successful_time).max(),
    };
    for (key, job) in jobs.iter().filter(|(_, job)| is_listed(job)) {
        if let Some(end) = job.end() {
            let message = format!("Saw completed job: {}, condition: {}", key.name, end.kind);
            steps.note(Note::normal("SawCompletedJob", message));
        }
    }
    if !cron_job.meta().is_deleting() {
        if !spec.suspend {
            let last = stored.last_schedule_time.unwrap_or(cron_job.meta().creation_timestamp);
            let zone = spec.time_zone.clone().unwrap_or(TimeZone::UTC);
            let runs = Runs { spec, zone: &zone, jobs, active, started };
            status.last_schedule_time = runs.advance(last, steps).or(stored.last_schedule_time);
        }
        // What the status learns from a Job is stored before the Job goes.
        if status == *stored {
            prune(spec, jobs, steps);
        }
    }
    steps.report(stored, &status);
}

fn reference((key, job): Member<'_, Job>) -> Reference {
    let (namespace, name) = ((*key.namespace).into(), (*key.name).into());
    Reference { api_version: "batch/v1".into(), kind: "Job".into(), namespace, name, uid: job.meta().uid.clone() }
}

struct Runs<'a> {
    spec: &'a Spec,
    zone: &'a TimeZone,
    jobs: &'a [Member<'a, Job>],
    active: Vec<Member<'a, Job>>,
    started: Option<Timestamp>,
}

impl Runs<'_> {
    /// Starts the latest run that has come due since `last`. Gives its time once it has been started.
    fn advance(&self, last: Timestamp, steps: &mut Steps<'_>) -> Option<Timestamp> {
        let (schedule, now) = (self.spec.schedule.parse::<Schedule>().ok()?, steps.now);
        let due = schedule.latest(last, now, self.zone);
        match schedule.next(due.unwrap_or(last), self.zone) {
            Some(next) => steps.wake_within(next.duration_since(now).unsigned_abs().min(LONGEST_SLEEP)),
            None => steps.notice(Note::warning("InvalidSchedule", "The schedule names a day that never comes")),
        }
        let due = due?;
        let name = format!("{}-{}", steps.key.name, due.as_second() / 60);
        if self.started == Some(due) || self.jobs.iter().any(|(key, _)| *key.name == *name) {
            return Some(due);
        }
        if self.spec.starting_deadline_seconds.is_some_and(|most| now.as_second() - due.as_second() > most) {
            steps.notice(Note::warning("MissSchedule", format!("Missed scheduled time to start a job: {due}")));
            return None;
        }
        match &*self.spec.concurrency_policy {
            "Forbid" if !self.active.is_empty() => {
                let message = "Not starting job because prior execution is running and concurrency policy is Forbid";
                steps.notice(Note::normal("JobAlreadyActive", message));
                return None;
            }
            "Replace" if self.active.iter().any(|(_, job)| !job.meta().is_deleting()) => {
                self.active.iter().for_each(|job| delete(*job, steps));
                return None;
            }
            _ => {}
        }
        let mut times = std::iter::successors(schedule.next(last, self.zone), |time| schedule.next(*time, self.zone));
        if times.by_ref().take_while(|time| *time <= due).nth(MANY_MISSED_RUNS).is_some() {
            let message = format!("More than {MANY_MISSED_RUNS} runs were missed. Only the latest is started");
            steps.notice(Note::warning("TooManyMissedTimes", message));
        }
        self.start(name, due, steps);
        None
    }

    fn start(&self, name: String, due: Timestamp, steps: &mut Steps<'_>) {
        let (mut job, told) = (Blueprint::of(&self.spec.job_template), format!("Created job {name}"));
        let offset = self.zone.to_offset(due);
        let local = if offset.is_zero() { due.to_string() } else { due.display_with_offset(offset).to_string() };
        job.annotate(SCHEDULED_ANNOTATION, local);
        job.metadata.name = name;
        job.metadata.finalizers.clear();
        job.metadata.owner_references = vec![steps.reference()];
        steps.create(JOBS, &job, Creation { generated: None, run: Some(due) }, Some(told));
    }
}

fn prune(spec: &Spec, jobs: &[Member<'_, Job>], steps: &mut Steps<'_>) {
    for (is_success, limit) in [(true, spec.successful_jobs_history_limit), (false, spec.failed_jobs_history_limit)] {
        let mut ended = jobs.to_vec();
        ended.retain(|(_, job)| {
            !job.meta().is_deleting() && job.end().is_some_and(|end| (end.kind == COMPLETE) == is_success)
        });
        ended.sort_by_key(|(_, job)| job.status.start_time.unwrap_or(job.meta().creation_timestamp));
        ended[..ended.len().saturating_sub(limit)].iter().for_each(|job| delete(*job, steps));
    }
}

fn delete((key, job): Member<'_, Job>, steps: &mut Steps<'_>) {
    if !job.meta().is_deleting() {
        let write = delete_with(Propagation::Background, JOBS, key, Preconditions::uid(&job.meta().uid));
        steps.write(write, Some(Note::normal("SuccessfulDelete", format!("Deleted job {}", key.name))));
    }
}
