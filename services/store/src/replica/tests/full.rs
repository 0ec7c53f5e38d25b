//! A back end that has no room left.

use std::process::{Child, Command, Stdio};

use muster_testkit::free_port;

use super::*;
use crate::backend::etcd::{Etcd, EtcdFlags};

#[tokio::test]
async fn a_store_starts_on_a_full_back_end_for_reads_and_writes_once_there_is_room() {
    let (rig, memory) = (Rig::new(), Memory::default());
    let first = rig.start(&Wire::to(&memory)).await;
    add(&first.store, "a").await;
    memory.0.lock().unwrap().room = Some(0);
    let refuses = async |store: &Running| {
        let refusal = store.store.try_writes(&[create("pods", &pod("b"))]).await.remove(0).result.unwrap_err();
        assert_eq!(refusal.message, "cannot write to memory: it is full");
        store.has("a").await.unwrap();
    };
    refuses(&first).await;
    drop(first);
    let second = rig.start(&Wire::to(&memory)).await;
    eventually("a read", async || second.has("a").await).await;
    so("no writer", || !second.follows()).await;
    refuses(&second).await;
    memory.0.lock().unwrap().room = None;
    add(&second.store, "b").await;
}

struct SmallEtcd(Child);

impl Drop for SmallEtcd {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn an_etcd_full_of_history_recovers_and_one_full_of_objects_says_so() {
    let (rig, folder) = (Rig::new(), tempfile::tempdir().unwrap());
    let [url, peer] = [(); 2].map(|()| format!("http://127.0.0.1:{}", free_port()));
    let mut etcd = Command::new("etcd");
    etcd.args(["--listen-client-urls", &url, "--advertise-client-urls", &url, "--listen-peer-urls", &peer]);
    etcd.args(["--quota-backend-bytes", "2097152", "--data-dir"]).arg(folder.path()).stderr(Stdio::null());
    let _etcd = SmallEtcd(etcd.spawn().unwrap());
    let start = async || {
        let flags = EtcdFlags { etcd: vec![url.parse().unwrap()], ..EtcdFlags::default() };
        rig.start_with(async move || Etcd::connect(&flags).await.unwrap(), None).await
    };
    let bulk = |round: usize| json!({"x": format!("{round}{}", "x".repeat(200_000))});
    let fill = async |store: &Running, write: &dyn Fn(usize) -> muster_proto::v1::Write| {
        for round in 0..200 {
            let written = store.store.try_writes(&[write(round)]).await.remove(0).result;
            if written.is_err_and(|refusal| refusal.message.contains("out of space")) {
                return;
            }
        }
        panic!("etcd never filled up");
    };

    let first = start().await;
    add(&first.store, "a").await;
    fill(&first, &|round| patch(&pod_target("a"), &json!({"metadata": {"annotations": bulk(round)}}))).await;
    add(&first.store, "b").await;

    let large = |round| create("configmaps", &json!({"metadata": {"generateName": "c"}, "data": bulk(round)}));
    fill(&first, &large).await;
    first.has("b").await.unwrap();
    drop(first);
    let second = start().await;
    eventually("a read", async || second.has("b").await).await;
    fill(&second, &large).await;
}
