//! Objects reduced to what an overview shows. The status page gets these as JSON, and `muster status` prints them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::shortened;
use crate::json::{condition, holds, is_deleting, is_ready, items, text};
use crate::pod::{ContainerDemand, Phase, requests};
use crate::well_known::{
    COVERS_ANNOTATION, DAEMON_SETS, DEPLOYMENTS, JOBS, NODE_LOST_CONDITION, REPLICA_SETS, REPLICATION_CONTROLLERS,
    STATEFUL_SETS, UNREACHABLE_TAINT,
};
use crate::{Labels, Resources};

const MAX_MESSAGE_BYTES: usize = 1000;

/// The kinds that want a number of pods: each one's resource, API version and kind.
pub const WORKLOAD_KINDS: [(&str, &str, &str); 6] = [
    (DEPLOYMENTS, "apps/v1", "Deployment"),
    (REPLICATION_CONTROLLERS, "v1", "ReplicationController"),
    (REPLICA_SETS, "apps/v1", "ReplicaSet"),
    (STATEFUL_SETS, "apps/v1", "StatefulSet"),
    (DAEMON_SETS, "apps/v1", "DaemonSet"),
    (JOBS, "batch/v1", "Job"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum NodeState {
    /// It is silent, and other nodes have confirmed that.
    Lost,
    /// Its kubelet does not answer.
    Silent,
    /// Its kubelet reports a problem.
    NotReady,
    Ready,
}

#[derive(Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Amounts {
    pub cpu_millis: i64,
    pub memory: i64,
    pub pods: i64,
}

impl From<Resources> for Amounts {
    fn from(Resources { cpu_millis, memory, pods, .. }: Resources) -> Self {
        let [cpu_millis, memory, pods] = [cpu_millis, memory, pods].map(|wide| wide.try_into().unwrap_or(i64::MAX));
        Self { cpu_millis, memory, pods }
    }
}

#[derive(Debug, Serialize)]
pub struct Node {
    pub state: NodeState,
    pub message: String,
    pub cordoned: bool,
    pub allocatable: Amounts,
    pub labels: Labels,
}

impl Node {
    pub fn of(node: &Value) -> Self {
        let ready = condition(node, "Ready");
        let is_lost = items(&node["spec"]["taints"]).iter().any(|taint| taint["key"] == UNREACHABLE_TAINT);
        Self {
            state: match text(&ready["status"]) {
                "True" => NodeState::Ready,
                "False" => NodeState::NotReady,
                _ if is_lost => NodeState::Lost,
                _ => NodeState::Silent,
            },
            message: message(&ready["message"]),
            cordoned: node["spec"]["unschedulable"] == true,
            allocatable: read::<Resources>(&node["status"]["allocatable"]).into(),
            labels: read(&node["metadata"]["labels"]),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum PodState {
    /// It has no node.
    Waiting,
    Starting,
    Ready,
    /// A container is held up by an error.
    Failing,
    Lost,
    Stopping,
    Finished,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Pod {
    pub state: PodState,
    pub node: String,
    /// Its controller's UID.
    pub owner: String,
    /// The lost pod that it stands in for.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub covers: String,
    pub requests: Amounts,
}

impl Pod {
    pub fn of(pod: &Value) -> Self {
        let (spec, status) = (&pod["spec"], &pod["status"]);
        let containers = ["initContainerStatuses", "containerStatuses"].into_iter().flat_map(|it| items(&status[it]));
        let mut obstacles = containers.map(|container| text(&container["state"]["waiting"]["reason"]));
        let state = if read::<Phase>(&status["phase"]).is_finished() {
            PodState::Finished
        } else if is_ready(pod) {
            PodState::Ready
        } else if is_deleting(pod) {
            PodState::Stopping
        } else if holds(pod, NODE_LOST_CONDITION) {
            PodState::Lost
        } else if spec["nodeName"].is_null() {
            PodState::Waiting
        } else if obstacles.any(|reason| !["", "ContainerCreating", "PodInitializing"].contains(&reason)) {
            PodState::Failing
        } else {
            PodState::Starting
        };
        let [main, init] = ["containers", "initContainers"].map(|list| read::<Vec<ContainerDemand>>(&spec[list]));
        Self {
            state,
            node: text(&spec["nodeName"]).into(),
            owner: text(&controller_of(pod)["uid"]).into(),
            covers: text(&pod["metadata"]["annotations"][COVERS_ANNOTATION]).into(),
            requests: requests(&main, &init, &read(&spec["overhead"])).into(),
        }
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Workload {
    pub kind: &'static str,
    pub uid: String,
    /// The UID of the Deployment that a ReplicaSet is part of, and so is not shown beside.
    pub part_of: String,
    /// The UID of a Job's CronJob. Of its Jobs only the newest is shown, since that keeps an old failure for ever.
    pub run_of: String,
    pub created: Timestamp,
    /// For a Job, these two count completions.
    pub wanted: i64,
    pub ready: i64,
    /// It has too few pods Ready, is stalled, or is a Job that has failed.
    pub is_short: bool,
    /// Its rollout has passed its deadline.
    pub is_stalled: bool,
}

impl Workload {
    pub fn of(kind: &'static str, workload: &Value) -> Self {
        let (spec, status) = (&workload["spec"], &workload["status"]);
        let (wanted, ready) = match kind {
            "DaemonSet" => (status["desiredNumberScheduled"].as_i64().unwrap_or(0), &status["numberReady"]),
            "Job" => (spec["completions"].as_i64().unwrap_or(1), &status["succeeded"]),
            _ => (spec["replicas"].as_i64().unwrap_or(1), &status["readyReplicas"]),
        };
        let (ready, owner) = (ready.as_i64().unwrap_or(0), controller_of(workload));
        let uid_of = |kind: &str| if owner["kind"] == kind { text(&owner["uid"]) } else { "" }.into();
        let is_stalled = condition(workload, "Progressing")["status"] == "False";
        Self {
            kind,
            uid: text(&workload["metadata"]["uid"]).into(),
            part_of: uid_of("Deployment"),
            run_of: uid_of("CronJob"),
            created: read(&workload["metadata"]["creationTimestamp"]),
            wanted,
            ready,
            is_short: if kind == "Job" { holds(workload, "Failed") } else { ready < wanted || is_stalled },
            is_stalled,
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Quota {
    /// By resource.
    pub limits: BTreeMap<String, Limit>,
}

#[derive(Debug, Serialize)]
pub struct Limit {
    pub used: String,
    pub hard: String,
    pub percent: i128,
}

impl Quota {
    pub fn of(quota: &Value) -> Self {
        let millis = |amount: &str| amount.parse().map_or(0, crate::Quantity::wide_millis);
        let limit = |(name, hard): (&String, &Value)| {
            let (used, hard) = (quota["status"]["used"][name].as_str().unwrap_or("0"), text(hard));
            let percent = (100 * millis(used)).checked_div(millis(hard)).unwrap_or(100).clamp(0, 100);
            (name.clone(), Limit { used: used.into(), hard: hard.into(), percent })
        };
        Self { limits: quota["spec"]["hard"].as_object().into_iter().flatten().map(limit).collect() }
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Event {
    /// When it last happened.
    pub time: Timestamp,
    /// Orders the events of one second.
    pub version: u64,
    pub is_warning: bool,
    /// Such as `Pod/web`.
    pub about: String,
    pub reason: String,
    pub message: String,
    pub count: i64,
}

impl Event {
    pub fn of(event: &Value) -> Self {
        let (subject, metadata) = (&event["involvedObject"], &event["metadata"]);
        let times = [&event["lastTimestamp"], &event["eventTime"], &metadata["creationTimestamp"]];
        let about = format!("{}/{}", text(&subject["kind"]), text(&subject["name"]));
        Self {
            time: times.into_iter().find_map(|time| text(time).parse().ok()).unwrap_or_default(),
            version: text(&metadata["resourceVersion"]).parse().unwrap_or(0),
            is_warning: event["type"] == "Warning",
            about: shortened(about, MAX_MESSAGE_BYTES),
            reason: message(&event["reason"]),
            message: message(&event["message"]),
            count: event["count"].as_i64().unwrap_or(1),
        }
    }
}

/// The owner reference that is the controller's, or null.
pub fn controller_of(object: &Value) -> &Value {
    items(&object["metadata"]["ownerReferences"])
        .iter()
        .find(|owner| owner["controller"] == true)
        .unwrap_or(&Value::Null)
}

fn message(value: &Value) -> String {
    shortened(text(value).into(), MAX_MESSAGE_BYTES)
}

fn read<'a, T: Deserialize<'a> + Default>(value: &'a Value) -> T {
    T::deserialize(value).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_is_lost_only_while_it_is_both_silent_and_tainted() {
        let state = |ready: &str, taint: &str| {
            let conditions = json!([{"type": "Ready", "status": ready}]);
            Node::of(&json!({"spec": {"taints": [{"key": taint}]}, "status": {"conditions": conditions}})).state
        };
        assert_eq!(state("Unknown", UNREACHABLE_TAINT), NodeState::Lost);
        assert_eq!(state("Unknown", "other"), NodeState::Silent);
        assert_eq!(state("True", UNREACHABLE_TAINT), NodeState::Ready);
        assert_eq!(state("False", "other"), NodeState::NotReady);
    }

    #[test]
    fn a_pod_that_backs_off_is_failing_and_one_that_is_being_made_is_starting() {
        let pod = |reason: &str| {
            let containers = json!([{"resources": {"requests": {"cpu": "250m", "memory": "1Ki"}}}]);
            let status = json!({"containerStatuses": [{"state": {"waiting": {"reason": reason}}}]});
            Pod::of(&json!({"spec": {"nodeName": "a", "containers": containers}, "status": status}))
        };
        assert_eq!(
            (pod("CrashLoopBackOff").state, pod("ContainerCreating").state),
            (PodState::Failing, PodState::Starting)
        );
        assert_eq!(pod("").requests, Amounts { cpu_millis: 250, memory: 1024, pods: 1 });
    }

    #[test]
    fn a_job_is_short_only_once_it_has_failed() {
        let job = |conditions: Value| Workload::of("Job", &json!({"status": {"conditions": conditions}})).is_short;
        assert!(!job(json!([])) && job(json!([{"type": "Failed", "status": "True"}])));
    }

    #[test]
    fn a_quota_of_nothing_is_full() {
        let quota = json!({"spec": {"hard": {"cpu": "2", "pods": "0"}}, "status": {"used": {"cpu": "500m"}}});
        assert_eq!(Vec::from_iter(Quota::of(&quota).limits.values().map(|limit| limit.percent)), [25, 100]);
    }
}
