//! The node's pods and their status, as the kubelet knows them.

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use muster_objects::{ApiError, Key, Reason};
use muster_proto::v1::{GetPodStatusRequest, GetPodStatusResponse, ListBoundPodsResponse};
use tonic::Status;

use crate::agent::{Agent, Bound};

pub async fn list(agent: &Agent) -> Result<BoxStream<'static, Result<ListBoundPodsResponse, Status>>, ApiError> {
    let describe = |Bound { key, uid, json, .. }| ListBoundPodsResponse {
        namespace: key.namespace.to_string(),
        name: key.name.to_string(),
        uid: uid.to_string(),
        json,
    };
    Ok(stream::iter(agent.bound_pods().await?).map(describe).map(Ok).boxed())
}

pub async fn status(agent: &Agent, request: &GetPodStatusRequest) -> Result<GetPodStatusResponse, ApiError> {
    if request.namespace.is_empty() || request.pod.is_empty() {
        return Err(ApiError::bad_request("namespace and pod are required"));
    }
    let (uid, pod) = agent.pod(&Key::new(&request.namespace, &request.pod)).await?;
    // Every pod is created with a phase, but only a kubelet gives it a start time.
    let status = pod.status.filter(|status| status.start_time.is_some());
    let status = status
        .ok_or_else(|| ApiError::new(Reason::NotFound, format_args!("pod {:?} has no status yet", request.pod)))?;
    let json = serde_json::to_vec(&status).map_err(ApiError::internal)?.into();
    Ok(GetPodStatusResponse { uid: uid.to_string(), phase: status.phase.unwrap_or_default(), json })
}
