//! `NodeStatsService`: the machine, its use, and the kubelet's own log.

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use muster_objects::ApiError;
use muster_objects::resources::{CPU, MEMORY};
use muster_objects::well_known::PODS;
use muster_proto::v1::node_stats_service_server::NodeStatsService;
use muster_proto::v1::{
    GetMachineSpecRequest, GetMachineSpecResponse, GetStatsRequest, GetStatsResponse, ReadKubeletLogRequest,
    ReadKubeletLogResponse,
};
use muster_rpc::status::to_status;
use muster_rpc::{Identity, Service};
use muster_telemetry::recent;
use tonic::{Request, Response, Status};

use super::Kubelet;
use crate::agent::Bound;
use crate::stats::image_folder;
use crate::support::blocking;

fn unmeasured(error: anyhow::Error) -> Status {
    to_status(ApiError::unavailable(format_args!("cannot measure the node: {error:#}")))
}

impl Kubelet {
    async fn chosen_pods(&self, request: &GetStatsRequest) -> Result<Vec<Bound>, ApiError> {
        let GetStatsRequest { node_only, namespace, pod, .. } = request;
        if !pod.is_empty() && (namespace.is_empty() || *node_only) {
            return Err(ApiError::bad_request("pod needs a namespace, and cannot go with node_only"));
        }
        let mut pods = if *node_only { Vec::new() } else { self.agent.bound_pods().await? };
        let matches = |wanted: &str, name: &str| wanted.is_empty() || wanted == name;
        pods.retain(|each| matches(namespace, &each.key.namespace) && matches(pod, &each.key.name));
        if pods.is_empty() && !pod.is_empty() { Err(ApiError::not_found(PODS, pod)) } else { Ok(pods) }
    }
}

#[tonic::async_trait]
impl NodeStatsService for Kubelet {
    async fn get_machine_spec(
        &self,
        request: Request<GetMachineSpecRequest>,
    ) -> Result<Response<GetMachineSpecResponse>, Status> {
        self.authorize(Identity::of(&request)?, self.node(), "spec").await?;
        let machine = &self.agent.machine;
        let Some(vitals) = machine.vitals().cloned() else {
            let cpus = (machine.capacity_of(CPU) / 1000).try_into().unwrap_or(u32::MAX);
            let memory_bytes = machine.capacity_of(MEMORY);
            return Ok(Response::new(GetMachineSpecResponse { cpus, memory_bytes, ..Default::default() }));
        };
        let devices = self.agent.devices.get().map(|devices| devices.list()).unwrap_or_default();
        let images = image_folder(&self.agent);
        let spec = blocking(move || {
            Ok(GetMachineSpecResponse {
                file_systems: vitals.file_systems(images.as_deref()),
                devices,
                ..vitals.hardware()
            })
        });
        spec.await.map(Response::new).map_err(unmeasured)
    }

    async fn get_stats(&self, request: Request<GetStatsRequest>) -> Result<Response<GetStatsResponse>, Status> {
        let (caller, request) = (Identity::of(&request)?, request.into_inner());
        self.admit(caller, Service::Gateway, "get", || self.node(), "stats").await?;
        let pods = self.chosen_pods(&request).await.map_err(to_status)?;
        self.sampler.stats(&self.agent, &pods, request.with_storage).await.map(Response::new).map_err(unmeasured)
    }

    type ReadKubeletLogStream = BoxStream<'static, Result<ReadKubeletLogResponse, Status>>;

    async fn read_kubelet_log(
        &self,
        request: Request<ReadKubeletLogRequest>,
    ) -> Result<Response<Self::ReadKubeletLogStream>, Status> {
        self.authorize(Identity::of(&request)?, self.node(), "log").await?;
        let (ReadKubeletLogRequest { tail_lines, follow }, mut kept) = (request.into_inner(), recent::keep());
        let first = tail_lines.map_or(0, |tail| kept.borrow().end().saturating_sub(tail));
        kept.mark_changed();
        let pieces = stream::unfold((kept, first), async |(mut kept, from)| {
            kept.changed().await.ok()?;
            let (text, end) = {
                let lines = kept.borrow_and_update();
                (lines.text_from(from), lines.end())
            };
            Some((Ok(ReadKubeletLogResponse { text }), (kept, end)))
        });
        Ok(Response::new(pieces.take(if follow { usize::MAX } else { 1 }).boxed()))
    }
}
