//! What must hold of probes under both the `process` and the `cri` runtime.

use std::fs;

use muster_testkit::objects::{self, is_ready};
use muster_testkit::{Cluster, until};
use serde_json::{Value, json};

use super::{first, ready, script, shared};

fn command(text: &str, failures: u32) -> Value {
    json!({"exec": {"command": ["sh", "-c", text]}, "periodSeconds": 1, "timeoutSeconds": 30, "failureThreshold": failures})
}

pub async fn await_event(cluster: &Cluster, text: &str) {
    let says_it = |event: &Value| event["message"].as_str().unwrap().contains(text);
    until(text, async || cluster.items("events").await, |events| events.iter().any(says_it)).await;
}

pub async fn probes_start_ready_and_restart_a_container(cluster: &Cluster) {
    let file = |name| shared(cluster).join(name);
    // It ends well on SIGTERM, which must not count as success.
    let mut pod = script(cluster, "app", "OnFailure", "trap 'rm $SHARED/sick; exit 0' TERM; sleep 3600 & wait");
    let container = &mut pod["spec"]["containers"][0];
    container["startupProbe"] = command("test -e $(SHARED)/up || ! echo not up", 1000);
    container["readinessProbe"] = command("test -e $SHARED/ready", 1);
    container["livenessProbe"] = command("test -e $SHARED/up -a ! -e $SHARED/sick", 1);
    cluster.create("pods", &pod).await;
    await_event(cluster, "Startup probe failed: not up").await;
    let state = |pod: &Value| json!([first(pod)["started"], is_ready(pod), first(pod)["restartCount"]]);
    assert_eq!(state(&cluster.get("pods/app").await), json!([false, false, 0]));

    for (name, expected) in
        [("up", json!([true, false, 0])), ("ready", json!([true, true, 0])), ("sick", json!([true, true, 1]))]
    {
        fs::write(file(name), "").unwrap();
        cluster.once("pods/app", name, |pod| state(pod) == expected).await;
    }
    await_event(cluster, "Container main failed liveness probe, will be restarted").await;
    fs::remove_file(file("ready")).unwrap();
    cluster.once("pods/app", "unready", |pod| state(pod) == json!([true, false, 1])).await;
}

pub async fn network_probes_reach_the_pod_and_a_slow_command_fails(cluster: &Cluster) {
    let probes = [
        ("http", json!({"httpGet": {"port": "web"}})),
        ("tcp", json!({"tcpSocket": {"port": 8080}})),
        ("closed", json!({"tcpSocket": {"port": 8081}})),
        ("unnamed", json!({"tcpSocket": {"port": "other"}})),
    ];
    for (name, mut probe) in probes {
        probe["periodSeconds"] = json!(1);
        let mut pod = objects::pod(name);
        pod["spec"]["containers"] = json!([{
            "name": "web", "image": "muster.local/builtin:1", "command": ["muster", "hello", "--listen=$(IP):8080"],
            "env": [{"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
            "ports": [{"name": "web", "containerPort": 8080}], "readinessProbe": probe,
        }]);
        cluster.create("pods", &pod).await;
    }
    let mut slow = objects::pod("slow");
    slow["spec"]["containers"][0]["readinessProbe"] =
        json!({"exec": {"command": ["sleep", "3600"]}, "periodSeconds": 1});
    cluster.create("pods", &slow).await;
    ready(cluster, "http").await;
    ready(cluster, "tcp").await;
    for (pod, complaint) in
        [("closed", ":8081: Connection refused"), ("unnamed", "no port named"), ("slow", "timed out")]
    {
        await_event(cluster, complaint).await;
        assert!(!is_ready(&cluster.get(&format!("pods/{pod}")).await));
    }
}

pub async fn a_new_kubelet_drops_no_readiness(cluster: &Cluster) {
    let mut pod = script(cluster, "app", "Always", "exec sleep 3600");
    let container = &mut pod["spec"]["containers"][0];
    // Each passes once, so only what was stored can keep the pod ready.
    container["startupProbe"] = command("mkdir $SHARED/started", 1000);
    container["readinessProbe"] = command("echo >>$SHARED/asked; mkdir $SHARED/ready", 1000);
    cluster.create("pods", &pod).await;
    let before = ready(cluster, "app").await;
    cluster.kill("node-1").await;
    let asked = async || fs::read(shared(cluster).join("asked")).unwrap().len();
    let so_far = asked().await;
    until("probes by the new kubelet", asked, |now| *now >= so_far + 2).await;
    assert_eq!(first(&cluster.get("pods/app").await), first(&before));
}
