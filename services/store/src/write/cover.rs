//! Guards the marks by which a lost pod and its spare are known. Replica counts and quota trust them.

use muster_objects::ApiError;
use muster_objects::well_known::{COVERS_ANNOTATION, NODE_LOST_CONDITION, PODS, SLOT_ANNOTATION};
use muster_rpc::{Identity, Service};
use serde_json::Value;

use super::{Draft, Part, members, section, set, take_list};
use crate::record::items;

const SPARE_ANNOTATIONS: [&str; 2] = [COVERS_ANNOTATION, SLOT_ANNOTATION];

/// `is_document` tells a create, update or patch from the narrow writes, which cannot touch annotations.
pub(super) fn guard(caller: &Identity, draft: &mut Draft, is_document: bool) -> Result<(), ApiError> {
    if draft.address.kind.resource != PODS {
        return Ok(());
    }
    if caller.node_name().is_some() {
        return keep_lost_condition(draft);
    }
    match caller.service() {
        _ if !is_document || draft.part != Part::Whole => Ok(()),
        Some(Service::ReplicationController) => check_only_ends_cover(caller, draft),
        _ => keep_spare_annotations(draft),
    }
}

/// The stored pod, or null if it does not have this text anywhere. Few pods do, so few are parsed.
fn stored_if_it_mentions(draft: &Draft, text: &str) -> Result<Value, ApiError> {
    draft.before.as_ref().filter(|before| before.mentions(text)).map_or(Ok(Value::Null), |before| before.parse())
}

/// A kubelet that comes back writes from an old copy, so this mends its write where a refusal would delay it.
fn keep_lost_condition(draft: &mut Draft) -> Result<(), ApiError> {
    let is_mark = |condition: &Value| condition["type"] == NODE_LOST_CONDITION;
    let old = stored_if_it_mentions(draft, NODE_LOST_CONDITION)?;
    let stored = items(&old["status"]["conditions"]).iter().enumerate().find(|(_, condition)| is_mark(condition));
    if stored.is_none() && !items(&draft.object["status"]["conditions"]).iter().any(is_mark) {
        return Ok(());
    }
    let status = section(&mut draft.object, "status");
    let mut conditions = take_list(status, "conditions");
    conditions.retain(|condition| !is_mark(condition));
    if let Some((position, mark)) = stored {
        conditions.insert(position.min(conditions.len()), mark.clone());
    }
    set(status, "conditions", conditions);
    Ok(())
}

fn keep_spare_annotations(draft: &mut Draft) -> Result<(), ApiError> {
    for key in SPARE_ANNOTATIONS {
        let stored = stored_if_it_mentions(draft, key)?["metadata"]["annotations"][key].clone();
        if draft.object["metadata"]["annotations"][key] != stored {
            set_annotation(&mut draft.object, key, stored);
            draft
                .warnings
                .push(format!("metadata.annotations[{key}]: ignored: only the replication controller sets it"));
        }
    }
    Ok(())
}

/// The replication controller creates pods as it likes, and may patch one only to make a spare an ordinary pod.
fn check_only_ends_cover(caller: &Identity, draft: &Draft) -> Result<(), ApiError> {
    let Some(before) = &draft.before else { return Ok(()) };
    let mut allowed = before.parse()?;
    if allowed != draft.object {
        set_annotation(&mut allowed, COVERS_ANNOTATION, Value::Null);
    }
    if allowed == draft.object {
        return Ok(());
    }
    let why = format!("User {:?} cannot change a pod, except to remove {COVERS_ANNOTATION:?}", caller.user());
    Err(ApiError::forbidden(PODS, &before.key.name, why))
}

