//! What pods take from the store, under both the `process` and the `cri` runtime.

use std::fs;

use muster_testkit::objects::is_ready;
use muster_testkit::{Cluster, Signal, signal, until};
use serde_json::{Value, json};

use super::{await_sleepers, ended, first, log, mark, ready, script, shared, waiting};

pub async fn config_map(cluster: &Cluster, name: &str, data: Value) {
    let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data});
    cluster.create("configmaps", &object).await;
}

pub async fn secret(cluster: &Cluster, name: &str, data: Value) {
    let object = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data});
    cluster.create("secrets", &object).await;
}

pub async fn await_event(cluster: &Cluster, reason: &str, words: &str) {
    let tells = |event: &Value| event["reason"] == reason && event["message"].as_str().unwrap().contains(words);
    until(&format!("{reason}: {words}"), async || cluster.items("events").await, |all| all.iter().any(tells)).await;
}

pub async fn variables_come_from_every_source_once_it_exists(cluster: &Cluster) {
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "my-db"}, "spec": {"ports": [{"port": 80}]}});
    let address = cluster.create("services", &service).await["spec"]["clusterIP"].clone();
    let show = "echo $COLOUR $DB_PASSWORD $(LATE) $MY_DB_SERVICE_HOST $KUBERNETES_PORT";
    let mut pod = script(cluster, "app", "Never", show);
    let container = &mut pod["spec"]["containers"][0];
    container["envFrom"] =
        json!([{"configMapRef": {"name": "settings"}}, {"prefix": "DB_", "secretRef": {"name": "login"}}]);
    container["env"] = json!([{"name": "LATE", "valueFrom": {"secretKeyRef": {"name": "login", "key": "late"}}}]);
    cluster.create("pods", &pod).await;

    let waits_with = async |message: &str| {
        cluster.once("pods/app", message, |pod| first(pod)["state"]["waiting"]["message"] == message).await;
        waiting(cluster, "app", "CreateContainerConfigError").await;
        await_event(cluster, "Failed", message).await;
    };
    waits_with(r#"configmap "settings" not found"#).await;
    secret(cluster, "login", json!({"PASSWORD": "hush"})).await;
    config_map(cluster, "settings", json!({"COLOUR": "blue"})).await;
    waits_with("couldn't find key late in Secret default/login").await;
    cluster.patch("secrets/login", &json!({"stringData": {"late": "here"}})).await;
    ended(cluster, "app").await;
    assert_eq!(
        log(cluster, "app").await,
        format!("blue hush here {} tcp://10.96.0.1:443\n", address.as_str().unwrap())
    );
}

pub async fn without_the_store_only_containers_with_secrets_wait(cluster: &Cluster) {
    config_map(cluster, "settings", json!({"WORD": "saved-word"})).await;
    secret(cluster, "login", json!({"WORD": "hush"})).await;
    let (mark, pods) = (mark(cluster), [("plain", "configMapRef", "settings"), ("private", "secretRef", "login")]);
    for (name, source, object) in pods {
        let words = format!("echo $WORD $KUBERNETES_SERVICE_PORT >>$SHARED/{name}; exec sleep {mark}");
        let mut pod = script(cluster, name, "Always", &words);
        pod["spec"]["containers"][0]["envFrom"] = json!([{source: {"name": object}}]);
        cluster.create("pods", &pod).await;
    }
    let saved = |file| fs::read_to_string(cluster.dir().join("nodes/node-1").join(file)).unwrap_or_default();
    let is_complete = |pods: &String| pods.matches(r#""phase":"Running""#).count() == 2;
    until("the saved pods", async || saved("checkpoint.json"), is_complete).await;
    let supplies = until("the saved ConfigMap", async || saved("supplies.json"), |it| it.contains("saved-word")).await;
    assert!(!["login", "hush", "aHVzaA", "token"].iter().any(|it| supplies.contains(it)), "{supplies}");

    let (store, containers) = (cluster.process("store").pid, await_sleepers(&mark, 2).await);
    signal(cluster.process("node-1").pid, Signal::STOP);
    signal(store, Signal::STOP);
    containers.into_iter().for_each(|pid| signal(pid, Signal::KILL));
    await_sleepers(&mark, 0).await;
    cluster.kill("node-1").await;
    await_sleepers(&mark, 1).await;
    let runs = || pods.map(|(name, ..)| fs::read_to_string(shared(cluster).join(name)).unwrap());
    assert_eq!(runs(), ["saved-word 443\n".repeat(2), "hush 443\n".into()]);

    signal(store, Signal::CONT);
    cluster.once("pods/private", "restarted", |pod| is_ready(pod) && first(pod)["restartCount"] == 1).await;
    ready(cluster, "plain").await;
    await_sleepers(&mark, 2).await;
    assert_eq!(runs(), ["saved-word 443\n".repeat(2), "hush 443\n".repeat(2)]);
}
