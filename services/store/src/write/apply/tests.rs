use jiff::SignedDuration;
use muster_proto::v1::write::Operation;
use muster_proto::v1::{PatchRequest, PatchType, Subresource, Target, Write};

use super::*;
use crate::record::items;
use crate::testing::{Bench, create, patch};

const CONTROLLERS: &str = "replicationcontrollers";

fn target(resource: &str) -> Target {
    Target::new(resource, "default", "a")
}

fn by(manager: &str, patch_type: PatchType, resource: &str, part: Subresource, body: &Value) -> Write {
    Operation::Patch(PatchRequest {
        target: Some(target(resource)),
        subresource: part.into(),
        patch_type: patch_type.into(),
        json: body.to_string().into(),
        options: Some(WriteOptions { field_manager: manager.into(), ..WriteOptions::default() }),
    })
    .into()
}

fn apply(manager: &str, resource: &str, body: &Value) -> Write {
    by(manager, PatchType::Apply, resource, Subresource::Unspecified, body)
}

fn merge(manager: &str, body: &Value) -> Write {
    by(manager, PatchType::Merge, "configmaps", Subresource::Unspecified, body)
}

fn object(kind: &str, part: &str, content: Value) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "a"}, part: content})
}

fn config_map(data: Value) -> Value {
    object("ConfigMap", "data", data)
}

fn managers(object: &Value) -> Vec<&str> {
    items(&object["metadata"][MANAGED_FIELDS]).iter().map(|entry| text(&entry["manager"])).collect()
}

#[test]
fn an_apply_creates_and_a_repeat_writes_nothing_even_where_the_server_chooses() {
    let mut bench = Bench::new();
    let spec = json!({"type": "NodePort", "clusterIP": "", "ports": [{"port": 80, "nodePort": null}]});
    let write = || apply("me", "services", &object("Service", "spec", spec.clone()));
    assert!(bench.decide(write()).unwrap().result.created);
    assert_eq!(managers(&bench.write(write()).unwrap()), ["me"]);
    bench.now += SignedDuration::from_secs(5);
    let again = bench.decide(write()).unwrap();
    assert!(again.change.is_none() && !again.result.created);
}

#[test]
fn only_named_managers_get_entries_and_what_came_before_is_guarded() {
    let mut bench = Bench::new();
    assert!(managers(&bench.write(create("configmaps", &config_map(json!({"a": "1"})))).unwrap()).is_empty());
    let refusal = bench.write(apply("me", "configmaps", &config_map(json!({"a": "2"})))).unwrap_err();
    assert!(refusal.reason == Reason::Conflict && refusal.message.contains(BEFORE_FIRST_APPLY), "{refusal}");
    bench.write(apply("me", "configmaps", &config_map(json!({"b": "1"})))).unwrap();
    let edited = bench.write(merge("editor", &json!({"data": {"c": "1"}}))).unwrap();
    assert_eq!(managers(&edited), ["me", BEFORE_FIRST_APPLY, "editor"]);
    let overwritten = bench.write(patch(&target("configmaps"), &json!({"data": {"b": "2"}}))).unwrap();
    assert_eq!(managers(&overwritten), [BEFORE_FIRST_APPLY, "editor"]);
}

#[test]
fn entries_are_kept_unless_a_write_clears_them() {
    for (entries, left) in [(json!(null), 1), (json!([{"manager": "x"}]), 1), (json!([{}]), 0), (json!([]), 0)] {
        let mut bench = Bench::new();
        bench.write(apply("me", "configmaps", &config_map(json!({"a": "1"})))).unwrap();
        let after = bench.write(merge("other", &json!({"metadata": {MANAGED_FIELDS: entries}}))).unwrap();
        assert_eq!(managers(&after).len(), left, "{entries}");
    }
}

#[test]
fn an_object_too_large_for_its_entries_loses_them_and_stays_writable() {
    let mut bench = Bench::new();
    bench.write(apply("me", "configmaps", &config_map(json!({"a": "1"})))).unwrap();
    let data: Value = (0..20_000).map(|key| (key.to_string(), "")).collect();
    assert!(managers(&bench.write(merge("other", &json!({"data": data}))).unwrap()).is_empty());
    bench.write(merge("other", &json!({"data": {"a": "2"}}))).unwrap();
}

#[test]
fn the_scale_and_the_status_have_owners_of_their_own() {
    let mut bench = Bench::new();
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "a", "image": "a"}]}});
    let controller = object("ReplicationController", "spec", json!({"replicas": 1, "template": template}));
    bench.write(apply("me", CONTROLLERS, &controller)).unwrap();
    let scale = json!({"apiVersion": "autoscaling/v1", "kind": "Scale", "spec": {"replicas": 2}});
    let refusal = bench.write(by("scaler", PatchType::Apply, CONTROLLERS, Subresource::Scale, &scale)).unwrap_err();
    assert!(refusal.message.ends_with(r#"conflict with "me": .spec.replicas"#), "{refusal}");
    bench.write(by("scaler", PatchType::Merge, CONTROLLERS, Subresource::Scale, &scale)).unwrap();
    let refusal = bench.write(apply("me", CONTROLLERS, &controller)).unwrap_err();
    assert!(refusal.message.contains(r#""scaler" with subresource "scale""#), "{refusal}");

    let mut report = object("ReplicationController", "status", json!({"replicas": 2}));
    report["spec"] = json!({"replicas": 9});
    let after = bench.write(by("reporter", PatchType::Apply, CONTROLLERS, Subresource::Status, &report)).unwrap();
    assert_eq!([&after["spec"]["replicas"], &after["status"]["replicas"]], [2, 2]);
    assert_eq!(after["metadata"][MANAGED_FIELDS][1]["fieldsV1"], json!({"f:status": {"f:replicas": {}}}));
}
