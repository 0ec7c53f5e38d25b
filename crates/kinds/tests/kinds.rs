//! The registry as the store and the gateway use it.
#![cfg(test)]

use std::collections::BTreeSet;

use jiff::Timestamp;
use muster_kinds::{Kind, all, by_resource, unheeded_fields};
use muster_objects::Cause;
use muster_schema::Schema;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

fn merge(target: &mut Value, patch: &Value) {
    let (Some(fields), Some(changes)) = (target.as_object_mut(), patch.as_object()) else {
        return *target = patch.clone();
    };
    changes.iter().for_each(|(name, change)| merge(fields.entry(name).or_insert(Value::Null), change));
}

fn kind_of(object: &Value) -> &'static Kind {
    all().iter().find(|kind| object["kind"] == kind.kind).unwrap()
}

fn conformed(mut object: Value) -> Value {
    let kind = kind_of(&object);
    let unknown = Schema::of(kind.api_version, kind.kind).unwrap().conform(&mut object, "").unwrap();
    assert_eq!(unknown, [""; 0]);
    object
}

/// A valid object with one part patched.
fn sample(part: &str, patch: Value) -> Value {
    let spec = json!({"containers": [{"name": "web", "image": "web:1"}]});
    let template = json!({"metadata": {"labels": {"app": "web"}}, "spec": spec});
    let (mut object, pointer) = match part {
        "metadata" => (json!({"kind": "Pod", "spec": spec}), "/metadata"),
        "spec" => (json!({"kind": "Pod", "spec": spec}), "/spec"),
        "container" => (json!({"kind": "Pod", "spec": spec}), "/spec/containers/0"),
        "controller" => (json!({"kind": "ReplicationController", "spec": {"template": template}}), "/spec"),
        whole => (json!({"kind": all().iter().find(|it| it.singular == whole).unwrap().kind, "spec": spec}), ""),
    };
    if pointer.is_empty() && part != "pod" {
        object.as_object_mut().unwrap().remove("spec");
    }
    if part == "service" {
        object["spec"] = json!({"ports": [{"port": 80}]});
    }
    if ["job", "cronjob"].contains(&part) {
        let mut job = json!({"template": template});
        job["template"]["spec"]["restartPolicy"] = "Never".into();
        object["spec"] = if part == "job" { job } else { json!({"schedule": "@daily", "jobTemplate": {"spec": job}}) };
    }
    if ["deployment", "replicaset", "daemonset", "statefulset"].contains(&part) {
        object["spec"] = json!({"selector": {"matchLabels": {"app": "web"}}, "template": template});
    }
    object["apiVersion"] = kind_of(&object).api_version.into();
    object["metadata"] = json!({"name": "web", "namespace": kind_of(&object).namespaced.then_some("default")});
    merge(object.pointer_mut(pointer).unwrap(), &patch);
    conformed(object)
}

fn created(part: &str, patch: Value) -> Value {
    let mut object = sample(part, patch);
    kind_of(&object).prepare_create(&mut object).unwrap();
    object
}

fn faults<T>(outcome: Result<T, Vec<Cause>>) -> BTreeSet<String> {
    let causes = outcome.err().unwrap_or_default();
    causes.iter().map(|cause| format!("{} {}", cause.field, cause.reason.replace("FieldValue", ""))).collect()
}

fn update_faults(old: &Value, patch: Value) -> Vec<String> {
    let mut object = old.clone();
    merge(&mut object, &patch);
    faults(kind_of(old).prepare_update(&mut conformed(object), old)).into_iter().collect()
}

/// Each recorded case: its line, its object and its faults.
fn verdicts() -> Vec<(&'static str, Value, BTreeSet<String>)> {
    let mut cases: Vec<(_, _, BTreeSet<_>)> = Vec::new();
    for line in include_str!("verdicts.txt").lines().filter(|line| !line.starts_with('#')) {
        match line.split_once(' ').unwrap() {
            ("", fault) => drop(cases.last_mut().unwrap().2.insert(fault.trim().into())),
            (part, patch) => cases.push((line, sample(part, serde_json::from_str(patch).unwrap()), BTreeSet::new())),
        }
    }
    cases
}

