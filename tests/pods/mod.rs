//! What must hold of a node under both the `process` and the `cri` runtime.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

pub mod devices;
pub mod faults;
pub mod lifecycle;
pub mod probes;
#[allow(dead_code, reason = "the `process` runtime has no images")]
pub mod pulls;
pub mod supplies;
pub mod usage;
#[allow(dead_code, reason = "the `process` runtime has no mounts")]
pub mod volumes;

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};

use muster_proto::v1::ReadLogsRequest;
use muster_proto::v1::node_pod_service_client::NodePodServiceClient;
use muster_rpc::Identity;
use muster_testkit::objects::{self, is_ready, name};
use muster_testkit::{Cluster, Signal, eventually, is_alive, signal, until};
use serde_json::{Value, json};

/// Waits until the test makes the file `go` in `$SHARED`.
const AWAIT_GO: &str = "until test -e $SHARED/go; do sleep 0.05; done";

/// A folder that the test and its pods both see, at the same path.
pub fn shared(cluster: &Cluster) -> PathBuf {
    let folder = cluster.dir().join("shared");
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// A pod that runs a script, with [`shared`] at `$SHARED`.
pub fn script(cluster: &Cluster, name: &str, restart_policy: &str, script: &str) -> Value {
    let (mut pod, folder) = (objects::pod(name), shared(cluster));
    pod["spec"]["restartPolicy"] = json!(restart_policy);
    pod["spec"]["volumes"] = json!([{"name": "shared", "hostPath": {"path": folder}}]);
    let container = &mut pod["spec"]["containers"][0];
    container["command"] = json!(["sh", "-c", script]);
    container["env"] = json!([{"name": "SHARED", "value": folder}]);
    container["volumeMounts"] = json!([{"name": "shared", "mountPath": folder}]);
    pod
}

pub fn first(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]
}

pub async fn ready(cluster: &Cluster, pod: &str) -> Value {
    cluster.once(&format!("pods/{pod}"), "Ready", is_ready).await
}

pub async fn ended(cluster: &Cluster, pod: &str) -> Value {
    let has_ended = |pod: &Value| pod["status"]["phase"] == "Succeeded" || pod["status"]["phase"] == "Failed";
    cluster.once(&format!("pods/{pod}"), "ended", has_ended).await
}

/// The message with which the pod's first container waits for this reason.
pub async fn waiting(cluster: &Cluster, pod: &str, reason: &str) -> String {
    let pod =
        cluster.once(&format!("pods/{pod}"), reason, |pod| first(pod)["state"]["waiting"]["reason"] == reason).await;
    first(&pod)["state"]["waiting"]["message"].as_str().unwrap().into()
}

pub fn log_request(pod: &str) -> ReadLogsRequest {
    ReadLogsRequest { namespace: "default".into(), pod: pod.into(), ..ReadLogsRequest::default() }
}

pub fn log_client(cluster: &Cluster, caller: &Identity) -> NodePodServiceClient<tonic::transport::Channel> {
    NodePodServiceClient::new(cluster.channel(caller, &Identity::node("node-1")))
}

/// The whole log. `progress` sees it after each piece.
async fn read_log(cluster: &Cluster, request: ReadLogsRequest, progress: impl Fn(&str)) -> String {
    let mut pieces = log_client(cluster, &Identity::administrator()).read_logs(request).await.unwrap().into_inner();
    let mut log = String::new();
    while let Some(piece) = pieces.message().await.unwrap() {
        log += str::from_utf8(&piece.data).unwrap();
        progress(&log);
    }
    log
}

pub async fn log(cluster: &Cluster, pod: &str) -> String {
    read_log(cluster, log_request(pod), |_| ()).await
}

/// The body of the answer to a GET, once there is one.
pub async fn fetch(address: &Value, port: u16) -> String {
    let get = async || {
        let (mut stream, mut answer) = (TcpStream::connect((address.as_str().unwrap(), port))?, String::new());
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        stream.read_to_string(&mut answer).map(|_| answer)
    };
    eventually("an answer", get).await.split_once("\r\n\r\n").unwrap().1.into()
}

