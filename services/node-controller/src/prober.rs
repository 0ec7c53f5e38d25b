//! The calls to the kubelets: side by side, over standing connections, each with a deadline.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use muster_proto::v1::node_info_service_client::NodeInfoServiceClient;
use muster_proto::v1::{GetNodeInfoRequest, GetNodeInfoResponse, ProbeRequest, ProbeResponse};
use muster_rpc::status::root_cause;
use muster_rpc::{Credentials, Identity, client};
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::fleet::Name;

/// A node's facts take about a kilobyte. This bounds what one kubelet can make the controller keep and store.
const MAX_ANSWER_BYTES: usize = 64 * 1024;

#[derive(Debug, PartialEq)]
pub enum Answer {
    Probe(ProbeResponse),
    Info(Box<GetNodeInfoResponse>),
}

#[derive(Clone, Copy)]
enum Call {
    Probe,
    Info,
}

struct Ended {
    name: Name,
    serial: u64,
    call: Call,
    result: Result<Answer, String>,
}

struct Link {
    /// Tells its calls from those to an earlier address of the node.
    serial: u64,
    client: NodeInfoServiceClient<Channel>,
    /// Of the facts last fetched.
    digest: Option<u64>,
    /// By [`Call`]. One of each at a time, so that calls to a silent kubelet do not pile up.
    busy: [bool; 2],
    failing: [bool; 2],
}

impl Link {
    fn start(&mut self, name: &Name, call: Call, deadline: Duration) -> Option<BoxFuture<'static, Ended>> {
        if std::mem::replace(&mut self.busy[call as usize], true) {
            return None;
        }
        let (name, serial, mut client) = (name.clone(), self.serial, self.client.clone());
        let ended = move |result| Ended { name, serial, call, result };
        Some(match call {
            Call::Probe => {
                async move { ended(within(deadline, client.probe(ProbeRequest {})).await.map(Answer::Probe)) }.boxed()
            }
            Call::Info => async move {
                let info = within(deadline, client.get_node_info(GetNodeInfoRequest {})).await;
                ended(info.map(|info| Answer::Info(Box::new(info))))
            }
            .boxed(),
        })
    }
}

async fn within<T>(deadline: Duration, call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, String> {
    match tokio::time::timeout(deadline, call).await {
        Ok(answer) => answer.map(Response::into_inner).map_err(|status| root_cause(&status)),
        Err(_) => Err(format!("no answer within {deadline:?}")),
    }
}

pub struct Prober {
    credentials: Arc<Credentials>,
    deadline: Duration,
    links: HashMap<Name, Link>,
    last_serial: u64,
    calls: FuturesUnordered<BoxFuture<'static, Ended>>,
}

impl Prober {
    pub fn new(credentials: Arc<Credentials>, deadline: Duration) -> Self {
        Self { credentials, deadline, links: HashMap::new(), last_serial: 0, calls: FuturesUnordered::new() }
    }

    /// Drops the node's connection. Given an address, it makes a new one and probes at once.
    pub fn dial(&mut self, name: &Name, address: Option<SocketAddr>) {
        self.links.remove(name);
        let Some(address) = address else { return };
        let client = match client::channel(&self.credentials, &Identity::node(name), &[address.to_string()]) {
            Ok(channel) => NodeInfoServiceClient::new(channel).max_decoding_message_size(MAX_ANSWER_BYTES),
            Err(error) => return tracing::warn!(node = ?name, error = ?format!("{error:#}"), "cannot dial the kubelet"),
        };
        self.last_serial += 1;
        let mut link = Link { serial: self.last_serial, client, digest: None, busy: [false; 2], failing: [false; 2] };
        self.calls.extend(link.start(name, Call::Probe, self.deadline));
        self.links.insert(name.clone(), link);
    }

    pub fn probe_all(&mut self, deadline: Duration) {
        self.deadline = deadline;
        self.calls.extend(self.links.iter_mut().filter_map(|(name, link)| link.start(name, Call::Probe, deadline)));
    }

    /// The next answer. Failures are only logged: to the planner, they are silence. It is safe to cancel.
    pub async fn next(&mut self) -> (Name, Answer) {
        loop {
            let Some(Ended { name, serial, call, result }) = self.calls.next().await else {
                return std::future::pending().await;
            };
            let Some(link) = self.links.get_mut(&name).filter(|link| link.serial == serial) else { continue };
            link.busy[call as usize] = false;
            let was_failing = std::mem::replace(&mut link.failing[call as usize], result.is_err());
            match &result {
                Ok(Answer::Probe(probe)) if link.digest != Some(probe.info_digest) => {
                    self.calls.extend(link.start(&name, Call::Info, self.deadline));
                }
                Ok(Answer::Info(info)) => link.digest = Some(info.info_digest),
                Err(error) if !was_failing => tracing::info!(node = ?name, ?error, "a call to the kubelet failed"),
                _ => {}
            }
            if let Ok(answer) = result {
                return (name, answer);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::node_info_service_server::{NodeInfoService, NodeInfoServiceServer};
    use muster_rpc::{Authority, Server, Service, listen};
    use tonic::Request;

    use super::*;

    struct Kubelet;

    #[tonic::async_trait]
    impl NodeInfoService for Kubelet {
        async fn get_node_info(&self, _: Request<GetNodeInfoRequest>) -> Result<Response<GetNodeInfoResponse>, Status> {
            Ok(Response::new(GetNodeInfoResponse { info_digest: 7, ..Default::default() }))
        }

        async fn probe(&self, _: Request<ProbeRequest>) -> Result<Response<ProbeResponse>, Status> {
            Ok(Response::new(ProbeResponse { info_digest: 7, ..Default::default() }))
        }
    }

    #[tokio::test]
    async fn facts_are_fetched_once_and_a_silent_kubelet_holds_up_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let authority = Authority::load_or_create(folder.path()).unwrap();
        let credentials = |identity| Credentials::from_pems(&authority.issue(&identity, &[]).unwrap()).unwrap();
        let [silent, answering] = [(); 2].map(|()| listen(([127, 0, 0, 1], 0).into()).unwrap());
        let deadline = Duration::from_secs(600);
        let mut prober = Prober::new(Arc::new(credentials(Service::NodeController.identity())), deadline);
        prober.dial(&"silent".into(), silent.local_addr().ok());
        prober.dial(&"a".into(), answering.local_addr().ok());
        let server = Server::new(answering, &credentials(Identity::node("a"))).unwrap();
        tokio::spawn(server.with(NodeInfoServiceServer::new(Kubelet)).serve());

        assert!(matches!(prober.next().await, (name, Answer::Probe(_)) if &*name == "a"));
        assert!(matches!(prober.next().await.1, Answer::Info(_)));
        for _ in 0..3 {
            prober.probe_all(deadline);
            assert!(matches!(prober.next().await.1, Answer::Probe(_)));
            assert!(!prober.links["a"].busy[Call::Info as usize]);
        }
    }
}