#[test]
fn objects_are_accepted_or_refused_by_field_as_kubernetes_does() {
    let disagreements = verdicts().into_iter().filter_map(|(line, mut object, expected)| {
        let found = faults(kind_of(&object).prepare_create(&mut object));
        (found != expected).then(|| format!("{line}\n  expected {expected:?}\n  found {found:?}\n"))
    });
    let disagreements: String = disagreements.collect();
    assert!(disagreements.is_empty(), "{disagreements}");
}

#[test]
fn an_object_restated_with_or_without_its_defaults_equals_the_stored_one() {
    for (line, given, _) in verdicts().into_iter().filter(|(_, _, faults)| faults.is_empty()) {
        let (kind, mut stored) = (kind_of(&given), given.clone());
        kind.prepare_create(&mut stored).unwrap();
        for mut restated in [given, conformed(stored.clone())] {
            if kind.has_status {
                restated["status"] = stored["status"].clone();
            }
            assert_eq!(kind.prepare_update(&mut restated, &stored), Ok(Vec::new()), "{line}");
            assert_eq!(restated, stored, "{line}");
        }
    }
}

#[test]
fn a_pod_gets_the_defaults_that_kubernetes_gives_it() {
    let pod = created("container", json!({"ports": [{"containerPort": 80}], "resources": {"limits": {"cpu": "100u"}}}));
    let toleration = |key| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
    let spec = json!({
        "containers": [{
            "name": "web", "image": "web:1", "imagePullPolicy": "IfNotPresent",
            "ports": [{"containerPort": 80, "protocol": "TCP"}],
            "resources": {"limits": {"cpu": "1m"}, "requests": {"cpu": "1m"}},
            "terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File",
        }],
        "dnsPolicy": "ClusterFirst", "enableServiceLinks": true, "preemptionPolicy": "PreemptLowerPriority",
        "priority": 0, "restartPolicy": "Always", "schedulerName": "default-scheduler", "securityContext": {},
        "terminationGracePeriodSeconds": 30,
        "tolerations": [toleration("node.kubernetes.io/not-ready"), toleration("node.kubernetes.io/unreachable")],
    });
    assert_eq!((&pod["spec"], &pod["status"]), (&spec, &json!({"phase": "Pending", "qosClass": "Burstable"})));
}

#[test]
fn an_image_without_a_fixed_version_is_always_pulled() {
    for (image, policy) in
        [("a", "Always"), ("a:latest", "Always"), ("host:5000/a", "Always"), ("a@sha256:0", "IfNotPresent")]
    {
        assert_eq!(created("container", json!({"image": image}))["spec"]["containers"][0]["imagePullPolicy"], policy);
    }
}

#[test]
fn quality_of_service_follows_from_cpu_and_memory() {
    let class = |limits| created("container", json!({"resources": {"limits": limits}}))["status"]["qosClass"].clone();
    assert_eq!(class(json!({"cpu": "1", "memory": "1Gi"})), "Guaranteed");
    assert_eq!(class(json!({"cpu": "0", "ephemeral-storage": "1Gi"})), "BestEffort");
}

#[test]
fn a_controller_takes_its_selector_and_labels_from_its_template() {
    let controller = created("controller", json!({"template": {"metadata": {"labels": {"tier": "front"}}}}));
    assert_eq!(controller["metadata"]["labels"], controller["spec"]["selector"]);
    assert_eq!(kind_of(&controller).scale_selector(&controller), "app=web,tier=front");
    assert_eq!((&controller["spec"]["replicas"], &controller["status"]), (&json!(1), &json!({"replicas": 0})));
}

#[test]
fn a_deployment_keeps_its_selector_and_counts_a_users_annotation_as_a_change() {
    let mut web = created("deployment", json!({}));
    assert_eq!(row(web.clone()), "web|0/1|0|0|5m|web|web:1|app=web");
    let narrower = json!({"matchExpressions": [{"key": "app", "operator": "Exists"}]});
    assert_eq!(update_faults(&web, json!({"spec": {"selector": narrower}})), ["spec.selector Invalid"]);
    web["metadata"]["generation"] = 1.into();
    for (annotation, generation) in [("kubernetes.io/change-cause", 2), ("deployment.kubernetes.io/revision", 1)] {
        let mut annotated = web.clone();
        annotated["metadata"]["annotations"][annotation] = "1".into();
        kind_of(&web).prepare_update(&mut annotated, &web).unwrap();
        assert_eq!(annotated["metadata"]["generation"], generation);
    }
}

