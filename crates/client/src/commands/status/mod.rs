//! `muster status`.

mod screen;

use std::collections::HashMap;
use std::io::Write;
use std::time::Duration;

use http::Method;
use muster_objects::summary::{self, NodeState, WORKLOAD_KINDS};
use muster_objects::well_known::NODES;
use muster_objects::{ApiError, Reason};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Cluster;
use super::selection::Listing;
use crate::Api;
use crate::discovery::Resource;
use crate::output::{self, Output, Unhealthy, text};

/// It covers a change of writer, and the wait for a silent leader.
const STORE_PATIENCE: Duration = Duration::from_secs(8);
const CONTROL_PLANE: &str = "the services and the store";

const EXAMPLES: &str = "\
It looks at the workloads of every namespace, unless -n names one. What you may not see is left out of the verdict.

Exit code: 0 if all is well, 3 if something is not, and 1 if the cluster cannot be asked.

Examples:
  muster status
  muster status -n shop -o json";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Status {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    cluster: Cluster,
}

/// A part that could not be read is null, and has an entry in `unseen`.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    healthy: bool,
    server: String,
    version: String,
    control_plane: Option<ControlPlane>,
    nodes: Option<Vec<Node>>,
    workloads: Option<Vec<Workload>>,
    unseen: Vec<Unseen>,
}

#[derive(Deserialize, Serialize)]
struct ControlPlane {
    store: Store,
    roles: Vec<Role>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Store {
    backend: String,
    backend_failure: String,
    version: u64,
    objects: u64,
    writer: String,
    peers: Vec<Peer>,
}

#[derive(Deserialize, Serialize)]
struct Peer {
    address: String,
    following: bool,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Role {
    service: String,
    leader: Option<String>,
    leader_silent: bool,
    standbys: Vec<String>,
}

#[derive(Serialize)]
struct Node {
    name: String,
    state: NodeState,
    cordoned: bool,
    message: String,
}

#[derive(Serialize)]
struct Workload {
    kind: &'static str,
    namespace: String,
    name: String,
    wanted: i64,
    ready: i64,
    short: bool,
    stalled: bool,
}

#[derive(Serialize)]
struct Unseen {
    what: &'static str,
    forbidden: bool,
    why: String,
}

impl Status {
    pub(super) async fn run(self, out: &mut dyn Write) -> anyhow::Result<()> {
        let api = self.cluster.connect()?;
        // The gateway answers this by itself, so a failure here is not the cluster's state but our link to it.
        let version = text(&api.request(Method::GET, "/version", None).await?["gitVersion"]).to_owned();
        let mut report = Report { server: api.url().into(), version, ..Report::default() };
        match tokio::time::timeout(STORE_PATIENCE, control_plane(&api)).await {
            Ok(control_plane) => {
                report.control_plane = report.seen(CONTROL_PLANE, control_plane);
                report.add_objects(&api, self.cluster.namespace.as_deref()).await?;
            }
            // Each list would wait as long again.
            Err(_) => {
                let why = format!("the store does not answer within {STORE_PATIENCE:?}");
                report.unseen.push(Unseen { what: CONTROL_PLANE, forbidden: false, why });
            }
        }
        report.healthy = report.is_healthy();
        output::print(out, &if self.output.is_json() { output::json(&json!(report)) } else { screen::draw(&report) })?;
        if report.healthy { Ok(()) } else { Err(Unhealthy.into()) }
    }
}

impl Report {
    async fn add_objects(&mut self, api: &Api, namespace: Option<&str>) -> anyhow::Result<()> {
        // A slip in its name must not look like health.
        if let Some(name) = namespace
            && let Err(error) = api.request(Method::GET, &format!("/api/v1/namespaces/{name}"), None).await
            && error.reason == Reason::NotFound
        {
            return Err(error.into());
        }
        let (nodes, workloads) = tokio::join!(nodes(api), workloads(api, namespace));
        self.nodes = self.seen("the nodes", nodes);
        for (resource, found) in workloads {
            if let Some(found) = self.seen(resource, found) {
                self.workloads.get_or_insert_default().extend(found);
            }
        }
        let is_blind = self.control_plane.is_none() && self.nodes.is_none() && self.workloads.is_none();
        anyhow::ensure!(
            !(is_blind && self.unseen.iter().all(|unseen| unseen.forbidden)),
            "you may see nothing here: name a namespace of yours with -n"
        );
        Ok(())
    }

