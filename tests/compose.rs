//! docker-compose.yml, from images that `cargo xtask images` builds. One test, since a cluster takes a minute to make.

#![cfg(test)]

mod docker;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use muster_rpc::Service;
use muster_testkit::objects::{self, is_ready, name};
use muster_testkit::{eventually, until};
use serde_json::{Value, json};

use self::docker::{Project, docker, succeed};

const MUSTER: &str = env!("CARGO_BIN_EXE_muster");
const NODES: [&str; 3] = ["node-1", "node-2", "node-3"];
const PODS: &str = "/api/v1/namespaces/default/pods";
/// In every node without a registry or an archive.
const BUILTIN: &str = "muster.local/builtin:1";

#[tokio::test]
#[ignore = "needs Docker"]
async fn the_compose_cluster_works_grows_and_survives_being_taken_down() {
    let mut project = Project::new();
    project.up(&[]).unwrap();
    nodes_are_ready(&project, &NODES).await;
    only_the_checkouts_owner_can_read_the_credentials(&project);
    grpcurl_reaches_each_service(&project);
    each_container_sees_only_its_own_keys(&project);
    only_loopback_and_the_store_reach_inwards(&project);

    start_a_service_and_a_client(&project).await;
    the_client_reaches_each_back_end_as_itself(&project, &["web-node-2", "web-node-3"]).await;
    a_pod_reaches_the_api(&project).await;
    docker::rollout::a_rolling_update_fails_no_request(&project).await;

    a_fourth_node_joins_by_token(&mut project).await;
    project.create("pods", &back_end("node-4")).await;
    let back_ends = ["web-node-2", "web-node-3", "web-node-4"];
    the_client_reaches_each_back_end_as_itself(&project, &back_ends).await;

    down_and_up_keep_everything(&mut project).await;
    the_client_reaches_each_back_end_as_itself(&project, &back_ends).await;
    jaeger_shows_a_scale_request_as_one_trace(&project).await;
}

async fn nodes_are_ready(project: &Project, names: &[&str]) {
    let all_ready = |nodes: &Vec<Value>| nodes.iter().all(is_ready) && nodes.iter().map(name).eq(names.iter().copied());
    until("Ready nodes", async || project.items("/api/v1/nodes").await, all_ready).await;
}

fn only_the_checkouts_owner_can_read_the_credentials(project: &Project) {
    let owner = fs::metadata(project.path("docker-compose.yml")).unwrap().uid();
    assert_eq!(fs::metadata(project.path(".muster")).unwrap().uid(), owner);
    for file in ["", "kubeconfig", "ca.crt", "tls.crt", "tls.key"] {
        let found = fs::metadata(project.path(".muster/compose").join(file)).unwrap();
        assert_eq!((found.uid(), found.mode() & 0o077), (owner, 0), "{file}");
    }
}