#[test]
fn an_alpha_field_that_kubernetes_drops_in_silence_is_refused() {
    let mut pod = sample("container", json!({"restartPolicy": "Always"}));
    let faults = Vec::from_iter(faults(kind_of(&pod).prepare_create(&mut pod)));
    assert_eq!(faults, ["spec.containers[0].restartPolicy Forbidden"]);
}

#[test]
fn a_pod_allows_only_a_few_changes() {
    let pod = created("spec", json!({"activeDeadlineSeconds": 10, "tolerations": [{"key": "a"}]}));
    let web = json!({"name": "web", "image": "web:2"});
    for (spec, expected) in [
        (json!({"containers": [web], "activeDeadlineSeconds": 5, "tolerations": [{"key": "b"}, {"key": "a"}]}), None),
        (json!({"containers": [web, {"name": "b", "image": "b"}]}), Some("spec.containers Forbidden")),
        (json!({"containers": [{"name": "web", "image": "web:1", "args": ["a"]}]}), Some("spec Forbidden")),
        (json!({"nodeName": "node-1"}), Some("spec Forbidden")),
        (json!({"nodeSelector": {"a": "b"}}), Some("spec Forbidden")),
        (json!({"activeDeadlineSeconds": 11}), Some("spec.activeDeadlineSeconds Invalid")),
        (json!({"tolerations": null}), Some("spec.tolerations Forbidden")),
        (json!({"schedulingGates": [{"name": "a"}]}), Some("spec.schedulingGates[0].name Forbidden")),
    ] {
        assert_eq!(update_faults(&pod, json!({"spec": spec})), expected.as_slice(), "{spec}");
    }
    let gated = created("spec", json!({"schedulingGates": [{"name": "a"}]}));
    assert!(update_faults(&gated, json!({"spec": {"schedulingGates": null, "nodeSelector": {"a": "b"}}})).is_empty());
    let requiring = |keys: &[&str]| {
        let expressions = Vec::from_iter(keys.iter().map(|key| json!({"key": key, "operator": "Exists"})));
        let required = json!({"nodeSelectorTerms": [{"matchExpressions": expressions}]});
        let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
        json!({"schedulingGates": [{"name": "a"}], "affinity": affinity})
    };
    assert!(update_faults(&gated, json!({"spec": requiring(&["a"])})).is_empty());
    let narrowed = |keys| update_faults(&created("spec", requiring(&["a"])), json!({"spec": requiring(keys)})).len();
    assert_eq!([narrowed(&["a", "b"]), narrowed(&["b"])], [0, 1]);
}

#[test]
fn label_keys_need_a_selector_and_cannot_both_match_and_differ() {
    let term = json!({"topologyKey": "zone", "matchLabelKeys": ["a"], "mismatchLabelKeys": ["a", "?"]});
    let affinity = json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    let mut pod = sample("spec", json!({"affinity": affinity}));
    let found = faults(kind_of(&pod).prepare_create(&mut pod));
    assert_eq!(
        Vec::from_iter(found.iter().filter_map(|fault| fault.rsplit('.').next())),
        [
            "matchLabelKeys Forbidden",
            "matchLabelKeys[0] Invalid",
            "mismatchLabelKeys Forbidden",
            "mismatchLabelKeys[1] Invalid"
        ]
    );
}

