//! What only the store's writer and the leading scheduler know, as JSON.

use http::StatusCode;
use muster_control::Store;
use muster_objects::ApiError;
use muster_objects::well_known::PODS;
use muster_proto::v1::scheduler_service_client::SchedulerServiceClient;
use muster_proto::v1::{Candidate, ExplainRequest, NodeRefusal, NodeVerdict, RoleHolders, StorePeer, Target};
use muster_rpc::status::from_status;
use muster_rpc::{Credentials, Identity, Service};
use serde_json::{Value, json};

use crate::reply::{self, Response};

/// Someone is waiting at a terminal, and has the pod's condition to fall back on.
const SCHEDULER_DEADLINE: std::time::Duration = std::time::Duration::from_secs(5);

pub async fn control_plane(store: &Store) -> Result<Response, ApiError> {
    let cluster = store.describe_cluster(true).await?;
    let host = |candidate: Candidate| candidate.host;
    let role = |RoleHolders { role, leader, standbys, leader_silent }| {
        let standbys = Value::from_iter(standbys.into_iter().map(host));
        json!({"service": role, "leader": leader.map(host), "leaderSilent": leader_silent, "standbys": standbys})
    };
    let peer = |StorePeer { address, following }| json!({"address": address, "following": following});
    let body = json!({
        "store": {
            "backend": cluster.backend, "backendFailure": cluster.backend_failure, "version": cluster.version,
            "objects": cluster.objects, "writer": cluster.writer,
            "peers": Value::from_iter(cluster.peers.into_iter().map(peer)),
        },
        "roles": Value::from_iter(cluster.roles.into_iter().map(role)),
    });
    Ok(reply::json(StatusCode::OK, body.to_string()))
}

/// `store` has the gateway's own identity. The scheduler judges the caller again.
pub async fn placement(
    store: &Store,
    credentials: &Credentials,
    caller: &Identity,
    namespace: &str,
    pod: &str,
) -> Result<Response, ApiError> {
    store.authorize(caller.clone(), "get", Target::new(PODS, namespace, pod), "").await?;
    let mut roles = store.describe_cluster(false).await?.roles.into_iter();
    let leader = roles.find(|each| each.role == Service::Scheduler.name()).and_then(|each| each.leader);
    let address = leader.ok_or_else(|| ApiError::unavailable("no scheduler is running"))?.address;
    let channel = muster_rpc::client::channel(credentials, &Service::Scheduler.identity(), &[address]);
    let mut scheduler = SchedulerServiceClient::new(channel.map_err(ApiError::unavailable)?);
    let mut request = tonic::Request::new(ExplainRequest { namespace: namespace.into(), name: pod.into() });
    caller.pass_on(request.metadata_mut());
    let answer = tokio::time::timeout(SCHEDULER_DEADLINE, scheduler.explain(request)).await;
    let answer = answer.map_err(|_| ApiError::unavailable("the scheduler does not answer"))?;
    let explanation = answer.map_err(from_status)?.into_inner();

    let refusal =
        |NodeRefusal { reason, detail, remedy }| json!({"reason": reason, "detail": detail, "remedy": remedy});
    let verdict = |NodeVerdict { node, refusals }| json!({"node": node, "refusals": Value::from_iter(refusals.into_iter().map(refusal))});
    let body = json!({
        "summary": explanation.summary, "nominatedNode": explanation.nominated_node,
        "nearestNode": explanation.nearest_node, "nodes": Value::from_iter(explanation.nodes.into_iter().map(verdict)),
    });
    Ok(reply::json(StatusCode::OK, body.to_string()))
}
