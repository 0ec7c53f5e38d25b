//! Why a node is not Ready, or takes no pods. The node controller's verdict is in the Ready condition.

use muster_objects::json::{condition, items, text};
use muster_objects::placement::CORDON_TAINT;
use muster_objects::summary::{Node, NodeState};
use muster_objects::well_known::{KUBELET_ADDRESS_ANNOTATION, NOT_READY_TAINT, UNREACHABLE_TAINT};
use serde_json::Value;

use super::finding::{Finding, from_condition, warnings};

pub fn judge(node: &Value, events: &[Value]) -> Finding {
    let (name, ready, summary) = (text(&node["metadata"]["name"]), condition(node, "Ready"), Node::of(node));
    let since = ready["lastTransitionTime"].as_str().map(|time| format!(" since {time}")).unwrap_or_default();
    let look = match node["metadata"]["annotations"][KUBELET_ADDRESS_ANNOTATION].as_str() {
        Some(address) => {
            format!("Check that the machine is up, that its kubelet runs, and that {address} can be reached")
        }
        None => "Run `muster join` on the machine".into(),
    };
    let finding = match summary.state {
        NodeState::Ready => Finding::fine("Ready", format!("node/{name} is Ready")),
        NodeState::NotReady => {
            Finding::wrong("NotReady", format!("node/{name} answers, but has not been Ready{since}"))
                .remedy("Read its kubelet's log, and run `muster doctor` on the machine")
        }
        NodeState::Silent => Finding::wrong("Silent", format!("node/{name} has been silent{since}")).remedy(look),
        NodeState::Lost => Finding::wrong("Lost", format!("node/{name} is lost, and has been silent{since}"))
            .remedy(format!("{look}. If it is gone for good, `muster delete node {name}` frees its pods at once")),
    };
    let is_well = finding.healthy;
    let verdict = (!is_well && !ready.is_null()).then(|| from_condition(ready));
    // Every other condition of a node names a fault.
    let faults =
        items(&node["status"]["conditions"]).iter().filter(|it| it["type"] != "Ready" && it["status"] == "True");
    let cordon = summary.cordoned.then(|| {
        Finding::wrong("Cordoned", "It is cordoned, so it gets no new pods")
            .remedy(format!("`kubectl uncordon {name}` ends that"))
    });
    let taints =
        items(&node["spec"]["taints"]).iter().filter_map(|taint| match [&taint["key"], &taint["effect"]].map(text) {
            [UNREACHABLE_TAINT, "NoSchedule"] if is_well => Some(Finding::wrong(
                "Flapping",
                "It has come back, and gets new pods once it has been steady for a while",
            )),
            [CORDON_TAINT | UNREACHABLE_TAINT | NOT_READY_TAINT, _] | [_, "PreferNoSchedule"] => None,
            [key, effect] => Some(Finding::fine(
                "Tainted",
                format!("Only pods that tolerate the taint {key}:{effect} are placed on it"),
            )),
        });
    let history = warnings(if is_well { events } else { &[] });
    finding.because(verdict).because(faults.map(from_condition)).because(cordon).because(taints).because(history)
}
