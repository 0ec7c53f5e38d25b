//! Kubelets with real containers. Each test runs in namespaces of its own, with a containerd for each node.

#![cfg(test)]

#[path = "pods/confinement.rs"]
mod confinement;
mod pods;
mod support;

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Command, Stdio};

use muster_objects::well_known::KUBELET_ADDRESS_ANNOTATION;
use muster_proto::v1::ProbeRequest;
use muster_proto::v1::node_info_service_client::NodeInfoServiceClient;
use muster_rpc::{Authority, Identity, Service};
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
        body(
            &mut support::cluster()
                .nodes(nodes)
                .runtime("cri")
                .flags([&*archive, pods::pulls::MIRROR_FLAG, pods::usage::QUICK_CHECKS])
                .start()
                .await,
        )
        .await;
    };
    isolated(test, with_cluster).await;
}

/// Declares tests, each with its number of nodes. Isolation needs a test's name, to run it again.
macro_rules! container_tests {
    ($($name:ident($nodes:literal) => $body:expr;)*) => {$(
        #[tokio::test]
        #[ignore = "needs root, containerd, the CNI plugins, iptables, kubectl, docker-registry and a static busybox"]
        async fn $name() {
            on_nodes($nodes, stringify!($name), async |cluster| $body(cluster).await).await;
        }
    )*};
}

container_tests! {
    the_example_serves_from_an_address_for_each_pod(3) => pods::the_example_serves_from_an_address_for_each_pod;
    exits_decide_the_phase_and_crashes_restart(1) => pods::exits_decide_the_phase_and_crashes_restart;
    a_log_is_followed_to_its_end_and_rotated(1) => pods::a_log_is_followed_to_its_end_and_rotated;
    use_is_measured_and_a_storage_limit_evicts(1) => pods::usage::use_is_measured_and_a_storage_limit_evicts;
    devices_reach_containers_and_outlast_a_kubelet(1) => use_devices;
    a_full_volume_evicts_and_a_kill_for_memory_is_an_event(1) => go_over_limits;
    deletion_sends_sigterm_and_then_ends_every_process(1) => pods::deletion_sends_sigterm_and_then_ends_every_process;
    a_new_kubelet_adopts_pods_and_learns_what_it_missed(1) => pods::a_new_kubelet_adopts_pods_and_learns_what_it_missed;
    a_stopped_cluster_leaves_nothing_on_the_machine_and_starts_its_pods_again(1) => stop_and_start;
    containers_outlive_their_containerd_and_a_dead_sandbox_is_replaced(1) => kill_containerd_and_sandbox;
    a_node_that_reboots_while_cut_off_runs_its_pods_again(1) => reboot;
    a_hung_containerd_makes_its_node_not_ready_and_restarts_nothing(1) => hang_containerd;
    volumes_limits_ports_and_security_contexts_are_honoured(1) => use_what_a_pod_may_ask_for;
    variables_come_from_every_source_once_it_exists(1) => pods::supplies::variables_come_from_every_source_once_it_exists;
    without_the_store_only_containers_with_secrets_wait(1) => pods::supplies::without_the_store_only_containers_with_secrets_wait;
    files_follow_their_sources(1) => pods::volumes::files_follow_their_sources;
    a_pod_reaches_the_api_with_its_token(1) => pods::volumes::a_pod_reaches_the_api_with_its_token;
    a_sub_path_stays_in_its_volume(1) => pods::volumes::a_sub_path_stays_in_its_volume;
    a_claim_outlives_its_pods_and_takes_its_folder_along(1) => pods::volumes::a_claim_outlives_its_pods_and_takes_its_folder_along;
    images_are_pulled_with_secrets_and_through_mirrors(1) => pods::pulls::images_are_pulled_with_secrets_and_through_mirrors;
    a_missing_image_or_a_stuck_pull_delays_no_other_pod(1) => ask_for_missing_images;
    probes_start_ready_and_restart_a_container(1) => pods::probes::probes_start_ready_and_restart_a_container;
    network_probes_reach_the_pod_and_a_slow_command_fails(1) => pods::probes::network_probes_reach_the_pod_and_a_slow_command_fails;
    a_new_kubelet_drops_no_readiness(1) => pods::probes::a_new_kubelet_drops_no_readiness;
    hooks_frame_a_containers_life_and_sidecars_stop_last(1) => pods::lifecycle::hooks_frame_a_containers_life_and_sidecars_stop_last;
    deadlines_gates_last_words_and_sysctls_show_in_the_status(1) => pods::lifecycle::deadlines_gates_last_words_and_sysctls_show_in_the_status;
    kubectl_debugs_a_pod_its_copy_and_its_node(1) => confinement::debug_in_every_form;
    seccomp_sysctls_namespaces_and_cpu_limits_reach_the_container(1) => confinement::confine;
    kubectl_executes_attaches_copies_and_forwards(1) => look_inside;
    a_pod_gets_its_names_name_servers_and_route(1) => read_network_settings;
    a_kubelet_takes_its_range_from_its_node_and_images_from_a_folder(0) => run_a_kubelet_by_hand;
}

