//! What only real containers have: terminals, `kubectl debug`, namespaces, seccomp and limits.

use std::fs;

use muster_testkit::Cluster;
use serde_json::json;

use crate::pods::{ended, first, log, ready, script, shared};

/// Runs a command on a terminal of 40 by 100, and gives what it showed.
fn on_terminal(cluster: &Cluster, command: &str) -> String {
    cluster.succeeds(&["script", "-qec", &format!("stty rows 40 cols 100; {command}"), "/dev/null"], "")
}

pub async fn debug_in_every_form(cluster: &mut Cluster) {
    cluster.create("pods", &script(cluster, "app", "Always", "echo secret >/note; exec sleep 3601")).await;
    let before = ready(cluster, "app").await;
    let sized = "until test \"$(stty size)\" = \"40 100\"; do sleep 0.05; done; tty";
    assert!(on_terminal(cluster, &format!("kubectl exec -it app -- timeout 60 sh -c '{sized}'")).contains("/dev/pts/"));

    // Each waits for a line, so that it is attached to before it speaks.
    let debug = |words: &[&str], text: &str| {
        let text = format!("read line; {text}; sleep 1");
        let common = ["--image=busybox:1", "--profile=general", "-qi", "--", "sh", "-c", &text];
        // The runtime detaches when the input ends.
        let held_open = r#"kubectl debug "$@" < <(echo go; exec sleep 600 2>&-)"#;
        cluster.succeeds(&[&["bash", "-c", held_open, "-"], words, &common].concat(), "")
    };
    assert_eq!(debug(&["app", "--target=main", "-c", "peek"], "cat /proc/1/root/note"), "secret\n");
    assert_eq!(cluster.succeeds(&["kubectl", "logs", "app", "-c", "peek"], ""), "secret\n");
    assert_eq!(debug(&["app", "--copy-to=copy"], "ps -o args | grep -c '^sleep 3601'"), "1\n");
    fs::write(shared(cluster).join("note"), "on the node\n").unwrap();
    assert_eq!(debug(&["node/node-1"], &format!("cat /host{}/note", shared(cluster).display())), "on the node\n");
    assert_eq!(first(&ready(cluster, "app").await), first(&before));
}

pub async fn confine(cluster: &mut Cluster) {
    let profiles = cluster.dir().join("nodes/node-1/seccomp");
    let deny = json!({"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"});
    fs::create_dir_all(&profiles).unwrap();
    fs::write(profiles.join("p.json"), json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [deny]}).to_string())
        .unwrap();
    let flags = "awk '/^(Seccomp|NoNewPrivs):/ {printf $2}' /proc/self/status";
    let quota = "cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us 2>&- | cut -d ' ' -f 1";
    let strict = json!({"seccompProfile": {"type": "RuntimeDefault"}, "allowPrivilegeEscalation": false});
    let local = json!({"seccompProfile": {"type": "Localhost", "localhostProfile": "p.json"}});
    let sysctls = json!({"sysctls": [{"name": "net.ipv4.tcp_keepalive_time", "value": "77"}]});
    let cases = [
        (flags, json!({}), json!({"securityContext": strict}), "12"),
        ("mkdir /x 2>&- || echo denied", json!({}), json!({"securityContext": local}), "denied\n"),
        ("cat /proc/sys/net/ipv4/tcp_keepalive_time", json!({"securityContext": sysctls}), json!({}), "77\n"),
        ("cat /proc/1/comm", json!({"shareProcessNamespace": true}), json!({}), "muster\n"),
        ("pidof containerd | wc -w", json!({"hostPID": true, "hostIPC": true}), json!({}), "1\n"),
        (quota, json!({}), json!({"resources": {"limits": {"cpu": "250m"}}}), "25000\n"),
        ("echo bye >/end", json!({"securityContext": {"runAsUser": 5}}), json!({"terminationMessagePath": "/end"}), ""),
    ];
    for (number, (text, spec, container, _)) in cases.iter().enumerate() {
        let mut pod = script(cluster, &format!("p{number}"), "Never", text);
        pod["spec"].as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
        pod["spec"]["containers"][0].as_object_mut().unwrap().extend(container.as_object().unwrap().clone());
        cluster.create("pods", &pod).await;
    }
    for (number, (text, .., expected)) in cases.iter().enumerate() {
        ended(cluster, &format!("p{number}")).await;
        assert_eq!(log(cluster, &format!("p{number}")).await.trim_end(), expected.trim_end(), "{text}");
    }
    assert_eq!(first(&cluster.get("pods/p6").await)["state"]["terminated"]["message"], "bye\n");
}
