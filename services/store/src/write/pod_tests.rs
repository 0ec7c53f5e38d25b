//! Ephemeral containers and mirror pods.

use muster_objects::pod::MIRROR_ANNOTATION;
use muster_proto::v1::{PatchType, Subresource};
use muster_testkit::objects::pod;
use serde_json::json;

use super::*;
use crate::testing::*;

fn with_containers(list: Value) -> Value {
    json!({"metadata": {"labels": {"smuggled": "yes"}}, "spec": {"ephemeralContainers": list}})
}

fn debug(bench: &mut Bench, how: PatchType, list: Value) -> Result<Value, ApiError> {
    bench.write(patch_as(how, &pod_target("a"), Subresource::EphemeralContainers, &with_containers(list)))
}

#[test]
fn ephemeral_containers_are_only_added_and_only_through_their_subresource() {
    let (mut bench, first) = (Bench::new(), json!([{"name": "one", "image": "a:1", "targetContainerName": "main"}]));
    bench.write(create("pods", &pod("a"))).unwrap();
    let refusal = bench.write(patch(&pod_target("a"), &with_containers(first.clone()))).unwrap_err();
    assert!(refusal.message.contains("spec.ephemeralContainers"), "{refusal}");

    let stored = debug(&mut bench, PatchType::StrategicMerge, first).unwrap();
    assert_eq!(stored["spec"]["ephemeralContainers"][0]["imagePullPolicy"], "IfNotPresent");
    assert_eq!((&stored["metadata"]["labels"], &stored["metadata"]["generation"]), (&json!({"app": "a"}), &json!(2)));
    debug(&mut bench, PatchType::StrategicMerge, json!([{"name": "two", "image": "a:1"}])).unwrap();
    bench.write(patch(&pod_target("a"), &json!({"spec": {"activeDeadlineSeconds": 5}}))).unwrap();

    let refused = [
        (json!({"name": "one", "image": "b:1"}), "\"one\" may not be changed"),
        (json!({"name": "main", "image": "a:1"}), "Duplicate value"),
        (json!({"name": "x"}), "image: Required"),
        (json!({"name": "x", "image": "a:1", "targetContainerName": "one"}), "targetContainerName: Not found"),
        (json!({"name": "x", "image": "a:1", "ports": [{"containerPort": 1}]}), "ports: Forbidden"),
        (json!({"name": "x", "image": "a:1", "resources": {"limits": {"cpu": "1"}}}), "resources: Forbidden"),
    ];
    for (container, why) in refused {
        let refusal = debug(&mut bench, PatchType::StrategicMerge, json!([container])).unwrap_err();
        assert!(refusal.message.contains(why), "{refusal}");
    }
    assert!(debug(&mut bench, PatchType::Merge, json!([])).unwrap_err().message.contains("may not be removed"));
}

#[test]
fn a_kubelet_creates_only_mirrors_that_are_its_own_and_name_no_other_object() {
    let (mut bench, mut mirror) = (Bench::new(), pod("a"));
    mirror["metadata"]["annotations"] = json!({MIRROR_ANNOTATION: "hash"});
    mirror["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "v1", "kind": "Node", "name": "n", "uid": "u", "controller": true}]);
    mirror["spec"]["nodeName"] = json!("n");
    let mut send = |pod: &Value| bench.round(vec![(Identity::node("n"), create("pods", pod))]).remove(0);
    let token = json!([{"name": "v", "projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}}]);
    let refused = [
        ("metadata", "annotations", json!({}), Reason::Forbidden),
        ("metadata", "ownerReferences", json!([]), Reason::Forbidden),
        ("spec", "nodeName", json!("other"), Reason::Forbidden),
        ("spec", "serviceAccount", json!("robot"), Reason::Invalid),
        ("spec", "volumes", json!([{"name": "v", "secret": {"secretName": "s"}}]), Reason::Invalid),
        ("spec", "volumes", token, Reason::Invalid),
    ];
    for (part, field, value, reason) in refused {
        let mut changed = mirror.clone();
        changed[part][field] = value;
        assert_eq!(send(&changed).unwrap_err().reason, reason, "{field}");
    }
    let stored = send(&mirror).unwrap();
    assert!(stored["spec"]["serviceAccountName"].is_null() && stored["spec"]["volumes"].is_null());
    let unmark = json!({"metadata": {"annotations": null}});
    assert_eq!(bench.write(patch(&pod_target("a"), &unmark)).unwrap_err().reason, Reason::Invalid);
    assert!(debug(&mut bench, PatchType::Merge, json!([{"name": "x", "image": "a:1"}])).is_err());
}
