//! From what a kubelet reports to the status that its node should have.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use muster_control::writes;
use muster_objects::error::shortened;
use muster_objects::well_known::NODES;
use muster_objects::{Condition, Labels, Quantity, time};
use muster_proto::v1::{GetNodeInfoResponse, Preconditions, ProbeResponse, Target, Write};
use serde_json::{Map, json};

use crate::liveness::Verdict;
use crate::pressure;
use crate::views::{Address, Facts, Node, READY};

pub const NEVER_UPDATED: &str = "NodeStatusNeverUpdated";
pub const UNKNOWN: &str = "Unknown";

/// Long enough for a restart of the store, after which every kubelet has been without it for a moment.
const STORE_LINK_PATIENCE: Duration = Duration::from_secs(15);
pub const MAX_MESSAGE_BYTES: usize = 1000;
/// How the message of a silent node ends. None names a witness, or each try would cost a write.
const VERDICTS: [(Verdict, &str); 4] = [
    (Verdict::Unwitnessed, ". No other node has answered for it, so its pods are left alone"),
    (Verdict::Reachable, ". Another node reaches it, so the fault is in the node controller's link to it"),
    (Verdict::Braked, ". Most nodes are silent, so its pods are left alone"),
    (Verdict::Lost, ". Other nodes cannot reach it either"),
];

/// The Ready condition of a node that gave this answer.
pub fn readiness(answer: &ProbeResponse) -> Condition {
    let down_for = answer.store_link_down_for.and_then(|time| Duration::try_from(time).ok());
    let cut_off = down_for.filter(|time| *time >= STORE_LINK_PATIENCE).map(|_| "The kubelet cannot reach the store");
    let problems: Vec<_> = answer.problems.iter().map(String::as_str).chain(cut_off).collect();
    if problems.is_empty() {
        Condition::new(READY, "True", "KubeletReady", "The kubelet answers and is healthy")
    } else {
        Condition::new(READY, "False", "KubeletNotReady", &shortened(problems.join("; "), MAX_MESSAGE_BYTES))
    }
}

pub fn has_never_answered(node: &Node) -> bool {
    node.ready.as_ref().is_none_or(|ready| ready.reason == NEVER_UPDATED)
}

/// The Ready condition of a node that does not answer.
pub fn silence(node: &Node, verdict: Verdict) -> Condition {
    let never = has_never_answered(node);
    let message = match node.kubelet {
        None => "The node has no kubelet address",
        Some(_) if never => "The kubelet has never answered",
        Some(_) => "The kubelet stopped answering",
    };
    let ending = VERDICTS.iter().find(|(each, _)| *each == verdict && node.kubelet.is_some());
    let message = [message, ending.map_or("", |(_, text)| text)].concat();
    Condition::new(READY, UNKNOWN, if never { NEVER_UPDATED } else { "NodeStatusUnknown" }, &message)
}

/// The verdict that [`silence`] put in a Ready condition, in this term or an earlier one.
pub fn verdict_in(ready: &Condition) -> Option<Verdict> {
    let said = VERDICTS.iter().find(|(_, text)| ready.message.ends_with(text));
    (ready.status == UNKNOWN).then(|| said.map_or(Verdict::Pending, |(verdict, _)| *verdict))
}