/// A length of sleep that no other test uses, by which to know a pod's processes.
pub fn mark(cluster: &Cluster) -> String {
    (1_000_000 + cluster.process("store").pid).to_string()
}

pub fn sleepers(mark: &str) -> Vec<u32> {
    let pids = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let wanted = format!("sleep\0{mark}\0");
    pids.filter(|pid| {
        is_alive(*pid) && fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line == wanted.as_bytes())
    })
    .collect()
}

pub async fn await_sleepers(mark: &str, count: usize) -> Vec<u32> {
    until("the pod's processes", async || sleepers(mark), |found| found.len() == count).await
}

/// Where the node keeps a pod's files, while it does.
pub fn folder_of(cluster: &Cluster, pod: &Value) -> PathBuf {
    cluster.dir().join("nodes/node-1/pods").join(pod["metadata"]["uid"].as_str().unwrap())
}

async fn await_file(file: &Path, exists: bool) {
    until(&file.display().to_string(), async || file.exists(), |now| *now == exists).await;
}

pub async fn the_example_serves_from_an_address_for_each_pod(cluster: &Cluster) {
    cluster.succeeds(&["muster", "apply", "-f", concat!(env!("CARGO_MANIFEST_DIR"), "/examples/hello.yaml")], "");
    for pod in cluster.ready_pods("web", 3).await {
        assert_eq!(fetch(&pod["status"]["podIP"], 8080).await, format!("Hello from {}\n", name(&pod)));
    }
}

pub async fn exits_decide_the_phase_and_crashes_restart(cluster: &Cluster) {
    let crash_once = "test -e $SHARED/ran && echo second && exec sleep 3600; touch $SHARED/ran; echo first >&2; exit 7";
    let mut absent = script(cluster, "absent", "Never", "");
    absent["spec"]["containers"][0]["command"] = json!(["no-such-command"]);
    let scripts = [
        ("good", "Never", "true"),
        ("bad", "Never", "exit 3"),
        ("once", "Always", crash_once),
        ("always", "Always", "exit 1"),
    ];
    for pod in scripts.map(|(name, policy, text)| script(cluster, name, policy, text)).iter().chain([&absent]) {
        cluster.create("pods", pod).await;
    }
    for (pod, phase, code, reason) in
        [("good", "Succeeded", 0, "Completed"), ("bad", "Failed", 3, "Error"), ("absent", "Failed", 128, "StartError")]
    {
        let pod = ended(cluster, pod).await;
        let end = &first(&pod)["state"]["terminated"];
        assert_eq!(json!([pod["status"]["phase"], end["exitCode"], end["reason"]]), json!([phase, code, reason]));
    }
    waiting(cluster, "always", "CrashLoopBackOff").await;
    let pod = cluster.once("pods/once", "running again", |pod| is_ready(pod) && first(pod)["restartCount"] == 1).await;
    assert_eq!(first(&pod)["lastState"]["terminated"]["exitCode"], 7);
    until("the second run's log", async || log(cluster, "once").await, |log| log == "second\n").await;
    assert_eq!(read_log(cluster, ReadLogsRequest { previous: true, ..log_request("once") }, |_| ()).await, "first\n");
}

pub async fn a_log_is_followed_to_its_end_and_rotated(cluster: &Cluster) {
    cluster.create("pods", &script(cluster, "brief", "Never", &format!("echo before; {AWAIT_GO}; echo after"))).await;
    ready(cluster, "brief").await;
    let release = |so_far: &str| {
        if so_far == "before\n" {
            fs::write(shared(cluster).join("go"), "").unwrap();
        }
    };
    assert_eq!(
        read_log(cluster, ReadLogsRequest { follow: true, ..log_request("brief") }, release).await,
        "before\nafter\n"
    );

    let flood = format!("yes {} | head -n 12000; echo last; exec sleep 3600", "x".repeat(1000));
    let pod = cluster.create("pods", &script(cluster, "chatty", "Never", &flood)).await;
    await_file(&folder_of(cluster, &pod).join("logs/main/0.log.1"), true).await;
    let tail =
        async || read_log(cluster, ReadLogsRequest { tail_lines: Some(1), ..log_request("chatty") }, |_| ()).await;
    until("the last line", tail, |line| line == "last\n").await;
}