#[test]
fn an_object_that_is_being_deleted_gets_no_new_finalizer() {
    let mut pod = created("metadata", json!({"finalizers": ["a.io/a"]}));
    let add = json!({"metadata": {"finalizers": ["a.io/b"]}});
    assert!(update_faults(&pod, add.clone()).is_empty());
    pod["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into();
    assert_eq!(update_faults(&pod, add), ["metadata.finalizers Forbidden"]);
}

#[test]
fn a_nodes_pod_range_is_set_once() {
    let range = |range| json!({"spec": {"podCIDR": range}});
    assert!(update_faults(&created("node", json!({})), range("10.0.0.0/24")).is_empty());
    assert_eq!(
        update_faults(&created("node", range("10.0.0.0/24")), range("10.1.0.0/24")),
        ["spec.podCIDRs Forbidden"]
    );
}

#[test]
fn a_service_sheds_what_its_new_type_has_no_use_for_and_keeps_its_address() {
    let ports = json!([{"port": 80, "nodePort": 30000}]);
    let spec = json!({
        "type": "LoadBalancer", "clusterIP": "10.96.0.9", "ports": ports, "externalTrafficPolicy": "Local",
        "healthCheckNodePort": 30001, "loadBalancerClass": "a",
    });
    let mut balancer = created("service", json!({"spec": spec}));
    balancer["status"] = json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}});
    assert_eq!(row(balancer.clone()), "web|LoadBalancer|10.96.0.9|192.0.2.1|80:30000/TCP|5m|<none>");
    for (change, kept) in [
        (
            json!({"type": "NodePort"}),
            json!({"clusterIP": "10.96.0.9", "ports": ports, "externalTrafficPolicy": "Local"}),
        ),
        (json!({"type": "ClusterIP"}), json!({"clusterIP": "10.96.0.9"})),
        (json!({"type": "ExternalName", "externalName": "a.b"}), json!({})),
    ] {
        let (mut changed, mut expected) = (balancer.clone(), kept);
        merge(&mut changed["spec"], &change);
        merge(&mut expected, &change);
        kind_of(&balancer).prepare_update(&mut changed, &balancer).unwrap();
        assert_eq!(changed, created("service", json!({"spec": expected})));
    }
    for (spec, fault) in [
        (json!({"clusterIP": "10.96.0.8"}), "spec.clusterIPs[0] Invalid"),
        (json!({"loadBalancerClass": "b"}), "spec.loadBalancerClass Invalid"),
        (json!({"healthCheckNodePort": 30002}), "spec.healthCheckNodePort Forbidden"),
    ] {
        assert_eq!(update_faults(&balancer, json!({"spec": spec})), [fault]);
    }
}

#[test]
fn endpoints_show_their_first_addresses_and_warn_of_what_gets_no_traffic() {
    let subset = json!({"addresses": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}], "ports": [{"name": "a", "port": 1}, {"name": "b", "port": 2}]});
    let endpoints = json!({"subsets": [subset]});
    assert_eq!(row(created("endpoints", endpoints.clone())), "web|10.0.0.1:1,[fd00::1]:1,10.0.0.1:2 + 1 more...|5m");
    assert_eq!(warned_fields("endpoints", endpoints), ["subsets[0].addresses[1].ip"]);
    let slice = created("endpointslice", json!({"addressType": "IPv4", "ports": [{"port": 80}]}));
    assert_eq!(update_faults(&slice, json!({"addressType": "IPv6"})), ["addressType Invalid"]);
    assert_eq!(row(slice), "web|IPv4|80|<unset>|5m");
    let sctp = json!({"spec": {"ports": [{"port": 80, "protocol": "SCTP"}]}});
    assert_eq!(warned_fields("service", sctp), ["spec.ports[0].protocol"]);
}

#[test]
fn a_secret_folds_in_its_plain_text_and_keeps_its_type() {
    let secret =
        created("secret", json!({"data": {"a": "YQ==", "b": "YQ=="}, "stringData": {"b": "b"}, "immutable": true}));
    assert_eq!((&secret["data"], secret.get("stringData")), (&json!({"a": "YQ==", "b": "Yg=="}), None));
    let faults = update_faults(&secret, json!({"type": "other", "stringData": {"a": "c"}}));
    assert_eq!(faults, ["data Forbidden", "type Invalid"]);
    let mut huge = sample("secret", json!({"stringData": {"a": "a".repeat(1024 * 1024), "b": "b"}}));
    assert_eq!(kind_of(&huge).prepare_create(&mut huge).unwrap_err()[0].reason, "FieldValueTooLong");
}

#[test]
fn a_kind_that_is_only_stored_says_so() {
    assert_eq!(warned_fields("networkpolicy", json!({})), ["NetworkPolicy"]);
}

#[test]
fn annotations_and_faults_are_bounded() {
    let mut pod = sample("metadata", json!({"annotations": {"a": "x".repeat(256 * 1024)}}));
    assert_eq!(Vec::from_iter(faults(kind_of(&pod).prepare_create(&mut pod))), ["metadata.annotations TooLong"]);
    let mut pod = sample("container", json!({"ports": vec![json!({}); 1000]}));
    assert_eq!(kind_of(&pod).prepare_create(&mut pod).unwrap_err().len(), 100);
}