fn grpcurl_reaches_each_service(project: &Project) {
    let call = |service: &str, port: u16, flags: &[&str], method: &str| {
        let mut grpcurl = Command::new("grpcurl");
        grpcurl.args(["-max-time=30", "-cacert=ca.crt", "-cert=tls.crt", "-key=tls.key"]).args(flags);
        succeed(grpcurl.args([&project.published(service, port), method]).current_dir(project.path(".muster/compose")))
    };
    for service in Service::ALL {
        let health = call(service.name(), 7000, &[], "grpc.health.v1.Health/Check");
        assert!(health.contains(r#""SERVING""#), "{service:?}: {health}");
    }
    let get = ["-d", r#"{"target": {"resource": "nodes", "name": "node-2"}}"#];
    assert!(call("store", 7000, &get, "muster.v1.StoreService/Get").contains("podCIDR"));
    let statuses = call("node-controller", 7000, &[], "muster.v1.NodeStatusService/ListNodeStatuses");
    call("replication-controller", 7000, &[], "muster.v1.ReplicationControllerService/ListReplicationControllers");
    for node in NODES {
        let server_name = format!("-servername={node}.node.muster.internal");
        let info = call(node, 10250, &[&server_name], "muster.v1.NodeInfoService/GetNodeInfo");
        assert!(info.contains("containerd://") && info.contains(node) && statuses.contains(node), "{info}{statuses}");
    }
}

fn each_container_sees_only_its_own_keys(project: &Project) {
    const HASH_KEYS: &str = r"find / \( -path /proc -o -path /sys -o -path /dev \) -prune -o -type f -size -16k -print |
        xargs grep -l -e 'PRIVATE KEY' -e client-key-data | sort | xargs -r sha256sum";
    let mut expected = BTreeMap::from_iter(Service::ALL.iter().map(|service| (service.name(), vec!["/pki/tls.key"])));
    expected.extend([("etcd", vec![]), ("node-controller", vec!["/ca/ca.key", "/pki/tls.key"])]);
    let of_a_node = ["/var/lib/muster/pki/kubelet/tls.key", "/var/lib/muster/pki/proxy/tls.key"];
    expected.extend(NODES.map(|node| (node, of_a_node.to_vec())));

    let (mut seen, shell) = (BTreeSet::new(), project.images.name("build-base"));
    for (service, files) in expected {
        let volumes = format!("--volumes-from={}:ro", project.container(service));
        let found = docker(&["run", "--rm", "--network=none", &volumes, &shell, "sh", "-c", HASH_KEYS]);
        let (hashes, paths): (Vec<_>, Vec<_>) = found.lines().map(|line| line.split_once("  ").unwrap()).unzip();
        assert_eq!(paths, files, "{service}");
        assert!(hashes.into_iter().all(|hash| seen.insert(hash.to_owned())), "{service} shares a key");
        if !NODES.contains(&service) {
            assert_eq!(project.inspect(service)["Config"]["User"], "65532:65532", "{service}");
        }
    }
}

fn only_loopback_and_the_store_reach_inwards(project: &Project) {
    let config: Value = serde_json::from_str(&project.compose(&["--profile=*", "config", "--format=json"])).unwrap();
    let services = config["services"].as_object().unwrap().values();
    let ports = services.filter_map(|service| service["ports"].as_array()).flatten();
    assert_eq!(ports.map(|port| port["host_ip"].as_str()).collect::<BTreeSet<_>>(), [Some("127.0.0.1")].into());

    let a_node_reaches = |service: &str, port: &str| {
        let networks = project.inspect(service)["NetworkSettings"]["Networks"].take();
        let address = networks.as_object().unwrap().values().next().unwrap()["IPAddress"].as_str().unwrap();
        let mut connect = project.command(&["exec", "-T", "node-1", "nc", "-w", "2", address, port, "-e", "true"]);
        connect.output().unwrap().status.success()
    };
    assert!(a_node_reaches("scheduler", "7000") && !a_node_reaches("etcd", "2379"));
}

fn pod_on(node: &str, name: &str, image: &str, command: &[&str]) -> Value {
    let mut pod = objects::pod(name);
    pod["spec"]["nodeName"] = node.into();
    pod["spec"]["containers"] = json!([{"name": "main", "image": image, "command": command}]);
    pod
}

fn back_end(node: &str) -> Value {
    let mut pod = pod_on(node, &format!("web-{node}"), BUILTIN, &["muster", "hello"]);
    pod["metadata"]["labels"]["app"] = "web".into();
    pod
}

/// The client's image, a busybox, arrives as an archive while the nodes run.
async fn start_a_service_and_a_client(project: &Project) {
    let (folder, busybox) = (project.path("busybox"), project.images.name("busybox"));
    fs::create_dir(&folder).unwrap();
    let pack = r#"mkdir bin tmp && cp "$(command -v busybox)" bin/ && ln -s busybox bin/sh &&
        tar -c bin tmp | docker import - "$0" && docker save -o ../.muster/compose/images/busybox.tar "$0""#;
    succeed(Command::new("sh").args(["-c", pack, &busybox]).current_dir(folder));

    let ask = "while true; do busybox timeout 2 busybox wget -q -O - http://web; busybox sleep 0.2; done";
    let mut client = pod_on("node-1", "client", &busybox, &["sh", "-c", ask]);
    client["spec"]["containers"][0]["imagePullPolicy"] = "Never".into();
    for pod in [back_end("node-2"), back_end("node-3"), client] {
        project.create("pods", &pod).await;
    }
    let service = json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"},
        "spec": {"selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": 8080}]},
    });
    project.create("services", &service).await;
}

/// Of the present run, or why there is none.
fn log(project: &Project, pod: &str) -> String {
    let mut muster = Command::new(MUSTER);
    let done =
        muster.args(["logs", pod]).env("KUBECONFIG", project.path(".muster/compose/kubeconfig")).output().unwrap();
    String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).into_owned()
}

async fn the_client_reaches_each_back_end_as_itself(project: &Project, back_ends: &[&str]) {
    for back_end in back_ends {
        let read = async || {
            let client = project.items(&format!("{PODS}?labelSelector=app%3Dclient")).await.remove(0);
            let (answers, requests) = (log(project, "client"), log(project, back_end));
            let source = format!(" from {}\n", client["status"]["podIP"].as_str().unwrap_or("nowhere"));
            let is_done = answers.contains(&format!("Hello from {back_end}\n")) && requests.contains(&source);
            if is_done { Ok(()) } else { Err((client["status"].clone(), answers, requests)) }
        };
        eventually(&format!("an answer from {back_end} to the client's own address"), read).await;
    }
}

