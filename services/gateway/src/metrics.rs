//! `metrics.k8s.io`, which `kubectl top` reads. Nothing is kept: each request asks the kubelets that it concerns.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::StatusCode;
use http::request::Parts;
use jiff::Timestamp;
use muster_control::Store;
use muster_objects::well_known::{NODES, PODS};
use muster_objects::{ApiError, Condition, Labels, Quantity, Reason, time};
use muster_proto::v1::node_stats_service_client::NodeStatsServiceClient;
use muster_proto::v1::{Collection, GetStatsRequest, GetStatsResponse, ListRequest, Subresource, Target};
use muster_rpc::status::from_status;
use muster_rpc::{Credentials, Identity};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::catalog::Verb;
use crate::kubelets::kubelet_of;
use crate::negotiate::Form;
use crate::query::Query;
use crate::render::read_stored;
use crate::reply::{self, Response};

pub const API_VERSION: &str = "metrics.k8s.io/v1beta1";
const KUBELET_DEADLINE: Duration = Duration::from_secs(10);
/// Each call is a connection, and a kubelet may take half a second to measure.
const MAX_CALLS: usize = 128;
/// Shared by all requests.
static CALLS: Semaphore = Semaphore::const_new(MAX_CALLS);

pub struct Measured {
    pub plural: &'static str,
    pub kind: &'static str,
    pub namespaced: bool,
}

pub const NODE_METRICS: Measured = Measured { plural: NODES, kind: "NodeMetrics", namespaced: false };
pub const POD_METRICS: Measured = Measured { plural: PODS, kind: "PodMetrics", namespaced: true };

pub struct Asked<'a> {
    of: &'static Measured,
    namespace: &'a str,
    /// Empty for a list.
    name: &'a str,
}

/// A pod or a node.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Subject {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Metadata {
    name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    namespace: String,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    labels: Labels,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
}

/// One object's figures. A node has one entry, with no name.
struct Row<'a> {
    metadata: &'a Metadata,
    stats: &'a GetStatsResponse,
    /// Each container's name, billionths of a CPU, and bytes of memory.
    used: Vec<(&'a str, u64, u64)>,
}

impl<'a> Asked<'a> {
    pub fn at(path: &'a str) -> Option<Self> {
        let rest = path.strip_prefix("/apis/")?.strip_prefix(API_VERSION)?.strip_prefix('/')?;
        let segments: Vec<_> = rest.trim_end_matches('/').split('/').collect();
        let (of, namespace, name) = match segments[..] {
            _ if segments.contains(&"") => return None,
            [NODES] => (&NODE_METRICS, "", ""),
            [NODES, name] => (&NODE_METRICS, "", name),
            [PODS] => (&POD_METRICS, "", ""),
            ["namespaces", namespace, PODS] => (&POD_METRICS, namespace, ""),
            ["namespaces", namespace, PODS, name] => (&POD_METRICS, namespace, name),
            _ => return None,
        };
        Some(Self { of, namespace, name })
    }