#[test]
fn an_impossible_status_is_refused() {
    for (resource, status, fault) in [
        ("pods", json!({"phase": "Sleeping"}), "status.phase NotSupported"),
        ("pods", json!({"phase": "Running", "podIPs": [{"ip": "a; b"}]}), "status.podIPs[0] Invalid"),
        ("nodes", json!({"allocatable": {"cpu": "-1"}}), "status.allocatable.cpu Invalid"),
        ("replicationcontrollers", json!({"replicas": 1, "readyReplicas": 2}), "status.readyReplicas Invalid"),
    ] {
        assert_eq!(Vec::from_iter(faults(by_resource(resource).unwrap().check_status(&status))), [fault]);
    }
}

#[test]
fn only_a_bound_unfinished_pod_lingers() {
    let (pods, mut pod) = (by_resource("pods").unwrap(), created("spec", json!({"nodeName": "node-1"})));
    let periods = [None, Some(0), Some(-3), Some(i64::MAX)].map(|asked| pods.grace_period(&pod, asked));
    assert_eq!(periods, [30, 0, 1, i32::MAX.into()]);
    pod["status"]["phase"] = "Failed".into();
    assert_eq!([&pod, &created("spec", json!({}))].map(|pod| pods.grace_period(pod, Some(5))), [0, 0]);
}

fn warned_fields(part: &str, patch: Value) -> Vec<String> {
    let mut object = sample(part, patch);
    let warnings = kind_of(&object).prepare_create(&mut object).unwrap();
    warnings.iter().map(|warning| warning.split(':').next().unwrap().into()).collect()
}

#[test]
fn a_field_that_is_not_acted_on_draws_a_warning_and_a_default_does_not() {
    let harmless = json!({"hostUsers": true, "automountServiceAccountToken": false, "volumes": [{"name": "v"}]});
    assert_eq!(warned_fields("spec", harmless), [""; 0]);
    assert_eq!(warned_fields("controller", json!({})), [""; 0]);
    let spec = json!({
        "initContainers": [{"name": "i", "image": "i", "volumeDevices": [{"name": "c", "devicePath": "/dev/c"}]}],
        "volumes": [{"name": "a"}, {"name": "b", "nfs": {"server": "s", "path": "/"}}, {"name": "c", "persistentVolumeClaim": {"claimName": "c"}}],
    });
    assert_eq!(
        warned_fields("controller", json!({"template": {"spec": spec}})),
        ["spec.template.spec.volumes[1]", "spec.template.spec.initContainers[0].volumeDevices"]
    );
    let ranges = json!(["10.0.0.0/24", "fd00::/64"]);
    assert_eq!(warned_fields("node", json!({"spec": {"podCIDRs": ranges}})), ["spec.podCIDRs[1]"]);
}

