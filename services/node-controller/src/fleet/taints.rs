//! The taints that say how a node is doing.

use jiff::Timestamp;
use muster_control::writes;
use muster_objects::placement::CORDON_TAINT;
use muster_objects::well_known::{NODES, NOT_READY_TAINT, UNREACHABLE_TAINT};
use muster_objects::{Condition, time};
use muster_proto::v1::{Target, Write};
use serde_json::json;

use crate::pressure;
use crate::views::{NO_EXECUTE, NO_SCHEDULE, Node, Taint};

/// Whether a node should have each taint. `None` leaves that one as it is.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub unreachable: Option<bool>,
    pub not_ready: Option<bool>,
    /// What its kubelet reports. The taint of a condition that is absent stays as it is.
    pub conditions: &'a [Condition],
}

/// The write that gives a node these taints, if it needs one.
pub fn update(name: &str, node: &Node, wanted: Wanted, now: Timestamp) -> Option<Write> {
    let mut taints = node.taints.to_vec();
    let pressures = pressure::TAINTS
        .map(|(kind, key)| (key, NO_SCHEDULE, Condition::find(wanted.conditions, kind).map(Condition::is_true)));
    let health = [
        (UNREACHABLE_TAINT, NO_SCHEDULE, wanted.unreachable),
        (UNREACHABLE_TAINT, NO_EXECUTE, wanted.unreachable),
        (NOT_READY_TAINT, NO_SCHEDULE, wanted.not_ready),
        // A node that answers keeps its pods.
        (NOT_READY_TAINT, NO_EXECUTE, wanted.not_ready.map(|_| false)),
        (CORDON_TAINT, NO_SCHEDULE, Some(node.is_cordoned)),
    ];
    for (key, effect, wanted) in health.into_iter().chain(pressures) {
        let is_it = |taint: &Taint| (&*taint.key, &*taint.effect) == (key, effect);
        match wanted {
            Some(false) => taints.retain(|taint| !is_it(taint)),
            Some(true) if !taints.iter().any(is_it) => {
                let time_added = Some(time::format(now).into());
                taints.push(Taint { key: key.into(), value: "".into(), effect: effect.into(), time_added });
            }
            _ => {}
        }
    }
    (*taints != *node.taints).then(|| {
        // The list is written whole, so the version guards whatever a user is changing in it.
        let metadata = json!({"uid": node.uid, "resourceVersion": node.version.to_string()});
        let spec = json!({"taints": (!taints.is_empty()).then_some(taints)});
        writes::merge_patch(Target::new(NODES, "", name), &json!({"metadata": metadata, "spec": spec}))
    })
}
