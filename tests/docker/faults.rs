//! docker/replicated.yml under faults. One test, since the cluster is slow to make. Each fault starts from a whole one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use muster_objects::well_known::{COVERS_ANNOTATION, NODE_LOST_CONDITION, UNREACHABLE_TAINT};
use muster_testkit::objects::name;
use serde_json::Value;
use xtask::output;
use xtask::rig::{MACHINES, NODES, Replicated, condition, docker, is_ready, lose_machine, wait_for};

use crate::MUSTER;

const PODS: usize = 3;
const KUBELET_PORT: u16 = 10250;
/// How long a fault lasts after the control plane has shown that it noticed. A wrong verdict would take half of it.
const TIME_TO_DO_HARM: Duration = Duration::from_secs(6);

type Scenario = fn(&Replicated) -> Result<()>;

#[test]
#[ignore = "needs Docker and kubectl"]
fn the_replicated_cluster_survives_faults_and_stops_no_healthy_container() {
    let (images, _turn) = (super::images(), super::take_turn());
    let cluster = Replicated::start(images, Path::new(MUSTER)).unwrap();
    cluster.run_web(PODS).unwrap();
    let scenarios: [(&str, Scenario); _] = [
        ("a node cut off from the controller", a_node_that_witnesses_reach_has_no_pod_touched),
        ("the control plane cut off", a_control_plane_that_reaches_no_node_touches_no_pod),
        ("leaders paused", paused_leaders_are_replaced_and_do_no_harm_when_they_wake),
        ("a node cut off", a_node_that_is_cut_off_is_covered_and_returns_with_its_containers),
        ("the writer's machine lost", writes_resume_without_the_writers_machine),
    ];
    for (fault, scenario) in scenarios {
        let (started, containers) = (Instant::now(), cluster.containers().unwrap());
        assert_eq!(containers.len(), 2 * PODS, "a sandbox and a container for each pod");
        scenario(&cluster).and_then(|()| becomes_whole(&cluster)).expect(fault);
        assert_eq!(cluster.containers().unwrap(), containers, "{fault}");
        println!("{fault}: passed in {:.0?}", started.elapsed());
    }
    a_killed_node_is_covered(&cluster).unwrap();
}

fn a_node_that_witnesses_reach_has_no_pod_touched(cluster: &Replicated) -> Result<()> {
    let (node, before) = (&a_busy_node(cluster)?, versions(cluster, "pods")?);
    cluster.close_port(node, KUBELET_PORT, &MACHINES)?;
    wait_for_nodes(cluster, "the controller to miss the node", |each| name(each) != node || !is_ready(each))?;
    std::thread::sleep(TIME_TO_DO_HARM);
    ensure!(!cluster.list("nodes")?.iter().any(is_lost), "a node was taken for lost");
    cluster.heal(node)?;
    becomes_whole(cluster)?;
    is_unchanged(cluster, "pods", &before)
}

fn a_control_plane_that_reaches_no_node_touches_no_pod(cluster: &Replicated) -> Result<()> {
    let before = versions(cluster, "pods")?;
    MACHINES.iter().try_for_each(|machine| cluster.separate(machine, &NODES))?;
    wait_for_nodes(cluster, "every node to be Unknown", |node| condition(node, "Ready") == "Unknown")?;
    std::thread::sleep(TIME_TO_DO_HARM);
    ensure!(!cluster.list("nodes")?.iter().any(is_lost), "a node was taken for lost");
    MACHINES.iter().try_for_each(|machine| cluster.heal(machine))?;
    becomes_whole(cluster)?;
    is_unchanged(cluster, "pods", &before)
}

/// To the one that wakes, every node has long been silent. To the other, there is a pod too many.
fn paused_leaders_are_replaced_and_do_no_harm_when_they_wake(cluster: &Replicated) -> Result<()> {
    let terms_ended = |replica: &str| anyhow::Ok(cluster.log(replica)?.matches(" not leading ").count());
    let (originals, mut paused) = (versions(cluster, "pods")?, Vec::new());
    for service in ["node-controller", "replication-controller"] {
        let machine = cluster.leader(service)?;
        let replica = Replicated::replica(service, machine);
        docker(&["pause", &cluster.project.container(&replica)])?;
        paused.push((service, machine, terms_ended(&replica)?, replica));
    }
    for (service, machine, ..) in &paused {
        wait_for("another leader", || {
            ensure!(cluster.leader(service)? != *machine, "{service} has none");
            Ok(())
        })?;
    }
    let pods = cluster.run_web(PODS + 1)?;
    let before = versions(cluster, "pods")?;
    for (_, _, ended, replica) in &paused {
        docker(&["unpause", &cluster.project.container(replica)])?;
        wait_for("the old leader to step down", || {
            ensure!(terms_ended(replica)? > *ended, "{replica} has not");
            Ok(())
        })?;
    }
    is_unchanged(cluster, "pods", &before)?;
    ensure!(!cluster.list("nodes")?.iter().any(is_lost), "a node was taken for lost");
    shrink(cluster, &pods, &originals)
}

