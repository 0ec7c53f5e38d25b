//! The `kube` crate's watcher, on which Rust's operators are built.

use std::collections::BTreeMap;

use futures_util::{Stream, StreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, ResourceExt};
use muster_testkit::eventually;
use serde_json::json;

use super::connect::editor;
use crate::support;

const PATIENCE: std::time::Duration = std::time::Duration::from_secs(90);

/// What a reflector would hold: each map's value by its name.
#[derive(Default)]
struct Cache {
    held: BTreeMap<String, String>,
    is_listing: bool,
    lists: usize,
}

impl Cache {
    async fn follow_until(
        &mut self,
        events: &mut (impl Stream<Item = watcher::Result<Event<ConfigMap>>> + Unpin),
        wanted: &[(&str, &str)],
    ) {
        while self.is_listing || !self.held.iter().map(|(name, value)| (&**name, &**value)).eq(wanted.iter().copied()) {
            let next = tokio::time::timeout(PATIENCE, events.next()).await;
            match next.unwrap_or_else(|_| panic!("{:?} never became {wanted:?}", self.held)).unwrap() {
                Ok(Event::Init) => (self.held, self.is_listing) = (BTreeMap::new(), true),
                Ok(Event::InitDone) => (self.is_listing, self.lists) = (false, self.lists + 1),
                Ok(Event::InitApply(map) | Event::Apply(map)) => {
                    self.held.insert(map.name_any(), map.data.unwrap()["value"].clone());
                }
                Ok(Event::Delete(map)) => assert!(self.held.remove(&map.name_any()).is_some()),
                // A service is restarting, or the history has gone with it.
                Err(_) => {}
            }
        }
    }
}

async fn apply(maps: &Api<ConfigMap>, name: &str, label: &str, value: &str) {
    let metadata = json!({"name": name, "labels": {"watched": label}});
    let map =
        Patch::Apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"value": value}}));
    eventually("an apply", async || maps.patch(name, &PatchParams::apply("test"), &map).await).await;
}

#[tokio::test]
async fn the_kube_crates_watcher_follows_changes_through_restarts() {
    let cluster = support::cluster().start().await;
    let maps = Api::<ConfigMap>::default_namespaced(editor(&cluster, "operator").await);
    let selected = watcher::Config::default().labels("watched=yes");
    for config in [selected.clone().page_size(2), selected.streaming_lists()] {
        for name in ["a", "b", "c"] {
            apply(&maps, name, "yes", "1").await;
        }
        let (mut cache, mut events) = (Cache::default(), watcher(maps.clone(), config).default_backoff().boxed());
        cache.follow_until(&mut events, &[("a", "1"), ("b", "1"), ("c", "1")]).await;

        apply(&maps, "b", "no", "1").await;
        maps.delete("c", &DeleteParams::default()).await.unwrap();
        apply(&maps, "a", "yes", "2").await;
        cache.follow_until(&mut events, &[("a", "2")]).await;

        cluster.kill("gateway").await;
        apply(&maps, "a", "yes", "3").await;
        cache.follow_until(&mut events, &[("a", "3")]).await;
        assert_eq!(cache.lists, 1, "the watch resumes");

        cluster.kill("store").await;
        apply(&maps, "b", "yes", "4").await;
        cache.follow_until(&mut events, &[("a", "3"), ("b", "4")]).await;
    }
}
