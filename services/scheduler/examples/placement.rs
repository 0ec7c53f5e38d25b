//! Times the placement of pods with anti-affinity and spread rules: by the planner alone, and in a whole cluster.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use jiff::Timestamp;
use muster_control::{Cache, Change, Mirror, Update, writes};
use muster_objects::Key;
use muster_objects::well_known::{DEFAULT_NAMESPACE, NODES, PODS, REPLICATION_CONTROLLERS};
use muster_proto::v1::{Collection, Target};
use muster_rpc::Identity;
use muster_scheduler::simulated::{Planner, Pod, Step};
use muster_testkit::Setup;
use serde_json::{Value, json};

const HOST: &str = "kubernetes.io/hostname";
const ZONE: &str = "topology.kubernetes.io/zone";
const ZONES: usize = 10;
const REPLICAS: usize = 50;
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Parser)]
struct Flags {
    #[arg(long, default_value_t = 1000)]
    nodes: usize,
    #[arg(long, value_delimiter = ',', default_value = "500,5000,50000")]
    pods: Vec<usize>,
    #[arg(long, value_delimiter = ',', default_value = "plain,many,one")]
    shapes: Vec<Shape>,
    /// Time whole clusters of this `muster` executable, and not the planner alone.
    #[arg(long, value_name = "FILE")]
    cluster: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Shape {
    /// Applications of 50 replicas, without rules.
    Plain,
    /// Applications of 50 replicas, each with a required anti-affinity by node and a spread over zones.
    Many,
    /// One application, with a preferred anti-affinity by node and a spread over zones and over nodes.
    One,
}

impl Shape {
    fn replicas(self, pods: usize) -> usize {
        if self == Self::One { pods.max(1) } else { REPLICAS }
    }