#[test]
fn quotas_and_limit_ranges_are_held_to_their_rules() {
    let faults_of = |part, spec: Value| {
        let mut object = sample(part, json!({"spec": spec}));
        Vec::from_iter(faults(kind_of(&object).prepare_create(&mut object))).join(", ")
    };
    let selecting = |expression: Value| json!({"scopeSelector": {"matchExpressions": [expression]}});
    for (spec, expected) in [
        (json!({"hard": {"count/a.b": "1", "requests.a.b/gpu": "1", "secrets": "0", "hugepages-2Mi": "1Gi"}}), ""),
        (json!({"hard": {"cpus": "1", "pods": "1.5"}}), "spec.hard[cpus] Invalid, spec.hard[pods] Invalid"),
        (json!({"hard": {"cpu": "-1"}}), "spec.hard[cpu] Invalid"),
        (json!({"hard": {"cpu": "1"}, "scopes": ["BestEffort"]}), "spec.scopes Invalid"),
        (json!({"scopes": ["Terminating", "NotTerminating"]}), "spec.scopes Invalid"),
        (json!({"scopes": ["Other"]}), "spec.scopes Invalid"),
        (
            selecting(json!({"scopeName": "PriorityClass", "operator": "In"})),
            "spec.scopeSelector.matchExpressions.values Required",
        ),
        (
            selecting(json!({"scopeName": "BestEffort", "operator": "DoesNotExist"})),
            "spec.scopeSelector.matchExpressions.operator Invalid",
        ),
    ] {
        assert_eq!(faults_of("resourcequota", spec), expected);
    }
    let quota = created("resourcequota", json!({}));
    assert_eq!(update_faults(&quota, json!({"spec": {"scopes": ["BestEffort"]}})), ["spec.scopes Invalid"]);
    assert_eq!(warned_fields("resourcequota", json!({"spec": {"hard": {"a.b/gpu": "1"}}})), ["spec.hard[a.b/gpu]"]);
    for (item, expected) in [
        (json!({"type": "Pod", "min": {"cpu": "2"}, "max": {"cpu": "1"}}), "min[cpu] Invalid"),
        (json!({"type": "Pod", "default": {"cpu": "1"}}), "default Forbidden"),
        (
            json!({"type": "Container", "default": {"cpu": "1"}, "defaultRequest": {"cpu": "2"}}),
            "defaultRequest[cpu] Invalid",
        ),
        (json!({"type": "Container", "maxLimitRequestRatio": {"cpu": "500m"}}), "maxLimitRequestRatio[cpu] Invalid"),
        (json!({"type": "PersistentVolumeClaim"}), "limits Required"),
        (json!({"type": "Node"}), "type Invalid"),
    ] {
        assert_eq!(faults_of("limitrange", json!({"limits": [item]})), format!("spec.limits[0].{expected}"));
    }
}

#[test]
fn a_limit_range_takes_its_defaults_from_its_bounds_and_bounds_claims() {
    let limits = json!([
        {"type": "Container", "max": {"cpu": "1"}, "min": {"memory": "1Mi"}},
        {"type": "PersistentVolumeClaim", "min": {"storage": "1Gi"}, "max": {"storage": "2Gi"}},
    ]);
    let ranges = [created("limitrange", json!({"spec": {"limits": limits}}))];
    assert_eq!(ranges[0]["spec"]["limits"][0]["defaultRequest"], json!({"cpu": "1", "memory": "1Mi"}));
    let violations = |size: &str| {
        let claim = json!({"spec": {"resources": {"requests": {"storage": size}}}});
        muster_kinds::limit_range_violations("persistentvolumeclaims", &claim, &ranges).unwrap()
    };
    assert_eq!(violations("2Gi"), [""; 0]);
    assert_eq!(violations("3Gi"), ["maximum storage usage per PersistentVolumeClaim is 2Gi, but request is 3Gi"]);
}

#[test]
fn every_path_in_the_registry_exists_in_the_schema() {
    let leads_somewhere = |kind: &str, steps: &[&str]| {
        let nest = |inner, step: &&str| match step.strip_suffix("[*]") {
            Some(list) => json!({list: [inner]}),
            None => json!({*step: inner}),
        };
        // No field takes a list of lists, so a known one is refused where an unknown one is dropped.
        let api_version = all().iter().find(|each| each.kind == kind).unwrap().api_version;
        Schema::of(api_version, kind).unwrap().conform(&mut steps.iter().rev().fold(json!([[1]]), nest), "").is_err()
    };
    assert!(!leads_somewhere("Pod", &["spec", "containers[*]", "nothing"]));
    for field in unheeded_fields() {
        assert!(leads_somewhere(field.kind, &field.path.split('.').collect::<Vec<_>>()), "{}", field.path);
    }
    for kind in all() {
        kind.selectable_fields.iter().for_each(|field| assert!(leads_somewhere(kind.kind, field.path), "{field:?}"));
    }
}

