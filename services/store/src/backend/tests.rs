//! One suite for every back end.

use clap::Parser;
use muster_testkit::{Etcd as Server, eventually};

use super::etcd::{COMPACT_AFTER_BYTES, Etcd, EtcdFlags};
use super::file::DataFile;
use super::memory::Memory;
use super::*;

fn head(version: u64) -> Head {
    Head { format: 1, epoch: 1, version }
}

fn put(key: &str, value: impl Into<Bytes>) -> Entry {
    Entry { key: key.into(), value: Some(value.into()) }
}

async fn everything(backend: &mut impl Backend) -> Vec<(String, Bytes)> {
    let mut all = Vec::<(String, Bytes)>::new();
    loop {
        let page = backend.page(all.last().map_or("", |(key, _)| key)).await.unwrap();
        if page.is_empty() {
            return all;
        }
        all.extend(page);
    }
}

async fn keeps_the_contract<B: Backend>(open: impl AsyncFn() -> B) {
    let mut backend = open().await;
    assert_eq!((backend.head().await.unwrap(), everything(&mut backend).await), (None, vec![]));

    // A commit needs the head that it expects, and is all or nothing.
    assert!(!backend.commit(Some(head(0)), head(1), vec![put("x", "0")]).await.unwrap());
    assert!(backend.commit(None, head(2), vec![put("b", "1"), put("a", "2")]).await.unwrap());
    assert!(!backend.commit(None, head(9), vec![put("x", "0")]).await.unwrap());
    assert!(!backend.commit(Some(Head { epoch: 0, ..head(2) }), head(9), vec![put("x", "0")]).await.unwrap());
    assert!(backend.commit(Some(head(2)), head(3), vec![Entry { key: "b".into(), value: None }]).await.unwrap());
    assert_eq!(everything(&mut backend).await, [("a".into(), "2".into())]);

    // The fullest commits fit, and more than a page of either sort comes back.
    let mut version = 3;
    let many = |round| (0..MAX_COMMIT_ENTRIES).map(|index| put(&format!("many/{round}/{index}"), "3")).collect();
    let large = |round| vec![put(&format!("large/{round:02}"), vec![b'x'; MAX_COMMIT_BYTES - 8])];
    for entries in (0..10).map(many).chain((0..13).map(large)) {
        assert!(backend.commit(Some(head(version)), head(version + 1), entries).await.unwrap());
        version += 1;
    }
    drop(backend);
    let mut backend = open().await;
    let all = everything(&mut backend).await;
    assert_eq!((backend.head().await.unwrap(), all.len()), (Some(head(version)), 1 + 10 * MAX_COMMIT_ENTRIES + 13));
    assert!(all.is_sorted_by_key(|(key, _)| key));
}

async fn connect(server: &Server) -> Etcd {
    #[derive(Parser)]
    #[command(no_binary_name = true)]
    struct Flags {
        #[command(flatten)]
        etcd: EtcdFlags,
    }
    Etcd::connect(&Flags::parse_from(server.flags()).etcd).await.unwrap()
}

#[tokio::test]
async fn memory_keeps_the_contract() {
    let memory = Memory::default();
    keeps_the_contract(async || memory.clone()).await;
}

#[tokio::test]
async fn the_data_file_keeps_the_contract() {
    let folder = tempfile::tempdir().unwrap();
    keeps_the_contract(async || DataFile::new(folder.path())).await;
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn etcd_keeps_the_contract() {
    for tls in [false, true] {
        let server = Server::start(1, tls);
        keeps_the_contract(async || connect(&server).await).await;
    }
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn etcd_is_compacted_as_it_is_written() {
    use muster_foreign_proto::etcd::etcdserverpb::{RangeRequest, kv_client::KvClient};

    let server = Server::start(1, false);
    let (mut backend, mut last) = (connect(&server).await, None);
    for version in 0..=2 * (COMPACT_AFTER_BYTES >> 20) as u64 {
        assert!(backend.commit(last, head(version), vec![put("a", vec![b'x'; 1 << 20])]).await.unwrap());
        last = Some(head(version));
    }
    let mut client =
        KvClient::new(muster_rpc::client::plain_channel(server.urls()[0].trim_start_matches("http://")).unwrap());
    let early = RangeRequest { key: "any".into(), revision: 5, ..RangeRequest::default() };
    let refusal = eventually("compaction", async || client.range(early.clone()).await.map_or_else(Ok, Err)).await;
    assert!(refusal.message().contains("compacted"), "{refusal}");
}

#[tokio::test]
async fn a_damaged_data_file_is_reported_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut backend) = (folder.path().join("muster.redb"), DataFile::new(folder.path()));
    backend.commit(None, head(1), vec![put("a", "a value to find")]).await.unwrap();
    drop(backend);
    let whole = std::fs::read(&path).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.windows(15).position(|window| window == b"a value to find").unwrap()] ^= 1;

    for damaged in [Vec::new(), b"not a database".repeat(1000), whole[..whole.len() / 2].to_vec(), flipped] {
        std::fs::write(&path, &damaged).unwrap();
        assert!(DataFile::new(folder.path()).head().await.is_err(), "{} bytes", damaged.len());
        assert!(std::fs::read(&path).unwrap() == damaged, "{} bytes were overwritten", damaged.len());
    }
}
