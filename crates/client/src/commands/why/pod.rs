//! Why a pod is not Ready, or restarts. Its kubelet's reasons are in its status and its events.

use muster_objects::json::{condition, holds, is_ready, items, text};
use muster_objects::placement::DISRUPTION_TARGET;
use muster_objects::well_known::NODE_LOST_CONDITION;
use serde_json::Value;

use super::finding::{Finding, counted, from_condition, latest, warnings};
use super::inquiry::Inquiry;
use super::placement;

pub async fn explain(inquiry: Inquiry<'_>, pod: &Value) -> Finding {
    if pod["spec"]["nodeName"].is_null() && pod["status"]["phase"] == "Pending" {
        return placement::explain(inquiry, pod).await;
    }
    let (events, node_trouble) = tokio::join!(inquiry.events_of(pod), inquiry.node_trouble(pod));
    judge(pod, &events).because(node_trouble)
}

fn judge(pod: &Value, events: &[Value]) -> Finding {
    let (name, node, status) = (text(&pod["metadata"]["name"]), text(&pod["spec"]["nodeName"]), &pod["status"]);
    let lists = [("initContainers", "initContainerStatuses"), ("containers", "containerStatuses")];
    let all = lists.iter().flat_map(|(specs, statuses)| items(&status[statuses]).iter().map(move |it| (specs, it)));
    let containers = Vec::from_iter(all.filter_map(|(specs, status)| {
        let spec = items(&pod["spec"][specs]).iter().find(|spec| spec["name"] == status["name"])?;
        let is_init = *specs == "initContainers" && spec["restartPolicy"].is_null();
        Container { metadata: &pod["metadata"], spec, status, is_init }.judge(events)
    }));
    let disruption = holds(pod, DISRUPTION_TARGET).then(|| from_condition(condition(pod, DISRUPTION_TARGET)));
    match text(&status["phase"]) {
        "Succeeded" => Finding::fine("Succeeded", format!("pod/{name} has finished, and succeeded")),
        "Failed" => {
            let own = status["message"].as_str().map(|message| Finding::wrong(text(&status["reason"]), message));
            Finding::wrong("Failed", format!("pod/{name} has failed, and will not run again"))
                .because(own.or(disruption))
                .because(containers)
        }
        _ if is_ready(pod) && containers.is_empty() => {
            Finding::fine("Ready", format!("pod/{name} is Ready on {node}, and has never restarted"))
        }
        _ if is_ready(pod) => {
            Finding::fine("Restarted", format!("pod/{name} is Ready on {node}, but has restarted")).because(containers)
        }
        _ if holds(pod, NODE_LOST_CONDITION) => {
            Finding::wrong("NodeLost", format!("pod/{name} is on {node}, which is lost"))
                .because(latest(events, |event| event["reason"] == "NotCovered"))
        }
        _ => {
            // Those about one container are shown with it.
            let own = Vec::from_iter(
                events
                    .iter()
                    .filter(|it| it["involvedObject"]["fieldPath"].is_null() && it["reason"] != "FailedScheduling")
                    .cloned(),
            );
            let fallback = containers.is_empty().then(|| match condition(pod, "Ready") {
                Value::Null => Finding::wrong("NotStarted", "Its kubelet has not reported on it yet"),
                ready => from_condition(ready),
            });
            Finding::wrong("NotReady", format!("pod/{name} is on {node}, and is not Ready"))
                .because(containers)
                .because(fallback)
                .because(warnings(&own))
        }
    }
}

#[derive(Clone, Copy)]
struct Container<'a> {
    /// The pod's.
    metadata: &'a Value,
    /// Not set for a sidecar.
    is_init: bool,
    spec: &'a Value,
    status: &'a Value,
}

#[derive(Clone, Copy, PartialEq)]
enum Run {
    Latest,
    Previous,
    /// The previous one, of a container that a probe has failed.
    Stopped,
}

