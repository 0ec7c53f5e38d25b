//! The calls to one device plugin, each with a deadline.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use hyper_util::rt::TokioIo;
use muster_foreign_proto::device_plugin::device_plugin_client::DevicePluginClient;
use muster_foreign_proto::device_plugin::{
    AllocateRequest, ContainerAllocateRequest, ContainerPreferredAllocationRequest, DevicePluginOptions, Empty,
    ListAndWatchResponse, PreStartContainerRequest, PreferredAllocationRequest,
};
use muster_rpc::status::root_cause;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status, Streaming};

use super::book::Choice;
use crate::runtime::Grant;

/// Kubernetes' limit for the slowest of these calls, which may reset a device.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A plugin may register a moment before it listens.
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
const DIAL_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Plugin {
    client: DevicePluginClient<Channel>,
    options: DevicePluginOptions,
}

async fn call<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    let answer = tokio::time::timeout(CALL_TIMEOUT, call).await.context("the device plugin did not answer in time")?;
    answer.map(Response::into_inner).map_err(|status| anyhow!("the device plugin failed: {}", root_cause(&status)))
}

impl Plugin {
    /// With the stream of its devices.
    pub async fn connect(socket: PathBuf) -> Result<(Self, Streaming<ListAndWatchResponse>)> {
        let dial = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { UnixStream::connect(socket).await.map(TokioIo::new) }
        });
        let mut client =
            DevicePluginClient::new(Endpoint::from_static("http://localhost").connect_with_connector_lazy(dial));
        let give_up = tokio::time::Instant::now() + DIAL_TIMEOUT;
        let options = loop {
            match call(client.get_device_plugin_options(Empty {})).await {
                Err(_) if tokio::time::Instant::now() < give_up => tokio::time::sleep(DIAL_PAUSE).await,
                answer => break answer?,
            }
        };
        let lists = call(client.list_and_watch(Empty {})).await?;
        Ok((Self { client, options }, lists))
    }

    /// Empty if the plugin has no preference, or there is no choice.
    pub async fn preferred(&mut self, Choice { own, free }: Choice, count: usize) -> Result<Vec<String>> {
        if !self.options.get_preferred_allocation_available || own.len() >= count {
            return Ok(Vec::new());
        }
        let container_requests = vec![ContainerPreferredAllocationRequest {
            available_device_ids: [&own[..], &free].concat(),
            must_include_device_ids: own,
            allocation_size: count.try_into()?,
        }];
        let answer =
            call(self.client.get_preferred_allocation(PreferredAllocationRequest { container_requests })).await?;
        Ok(answer.container_responses.into_iter().next().unwrap_or_default().device_ids)
    }

    pub async fn allocate(&mut self, ids: &[String]) -> Result<Grant> {
        let container_requests = vec![ContainerAllocateRequest { device_ids: ids.into() }];
        let answer = call(self.client.allocate(AllocateRequest { container_requests })).await?;
        let given = answer.container_responses.into_iter().next().context("the device plugin's answer is empty")?;
        Ok(Grant {
            env: given.envs,
            mounts: given.mounts.into_iter().map(|it| (it.container_path, (it.host_path, it.read_only))).collect(),
            devices: given.devices.into_iter().map(|it| (it.container_path, (it.host_path, it.permissions))).collect(),
            annotations: given.annotations,
            cdi_devices: given.cdi_devices.into_iter().map(|it| it.name).collect(),
        })
    }

    pub async fn prepare(&mut self, device_ids: Vec<String>) -> Result<()> {
        if self.options.pre_start_required {
            call(self.client.pre_start_container(PreStartContainerRequest { device_ids })).await?;
        }
        Ok(())
    }
}