/// `muster get` checks the server's certificate against the name.
async fn a_pod_reaches_the_api(project: &Project) {
    let read = |file: &str| fs::read_to_string(project.path(".muster/compose").join(file)).unwrap();
    let kubeconfig = muster_client::kubeconfig_text(
        "https://kubernetes.default",
        &read("ca.crt"),
        &read("tls.crt"),
        &read("tls.key"),
    );
    let mounts = json!([{"name": "home", "mountPath": "/home"}]);
    let mut pod = pod_on("node-2", "caller", BUILTIN, &["muster", "get", "nodes"]);
    pod["spec"]["restartPolicy"] = "OnFailure".into();
    pod["spec"]["volumes"] = json!([{"name": "home", "emptyDir": {}}]);
    pod["spec"]["containers"][0]["env"] = json!([{"name": "KUBECONFIG", "value": "/home/kubeconfig"}]);
    pod["spec"]["containers"][0]["volumeMounts"] = mounts.clone();
    pod["spec"]["initContainers"] = json!([{
        "name": "configure", "image": project.images.name("busybox"), "imagePullPolicy": "Never", "volumeMounts": mounts,
        "command": ["sh", "-c", r#"echo "$0" >/home/kubeconfig"#, kubeconfig],
    }]);
    project.create("pods", &pod).await;
    until("a list of nodes", async || log(project, "caller"), |log| NODES.iter().all(|node| log.contains(node))).await;
}

async fn a_fourth_node_joins_by_token(project: &mut Project) {
    let token = project.compose(&["exec", "-T", "node-controller", "muster", "token", "--ca-dir=/ca"]);
    project.set("MUSTER_TOKEN", &token);
    project.set("COMPOSE_PROFILES", "node-4");
    project.up(&["node-4"]).unwrap();
    nodes_are_ready(project, &["node-1", "node-2", "node-3", "node-4"]).await;
}

async fn down_and_up_keep_everything(project: &mut Project) {
    let mut idle = objects::replication_controller("idle", 0);
    idle["spec"]["template"]["spec"]["containers"] = json!([{"name": "main", "image": BUILTIN}]);
    project.create("replicationcontrollers", &idle).await;
    let state = async |project: &Project| {
        let mut objects = BTreeMap::new();
        for resource in ["namespaces", "nodes", "pods", "replicationcontrollers", "services", "endpoints"] {
            for object in project.items(&format!("/api/v1/{resource}")).await {
                let kept = (object["metadata"]["uid"].clone(), object["spec"].clone());
                objects.insert(format!("{resource}/{}", name(&object)), kept);
            }
        }
        (objects, fs::read_to_string(project.path(".muster/compose/kubeconfig")).unwrap())
    };
    let before = state(project).await;
    project.compose(&["down"]);
    assert_eq!(project.compose(&["ps", "--all", "--quiet"]), "");
    // A node that has joined needs no token.
    project.set("MUSTER_TOKEN", "");
    let traced = include_str!("../docker/jaeger.env").lines().filter_map(|line| line.split_once('='));
    traced.for_each(|(variable, value)| project.set(variable, value));
    project.set("COMPOSE_PROFILES", "node-4,jaeger");
    project.up(&[]).unwrap();
    assert_eq!(state(project).await, before);
    nodes_are_ready(project, &["node-1", "node-2", "node-3", "node-4"]).await;

    // So that the logs read next are of runs since the new start.
    let has_restarted = |pod: &Value| is_ready(pod) && pod["status"]["containerStatuses"][0]["restartCount"] != 0;
    let read = async || project.items(&format!("{PODS}?labelSelector=app%21%3Dcaller")).await;
    until("pods that run again", read, |pods| pods.iter().all(has_restarted)).await;
}

async fn jaeger_shows_a_scale_request_as_one_trace(project: &Project) {
    let mut muster = Command::new(MUSTER);
    muster.args(["scale", "rc", "idle", "--replicas=1"]);
    succeed(muster.env("KUBECONFIG", project.path(".muster/compose/kubeconfig")));
    let url = format!("http://{}/api/traces?service=muster-scheduler", project.published("jaeger", 16686));
    let traces = async || {
        let found = succeed(Command::new("busybox").args(["wget", "-q", "-Y", "off", "-O", "-", &url]));
        let found: Value = serde_json::from_str(&found).unwrap();
        let services = |trace: &Value| {
            let processes = trace["processes"].as_object().unwrap().values();
            processes.map(|process| process["serviceName"].as_str().unwrap().to_owned()).collect()
        };
        found["data"].as_array().into_iter().flatten().map(services).collect::<Vec<BTreeSet<_>>>()
    };
    let wanted = ["gateway", "store", "replication-controller", "scheduler", "kubelet"];
    let wanted = wanted.map(|service| format!("muster-{service}")).into();
    until("a trace of five services", traces, |traces| traces.iter().any(|trace| trace.is_superset(&wanted))).await;
}
