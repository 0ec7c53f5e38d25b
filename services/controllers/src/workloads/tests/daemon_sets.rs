use muster_objects::well_known::{CONTROLLER_REVISIONS, DAEMON_SETS, NODES, PODS};

use super::bench::Bench;
use super::*;

fn running(seed: u64, nodes: usize, spec: Value) -> Bench {
    let mut bench = Bench::new(seed);
    (0..nodes).for_each(|node| bench.create(NODES, &format!("node-{node}"), json!({})));
    bench.create(DAEMON_SETS, "a", set_spec(spec));
    bench.converge();
    bench
}

fn nodes_of<'a>(pods: impl IntoIterator<Item = &'a Value>) -> Vec<&'a str> {
    let mut nodes = Vec::from_iter(pods.into_iter().filter_map(|pod| pod["spec"]["nodeName"].as_str()));
    nodes.sort();
    nodes
}

#[test]
fn rollouts_keep_their_bounds_and_end_with_one_new_pod_a_node() {
    for seed in SEEDS {
        let (surge, unavailable) = [(0, 1), (0, 2), (1, 0), (2, 0)][seed as usize % 4];
        let strategy = json!({"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}});
        let mut bench = running(seed, 5, json!({"updateStrategy": strategy, "minReadySeconds": seed % 3}));
        for turn in 0..120 {
            if turn % 40 == 0 {
                bench.patch(DAEMON_SETS, "a", with_image(["two", "one", "three"][turn / 40]));
            }
            bench.stumble();
            bench.any_pod().map(|pod| bench.tend(&pod));
            let pods = bench.all(PODS);
            let mut served = nodes_of(pods.iter().filter(|pod| is_ready(pod)));
            served.dedup();
            assert!(served.len() >= 5 - unavailable, "seed {seed}");
            assert!(if surge == 0 { pods.len() } else { bench.active().len() } <= 5 + surge, "seed {seed}");
        }
        bench.converge();
        let pods = bench.all(PODS);
        assert_eq!(nodes_of(&pods), ["node-0", "node-1", "node-2", "node-3", "node-4"], "seed {seed}");
        assert!(pods.iter().all(|pod| image(pod) == "three"), "seed {seed}");
        assert_eq!(bench.get(DAEMON_SETS, "a")["status"]["updatedNumberScheduled"], 5);
    }
}

#[test]
fn taints_keep_new_pods_away_and_only_no_execute_removes_one() {
    let mut bench = running(0, 3, json!({}));
    let taint = |key: &str, effect: &str| json!({"taints": [{"key": key, "effect": effect}]});
    bench.patch(NODES, "node-0", json!({"spec": taint("mine", "NoSchedule")}));
    bench.patch(NODES, "node-1", json!({"spec": taint("mine", "NoExecute")}));
    bench.create(NODES, "node-3", taint("mine", "NoSchedule"));
    bench.create(NODES, "node-4", taint("node.kubernetes.io/unschedulable", "NoSchedule"));
    bench.converge();
    assert_eq!(nodes_of(&bench.all(PODS)), ["node-0", "node-2", "node-4"]);
    let status = &bench.get(DAEMON_SETS, "a")["status"];
    assert_eq!([&status["desiredNumberScheduled"], &status["numberMisscheduled"]], [2, 1]);
}

#[test]
fn on_delete_waits_and_an_old_template_gets_its_revision_back() {
    let mut bench = running(0, 2, json!({"updateStrategy": {"type": "OnDelete"}, "revisionHistoryLimit": 0}));
    let first = bench.all(CONTROLLER_REVISIONS).remove(0);
    for image in ["two", "three"] {
        bench.patch(DAEMON_SETS, "a", with_image(image));
        bench.converge();
    }
    assert_eq!((bench.storage.pods_made, bench.all(CONTROLLER_REVISIONS).len()), (2, 2));
    bench.patch(DAEMON_SETS, "a", with_image("one"));
    bench.converge();
    let revisions = bench.all(CONTROLLER_REVISIONS);
    assert_eq!((revisions.len(), name(&revisions[0]), &revisions[0]["revision"]), (1, name(&first), &json!(4)));
}

#[test]
fn pods_that_fail_at_once_are_made_ever_more_slowly() {
    let mut bench = Bench::new(0);
    bench.create(NODES, "node", json!({}));
    bench.create(DAEMON_SETS, "a", set_spec(json!({})));
    for _ in 0..600 {
        bench.after(1);
        bench.active().iter().for_each(|pod| bench.exit(pod, 1));
    }
    assert!((8..16).contains(&bench.storage.pods_made), "{}", bench.storage.pods_made);
    assert!(bench.events().contains(&"FailedDaemonPod"));
}

#[test]
fn a_refusal_is_stated_once_and_ends_when_there_is_room() {
    let mut bench = running(0, 1, json!({}));
    bench.storage.pod_quota = Some(1);
    bench.create(NODES, "late", json!({}));
    bench.after(0);
    bench.after(1);
    let refused = bench.get(DAEMON_SETS, "a");
    assert_eq!(condition(&refused, "ReplicaFailure")["message"], r#"pods "a-" is forbidden: exceeded quota"#);
    bench.after(60);
    assert_eq!(bench.get(DAEMON_SETS, "a"), refused);
    bench.storage.pod_quota = None;
    let waiting = bench.executor.controller.creating_in("n").collect();
    bench.executor.observed(waiting);
    bench.after(0);
    assert!(bench.active().len() == 2 && condition(&bench.get(DAEMON_SETS, "a"), "ReplicaFailure").is_null());
}

#[test]
fn overlapping_sets_leave_each_other_alone_and_a_selector_that_cannot_hold_makes_no_pod() {
    let mut bench = running(0, 2, json!({}));
    bench.create(DAEMON_SETS, "b", set_spec(json!({})));
    let mut spec = set_spec(json!({}));
    spec["selector"]["matchExpressions"] = json!([{"key": "controller-revision-hash", "operator": "DoesNotExist"}]);
    bench.create(DAEMON_SETS, "c", spec);
    bench.converge();
    assert_eq!(bench.storage.pods_made, 4);
    assert_eq!(condition(&bench.get(DAEMON_SETS, "c"), "ReplicaFailure")["status"], "True");
}