fn a_node_that_is_cut_off_is_covered_and_returns_with_its_containers(cluster: &Replicated) -> Result<()> {
    let (node, containers) = (&a_busy_node(cluster)?, cluster.containers()?);
    cluster.isolate(node)?;
    is_covered(cluster, node)?;
    let running = cluster.containers()?;
    ensure!(running.is_superset(&containers) && running.len() > containers.len(), "both copies should be running");
    cluster.heal(node)
}

fn writes_resume_without_the_writers_machine(cluster: &Replicated) -> Result<()> {
    let (machine, originals) = (cluster.writer()?, versions(cluster, "pods")?);
    println!("without {machine}: {}", lose_machine(cluster, machine, Duration::ZERO)?);
    ensure!(cluster.writer()? != machine, "writes resumed with no new writer");
    // It takes every controller and a kubelet, so all have found a store that is left.
    let pods = cluster.run_web(PODS + 1)?;
    cluster.heal(machine)?;
    for context in ["muster", "muster-2", "muster-3"] {
        let list = ["--context", context, "--request-timeout=5s", "get", "pods", "--output=name"];
        let listed = wait_for("an answer from each machine's gateway", || kubectl(cluster, &list))?;
        ensure!(pods.iter().all(|pod| listed.contains(name(pod))), "{context} gave a stale list: {listed}");
    }
    shrink(cluster, &pods, &originals)
}

fn a_killed_node_is_covered(cluster: &Replicated) -> Result<()> {
    let node = a_busy_node(cluster)?;
    docker(&["kill", &cluster.project.container(&node)])?;
    is_covered(cluster, &node)
}

/// Each of the node's pods is marked and still there, and has one Ready spare elsewhere.
fn is_covered(cluster: &Replicated, node: &str) -> Result<()> {
    wait_for("cover", || {
        let pods = cluster.list("pods")?;
        let (lost, others): (Vec<_>, Vec<_>) = pods.iter().partition(|pod| pod["spec"]["nodeName"] == node);
        let covered = others.iter().filter_map(|pod| pod["metadata"]["annotations"][COVERS_ANNOTATION].as_str());
        let is_marked = |pod: &&Value| {
            condition(pod, NODE_LOST_CONDITION) == "True" && pod["metadata"]["deletionTimestamp"].is_null()
        };
        let is_whole = others.len() == PODS && others.iter().all(|pod| is_ready(pod));
        let is_paired = covered.collect::<BTreeSet<_>>() == lost.iter().map(|pod| name(pod)).collect();
        ensure!(is_whole && is_paired && !lost.is_empty() && lost.iter().all(is_marked), "{}", Value::from(pods));
        Ok(())
    })?;
    wait_for_nodes(cluster, "a taint on that node alone", |each| is_lost(each) == (name(each) == node))
}

fn becomes_whole(cluster: &Replicated) -> Result<()> {
    wait_for_nodes(cluster, "Ready nodes with no taint", |node| is_ready(node) && node["spec"]["taints"][0].is_null())?;
    cluster.wait_for_ready("pods", PODS).map(drop)
}

/// Back to the original pods: among pods that are alike, the controller might keep the new one.
fn shrink(cluster: &Replicated, pods: &[Value], originals: &BTreeMap<String, Value>) -> Result<()> {
    for pod in pods.iter().filter(|pod| !originals.contains_key(name(pod))) {
        kubectl(cluster, &["annotate", "pod", name(pod), "controller.kubernetes.io/pod-deletion-cost=-1"])?;
    }
    cluster.run_web(PODS).map(drop)
}

fn kubectl(cluster: &Replicated, words: &[&str]) -> Result<String> {
    let mut kubectl = Command::new("kubectl");
    kubectl.args(words).arg("--cache-dir").arg(cluster.project.path("kubectl"));
    output(kubectl.env("KUBECONFIG", cluster.kubeconfig()))
}

fn wait_for_nodes(cluster: &Replicated, what: &str, test: impl Fn(&Value) -> bool) -> Result<()> {
    wait_for(what, || {
        let nodes = cluster.list("nodes")?;
        ensure!(nodes.len() == NODES.len() && nodes.iter().all(&test), "last seen: {}", Value::from(nodes));
        Ok(())
    })
}

fn a_busy_node(cluster: &Replicated) -> Result<String> {
    Ok(cluster.list("pods")?[0]["spec"]["nodeName"].as_str().unwrap().into())
}

fn is_lost(node: &Value) -> bool {
    node["spec"]["taints"].as_array().into_iter().flatten().any(|taint| taint["key"] == UNREACHABLE_TAINT)
}

fn versions(cluster: &Replicated, resource: &str) -> Result<BTreeMap<String, Value>> {
    let objects = cluster.list(resource)?;
    Ok(objects.iter().map(|object| (name(object).into(), object["metadata"]["resourceVersion"].clone())).collect())
}

/// Any write, even one that was undone, leaves a new version.
fn is_unchanged(cluster: &Replicated, resource: &str, before: &BTreeMap<String, Value>) -> Result<()> {
    let now = versions(cluster, resource)?;
    ensure!(now == *before, "{resource} were written: {before:?} became {}", Value::from(cluster.list(resource)?));
    Ok(())
}
