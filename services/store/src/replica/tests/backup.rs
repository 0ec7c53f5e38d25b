use futures_util::{TryStreamExt, stream};
use muster_proto::v1::backup_service_client::BackupServiceClient;
use muster_proto::v1::{BackupObject, BackupRequest, BackupSummary, Collection, ListRequest, RestoreRequest};

use super::*;
use crate::backend::Backend;
use crate::backend::memory::Fault;
use crate::journal::{Journal, layout};
use crate::writer::{Contents, Writer};

const UNKNOWN: &str = "widgets.example.com//w";

fn object(key: &str, json: &serde_json::Value) -> BackupObject {
    BackupObject { key: key.into(), json: json.to_string().into() }
}

fn stored_pod(name: &str) -> BackupObject {
    object(&format!("pods/default/{name}"), &json!({"metadata": {"namespace": "default", "name": name}}))
}

fn contents(version: u64, objects: Vec<BackupObject>) -> anyhow::Result<Contents> {
    let mut contents = Contents::new(BackupSummary { format: 1, version, objects: objects.len() as u64 })?;
    objects.into_iter().try_for_each(|object| contents.add(object)).map(|()| contents)
}

#[tokio::test]
async fn a_restore_through_a_follower_replaces_everything_and_expires_every_reader() {
    let (rig, memory) = (Rig::new(), Memory::default());
    let (stores, _) = pair(&rig, &memory).await;
    let follower = &stores[1];
    let mut backups = BackupServiceClient::new(rig.channel(&Identity::administrator(), follower));
    add(&follower.store, "kept").await;
    let parts: Vec<_> = backups.backup(BackupRequest {}).await.unwrap().into_inner().try_collect().await.unwrap();
    let mut objects = parts[0].objects.clone();
    objects.push(object(UNKNOWN, &json!({"metadata": {"name": "w"}})));
    let summary = Some(BackupSummary { format: 1, version: 5000, objects: objects.len() as u64 });

    let before = add(&follower.store, "dropped").await;
    let mut list = ListRequest { collection: Some(Collection::all("pods")), limit: 1, ..ListRequest::default() };
    list.continue_token = follower.store.list(list.clone()).await.unwrap().continue_token;
    let watches = [stores[0].watch(before).await.unwrap(), follower.watch(before).await.unwrap()];
    let short = RestoreRequest { summary, objects: objects[1..].into() };
    assert!(backups.restore(stream::iter([short])).await.unwrap_err().message().contains("it ends after"));
    follower.has("dropped").await.unwrap();
    backups.restore(stream::iter([RestoreRequest { summary, objects }])).await.unwrap();

    for (store, watch) in stores.iter().zip(watches) {
        assert_eq!(store.has("dropped").await.unwrap_err().reason, Reason::NotFound);
        assert!(store.store.get(pod_target("kept"), Subresource::Unspecified).await.unwrap().resource_version > 5000);
        assert_eq!(watch.try_collect::<Vec<_>>().await.unwrap_err().reason, Reason::Expired);
        assert_eq!(store.watch(before).await.err().unwrap().reason, Reason::Expired);
        assert_eq!(store.store.list(list.clone()).await.unwrap_err().reason, Reason::Expired);
    }
    let parts: Vec<_> = backups.backup(BackupRequest {}).await.unwrap().into_inner().try_collect().await.unwrap();
    assert!(parts[0].objects.iter().any(|object| object.key == UNKNOWN));
    let mut gateway = BackupServiceClient::new(rig.channel(&Service::Gateway.identity(), follower));
    assert_eq!(gateway.backup(BackupRequest {}).await.unwrap_err().code(), tonic::Code::PermissionDenied);
}

#[test]
fn a_bad_backup_is_refused_with_its_fault() {
    let named = json!({"metadata": {"name": "a"}});
    let cases = [
        (vec![stored_pod("a"), stored_pod("a")], "twice"),
        (vec![object("pods", &named)], "damaged"),
        (vec![object("~writer//a", &named)], "no object's key"),
        (vec![object("pods/default/b", &named)], "metadata names"),
        (vec![object("pods//a", &named)], "namespace does not suit"),
        (vec![object(UNKNOWN, &json!([]))], "no metadata"),
        (vec![BackupObject { key: UNKNOWN.into(), json: "{".into() }], "not JSON"),
        (vec![object(UNKNOWN, &json!({"metadata": {}, "data": "x".repeat(1 << 21)}))], "the limit is"),
    ];
    for (objects, fault) in cases {
        let refusal = format!("{:#}", contents(1, objects).err().unwrap());
        assert!(refusal.contains(fault), "{refusal}");
    }
    assert!(contents(u64::MAX, Vec::new()).is_err());
}

/// Restores pods named for `batch` with a store that crashes after `commits`. Gives whether that was answered.
async fn restore_until(memory: &Memory, batch: &str, commits: usize, faults: &[Option<Fault>]) -> bool {
    let (writer, writes) = Writer::new(Journal::open(memory.clone()).await.unwrap(), policy("10.96.0.0/16"));
    let pods = (0..130).map(|index| stored_pod(&format!("{batch}{index}"))).collect();
    memory.0.lock().map(|mut it| (it.room, it.faults) = (Some(it.commits + commits), faults.to_vec().into())).unwrap();
    let stores = async {
        writer.run().await.unwrap();
        if let Some(head) = memory.clone().head().await.unwrap() {
            let state = crate::state::SharedState::new(layout::load(&mut memory.clone(), head.version).await.unwrap());
            let _ = Journal::new(memory.clone(), state, head, None).finish_restore().await;
        }
    };
    let restore = async move { writes.restore(contents(0, pods).unwrap()).await.is_ok() };
    let (answered, ()) = tokio::join!(restore, stores);
    memory.0.lock().map(|mut it| (it.room, it.faults) = Default::default()).unwrap();
    answered
}

#[tokio::test(start_paused = true)]
async fn wherever_a_restore_stops_the_next_store_finds_all_of_it_or_none() {
    let crashes = (0..60).step_by(3).map(|commits| (commits, Vec::new()));
    let faults = [Fault::RequestLost, Fault::ReplyLost, Fault::Delayed].into_iter();
    let faults = faults.flat_map(|fault| (0..5).map(move |at| (1000, [vec![None; at], vec![Some(fault)]].concat())));
    let mut outcomes = std::collections::BTreeSet::new();
    for (commits, faults) in crashes.chain(faults) {
        let memory = Memory::default();
        assert!(restore_until(&memory, "old", 1000, &[]).await);
        let answered = restore_until(&memory, "new", commits, &faults).await;
        Journal::open(memory.clone()).await.unwrap().finish_restore().await.unwrap();
        let keys: Vec<_> = memory.0.lock().unwrap().objects.keys().cloned().collect();
        let count = |batch| keys.iter().filter(|key| key.starts_with(&format!("pods/default/{batch}"))).count();
        let found = (count("old"), count("new"));
        assert!(found == (0, 130) || (found == (130, 0) && !answered), "{found:?} after {commits} and {faults:?}");
        assert!(memory.clone().page("~").await.unwrap().is_empty());
        outcomes.insert(found);
    }
    assert_eq!(outcomes.len(), 2);
}
