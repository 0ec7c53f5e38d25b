//! Creates the Node unless a join has, keeps on it the address at which its kubelet answers, and learns the pod range
//! from it. Its status is the node controller's.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use muster_control::{Feed, Store, Update, writes};
use muster_objects::well_known::{KUBELET_ADDRESS_ANNOTATION, NODES, PROXY_ADDRESS_ANNOTATION, SIMULATED_ANNOTATION};
use muster_objects::{Labels, Reason};
use muster_proto::v1::{Collection, Target, Write};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::machine::Machine;
use crate::pod_range::RangeKeeper;
use crate::runtime::Runtime;

/// Two kubelets that were given one name take the annotation from each other, and must do so slowly.
const REPAIR_PAUSE: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
struct Node {
    metadata: Metadata,
    #[serde(default)]
    spec: Spec,
}

#[derive(Default, Deserialize)]
struct Spec {
    #[serde(default, rename = "podCIDR")]
    pod_range: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    labels: Labels,
    annotations: Labels,
}

/// The Node is no longer this machine's, so neither are its pods.
#[derive(Debug)]
pub struct Disowned(String);

impl fmt::Display for Disowned {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

pub struct Registration<'a> {
    /// Only a join may then create the Node, since only that ties it to this machine.
    pub is_joined: bool,
    pub store: &'a Store,
    pub machine: &'a Machine,
    pub address: SocketAddr,
    /// Of the node's proxy.
    pub proxy: Option<SocketAddr>,
    pub labels: BTreeMap<String, String>,
    pub runtime: &'a dyn Runtime,
    /// Unset on a simulated node.
    pub range: Option<RangeKeeper>,
    /// Told once the runtime has its range.
    pub equipped: &'a Notify,
}

impl Registration<'_> {
    /// Ends only if the store refuses the node, or its range cannot be used.
    pub async fn keep(mut self) -> Result<()> {
        let (name, mut is_registered) = (&self.machine.name, false);
        let collection = Collection { field_selector: format!("metadata.name={name}"), ..Collection::all(NODES) };
        let mut feed = Feed::<Node>::new(self.store, collection, |object| serde_json::from_slice(&object.json));
        // A joined kubelet that is about to be turned away must not look healthy first.
        let mut may_serve = !self.is_joined;
        loop {
            if may_serve && self.range.as_ref().is_none_or(RangeKeeper::has_range) {
                self.equipped.notify_one();
            }
            may_serve = true;
            let node = match feed.next().await {
                Update::Listed { objects, .. } => objects.into_values().next(),
                Update::Changed { mut changes, .. } if !changes.is_empty() => changes.pop().and_then(|(_, node)| node),
                Update::Interrupted(error) if error.reason == Reason::Forbidden && self.is_joined => {
                    bail!(Disowned(format!("{error}: to use this machine, join with another --name and --data-dir")))
                }
                Update::Interrupted(error) if error.reason == Reason::Forbidden && !is_registered => {
                    bail!("cannot register: {error}")
                }
                Update::Changed { .. } | Update::Interrupted(_) => continue,
            };
            if let Some((range, node)) = self.range.as_mut().zip(node.as_ref()) {
                Box::pin(range.follow(self.runtime, &node.spec.pod_range)).await?;
            }
            match node {
                None if self.is_joined => {
                    let why = format!("the Node {name} was deleted: run `muster join` again, with a token");
                    ensure!(is_registered, Disowned(why));
                    tracing::warn!("{why}");
                }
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
        let has_range = |node: &Node| !node.spec.pod_range.is_empty() || self.spec() == json!({});
        let write = match existing {
            Some(node) if self.is_announced(&node) && has_labels(&node) && has_range(&node) => return Ok(true),
            Some(_) => self.patch(&self.labels, self.spec()),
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
            if let Some(Err(error)) = Box::pin(self.store.write(&[self.patch(&BTreeMap::new(), json!({}))]))
                .await
                .pop()
                .map(|outcome| outcome.result)
            {
                tracing::warn!(%error, "cannot restore the kubelet's address on its Node");
            }
            tokio::time::sleep(REPAIR_PAUSE).await;
        }
    }

    fn annotations(&self) -> BTreeMap<&'static str, String> {
        let simulated = self.runtime.is_simulated().then(|| (SIMULATED_ANNOTATION, "true".into()));
        let proxy = self.proxy.map(|address| (PROXY_ADDRESS_ANNOTATION, address.to_string()));
        simulated.into_iter().chain(proxy).chain([(KUBELET_ADDRESS_ANNOTATION, self.address.to_string())]).collect()
    }

    fn spec(&self) -> Value {
        let given = self.range.as_ref().and_then(|range| range.given).map(|range| range.to_string());
        given.map_or(json!({}), |range| json!({"podCIDR": range, "podCIDRs": [range]}))
    }

    fn is_announced(&self, node: &Node) -> bool {
        self.annotations().iter().all(|(key, value)| node.metadata.annotations.get(key) == Some(value))
    }

    fn patch(&self, labels: &BTreeMap<String, String>, spec: Value) -> Write {
        let patch = json!({"metadata": {"labels": labels, "annotations": self.annotations()}, "spec": spec});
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
            "metadata": {"name": info.name, "labels": self.labels, "annotations": self.annotations()},
            "spec": self.spec(),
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
