//! `muster up`: the first run, restarts, and what it says when it cannot start.

#![cfg(test)]

mod support;

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;

use muster_rpc::client::check_health;
use muster_rpc::{Credentials, Identity, Service};
use muster_testkit::objects::{condition, name, replication_controller};
use muster_testkit::{Signal, eventually, is_alive, signal, until};
use serde_json::{Value, json};

/// The one line with which `muster up` gives up.
fn refusal(dir: &Path, flags: &[&str]) -> String {
    let output =
        Command::new(support::MUSTER).args(["up", "--nodes=0", "--data-dir"]).arg(dir).args(flags).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && said.lines().count() == 1, "{said}");
    said
}

fn uids(objects: &[Value]) -> Vec<&Value> {
    objects.iter().map(|object| &object["metadata"]["uid"]).collect()
}

#[tokio::test]
async fn the_example_serves_from_three_nodes_and_says_what_to_try() {
    let cluster = support::cluster()
        .nodes(3)
        .flags(["-f", concat!(env!("CARGO_MANIFEST_DIR"), "/examples/hello.yaml")])
        .start()
        .await;
    let output = until("suggestions", async || cluster.output(), |output| output.contains("Ctrl-C")).await;
    assert!(output.contains("no isolation") && output.contains("scale rc web --replicas 5"), "{output}");
    for pod in cluster.ready_pods("web", 3).await {
        assert!(output.contains(&format!("pod/{} is Ready", name(&pod))), "{output}");
        let fetch = async || {
            let (mut socket, mut answer) =
                (TcpStream::connect((pod["status"]["podIP"].as_str().unwrap(), 8080))?, String::new());
            socket.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
            socket.read_to_string(&mut answer).map(|_| answer)
        };
        assert!(eventually("an answer", fetch).await.contains(name(&pod)));
    }
}

#[tokio::test]
async fn the_example_runs_from_a_renamed_binary() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let renamed = folder.path().join("muster-0.1");
    fs::hard_link(support::MUSTER, &renamed).unwrap();
    let cluster = muster_testkit::Setup::new(renamed).nodes(1).start().await;
    cluster.succeeds(&["muster", "apply", "-f", "-"], include_str!("../examples/hello.yaml"));
    let pod = cluster.ready_pods("web", 3).await.remove(0);
    eventually("a listener", async || TcpStream::connect((pod["status"]["podIP"].as_str().unwrap(), 8080))).await;
}

#[tokio::test]
async fn however_it_is_stopped_its_children_end_and_its_objects_stay() {
    let mut cluster = support::cluster().nodes(1).start().await;
    cluster.create("replicationcontrollers", &replication_controller("web", 2)).await;
    let pods = cluster.ready_pods("web", 2).await;
    for signal in [Signal::TERM, Signal::INT, Signal::KILL] {
        let children = cluster.processes();
        assert_eq!(cluster.stop(signal).success(), signal != Signal::KILL);
        cluster.start().await;
        assert_eq!(uids(&cluster.ready_pods("web", 2).await), uids(&pods));
        let port: u16 = cluster.process("node-1").grpc.rsplit(':').next().unwrap().parse().unwrap();
        let shows_it = |node: &Value| node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"] == port;
        cluster.once("/api/v1/nodes/node-1", "the new port", shows_it).await;
        until(
            "no old child",
            async || children.iter().filter(|child| is_alive(child.pid)).count(),
            |alive| *alive == 0,
        )
        .await;
    }
}

#[tokio::test]
async fn a_run_with_fewer_nodes_moves_the_pods_of_the_others() {
    let mut cluster = support::cluster().simulated(3).start().await;
    cluster.create("replicationcontrollers", &replication_controller("web", 3)).await;
    cluster.ready_pods("web", 3).await;
    cluster.stop(Signal::TERM);
    cluster.start_as(support::cluster().simulated(1)).await;
    let on_the_one_node = |pods: &Vec<Value>| pods.iter().all(|pod| pod["spec"]["nodeName"] == "sim-1");
    until("all pods on sim-1", async || cluster.ready_pods("web", 3).await, on_the_one_node).await;
}

#[tokio::test]
async fn the_pods_of_a_kubelet_that_keeps_dying_are_stopped_too() {
    let mut cluster = support::cluster().nodes(1).start().await;
    let (mut pod, file) = (muster_testkit::objects::pod("a"), cluster.dir().join("pid"));
    pod["spec"]["containers"][0]["command"] =
        ["sh", "-c", "echo $$$$ >$0; exec sleep 3600", file.to_str().unwrap()].into();
    cluster.create("pods", &pod).await;
    let pid = eventually("its PID", async || fs::read_to_string(&file).unwrap_or_default().trim().parse()).await;
    for _ in 0..4 {
        cluster.kill("node-1").await;
    }
    muster_testkit::signal(cluster.process("node-1").pid, Signal::KILL);
    assert!(cluster.stop(Signal::TERM).success() && !is_alive(pid), "{}", cluster.output());
}

#[tokio::test]
async fn a_killed_service_comes_back_at_its_address() {
    let cluster = support::cluster().simulated(1).start().await;
    for old in cluster.processes() {
        cluster.kill(&old.name).await;
        assert_eq!(cluster.process(&old.name).grpc, old.grpc);
    }
    cluster.get("pods").await;
    cluster.create("replicationcontrollers", &replication_controller("web", 2)).await;
    cluster.ready_pods("web", 2).await;
}

