//! Jobs.

mod launch;
mod ledger;
mod plan;
mod policy;

use jiff::Timestamp;
use muster_kinds::Indexes;
use muster_objects::{Condition, LabelSelector};
use serde::{Deserialize, Deserializer, Serialize};

pub use self::plan::plan;
use self::policy::{FailurePolicy, SuccessPolicy};
use super::kind::{Workload, null_if_empty};
use crate::deployments::template::Template;

pub const COMPLETE: &str = "Complete";
const FAILED: &str = "Failed";
/// These two state the verdict while the last pods are still stopping.
const SUCCESS_CRITERIA_MET: &str = "SuccessCriteriaMet";
const FAILURE_TARGET: &str = "FailureTarget";

pub type Job = Workload<Spec, Status>;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub selector: LabelSelector,
    template: Template,
    parallelism: u32,
    completions: Option<u32>,
    completion_mode: Box<str>,
    backoff_limit: u32,
    backoff_limit_per_index: Option<u32>,
    max_failed_indexes: Option<u32>,
    active_deadline_seconds: Option<i64>,
    ttl_seconds_after_finished: Option<i64>,
    suspend: bool,
    managed_by: Option<Box<str>>,
    pod_replacement_policy: Box<str>,
    pod_failure_policy: FailurePolicy,
    success_policy: SuccessPolicy,
}

impl Spec {
    /// The number of indexes of an indexed Job.
    fn indexes(&self) -> Option<u32> {
        self.completions.filter(|_| &*self.completion_mode == "Indexed")
    }

    /// Whether a pod that is being deleted keeps its place until it has stopped.
    fn awaits_termination(&self) -> bool {
        &*self.pod_replacement_policy == "Failed"
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub start_time: Option<Timestamp>,
    pub completion_time: Option<Timestamp>,
    #[serde(serialize_with = "null_if_empty")]
    active: usize,
    ready: Option<usize>,
    terminating: Option<usize>,
    #[serde(serialize_with = "null_if_empty")]
    succeeded: u32,
    #[serde(serialize_with = "null_if_empty")]
    failed: u32,
    #[serde(serialize_with = "null_if_empty")]
    completed_indexes: String,
    failed_indexes: Option<String>,
    #[serde(rename = "uncountedTerminatedPods")]
    uncounted: Uncounted,
    #[serde(skip_serializing)]
    pub conditions: Vec<Condition>,
}

/// The UIDs of pods whose end is on record, and which still have the finalizer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Uncounted {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    succeeded: Vec<Box<str>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    failed: Vec<Box<str>>,
}

impl Job {
    /// Finished Jobs can be many, and need no template.
    pub fn read(json: &[u8]) -> serde_json::Result<Self> {
        let mut job: Self = serde_json::from_slice(json)?;
        if job.end().is_some() {
            job.spec.template = Template::default();
        }
        Ok(job)
    }

    pub fn is_managed_here(&self) -> bool {
        self.spec.managed_by.as_deref().is_none_or(|manager| manager == "kubernetes.io/job-controller")
    }

    /// Its `Complete` or `Failed` condition.
    pub fn end(&self) -> Option<&Condition> {
        self.holding(COMPLETE).or(self.holding(FAILED))
    }

    fn holding(&self, kind: &str) -> Option<&Condition> {
        Condition::find(&self.status.conditions, kind).filter(|condition| condition.is_true())
    }
}

fn read_indexes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Indexes>, D::Error> {
    Ok(Option::<String>::deserialize(deserializer)?.and_then(|text| text.parse().ok()))
}