pub async fn deletion_sends_sigterm_and_then_ends_every_process(cluster: &Cluster) {
    let mark = mark(cluster);
    let stubborn =
        format!("trap 'touch $SHARED/term' TERM; sleep {mark} & setsid sleep {mark} & while :; do sleep 0.05; done");
    let mut pod = script(cluster, "app", "Always", &stubborn);
    pod["spec"]["terminationGracePeriodSeconds"] = json!(3600);
    let folder = folder_of(cluster, &cluster.create("pods", &pod).await);
    await_sleepers(&mark, 2).await;
    cluster.delete("pods/app").await;
    await_file(&shared(cluster).join("term"), true).await;
    assert!(sleepers(&mark).len() == 2 && folder.exists());

    cluster.delete("pods/app?gracePeriodSeconds=1").await;
    until("no pod", async || cluster.items("pods").await, Vec::is_empty).await;
    assert_eq!(sleepers(&mark).len(), 0);
    await_file(&folder, false).await;
}

pub async fn a_new_kubelet_adopts_pods_and_learns_what_it_missed(cluster: &Cluster) {
    let (mark, orphan_mark) = (mark(cluster), mark(cluster) + "0");
    cluster.create("pods", &script(cluster, "stays", "Always", &format!("exec sleep {mark}"))).await;
    cluster.create("pods", &script(cluster, "orphan", "Always", &format!("exec sleep {orphan_mark}"))).await;
    cluster.create("pods", &script(cluster, "ends", "Never", &format!("{AWAIT_GO}; touch $SHARED/gone; exit 5"))).await;
    let (before, orphan, _) =
        (ready(cluster, "stays").await, ready(cluster, "orphan").await, ready(cluster, "ends").await);
    let processes = await_sleepers(&mark, 1).await;

    signal(cluster.process("node-1").pid, Signal::STOP);
    cluster.delete("pods/orphan?gracePeriodSeconds=0").await;
    fs::write(shared(cluster).join("go"), "").unwrap();
    await_file(&shared(cluster).join("gone"), true).await;
    cluster.kill("node-1").await;

    assert_eq!(first(&ended(cluster, "ends").await)["state"]["terminated"]["exitCode"], 5);
    await_file(&folder_of(cluster, &orphan), false).await;
    assert_eq!((sleepers(&mark), sleepers(&orphan_mark)), (processes.clone(), vec![]));
    assert_eq!(first(&ready(cluster, "stays").await), first(&before));

    signal(processes[0], Signal::KILL);
    cluster.once("pods/stays", "restarted", |pod| is_ready(pod) && first(pod)["restartCount"] == 1).await;
}

/// `while_stopped` looks at the machine between the two.
pub async fn pods_stop_with_the_cluster_and_start_with_it_again(
    cluster: &mut Cluster,
    while_stopped: impl FnOnce(&Cluster),
) {
    let mark = mark(cluster);
    cluster.create("pods", &script(cluster, "runs", "OnFailure", &format!("exec sleep {mark}"))).await;
    cluster.create("pods", &script(cluster, "done", "Never", "echo bye")).await;
    let (_, done) = (ready(cluster, "runs").await, ended(cluster, "done").await);
    await_sleepers(&mark, 1).await;
    assert!(cluster.stop(Signal::TERM).success());
    assert_eq!(sleepers(&mark).len(), 0);
    while_stopped(cluster);

    cluster.start().await;
    cluster.once("pods/runs", "running again", |pod| is_ready(pod) && first(pod)["restartCount"] == 1).await;
    await_sleepers(&mark, 1).await;
    assert_eq!((cluster.get("pods/done").await, log(cluster, "done").await), (done, "bye\n".into()));
}
