//! Hooks, deadlines, gates and ephemeral containers, under both the `process` and the `cri` runtime.

use std::fs;

use muster_testkit::objects::{condition, is_ready};
use muster_testkit::{Cluster, until};
use serde_json::{Value, json};

use super::probes::await_event;
use super::{AWAIT_GO, await_file, ended, first, ready, script, shared};

const NOTE_SIGTERM: &str = "trap 'echo TERM-$NAME >>$SHARED/log; exit 0' TERM; touch $SHARED/$NAME; sleep 3600 & wait";

fn command(text: &str) -> Value {
    json!({"exec": {"command": ["sh", "-c", text]}})
}

/// A copy of the pod's first container, which knows its name.
fn named(pod: &Value, name: &str, fields: Value) -> Value {
    let mut container = pod["spec"]["containers"][0].clone();
    container["name"] = json!(name);
    container["env"].as_array_mut().unwrap().push(json!({"name": "NAME", "value": name}));
    container.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    container
}

pub async fn hooks_frame_a_containers_life_and_sidecars_stop_last(cluster: &Cluster) {
    let file = |name| shared(cluster).join(name);
    let mut pod = script(cluster, "app", "Always", NOTE_SIGTERM);
    // The main container's hook ends only if the sidecar's runs beside it.
    let pre_stop = "until grep -q side $SHARED/log; do sleep 0.05; done; echo preStop >>$SHARED/log";
    let post_start = format!("{AWAIT_GO}; echo postStart >>$SHARED/log");
    let hooks = json!({"lifecycle": {"postStart": command(&post_start), "preStop": command(pre_stop)}});
    let side = json!({"restartPolicy": "Always", "lifecycle": {"preStop": command("echo side >>$SHARED/log")}});
    let last = json!({"restartPolicy": "Always", "lifecycle": {"preStop": {"sleep": {"seconds": 0}}}});
    pod["spec"]["initContainers"] = json!([named(&pod, "one", side), named(&pod, "two", last)]);
    pod["spec"]["containers"] = json!([named(&pod, "main", hooks)]);
    pod["spec"]["terminationGracePeriodSeconds"] = json!(3600);
    cluster.create("pods", &pod).await;

    let mut broken = script(cluster, "broken", "Never", "exec sleep 3600");
    broken["spec"]["containers"][0]["lifecycle"] =
        json!({"postStart": command("echo no way; exit 3"), "preStop": command("sleep 3600")});
    cluster.create("pods", &broken).await;
    let mut web = script(cluster, "web", "Always", "");
    let get = json!({"httpGet": {"port": 8080}});
    web["spec"]["containers"] = json!([{
        "name": "web", "image": "muster.local/builtin:1", "command": ["muster", "hello", "--listen=$(IP):8080"],
        "env": [{"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "lifecycle": {"postStart": get, "preStop": {"httpGet": {"port": "absent"}}},
    }]);
    cluster.create("pods", &web).await;

    let held = cluster.once("pods/app", "in its hook", |pod| first(pod)["containerID"].is_string()).await;
    assert!(held["status"]["phase"] == "Pending" && first(&held)["state"]["waiting"].is_object(), "{held}");
    fs::write(file("go"), "").unwrap();
    ready(cluster, "app").await;
    for name in ["one", "two", "main"] {
        await_file(&file(name), true).await;
    }
    cluster.kill("node-1").await;
    cluster.delete("pods/app").await;
    let log = async || fs::read_to_string(file("log")).unwrap();
    let log = until("the last sidecar's end", log, |log| log.contains("TERM-one")).await;
    assert_eq!(log, "postStart\nside\npreStop\nTERM-main\nTERM-two\nTERM-one\n");

    assert_eq!(ended(cluster, "broken").await["status"]["phase"], "Failed");
    await_event(cluster, "PostStartHook failed: the command exited with 3: no way").await;
    ready(cluster, "web").await;
    cluster.delete("pods/web").await;
    await_event(cluster, "PreStopHook failed: the container has no port named").await;
}

pub async fn deadlines_gates_last_words_and_sysctls_show_in_the_status(cluster: &Cluster) {
    let mut late = script(cluster, "late", "Always", "trap 'exit 0' TERM; sleep 3600 & wait");
    late["spec"]["activeDeadlineSeconds"] = json!(1);
    let mut gated = script(cluster, "gated", "Always", "exec sleep 3600");
    gated["spec"]["readinessGates"] = json!([{"conditionType": "example.com/gate"}]);
    let mut talker = script(cluster, "talker", "Never", "echo last words; exit 1");
    talker["spec"]["containers"][0]["terminationMessagePolicy"] = json!("FallbackToLogsOnError");
    let mut tuner = script(cluster, "tuner", "Always", "true");
    tuner["spec"]["securityContext"] = json!({"sysctls": [{"name": "kernel.msgmax", "value": "4096"}]});
    for pod in [late, gated, talker, tuner] {
        cluster.create("pods", &pod).await;
    }
    for (pod, reason) in [("late", "DeadlineExceeded"), ("tuner", "SysctlForbidden")] {
        let status = &ended(cluster, pod).await["status"];
        assert_eq!(json!([status["phase"], status["reason"]]), json!(["Failed", reason]));
    }
    assert_eq!(first(&ended(cluster, "talker").await)["state"]["terminated"]["message"], "last words\n");

    let is_gated = |pod: &Value| condition(pod, "Ready")["reason"] == "ReadinessGatesNotReady";
    let mut conditions = cluster.once("pods/gated", "gated", is_gated).await["status"]["conditions"].take();
    conditions.as_array_mut().unwrap().push(json!({"type": "example.com/gate", "status": "True"}));
    cluster.patch("pods/gated/status", &json!({"status": {"conditions": conditions}})).await;
    let pod = ready(cluster, "gated").await;

    // One that cannot be honoured holds up nothing else.
    let refused = json!({"securityContext": {"seLinuxOptions": {"type": "spc_t"}}});
    let added = [named(&pod, "refused", refused), named(&pod, "debug", json!({"command": ["sh", "-c", "exit 4"]}))];
    cluster.patch("pods/gated/ephemeralcontainers", &json!({"spec": {"ephemeralContainers": added}})).await;
    let state = |pod: &Value, index: usize| pod["status"]["ephemeralContainerStatuses"][index]["state"].clone();
    let pod = cluster.once("pods/gated", "debugged", |pod| state(pod, 1)["terminated"]["exitCode"] == 4).await;
    let why = state(&pod, 0)["waiting"]["message"].to_string();
    assert!(is_ready(&pod) && why.contains("ephemeralContainers[refused].securityContext.seLinuxOptions"), "{pod}");
}