    fn seen<T>(&mut self, what: &'static str, part: Result<T, ApiError>) -> Option<T> {
        let unseen =
            |error: ApiError| Unseen { what, forbidden: error.reason == Reason::Forbidden, why: error.message };
        part.map_err(|error| self.unseen.push(unseen(error))).ok()
    }

    fn is_healthy(&self) -> bool {
        let is_sound = |ControlPlane { store, roles }: &ControlPlane| {
            store.backend_failure.is_empty()
                && store.peers.iter().all(|peer| peer.following)
                && roles.iter().all(|role| role.leader.is_some() && !role.leader_silent)
        };
        self.control_plane.iter().all(is_sound)
            && self.nodes.iter().flatten().all(|node| node.state == NodeState::Ready)
            && self.workloads.iter().flatten().all(|workload| !workload.short)
            && self.unseen.iter().all(|unseen| unseen.forbidden)
    }
}

async fn control_plane(api: &Api) -> Result<ControlPlane, ApiError> {
    serde_json::from_value(api.request(Method::GET, "/muster/v1/controlplane", None).await?).map_err(ApiError::internal)
}

async fn nodes(api: &Api) -> Result<Vec<Node>, ApiError> {
    let read = |node: &Value| {
        let summary::Node { state, message, cordoned, .. } = summary::Node::of(node);
        Some(Node { name: text(&node["metadata"]["name"]).into(), state, cordoned, message })
    };
    collect(api, &Resource::built_in(NODES, "v1", "Node"), None, read).await
}

/// By resource.
async fn workloads(api: &Api, namespace: Option<&str>) -> Vec<(&'static str, Result<Vec<Workload>, ApiError>)> {
    let of_kind = async |(resource, api_version, kind)| {
        let read = |workload: &Value| {
            let [namespace, name] = ["namespace", "name"].map(|field| text(&workload["metadata"][field]).into());
            Some((namespace, name, summary::Workload::of(kind, workload)))
        };
        (resource, collect(api, &Resource::built_in(resource, api_version, kind), namespace, read).await.map(current))
    };
    futures_util::future::join_all(WORKLOAD_KINDS.map(of_kind)).await
}

/// Without a Deployment's ReplicaSets, and a CronJob's earlier Jobs. Each comes with its namespace and name.
fn current(all: Vec<(String, String, summary::Workload)>) -> Vec<Workload> {
    let mut newest = HashMap::new();
    for (.., run) in all.iter().filter(|(.., workload)| !workload.run_of.is_empty()) {
        let latest = newest.entry(run.run_of.clone()).or_insert(run.created);
        *latest = run.created.max(*latest);
    }
    let is_current =
        |it: &summary::Workload| it.part_of.is_empty() && newest.get(&it.run_of).is_none_or(|time| *time == it.created);
    let shown = |(namespace, name, it): (_, _, summary::Workload)| Workload {
        kind: it.kind,
        namespace,
        name,
        wanted: it.wanted,
        ready: it.ready,
        short: it.is_short,
        stalled: it.is_stalled,
    };
    all.into_iter().filter(|(.., workload)| is_current(workload)).map(shown).collect()
}

async fn collect<T>(
    api: &Api,
    resource: &Resource,
    namespace: Option<&str>,
    read: impl Fn(&Value) -> Option<T>,
) -> Result<Vec<T>, ApiError> {
    let mut found = Vec::new();
    Listing { api, resource, namespace, labels: "", fields: "" }.each(|object| found.extend(read(object))).await?;
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cron_jobs_failure_counts_only_until_its_next_run() {
        let run = |name: &str, owner: &str, day: u8| {
            let owners = json!([{"kind": "CronJob", "uid": owner, "controller": true}]);
            let metadata = json!({"ownerReferences": owners, "creationTimestamp": format!("2026-01-0{day}T00:00:00Z")});
            (String::new(), name.to_owned(), summary::Workload::of("Job", &json!({"metadata": metadata})))
        };
        let kept = current(vec![run("new", "a", 2), run("old", "a", 1), run("other", "b", 1)]);
        assert_eq!(Vec::from_iter(kept.iter().map(|job| &*job.name)), ["new", "other"]);
    }
}
