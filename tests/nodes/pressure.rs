//! Reservations, pressure and eviction. Thresholds and a small tmpfs stand in for a machine that is really full.

use std::fs;
use std::process::Command;

use muster_objects::Quantity;
use muster_objects::well_known::OVER_RESERVED_CONDITION;
use muster_testkit::objects::{condition, is_ready, pod};
use muster_testkit::{Cluster, Setup, Signal, isolated, until};
use serde_json::{Value, json};

use crate::{NODE, support};

fn with_kubelet_flags(flags: &[&str]) -> Setup {
    let flags = flags.iter().chain(&["housekeeping-interval=100ms"]);
    support::cluster().nodes(1).flags(flags.map(|flag| format!("--kubelet-arg=--{flag}")))
}

/// It is bound already, so only the kubelet can refuse it.
fn script(name: &str, script: &str) -> Value {
    let mut pod = pod(name);
    pod["spec"]["nodeName"] = json!("node-1");
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", format!("{script}; sleep 3600; true")]);
    pod
}

async fn run(cluster: &Cluster, name: &str, commands: &str) {
    cluster.create("pods", &script(name, commands)).await;
    cluster.ready_pods(name, 1).await;
}

/// The pod's message.
async fn failed(cluster: &Cluster, name: &str, reason: &str) -> String {
    let pod = cluster.once(&format!("pods/{name}"), "failed", |pod| pod["status"]["phase"] == "Failed").await;
    assert_eq!(pod["status"]["reason"], reason, "{pod}");
    pod["status"]["message"].as_str().unwrap().into()
}

async fn await_pressure(cluster: &Cluster, kind: &str, taint: &str, holds: bool) -> Value {
    let shows = |node: &Value| {
        let mut taints = node["spec"]["taints"].as_array().into_iter().flatten();
        let is_tainted =
            taints.any(|it| it["key"] == format!("node.kubernetes.io/{taint}") && it["effect"] == "NoSchedule");
        is_ready(node) && is_tainted == holds && condition(node, kind)["status"] == if holds { "True" } else { "False" }
    };
    cluster.once(NODE, kind, shows).await
}

fn amount(node: &Value, list: &str, resource: &str) -> i64 {
    node["status"][list][resource].as_str().unwrap().parse::<Quantity>().unwrap().units()
}

#[tokio::test]
async fn a_memory_hog_is_evicted_and_its_modest_neighbour_is_not() {
    let memory = muster_kubelet::default_capacity(&std::env::temp_dir())["memory"].parse::<Quantity>().unwrap().units();
    let system = format!("system-reserved=memory={}", memory - (40 << 20));
    let flags = [&system, "kube-reserved=memory=10Mi", "eviction-hard=memory.available<20Mi"];
    let cluster = with_kubelet_flags(&flags).start().await;
    let node = await_pressure(&cluster, "MemoryPressure", "memory-pressure", false).await;
    assert_eq!(amount(&node, "allocatable", "memory"), 10 << 20);

    run(&cluster, "modest", "true").await;
    cluster.create("pods", &script("hog", "held=$(head -c 16000000 /dev/zero | tr '\\0' x)")).await;
    assert!(failed(&cluster, "hog", "Evicted").await.starts_with("The node was low on resource: memory."));
    await_pressure(&cluster, "MemoryPressure", "memory-pressure", true).await;
    let hog = cluster.get("pods/hog").await;
    assert_eq!(condition(&hog, "DisruptionTarget")["reason"], "TerminationByKubelet");
    assert!(hog["status"]["containerStatuses"][0]["state"]["terminated"].is_object(), "{hog}");

    cluster.create("pods", &script("late", "true")).await;
    assert!(failed(&cluster, "late", "Evicted").await.contains("The node had condition: [MemoryPressure]"));
    let reasons =
        async || Vec::from_iter(cluster.items("events").await.into_iter().map(|mut event| event["reason"].take()));
    until("events", reasons, |all| {
        ["EvictionThresholdMet", "Evicted"].iter().all(|reason| all.contains(&json!(reason)))
    })
    .await;

    cluster.kill("node-1").await;
    await_pressure(&cluster, "MemoryPressure", "memory-pressure", false).await;
    assert!(is_ready(&cluster.get("pods/modest").await) && cluster.get("pods/hog").await == hog);
}