    /// `store` has the gateway's own identity: the caller needs no right to the pods and nodes themselves.
    pub async fn answer(
        &self,
        store: &Store,
        credentials: &Credentials,
        caller: &Identity,
        head: &Parts,
    ) -> Result<Response, ApiError> {
        let (query, resource) = (Query::parse(head.uri.query()), format!("{}.metrics.k8s.io", self.of.plural));
        let verb = if self.name.is_empty() { Verb::List } else { Verb::Get };
        store.authorize(caller.clone(), &verb.name(), Target::new(&resource, self.namespace, self.name), "").await?;
        if query.flag("watch") {
            return Err(ApiError::new(Reason::MethodNotAllowed, format_args!("{resource} cannot be watched")));
        }
        let accept = head.headers.get(http::header::ACCEPT).and_then(|value| value.to_str().ok());
        let form = Form::negotiate(accept.unwrap_or_default(), verb, &query)?;
        let subjects = self.subjects(store, &query).await?;
        let (measured, mut failures) = self.measure(store, credentials, &subjects).await?;
        let rows: Vec<_> =
            subjects.iter().filter_map(|subject| self.row(subject, measured.get(self.node_of(subject))?)).collect();
        let body = match (form, rows.first()) {
            (_, None) if verb == Verb::Get => {
                return Err(failures
                    .pop()
                    .map_or_else(|| ApiError::not_found(&resource, self.name), ApiError::unavailable));
            }
            (Form::Table(_), _) => table(&rows),
            (_, Some(row)) if verb == Verb::Get => self.object(row, form).to_string(),
            _ => {
                let (api_version, kind) = self.object_type(form);
                let items = Vec::from_iter(rows.iter().map(|row| self.object(row, form).to_string())).join(",");
                format!(r#"{{"apiVersion":"{api_version}","kind":"{kind}List","metadata":{{}},"items":[{items}]}}"#)
            }
        };
        let warning = failures.first().map(|first| format!("{} nodes are left out: {first}", failures.len()));
        Ok(reply::with_warnings(reply::json(StatusCode::OK, body), Vec::from_iter(warning)))
    }

    async fn subjects(&self, store: &Store, query: &Query<'_>) -> Result<Vec<Subject>, ApiError> {
        if !self.name.is_empty() {
            let target = Target::new(self.of.plural, self.namespace, self.name);
            return Ok(vec![read_stored(&store.get(target, Subresource::Unspecified).await?.json)?]);
        }
        let [label_selector, field_selector] =
            ["labelSelector", "fieldSelector"].map(|name| query.get(name).unwrap_or_default().into());
        let collection = Collection {
            namespace: self.namespace.into(),
            label_selector,
            field_selector,
            ..Collection::all(self.of.plural)
        };
        read_all(store, collection, |object| read_stored(object)).await
    }

    fn node_of<'s>(&self, subject: &'s Subject) -> &'s str {
        if self.of.namespaced { &subject.spec.node_name } else { &subject.metadata.name }
    }

    /// By node, and why the others gave none.
    async fn measure(
        &self,
        store: &Store,
        credentials: &Credentials,
        subjects: &[Subject],
    ) -> Result<(BTreeMap<String, GetStatsResponse>, Vec<String>), ApiError> {
        let concerned: BTreeSet<_> =
            subjects.iter().map(|subject| self.node_of(subject)).filter(|name| !name.is_empty()).collect();
        let only = concerned.first().filter(|_| concerned.len() == 1);
        let field_selector = only.map(|name| format!("metadata.name={name}")).unwrap_or_default();
        let mut nodes = read_all(store, Collection { field_selector, ..Collection::all(NODES) }, read_node).await?;
        nodes.retain(|(name, _)| concerned.contains(name.as_str()));
        let request = GetStatsRequest {
            node_only: !self.of.namespaced,
            namespace: self.namespace.into(),
            ..GetStatsRequest::default()
        };
        let calls: Vec<_> =
            nodes.into_iter().map(|(node, address)| ask(credentials, node, address, &request)).collect();
        let (mut answers, mut measured, mut failures) =
            (stream::iter(calls).buffer_unordered(MAX_CALLS), BTreeMap::new(), Vec::new());
        while let Some((node, answer)) = answers.next().await {
            match answer {
                Ok(stats) => drop(measured.insert(node, stats)),
                Err(error) => failures.push(format!("cannot measure node {node:?}: {error}")),
            }
        }
        Ok((measured, failures))
    }

    /// Unset for a pod of which nothing runs.
    fn row<'s>(&self, Subject { metadata, .. }: &'s Subject, stats: &'s GetStatsResponse) -> Option<Row<'s>> {
        let used = if self.of.namespaced {
            // By name, since a static pod and its mirror differ in UID.
            let containers = &stats
                .pods
                .iter()
                .find(|pod| pod.name == metadata.name && pod.namespace == metadata.namespace)?
                .containers;
            containers.iter().map(|each| (&*each.name, each.cpu_nanocores, each.memory_working_set_bytes)).collect()
        } else {
            stats.node.as_ref().map(|node| vec![("", node.cpu_nanocores, node.memory_working_set_bytes)])?
        };
        Some(Row { metadata, stats, used })
    }

    fn object_type(&self, form: Form) -> (&'static str, &'static str) {
        if form == Form::Metadata { ("meta.k8s.io/v1", "PartialObjectMetadata") } else { (API_VERSION, self.of.kind) }
    }

    fn object(&self, row: &Row, form: Form) -> Value {
        let (api_version, kind) = self.object_type(form);
        let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": row.metadata});
        let taken = row.stats.time.and_then(|time| Timestamp::from_second(time.seconds).ok()).unwrap_or_default();
        object["metadata"]["creationTimestamp"] = time::format(taken).into();
        if form != Form::Metadata {
            (object["timestamp"], object["window"]) = (time::format(taken).into(), row.window().into());
            let container =
                |&(name, cpu, memory): &(&str, u64, u64)| json!({"name": name, "usage": usage(cpu, memory)});
            match self.of.namespaced {
                true => object["containers"] = row.used.iter().map(container).collect(),
                false => object["usage"] = row.total(),
            }
        }
        object
    }
}

