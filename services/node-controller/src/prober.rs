//! The calls to the kubelets: side by side, over standing connections, each with a deadline.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use muster_proto::v1::node_info_service_client::NodeInfoServiceClient;
use muster_proto::v1::witness_service_client::WitnessServiceClient;
use muster_proto::v1::{GetNodeInfoRequest, GetNodeInfoResponse, ProbeRequest, ProbeResponse, WitnessRequest};
use muster_rpc::lean::LeanChannel;
use muster_rpc::status::root_cause;
use muster_rpc::{Credentials, Identity};
use tonic::{Response, Status};

use crate::fleet::Name;
use crate::liveness::{Question, Testimony};

/// A node's facts take about a kilobyte. This bounds what one kubelet can make the controller keep and store.
const MAX_ANSWER_BYTES: usize = 64 * 1024;

#[derive(Debug, PartialEq)]
pub enum Answer {
    Probe(ProbeResponse),
    Info(Box<GetNodeInfoResponse>),
    Witness(Question, Testimony),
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
    address: SocketAddr,
    channel: LeanChannel,
    /// The serial of a [`Question`].
    redialled_for: u64,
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
        let (name, serial) = (name.clone(), self.serial);
        let mut client = NodeInfoServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_ANSWER_BYTES);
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

fn channel(credentials: &Credentials, name: &str, address: SocketAddr) -> Option<LeanChannel> {
    LeanChannel::new(credentials, &Identity::node(name), &address.to_string())
        .inspect_err(|error| tracing::warn!(node = ?name, error = ?format!("{error:#}"), "cannot dial the kubelet"))
        .ok()
}

pub struct Prober {
    credentials: Arc<Credentials>,
    deadline: Duration,
    links: HashMap<Name, Link>,
    last_serial: u64,
    calls: FuturesUnordered<BoxFuture<'static, Ended>>,
    questions: FuturesUnordered<BoxFuture<'static, (Question, Testimony)>>,
}

impl Prober {
    pub fn new(credentials: Arc<Credentials>, deadline: Duration) -> Self {
        let (links, calls, questions) = Default::default();
        Self { credentials, deadline, links, last_serial: 0, calls, questions }
    }

    /// Drops the node's connection. Given an address, it makes a new one and probes at once.
    pub fn dial(&mut self, name: &Name, address: Option<SocketAddr>) {
        self.links.remove(name);
        let Some(address) = address else { return };
        let Some(channel) = channel(&self.credentials, name, address) else { return };
        self.last_serial += 1;
        let mut link = Link {
            serial: self.last_serial,
            address,
            channel,
            redialled_for: 0,
            digest: None,
            busy: [false; 2],
            failing: [false; 2],
        };
        self.calls.extend(link.start(name, Call::Probe, self.deadline));
        self.links.insert(name.clone(), link);
    }

    /// Probes over a new connection, since TCP may leave a stalled one waiting for many seconds. An answer over the
    /// old one still counts. It does so once for each try of the witnesses.
    pub fn redial(&mut self, Question { node: name, serial, .. }: &Question) {
        let Some(link) = self.links.get_mut(name).filter(|link| link.redialled_for < *serial) else { return };
        link.redialled_for = *serial;
        let Some(channel) = channel(&self.credentials, name, link.address) else { return };
        (link.channel, link.busy[Call::Probe as usize]) = (channel, false);
        self.calls.extend(link.start(name, Call::Probe, self.deadline));
    }

    /// The witness gets `slack` to answer in, beyond the time for which it tries.
    pub fn ask(&mut self, question: Question, slack: Duration) {
        let Some((link, witness)) = self.links.get(&question.node).zip(self.links.get(&question.witness)) else {
            return;
        };
        let (node, address) = (question.node.to_string(), link.address.to_string());
        let request = WitnessRequest { node, address, timeout: question.timeout.try_into().ok() };
        let mut client = WitnessServiceClient::new(witness.channel.clone()).max_decoding_message_size(MAX_ANSWER_BYTES);
        self.questions.push(Box::pin(async move {
            let answer = within(question.timeout + slack, client.witness(request)).await;
            tracing::debug!(node = ?question.node, witness = ?question.witness, ?answer, "asked a witness");
            let testimony = match answer {
                Ok(answer) if answer.reached => Testimony::Reached,
                Ok(_) => Testimony::Unreachable,
                Err(_) => Testimony::NoAnswer,
            };
            (question, testimony)
        }));
    }

    pub fn probe_all(&mut self, deadline: Duration) {
        self.deadline = deadline;
        self.calls.extend(self.links.iter_mut().filter_map(|(name, link)| link.start(name, Call::Probe, deadline)));
    }

    /// The next answer, and the node that it is about. Failed probes are only logged: to the planner, they are silence.
    /// It is safe to cancel.
    pub async fn next(&mut self) -> (Name, Answer) {
        loop {
            let Ended { name, serial, call, result } = tokio::select! {
                // A node's own answer outweighs what is said about it.
                biased;
                Some(ended) = self.calls.next() => ended,
                Some((question, testimony)) = self.questions.next() => {
                    return (question.node.clone(), Answer::Witness(question, testimony));
                }
                else => std::future::pending().await,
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

        // This kubelet cannot serve as a witness, which proves nothing.
        let question = Question { node: "silent".into(), witness: "a".into(), serial: 1, timeout: deadline };
        prober.ask(question.clone(), deadline);
        assert_eq!(prober.next().await.1, Answer::Witness(question, Testimony::NoAnswer));
    }
}
