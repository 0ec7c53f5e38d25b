//! Quota in a whole cluster.

#![cfg(test)]

mod support;

use futures_util::future::join_all;
use http::Method;
use muster_objects::Reason;
use muster_testkit::objects::{condition, pod, replication_controller};
use serde_json::json;

const CAP: &str = "resourcequotas/cap";
const WEB: &str = "replicationcontrollers/web";

#[tokio::test]
async fn a_quota_is_exact_shows_its_usage_and_lets_a_controller_resume() {
    let cluster = support::cluster().simulated(1).start().await;
    cluster.create("resourcequotas", &json!({"metadata": {"name": "cap"}, "spec": {"hard": {"pods": "5"}}})).await;
    let attempt = async |index| cluster.call(Method::POST, "pods", Some(&pod(&format!("p{index}")))).await;
    let refusals = Vec::from_iter(join_all((0..20).map(attempt)).await.into_iter().filter_map(Result::err));
    assert_eq!(Vec::from_iter(refusals.iter().map(|refusal| refusal.reason)), [Reason::Forbidden; 15]);
    assert_eq!(cluster.get(CAP).await["status"]["used"], json!({"pods": "5"}));

    cluster.create("replicationcontrollers", &replication_controller("web", 2)).await;
    cluster.once(WEB, "a failure", |web| condition(web, "ReplicaFailure")["status"] == "True").await;
    cluster.patch(CAP, &json!({"spec": {"hard": {"pods": "7"}}})).await;
    cluster.once(WEB, "two replicas", |web| web["status"]["readyReplicas"] == 2).await;

    // No write of a pod follows this one for certain, so it is the periodic check that must notice.
    cluster.patch(&format!("{CAP}/status"), &json!({"status": {"used": {"pods": "1"}}})).await;
    cluster.once(CAP, "a corrected status", |cap| cap["status"]["used"]["pods"] == "7").await;
}
