//! What must hold of a node that is cut off, under both the `process` and the `cri` runtime.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use muster_testkit::objects::is_ready;
use muster_testkit::{Cluster, Signal, signal, until};
use serde_json::json;

use super::{AWAIT_GO, await_file, await_sleepers, ended, first, folder_of, mark, ready, script, shared};

/// Whether the shim or containerd has written down that a container ended.
fn has_recorded_an_exit(cluster: &Cluster) -> bool {
    let mut grep = Command::new("grep");
    grep.args(["-rqsE", "--include=exit.json", "--include=status", r#""Completed"|"FinishedAt":[1-9]"#]);
    grep.arg(cluster.dir().join("nodes/node-1")).status().unwrap().success()
}

/// `cut_power` ends all that runs on the node but its kubelet. It is given the containers' processes.
pub async fn a_node_that_reboots_while_cut_off_runs_its_pods_again(cluster: &Cluster, cut_power: fn(&Cluster, &[u32])) {
    let (mark, checkpoint) = (mark(cluster), cluster.dir().join("nodes/node-1/checkpoint.json"));
    let sleep = format!("exec sleep {mark}");
    let pods = [
        ("always", "Always", &*sleep),
        ("never", "Never", &sleep),
        ("finishes", "OnFailure", AWAIT_GO),
        ("deleted", "Always", &sleep),
        ("evicted", "Always", &sleep),
    ];
    let mut folders = Vec::new();
    for (name, policy, rest) in pods {
        let pod = script(cluster, name, policy, &format!("echo >>$SHARED/{name}; {rest}"));
        folders.push(folder_of(cluster, &cluster.create("pods", &pod).await));
    }
    for (name, ..) in pods {
        ready(cluster, name).await;
    }
    let read = async || fs::read_to_string(&checkpoint).unwrap_or_default();
    let with_deleted = until("five saved pods", read, |saved| saved.matches(r#""phase":"Running""#).count() == 5).await;
    assert_eq!(fs::metadata(&checkpoint).unwrap().permissions().mode() & 0o777, 0o600);
    await_sleepers(&mark, 4).await;
    cluster.delete("pods/deleted?gracePeriodSeconds=0").await;
    await_file(&folders[3], false).await;

    let store = cluster.process("store").pid;
    signal(cluster.process("node-1").pid, Signal::STOP);
    cluster.delete("pods/evicted?gracePeriodSeconds=0").await;
    signal(store, Signal::STOP);
    fs::write(shared(cluster).join("go"), "").unwrap();
    until("an exit on record", async || has_recorded_an_exit(cluster), |has| *has).await;
    // As if the power had failed before the deletion was saved.
    fs::write(&checkpoint, with_deleted).unwrap();
    cut_power(cluster, &await_sleepers(&mark, 3).await);
    await_sleepers(&mark, 0).await;
    cluster.kill("node-1").await;

    let runs = || pods.map(|(name, ..)| fs::read(shared(cluster).join(name)).unwrap().len());
    let offline = await_sleepers(&mark, 2).await;
    assert_eq!(runs(), [2, 1, 1, 1, 2]);

    signal(store, Signal::CONT);
    cluster.once("pods/always", "restarted", |pod| is_ready(pod) && first(pod)["restartCount"] == 1).await;
    let (never, finishes) = (ended(cluster, "never").await, ended(cluster, "finishes").await);
    assert_eq!(json!([never["status"]["phase"], finishes["status"]["phase"]]), json!(["Failed", "Succeeded"]));
    assert!(offline.contains(&await_sleepers(&mark, 1).await[0]));
    assert_eq!(runs(), [2, 1, 1, 1, 2]);
    until("one saved pod", read, |saved| saved.matches(r#""phase":"#).count() == 1).await;
}