#[tokio::test]
async fn a_data_directory_in_use_gets_one_line() {
    let cluster = support::cluster().start().await;
    let said = refusal(cluster.dir(), &["--port=0"]);
    assert!(said.contains(&format!("the data directory {} is in use by process", cluster.dir().display())), "{said}");
    assert_eq!(cluster.items("/api/v1/namespaces").await.len(), 4);
}

#[tokio::test]
async fn each_real_node_has_a_proxy_and_a_pod_range_of_its_own() {
    let flags = ["--cluster-cidr=10.8.0.0/23", "--portal-net=10.9.0.0/24"];
    let cluster = support::cluster().nodes(2).simulated(1).flags(flags).start().await;
    let proxies = cluster.processes().into_iter().filter(|each| each.service == "proxy");
    assert_eq!(proxies.map(|proxy| proxy.name).collect::<Vec<_>>(), ["node-1", "node-2"]);
    let nodes = cluster.items("/api/v1/nodes").await;
    let mut ranges: Vec<_> = nodes.iter().map(|node| node["spec"]["podCIDR"].as_str()).collect();
    ranges.sort();
    assert_eq!(ranges, [None, Some("10.8.0.0/24"), Some("10.8.1.0/24")]);
    let hosts = Credentials::load(&cluster.dir().join("pki/gateway")).unwrap().certificate().unwrap().hosts;
    assert!(["10.9.0.1", "kubernetes.default.svc"].iter().all(|name| hosts.contains(&(*name).into())), "{hosts:?}");

    // A successor learns from the Nodes alone what is taken.
    cluster.kill("node-controller").await;
    cluster.create("/api/v1/nodes", &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "late"}})).await;
    let (late, complaint) = ("/api/v1/nodes/late", |node: &Value| condition(node, "NetworkUnavailable").clone());
    let node = cluster.once(late, "a complaint", |node| complaint(node)["reason"] == "CIDRNotAvailable").await;
    assert!(complaint(&node)["message"].as_str().unwrap().contains("10.8.0.0/23 is exhausted"), "{node}");
    let is_recorded = |events: &Vec<Value>| events.iter().any(|event| event["reason"] == "CIDRNotAvailable");
    until("an event", async || cluster.items("events").await, is_recorded).await;
    cluster.delete("/api/v1/nodes/node-1").await;
    let node = cluster.once(late, "no complaint", |node| complaint(node).is_null()).await;
    assert_eq!(node["spec"]["podCIDR"], nodes[0]["spec"]["podCIDR"]);
}

#[tokio::test]
async fn certificates_that_expired_while_their_process_stood_still_are_replaced() {
    let cluster = support::cluster().nodes(1).flags(["--certificate-lifetime=5s"]).start().await;
    let stored = || Credentials::load(&cluster.dir().join("pki/node-1")).unwrap().certificate().unwrap();
    let (kubelet, controller) = (cluster.process("node-1").pid, cluster.process("node-controller").pid);
    // With the node controller away too, only the supervisor can make the next one.
    [kubelet, controller].into_iter().for_each(|pid| signal(pid, Signal::STOP));
    let old = stored();
    until("a successor", async || stored(), |new| new.issued > old.expires).await;
    [kubelet, controller].into_iter().for_each(|pid| signal(pid, Signal::CONT));
    for server in [Identity::node("node-1"), Service::NodeController.identity()] {
        eventually("a handshake", async || check_health(cluster.channel(&Identity::administrator(), &server)).await)
            .await;
    }
    assert_eq!(cluster.process("node-1").pid, kubelet);
}

#[test]
fn overlapping_ranges_get_one_line() {
    let dir = tempfile::tempdir().unwrap();
    let said = refusal(&dir.path().join("data"), &["--cluster-cidr=10.0.0.0/8"]);
    assert!(said.contains("--cluster-cidr 10.0.0.0/8 overlaps --service-cluster-ip-range 10.96.0.0/16"), "{said}");
    assert!(!dir.path().join("data").exists());
}

#[test]
fn a_taken_port_gets_one_line() {
    let (dir, taken) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = taken.local_addr().unwrap();
    let said = refusal(dir.path(), &["--port", &address.port().to_string()]);
    assert!(said.contains(&format!("cannot listen on {address}: Address already in use")), "{said}");
}

#[test]
fn an_unreachable_etcd_gets_one_line() {
    // It accepts and never answers, and its port cannot go to another test meanwhile.
    let (dir, silent) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let url = format!("http://{}", silent.local_addr().unwrap());
    let said = refusal(dir.path(), &["--port=0", "--etcd", &url]);
    assert!(said.contains(&format!("cannot reach etcd at {url}")), "{said}");
    assert!(!dir.path().join("kubeconfig").exists());
}

#[test]
fn a_damaged_data_file_gets_one_line() {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("store")).unwrap();
    fs::write(dir.path().join("store/muster.redb"), "not a database").unwrap();
    let said = refusal(dir.path(), &["--port=0"]);
    assert!(said.contains("it is damaged") && said.contains("muster.redb"), "{said}");
}

#[test]
fn a_wrong_manifest_is_named_before_anything_starts() {
    let dir = tempfile::tempdir().unwrap();
    let (manifest, data) = (dir.path().join("web.yaml"), dir.path().join("data"));
    fs::write(&manifest, include_str!("../examples/hello.yaml").replace("replicas: 3", "replicas: three")).unwrap();
    let said = refusal(&data, &["--port=0", "-f", manifest.to_str().unwrap()]);
    assert!(said.contains("web.yaml") && said.contains("spec.replicas") && !data.exists(), "{said}");
}
