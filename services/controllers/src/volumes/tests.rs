//! The planners for claims and for volumes.

use muster_control::{Cache, Update};
use muster_objects::storage::{CLAIM_PROTECTION, LOCAL_PATH_PROVISIONER, NO_PROVISIONER, VOLUME_PROTECTION};
use serde::de::DeserializeOwned;

use super::binding::{self, Step, Surroundings};
use super::reclaim;
use super::view::{Claim, Phase, User, Volume};
use super::*;

const THEN: &str = "2020-01-01T00:00:00Z";

fn view<V: DeserializeOwned>(object: &Value) -> V {
    serde_json::from_str(&object.to_string()).unwrap()
}

fn with(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}

fn cache<V: DeserializeOwned>(objects: &[Value]) -> Cache<V> {
    let key = |object: &Value| Key::cluster_wide(object["metadata"]["name"].as_str().unwrap());
    let mut cache = Cache::default();
    cache.apply(Update::Listed { objects: objects.iter().map(|it| (key(it), view(it))).collect(), version: 1 });
    cache
}

fn claim(spec: Value) -> Value {
    let usual = json!({"accessModes": ["RWO"], "storageClassName": "", "resources": {"requests": {"storage": "2Gi"}}});
    json!({"metadata": {"uid": "mine", "finalizers": [CLAIM_PROTECTION]}, "spec": with(usual, spec)})
}

fn volume(name: &str, size: &str, spec: Value) -> Value {
    let usual = json!({"accessModes": ["RWO"], "capacity": {"storage": size}});
    let metadata = json!({"name": name, "labels": {"name": name}, "finalizers": [VOLUME_PROTECTION]});
    json!({"metadata": metadata, "spec": with(usual, spec), "status": {"phase": "Bound"}})
}

fn held_by(uid: &str) -> Value {
    json!({"claimRef": {"namespace": "n", "name": "data", "uid": uid}})
}

