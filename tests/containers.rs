//! Kubelets with real containers. Each test runs in namespaces of its own, with a containerd for each node.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod pods;
mod support;

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use muster_testkit::objects::{self, is_ready};
use muster_testkit::{Cluster, Signal, is_alive, isolated, signal, until};
use serde_json::{Value, json};

use self::pods::{ended, first, log, ready, script, waiting};

/// Packs a static busybox as the image `busybox:1`.
const PACK_BUSYBOX: &str = r#"set -e
    mkdir -p root/bin
    cp /bin/busybox root/bin/
    for applet in $(/bin/busybox --list); do test -e "root/bin/$applet" || ln -s busybox "root/bin/$applet"; done
    tar -cf layer.tar -C root .
    layer=$(sha256sum layer.tar | cut -d ' ' -f 1)
    architecture=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
    printf '{"architecture": "%s", "os": "linux", "config": {"Env": ["PATH=/bin"]}, ' "$architecture" >config.json
    printf '"rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}' "$layer" >>config.json
    echo '[{"Config": "config.json", "RepoTags": ["docker.io/library/busybox:1"], "Layers": ["layer.tar"]}]' >manifest.json
    tar -cf busybox.tar layer.tar config.json manifest.json"#;

async fn on_nodes(nodes: usize, test: &str, body: impl AsyncFnOnce(&mut Cluster)) {
    let with_cluster = async {
        let folder = tempfile::tempdir().unwrap();
        assert!(Command::new("sh").args(["-c", PACK_BUSYBOX]).current_dir(&folder).status().unwrap().success());
        let archive = format!("--image-archive={}", folder.path().join("busybox.tar").display());
        body(&mut support::cluster().nodes(nodes).runtime("cri").flags([archive]).start().await).await;
    };
    isolated(test, with_cluster).await;
}

/// Declares tests, each with its number of nodes. Isolation needs a test's name, to run it again.
macro_rules! container_tests {
    ($($name:ident($nodes:literal) => $body:expr;)*) => {$(
        #[tokio::test]
        #[ignore = "needs root, containerd, the CNI plugins, iptables and a static busybox"]
        async fn $name() {
            on_nodes($nodes, stringify!($name), async |cluster| $body(cluster).await).await;
        }
    )*};
}

container_tests! {
    the_example_serves_from_an_address_for_each_pod(3) => pods::the_example_serves_from_an_address_for_each_pod;
    exits_decide_the_phase_and_crashes_restart(1) => pods::exits_decide_the_phase_and_crashes_restart;
    a_log_is_followed_to_its_end_and_rotated(1) => pods::a_log_is_followed_to_its_end_and_rotated;
    deletion_sends_sigterm_and_then_ends_every_process(1) => pods::deletion_sends_sigterm_and_then_ends_every_process;
    a_new_kubelet_adopts_pods_and_learns_what_it_missed(1) => pods::a_new_kubelet_adopts_pods_and_learns_what_it_missed;
    a_stopped_cluster_leaves_nothing_on_the_machine_and_starts_its_pods_again(1) => stop_and_start;
    containers_outlive_their_containerd_and_a_dead_sandbox_is_replaced(1) => kill_containerd_and_sandbox;
    volumes_limits_ports_and_security_contexts_are_honoured(1) => use_what_a_pod_may_ask_for;
    a_missing_image_or_a_stuck_pull_delays_no_other_pod(1) => ask_for_missing_images;
}

fn containerd(cluster: &Cluster) -> u32 {
    cluster.processes().into_iter().find(|each| each.service == "containerd").unwrap().pid
}

async fn stop_and_start(cluster: &mut Cluster) {
    let mut pod = objects::pod("with-mount");
    pod["spec"]["volumes"] = json!([{"name": "memory", "emptyDir": {"medium": "Memory"}}]);
    cluster.create("pods", &pod).await;
    ready(cluster, "with-mount").await;
    let runtime = containerd(cluster);
    let traces = |cluster: &Cluster| {
        let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
        let has_bridge = fs::read_to_string("/proc/net/dev").unwrap().contains("muster");
        [
            mounts.contains(cluster.dir().to_str().unwrap()),
            mounts.contains("/run/muster"),
            has_bridge,
            is_alive(runtime),
        ]
    };
    assert_eq!(traces(cluster), [true; 4]);
    pods::pods_stop_with_the_cluster_and_start_with_it_again(cluster, |cluster| {
        assert_eq!(traces(cluster), [false; 4])
    })
    .await;
}

