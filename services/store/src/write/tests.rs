use jiff::SignedDuration;
use muster_control::writes::{adopt, bind, release, set_status};
use muster_proto::v1::{
    CreateRequest, DeleteRequest, FieldValidation, Owner, PatchType, Propagation, Subresource, Target, UpdateRequest,
};
use muster_testkit::objects::{condition, pod, replication_controller};
use serde_json::json;

use super::*;
use crate::record::to_json;
use crate::testing::*;

const CONTROLLERS: &str = "replicationcontrollers";

fn web() -> Target {
    Target::new(CONTROLLERS, "default", "web")
}

fn with_controller() -> (Bench, Value) {
    let mut bench = Bench::new();
    let created = bench.write(create(CONTROLLERS, &replication_controller("web", 2))).unwrap();
    (bench, created)
}

fn with_bound_pod() -> Bench {
    let (mut bench, mut slow) = (Bench::new(), pod("a"));
    slow["spec"]["terminationGracePeriodSeconds"] = 30.into();
    bench.write(create("pods", &slow)).unwrap();
    bench.write(bind(&Key::new("default", "a"), "", "node-1")).unwrap();
    bench
}

fn update(target: Target, subresource: Subresource, object: &Value) -> Write {
    let json = object.to_string().into();
    Operation::Update(UpdateRequest { target: Some(target), subresource: subresource.into(), json, options: None })
        .into()
}

fn create_pod_with(object: &Value, options: WriteOptions) -> Write {
    let (resource, namespace, json) = ("pods".into(), "default".into(), object.to_string().into());
    Operation::Create(CreateRequest { resource, namespace, json, options: Some(options) }).into()
}

/// The reason for a refusal, which must have stored nothing.
fn refused(bench: &mut Bench, write: Write) -> Reason {
    let version = bench.state.version();
    let refusal = bench.write(write).unwrap_err();
    assert_eq!(bench.state.version(), version);
    refusal.reason
}

#[test]
fn the_store_alone_sets_system_metadata_and_status() {
    let (mut bench, mut forged) = (Bench::new(), pod("a"));
    forged["metadata"] = json!({"generateName": "a-", "uid": "mine", "deletionTimestamp": "2020-01-01T00:00:00Z", "deletionGracePeriodSeconds": 0});
    forged["status"] = json!({"phase": "Running"});
    let created = bench.write(create("pods", &forged)).unwrap();
    let metadata = &created["metadata"];
    assert!(metadata["uid"] != "mine" && metadata["deletionTimestamp"].is_null());
    assert_eq!(
        (&metadata["creationTimestamp"], &created["status"]["phase"]),
        (&json!("2026-01-01T00:00:00Z"), &json!("Pending"))
    );
    // The same seed gives the same first name, which is taken by now.
    assert_ne!(bench.write(create("pods", &forged)).unwrap()["metadata"]["name"], metadata["name"]);
}

#[test]
fn bad_creates_are_refused_for_their_own_reason() {
    let mut bench = with_bound_pod();
    let changed = |pointer: &str, value: Value| {
        let mut object = pod("b");
        *object.pointer_mut(pointer).unwrap() = value;
        create("pods", &object)
    };
    let cases = [
        (create("pods", &pod("a")), Reason::AlreadyExists),
        (create("gadgets", &pod("b")), Reason::NotFound),
        (create("pods", &json!([])), Reason::BadRequest),
        (changed("/kind", json!("Node")), Reason::BadRequest),
        (changed("/spec/containers", json!("text")), Reason::BadRequest),
        (changed("/metadata", json!({"name": "b", "resourceVersion": "3"})), Reason::BadRequest),
        (changed("/metadata", json!({"name": "b", "namespace": "absent"})), Reason::NotFound),
        (changed("/spec/containers", vec![json!({}); 30_000].into()), Reason::RequestEntityTooLarge),
        (changed("/metadata", json!({})), Reason::Invalid),
        (changed("/metadata/name", json!("a/b")), Reason::Invalid),
        (changed("/spec/containers/0/command", json!(["x".repeat(MAX_OBJECT_BYTES)])), Reason::RequestEntityTooLarge),
    ];
    for (index, (write, reason)) in cases.into_iter().enumerate() {
        assert_eq!(refused(&mut bench, write), reason, "case {index}");
    }
}

