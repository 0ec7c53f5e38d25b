//! A pod's row in a table, where one word sums up the state of all its containers.

use jiff::Timestamp;
use muster_objects::json::{condition, holds};
use serde_json::Value;

use super::is_finished;
use crate::Column;
use crate::json::Read;
use crate::table::{self, NONE};

pub const COLUMNS: &[Column] = &[
    Column::NAME,
    Column::text("Ready", "The containers that are ready, out of those that should keep running."),
    Column::text("Status", "The state of the pod, or of the container that holds it up."),
    Column::text("Restarts", "How often its containers have restarted, and when one last did."),
    Column::AGE,
    Column::text("IP", "The pod's address.").wide(),
    Column::text("Node", "The node that it is bound to.").wide(),
    Column::text("Nominated Node", "The node on which room is being made for it.").wide(),
    Column::text("Readiness Gates", "The extra conditions that hold, out of those that it needs.").wide(),
];

pub fn cells(pod: &Value, now: Timestamp) -> Vec<Value> {
    let (spec, status) = (&pod["spec"], &pod["status"]);
    let progress = Progress::of(pod);
    let sidecars = spec["initContainers"].items().iter().filter(|container| is_sidecar(container)).count();
    let gates = spec["readinessGates"].items();
    let open_gates = gates.iter().filter(|gate| holds(pod, gate["conditionType"].text())).count();
    vec![
        table::name(pod),
        format!("{}/{}", progress.ready, spec["containers"].items().len() + sidecars).into(),
        summary(pod, &progress).into(),
        restarts(&progress.counted, now).into(),
        table::age(pod, now),
        table::text_or(status["podIP"].as_str().unwrap_or(status["podIPs"][0]["ip"].text()), NONE),
        table::text_or(spec["nodeName"].text(), NONE),
        table::text_or(status["nominatedNodeName"].text(), NONE),
        if gates.is_empty() { NONE.into() } else { format!("{open_gates}/{}", gates.len()).into() },
    ]
}

/// How far a pod's containers have come.
#[derive(Default)]
struct Progress<'a> {
    ready: usize,
    /// What the container that matters most is doing, unless it is simply running.
    state: Option<String>,
    /// The statuses of the containers whose restarts are of interest at this stage.
    counted: Vec<&'a Value>,
}

impl<'a> Progress<'a> {
    fn of(pod: &'a Value) -> Self {
        let mut progress = Self::default();
        let init_containers = pod["spec"]["initContainers"].items();
        let mut sidecars = Vec::new();
        for (done, status) in pod["status"]["initContainerStatuses"].items().iter().enumerate() {
            let sidecar = init_containers.iter().any(|each| each["name"] == status["name"] && is_sidecar(each));
            progress.counted.push(status);
            sidecars.extend(sidecar.then_some(status));
            if exit_code(status) == Some(0) {
                continue;
            }
            if sidecar && status["started"] == true {
                progress.ready += usize::from(status["ready"] == true);
                continue;
            }
            let state = stalled_state(status).filter(|state| state != "PodInitializing");
            progress.state = Some(format!("Init:{}", state.unwrap_or(format!("{done}/{}", init_containers.len()))));
            break;
        }
        if progress.state.is_none() || holds(pod, "Initialized") {
            progress.counted = sidecars;
            progress.add_main_containers(pod);
        }
        progress
    }

    fn add_main_containers(&mut self, pod: &'a Value) {
        let statuses = pod["status"]["containerStatuses"].items();
        let ready = statuses.iter().filter(|each| each["ready"] == true && !each["state"]["running"].is_null()).count();
        self.ready += ready;
        self.counted.extend(statuses);
        self.state = statuses.iter().find_map(stalled_state).or(self.state.take());
        // One container that has completed does not speak for others that run on or have failed.
        if self.state.as_deref() == Some("Completed") {
            let failed = statuses.iter().find(|status| exit_code(status).is_some_and(|code| code != 0));
            if ready > 0 && holds(pod, "Ready") {
                self.state = Some("Running".into());
            } else if let Some(failed) = failed {
                self.state = stalled_state(failed);
            } else if ready > 0 {
                self.state = Some("NotReady".into());
            }
        }
    }
}

fn summary<'a>(pod: &'a Value, progress: &'a Progress) -> &'a str {
    let (status, deleting) = (&pod["status"], !pod["metadata"]["deletionTimestamp"].is_null());
    if deleting && status["reason"] == "NodeLost" {
        "Unknown"
    } else if deleting && !is_finished(pod) {
        "Terminating"
    } else if let Some(state) = &progress.state {
        state
    } else if condition(pod, "PodScheduled")["reason"] == "SchedulingGated" {
        "SchedulingGated"
    } else if !status["reason"].is_blank() {
        status["reason"].text()
    } else {
        status["phase"].text()
    }
}

/// Why a container is not running, if its status says.
fn stalled_state(status: &Value) -> Option<String> {
    let (waiting, ended) = (&status["state"]["waiting"], &status["state"]["terminated"]);
    match ([waiting, ended].map(|state| state["reason"].text()), ended["signal"].integer()) {
        (["", ""], 0) => exit_code(status).map(|code| format!("ExitCode:{code}")),
        (["", ""], signal) => Some(format!("Signal:{signal}")),
        (["", reason] | [reason, _], _) => Some(reason.into()),
    }
}

fn exit_code(status: &Value) -> Option<i64> {
    status["state"].get("terminated").map(|ended| ended["exitCode"].integer())
}

fn restarts(statuses: &[&Value], now: Timestamp) -> String {
    let count = statuses.iter().map(|status| status["restartCount"].integer()).fold(0, i64::saturating_add);
    match statuses.iter().filter_map(|status| status["lastState"]["terminated"]["finishedAt"].time()).max() {
        Some(last) if count > 0 => format!("{count} ({} ago)", table::since(Some(last), now)),
        _ => count.to_string(),
    }
}

fn is_sidecar(container: &Value) -> bool {
    container["restartPolicy"] == "Always"
}
