use serde_json::{from_value, json};

use super::*;
use crate::well_known::{NODE_LOST_CONDITION, SLOT_ANNOTATION};

/// `status.used` of a quota on these names over these objects, whose UIDs are their positions.
fn used(names: &[&str], mut spec: Value, resource: &str, objects: &[Value]) -> Vec<String> {
    spec["hard"] = names.iter().map(|name| (*name, "0")).collect();
    let quota: Quota = from_value(spec).unwrap();
    let mut tally = Tally::new(&quota);
    for (uid, object) in objects.iter().enumerate() {
        tally.set(None, &quota, &Charge::of(resource, &uid.to_string(), object.to_string().as_bytes()).unwrap());
    }
    let status = quota.status(tally.used());
    names.iter().map(|name| status.used[*name].to_string()).collect()
}

fn asking(requests: Value) -> Value {
    json!({"spec": {"containers": [{"resources": {"requests": requests}}]}})
}

#[test]
fn a_pod_takes_its_peak_under_each_name() {
    let main = json!({
        "requests": {"cpu": "1", "memory": "1000Mi", "ephemeral-storage": "1G", "a.b/gpu": "2", "hugepages-2Mi": "4Mi"},
        "limits": {"memory": "1Gi"},
    });
    let pod = json!({"spec": {
        "containers": [{"resources": main}],
        "initContainers": [{"resources": {"requests": {"cpu": "2"}}}],
        "overhead": {"cpu": "100m", "memory": "1Mi"},
    }});
    for (name, amount) in [
        ("cpu", "2100m"),
        ("requests.memory", "1001Mi"),
        ("limits.memory", "1025Mi"),
        ("limits.cpu", "0"),
        ("requests.ephemeral-storage", "1G"),
        ("requests.a.b/gpu", "2"),
        ("hugepages-2Mi", "4Mi"),
        ("count/pods", "1"),
    ] {
        assert_eq!(resource_of(name), Some(PODS));
        assert_eq!(used(&[name], json!({}), PODS, std::slice::from_ref(&pod)), [amount], "{name}");
    }
    assert_eq!(["limits.a.b/gpu", "a.b/gpu", "storage"].map(resource_of), [None; 3]);
}

#[test]
fn a_slot_is_charged_once_and_an_ended_pod_is_not() {
    let (lost, mut spare) = (asking(json!({"cpu": "1", "memory": "2Gi"})), asking(json!({"cpu": "2"})));
    spare["metadata"] = json!({"annotations": {SLOT_ANNOTATION: "0"}});
    let (mut finished, mut evicted) = (lost.clone(), lost.clone());
    finished["status"] = json!({"phase": "Failed"});
    evicted["status"] = json!({"conditions": [{"type": NODE_LOST_CONDITION, "status": "True"}]});
    evicted["metadata"] = json!({"deletionTimestamp": "2026-01-01T00:00:00Z"});
    let names = ["pods", "count/pods", "cpu", "memory"];
    assert_eq!(used(&names, json!({}), PODS, &[lost, spare, finished, evicted]), ["1", "2", "2", "2Gi"]);
}

#[test]
fn scopes_pick_their_pods() {
    let term = json!([{"podAffinityTerm": {"namespaceSelector": {}}}]);
    let pods = [
        json!({"spec": {"activeDeadlineSeconds": 5, "priorityClassName": "high"}}),
        json!({"spec": {"affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": term}}}}),
        json!({"spec": {"priorityClassName": "low"}}),
        asking(json!({"cpu": "0"})),
        asking(json!({"cpu": "1"})),
    ];
    let scopes = |scopes: &[&str]| json!({"scopes": scopes});
    let class = |operator: &str| {
        let expression = json!({"scopeName": "PriorityClass", "operator": operator, "values": ["high"]});
        json!({"scopeSelector": {"matchExpressions": [expression]}})
    };
    for (spec, count) in [
        (scopes(&["Terminating"]), "1"),
        (scopes(&["NotTerminating", "BestEffort"]), "3"),
        (scopes(&["NotBestEffort"]), "1"),
        (scopes(&["CrossNamespacePodAffinity"]), "1"),
        (scopes(&["PriorityClass"]), "2"),
        (class("In"), "1"),
        (class("NotIn"), "4"),
        (class("DoesNotExist"), "3"),
    ] {
        assert_eq!(used(&["pods"], spec.clone(), PODS, &pods), [count], "{spec}");
    }
}

#[test]
fn claims_count_in_all_and_by_class_and_any_kind_by_number() {
    let claim = |class: &str, size: &str| json!({"spec": {"storageClassName": class, "resources": {"requests": {"storage": size}}}});
    let mut claims = [claim("gold", "1Gi"), claim("", "2Gi")];
    claims[1]["spec"]["volumeAttributesClassName"] = "fast".into();
    let names = [
        "persistentvolumeclaims",
        "requests.storage",
        "gold.storageclass.storage.k8s.io/persistentvolumeclaims",
        "gold.storageclass.storage.k8s.io/requests.storage",
    ];
    assert_eq!(names.map(resource_of), [Some(PERSISTENT_VOLUME_CLAIMS); 4]);
    assert_eq!(used(&names, json!({}), PERSISTENT_VOLUME_CLAIMS, &claims), ["2", "3Gi", "1", "1Gi"]);
    let scoped = json!({"scopes": ["VolumeAttributesClass"]});
    assert_eq!(used(&names, scoped, PERSISTENT_VOLUME_CLAIMS, &claims), ["1", "2Gi", "0", "0"]);
    assert_eq!(used(&["count/widgets.example.com"], json!({}), "widgets.example.com", &claims), ["2"]);
}
