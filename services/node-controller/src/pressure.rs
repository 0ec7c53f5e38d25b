//! The conditions that a kubelet reports beside readiness, and the taints that follow from them.

use muster_objects::Condition;
use muster_objects::error::shortened;
use muster_proto::v1::NodeCondition;

use crate::status::{MAX_MESSAGE_BYTES, UNKNOWN};

/// Each condition with its taint, which keeps new pods away.
pub const TAINTS: [(&str, &str); 3] = [
    ("MemoryPressure", "node.kubernetes.io/memory-pressure"),
    ("DiskPressure", "node.kubernetes.io/disk-pressure"),
    ("PIDPressure", "node.kubernetes.io/pid-pressure"),
];

/// Conditions of other types belong to whoever wrote them.
pub fn is_kubelets(kind: &str) -> bool {
    kind == muster_objects::well_known::OVER_RESERVED_CONDITION || TAINTS.iter().any(|(each, _)| *each == kind)
}

pub fn reported(conditions: Vec<NodeCondition>) -> Vec<Condition> {
    let mut usable = Vec::new();
    for NodeCondition { r#type: kind, holds, reason, message } in conditions {
        if is_kubelets(&kind) && Condition::find(&usable, &kind).is_none() {
            let [reason, message] = [reason, message].map(|text| shortened(text, MAX_MESSAGE_BYTES));
            usable.push(Condition::new(&kind, if holds { "True" } else { "False" }, &reason, &message));
        }
    }
    usable
}

/// What becomes of the stored conditions when the kubelet falls silent.
pub fn unknown(stored: &[Condition]) -> Vec<Condition> {
    let unknown = |old: &Condition| Condition::new(&old.kind, UNKNOWN, "NodeStatusUnknown", "The kubelet is silent");
    stored.iter().map(unknown).collect()
}
