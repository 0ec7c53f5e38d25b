//! What the planner decides. Each decision is one write.

use std::sync::Arc;

use muster_control::writes;
use muster_objects::storage::SELECTED_NODE_ANNOTATION;
use muster_objects::well_known::{PERSISTENT_VOLUME_CLAIMS, PODS};
use muster_objects::{Condition, Key};
use muster_proto::v1::{Preconditions, Write};
use serde_json::json;

use crate::pod::{Claim, POD_SCHEDULED, Pending, SCHEDULER_NAME, UNSCHEDULABLE};

/// A step for one waiting pod.
#[derive(Debug, PartialEq)]
pub struct Decision {
    pub key: Key,
    pub pod: Arc<Pending>,
    pub step: Step,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Bind(Arc<str>),
    Wait {
        verdict: Arc<str>,
        nominated: Option<Arc<str>>,
    },
    Preempt {
        key: Key,
        victim: Claim,
    },
    /// Tells one of its claims where the volume is wanted. The pod is bound in a later batch.
    SelectNode {
        claim: Key,
        version: Arc<str>,
        node: Arc<str>,
    },
}

pub fn write_for(Decision { key, pod, step }: &Decision) -> Write {
    match step {
        Step::Bind(node) => writes::bind(key, &pod.uid, node),
        Step::Wait { verdict, nominated } => {
            // The version keeps the verdict off a pod that someone else has placed meanwhile.
            let as_seen = Preconditions { uid: pod.uid.to_string(), resource_version: pod.version };
            let conditions = [Condition::new(POD_SCHEDULED, "False", UNSCHEDULABLE, verdict)];
            let status = json!({"conditions": conditions, "nominatedNodeName": nominated.as_deref()});
            writes::set_status(writes::target(PODS, key), as_seen, &status, &[])
        }
        Step::Preempt { key, victim } => {
            let message = format!("{SCHEDULER_NAME}: preempting to accommodate a higher priority pod");
            writes::preempt(key, &victim.uid.to_string(), &message)
        }
        Step::SelectNode { claim, version, node } => {
            let metadata = json!({"resourceVersion": **version, "annotations": {SELECTED_NODE_ANNOTATION: **node}});
            writes::merge_patch(writes::target(PERSISTENT_VOLUME_CLAIMS, claim), &json!({"metadata": metadata}))
        }
    }
}
