//! Finds the kubelet that runs a pod.

use std::collections::HashMap;
use std::net::SocketAddr;

use muster_control::Store;
use muster_objects::ApiError;
use muster_objects::well_known::{KUBELET_ADDRESS_ANNOTATION, NODES};
use muster_proto::v1::node_pod_service_client::NodePodServiceClient;
use muster_proto::v1::{Subresource, Target};
use muster_rpc::status::from_status;
use muster_rpc::{Credentials, Identity};
use serde::Deserialize;
use tonic::transport::Channel;

use crate::render::read_stored;

pub struct Kubelet {
    node: String,
    /// With a connection of its own, so that no stream holds up another.
    pub client: NodePodServiceClient<Channel>,
}

impl Kubelet {
    /// Unset until the pod is placed. `store` has the gateway's own identity.
    pub async fn of(pod: Target, store: &Store, credentials: &Credentials) -> Result<Option<Self>, ApiError> {
        let node = node_of(&store.get(pod, Subresource::Unspecified).await?.json)?;
        if node.is_empty() {
            return Ok(None);
        }
        let address =
            kubelet_of(&node, &store.get(Target::new(NODES, "", &node), Subresource::Unspecified).await?.json)?;
        let channel = muster_rpc::client::channel(credentials, &Identity::node(&node), &[address.to_string()]);
        Ok(Some(Self { node, client: NodePodServiceClient::new(channel.map_err(ApiError::internal)?) }))
    }

    pub fn failure(&self, status: tonic::Status) -> ApiError {
        match from_status(status) {
            error if error.is_transient() => {
                ApiError::new(error.reason, format_args!("cannot read from the kubelet of {:?}: {error}", self.node))
            }
            error => error,
        }
    }
}

/// Empty until the pod is placed.
fn node_of(pod: &[u8]) -> Result<String, ApiError> {
    #[derive(Deserialize)]
    struct Pod {
        spec: Spec,
    }
    #[derive(Deserialize)]
    struct Spec {
        #[serde(default, rename = "nodeName")]
        node_name: String,
    }
    Ok(read_stored::<Pod>(pod)?.spec.node_name)
}

pub fn kubelet_of(name: &str, node: &[u8]) -> Result<SocketAddr, ApiError> {
    #[derive(Deserialize)]
    struct Node {
        metadata: Metadata,
    }
    #[derive(Deserialize)]
    struct Metadata {
        #[serde(default)]
        annotations: HashMap<String, String>,
    }
    let annotations = read_stored::<Node>(node)?.metadata.annotations;
    annotations.get(KUBELET_ADDRESS_ANNOTATION).and_then(|address| address.parse().ok()).ok_or_else(|| {
        ApiError::unavailable(format_args!(
            "node {name:?} has no IP:PORT in its {KUBELET_ADDRESS_ANNOTATION} annotation"
        ))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_an_ip_and_port_is_dialled() {
        let kubelet = |address: &str| {
            let node = json!({"metadata": {"annotations": {KUBELET_ADDRESS_ANNOTATION: address}}});
            kubelet_of("n", node.to_string().as_bytes()).ok()
        };
        assert_eq!(kubelet("127.0.0.1:9"), Some(([127, 0, 0, 1], 9).into()));
        assert_eq!(kubelet("localhost:9"), None);
    }
}