fn containerd(cluster: &Cluster) -> u32 {
    cluster.processes().into_iter().find(|each| each.service == "containerd").unwrap().pid
}

async fn use_devices(cluster: &Cluster) {
    pods::devices::devices_reach_containers_and_outlast_a_kubelet(cluster, "/dev/widget").await;
}

async fn go_over_limits(cluster: &Cluster) {
    let mut filler = script(cluster, "filler", "Always", "head -c 2000000 /dev/urandom >/data/file; exec sleep 3600");
    filler["spec"]["volumes"] = json!([{"name": "data", "emptyDir": {"sizeLimit": "1Mi"}}]);
    filler["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    cluster.create("pods", &filler).await;
    let mut hog = script(cluster, "hog", "OnFailure", "exec dd if=/dev/zero of=/dev/null bs=64M count=1");
    hog["spec"]["containers"][0]["resources"] = json!({"limits": {"memory": "32Mi"}});
    cluster.create("pods", &hog).await;
    let status = ended(cluster, "filler").await["status"].take();
    assert_eq!(
        [&status["reason"], &status["message"]],
        ["Evicted", "Usage of EmptyDir volume \"data\" exceeds the limit \"1Mi\". "]
    );
    let tells = |event: &Value| event["reason"] == "OOMKilled" && event["involvedObject"]["name"] == "hog";
    until("an event", async || cluster.items("events").await, |events| events.iter().any(tells)).await;
}

async fn stop_and_start(cluster: &mut Cluster) {
    let mut pod = objects::pod("with-mount");
    pod["spec"]["volumes"] = json!([{"name": "memory", "emptyDir": {"medium": "Memory"}}]);
    pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "memory", "mountPath": "/data", "subPath": "part"}]);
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

async fn reboot(cluster: &mut Cluster) {
    pods::faults::a_node_that_reboots_while_cut_off_runs_its_pods_again(cluster, |cluster, containers| {
        signal(containerd(cluster), Signal::KILL);
        // The test's PID namespace holds no other node.
        let running = |words: &str| {
            let has_words =
                |pid: &u32| fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.contains(words));
            let entries = fs::read_dir("/proc").unwrap().flatten();
            Vec::from_iter(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(has_words))
        };
        for pid in [running("containerd-shim"), running("muster\0pause"), containers.into()].concat() {
            // A sandbox takes its containers with it.
            let _ =
                rustix::process::kill_process(rustix::process::Pid::from_raw(pid.cast_signed()).unwrap(), Signal::KILL);
        }
        let state = fs::read_dir("/run/muster").unwrap().next().unwrap().unwrap().path();
        fs::write(state.join("started"), "an earlier boot").unwrap();
    })
    .await;
}

