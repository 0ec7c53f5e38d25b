//! Kubelets with the `process` runtime and simulated nodes, neither of which needs root.

#![cfg(test)]

mod pods;
#[path = "pods/statics.rs"]
mod statics;
mod support;

use std::fs;
use std::time::Duration;

use muster_objects::well_known::{KUBELET_ADDRESS_ANNOTATION, SIMULATED_ANNOTATION};
use muster_proto::v1::node_info_service_client::NodeInfoServiceClient;
use muster_proto::v1::tunnel_opening::Destination;
use muster_proto::v1::tunnel_request::Content;
use muster_proto::v1::witness_service_client::WitnessServiceClient;
use muster_proto::v1::{Console, GetNodeInfoRequest, TunnelOpening, TunnelRequest, WitnessRequest};
use muster_rpc::{Identity, Service};
use muster_testkit::objects::{self, is_ready};
use muster_testkit::{Cluster, Signal, signal, until};
use serde_json::{Value, json};
use tonic::Code;

use self::pods::{ended, first, log, log_client, log_request, ready, script, waiting};

async fn one_node() -> Cluster {
    support::cluster().nodes(1).start().await
}

#[tokio::test]
async fn the_example_serves_from_an_address_for_each_pod() {
    pods::the_example_serves_from_an_address_for_each_pod(&support::cluster().nodes(2).start().await).await;
}

#[tokio::test]
async fn exits_decide_the_phase_and_crashes_restart() {
    pods::exits_decide_the_phase_and_crashes_restart(&one_node().await).await;
}

#[tokio::test]
async fn variables_come_from_every_source_once_it_exists() {
    pods::supplies::variables_come_from_every_source_once_it_exists(&one_node().await).await;
}

#[tokio::test]
async fn without_the_store_only_containers_with_secrets_wait() {
    pods::supplies::without_the_store_only_containers_with_secrets_wait(&one_node().await).await;
}

#[tokio::test]
async fn a_log_is_followed_to_its_end_and_rotated() {
    pods::a_log_is_followed_to_its_end_and_rotated(&one_node().await).await;
}

#[tokio::test]
async fn use_is_measured_and_a_storage_limit_evicts() {
    let cluster = support::cluster().nodes(1).flags([pods::usage::QUICK_CHECKS]).start().await;
    pods::usage::use_is_measured_and_a_storage_limit_evicts(&cluster).await;
}

#[tokio::test]
async fn devices_reach_containers_and_outlast_a_kubelet() {
    pods::devices::devices_reach_containers_and_outlast_a_kubelet(&one_node().await, "/dev/zero").await;
}

#[tokio::test]
async fn deletion_sends_sigterm_and_then_ends_every_process() {
    pods::deletion_sends_sigterm_and_then_ends_every_process(&one_node().await).await;
}

#[tokio::test]
async fn a_new_kubelet_adopts_pods_and_learns_what_it_missed() {
    pods::a_new_kubelet_adopts_pods_and_learns_what_it_missed(&one_node().await).await;
}

#[tokio::test]
async fn pods_stop_with_the_cluster_and_start_with_it_again() {
    pods::pods_stop_with_the_cluster_and_start_with_it_again(&mut one_node().await, |_| ()).await;
}

#[tokio::test]
async fn hooks_frame_a_containers_life_and_sidecars_stop_last() {
    pods::lifecycle::hooks_frame_a_containers_life_and_sidecars_stop_last(&one_node().await).await;
}

#[tokio::test]
async fn deadlines_gates_last_words_and_sysctls_show_in_the_status() {
    pods::lifecycle::deadlines_gates_last_words_and_sysctls_show_in_the_status(&one_node().await).await;
}

#[tokio::test]
async fn probes_start_ready_and_restart_a_container() {
    pods::probes::probes_start_ready_and_restart_a_container(&one_node().await).await;
}

#[tokio::test]
async fn network_probes_reach_the_pod_and_a_slow_command_fails() {
    pods::probes::network_probes_reach_the_pod_and_a_slow_command_fails(&one_node().await).await;
}

#[tokio::test]
async fn a_new_kubelet_drops_no_readiness() {
    pods::probes::a_new_kubelet_drops_no_readiness(&one_node().await).await;
}

#[tokio::test]
async fn a_node_that_reboots_while_cut_off_runs_its_pods_again() {
    pods::faults::a_node_that_reboots_while_cut_off_runs_its_pods_again(&one_node().await, |_, commands| {
        for command in commands {
            let status = fs::read_to_string(format!("/proc/{command}/status")).unwrap();
            let shim = status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap();
            signal(shim.trim().parse().unwrap(), Signal::KILL);
            signal(*command, Signal::KILL);
        }
    })
    .await;
}

