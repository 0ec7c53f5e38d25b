//! `DrainService`: holds a deleted pod's SIGTERM back until no proxy sends it new connections.

use std::collections::{BTreeMap, HashMap};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use futures_util::future::join_all;
use muster_proto::v1::drain_service_client::DrainServiceClient;
use muster_proto::v1::drain_service_server::DrainService;
use muster_proto::v1::{AwaitRulesRequest, AwaitRulesResponse, DrainRequest, DrainResponse, DrainedPod};
use muster_rpc::{Credentials, Identity, client};
use tokio::sync::watch;
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

use crate::catalog::Catalog;
use crate::views::PodId;

/// The proxies of the other Ready nodes, by node.
pub type Peers = BTreeMap<Arc<str>, SocketAddr>;
type Links = Mutex<HashMap<(Arc<str>, SocketAddr), Channel>>;

pub struct Drainer {
    node: String,
    credentials: Credentials,
    catalog: watch::Receiver<Catalog>,
    peers: watch::Receiver<Peers>,
    /// Drains that overlap share their connections, and the last one closes them.
    links: Mutex<Weak<Links>>,
}

impl Drainer {
    pub fn new(
        node: &str,
        credentials: Credentials,
        catalog: watch::Receiver<Catalog>,
        peers: watch::Receiver<Peers>,
    ) -> Self {
        Self { node: node.into(), credentials, catalog, peers, links: Mutex::default() }
    }

    fn links(&self) -> Arc<Links> {
        let mut shared = self.links.lock().unwrap_or_else(PoisonError::into_inner);
        let links = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&links);
        links
    }

    async fn ask(&self, links: &Links, peer: &(Arc<str>, SocketAddr), pod: &DrainedPod) -> anyhow::Result<()> {
        let channel = {
            let mut links = links.lock().unwrap_or_else(PoisonError::into_inner);
            let channel = match links.get(peer) {
                Some(channel) => channel.clone(),
                None => client::channel(&self.credentials, &Identity::proxy(&peer.0), &[peer.1.to_string()])?,
            };
            links.insert(peer.clone(), channel.clone());
            channel
        };
        DrainServiceClient::new(channel).await_rules(AwaitRulesRequest { pod: Some(pod.clone()) }).await?;
        Ok(())
    }
}

/// Waits for the catalog to hear of the deletion, and then for the rules to follow. Says whether the pod was listed.
async fn until_applied(mut catalog: watch::Receiver<Catalog>, pod: &DrainedPod) -> Result<bool, Status> {
    let address: Ipv4Addr = pod.address.parse().map_err(|_| Status::invalid_argument("pod.address is not IPv4"))?;
    let (id, mut was_listed) = (PodId::of(&pod.uid), false);
    let stopping = |_| Status::unavailable("the proxy is stopping");
    let has_heard = |catalog: &Catalog| {
        let mut endpoints = catalog.endpoints_of(address, id).peekable();
        was_listed |= endpoints.peek().is_some();
        catalog.is_complete() && endpoints.all(|endpoint| endpoint.is_terminating)
    };
    let heard = catalog.wait_for(has_heard).await.map(|catalog| (catalog.revision, catalog.served.subscribe()));
    let (revision, mut served) = heard.map_err(stopping)?;
    if was_listed {
        served.wait_for(|served| *served >= revision).await.map_err(stopping)?;
    }
    Ok(was_listed)
}

#[tonic::async_trait]
impl DrainService for Drainer {
    async fn drain(&self, request: Request<DrainRequest>) -> Result<Response<DrainResponse>, Status> {
        let caller = Identity::of(&request)?;
        if caller.node_name() != Some(&self.node) && !caller.is_administrator() {
            return Err(Status::permission_denied("only this node's kubelet may drain a pod here"));
        }
        let pod = request.into_inner().pod.unwrap_or_default();
        if !until_applied(self.catalog.clone(), &pod).await? {
            return Ok(DrainResponse::default().into());
        }
        let (peers, links) = (Vec::from_iter(self.peers.borrow().clone()), self.links());
        let answers = join_all(peers.iter().map(|peer| self.ask(&links, peer, &pod))).await;
        let silent = peers.iter().zip(answers).filter(|(_, answer)| answer.is_err());
        Ok(DrainResponse { was_endpoint: true, silent_nodes: silent.map(|(peer, _)| peer.0.to_string()).collect() }
            .into())
    }

    async fn await_rules(&self, request: Request<AwaitRulesRequest>) -> Result<Response<AwaitRulesResponse>, Status> {
        let caller = Identity::of(&request)?;
        if caller.proxy_node().is_none() && !caller.is_administrator() {
            return Err(Status::permission_denied("only proxies may wait for this one's rules"));
        }
        until_applied(self.catalog.clone(), &request.into_inner().pod.unwrap_or_default()).await?;
        Ok(AwaitRulesResponse {}.into())
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;
    use serde_json::json;

    use super::*;

    fn list(catalog: &watch::Sender<Catalog>, terminating: bool) {
        let endpoint = |uid, terminating| json!({"addresses": ["10.1.0.2"], "targetRef": {"uid": uid}, "conditions": {"terminating": terminating}});
        catalog.send_modify(|catalog| {
            catalog.set_service("web", None);
            catalog.set_endpoints("web", json!([endpoint("going", terminating), endpoint("on-the-same-host", false)]));
        });
    }

    fn pod(uid: &str) -> DrainedPod {
        DrainedPod { uid: uid.into(), address: "10.1.0.2".into() }
    }

    #[test]
    fn a_pod_is_drained_once_the_rules_have_followed_its_own_endpoint() {
        let (catalog, going) = (watch::Sender::default(), pod("going"));
        list(&catalog, false);
        let mut drained = pin!(until_applied(catalog.subscribe(), &going));
        assert!(drained.as_mut().now_or_never().is_none());
        let before = catalog.borrow().revision;
        list(&catalog, true);
        catalog.borrow().served.send_replace(before);
        assert!(drained.as_mut().now_or_never().is_none());
        catalog.borrow().served.send_replace(catalog.borrow().revision);
        assert!(drained.now_or_never().unwrap().unwrap());
    }

    #[test]
    fn a_pod_in_no_service_waits_for_nothing() {
        let catalog = watch::Sender::default();
        list(&catalog, false);
        assert!(!until_applied(catalog.subscribe(), &pod("other")).now_or_never().unwrap().unwrap());
    }
}