    fn template(self, app: usize) -> Value {
        let labels = json!({"app": format!("app-{app}")});
        let selector = json!({"matchLabels": labels});
        let resources = json!({"requests": {"cpu": "100m", "memory": "64Mi"}});
        let mut spec = json!({"containers": [{"name": "main", "image": "app:1", "resources": resources}]});
        let term = json!({"labelSelector": selector, "topologyKey": HOST});
        let spread = |key| json!({"labelSelector": selector, "topologyKey": key, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"});
        let rules = match self {
            Self::Plain => None,
            Self::Many => Some(("required", term, vec![spread(ZONE)])),
            Self::One => {
                Some(("preferred", json!({"weight": 100, "podAffinityTerm": term}), vec![spread(ZONE), spread(HOST)]))
            }
        };
        if let Some((strength, term, spreads)) = rules {
            spec["affinity"]["podAntiAffinity"][format!("{strength}DuringSchedulingIgnoredDuringExecution")] =
                json!([term]);
            spec["topologySpreadConstraints"] = spreads.into();
        }
        json!({"metadata": {"labels": labels}, "spec": spec})
    }

    /// An empty `node` leaves it waiting.
    fn pod(self, app: usize, node: &str) -> String {
        let mut pod = self.template(app);
        pod["metadata"]["namespace"] = DEFAULT_NAMESPACE.into();
        pod["metadata"]["ownerReferences"] = json!([{"uid": app.to_string(), "controller": true}]);
        pod["spec"]["nodeName"] = node.into();
        pod.to_string()
    }
}

/// The name and the labels of a simulated node.
fn node(index: usize) -> (String, Value) {
    let name = format!("sim-{}", index + 1);
    let labels = json!({HOST: name, ZONE: format!("zone-{}", index % ZONES)});
    (name, labels)
}

/// The time spent on reading pods and planning, from the first pod's arrival until the last bind has been seen.
fn in_the_planner(shape: Shape, pods: usize, nodes: usize) -> Result<Duration> {
    let (mut planner, mut cache, replicas) = (Planner::default(), Cache::<Pod>::default(), shape.replicas(pods));
    let allocatable = json!({"cpu": "32", "memory": "128Gi", "pods": "110"});
    let status = json!({"allocatable": allocatable, "conditions": [{"type": "Ready", "status": "True"}]});
    for (name, labels) in (0..nodes).map(node) {
        let node = json!({"metadata": {"name": name, "labels": labels}, "status": status});
        let new = Some(Arc::new(serde_json::from_str(&node.to_string())?));
        planner.node_changed(Change { key: Key::cluster_wide(&name), old: None, new });
    }
    let waiting = |index: usize| (Key::new(DEFAULT_NAMESPACE, &index.to_string()), shape.pod(index / replicas, ""));
    let (mut news, mut placed, mut spent) = (Vec::from_iter((0..pods).map(waiting)), 0, Duration::ZERO);
    while !news.is_empty() {
        let began = Instant::now();
        let changes = news.drain(..).map(|(key, json)| Ok((key, Some(serde_json::from_str(&json)?))));
        let update = Update::Changed { changes: changes.collect::<Result<_>>()?, version: 0 };
        cache.apply(update).into_iter().for_each(|change| planner.pod_changed(change));
        let (decisions, _) = planner.plan(Timestamp::now());
        spent += began.elapsed();
        for decision in decisions {
            if let Step::Bind(node) = decision.step {
                let app = decision.key.name.parse::<usize>()? / replicas;
                news.push((decision.key, shape.pod(app, &node)));
                placed += 1;
            }
        }
    }
    ensure!(placed == pods, "only {placed} of {pods} pods fit");
    Ok(spent)
}

/// From the creation of the controllers until a watch shows every pod bound. Pods are created and started meanwhile.
async fn in_a_cluster(binary: &Path, shape: Shape, pods: usize, nodes: usize) -> Result<Duration> {
    let cluster = Setup::new(binary).simulated(nodes).start().await;
    let store = cluster.store(&Identity::administrator());
    let write = async |all: Vec<_>| store.write(&all).await.into_iter().try_for_each(|it| it.result.map(drop));
    let label = |(name, labels): (String, Value)| {
        writes::merge_patch(Target::new(NODES, "", &name), &json!({"metadata": {"labels": labels}}))
    };
    write((0..nodes).map(node).map(label).collect()).await?;
    let controller = |(app, first): (usize, usize)| {
        let spec = json!({"replicas": shape.replicas(pods).min(pods - first), "template": shape.template(app)});
        let controller = json!({"metadata": {"name": format!("app-{app}")}, "spec": spec});
        writes::create(REPLICATION_CONTROLLERS, DEFAULT_NAMESPACE, &controller)
    };
    let (mut mirror, mut placed, began) = (Mirror::<Pod>::new(&store, Collection::all(PODS)), 0, Instant::now());
    write((0..pods).step_by(shape.replicas(pods)).enumerate().map(controller).collect()).await?;
    while placed < pods {
        let changes = tokio::time::timeout(PATIENCE, mirror.changed()).await;
        let is_placed = |pod: &Option<Arc<Pod>>| matches!(pod.as_deref(), Some(Pod::Placed(_)));
        let changes = changes.with_context(|| format!("only {placed} of {pods} pods were placed"))?;
        placed += changes.iter().filter(|change| is_placed(&change.new) && !is_placed(&change.old)).count();
    }
    Ok(began.elapsed())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Flags { nodes, pods, shapes, cluster } = Flags::parse();
    for (shape, pods) in shapes.iter().flat_map(|shape| pods.iter().map(|pods| (*shape, *pods))) {
        let spent = match &cluster {
            Some(binary) => in_a_cluster(binary, shape, pods, nodes).await?,
            None => in_the_planner(shape, pods, nodes)?,
        };
        let each = spent.as_secs_f64() * 1e6 / pods.max(1) as f64;
        println!("{shape:?}: {pods} pods on {nodes} nodes in {spent:.1?}, {each:.0} µs a pod");
    }
    Ok(())
}