fn set_annotation(pod: &mut Value, key: &str, value: Value) {
    let metadata = section(pod, "metadata");
    let mut annotations = metadata.remove("annotations").unwrap_or_default();
    set(members(&mut annotations), key, value);
    if !members(&mut annotations).is_empty() {
        metadata.insert("annotations".into(), annotations);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use muster_control::writes::set_status;
    use muster_objects::Reason;
    use muster_objects::well_known::{NODES, UNREACHABLE_TAINT};
    use muster_proto::v1::{PatchType, Preconditions, Subresource, Target};
    use muster_testkit::objects::{condition, pod};
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    fn annotate(annotations: Value) -> muster_proto::v1::Write {
        patch(&pod_target("spare"), &json!({"metadata": {"annotations": annotations}}))
    }

    #[test]
    fn only_the_replication_controller_makes_a_spare_and_ends_its_cover() {
        let (mut bench, mut spare) = (Bench::new(), pod("forged"));
        let marks = json!({COVERS_ANNOTATION: "lost", SLOT_ANNOTATION: "uid"});
        spare["metadata"]["annotations"] = marks.clone();
        let forged = bench.decide(create(PODS, &spare)).unwrap();
        assert_eq!(forged.result.warnings.len(), 2);
        assert!(forged.change.unwrap().after.parse().unwrap()["metadata"].get("annotations").is_none());

        spare["metadata"]["name"] = "spare".into();
        bench.caller = Service::ReplicationController.identity();
        let created = bench.write(create(PODS, &spare)).unwrap();
        assert_eq!(created["metadata"]["annotations"], marks);
        for change in [json!({SLOT_ANNOTATION: null}), json!({COVERS_ANNOTATION: "other"}), json!({"a": "b"})] {
            assert_eq!(bench.write(annotate(change)).unwrap_err().reason, Reason::Forbidden);
        }
        bench.caller = Identity::administrator();
        for change in [json!(null), json!({SLOT_ANNOTATION: "other"})] {
            assert_eq!(bench.write(annotate(change)).unwrap(), created);
        }
        bench.caller = Service::ReplicationController.identity();
        for _ in 0..2 {
            let ordinary = bench.write(annotate(json!({COVERS_ANNOTATION: null}))).unwrap();
            assert_eq!(ordinary["metadata"]["annotations"], json!({SLOT_ANNOTATION: "uid"}));
        }
    }

    #[test]
    fn the_node_controller_marks_a_pod_lost_and_its_kubelet_cannot_change_that() {
        let (mut bench, mut bound, target) = (Bench::new(), pod("a"), pod_target("a"));
        bound["spec"]["nodeName"] = "node-1".into();
        bench.write(create(PODS, &bound)).unwrap();
        let mark = |status| json!({"conditions": [{"type": NODE_LOST_CONDITION, "status": status}]});
        let status = |fields: &Value, removed| set_status(target.clone(), Preconditions::default(), fields, removed);
        let (kubelet, controller) = (Identity::node("node-1"), Service::NodeController.identity());

        bench.caller = controller.clone();
        let lost = bench.write(status(&mark("True"), &[])).unwrap();
        assert_eq!(condition(&lost, NODE_LOST_CONDITION)["status"], "True");
        bench.caller = kubelet.clone();
        let erase = patch_as(PatchType::Merge, &target, Subresource::Status, &json!({"status": {"conditions": null}}));
        for write in [status(&mark("False"), &[]), status(&json!({}), &[NODE_LOST_CONDITION]), erase] {
            assert_eq!(bench.write(write).unwrap(), lost);
        }
        bench.caller = controller;
        let back = bench.write(status(&json!({}), &[NODE_LOST_CONDITION])).unwrap();
        assert!(back["status"]["conditions"].is_null());
        bench.caller = kubelet;
        assert_eq!(bench.write(status(&mark("True"), &[])).unwrap(), back);
    }

    #[test]
    fn the_node_controller_taints_a_node_and_its_kubelet_cannot_undo_that() {
        let (mut bench, node) = (Bench::new(), Target::new(NODES, "", "a"));
        bench.write(create(NODES, &json!({"metadata": {"name": "a"}}))).unwrap();
        let taints = |taints: Value| patch(&node, &json!({"spec": {"taints": taints}}));
        bench.caller = Service::NodeController.identity();
        bench.write(taints(json!([{"key": UNREACHABLE_TAINT, "effect": "NoExecute"}]))).unwrap();
        bench.caller = Identity::node("a");
        assert_eq!(bench.write(taints(json!(null))).unwrap_err().reason, Reason::Forbidden);
        bench.caller = Service::NodeController.identity();
        assert!(bench.write(taints(json!(null))).unwrap()["spec"]["taints"].is_null());
    }

    #[test]
    fn a_pod_tolerates_trouble_for_the_eviction_timeout_of_its_creation() {
        let mut bench = Bench::new();
        bench.policy.pod_eviction_timeout = Duration::from_millis(19_500);
        assert!(bench.decide(create(PODS, &pod("a"))).unwrap().result.warnings.is_empty());
        let created = bench.write(create(PODS, &pod("a"))).unwrap();
        let seconds = items(&created["spec"]["tolerations"]).iter().map(|it| it["tolerationSeconds"].as_i64());
        assert_eq!(Vec::from_iter(seconds), [Some(20); 2]);
        bench.policy.pod_eviction_timeout = Duration::from_secs(60);
        assert_eq!(bench.write(patch(&pod_target("a"), &json!({"spec": {"tolerations": null}}))).unwrap(), created);
    }
}
