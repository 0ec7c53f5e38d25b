//! Machines from the containers that have a label, through Docker's Engine API.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use muster_rpc::flags::host_and_port;
use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};

use super::{MAX_COMPLAINT_BYTES, MAX_LIST_BYTES, Provider};
use crate::sources::machine::{Address, Machine};

const DEADLINE: Duration = Duration::from_secs(10);
/// On a container: its Node's name, in place of its own.
const NAME_LABEL: &str = "muster.io/node-name";

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Settings {
    host: String,
    label: String,
    network: Option<String>,
    running_only: bool,
}

impl Default for Settings {
    fn default() -> Self {
        let (host, label) = ("unix:///var/run/docker.sock".into(), "muster.io/node".into());
        Self { host, label, network: None, running_only: false }
    }
}

enum Daemon {
    Unix(PathBuf),
    Tcp(String),
}

pub struct Docker {
    daemon: Daemon,
    settings: Settings,
}

impl Docker {
    pub fn new(settings: Settings) -> Result<Self> {
        ensure!(!settings.label.is_empty() && !settings.label.starts_with('='), "label must be KEY or KEY=VALUE");
        let daemon = match settings.host.split_once("://") {
            Some(("unix", path)) if path.starts_with('/') => Daemon::Unix(path.into()),
            Some(("tcp", address)) if host_and_port(address).is_ok() => Daemon::Tcp(address.into()),
            _ => bail!("host must be unix:///PATH or tcp://HOST:PORT"),
        };
        Ok(Self { daemon, settings })
    }

    async fn containers(&self) -> Result<Vec<Container>> {
        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("all", &(!self.settings.running_only).to_string())
            .append_pair("filters", &json!({"label": [self.settings.label]}).to_string())
            .finish();
        // No one version of the API is served by both old and new daemons, and these fields are the same in all.
        let path = format!("/containers/json?{query}");
        let body = match &self.daemon {
            Daemon::Unix(socket) => get(UnixStream::connect(socket).await?, "localhost", &path).await?,
            Daemon::Tcp(address) => get(TcpStream::connect(address).await?, address, &path).await?,
        };
        serde_json::from_slice(&body).context("its answer is no list of containers")
    }

    fn machine(&self, container: Container) -> Machine {
        // A container that others link to has further names, each with a second slash.
        let own = container.names.iter().map(|name| name.trim_start_matches('/')).find(|name| !name.contains('/'));
        let given = container.labels.and_then(|mut labels| labels.remove(NAME_LABEL));
        let networks = container.network_settings.and_then(|settings| settings.networks).into_iter().flatten();
        let networks = networks.filter(|(name, _)| self.settings.network.as_ref().is_none_or(|only| only == name));
        Machine {
            name: given.unwrap_or_else(|| own.unwrap_or_default().replace('_', "-")),
            id: Some(container.id),
            addresses: networks.filter_map(|(_, it)| it.address?.parse().ok()).map(Address::internal).collect(),
            ..Machine::default()
        }
    }
}

#[tonic::async_trait]
impl Provider for Docker {
    async fn list(&self) -> Result<Vec<Machine>> {
        let answer = tokio::time::timeout(DEADLINE, self.containers()).await;
        let containers = answer.unwrap_or_else(|_| Err(anyhow!("no answer within {DEADLINE:?}")));
        let containers = containers.with_context(|| format!("Docker at {}", self.settings.host))?;
        Ok(containers.into_iter().map(|container| self.machine(container)).collect())
    }
}

async fn get(stream: impl AsyncRead + AsyncWrite + Unpin, host: &str, path: &str) -> Result<Bytes> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let exchange = async move {
        let request = Request::get(path).header(http::header::HOST, host).body(Empty::<Bytes>::new())?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, MAX_LIST_BYTES).collect().await.map_err(|error| anyhow!(error))?.to_bytes();
        ensure!(
            head.status.is_success(),
            "{}: {:.MAX_COMPLAINT_BYTES$}",
            head.status,
            String::from_utf8_lossy(&body).trim()
        );
        Ok(body)
    };
    tokio::select! {
        body = exchange => body,
        Err(error) = connection => Err(error.into()),
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Container {
    id: String,
    names: Vec<String>,
    labels: Option<BTreeMap<String, String>>,
    network_settings: Option<NetworkSettings>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NetworkSettings {
    networks: Option<BTreeMap<String, Network>>,
}

#[derive(Deserialize)]
struct Network {
    /// Empty while the container is stopped.
    #[serde(rename = "IPAddress")]
    address: Option<String>,
}

#[cfg(test)]
mod tests;