#[tokio::test]
async fn too_few_pids_and_too_large_a_reservation_show_on_the_node() {
    let mut cluster = with_kubelet_flags(&["kube-reserved=cpu=100000"]).start().await;
    let node = cluster.get(NODE).await;
    assert_eq!(node["status"]["allocatable"]["cpu"], "0");
    assert!(condition(&node, OVER_RESERVED_CONDITION)["message"].as_str().unwrap().contains("the node's cpu"));
    let mut asking = script("asking", "true");
    asking["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "1m"}});
    cluster.create("pods", &asking).await;
    failed(&cluster, "asking", "OutOfcpu").await;
    run(&cluster, "forking", "sleep 3600 & true").await;

    cluster.stop(Signal::TERM);
    cluster.start_as(with_kubelet_flags(&["eviction-hard=pid.available<1G"])).await;
    let node = await_pressure(&cluster, "PIDPressure", "pid-pressure", true).await;
    assert!(condition(&node, OVER_RESERVED_CONDITION).is_null() && amount(&node, "allocatable", "cpu") > 0);
    assert!(failed(&cluster, "forking", "Evicted").await.starts_with("The node was low on resource: pids."));
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_full_disk_costs_dead_pods_first_and_then_its_filler_and_may_grow() {
    isolated("pressure::a_full_disk_costs_dead_pods_first_and_then_its_filler_and_may_grow", async {
        let folder = tempfile::tempdir().unwrap();
        let disk = folder.path().join("nodes/node-1");
        fs::create_dir_all(&disk).unwrap();
        let mount = |options| {
            assert!(
                Command::new("mount")
                    .args(["-t", "tmpfs", "-o", options, "none"])
                    .arg(&disk)
                    .status()
                    .unwrap()
                    .success()
            )
        };
        mount("size=16m");
        let flags = ["eviction-hard=nodefs.available<25%", "eviction-pressure-transition-period=0s"];
        let mut cluster = with_kubelet_flags(&flags).start_in(folder).await;
        let sizes =
            |node: &Value| ["capacity", "allocatable"].map(|list| amount(node, list, "ephemeral-storage") >> 20);
        assert_eq!(sizes(&cluster.get(NODE).await), [16, 12]);

        let mut done = script("done", "yes $(printf %0999d 0) | head -n 6000; exit 0");
        done["spec"]["restartPolicy"] = json!("Never");
        cluster.create("pods", &done).await;
        let done = cluster.once("pods/done", "finished", |pod| pod["status"]["phase"] == "Succeeded").await;
        run(&cluster, "small", "head -c 1500000 /dev/zero >file").await;
        run(&cluster, "large", "head -c 6000000 /dev/zero >file").await;
        let remains = disk.join("pods").join(done["metadata"]["uid"].as_str().unwrap());
        until("the finished pod's log is collected", async || remains.exists(), |exists| !exists).await;
        assert!(
            is_ready(&cluster.get("pods/large").await)
                && cluster.get("pods/done").await["status"]["phase"] == "Succeeded"
        );

        fs::write(disk.join("other"), vec![1; 6_000_000]).unwrap();
        assert!(failed(&cluster, "large", "Evicted").await.contains("low on resource: ephemeral-storage"));
        let left = async || fs::read_dir(disk.join("pods")).unwrap().count();
        until("the evicted pod's files are removed", left, |pods| *pods == 1).await;
        cluster.kill("node-1").await;
        assert_eq!(sizes(&await_pressure(&cluster, "DiskPressure", "disk-pressure", false).await), [16, 12]);
        assert!(is_ready(&cluster.get("pods/small").await));

        fs::write(disk.join("other"), vec![1; 13_000_000]).unwrap();
        await_pressure(&cluster, "DiskPressure", "disk-pressure", true).await;
        mount("remount,size=32m");
        await_pressure(&cluster, "DiskPressure", "disk-pressure", false).await;
        cluster.once(NODE, "grown", |node| sizes(node) == [32, 24]).await;
        cluster.stop(Signal::TERM);
        assert!(Command::new("umount").arg(&disk).status().unwrap().success());
    })
    .await;
}
