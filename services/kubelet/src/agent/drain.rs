//! Waits, before a deleted pod's SIGTERM, until the proxies send it no new connections.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use k8s_openapi::api::core::v1::Pod;
use muster_proto::v1::drain_service_client::DrainServiceClient;
use muster_proto::v1::{DrainRequest, DrainedPod};
use muster_rpc::{Credentials, Identity, client};
use tokio::time::{sleep, timeout};

use crate::pod::spec::PodExt;

/// Longer than a dead node takes to turn Unknown, after which its proxy is no longer waited for.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// Lets the pod accept and read the connections that were made just before the rules changed.
const LAST_CONNECTIONS: Duration = Duration::from_millis(250);

/// One wait for all of a pod's containers.
pub type Draining = Shared<BoxFuture<'static, ()>>;

/// The node's own proxy.
#[derive(Clone)]
pub struct LocalProxy {
    pub address: SocketAddr,
    pub credentials: Credentials,
}

impl LocalProxy {
    /// Unset for a pod that is not being deleted or has no address. The wait leaves the pod half of `grace` at least.
    pub fn drain(&self, pod: &Pod, grace: Duration) -> Option<Draining> {
        pod.metadata.deletion_timestamp.as_ref()?;
        let drained = DrainedPod { uid: pod.metadata.uid.clone()?, address: pod.stored_status().pod_ip.clone()? };
        let (proxy, name, patience) = (self.clone(), pod.name().to_owned(), LONGEST_WAIT.min(grace / 2));
        let wait = async move {
            match timeout(patience, proxy.until_drained(drained)).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => tracing::warn!(pod = ?name, error = format!("{error:#}"), "stopping a pod undrained"),
                Err(_) => tracing::warn!(pod = ?name, ?patience, "stopping a pod before every proxy has let it go"),
            }
        };
        Some(wait.boxed().shared())
    }

    async fn until_drained(&self, pod: DrainedPod) -> anyhow::Result<()> {
        let identity = Identity::proxy(self.credentials.identity().node_name().unwrap_or_default());
        let channel = client::channel(&self.credentials, &identity, &[self.address.to_string()])?;
        let answer = DrainServiceClient::new(channel).drain(DrainRequest { pod: Some(pod) }).await?.into_inner();
        if answer.was_endpoint {
            sleep(LAST_CONNECTIONS).await;
        }
        anyhow::ensure!(answer.silent_nodes.is_empty(), "the proxies of {:?} did not answer", answer.silent_nodes);
        Ok(())
    }
}