async fn hang_containerd(cluster: &mut Cluster) {
    let (mark, node) = (pods::mark(cluster), "/api/v1/nodes/node-1");
    let mut pod = script(cluster, "app", "Always", &format!("exec sleep {mark}"));
    pod["spec"]["containers"][0]["livenessProbe"] =
        json!({"exec": {"command": ["true"]}, "periodSeconds": 1, "timeoutSeconds": 5, "failureThreshold": 2});
    cluster.create("pods", &pod).await;
    let (before, processes) = (ready(cluster, "app").await, pods::await_sleepers(&mark, 1).await);
    let daemons = || (containerd(cluster), cluster.process("node-1").pid);
    let (runtime, kubelet) = daemons();

    signal(runtime, Signal::STOP);
    let mut later = script(cluster, "later", "Never", "true");
    later["spec"]["nodeName"] = json!("node-1");
    cluster.create("pods", &later).await;
    let sick = cluster.once(node, "not Ready", |node| objects::condition(node, "Ready")["status"] == "False").await;
    let why = "container runtime is down: the container runtime did not answer";
    assert!(objects::condition(&sick, "Ready")["message"].as_str().unwrap().contains(why), "{sick}");
    let channel = cluster.channel(&Service::NodeController.identity(), &Identity::node("node-1"));
    let answer = NodeInfoServiceClient::new(channel).probe(ProbeRequest {}).await.unwrap().into_inner();
    assert!(answer.problems.concat().contains(why), "{answer:?}");

    signal(runtime, Signal::CONT);
    cluster.once(node, "Ready", is_ready).await;
    assert_eq!(ended(cluster, "later").await["status"]["phase"], "Succeeded");
    assert_eq!((first(&ready(cluster, "app").await), pods::sleepers(&mark)), (first(&before), processes));
    assert_eq!(daemons(), (runtime, kubelet));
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

async fn look_inside(cluster: &mut Cluster) {
    let server = "echo private >/index.html; httpd -p 127.0.0.1:8080 -h /; read word; echo got $word; sleep 1";
    let mut pod = script(cluster, "app", "Never", server);
    pod["spec"]["containers"][0]["stdin"] = json!(true);
    pod["spec"]["containers"][0]["stdinOnce"] = json!(true);
    cluster.create("pods", &pod).await;
    ready(cluster, "app").await;
    let shout = ["kubectl", "exec", "-i", "app", "--", "sh", "-c", "tr a-z A-Z; echo oops >&2; exit 5"];
    let done = cluster.run(&shout, "hello\n");
    assert_eq!((done.status.code(), &done.stdout[..]), (Some(5), &b"HELLO\n"[..]));
    assert!(done.stderr.starts_with(b"oops\n"));
    assert!(cluster.fails(&["kubectl", "exec", "app", "--", "no-such-command"], "").contains("no-such-command"));

    let [out, back] = ["out", "back"].map(|name| cluster.dir().join(name).display().to_string());
    let content: Vec<_> = (0..1_000_000_u32).flat_map(u32::to_le_bytes).collect();
    fs::write(&out, &content).unwrap();
    cluster.succeeds(&["kubectl", "cp", &out, "app:/copy"], "");
    cluster.succeeds(&["kubectl", "cp", "app:/copy", &back], "");
    assert!(fs::read(back).unwrap() == content);

    let mut forwarder = Command::new("kubectl")
        .args(["port-forward", "--address=127.0.0.1", "app", "18080:8080"])
        .env("KUBECONFIG", cluster.dir().join("kubeconfig"))
        .env("KUBECACHEDIR", cluster.dir().join("cache"))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(forwarder.stdout.take().unwrap()).lines();
    assert!(lines.next().unwrap().unwrap().starts_with("Forwarding from"));
    assert_eq!(pods::fetch(&json!("127.0.0.1"), 18080).await, "private\n");
    forwarder.kill().unwrap();
    forwarder.wait().unwrap();

    assert_eq!(cluster.succeeds(&["kubectl", "attach", "-i", "app"], "hello\n"), "got hello\n");
}

async fn read_network_settings(cluster: &mut Cluster) {
    let range = cluster.get("/api/v1/nodes/node-1").await["spec"]["podCIDR"].as_str().unwrap().to_owned();
    let gateway = range.replace(".0/24", ".1");
    let mut on_host = script(cluster, "on-host", "Never", "cat /etc/resolv.conf; ip address");
    on_host["spec"]["hostNetwork"] = json!(true);
    on_host["spec"]["dnsPolicy"] = json!("ClusterFirstWithHostNet");
    cluster.create("pods", &on_host).await;
    ended(cluster, "on-host").await;
    let seen = log(cluster, "on-host").await;
    assert!(
        seen.contains(&format!("nameserver {gateway}\n")) && seen.contains(&format!("inet {gateway}/24")),
        "{seen}"
    );

    let mut pod = script(cluster, "app", "Never", "hostname; cat /etc/resolv.conf /etc/hosts; ip route; ip link");
    pod["spec"]["subdomain"] = json!("set");
    pod["spec"]["setHostnameAsFQDN"] = json!(true);
    pod["spec"]["hostAliases"] = json!([{"ip": "127.0.0.9", "hostnames": ["db"]}]);
    pod["spec"]["dnsConfig"] = json!({"options": [{"name": "rotate"}]});
    cluster.create("pods", &pod).await;
    let address = ended(cluster, "app").await["status"]["podIP"].as_str().unwrap().to_owned();
    let seen = log(cluster, "app").await;
    let expected = [
        "app.set.default.svc.cluster.local\nsearch default.svc.cluster.local svc.cluster.local cluster.local",
        &format!("nameserver {gateway}\noptions ndots:5 rotate\n"),
        &format!("{address}\tapp.set.default.svc.cluster.local\tapp\n127.0.0.9\tdb\n"),
        &format!("default via {gateway} "),
        "mtu 1450",
    ];
    assert!(expected.iter().all(|part| seen.contains(part)), "{seen}");
}

async fn run_a_kubelet_by_hand(cluster: &mut Cluster) {
    let [credentials, images, packed] = ["credentials", "images", "packed"].map(|name| cluster.dir().join(name));
    let authority = Authority::load(&cluster.dir().join("pki/ca")).unwrap();
    authority.issue(&Identity::node("extra"), &[]).unwrap().save(&credentials).unwrap();
    [&images, &packed].into_iter().try_for_each(fs::create_dir).unwrap();
    assert!(Command::new("sh").args(["-c", PACK_BUSYBOX]).current_dir(&packed).status().unwrap().success());
    let archive = fs::read(packed.join("busybox.tar")).unwrap();
    fs::write(images.join("busybox.tar"), &archive[..archive.len() / 2]).unwrap();
    fs::write(images.join("notes.txt"), "no archive").unwrap();
    let start = || {
        let mut kubelet = Command::new(support::MUSTER);
        kubelet.args(["kubelet", "--runtime=cri", "--listen=0.0.0.0:10250", "--store", &cluster.process("store").grpc]);
        kubelet.arg("--credentials").arg(&credentials).arg("--image-dir").arg(&images);
        kubelet.arg("--data-dir").arg(cluster.dir().join("extra")).stdout(Stdio::null()).spawn().unwrap()
    };
    let reserve = async |range: &str| {
        let node =
            json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "extra"}, "spec": {"podCIDR": range}});
        cluster.create("/api/v1/nodes", &node).await;
    };
    reserve("10.245.7.0/24").await;
    let mut kubelet = start();
    let node = cluster.once("/api/v1/nodes/extra", "Ready", is_ready).await;
    assert_eq!(node["metadata"]["annotations"][KUBELET_ADDRESS_ANNOTATION], "10.250.0.1:10250");

    let mut pod = objects::pod("app");
    pod["spec"]["containers"][0]["imagePullPolicy"] = json!("Never");
    cluster.create("pods", &pod).await;
    waiting(cluster, "app", "ErrImageNeverPull").await;
    fs::write(images.join("busybox.tar"), &archive).unwrap();
    assert_eq!(ready(cluster, "app").await["status"]["podIP"], "10.245.7.2");

    kubelet.kill().unwrap();
    kubelet.wait().unwrap();
    // It would delete the pod along with the Node.
    let controller = cluster.process("node-controller").pid;
    signal(controller, Signal::STOP);
    cluster.delete("/api/v1/nodes/extra").await;
    reserve("10.245.8.0/24").await;
    let mut kubelet = start();
    cluster.once("pods/app", "moved", |pod| is_ready(pod) && pod["status"]["podIP"] == "10.245.8.2").await;
    signal(controller, Signal::CONT);
    signal(kubelet.id(), Signal::USR1);
    assert!(kubelet.wait().unwrap().success());
}