impl Container<'_> {
    /// Nothing for one that is well and always was, or that only waits its turn.
    fn judge(self, events: &[Value]) -> Option<Finding> {
        let (name, state) = (text(&self.spec["name"]), &self.status["state"]);
        let (waiting, last) = (&state["waiting"], &self.status["lastState"]["terminated"]);
        let restarts = self.status["restartCount"].as_i64().unwrap_or(0);
        let history = format!("The container {name} has restarted {}", counted(restarts, "time"));
        let is_its = |event: &Value| text(&event["involvedObject"]["fieldPath"]).ends_with(&format!("{{{name}}}"));
        let said = latest(events, |event| {
            is_its(event) && ["Unhealthy", "Killing", "FailedPostStartHook"].contains(&text(&event["reason"]))
        });
        let mut finding = match (text(&waiting["reason"]), text(&waiting["message"])) {
            ("", _) if state["terminated"]["exitCode"] == 0 && restarts == 0 => return None,
            ("", _) if !state["terminated"].is_null() => self.ending(&state["terminated"], Run::Latest),
            ("", _) if self.is_init => {
                Finding::wrong("Initializing", format!("The others wait for the init container {name} to finish"))
            }
            ("", _) if self.status["ready"] != true => {
                Finding::wrong("NotReady", format!("The container {name} runs, but is not ready"))
            }
            ("", _) if restarts > 0 => Finding::wrong("Restarted", &history),
            ("", _) | ("PodInitializing", "") => return None,
            ("ContainerCreating", "") => {
                Finding::wrong("ContainerCreating", format!("The container {name} is being created"))
            }
            (reason, message) => {
                Finding::wrong(reason, format!("The container {name} is held up by {reason}: {message}"))
            }
        };
        if restarts > 0 && finding.reason != "Restarted" {
            finding = finding
                .because([Finding::wrong("Restarted", history.replacen(&format!("The container {name}"), "It", 1))]);
        }
        let was_stopped = said.iter().any(|event| event.reason == "Killing" && event.message.contains(" probe"));
        let last = (!last.is_null()).then(|| self.ending(last, if was_stopped { Run::Stopped } else { Run::Previous }));
        Some(finding.because(said).because(last))
    }

    fn ending(self, end: &Value, run: Run) -> Finding {
        let [name, pod, namespace] =
            [&self.spec["name"], &self.metadata["name"], &self.metadata["namespace"]].map(text);
        let (subject, flag) = match run {
            Run::Latest => (format!("The container {name}"), ""),
            Run::Previous | Run::Stopped => ("Its last run".into(), " --previous"),
        };
        let (reason, code) = (text(&end["reason"]), end["exitCode"].as_i64().unwrap_or(0));
        let when = end["finishedAt"].as_str().map(|time| format!(" at {time}")).unwrap_or_default();
        let words = end["message"].as_str().map(|message| format!(": {}", message.trim_end())).unwrap_or_default();
        let read = format!("See its output with `muster logs {pod} -n {namespace} -c {name}{flag}`");
        match (reason, code, self.spec["resources"]["limits"]["memory"].as_str()) {
            ("OOMKilled", _, Some(limit)) => {
                Finding::wrong(reason, format!("{subject} ran out of memory{when}, with a limit of {limit}"))
                    .remedy("Raise its memory limit, or make it use less")
            }
            ("OOMKilled", ..) => {
                Finding::wrong(reason, format!("{subject} was killed{when}, since the node ran out of memory"))
                    .remedy("Give it a memory request that covers what it uses")
            }
            (_, 0 | 137 | 143, _) if run == Run::Stopped => {
                Finding::wrong(reason, format!("{subject} was stopped{when}, and exited with code {code}"))
                    .remedy(format!("Mend what the probe tests, or give it more time. {read}"))
            }
            (_, 0, _) if run == Run::Latest => Finding::fine(reason, format!("{subject} has finished{when}")),
            (_, 0, _) => Finding::wrong(
                reason,
                format!("{subject} exited with code 0{when}, and the pod's restartPolicy starts it again"),
            )
            .remedy("Work that is meant to end belongs in a Job"),
            (_, 129..=192, _) => Finding::wrong(
                reason,
                format!("{subject} was ended by signal {}{when} (exit code {code}){words}", code - 128),
            )
            .remedy(read),
            _ => Finding::wrong(reason, format!("{subject} exited with code {code}{when}{words}")).remedy(read),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn explained(status: Value, events: &[Value]) -> String {
        let container = json!({"name": "c", "resources": {"limits": {"memory": "64Mi"}}});
        let pod = json!({
            "metadata": {"name": "p"}, "spec": {"nodeName": "n", "containers": [container]},
            "status": {"phase": "Running", "containerStatuses": [status]},
        });
        judge(&pod, events).to_string()
    }

    #[test]
    fn a_container_that_ran_out_of_memory_is_shown_with_its_limit() {
        let last = json!({"terminated": {"reason": "OOMKilled", "exitCode": 137}});
        let waiting = json!({"waiting": {"reason": "CrashLoopBackOff", "message": "back-off 10s"}});
        let shown = explained(json!({"name": "c", "restartCount": 2, "state": waiting, "lastState": last}), &[]);
        assert!(
            shown.contains("restarted 2 times") && shown.contains("out of memory, with a limit of 64Mi"),
            "{shown}"
        );
    }

    #[test]
    fn a_container_gets_only_its_own_probes_failures() {
        let event = |container: &str| {
            let subject = json!({"fieldPath": format!("spec.containers{{{container}}}")});
            json!({"type": "Warning", "reason": "Unhealthy", "message": format!("probe of {container}"), "involvedObject": subject})
        };
        let shown = explained(json!({"name": "c", "state": {"running": {}}}), &[event("cc"), event("c")]);
        assert!(shown.contains("probe of c ") && !shown.contains("probe of cc"), "{shown}");
    }

    #[test]
    fn a_clean_exit_after_a_failed_probe_is_blamed_on_the_probe() {
        let last = json!({"terminated": {"reason": "Completed", "exitCode": 0}});
        let status = json!({"name": "c", "restartCount": 1, "state": {"running": {}}, "lastState": last});
        let subject = json!({"fieldPath": "spec.containers{c}"});
        let event =
            json!({"reason": "Killing", "message": "Container c failed liveness probe", "involvedObject": subject});
        assert!(explained(status.clone(), &[event]).contains("Mend what the probe tests"));
        assert!(explained(status, &[]).contains("belongs in a Job"));
    }

    #[test]
    fn a_container_that_succeeded_at_last_shows_its_earlier_failure() {
        let [state, last] = [0, 3].map(|code| json!({"terminated": {"exitCode": code}}));
        let shown = explained(json!({"name": "c", "restartCount": 1, "state": state, "lastState": last}), &[]);
        assert!(shown.contains("has finished") && shown.contains("last run exited with code 3"), "{shown}");
    }
}