/// The usable part of a kubelet's facts. A capacity of zero is one that was not measured, unless it is of devices.
pub fn facts(info: GetNodeInfoResponse) -> Facts {
    let amounts = |amounts: BTreeMap<String, String>, least_millis: i64| {
        let parsed = amounts.into_iter().filter_map(|(name, text)| Some((name, text.parse::<Quantity>().ok()?)));
        let usable =
            parsed.filter(|(name, amount)| amount.millis() >= if is_extended(name) { 0 } else { least_millis });
        usable.map(|(name, amount)| (name, amount.rounded_to_millis().to_string())).collect()
    };
    let mut addresses = Vec::new();
    for address in info.addresses.into_iter().map(|each| Address { r#type: each.r#type, address: each.address }) {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    let system = info.system_info.unwrap_or_default();
    let system = [
        ("architecture", system.architecture),
        ("bootID", system.boot_id),
        ("containerRuntimeVersion", system.container_runtime_version),
        ("kernelVersion", system.kernel_version),
        ("kubeletVersion", system.kubelet_version),
        ("machineID", system.machine_id),
        ("operatingSystem", system.operating_system),
        ("osImage", system.os_image),
        ("systemUUID", system.system_uuid),
    ];
    Facts {
        capacity: amounts(info.capacity, 1),
        allocatable: amounts(info.allocatable, 0),
        addresses,
        system: system.into_iter().filter(|(_, text)| !text.is_empty()).collect(),
        conditions: pressure::reported(info.conditions),
    }
}

fn is_extended(resource: &str) -> bool {
    resource.contains('/')
}

/// Reported amounts replace stored ones name by name. As in Kubernetes, all of an extended resource that a user put in
/// the capacity is allocatable.
fn merged_amounts(stored: &Facts, reported: &Facts) -> [Labels; 2] {
    let mut capacity: BTreeMap<_, _> = stored.capacity.iter().collect();
    let mut allocatable: BTreeMap<_, _> = stored.allocatable.iter().filter(|(name, _)| !is_extended(name)).collect();
    allocatable.extend(stored.capacity.iter().filter(|(name, _)| is_extended(name)));
    capacity.extend(reported.capacity.iter());
    allocatable.extend(reported.allocatable.iter());
    [capacity, allocatable].map(Labels::from_iter)
}

/// The write that brings a node's status up to date, if it is not.
pub fn update(
    name: &str,
    node: &Node,
    ready: Option<&Condition>,
    facts: Option<&Facts>,
    now: Timestamp,
) -> Option<Write> {
    let (stored, mut fields, mut preconditions) = (&node.facts, Map::new(), Preconditions::uid(&node.uid));
    if let Some(facts) = facts {
        let [capacity, allocatable] = merged_amounts(stored, facts);
        if (&capacity, &allocatable) != (&stored.capacity, &stored.allocatable) {
            fields.extend([("capacity".into(), json!(capacity)), ("allocatable".into(), json!(allocatable))]);
            // The lists are written whole, and a user may be adding to them.
            preconditions.resource_version = node.version;
        }
        if !node.is_provided && !facts.addresses.is_empty() && facts.addresses != stored.addresses {
            fields.insert("addresses".into(), json!(facts.addresses));
        }
        if let Some(port) = node.kubelet.map(|address| address.port()).filter(|port| Some(*port) != node.shown_port) {
            fields.insert("daemonEndpoints".into(), json!({"kubeletEndpoint": {"Port": port}}));
        }
        if facts.system != stored.system {
            fields.insert("nodeInfo".into(), json!(facts.system));
        }
    }
    let others = match facts {
        Some(facts) => facts.conditions.clone(),
        None if ready.is_some_and(|ready| ready.status == UNKNOWN) => pressure::unknown(&stored.conditions),
        None => stored.conditions.clone(),
    };
    let kinds = stored.conditions.iter().map(|stored| stored.kind.as_str());
    let ended: Vec<_> = kinds.filter(|kind| Condition::find(&others, kind).is_none()).collect();
    let is_new = |new: &&Condition| {
        !node.ready.iter().chain(&stored.conditions).any(|old| old.kind == new.kind && old.says_the_same(new))
    };
    let written = |Condition { kind, status, reason, message, .. }: &Condition| {
        let heartbeat = (status != UNKNOWN).then(|| time::format(now));
        json!({"type": kind, "status": status, "reason": reason, "message": message, "lastHeartbeatTime": heartbeat})
    };
    // Ready comes last, where scripts written for Kubernetes look for it.
    let conditions: Vec<_> = others.iter().chain(ready).filter(is_new).map(written).collect();
    if !conditions.is_empty() {
        fields.insert("conditions".into(), conditions.into());
    }
    let target = Target::new(NODES, "", name);
    (!fields.is_empty() || !ended.is_empty()).then(|| writes::set_status(target, preconditions, &fields, &ended))
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::NodeCondition;
    use muster_proto::v1::write::Operation;
    use serde_json::Value;

    use super::*;

    fn written(stored: &Value, info: &GetNodeInfoResponse) -> Option<Value> {
        let node = serde_json::from_value(json!({"status": stored})).unwrap();
        let write = update("a", &node, None, Some(&facts(info.clone())), Timestamp::UNIX_EPOCH)?;
        let Some(Operation::SetStatus(status)) = write.operation else { panic!("no status") };
        Some(serde_json::from_slice(&status.json).unwrap())
    }

    #[test]
    fn stored_capacity_outlasts_what_a_kubelet_leaves_out_or_zeroes() {
        let stored = json!({"capacity": {"cpu": "1", "memory": "1Gi", "pods": "9", "example.com/gpu": "2"}});
        let amounts =
            BTreeMap::from([("cpu", "2000m"), ("memory", "0")].map(|(name, text)| (name.into(), text.into())));
        let info = GetNodeInfoResponse { capacity: amounts.clone(), allocatable: amounts, ..Default::default() };
        let status = written(&stored, &info).unwrap();
        assert_eq!(status["capacity"], json!({"cpu": "2", "memory": "1Gi", "pods": "9", "example.com/gpu": "2"}));
        assert_eq!(status["allocatable"], json!({"cpu": "2", "memory": "0", "example.com/gpu": "2"}));
        assert_eq!(written(&status, &info), None);
    }

    #[test]
    fn a_kubelet_s_conditions_are_written_once_and_are_unknown_while_it_is_silent() {
        let holding = |kind: &str| NodeCondition { r#type: kind.into(), holds: true, ..Default::default() };
        let info =
            GetNodeInfoResponse { conditions: ["DiskPressure", READY].map(holding).into(), ..Default::default() };
        let status = written(&json!({}), &info).unwrap();
        let [only] = &status["conditions"].as_array().unwrap()[..] else { panic!("{status}") };
        assert_eq!([&only["type"], &only["status"]], ["DiskPressure", "True"]);
        assert_eq!(written(&status, &info), None);

        let node = serde_json::from_value(json!({"status": status})).unwrap();
        let write = update("a", &node, Some(&silence(&node, Verdict::Lost)), None, Timestamp::UNIX_EPOCH).unwrap();
        let Some(Operation::SetStatus(status)) = write.operation else { panic!("no status") };
        assert_eq!(serde_json::from_slice::<Value>(&status.json).unwrap()["conditions"][0]["status"], UNKNOWN);
    }

    #[test]
    fn a_provider_s_addresses_outlast_the_kubelet_s() {
        let addresses = vec![Address { r#type: "InternalIP".into(), address: "10.0.0.1".into() }];
        let facts = Facts { addresses, ..Facts::default() };
        let is_written = |is_provided| {
            update("a", &Node { is_provided, ..Node::default() }, None, Some(&facts), Timestamp::UNIX_EPOCH).is_some()
        };
        assert!(is_written(false) && !is_written(true));
    }

    #[test]
    fn a_kubelet_long_without_the_store_is_not_ready() {
        let down_for = |seconds| {
            let store_link_down_for = Some(prost_types::Duration { seconds, nanos: 0 });
            readiness(&ProbeResponse { store_link_down_for, ..Default::default() })
        };
        assert_eq!([down_for(14).reason, down_for(15).reason], ["KubeletReady", "KubeletNotReady"]);
        assert_eq!(down_for(15), down_for(600));
    }
}