async fn kill_containerd_and_sandbox(cluster: &mut Cluster) {
    let mark = pods::mark(cluster);
    cluster.create("pods", &script(cluster, "app", "Always", &format!("exec sleep {mark}"))).await;
    let (before, processes, old) =
        (ready(cluster, "app").await, pods::await_sleepers(&mark, 1).await, containerd(cluster));
    signal(old, Signal::KILL);
    until("a new containerd", async || containerd(cluster), |new| *new != old).await;
    cluster.create("pods", &script(cluster, "later", "Never", "true")).await;
    assert_eq!(ended(cluster, "later").await["status"]["phase"], "Succeeded");
    assert_eq!((first(&ready(cluster, "app").await), pods::sleepers(&mark)), (first(&before), processes));

    let entries = fs::read_dir("/proc").unwrap().flatten();
    let mut sandboxes = entries
        .filter(|entry| fs::read(entry.path().join("cmdline")).is_ok_and(|line| line == b"/bin/muster\0pause\0"));
    signal(sandboxes.next().unwrap().file_name().to_str().unwrap().parse().unwrap(), Signal::KILL);
    let after = cluster.once("pods/app", "restarted", |pod| is_ready(pod) && first(pod)["restartCount"] == 1).await;
    assert_ne!(after["status"]["podIP"], before["status"]["podIP"]);
}

async fn use_what_a_pod_may_ask_for(cluster: &mut Cluster) {
    let mounts = json!([{"name": "scratch", "mountPath": "/data"}]);
    let look =
        "cat /data/note; hostname; id -u; stat -c %g /data/note; stat -fc %T /data; touch /x 2>&- || echo read-only";
    let mut confined = script(cluster, "confined", "Never", look);
    let spec = &mut confined["spec"];
    spec["hostname"] = json!("other");
    spec["securityContext"] = json!({"runAsUser": 1000, "fsGroup": 3000});
    spec["volumes"] = json!([{"name": "scratch", "emptyDir": {"medium": "Memory"}}]);
    let note = ["sh", "-c", "echo from init >/data/note"];
    spec["initContainers"] = json!([{"name": "init", "image": "busybox:1", "command": note, "volumeMounts": mounts}]);
    spec["containers"][0]["volumeMounts"] = mounts;
    spec["containers"][0]["securityContext"] = json!({"readOnlyRootFilesystem": true});
    let mut hog = script(cluster, "hog", "Never", "exec dd if=/dev/zero of=/dev/null bs=200M count=1");
    hog["spec"]["containers"][0]["resources"] = json!({"limits": {"memory": "32Mi"}});
    let mut server = objects::pod("server");
    let ports = json!([{"containerPort": 8080, "hostPort": 18080}]);
    server["spec"]["containers"] =
        json!([{"name": "web", "image": "muster.local/builtin:1", "args": ["hello"], "ports": ports}]);
    for pod in [confined, hog, server] {
        cluster.create("pods", &pod).await;
    }

    ended(cluster, "confined").await;
    assert_eq!(log(cluster, "confined").await, "from init\nother\n1000\n3000\ntmpfs\nread-only\n");
    assert_eq!(first(&ended(cluster, "hog").await)["state"]["terminated"]["exitCode"], 137);
    assert_eq!(pods::fetch(&ready(cluster, "server").await["status"]["hostIP"], 18080).await, "Hello from server\n");
}

async fn ask_for_missing_images(cluster: &mut Cluster) {
    let pod = |name, image: &str, policy| {
        let mut pod = objects::pod(name);
        pod["spec"]["containers"][0]["image"] = json!(image);
        pod["spec"]["containers"][0]["imagePullPolicy"] = Value::from(policy);
        pod
    };
    let image_at = |registry: &TcpListener| format!("{}/app:1", registry.local_addr().unwrap());
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let refused = image_at(&TcpListener::bind("127.0.0.1:0").unwrap());
    cluster.create("pods", &pod("stuck", &image_at(&silent), "Always")).await;
    cluster.create("pods", &pod("refused", &refused, "IfNotPresent")).await;
    cluster.create("pods", &pod("never", &refused, "Never")).await;
    assert!(waiting(cluster, "never", "ErrImageNeverPull").await.contains(&refused));
    assert!(waiting(cluster, "refused", "ImagePullBackOff").await.contains("connection refused"));

    let mut mended = cluster.get("pods/refused").await["spec"]["containers"].clone();
    mended[0]["image"] = json!("busybox:1");
    cluster.patch("pods/refused", &json!({"spec": {"containers": mended}})).await;
    ready(cluster, "refused").await;
    cluster.delete("pods/stuck").await;
    until("the stuck pod to go", async || cluster.items("pods").await, |pods| pods.len() == 2).await;
}
