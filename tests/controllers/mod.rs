//! Deployments and persistent storage, on simulated nodes.

mod deployments;
mod storage;

use muster_testkit::{Cluster, until};
use serde_json::Value;

async fn until_told(cluster: &Cluster, reason: &str) {
    let read = async || cluster.items(&format!("/api/v1/events?fieldSelector=reason%3D{reason}")).await;
    until(reason, read, |events: &Vec<Value>| !events.is_empty()).await;
}
