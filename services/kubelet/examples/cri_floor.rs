//! Measures the floor under a pod's start: the three bare CRI calls, with no kubelet. It needs root.
//!
//! Usage: `cri_floor SOCKET [IMAGE]`, beside an idle `muster up --nodes 1 --runtime cri`, whose socket is
//! `/run/muster/*/containerd.sock`. The image's own command must keep running. The pods are removed at the end.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hyper_util::rt::TokioIo;
use muster_foreign_proto::cri::runtime_service_client::RuntimeServiceClient;
use muster_foreign_proto::cri::{
    ContainerConfig, ContainerMetadata, CreateContainerRequest, ImageSpec, PodSandboxConfig, PodSandboxMetadata,
    RemovePodSandboxRequest, RunPodSandboxRequest, StartContainerRequest, StopPodSandboxRequest,
};
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

const PODS: usize = 20;
/// As between the steps of the benchmark of whole starts.
const PAUSE: Duration = Duration::from_millis(370);
const CALL_TIMEOUT: Duration = Duration::from_secs(120);

type Client = RuntimeServiceClient<Channel>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut words = std::env::args().skip(1);
    let socket = words.next().context("usage: cri_floor SOCKET [IMAGE]")?;
    let image = words.next().unwrap_or_else(|| "muster.local/builtin:1".into());
    let dial = tower::service_fn(move |_| {
        let socket = socket.clone();
        async move { UnixStream::connect(socket).await.map(TokioIo::new) }
    });
    let channel = Endpoint::from_static("http://localhost").timeout(CALL_TIMEOUT).connect_with_connector(dial).await;
    let (mut client, mut sandboxes) = (Client::new(channel.context("cannot reach the runtime")?), Vec::new());
    let samples = measure(&mut client, &image, &mut sandboxes).await;
    for pod_sandbox_id in sandboxes {
        client.stop_pod_sandbox(StopPodSandboxRequest { pod_sandbox_id: pod_sandbox_id.clone() }).await?;
        client.remove_pod_sandbox(RemovePodSandboxRequest { pod_sandbox_id }).await?;
    }
    let mut samples = samples?;
    for (column, name) in ["RunPodSandbox", "CreateContainer", "StartContainer", "All three"].iter().enumerate() {
        samples.sort_by_key(|sample| sample[column]);
        println!("{name:16} {:.1?}, the median of {PODS}", samples[PODS / 2][column]);
    }
    Ok(())
}

async fn measure(client: &mut Client, image: &str, sandboxes: &mut Vec<String>) -> Result<Vec<[Duration; 4]>> {
    let mut samples = Vec::new();
    for number in 0..PODS {
        let name = format!("floor-{}-{number}", std::process::id());
        let metadata = PodSandboxMetadata { name: name.clone(), uid: name, namespace: "floor".into(), attempt: 0 };
        let sandbox = Some(PodSandboxConfig { metadata: Some(metadata), ..PodSandboxConfig::default() });
        let config = Some(ContainerConfig {
            metadata: Some(ContainerMetadata { name: "main".into(), attempt: 0 }),
            image: Some(ImageSpec { image: image.into(), ..ImageSpec::default() }),
            ..ContainerConfig::default()
        });

        let began = Instant::now();
        let request = RunPodSandboxRequest { config: sandbox.clone(), runtime_handler: String::new() };
        let pod_sandbox_id = client.run_pod_sandbox(request).await?.into_inner().pod_sandbox_id;
        sandboxes.push(pod_sandbox_id.clone());
        let has_sandbox = began.elapsed();
        let request = CreateContainerRequest { pod_sandbox_id, config, sandbox_config: sandbox };
        let container_id = client.create_container(request).await?.into_inner().container_id;
        let is_created = began.elapsed();
        client.start_container(StartContainerRequest { container_id }).await?;
        let all = began.elapsed();
        samples.push([has_sandbox, is_created - has_sandbox, all - is_created, all]);
        tokio::time::sleep(PAUSE).await;
    }
    Ok(samples)
}
