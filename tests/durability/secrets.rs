//! Secrets at rest.

use std::fs;
use std::path::Path;
use std::process::Command;

use http::Method;
use muster_testkit::{Cluster, Etcd, Signal};
use serde_json::json;

use crate::support;

const VALUE: &str = "correct horse battery";
const IN_BASE64: &str = "Y29ycmVjdCBob3JzZSBiYXR0ZXJ5";
/// Stands in a ConfigMap, to show that a search would find the value.
const PUBLIC: &str = "nothing to hide here";

fn holds(bytes: &[u8], text: &str) -> bool {
    String::from_utf8_lossy(bytes).contains(text)
}

fn contents(folder: &Path) -> Vec<u8> {
    fs::read_dir(folder).unwrap().flat_map(|entry| fs::read(entry.unwrap().path()).unwrap()).collect()
}

/// Leaves it stopped. The Secret has been created, restored from a backup, and read after a restart.
async fn use_a_secret(cluster: &mut Cluster) {
    cluster.create("configmaps", &json!({"metadata": {"name": "a"}, "data": {"a": PUBLIC}})).await;
    cluster.create("secrets", &json!({"metadata": {"name": "a"}, "stringData": {"a": VALUE}})).await;
    for data in [json!({"a": VALUE}), json!(VALUE), json!({"a": [VALUE]}), json!({"a/b": IN_BASE64})] {
        let secret = json!({"metadata": {"name": "b"}, "data": data});
        let refusal = format!("{:?}", cluster.call(Method::POST, "secrets", Some(&secret)).await.unwrap_err());
        assert!(!refusal.contains(VALUE) && !refusal.contains(IN_BASE64), "{refusal}");
    }
    let backup = cluster.succeeds(&["muster", "backup", "-", "--data-dir", &cluster.dir().to_string_lossy()], "");
    cluster.succeeds(&["muster", "restore", "-", "--yes", "--data-dir", &cluster.dir().to_string_lossy()], &backup);
    cluster.stop(Signal::TERM);
    cluster.start().await;
    assert_eq!(cluster.get("secrets/a").await["data"]["a"], IN_BASE64);
    cluster.stop(Signal::TERM);
    let logs = contents(&cluster.dir().join("logs"));
    assert!(!holds(&logs, VALUE) && !holds(&logs, IN_BASE64));
}

#[tokio::test]
async fn a_secret_is_not_in_the_data_file_and_opens_only_with_its_key() {
    let mut cluster = support::cluster().env([("MUSTER_LOG", "debug")]).start().await;
    use_a_secret(&mut cluster).await;
    let file = fs::read(cluster.dir().join("store/muster.redb")).unwrap();
    assert!(holds(&file, PUBLIC) && !holds(&file, IN_BASE64) && !holds(&file, VALUE));

    fs::write(cluster.dir().join("other.key"), format!("{}=", "A".repeat(43))).unwrap();
    let version = || fs::read(cluster.dir().join("store/muster.version")).unwrap();
    let before = version();
    for (flag, why) in [
        (None, "give --encryption-key-file"),
        (Some("--encryption-key-file=other.key"), "another key than other.key"),
        (Some("--encryption-key-file=absent.key"), "cannot read the encryption key absent.key"),
        (Some("--encryption-key-file=kubeconfig"), "is not 32 bytes in base64"),
    ] {
        let mut store = Command::new(env!("CARGO_BIN_EXE_muster"));
        store.args(["store", "--listen=127.0.0.1:0", "--credentials=pki/store", "--data-dir=store"]).args(flag);
        let ended = store.current_dir(cluster.dir()).output().unwrap();
        assert!(!ended.status.success() && holds(&ended.stderr, why), "{}", String::from_utf8_lossy(&ended.stderr));
    }
    assert_eq!(version(), before);
    cluster.start().await;
    assert_eq!(cluster.get("secrets/a").await["data"]["a"], IN_BASE64);
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_secret_is_not_in_etcd() {
    let etcd = Etcd::start(1, false);
    use_a_secret(&mut support::cluster().flags(etcd.flags()).start().await).await;
    let words = ["--endpoints", &etcd.urls()[0], "get", "--prefix", "/muster/"];
    let stored = Command::new("etcdctl").args(words).output().unwrap().stdout;
    assert!(holds(&stored, PUBLIC) && !holds(&stored, IN_BASE64) && !holds(&stored, VALUE));
}
