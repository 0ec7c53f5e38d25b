//! The API through Muster's own client, and through stock tools and libraries.

#![cfg(test)]

mod clients {
    mod connect;
    mod limits;
    mod tools;
    mod watcher;
    mod wire;
}
mod support;

use muster_testkit::objects::name;
use muster_testkit::until;

const HELLO: &str = include_str!("../examples/hello.yaml");

async fn applies_gets_scales_reads_logs_and_deletes(client: &str) {
    let cluster = support::cluster().nodes(1).start().await;
    let run = |words: &str, input: &str| {
        cluster.succeeds(&[client].into_iter().chain(words.split(' ')).collect::<Vec<_>>(), input)
    };
    let labelled = HELLO.replace("  name: web\nspec", "  name: web\n  labels: {tier: front, app: web}\nspec");
    assert_eq!(run("apply -f -", &labelled), "replicationcontroller/web created\n");
    assert_eq!(run("apply -f -", &labelled), "replicationcontroller/web unchanged\n");
    assert_eq!(run("apply -f -", &labelled.replace("tier: front, ", "")), "replicationcontroller/web configured\n");
    let web = cluster.once("replicationcontrollers/web", "ready", |web| web["status"]["readyReplicas"] == 3).await;
    assert!(web["metadata"]["labels"]["tier"].is_null());
    let table = run("get rc", "");
    assert!(table.split_whitespace().take(9).eq("NAME DESIRED CURRENT READY AGE web 3 3 3".split(' ')), "{table}");
    assert_eq!(run("get pods -o wide", "").matches("node-1").count(), 3);

    run("scale rc web --replicas=1", "");
    let pod = cluster.ready_pods("web", 1).await.remove(0);
    let address = pod["status"]["podIP"].as_str().unwrap();
    until("the start line", async || run(&format!("logs {}", name(&pod)), ""), |log| log.contains(address)).await;

    for (wrong, field) in
        [(HELLO.replace("replicas: 3", "replicas: -3"), "spec.replicas"), (HELLO.replace("ports:", "prots:"), "prots")]
    {
        let said = cluster.fails(&[client, "apply", "-f", "-"], &wrong);
        assert!(said.contains(field), "{said}");
    }
    assert_eq!(cluster.get("replicationcontrollers/web").await["spec"]["replicas"], 1);

    assert!(run("delete -f -", HELLO).contains("deleted"));
    until("no pod", async || cluster.items("pods").await, Vec::is_empty).await;
    assert!(cluster.fails(&[client, "get", "rc", "web"], "").contains("not found"));
}

#[tokio::test]
async fn muster_does_the_everyday_commands() {
    applies_gets_scales_reads_logs_and_deletes("muster").await;
}

#[tokio::test]
#[ignore = "needs kubectl"]
async fn kubectl_does_the_everyday_commands() {
    applies_gets_scales_reads_logs_and_deletes("kubectl").await;
}

#[tokio::test]
async fn bench_runs_each_part_and_deletes_only_its_own_namespace() {
    let cluster = support::cluster().simulated(2).start().await;
    let shown = cluster.succeeds(&["muster", "bench", "--steps=3", "--pods=120", "--churn-for=2s", "-ojson"], "");
    let figures: serde_json::Value = serde_json::from_str(&shown).unwrap();
    assert_eq!(figures["oneMoreReplica"]["samples"], 3);
    let churn = &figures["churn"];
    for figure in [&figures["podsReadyPerSecond"], &churn["podsDeletedPerSecond"], &churn["write"]["p99Ms"]] {
        assert!(figure.as_f64().unwrap() > 0.0, "{shown}");
    }
    assert!(cluster.fails(&["muster", "bench", "-n", "default"], "").contains("already exists"));
    // Two nodes hold 220 pods.
    let stalled = cluster.fails(&["muster", "bench", "--steps=0", "--pods=230", "--timeout=1s"], "");
    assert!(stalled.contains("no further pod became Ready"), "{stalled}");
    until("only the four namespaces", async || cluster.items("/api/v1/namespaces").await, |all| all.len() == 4).await;
}
