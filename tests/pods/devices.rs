//! A device plugin, as a vendor would write one.

use std::collections::BTreeMap;
use std::path::PathBuf;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use hyper_util::rt::TokioIo;
use muster_foreign_proto::device_plugin::device_plugin_server::{DevicePlugin, DevicePluginServer};
use muster_foreign_proto::device_plugin::registration_client::RegistrationClient;
use muster_foreign_proto::device_plugin::*;
use muster_testkit::objects::is_ready;
use muster_testkit::{Cluster, until};
use serde_json::{Value, json};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tonic::transport::{Endpoint, Server};
use tonic::{Code, Request, Response, Status};

use super::{first, log, ready, script, waiting};

const RESOURCE: &str = "example.com/widget";
const NODE: &str = "/api/v1/nodes/node-1";

/// It has the devices `a` and `b`, and prefers the last.
#[derive(Clone)]
struct Widgets {
    /// The healthy ones. Unset ends the list.
    healthy: watch::Sender<Option<&'static str>>,
    /// The calls of `Allocate` and of `PreStartContainer`.
    calls: watch::Sender<[u32; 2]>,
    /// Where a container finds its device.
    path: &'static str,
}

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl DevicePlugin for Widgets {
    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Answer<DevicePluginOptions> {
        Ok(DevicePluginOptions { pre_start_required: true, get_preferred_allocation_available: true }.into())
    }

    type ListAndWatchStream = BoxStream<'static, Result<ListAndWatchResponse, Status>>;

    async fn list_and_watch(&self, _: Request<Empty>) -> Answer<Self::ListAndWatchStream> {
        let mut changes = self.healthy.subscribe();
        changes.mark_changed();
        let lists = stream::unfold(changes, async |mut changes| {
            changes.changed().await.ok()?;
            let healthy = (*changes.borrow())?;
            let device = |id: &str| Device {
                id: id.into(),
                health: if healthy.contains(id) { "Healthy" } else { "Unhealthy" }.into(),
            };
            Some((Ok(ListAndWatchResponse { devices: ["a", "b"].map(device).into() }), changes))
        });
        Ok(lists.boxed().into())
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredAllocationRequest>,
    ) -> Answer<PreferredAllocationResponse> {
        let device_ids = Vec::from_iter(request.into_inner().container_requests[0].available_device_ids.pop());
        Ok(PreferredAllocationResponse {
            container_responses: vec![ContainerPreferredAllocationResponse { device_ids }],
        }
        .into())
    }

    async fn allocate(&self, request: Request<AllocateRequest>) -> Answer<AllocateResponse> {
        self.calls.send_modify(|calls| calls[0] += 1);
        let granted = ContainerAllocateResponse {
            envs: BTreeMap::from([("WIDGET".into(), request.get_ref().container_requests[0].device_ids.concat())]),
            devices: vec![DeviceSpec {
                container_path: self.path.into(),
                host_path: "/dev/zero".into(),
                permissions: "r".into(),
            }],
            ..ContainerAllocateResponse::default()
        };
        Ok(AllocateResponse { container_responses: vec![granted] }.into())
    }

    async fn pre_start_container(&self, _: Request<PreStartContainerRequest>) -> Answer<PreStartContainerResponse> {
        self.calls.send_modify(|calls| calls[1] += 1);
        Ok(PreStartContainerResponse {}.into())
    }
}

fn socket(cluster: &Cluster, name: &str) -> PathBuf {
    cluster.dir().join("nodes/node-1/device-plugins").join(name)
}

async fn register(cluster: &Cluster, version: &str, endpoint: &str, resource: &str) -> Result<(), Code> {
    let path = socket(cluster, "kubelet.sock");
    let dial = tower::service_fn(move |_| {
        let path = path.clone();
        async { UnixStream::connect(path).await.map(TokioIo::new) }
    });
    let mut client =
        RegistrationClient::new(Endpoint::from_static("http://localhost").connect_with_connector_lazy(dial));
    let request = RegisterRequest {
        version: version.into(),
        endpoint: endpoint.into(),
        resource_name: resource.into(),
        options: None,
    };
    client.register(request).await.map(drop).map_err(|status| status.code())
}

async fn serve(cluster: &Cluster, widgets: &Widgets) {
    let listener = UnixListener::bind(socket(cluster, "widgets.sock")).unwrap();
    let incoming =
        stream::unfold(listener, async |listener| Some((listener.accept().await.map(|(stream, _)| stream), listener)));
    tokio::spawn(Server::builder().serve_with_incoming(DevicePluginServer::new(widgets.clone()), incoming));
    until("registered", async || register(cluster, "v1beta1", "widgets.sock", RESOURCE).await, Result::is_ok)
        .await
        .unwrap();
}

async fn await_counts(cluster: &Cluster, counts: [&str; 2]) {
    let shows = |node: &Value| ["capacity", "allocatable"].map(|list| &node["status"][list][RESOURCE]) == counts;
    cluster.once(NODE, "the devices", shows).await;
}

/// `path` is where the plugin puts the device.
pub async fn devices_reach_containers_and_outlast_a_kubelet(cluster: &Cluster, path: &'static str) {
    for (version, endpoint, resource) in
        [("v1", "a.sock", RESOURCE), ("v1beta1", "../a.sock", RESOURCE), ("v1beta1", "a.sock", "cpu")]
    {
        assert_eq!(register(cluster, version, endpoint, resource).await, Err(Code::InvalidArgument));
    }
    let widgets = Widgets { healthy: watch::Sender::new(Some("ab")), calls: watch::Sender::default(), path };
    serve(cluster, &widgets).await;
    await_counts(cluster, ["2", "2"]).await;
    let create = async |name: &str, node: Option<&str>| {
        let mut pod =
            script(cluster, name, "Always", &format!("echo $WIDGET $(head -c 3 {path} | wc -c); exec sleep 3600"));
        pod["spec"]["containers"][0]["resources"] = json!({"limits": {RESOURCE: "1"}});
        pod["spec"]["nodeName"] = json!(node);
        cluster.create("pods", &pod).await;
    };
    let await_line = async |name: &str, line: &str| {
        ready(cluster, name).await;
        until("its device", async || log(cluster, name).await, |log| log == line).await;
    };
    create("one", None).await;
    await_line("one", "b 3\n").await;

    widgets.healthy.send_replace(Some("b"));
    cluster.kill("node-1").await;
    until("the plugin's socket is removed", async || socket(cluster, "widgets.sock").exists(), |exists| !exists).await;
    serve(cluster, &widgets).await;
    await_counts(cluster, ["2", "1"]).await;
    create("two", Some("node-1")).await;
    let has_none_free = |message: &String| message.ends_with("Requested: 1, Available: 0");
    until(
        "the only healthy one is taken",
        async || waiting(cluster, "two", "UnexpectedAdmissionError").await,
        has_none_free,
    )
    .await;
    widgets.healthy.send_replace(Some("ab"));
    await_line("two", "a 3\n").await;
    assert_eq!(*widgets.calls.borrow(), [2, 2]);

    widgets.healthy.send_replace(None);
    await_counts(cluster, ["2", "0"]).await;
    let one = cluster.get("pods/one").await;
    assert!(is_ready(&one) && first(&one)["restartCount"] == 0);
}
