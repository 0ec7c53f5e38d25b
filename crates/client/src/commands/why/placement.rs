//! Why a pod has no node.

use http::Method;
use muster_objects::json::{condition, items, text};
use serde_json::Value;

use super::finding::{Finding, Names, counted, from_condition};
use super::inquiry::Inquiry;
use crate::discovery::segment;

/// Nodes that say the same share a line. JSON has them all.
const MAX_LINES: usize = 12;

pub async fn explain(inquiry: Inquiry<'_>, pod: &Value) -> Finding {
    let (name, spec) = (text(&pod["metadata"]["name"]), &pod["spec"]);
    let gates = Vec::from_iter(items(&spec["schedulingGates"]).iter().map(|gate| text(&gate["name"]))).join(", ");
    if !gates.is_empty() {
        return Finding::wrong("SchedulingGated", format!("pod/{name} is held back by the scheduling gates {gates}"))
            .remedy("It is placed once they are removed from spec.schedulingGates");
    }
    if let Some(other) = spec["schedulerName"].as_str().filter(|name| *name != "default-scheduler") {
        return Finding::wrong(
            "OtherScheduler",
            format!("pod/{name} waits for the scheduler {other}, which has not placed it"),
        )
        .remedy("Run that scheduler, or make the pod again without schedulerName");
    }
    let path = format!("/muster/v1/namespaces/{}/pods/{}/placement", segment(inquiry.namespace), segment(name));
    match inquiry.api.request(Method::GET, &path, None).await {
        Ok(placement) => judge(name, placement),
        Err(error) => {
            let recorded =
                Some(condition(pod, "PodScheduled")).filter(|it| it["status"] == "False").map(from_condition);
            let unasked = Finding::wrong("SchedulerUnavailable", format!("The scheduler cannot say more now: {error}"));
            Finding::wrong("Pending", format!("pod/{name} has no node yet")).because(recorded).because([unasked])
        }
    }
}

fn judge(name: &str, placement: Value) -> Finding {
    let (nodes, nearest) = (items(&placement["nodes"]), text(&placement["nearestNode"]));
    let mut groups: Vec<(&Value, Names)> = Vec::new();
    let mut left_out = 0;
    let nearest_first =
        nodes.iter().filter(|it| it["node"] == nearest).chain(nodes.iter().filter(|it| it["node"] != nearest));
    for node in nearest_first {
        let is_alike = |(refusals, _): &(&Value, Names)| **refusals == node["refusals"];
        if groups.len() < MAX_LINES && !groups.iter().any(is_alike) {
            groups.push((&node["refusals"], Names::default()));
        }
        match groups.iter_mut().find(|group| is_alike(group)) {
            Some((_, names)) => names.add(text(&node["node"])),
            None => left_out += 1,
        }
    }
    let lines = groups.iter().map(|(refusals, names)| match Vec::from_iter(items(refusals).iter().map(refusal))[..] {
        [] => Finding::fine("Fits", format!("{names}: the pod fits")),
        ref all => Finding::wrong("Refused", format!("{names}: {}", all.join("; "))),
    });
    let rest = (left_out > 0)
        .then(|| Finding::wrong("Refused", format!("-o json has the reasons of {}", counted(left_out, "more node"))));
    let nominated = placement["nominatedNode"].as_str().filter(|node| !node.is_empty());
    let nominated = nominated
        .map(|node| Finding::fine("Preempting", format!("Lower pods are being stopped on {node} to make room")));
    let mut finding =
        Finding::wrong("Unschedulable", format!("pod/{name} waits for a node: {}", text(&placement["summary"])))
            .because(lines.chain(rest).chain(nominated));
    if let Some((refusals, _)) = groups.first().filter(|_| !nearest.is_empty()) {
        let remedies = Vec::from_iter(items(refusals).iter().map(|refusal| text(&refusal["remedy"]))).join("; and ");
        finding = finding.remedy(format!("The smallest change that makes it fit is for {nearest}: {remedies}"));
    }
    Finding { placement, ..finding }
}

/// The scheduler's reasons are worded to follow a count of nodes.
fn refusal(refusal: &Value) -> String {
    let reason = text(&refusal["reason"]);
    let reason = reason.strip_prefix("node(s) ").map_or(reason, |rest| rest.strip_prefix("were ").unwrap_or(rest));
    match text(&refusal["detail"]) {
        "" => reason.into(),
        detail => format!("{reason} ({detail})"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_nearest_node_comes_first_and_a_thousand_take_a_few_lines() {
        let node = |number: usize| {
            let refusal = json!({"reason": "Insufficient cpu", "detail": format!("{} free", number % 50), "remedy": format!("fix {}", number % 50)});
            json!({"node": format!("n{number}"), "refusals": [refusal]})
        };
        let finding = judge("p", json!({"nearestNode": "n49", "nodes": Value::from_iter((0..1000).map(node))}));
        assert_eq!(finding.because[0].message, "n49, n99, n149 and 17 more: Insufficient cpu (49 free).");
        assert_eq!(finding.because[MAX_LINES].message, "-o json has the reasons of 760 more nodes.");
        assert!(finding.remedy.unwrap().ends_with("for n49: fix 49."));
    }
}
