use muster_objects::well_known::{CONTROLLER_REVISIONS, PERSISTENT_VOLUME_CLAIMS, PODS, STATEFUL_SETS};

use super::bench::Bench;
use super::*;

fn running(seed: u64, spec: Value) -> Bench {
    let mut bench = Bench::new(seed);
    bench.create(STATEFUL_SETS, "db", set_spec(spec));
    bench.converge();
    bench
}

fn images(bench: &Bench) -> String {
    Vec::from_iter(bench.all(PODS).iter().map(|pod| format!("{}={}", name(pod), image(pod)))).join(" ")
}

#[test]
fn an_ordered_set_grows_and_shrinks_one_pod_at_a_time() {
    for seed in SEEDS {
        let mut bench = running(seed, json!({"replicas": 2}));
        for turn in 0..150 {
            if turn % 30 == 0 {
                bench.patch(STATEFUL_SETS, "db", json!({"spec": {"replicas": (seed + turn * 7 / 30) % 5}}));
            }
            bench.stumble();
            let pods = bench.all(PODS);
            assert!(pods.iter().enumerate().all(|(ordinal, pod)| name(pod) == format!("db-{ordinal}")), "seed {seed}");
            assert!(pods.iter().rev().skip(1).all(is_ready), "seed {seed}");
            bench.any_pod().map(|pod| bench.tend(&pod));
        }
        bench.converge();
        assert_eq!(bench.get(STATEFUL_SETS, "db")["spec"]["replicas"], bench.all(PODS).len(), "seed {seed}");
    }
}

#[test]
fn a_rollout_goes_from_the_top_within_its_bound() {
    for seed in SEEDS {
        let (policy, bound) =
            (["OrderedReady", "Parallel"][seed as usize % 2], [None, Some(1), Some(2)][seed as usize % 3]);
        let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": bound}});
        let mut bench =
            running(seed, json!({"replicas": 4, "podManagementPolicy": policy, "updateStrategy": strategy}));
        bench.patch(STATEFUL_SETS, "db", with_image("two"));
        for _ in 0..80 {
            bench.stumble();
            bench.any_pod().map(|pod| bench.tend(&pod));
            let pods = bench.active();
            assert!(pods.iter().filter(|pod| is_ready(pod)).count() >= 4 - bound.unwrap_or(1), "seed {seed}");
            assert!(bound == Some(2) || pods.iter().map(image).is_sorted(), "seed {seed}");
        }
        bench.converge();
        assert_eq!(images(&bench), "db-0=two db-1=two db-2=two db-3=two", "seed {seed}");
        let status = &bench.get(STATEFUL_SETS, "db")["status"];
        assert_eq!(status["currentRevision"], status["updateRevision"]);
    }
}

#[test]
fn below_the_partition_even_a_new_pod_has_the_old_template() {
    let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"partition": 2}});
    let mut bench = running(0, json!({"replicas": 3, "ordinals": {"start": 5}, "updateStrategy": strategy}));
    bench.patch(STATEFUL_SETS, "db", with_image("two"));
    bench.delete(PODS, "db-5");
    bench.converge();
    assert_eq!(images(&bench), "db-5=one db-6=one db-7=two");
    let status = &bench.get(STATEFUL_SETS, "db")["status"];
    assert_eq!([&status["currentReplicas"], &status["updatedReplicas"]], [2, 1]);
}

#[test]
fn a_pod_that_never_stops_is_never_replaced() {
    let mut bench = running(0, json!({"podManagementPolicy": "Parallel"}));
    bench.delete(PODS, "db-0");
    bench.after(86_400);
    assert_eq!(bench.storage.pods_made, 1);
    assert!(bench.events().is_empty());
}

#[test]
fn claims_get_the_owner_that_the_policy_names() {
    let storage = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}});
    let claims = json!([{"metadata": {"name": "data"}, "spec": storage}]);
    let mut bench = running(0, json!({"replicas": 3, "serviceName": "peers", "volumeClaimTemplates": claims}));
    let pod = &bench.get(PODS, "db-1")["spec"];
    let identity = [&pod["hostname"], &pod["subdomain"], &pod["volumes"][0]["persistentVolumeClaim"]["claimName"]];
    assert_eq!(identity, ["db-1", "peers", "data-db-1"]);
    let mut owners_after = |replicas: u32, deleted: &str, scaled: &str| {
        let policy = json!({"whenDeleted": deleted, "whenScaled": scaled});
        let spec = json!({"replicas": replicas, "persistentVolumeClaimRetentionPolicy": policy});
        bench.patch(STATEFUL_SETS, "db", json!({"spec": spec}));
        bench.converge();
        let owner = |claim: &Value| claim["metadata"]["ownerReferences"][0]["name"].as_str().unwrap_or("-").to_owned();
        Vec::from_iter(bench.all(PERSISTENT_VOLUME_CLAIMS).iter().map(owner)).join(" ")
    };
    assert_eq!(owners_after(2, "Delete", "Retain"), "db db db");
    assert_eq!(owners_after(2, "Retain", "Retain"), "- - -");
    assert_eq!(owners_after(1, "Delete", "Delete"), "db db-1 -");
    // No collector runs here, so the doomed claim stays and keeps its pod away.
    owners_after(2, "Delete", "Delete");
    assert_eq!(images(&bench), "db-0=one");
    bench.patch(PERSISTENT_VOLUME_CLAIMS, "data-db-1", json!({"metadata": {"finalizers": null}}));
    bench.delete(PERSISTENT_VOLUME_CLAIMS, "data-db-1");
    bench.converge();
    assert_eq!(images(&bench), "db-0=one db-1=one");
}

#[test]
fn a_set_that_is_made_again_takes_over_its_orphans_without_a_rollout() {
    let mut bench = running(0, json!({"replicas": 2}));
    bench.delete(STATEFUL_SETS, "db");
    for resource in [PODS, CONTROLLER_REVISIONS] {
        let orphan = json!({"metadata": {"ownerReferences": null}});
        bench.all(resource).iter().for_each(|it| bench.patch(resource, name(it), orphan.clone()));
    }
    bench.create(STATEFUL_SETS, "db", set_spec(json!({"replicas": 2})));
    bench.converge();
    assert_eq!(bench.storage.pods_made, 2);
    assert_eq!(bench.get(STATEFUL_SETS, "db")["status"]["updatedReplicas"], 2);
}
