//! The nodes of an earlier run that this one does not start.
//!
//! Left in place they would look like a dead majority, and the node controller would never replace their pods.

use anyhow::{Context, Result};
use http::Method;
use muster_client::Api;
use muster_objects::Reason;
use muster_objects::well_known::KUBELET_ADDRESS_ANNOTATION;
use serde_json::json;

use super::Args;
use crate::console::say;

pub async fn remove_nodes(api: &Api, args: &Args) -> Result<()> {
    let nodes = api.request(Method::GET, "/api/v1/nodes", None).await.context("cannot list the nodes")?;
    let metadata = nodes["items"].as_array().into_iter().flatten().map(|node| &node["metadata"]);
    // A Node that a user made has no kubelet.
    let ours = metadata.filter(|metadata| metadata["annotations"][KUBELET_ADDRESS_ANNOTATION].is_string());
    for name in ours.filter_map(|metadata| metadata["name"].as_str()).filter(|name| is_absent(name, args)) {
        match api.request(Method::DELETE, &format!("/api/v1/nodes/{name}"), None).await {
            Err(error) if error.reason != Reason::NotFound => {
                return Err(error).context(format!("cannot delete {name}"));
            }
            _ => say(
                "deleted",
                &format!("node/{name} is deleted with its pods, since this run has fewer nodes."),
                json!({"kind": "node", "name": name}),
            ),
        }
    }
    Ok(())
}

fn is_absent(name: &str, args: &Args) -> bool {
    let beyond = |prefix, count: u16| name.strip_prefix(prefix).and_then(|number| number.parse().ok()) > Some(count);
    beyond("node-", args.nodes.into()) || beyond("sim-", args.simulated_nodes)
}