impl Row<'_> {
    fn window(&self) -> String {
        let window = self.stats.window.and_then(|window| Duration::try_from(window).ok()).unwrap_or_default();
        format!("{:.3}s", window.as_secs_f64())
    }

    fn total(&self) -> Value {
        let add = |(cpu, memory): (u64, u64), each: &(&str, u64, u64)| {
            (cpu.saturating_add(each.1), memory.saturating_add(each.2))
        };
        let (cpu, memory) = self.used.iter().fold((0, 0), add);
        usage(cpu, memory)
    }
}

fn usage(nanocores: u64, bytes: u64) -> Value {
    let cpu = if nanocores == 0 { "0".into() } else { format!("{nanocores}n") };
    json!({"cpu": cpu, "memory": Quantity::from_bytes(bytes.try_into().unwrap_or(i64::MAX)).to_string()})
}

fn table(rows: &[Row]) -> String {
    let column =
        |(name, format)| json!({"name": name, "type": "string", "format": format, "description": "", "priority": 0});
    let columns = [("Name", "name"), ("CPU", "quantity"), ("Memory", "quantity"), ("Window", "duration")].map(column);
    let row = |row: &Row| {
        let (total, object) = (
            row.total(),
            json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": row.metadata}),
        );
        json!({"cells": [row.metadata.name, total["cpu"], total["memory"], row.window()], "object": object})
    };
    let rows = Value::from_iter(rows.iter().map(row));
    json!({"apiVersion": "meta.k8s.io/v1", "kind": "Table", "metadata": {}, "columnDefinitions": columns, "rows": rows})
        .to_string()
}

async fn read_all<T>(
    store: &Store,
    collection: Collection,
    read: fn(&[u8]) -> Result<T, ApiError>,
) -> Result<Vec<T>, ApiError> {
    let (mut all, mut next) = (Vec::new(), Some(String::new()));
    while let Some(continue_token) = next {
        let page = store
            .list(ListRequest { collection: Some(collection.clone()), continue_token, ..ListRequest::default() })
            .await?;
        for object in &page.objects {
            all.push(read(&object.json)?);
        }
        next = Some(page.continue_token).filter(|token| !token.is_empty());
    }
    Ok(all)
}

/// Its name, and its kubelet's address. A node that is known to be silent is not waited for.
fn read_node(object: &[u8]) -> Result<(String, Result<SocketAddr, ApiError>), ApiError> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Node {
        metadata: Metadata,
        status: Status,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Status {
        conditions: Vec<Condition>,
    }
    let Node { metadata: Metadata { name, .. }, status } = read_stored(object)?;
    let is_silent = Condition::find(&status.conditions, "Ready").is_some_and(|ready| ready.status == "Unknown");
    let address =
        if is_silent { Err(ApiError::unavailable("its kubelet is silent")) } else { kubelet_of(&name, object) };
    Ok((name, address))
}

async fn ask(
    credentials: &Credentials,
    node: String,
    address: Result<SocketAddr, ApiError>,
    request: &GetStatsRequest,
) -> (String, Result<GetStatsResponse, ApiError>) {
    let answer = async {
        let (address, _turn) = (address?.to_string(), CALLS.acquire().await);
        let channel =
            muster_rpc::client::channel(credentials, &Identity::node(&node), &[address]).map_err(ApiError::internal)?;
        let answer = timeout(KUBELET_DEADLINE, NodeStatsServiceClient::new(channel).get_stats(request.clone())).await;
        let answer =
            answer.map_err(|_| ApiError::unavailable(format_args!("no answer within {KUBELET_DEADLINE:?}")))?;
        answer.map(tonic::Response::into_inner).map_err(from_status)
    };
    let answer = answer.await;
    (node, answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_paths_of_node_and_pod_metrics_are_taken() {
        let read = |rest: &str| {
            let path = format!("/apis/{API_VERSION}{rest}");
            Asked::at(&path).map(|asked| format!("{} {}/{}", asked.of.kind, asked.namespace, asked.name))
        };
        assert_eq!(read("/nodes/a").unwrap(), "NodeMetrics /a");
        assert_eq!(read("/namespaces/shop/pods/").unwrap(), "PodMetrics shop/");
        for other in ["", "/", "/pods/a", "/namespaces//pods/a", "/namespaces/shop/nodes", "/nodes/a/status"] {
            assert_eq!(read(other), None, "{other}");
        }
    }
}
