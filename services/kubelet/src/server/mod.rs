//! The kubelet's gRPC services, and who may call them.

mod logs;
mod pods;
mod stats;
mod tunnel;
mod witness;

use std::sync::Arc;

use futures_util::stream::BoxStream;
use k8s_openapi::api::core::v1::Pod;
use muster_objects::ApiError;
use muster_objects::well_known::{NODES, PODS};
use muster_proto::v1::node_info_service_server::{NodeInfoService, NodeInfoServiceServer};
use muster_proto::v1::node_pod_service_server::{NodePodService, NodePodServiceServer};
use muster_proto::v1::node_stats_service_server::NodeStatsServiceServer;
use muster_proto::v1::{
    GetNodeInfoRequest, GetNodeInfoResponse, GetPodStatusRequest, GetPodStatusResponse, ListBoundPodsRequest,
    ListBoundPodsResponse, ProbeRequest, ProbeResponse, ReadLogsRequest, ReadLogsResponse, Target, TunnelRequest,
    TunnelResponse,
};
use muster_rpc::status::to_status;
use muster_rpc::{Credentials, Identity, Server, Service};
use tonic::{Request, Response, Status, Streaming};

use crate::agent::Agent;
use crate::logs::Changes;
use crate::pod::spec::PodExt;
use crate::stats::Sampler;

#[derive(Clone)]
struct Kubelet {
    agent: Arc<Agent>,
    log_changes: Changes,
    sampler: Arc<Sampler>,
}

pub fn with_services(server: Server, credentials: &Credentials, agent: Arc<Agent>, log_changes: Changes) -> Server {
    let kubelet = Kubelet { agent, log_changes, sampler: Arc::default() };
    server
        .with(NodeInfoServiceServer::new(kubelet.clone()))
        .with(NodeStatsServiceServer::new(kubelet.clone()))
        .with(NodePodServiceServer::new(kubelet))
        .with(witness::service(credentials))
}

impl Kubelet {
    /// The service that the call is made for gets in without the store, so that it works while that is down.
    async fn admit(
        &self,
        caller: Identity,
        regular: Service,
        verb: &str,
        target: impl FnOnce() -> Target,
        subresource: &str,
    ) -> Result<(), Status> {
        if caller.service() == Some(regular) {
            return Ok(());
        }
        Box::pin(self.agent.store.authorize(caller, verb, target(), subresource)).await.map_err(to_status)
    }

    /// For what no service needs.
    async fn authorize(&self, caller: Identity, target: Target, subresource: &str) -> Result<(), Status> {
        Box::pin(self.agent.store.authorize(caller, "get", target, subresource)).await.map_err(to_status)
    }

    fn node(&self) -> Target {
        Target::new(NODES, "", &self.agent.machine.name)
    }

    async fn admit_to_node(&self, caller: Identity) -> Result<(), Status> {
        let machine = &self.agent.machine;
        self.admit(caller, Service::NodeController, "get", || self.node(), "").await?;
        machine.refresh();
        machine.set_runtime_version(&self.agent.runtime.version());
        Ok(())
    }
}

/// The container that a request means. It need not name the only one.
fn container_name<'a>(pod: &'a Pod, asked: &'a str) -> Result<&'a str, ApiError> {
    let main: Vec<_> = pod.spec().containers.iter().filter(|each| pod.ephemeral(&each.name).is_none()).collect();
    match &main[..] {
        _ if !asked.is_empty() => Ok(asked),
        [only] => Ok(&only.name),
        several => {
            let names = several.iter().map(|each| each.name.as_str()).collect::<Vec<_>>().join(" ");
            Err(ApiError::bad_request(format_args!(
                "a container name must be specified for pod {}, choose one of: [{names}]",
                pod.name()
            )))
        }
    }
}

#[tonic::async_trait]
impl NodeInfoService for Kubelet {
    async fn get_node_info(
        &self,
        request: Request<GetNodeInfoRequest>,
    ) -> Result<Response<GetNodeInfoResponse>, Status> {
        self.admit_to_node(Identity::of(&request)?).await?;
        Ok(Response::new(self.agent.machine.info()))
    }

    async fn probe(&self, request: Request<ProbeRequest>) -> Result<Response<ProbeResponse>, Status> {
        self.admit_to_node(Identity::of(&request)?).await?;
        Ok(Response::new(ProbeResponse {
            problems: self.agent.runtime.problem().into_iter().chain(self.agent.machine.problem()).collect(),
            store_link_down_for: self.agent.unlinked_for().and_then(|time| time.try_into().ok()),
            info_digest: self.agent.machine.digest(),
        }))
    }
}

#[tonic::async_trait]
impl NodePodService for Kubelet {
    type ReadLogsStream = BoxStream<'static, Result<ReadLogsResponse, Status>>;

    async fn read_logs(&self, request: Request<ReadLogsRequest>) -> Result<Response<Self::ReadLogsStream>, Status> {
        let (caller, request) = (Identity::of(&request)?, request.into_inner());
        self.admit(caller, Service::Gateway, "get", || Target::new(PODS, &request.namespace, &request.pod), "log")
            .await?;
        logs::open(self, request).await.map(Response::new).map_err(to_status)
    }

    type ListBoundPodsStream = BoxStream<'static, Result<ListBoundPodsResponse, Status>>;

    async fn list_bound_pods(
        &self,
        request: Request<ListBoundPodsRequest>,
    ) -> Result<Response<Self::ListBoundPodsStream>, Status> {
        self.authorize(Identity::of(&request)?, self.node(), "pods").await?;
        pods::list(&self.agent).await.map(Response::new).map_err(to_status)
    }

    async fn get_pod_status(
        &self,
        request: Request<GetPodStatusRequest>,
    ) -> Result<Response<GetPodStatusResponse>, Status> {
        let (caller, request) = (Identity::of(&request)?, request.into_inner());
        self.authorize(caller, Target::new(PODS, &request.namespace, &request.pod), "status").await?;
        pods::status(&self.agent, &request).await.map(Response::new).map_err(to_status)
    }

    type TunnelStream = BoxStream<'static, Result<TunnelResponse, Status>>;

    async fn tunnel(&self, request: Request<Streaming<TunnelRequest>>) -> Result<Response<Self::TunnelStream>, Status> {
        let (caller, mut requests) = (Identity::of(&request)?, request.into_inner());
        let opening = tunnel::Opening::read(requests.message().await?).map_err(to_status)?;
        let target = || Target::new(PODS, &opening.pod.namespace, &opening.pod.name);
        self.admit(caller, Service::Gateway, "create", target, opening.subresource()).await?;
        tunnel::open(&self.agent, opening, requests).await.map(Response::new).map_err(to_status)
    }
}