#[test]
fn a_dry_run_shows_defaults_and_stores_nothing() {
    let mut bench = Bench::new();
    let shown =
        bench.write(create_pod_with(&pod("a"), WriteOptions { dry_run: true, ..WriteOptions::default() })).unwrap();
    assert_eq!(
        (&shown["spec"]["restartPolicy"], &shown["metadata"]["resourceVersion"]),
        (&json!("Always"), &Value::Null)
    );
    assert_eq!((bench.get(&pod_target("a")), bench.state.version()), (None, 2));
}

#[test]
fn an_unknown_field_is_dropped_or_refused_as_asked() {
    let (mut bench, mut typo) = (Bench::new(), pod("a"));
    typo["spec"]["restartPolice"] = "Never".into();
    let strict = WriteOptions { field_validation: FieldValidation::Strict.into(), ..WriteOptions::default() };
    assert!(
        bench
            .write(create_pod_with(&typo, strict))
            .unwrap_err()
            .message
            .contains(r#"unknown field "spec.restartPolice""#)
    );
    assert!(bench.write(create("pods", &typo)).unwrap()["spec"].get("restartPolice").is_none());
}

#[test]
fn a_write_that_changes_nothing_keeps_its_version() {
    let (mut bench, created) = with_controller();
    let writes = [
        update(web(), Subresource::Unspecified, &replication_controller("web", 2)),
        update(web(), Subresource::Status, &created),
        patch(&web(), &json!({"spec": {"replicas": 2}})),
        set_status(web(), Preconditions::default(), &json!({"replicas": 0, "readyReplicas": 0}), &["Absent"]),
        release(web(), Preconditions::default(), "nobody"),
    ];
    for write in writes {
        assert_eq!(bench.write(write).unwrap(), created);
    }
}

#[test]
fn a_stale_version_or_another_uid_is_a_conflict() {
    let (mut bench, stale) = with_controller();
    bench.write(patch(&web(), &json!({"metadata": {"labels": {"changed": "yes"}}}))).unwrap();
    let version = &stale["metadata"]["resourceVersion"];
    let writes = [
        update(web(), Subresource::Unspecified, &stale),
        update(web(), Subresource::Status, &stale),
        patch_as(PatchType::Merge, &web(), Subresource::Scale, &json!({"metadata": {"resourceVersion": version}})),
        muster_control::writes::delete(web(), Preconditions::uid("another"), None),
        set_status(web(), Preconditions::uid("another"), &json!({}), &[]),
    ];
    for write in writes {
        assert_eq!(refused(&mut bench, write), Reason::Conflict);
    }
}

#[test]
fn another_uid_in_a_patch_is_invalid_from_a_user_and_a_conflict_for_a_controller() {
    let (mut bench, _) = with_controller();
    bench.write(create("pods", &pod("a"))).unwrap();
    let write = patch(&pod_target("a"), &json!({"metadata": {"uid": "another"}}));
    assert_eq!(refused(&mut bench, write.clone()), Reason::Invalid);
    bench.caller = muster_rpc::Service::ReplicationController.identity();
    assert_eq!(refused(&mut bench, write), Reason::Conflict);
}

#[test]
fn each_route_writes_only_its_own_part() {
    let (mut bench, _) = with_controller();
    let mut after = |subresource, replicas: i32| {
        let both = json!({"spec": {"replicas": replicas}, "status": {"replicas": replicas}});
        let stored = bench
            .write(patch_as(PatchType::Merge, &web(), subresource, &both))
            .map(|_| bench.get(&web()).unwrap())
            .unwrap();
        ["/spec/replicas", "/status/replicas", "/metadata/generation"]
            .map(|path| stored.pointer(path).unwrap().as_i64().unwrap())
    };
    assert_eq!(after(Subresource::Unspecified, 5), [5, 0, 2]);
    assert_eq!(after(Subresource::Status, 7), [5, 7, 2]);
    assert_eq!(after(Subresource::Scale, 0), [0, 7, 3]);
}

#[test]
fn a_write_to_the_scale_is_answered_with_the_scale() {
    let (mut bench, _) = with_controller();
    // The second changes nothing.
    for _ in 0..2 {
        let scale =
            bench.write(patch_as(PatchType::Merge, &web(), Subresource::Scale, &json!({"spec": {"replicas": 4}})));
        let scale = scale.unwrap();
        assert_eq!((&scale["kind"], &scale["spec"]), (&json!("Scale"), &json!({"replicas": 4})));
        assert_eq!(scale["status"], json!({"replicas": 0, "selector": "app=web"}));
    }
}

#[test]
fn a_json_patch_is_all_or_nothing_and_cannot_explode() {
    let (mut bench, _) = with_controller();
    let mut reason = |operations: Value| {
        refused(&mut bench, patch_as(PatchType::Json, &web(), Subresource::Unspecified, &operations))
    };
    let scale = json!({"op": "replace", "path": "/spec/replicas", "value": 9});
    assert_eq!(reason(json!([scale, {"op": "test", "path": "/kind", "value": "Pod"}])), Reason::Invalid);
    assert_eq!(reason(json!([{"op": "replace", "path": "", "value": 1}])), Reason::Invalid);
    let doubling = (0..60).map(|index| json!({"op": "copy", "from": "/spec", "path": format!("/spec/{index}")}));
    assert_eq!(reason(doubling.collect()), Reason::RequestEntityTooLarge);
    let burying = [
        json!({"op": "add", "path": "/new", "value": {}}),
        json!({"op": "move", "from": "/spec", "path": "/new/spec"}),
        json!({"op": "move", "from": "/new", "path": "/spec"}),
    ];
    assert_eq!(reason(burying.iter().cycle().take(9000).cloned().collect()), Reason::BadRequest);
}

#[test]
fn a_running_pod_gets_a_grace_period_that_can_only_shrink() {
    let mut bench = with_bound_pod();
    let mut deadline = |grace| {
        let marked = bench.write(delete(&pod_target("a"), grace)).unwrap();
        bench.now += SignedDuration::from_secs(1);
        marked["metadata"]["deletionTimestamp"].as_str().unwrap()[14..].to_owned()
    };
    assert_eq!([Some(60), None, Some(90), Some(10)].map(&mut deadline), ["01:00Z", "01:00Z", "01:00Z", "00:10Z"]);
    assert!(bench.get(&pod_target("a")).is_some());
    bench.write(delete(&pod_target("a"), Some(0))).unwrap();
    assert_eq!(bench.get(&pod_target("a")), None);
}

#[test]
fn an_endless_grace_period_still_gives_a_readable_deadline() {
    let marked = with_bound_pod().write(delete(&pod_target("a"), Some(i64::MAX))).unwrap();
    let meta: muster_objects::Meta = serde_json::from_str(&marked["metadata"].to_string()).unwrap();
    assert!(meta.deletion_timestamp > Some("2030-01-01T00:00:00Z".parse().unwrap()));
}

#[test]
fn a_finalizer_holds_an_object_until_it_is_removed() {
    let (mut bench, _) = with_controller();
    let orphaning =
        DeleteRequest { target: Some(web()), propagation: Propagation::Orphan.into(), ..DeleteRequest::default() };
    assert_eq!(bench.write(Operation::Delete(orphaning).into()).unwrap()["metadata"]["finalizers"], json!(["orphan"]));
    assert_eq!(
        refused(&mut bench, patch(&web(), &json!({"metadata": {"finalizers": ["example.com/new"]}}))),
        Reason::Invalid
    );
    bench.write(patch(&web(), &json!({"metadata": {"deletionTimestamp": null}}))).unwrap();
    assert!(!bench.get(&web()).unwrap()["metadata"]["deletionTimestamp"].is_null());
    bench.write(patch(&web(), &json!({"metadata": {"finalizers": null}}))).unwrap();
    assert_eq!(bench.get(&web()), None);
}

#[test]
fn a_namespace_closes_at_once_and_goes_only_when_empty() {
    let (mut bench, mut resident, other) = (Bench::new(), pod("a"), Target::new("namespaces", "", "other"));
    resident["metadata"]["namespace"] = "other".into();
    bench.write(create("pods", &resident)).unwrap();
    for _ in 0..2 {
        bench.write(delete(&other, None)).unwrap();
        assert_eq!(bench.get(&other).unwrap()["status"]["phase"], "Terminating");
    }
    bench.write(delete(&Target::new("pods", "other", "a"), None)).unwrap();
    assert_eq!(refused(&mut bench, create("pods", &resident)), Reason::Forbidden);
    bench.write(delete(&other, None)).unwrap();
    assert_eq!(bench.get(&other), None);
    assert_eq!(refused(&mut bench, delete(&Target::new("namespaces", "", "default"), None)), Reason::Forbidden);
}

#[test]
fn the_largest_pod_is_still_bound_run_and_deleted() {
    let (mut bench, mut large) = (Bench::new(), pod("a"));
    let dry_run = WriteOptions { dry_run: true, ..WriteOptions::default() };
    let room = MAX_OBJECT_BYTES - to_json(&bench.write(create_pod_with(&large, dry_run)).unwrap()).len();
    large["spec"]["containers"][0]["command"][1] = "x".repeat(room - 32).into();
    bench.write(create("pods", &large)).unwrap();
    bench.write(bind(&Key::new("default", "a"), "", "node-1")).unwrap();
    bench
        .write(set_status(pod_target("a"), Preconditions::default(), &json!({"message": "x".repeat(50_000)}), &[]))
        .unwrap();
    assert_eq!(
        refused(&mut bench, patch(&pod_target("a"), &json!({"metadata": {"labels": {"a": "b"}}}))),
        Reason::RequestEntityTooLarge
    );
    bench.write(patch(&pod_target("a"), &json!({"metadata": {"labels": null}}))).unwrap();
    bench.write(delete(&pod_target("a"), None)).unwrap();
}

#[test]
fn a_config_map_holds_a_mebibyte_and_an_immutable_one_keeps_it() {
    let (mut bench, target) = (Bench::new(), Target::new(CONFIG_MAPS, "default", "a"));
    let config = |data: Value, binary: &str| {
        let metadata = json!({"name": "a"});
        create(
            CONFIG_MAPS,
            &json!({"metadata": metadata, "immutable": true, "data": data, "binaryData": {"b": binary}}),
        )
    };
    let mebibyte = "A".repeat(1024 * 1024 / 3 * 4) + "AA==";
    for write in [config(json!({"c": "x"}), &mebibyte), config(json!({"b": ""}), ""), config(json!({"a/b": ""}), "")] {
        assert_eq!(refused(&mut bench, write), Reason::Invalid);
    }
    assert_eq!(refused(&mut bench, config(json!({}), "not base64")), Reason::BadRequest);
    assert_eq!(bench.write(config(json!({"empty": ""}), &mebibyte)).unwrap()["data"], json!({"empty": ""}));
    for change in [json!({"immutable": false}), json!({"data": null}), json!({"binaryData": {"b": ""}})] {
        assert_eq!(refused(&mut bench, patch(&target, &change)), Reason::Invalid);
    }
    bench.write(patch(&target, &json!({"metadata": {"labels": {"a": "b"}}}))).unwrap();
    bench.write(delete(&target, None)).unwrap();
}

#[test]
fn a_new_node_is_not_ready_whatever_it_claims() {
    let conditions = json!([{"type": "Ready", "status": "True"}, {"type": "Other", "status": "True"}]);
    let created =
        Bench::new().write(create("nodes", &json!({"metadata": {"name": "a"}, "status": {"conditions": conditions}})));
    assert_eq!(created.unwrap()["status"]["conditions"], json!([conditions[1]]));
}

#[test]
fn finalizers_that_could_never_work_are_refused() {
    let (mut bench, mut web) = (Bench::new(), replication_controller("web", 1));
    web["spec"]["template"]["metadata"]["finalizers"] = json!(["bad name"]);
    let namespace = json!({"metadata": {"name": "a"}, "spec": {"finalizers": ["example.com/hold"]}});
    for write in [create(CONTROLLERS, &web), create("namespaces", &namespace)] {
        assert_eq!(refused(&mut bench, write), Reason::Invalid);
    }
}

#[test]
fn a_pod_is_bound_once() {
    let mut bench = with_bound_pod();
    assert_eq!(condition(&bench.get(&pod_target("a")).unwrap(), "PodScheduled")["status"], "True");
    assert_eq!(refused(&mut bench, bind(&Key::new("default", "a"), "", "node-2")), Reason::Conflict);
}

#[test]
fn a_condition_keeps_its_neighbours_and_its_time_until_it_flips() {
    let mut bench = with_bound_pod();
    let mut transition = |status, reason| {
        bench.now += SignedDuration::from_secs(1);
        let fields = json!({"conditions": [{"type": "Ready", "status": status, "reason": reason}]});
        let stored = bench.write(set_status(pod_target("a"), Preconditions::default(), &fields, &[])).unwrap();
        assert_eq!(condition(&stored, "PodScheduled")["status"], "True");
        condition(&stored, "Ready")["lastTransitionTime"].as_str().unwrap()[17..].to_owned()
    };
    assert_eq!([transition("False", "A"), transition("False", "B"), transition("True", "B")], ["01Z", "01Z", "03Z"]);
}

#[test]
fn only_a_live_controller_adopts_and_only_an_orphan_is_adopted() {
    let (mut bench, first) = with_controller();
    let second = bench.write(create(CONTROLLERS, &replication_controller("second", 1))).unwrap();
    bench.write(create("pods", &pod("a"))).unwrap();
    let adoption = |by: &Value| {
        let [name, uid] = ["name", "uid"].map(|field| by["metadata"][field].as_str().unwrap().to_owned());
        adopt(pod_target("a"), Preconditions::default(), Owner { resource: CONTROLLERS.into(), name, uid })
    };
    let uid = first["metadata"]["uid"].as_str().unwrap();
    assert_eq!(bench.write(adoption(&first)).unwrap()["metadata"]["ownerReferences"][0]["uid"], uid);
    assert_eq!(refused(&mut bench, adoption(&second)), Reason::Conflict);
    let released = bench.write(release(pod_target("a"), Preconditions::default(), uid)).unwrap();
    assert!(released["metadata"].get("ownerReferences").is_none());
    bench.write(delete(&web(), None)).unwrap();
    assert_eq!(refused(&mut bench, adoption(&first)), Reason::Conflict);
}

#[test]
fn a_kubelet_writes_the_status_of_its_own_pods_only() {
    let mut bench = with_bound_pod();
    let running = |name| set_status(pod_target(name), Preconditions::default(), &json!({"phase": "Running"}), &[]);
    bench.caller = Identity::node("node-2");
    assert_eq!(
        [running("a"), running("gone")].map(|write| refused(&mut bench, write)),
        [Reason::Forbidden, Reason::NotFound]
    );
    bench.caller = Identity::node("node-1");
    assert_eq!(bench.write(running("a")).unwrap()["status"]["phase"], "Running");
}

#[test]
fn stored_json_has_sorted_keys() {
    assert_eq!(
        to_json(&decode::parse(br#"{"b": 1, "a": {"d": 2, "c": 3}}"#).unwrap()),
        br#"{"a":{"c":3,"d":2},"b":1}"#
    );
}
