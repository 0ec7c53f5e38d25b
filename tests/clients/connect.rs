//! The `kube` crate's client, also for requests that no tool would send.

use http::{HeaderMap, Request};
use http_body_util::BodyExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use muster_rpc::{Identity, Service};
use muster_testkit::Cluster;
use serde_json::json;

pub const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";

async fn config(cluster: &Cluster) -> Config {
    let kubeconfig = Kubeconfig::read_from(cluster.dir().join("kubeconfig")).unwrap();
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await.unwrap();
    // A test wants to see each 429.
    config.default_retry = false;
    config
}

pub async fn administrator(cluster: &Cluster) -> Client {
    config(cluster).await.try_into().unwrap()
}

/// A new service account, which may edit the default namespace.
pub async fn editor(cluster: &Cluster, name: &str) -> Client {
    cluster.create("serviceaccounts", &json!({"metadata": {"name": name}})).await;
    let binding = json!({
        "metadata": {"name": name}, "roleRef": {"kind": "ClusterRole", "name": "edit"},
        "subjects": [{"kind": "ServiceAccount", "name": name}],
    });
    cluster.create("/apis/rbac.authorization.k8s.io/v1/namespaces/default/rolebindings", &binding).await;
    let issued = cluster.create(&format!("serviceaccounts/{name}/token"), &json!({})).await;
    let mut config = config(cluster).await;
    config.auth_info = serde_json::from_value(json!({"token": issued["status"]["token"]})).unwrap();
    config.try_into().unwrap()
}

/// An administrator's HTTP/2 connection. The crate's client opens one for each request under way.
pub async fn multiplexed(cluster: &Cluster) -> tonic::transport::Channel {
    let address = config(cluster).await.cluster_url.authority().unwrap().to_string();
    let credentials = cluster.credentials(&Identity::administrator());
    muster_rpc::client::channel(&credentials, &Service::Gateway.identity(), &[address]).unwrap()
}

pub struct Answer {
    pub code: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Answer {
    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }
}

pub async fn send(client: &Client, request: http::request::Builder, body: impl Into<Vec<u8>>) -> Answer {
    let request: Request<kube::client::Body> = request.body(body.into().into()).unwrap();
    let (head, body) = client.send(request).await.unwrap().into_parts();
    Answer { code: head.status.as_u16(), headers: head.headers, body: body.collect().await.unwrap().to_bytes().into() }
}
