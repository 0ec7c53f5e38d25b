//! The last Services, endpoints and nodes on the machine's own disk, for a start while the store is away.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use muster_control::{Cache, Checkpoint, Update};
use muster_objects::Key;
use muster_objects::network::Ipv4Net;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::catalog::Catalog;
use crate::proxy::Proxy;
use crate::topology::Topology;
use crate::views::{Service, Slice};

/// The store gets this long to answer first. The kubelet waits longer, so its pods find their network ready.
const STORE_PATIENCE: Duration = Duration::from_secs(2);
/// Changes gather for this long, and the rest comes after each write, since a large cluster's file is megabytes.
const GATHERING: Duration = Duration::from_millis(500);
const REST: Duration = Duration::from_millis(2500);

#[derive(Serialize, Deserialize)]
struct Content {
    node: String,
    cluster: Ipv4Net,
    topology: Topology,
    services: Views<Service>,
    slices: Views<Slice>,
}

/// Each with its namespace and name.
type Views<V> = Vec<(Arc<str>, Arc<str>, Arc<V>)>;

fn views<V>(cache: &Cache<V>) -> Views<V> {
    cache.iter().map(|(key, view)| (key.namespace.clone(), key.name.clone(), view.clone())).collect()
}

fn listed<V>(views: Views<V>) -> Update<V> {
    let objects =
        views.into_iter().filter_map(|(namespace, name, view)| Some((Key { namespace, name }, Arc::into_inner(view)?)));
    Update::Listed { objects: objects.collect(), version: 0 }
}

pub fn checkpoint(data_dir: &Path) -> Checkpoint {
    Checkpoint::new(data_dir.join("network.json"))
}

impl Proxy {
    /// Falls back on what was saved if the store is away, and saves each change, for ever.
    pub async fn keep_saved(&self) -> Result<()> {
        let Some(checkpoint) = &self.checkpoint else { return std::future::pending().await };
        let (mut catalog, mut topology) = (self.catalog.subscribe(), self.topology.subscribe());
        let content = checkpoint.load().await;
        let answered = async {
            catalog.wait_for(Catalog::is_complete).await?;
            topology.wait_for(Option::is_some).await.map(drop)
        };
        let is_late = timeout(STORE_PATIENCE, answered).await.is_err();
        content.filter(|_| is_late).into_iter().for_each(|content| self.resume(content));
        loop {
            sleep(GATHERING).await;
            let revision = catalog.borrow().revision;
            topology.mark_unchanged();
            let is_saved = self.save().await;
            sleep(REST).await;
            if is_saved {
                tokio::select! {
                    news = catalog.wait_for(|catalog| catalog.revision != revision) => news.map(drop)?,
                    news = topology.changed() => news?,
                }
            }
        }
    }

    /// Whatever the store has told already stands.
    fn resume(&self, Content { node, cluster, topology, services, slices }: Content) {
        if node != self.node || cluster != self.cluster {
            return tracing::warn!(node, %cluster, "ignoring the checkpoint of another node or pod network");
        }
        tracing::warn!("the store does not answer: serving the saved Services and routes");
        self.catalog.send_modify(|catalog| {
            if catalog.services.version().is_none() {
                catalog.update_services(listed(services));
            }
            if catalog.slices.version().is_none() {
                catalog.update_slices(listed(slices));
            }
        });
        if self.topology.borrow().is_none() {
            self.topology.send_replace(Some(topology));
        }
    }

    /// Says whether nothing is left to save.
    pub async fn save(&self) -> bool {
        match self.checkpoint.as_ref().and_then(|checkpoint| Some((checkpoint, Checkpoint::encode(&self.content()?)))) {
            Some((checkpoint, encoded)) => checkpoint.save(encoded).await,
            None => true,
        }
    }

    /// Unset until all is known, so that half of it never replaces a whole file.
    fn content(&self) -> Option<Content> {
        let catalog = self.catalog.borrow();
        let topology = self.topology.borrow().clone().filter(|_| catalog.is_complete())?;
        let (services, slices) = (views(&catalog.services), views(&catalog.slices));
        Some(Content { node: self.node.clone(), cluster: self.cluster, topology, services, slices })
    }
}