fn row(mut object: Value) -> String {
    object["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z".into();
    let cells = kind_of(&object).cells(object.to_string().as_bytes(), "2026-01-01T00:05:00Z".parse().unwrap());
    cells.iter().map(|cell| cell.as_str().map_or(cell.to_string(), Into::into)).collect::<Vec<_>>().join("|")
}

#[test]
fn a_pods_row_names_what_holds_it_up() {
    let running = json!({"name": "side", "ready": true, "started": true, "state": {"running": {}}});
    let done = json!({"state": {"terminated": {"exitCode": 0, "reason": "Completed"}}});
    let crashing = json!({
        "restartCount": 2, "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": {"exitCode": 1, "finishedAt": "2026-01-01T00:04:50Z"}},
    });
    let starting = json!({"state": {"waiting": {"reason": "PodInitializing"}}});
    let init = json!([{"name": "side", "image": "a", "restartPolicy": "Always"}, {"name": "setup", "image": "a"}]);
    for (status, deleting, expected) in [
        (json!({"phase": "Pending"}), false, "0/2|Pending|0"),
        (json!({"phase": "Failed", "reason": "Evicted"}), true, "0/2|Evicted|0"),
        (json!({"initContainerStatuses": [running, starting]}), false, "1/2|Init:1/2|0"),
        (json!({"initContainerStatuses": [running, crashing]}), false, "1/2|Init:CrashLoopBackOff|2 (10s ago)"),
        (
            json!({"phase": "Running", "initContainerStatuses": [running, done], "containerStatuses": [running]}),
            false,
            "2/2|Running|0",
        ),
        (json!({"phase": "Running", "containerStatuses": [running]}), true, "1/2|Terminating|0"),
        (json!({"containerStatuses": [crashing]}), false, "0/2|CrashLoopBackOff|2 (10s ago)"),
        (json!({"containerStatuses": [{"state": {"terminated": {"exitCode": 3}}}]}), false, "0/2|ExitCode:3|0"),
        (json!({"containerStatuses": [done, running]}), false, "1/2|NotReady|0"),
        (json!({"phase": "Succeeded", "containerStatuses": [done]}), false, "0/2|Completed|0"),
    ] {
        let metadata = json!({"deletionTimestamp": deleting.then_some("2026-01-01T00:06:00Z")});
        let pod = sample("pod", json!({"metadata": metadata, "spec": {"initContainers": init}, "status": status}));
        assert_eq!(row(pod), format!("web|{expected}|5m|<none>|<none>|<none>|<none>"));
    }
}

#[test]
fn the_other_kinds_rows_read_as_kubernetes_prints_them() {
    assert_eq!(row(created("controller", json!({"replicas": 3}))), "web|3|0|0|5m|web|web:1|app=web");
    assert_eq!(row(created("namespace", json!({}))), "web|Active|5m");
    let node = json!({
        "metadata": {"labels": {"node-role.kubernetes.io/edge": ""}}, "spec": {"unschedulable": true},
        "status": {"conditions": [{"type": "Ready", "status": "Unknown"}], "addresses": [{"type": "InternalIP", "address": "10.0.0.1"}]},
    });
    let mut probed = created("node", node.clone());
    probed["status"]["conditions"] = node["status"]["conditions"].clone();
    assert_eq!(row(probed), "web|NotReady,SchedulingDisabled|edge|5m||10.0.0.1|<none>|<unknown>|<unknown>|<unknown>");
    let event = json!({
        "involvedObject": {"kind": "Node", "name": "n"}, "type": "Normal", "reason": "Up", "message": "It is up\n",
        "firstTimestamp": "2026-01-01T00:04:00Z", "source": {"component": "kubelet", "host": "n"},
    });
    assert_eq!(row(created("event", event)), "60s|Normal|Up|node/n||kubelet, n|It is up|60s|1|web");
}

/// The JSON pointer of every value inside one.
fn pointers(value: &Value, at: &str) -> Vec<String> {
    let fields = value.as_object().into_iter().flatten().map(|(name, field)| (name.replace('/', "~1"), field));
    let items = value.as_array().into_iter().flatten().enumerate().map(|(index, item)| (index.to_string(), item));
    fields.chain(items).flat_map(|(step, part)| pointers(part, &format!("{at}/{step}"))).chain([at.into()]).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 16, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_object_causes_no_panic_and_still_has_a_whole_row(
        place: prop::sample::Index,
        damage in prop::sample::select(vec![json!(null), json!(""), json!("é"), json!(i64::MIN), json!([[]]), json!({})]),
    ) {
        for (_, old, _) in verdicts() {
            let (kind, mut object) = (kind_of(&old), old.clone());
            *object.pointer_mut(place.get::<String>(&pointers(&old, ""))).unwrap() = damage.clone();
            let _ = (kind.prepare_update(&mut object.clone(), &old), kind.prepare_create(&mut object));
            prop_assert_eq!(kind.cells(object.to_string().as_bytes(), Timestamp::MAX).len(), kind.columns.len());
        }
    }
}
