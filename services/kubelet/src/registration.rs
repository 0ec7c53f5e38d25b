//! Creates the Node, and keeps on it the address at which its kubelet answers. Its status is the node controller's.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, bail};
use muster_control::{Feed, Store, Update, writes};
use muster_objects::well_known::{KUBELET_ADDRESS_ANNOTATION, NODES};
use muster_objects::{Labels, Reason};
use muster_proto::v1::{Collection, Target, Write};
use serde::Deserialize;
use serde_json::json;

use crate::machine::Machine;

/// Two kubelets that were given one name take the annotation from each other, and must do so slowly.
const REPAIR_PAUSE: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
struct Node {
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    labels: Labels,
    annotations: Labels,
}

pub struct Registration<'a> {
    pub store: &'a Store,
    pub machine: &'a Machine,
    pub address: SocketAddr,
    pub labels: BTreeMap<String, String>,
}

impl Registration<'_> {
    /// Ends only if the store refuses the node.
    pub async fn keep(self) -> Result<()> {
        let (name, mut is_registered) = (&self.machine.name, false);
        let collection = Collection { field_selector: format!("metadata.name={name}"), ..Collection::all(NODES) };
        let mut feed = Feed::<Node>::new(self.store, collection, |object| serde_json::from_slice(&object.json));
        loop {
            let node = match feed.next().await {
                Update::Listed { objects, .. } => objects.into_values().next(),
                Update::Changed { mut changes, .. } if !changes.is_empty() => changes.pop().and_then(|(_, node)| node),
                Update::Interrupted(error) if error.reason == Reason::Forbidden && !is_registered => {
                    bail!("cannot register: {error}")
                }
                Update::Changed { .. } | Update::Interrupted(_) => continue,
            };
            match node {
                None if is_registered => {
                    tracing::warn!(node = name, "the Node was deleted: restart the kubelet to register again")
                }
                Some(node) if is_registered => self.repair(&node).await,
                node => is_registered = Box::pin(self.register(node)).await?,
            }
        }
    }

    /// False if another writer came first, which the watch is about to show.
    async fn register(&self, existing: Option<Node>) -> Result<bool> {
        let has_labels =
            |node: &Node| self.labels.iter().all(|(key, value)| node.metadata.labels.get(key) == Some(value));
        let write = match existing {
            Some(node) if self.is_announced(&node) && has_labels(&node) => return Ok(true),
            Some(_) => self.patch(&self.labels),
            None => self.creation(),
        };
        match self.store.write(&[write]).await.pop().map(|outcome| outcome.result) {
            Some(Err(error)) if matches!(error.reason, Reason::AlreadyExists | Reason::NotFound) => Ok(false),
            Some(Err(error)) => bail!("cannot register the node {}: {error}", self.machine.name),
            _ => Ok(true),
        }
    }

    /// Labels are left as the user has edited them.
    async fn repair(&self, node: &Node) {
        if !self.is_announced(node) {
            if let Some(Err(error)) =
                Box::pin(self.store.write(&[self.patch(&BTreeMap::new())])).await.pop().map(|outcome| outcome.result)
            {
                tracing::warn!(%error, "cannot restore the kubelet's address on its Node");
            }
            tokio::time::sleep(REPAIR_PAUSE).await;
        }
    }

    fn is_announced(&self, node: &Node) -> bool {
        node.metadata.annotations.get(KUBELET_ADDRESS_ANNOTATION) == Some(&self.address.to_string())
    }

    fn patch(&self, labels: &BTreeMap<String, String>) -> Write {
        let patch = json!({"metadata": {"labels": labels, "annotations": {KUBELET_ADDRESS_ANNOTATION: self.address}}});
        writes::merge_patch(Target::new(NODES, "", &self.machine.name), &patch)
    }

    /// It has its capacity from its first version on, and no conditions.
    fn creation(&self) -> Write {
        let info = self.machine.info();
        let system = info.system_info.unwrap_or_default();
        let addresses: Vec<_> =
            info.addresses.iter().map(|each| json!({"type": each.r#type, "address": each.address})).collect();
        let node = json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": info.name, "labels": self.labels, "annotations": {KUBELET_ADDRESS_ANNOTATION: self.address}},
            "status": {
                "capacity": info.capacity,
                "allocatable": info.allocatable,
                "addresses": addresses,
                "daemonEndpoints": {"kubeletEndpoint": {"Port": self.address.port()}},
                "nodeInfo": {
                    "machineID": system.machine_id,
                    "systemUUID": system.system_uuid,
                    "bootID": system.boot_id,
                    "kernelVersion": system.kernel_version,
                    "osImage": system.os_image,
                    "containerRuntimeVersion": system.container_runtime_version,
                    "kubeletVersion": system.kubelet_version,
                    "kubeProxyVersion": "",
                    "operatingSystem": system.operating_system,
                    "architecture": system.architecture,
                },
            },
        });
        writes::create(NODES, "", &node)
    }
}
