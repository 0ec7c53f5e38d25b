//! `muster backup` and `muster restore`, on and between the back ends.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;

use futures_util::StreamExt;
use http::Method;
use muster_objects::Reason;
use muster_proto::v1::{Collection, WatchRequest};
use muster_rpc::Identity;
use muster_testkit::objects::{name, pod, replication_controller};
use muster_testkit::{Cluster, Etcd, Setup, Signal, eventually, free_port, is_alive, until};
use serde_json::{Value, json};

use crate::support::{self, MUSTER};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/durability/fixtures");
/// Of the ReplicationController `web` in both fixtures.
const FIXTURE_UID: &str = "4eed726c-6934-4f71-8218-cbb8a7e8adae";

fn path(cluster: &Cluster, name: &str) -> String {
    cluster.dir().join(name).to_str().unwrap().to_owned()
}

fn succeeds(cluster: &Cluster, words: &[&str], input: &str) -> String {
    cluster.succeeds(&[&["muster"], words, &["--data-dir", &path(cluster, "")]].concat(), input)
}

fn fails(cluster: &Cluster, words: &[&str], input: &str) -> String {
    cluster.fails(&[&["muster"], words, &["--data-dir", &path(cluster, "")]].concat(), input)
}

fn config_map(name: &str, value: &str) -> Value {
    json!({"metadata": {"name": name}, "data": {"value": value}})
}

fn version(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}

/// Starts a pod, and gives the process that it runs.
async fn run_pod(cluster: &Cluster, name: &str) -> u32 {
    let (mut pod, file) = (pod(name), path(cluster, &format!("{name}.pid")));
    pod["spec"]["containers"][0]["command"] =
        json!(["sh", "-c", "read pid rest < /proc/self/stat; echo $pid > \"$0\"; exec sleep 3600", file]);
    cluster.create("pods", &pod).await;
    cluster.ready_pods(name, 1).await;
    eventually("a process id", async || fs::read_to_string(&file).unwrap_or_default().trim().parse()).await
}

async fn goes_back_in_time(setup: Setup) {
    let cluster = setup.nodes(1).start().await;
    let (file, kept) = (path(&cluster, "saved"), run_pod(&cluster, "kept").await);
    cluster.create("replicationcontrollers", &replication_controller("web", 0)).await;
    cluster.create("configmaps", &config_map("changed", "before")).await;
    // Together more than one message, and than one commit.
    for index in 0..5 {
        cluster.create("configmaps", &config_map(&format!("large-{index}"), &"x".repeat(900_000))).await;
    }
    succeeds(&cluster, &["backup", &file], "");
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

    let later = run_pod(&cluster, "later").await;
    cluster.delete("configmaps/large-0").await;
    let last = version(&cluster.patch("configmaps/changed", &config_map("changed", "after")).await);
    let store = cluster.store(&Identity::administrator());
    let request =
        WatchRequest { collection: Some(Collection::all("configmaps")), after_version: last, send_initial: false };
    let watch = store.watch(request.clone()).await.unwrap();
    succeeds(&cluster, &["restore", &file], "yes\n");

    let mut ends = watch.filter_map(|response| std::future::ready(response.err()));
    assert_eq!(ends.next().await.unwrap().reason, Reason::Expired);
    let resumed = async { store.watch(request).await?.next().await.unwrap() };
    assert_eq!(resumed.await.unwrap_err().reason, Reason::Expired);
    let restored = cluster.items("configmaps").await;
    assert!(restored.len() == 7 && restored.iter().all(|object| version(object) > last));
    assert_eq!((name(&restored[0]), &restored[0]["data"]["value"]), ("changed", &json!("before")));

    // The kubelet and the controllers have listed again.
    until("the end of the later pod", async || is_alive(later), |alive| !alive).await;
    cluster.patch("replicationcontrollers/web", &json!({"spec": {"replicas": 1}})).await;
    cluster.ready_pods("web", 1).await;
    assert_eq!(cluster.ready_pods("kept", 1).await[0]["status"]["containerStatuses"][0]["restartCount"], 0);
    assert!(is_alive(kept));
}