#[tokio::test]
async fn a_damaged_checkpoint_is_reported_and_replaced_and_stops_no_pod() {
    let cluster = one_node().await;
    let checkpoint = cluster.dir().join("nodes/node-1/checkpoint.json");
    cluster.create("pods", &objects::pod("app")).await;
    let before = ready(&cluster, "app").await;
    signal(cluster.process("node-1").pid, Signal::STOP);
    fs::write(&checkpoint, r#"{"format":1,"content":{"po"#).unwrap();
    cluster.kill("node-1").await;
    until("a new checkpoint", async || fs::read_to_string(&checkpoint).unwrap(), |saved| saved.contains("app")).await;
    let logs = fs::read_dir(cluster.dir().join("logs")).unwrap().map(|log| fs::read_to_string(log.unwrap().path()));
    assert!(logs.flatten().any(|log| log.contains("ignoring an unusable checkpoint")));
    assert_eq!(first(&ready(&cluster, "app").await), first(&before));
}

#[tokio::test]
async fn a_liveness_probe_that_times_out_while_the_kubelet_is_paused_kills_nothing() {
    let cluster = one_node().await;
    let (kubelet, order) = (cluster.process("node-1").pid, pods::shared(&cluster).join("pause"));
    let check = format!("test -e $SHARED/pause || exit 0; kill -STOP {kubelet}; rm $SHARED/pause; exec sleep 3600");
    let mut pod = script(&cluster, "app", "Always", "exec sleep 3600");
    pod["spec"]["containers"][0]["livenessProbe"] = json!({"exec": {"command": ["sh", "-c", check]}, "periodSeconds": 1, "timeoutSeconds": 4, "failureThreshold": 1});
    cluster.create("pods", &pod).await;
    let before = ready(&cluster, "app").await;
    fs::write(&order, "").unwrap();
    until("the pause", async || order.exists(), |exists| !exists).await;
    tokio::time::sleep(Duration::from_secs(4)).await;
    signal(kubelet, Signal::CONT);
    pods::probes::await_event(&cluster, "Liveness probe errored: the kubelet stood still").await;
    assert_eq!(first(&ready(&cluster, "app").await), first(&before));
}

#[tokio::test]
async fn a_simulated_witness_reaches_a_kubelet_only_while_that_runs() {
    let cluster = support::cluster().nodes(1).simulated(1).start().await;
    let (kubelet, controller) = (cluster.process("node-1"), Service::NodeController.identity());
    let simulator = cluster.processes().into_iter().find(|each| each.service == "simulated-nodes").unwrap();
    let channel =
        muster_rpc::client::channel(&cluster.credentials(&controller), &Identity::node("sim-1"), &[simulator.grpc]);
    let witness = WitnessServiceClient::new(channel.unwrap());
    let ask = async || {
        let timeout = Duration::from_secs(1).try_into().ok();
        let request = WitnessRequest { node: "node-1".into(), address: kubelet.grpc.clone(), timeout };
        witness.clone().witness(request).await.map(|answer| answer.into_inner().reached).ok()
    };
    for (with, expected) in [(Signal::STOP, false), (Signal::CONT, true)] {
        signal(kubelet.pid, with);
        until("the witness's word", ask, |reached| *reached == Some(expected)).await;
    }
}

#[tokio::test]
#[ignore = "needs kubectl"]
async fn exec_is_refused_by_name_and_simulated_probes_pass() {
    let cluster = support::cluster().nodes(1).simulated(1).start().await;
    for (node, runtime) in [("node-1", "process"), ("sim-1", "simulated")] {
        let mut pod = objects::pod(runtime);
        pod["spec"]["nodeName"] = json!(node);
        if runtime == "simulated" {
            pod["spec"]["containers"][0]["readinessProbe"] = json!({"exec": {"command": ["false"]}});
        }
        cluster.create("pods", &pod).await;
        ready(&cluster, runtime).await;
        let refusal = cluster.fails(&["kubectl", "exec", runtime, "--", "true"], "");
        assert!(refusal.contains(&format!("(runtime: {runtime}) does not support exec")), "{refusal}");
    }
}

#[tokio::test]
async fn a_command_inherits_no_variable_or_descriptor_of_the_kubelet() {
    let cluster = one_node().await;
    let look = r"tr '\0' '\n' </proc/$$$$/environ | cut -d= -f1 | grep -v ^KUBERNETES_ | sort; ls /proc/self/fd";
    cluster.create("pods", &script(&cluster, "app", "Never", look)).await;
    ended(&cluster, "app").await;
    // The last descriptor is the one with which `ls` reads the folder.
    assert_eq!(log(&cluster, "app").await, "HOME\nHOSTNAME\nPATH\nSHARED\n0\n1\n2\n3\n");
}

#[tokio::test]
async fn a_command_does_not_outlive_its_shim() {
    let cluster = one_node().await;
    let mark = pods::mark(&cluster);
    cluster.create("pods", &script(&cluster, "app", "Never", &format!("echo $PPID; exec sleep {mark}"))).await;
    ready(&cluster, "app").await;
    pods::await_sleepers(&mark, 1).await;
    let shim = until("the shim's number", async || log(&cluster, "app").await, |log| log.ends_with('\n')).await;
    signal(shim.trim().parse().unwrap(), Signal::KILL);
    assert_eq!(first(&ended(&cluster, "app").await)["state"]["terminated"]["exitCode"], 137);
    pods::await_sleepers(&mark, 0).await;
}

#[tokio::test]
async fn what_cannot_be_honoured_or_does_not_fit_is_refused_by_name() {
    let cluster = one_node().await;
    let (mut limited, mut huge) = (objects::pod("limited"), objects::pod("huge"));
    limited["spec"]["containers"][0]["resources"] = json!({"limits": {"memory": "16Mi"}});
    huge["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "100000"}});
    huge["spec"]["nodeName"] = json!("node-1");
    cluster.create("pods", &limited).await;
    cluster.create("pods", &huge).await;
    assert!(waiting(&cluster, "limited", "CreateContainerConfigError").await.contains("resources.limits.memory"));
    assert_eq!(ended(&cluster, "huge").await["status"]["reason"], "OutOfcpu");
    let names_it = |event: &Value| event["message"].as_str().unwrap().contains("resources.limits.memory");
    until("an event", async || cluster.items("events").await, |events| events.iter().any(names_it)).await;
}

#[tokio::test]
async fn a_stranger_gets_no_facts_logs_or_shell() {
    let (cluster, stranger) = (one_node().await, Identity::new("stranger", &[]));
    cluster.create("pods", &objects::pod("app")).await;
    ready(&cluster, "app").await;
    let mut facts = NodeInfoServiceClient::new(cluster.channel(&stranger, &Identity::node("node-1")));
    assert_eq!(facts.get_node_info(GetNodeInfoRequest {}).await.unwrap_err().code(), Code::PermissionDenied);
    assert_eq!(
        log_client(&cluster, &stranger).read_logs(log_request("app")).await.unwrap_err().code(),
        Code::PermissionDenied
    );
    let destination = Some(Destination::Exec(Console { command: vec!["true".into()], ..Console::default() }));
    let opening = TunnelOpening { namespace: "default".into(), pod: "app".into(), headers: Vec::new(), destination };
    let requests = futures_util::stream::iter([TunnelRequest { content: Some(Content::Opening(opening)) }]);
    assert_eq!(log_client(&cluster, &stranger).tunnel(requests).await.unwrap_err().code(), Code::PermissionDenied);
    let absent = log_client(&cluster, &Identity::administrator()).read_logs(log_request("absent")).await;
    assert_eq!(absent.unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
async fn the_kubelet_mends_its_address_and_a_false_status_but_not_a_failure() {
    let (cluster, node) = (one_node().await, "/api/v1/nodes/node-1");
    cluster.patch(node, &json!({"metadata": {"annotations": {KUBELET_ADDRESS_ANNOTATION: null}}})).await;
    let address = cluster.process("node-1").grpc;
    cluster
        .once(node, "its address", |node| node["metadata"]["annotations"][KUBELET_ADDRESS_ANNOTATION] == *address)
        .await;

    cluster.create("pods", &objects::pod("app")).await;
    ready(&cluster, "app").await;
    let conditions = json!([{"type": "Ready", "status": "False"}, {"type": "example.com/Foreign", "status": "True"}]);
    let unready = json!({"status": {"conditions": conditions}});
    assert!(!is_ready(&cluster.patch("pods/app/status", &unready).await));
    assert_eq!(objects::condition(&ready(&cluster, "app").await, "example.com/Foreign")["status"], "True");
    cluster.patch("pods/app/status", &json!({"status": {"phase": "Failed"}})).await;
    let stopped = cluster.once("pods/app", "stopped", |pod| first(pod)["state"]["terminated"].is_object()).await;
    assert_eq!(json!([stopped["status"]["phase"], first(&stopped)["restartCount"]]), json!(["Failed", 0]));
}

#[tokio::test]
async fn simulated_pods_keep_their_status_and_address_through_a_restart() {
    let cluster = support::cluster().simulated(1).start().await;
    cluster.create("pods", &objects::pod("old")).await;
    let before = ready(&cluster, "old").await;
    let node = cluster.get("/api/v1/nodes/sim-1").await;
    assert_eq!(
        json!([node["metadata"]["annotations"][SIMULATED_ANNOTATION], node["spec"]["podCIDR"]]),
        json!(["true", null])
    );
    let simulator = cluster.processes().into_iter().find(|each| each.service == "simulated-nodes").unwrap();
    cluster.kill(&simulator.name).await;
    cluster.create("pods", &objects::pod("new")).await;
    assert_ne!(ready(&cluster, "new").await["status"]["podIP"], before["status"]["podIP"]);
    assert_eq!(first(&ready(&cluster, "old").await), first(&before));
}
