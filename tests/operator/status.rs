//! `muster status`.

use muster_testkit::objects::replication_controller;
use muster_testkit::{Signal, signal, until};
use serde_json::{Value, json};

use crate::{ask, support, viewer_kubeconfig};

#[tokio::test]
async fn the_exit_code_follows_the_leaders_the_nodes_and_the_workloads() {
    let mut cluster = support::cluster().nodes(1).simulated(2).start().await;
    cluster.create("replicationcontrollers", &replication_controller("web", 2)).await;
    let once = async |code, test: fn(&Value) -> bool| {
        until("a verdict", async || ask(&cluster, "status"), |(report, exit)| *exit == code && test(report)).await.0
    };
    let report = once(0, |report| report["workloads"][0]["ready"] == 2).await;
    assert_eq!(report["controlPlane"]["roles"].as_array().unwrap().len(), 4);
    assert!(report["controlPlane"]["store"]["objects"].as_u64() > Some(10), "{report}");
    let screen = cluster.succeeds(&["muster", "status"], "");
    assert!(
        screen.contains("is healthy") && screen.contains("3 of 3 Ready") && screen.lines().count() <= 24,
        "{screen}"
    );

    let scheduler = cluster.process("scheduler").pid;
    signal(scheduler, Signal::STOP);
    once(3, |report| report["controlPlane"]["roles"][3]["leaderSilent"] == true).await;
    signal(scheduler, Signal::CONT);

    let kubelet = cluster.process("node-1").pid;
    signal(kubelet, Signal::STOP);
    once(3, |report| report["nodes"][0]["state"] == "Lost").await;
    let why = cluster.succeeds(&["muster", "why", "node/node-1"], "");
    assert!(why.contains("is lost") && why.contains("Other nodes cannot reach it either"), "{why}");
    signal(kubelet, Signal::CONT);
    once(0, |_| true).await;

    let unplaceable = json!({"spec": {"replicas": 3, "template": {"spec": {"nodeSelector": {"a": "b"}}}}});
    cluster.patch("replicationcontrollers/web", &unplaceable).await;
    once(3, |report| report["workloads"][0]["short"] == true).await;
    assert_eq!(ask(&cluster, "status -n kube-system").1, 0);
    assert!(cluster.fails(&["muster", "status", "-n", "slip"], "").contains("not found"));

    cluster.stop(Signal::TERM);
    assert_eq!(cluster.run(&["muster", "status"], "").status.code(), Some(1));
}

#[tokio::test]
async fn a_viewer_of_one_namespace_learns_nothing_of_the_rest() {
    let cluster = support::cluster().simulated(1).start().await;
    let kubeconfig = viewer_kubeconfig(&cluster).await;
    let (report, code) = ask(&cluster, &format!("status -n default --kubeconfig {kubeconfig}"));
    assert_eq!(
        (&report["controlPlane"], &report["nodes"], &report["workloads"], code),
        (&Value::Null, &Value::Null, &json!([]), 0)
    );
    assert!(cluster.fails(&["muster", "status", "--kubeconfig", &kubeconfig], "").contains("with -n"));
    let api = muster_client::Api::from_kubeconfig(kubeconfig.as_ref()).unwrap();
    let refusal = api.request(http::Method::GET, "/muster/v1/namespaces/kube-system/pods/a/placement", None).await;
    assert_eq!(refusal.unwrap_err().reason, muster_objects::Reason::Forbidden);
}