#[tokio::test]
async fn the_embedded_store_goes_back_in_time() {
    goes_back_in_time(support::cluster()).await;
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn etcd_goes_back_in_time() {
    let etcd = Etcd::start(1, false);
    goes_back_in_time(support::cluster().flags(etcd.flags())).await;
}

/// As the manual has it: the cluster stops, and a store alone fills the new back end before anything reads it.
async fn move_to(cluster: &mut Cluster, backend: &[String], then: Setup) {
    let backup = succeeds(cluster, &["backup", "-"], "");
    cluster.stop(Signal::TERM);
    let _ = fs::remove_dir_all(cluster.dir().join("store"));
    let address = format!("127.0.0.1:{}", free_port());
    let mut store = tokio::process::Command::new(MUSTER);
    store.args(["store", "--listen", &address, "--credentials", &path(cluster, "pki/store")]).args(backend);
    let mut store = store.stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    let words = ["muster", "restore", "-", "--yes", "--store", &address, "--credentials", &path(cluster, "pki/admin")];
    until("a restore", async || cluster.run(&words, &backup), |output| output.status.success()).await;
    store.kill().await.unwrap();
    cluster.start_as(then).await;
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_cluster_grows_to_etcd_and_shrinks_again() {
    let (etcd, setup) = (Etcd::start(1, false), support::cluster().simulated(1));
    let mut cluster = setup.clone().start().await;
    cluster.create("replicationcontrollers", &replication_controller("web", 1)).await;
    let mut before = cluster.ready_pods("web", 1).await.remove(0);
    let embedded = vec![format!("--data-dir={}", path(&cluster, "store"))];
    for (backend, setup) in [(etcd.flags(), setup.clone().flags(etcd.flags())), (embedded, setup)] {
        move_to(&mut cluster, &backend, setup).await;
        let after = cluster.ready_pods("web", 1).await.remove(0);
        assert!(after["metadata"]["uid"] == before["metadata"]["uid"] && version(&after) > version(&before));
        before = after;
    }
}

#[tokio::test]
async fn a_restore_that_is_refused_changes_nothing() {
    let cluster = support::cluster().start().await;
    for index in 0..3 {
        cluster.create("configmaps", &config_map(&format!("large-{index}"), &"x".repeat(600_000))).await;
    }
    let (whole, file) = (succeeds(&cluster, &["backup", "-"], ""), path(&cluster, "saved"));
    let witness = cluster.create("configmaps", &config_map("witness", "")).await;

    let unusable = [
        (String::new(), "it is empty"),
        ("apiVersion: v1\n".into(), "not a Muster backup"),
        (whole[..whole.len() / 2].into(), "cut short"),
        (whole[..whole.trim_end().rfind('\n').unwrap() + 1].into(), "cut short"),
        (whole.replacen("xxx", "xyx", 1), "checksum does not match"),
        (whole.replacen("\"musterBackup\":1", "\"musterBackup\":2", 1), "it has format 2"),
    ];
    for (content, why) in unusable {
        fs::write(&file, &content).unwrap();
        for (words, input) in [([&file, "--yes"], ""), ([&file, "--check"], ""), (["-", "--yes"], &content)] {
            let error = fails(&cluster, &[&["restore"], &words[..]].concat(), input);
            assert!(error.contains(why), "{words:?}: {error}");
        }
    }
    fs::write(&file, &whole).unwrap();
    succeeds(&cluster, &["restore", "--check", &file], "");
    for (source, input) in [(file.as_str(), ""), (&file, "no\n"), ("-", &whole)] {
        assert!(fails(&cluster, &["restore", source], input).contains("give --yes"));
    }
    let (store, scheduler) = (cluster.process("store").grpc, path(&cluster, "pki/scheduler"));
    for words in [&["backup", &file][..], &["restore", "--yes", &file]] {
        let error =
            cluster.fails(&[&["muster"], words, &["--store", &store, "--credentials", &scheduler]].concat(), "");
        assert!(error.contains("administrator"), "{error}");
    }

    // A backup that fails keeps the file that was there, and leaves no other.
    assert!(fs::read_to_string(&file).unwrap() == whole);
    assert!(fs::read_dir(cluster.dir()).unwrap().all(|it| !it.unwrap().file_name().to_string_lossy().starts_with('.')));
    assert_eq!(cluster.get("configmaps/witness").await, witness);
}

async fn holds_the_fixture(cluster: &Cluster) {
    assert_eq!(cluster.get("replicationcontrollers/web").await["metadata"]["uid"], FIXTURE_UID);
    assert_eq!(name(&cluster.ready_pods("web", 1).await[0]), "web-pv75c");
    let rival = json!({"metadata": {"name": "rival"}, "spec": {"clusterIP": "10.96.0.80", "ports": [{"port": 80}]}});
    assert_eq!(cluster.call(Method::POST, "services", Some(&rival)).await.unwrap_err().reason, Reason::Invalid);
}

/// The fixtures stand for what users hold, so they are never made anew. A new format gets fixtures of its own.
#[tokio::test]
async fn a_data_folder_and_a_backup_of_format_1_open() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("store")).unwrap();
    fs::copy(Path::new(FIXTURES).join("format-1.redb"), folder.path().join("store/muster.redb")).unwrap();
    let cluster = support::cluster().simulated(1).start_in(folder).await;
    holds_the_fixture(&cluster).await;

    cluster.delete("services/web").await;
    cluster.delete("replicationcontrollers/web").await;
    cluster.ready_pods("web", 0).await;
    succeeds(&cluster, &["restore", "--yes", &format!("{FIXTURES}/format-1.backup")], "");
    holds_the_fixture(&cluster).await;
}