fn on(node: &str) -> Value {
    let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    json!({"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}})
}

fn local() -> Value {
    with(on("a"), json!({"csi": {"driver": LOCAL_PATH_PROVISIONER}}))
}

fn annotated(object: Value, name: &str, value: &str) -> Value {
    with(object, json!({"metadata": {"annotations": {name: value}}}))
}

fn deleted(object: Value) -> Value {
    with(object, json!({"metadata": {"deletionTimestamp": THEN}}))
}

/// The next step in a few words, given the node of each pod that uses the claim.
fn next(claim: &Value, volumes: &[Value], pods: &[&str]) -> String {
    let class = |name, provisioner, mode| json!({"metadata": {"name": name}, "provisioner": provisioner, "volumeBindingMode": mode});
    let usual = class("local", LOCAL_PATH_PROVISIONER, "WaitForFirstConsumer");
    let classes = cache(&[
        annotated(usual, "storageclass.kubernetes.io/is-default-class", "true"),
        class("hasty", LOCAL_PATH_PROVISIONER, "Immediate"),
        class("disks", NO_PROVISIONER, "WaitForFirstConsumer"),
        class("cloud", "example.com/cloud", "Immediate"),
    ]);
    let nodes = cache(&["a", "b"].map(|name| json!({"metadata": {"name": name}})));
    let (key, claim, volumes) = (Key::new("n", "data"), view::<Claim>(claim), cache::<Volume>(volumes));
    let pods = Vec::from_iter(pods.iter().map(|node| User { node: (*node).into(), ..User::default() }));
    let suitors = volumes.iter().filter(|(_, volume)| volume.claim().as_ref() == Some(&key));
    let around = Surroundings {
        volumes: &volumes,
        classes: &classes,
        nodes: &nodes,
        suitors: suitors.map(|(key, volume)| (&*key.name, &**volume)).collect(),
        users: pods.iter().map(|pod| (&key, pod)).collect(),
        is_promised: &|name| name == "promised",
    };
    match binding::decide(&key, &claim, &around) {
        Step::Wait(notice) => notice.reason.into(),
        Step::Reserve((name, _)) => format!("reserve {name}"),
        Step::Provision { node, .. } => format!("make on {node}"),
        Step::Deselect(_) => "deselect".into(),
        Step::Grow(_) => "grow".into(),
        Step::Report(status, _) => format!("{:?}", status.phase),
        other => format!("{other:?}").replace('"', ""),
    }
}

#[test]
fn a_claim_takes_the_least_volume_that_fits() {
    let volumes = [
        volume("tiny", "1Gi", json!({})),
        volume("large", "9Gi", json!({})),
        volume("snug", "3Gi", json!({})),
        volume("promised", "2Gi", json!({})),
        volume("shared", "2Gi", json!({"accessModes": ["RWO", "RWX"]})),
        volume("block", "2Gi", json!({"volumeMode": "Block"})),
        volume("gold", "2Gi", json!({"storageClassName": "gold"})),
        volume("released", "2Gi", held_by("earlier")),
        deleted(volume("leaving", "2Gi", json!({}))),
    ];
    for (spec, expected) in [
        (json!({}), "reserve snug"),
        (json!({"storageClassName": null}), "reserve snug"),
        (json!({"accessModes": ["RWX"]}), "reserve shared"),
        (json!({"volumeMode": "Block"}), "reserve block"),
        (json!({"storageClassName": "gold"}), "reserve gold"),
        (json!({"selector": {"matchLabels": {"name": "large"}}}), "reserve large"),
        (json!({"accessModes": ["ROX"]}), "FailedBinding"),
        (json!({"accessModes": ["ROX"], "storageClassName": null}), "TakeClass(local)"),
        (json!({"storageClassName": "absent"}), "ProvisioningFailed"),
        (json!({"storageClassName": "hasty"}), "ProvisioningFailed"),
        (json!({"storageClassName": "cloud"}), "AskProvisioner(example.com/cloud)"),
        (json!({"volumeName": "large"}), "reserve large"),
        (json!({"volumeName": "tiny"}), "VolumeMismatch"),
        (json!({"volumeName": "gold"}), "VolumeMismatch"),
        (json!({"volumeName": "released"}), "FailedBinding"),
        (json!({"volumeName": "absent"}), "FailedBinding"),
    ] {
        assert_eq!(next(&claim(spec.clone()), &volumes, &[]), expected, "{spec}");
    }
    let kept = [volume("kept", "9Gi", held_by("")), volume("snug", "2Gi", json!({}))];
    assert_eq!(next(&claim(json!({"storageClassName": "local"})), &kept, &[]), "reserve kept");
}

#[test]
fn a_claim_that_binds_at_first_use_follows_its_pod() {
    let volumes = [volume("disk", "2Gi", with(on("b"), json!({"storageClassName": "disks"})))];
    for (class, selected, pods, expected) in [
        ("local", None, &[][..], "WaitForFirstConsumer"),
        ("local", None, &[""], "WaitForPodScheduled"),
        ("local", Some("a"), &[""], "make on a"),
        ("local", None, &["b"], "make on b"),
        ("local", Some("gone"), &[""], "deselect"),
        ("disks", None, &[], "WaitForFirstConsumer"),
        ("disks", Some("b"), &[""], "reserve disk"),
        ("disks", Some("a"), &[""], "deselect"),
        ("disks", Some("a"), &["a"], "FailedBinding"),
    ] {
        let marks = json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": selected}}});
        let claim = with(claim(json!({"storageClassName": class})), marks);
        assert_eq!(next(&claim, &volumes, pods), expected, "{class} {selected:?} {pods:?}");
    }
    for wish in [json!({"selector": {}}), json!({"volumeMode": "Block"}), json!({"dataSource": {}})] {
        assert_eq!(next(&claim(with(wish, json!({"storageClassName": "local"}))), &[], &["a"]), "ProvisioningFailed");
    }
}

#[test]
fn a_bound_claim_keeps_to_its_volume_and_stays_while_a_placed_pod_uses_it() {
    let own = [volume("own", "2Gi", held_by("mine")), volume("other", "2Gi", json!({}))];
    assert_eq!(next(&claim(json!({})), &own, &[]), "Complete(own)");
    let bound = annotated(claim(json!({"volumeName": "own"})), "pv.kubernetes.io/bind-completed", "yes");
    assert_eq!(next(&bound, &own, &[]), "Bound");
    let status = json!({"phase": "Bound", "accessModes": ["RWO"], "capacity": {"storage": "2Gi"}});
    let bound = with(bound, json!({"status": status}));
    assert_eq!(next(&bound, &own, &[]), "Rest");
    assert_eq!(next(&bound, &own[1..], &[]), "Lost");
    assert_eq!(next(&bound, &[volume("own", "2Gi", held_by("another"))], &[]), "Lost");

    let larger = with(bound.clone(), json!({"spec": {"resources": {"requests": {"storage": "3Gi"}}}}));
    assert_eq!(next(&larger, &own, &[]), "ExternalExpanding");
    assert_eq!(next(&larger, &[volume("own", "2Gi", with(local(), held_by("mine")))], &[]), "grow");

    assert_eq!([&["", "a"][..], &[""]].map(|pods| next(&deleted(bound.clone()), &own, pods)), ["InUse", "Unprotect"]);
    assert_eq!(next(&with(bound, json!({"metadata": {"finalizers": null}})), &own, &[]), "Protect");
}

#[test]
fn a_volume_is_deleted_only_by_its_policy_and_once_its_claim_is_gone() {
    use reclaim::Step::{Delete, Enter, Fail, Rest, Unbind, Unprotect};
    let made = |source, policy: &str, uid| {
        volume("own", "2Gi", with(with(source, held_by(uid)), json!({"persistentVolumeReclaimPolicy": policy})))
    };
    let [mine, moved] = ["own", "other"].map(|name| view::<Claim>(&claim(json!({"volumeName": name}))));
    let foreign = annotated(made(json!({}), "Delete", "mine"), "pv.kubernetes.io/provisioned-by", "example.com/cloud");
    for (volume, claim, expected) in [
        (made(local(), "Delete", ""), None, Enter(Phase::Available)),
        (made(local(), "Delete", "mine"), Some(&mine), Rest),
        (deleted(made(local(), "Delete", "mine")), Some(&mine), Rest),
        (made(local(), "Delete", "earlier"), Some(&mine), Delete),
        (deleted(made(local(), "Delete", "mine")), None, Unprotect),
        (made(local(), "Retain", "mine"), None, Enter(Phase::Released)),
        (deleted(made(local(), "Retain", "mine")), None, Unprotect),
        (deleted(made(local(), "Delete", "")), None, Unprotect),
        (made(json!({}), "Retain", "mine"), Some(&moved), Unbind),
        (foreign, None, Enter(Phase::Released)),
    ] {
        assert_eq!(reclaim::decide("own", &view(&volume), claim), expected, "{volume}");
    }
    for policy in ["Delete", "Recycle"] {
        assert!(matches!(reclaim::decide("own", &view(&made(json!({}), policy, "mine")), None), Fail(_)));
    }
}
