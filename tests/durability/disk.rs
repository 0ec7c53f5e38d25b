//! A cluster on a disk that fills up, and on a data file that is damaged.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::Command;

use http::Method;
use muster_control::{Controller, Outcome, Plan, writes};
use muster_objects::Key;
use muster_objects::Reason;
use muster_rpc::Identity;
use muster_testkit::objects::{pod, replication_controller};
use muster_testkit::{Cluster, Signal, eventually, is_alive, isolated, signal, until};
use serde_json::json;
use tokio::sync::mpsc;

use crate::support;

fn fill(file: &Path) {
    let mut filler = File::options().append(true).create(true).open(file).unwrap();
    let full = std::iter::repeat_with(|| filler.write_all(&[1; 4096])).find_map(Result::err).unwrap();
    assert_eq!(full.kind(), ErrorKind::StorageFull);
}

/// On a full disk `cluster.json` cannot be brought up to date.
fn store_pid() -> Option<u32> {
    let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.into_iter().find(|pid| {
        let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        words.split('\0').nth(3) == Some("store")
    })
}

async fn refuses_writes_and_serves_reads(cluster: &Cluster) {
    let write = async || cluster.call(Method::POST, "pods", Some(&pod("refused"))).await.unwrap_err();
    let refusal = until("a refusal that names the cause", write, |it| it.message.contains("the disk is full")).await;
    assert!(refusal.reason == Reason::ServiceUnavailable && refusal.message.contains("muster.redb"), "{refusal}");
    assert_eq!(cluster.items("pods").await.len(), 1);
    assert!(
        cluster
            .succeeds(&["muster", "backup", "-", "--data-dir", cluster.dir().to_str().unwrap()], "")
            .contains("pods/default/web-")
    );
}

/// Like the node controller, it has grounds for a deletion that may lapse. It passes on how the deletion ended.
struct Evictor {
    unplanned: Option<Key>,
    ended: mpsc::Sender<Outcome>,
}

impl Controller for Evictor {
    type Key = Key;
    const DELETIONS_PERISH: bool = true;

    async fn observe(&mut self) -> Vec<Key> {
        match self.unplanned.take() {
            Some(pod) => vec![pod],
            None => std::future::pending().await,
        }
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        std::iter::empty()
    }

    fn plan(&mut self, pod: &Key, _: jiff::Timestamp) -> Plan {
        Plan { writes: vec![writes::delete(writes::target("pods", pod), Default::default(), None)], again_after: None }
    }

    fn applied(&mut self, _: &Key, _: &[muster_proto::v1::Write], outcomes: &[Outcome]) {
        let _ = self.ended.try_send(outcomes[0].clone());
    }
}

async fn a_refused_eviction_is_not_repeated(cluster: &Cluster, pod: &str) {
    let (store, (ended, mut outcomes)) = (cluster.store(&Identity::administrator()), mpsc::channel(1));
    let evictor = Evictor { unplanned: Some(Key::new("default", pod)), ended };
    tokio::select! {
        never = muster_control::run(evictor, &store) => match never {},
        outcome = eventually("the eviction's end", async || outcomes.try_recv()) => {
            assert!(outcome.result.unwrap_err().is_transient());
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_full_disk_refuses_writes_while_all_else_goes_on() {
    isolated("disk::a_full_disk_refuses_writes_while_all_else_goes_on", async {
        fs::create_dir("/run/small").unwrap();
        let mount = Command::new("mount").args(["-t", "tmpfs", "-o", "size=16m", "none", "/run/small"]).status();
        assert!(mount.unwrap().success());
        let cluster = support::cluster().nodes(1).start_in(tempfile::tempdir_in("/run/small").unwrap()).await;
        cluster.create("replicationcontrollers", &replication_controller("web", 1)).await;
        let running = cluster.ready_pods("web", 1).await.remove(0);
        let (processes, filler) = (cluster.processes(), Path::new("/run/small/filler"));

        fill(filler);
        refuses_writes_and_serves_reads(&cluster).await;
        a_refused_eviction_is_not_repeated(&cluster, running["metadata"]["name"].as_str().unwrap()).await;
        for _ in 0..2 {
            fill(filler);
            let old = store_pid().unwrap();
            signal(old, Signal::KILL);
            until("another store", async || store_pid(), |new| new.is_some_and(|new| new != old)).await;
            refuses_writes_and_serves_reads(&cluster).await;
        }

        let store = store_pid();
        fs::remove_file(filler).unwrap();
        let patch = json!({"spec": {"replicas": 2}});
        eventually("a write", async || cluster.call(Method::PATCH, "replicationcontrollers/web", Some(&patch)).await)
            .await;
        let pods = cluster.ready_pods("web", 2).await;
        let same = pods.iter().find(|pod| pod["metadata"]["uid"] == running["metadata"]["uid"]).unwrap();
        assert_eq!(same["status"]["containerStatuses"], running["status"]["containerStatuses"]);
        assert_eq!((cluster.items("pods").await.len(), store_pid()), (2, store));
        assert!(processes.iter().all(|each| each.service == "store" || is_alive(each.pid)), "{processes:?}");
    })
    .await;
}

#[tokio::test]
async fn damage_to_the_last_write_of_a_killed_store_stops_the_start_and_changes_nothing() {
    let mut cluster = support::cluster().start().await;
    let (folder, file) = (cluster.dir().to_owned(), cluster.dir().join("store/muster.redb"));
    cluster.create("configmaps", &json!({"metadata": {"name": "last"}, "data": {"a": "the last write"}})).await;
    // A copy of the file of a store that is not writing is what a kill would leave.
    let store = cluster.process("store").pid;
    signal(store, Signal::STOP);
    let (mut damaged, seal) = (fs::read(&file).unwrap(), fs::read(file.with_extension("version")).unwrap());
    signal(store, Signal::CONT);
    cluster.stop(Signal::TERM);
    let places: Vec<_> = (0..damaged.len()).filter(|place| damaged[*place..].starts_with(b"the last write")).collect();
    places.into_iter().for_each(|place| damaged[place] ^= 1);
    fs::write(&file, &damaged).unwrap();
    fs::write(file.with_extension("version"), seal).unwrap();

    let error = cluster.fails(&["muster", "up", "--port=0", "--nodes=0", "--data-dir", folder.to_str().unwrap()], "");
    assert!(error.contains(&format!("the data file {}: it is damaged", file.display())), "{error}");
    assert!(fs::read(&file).unwrap() == damaged);
}
