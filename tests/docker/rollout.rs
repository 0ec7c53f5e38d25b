//! A rolling update under steady requests.

use std::collections::BTreeSet;

use http::Method;
use muster_testkit::until;
use serde_json::{Value, json};

use super::Project;
use crate::{BUILTIN, PODS, log, pod_on};

const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
const REPLICAS: usize = 3;

/// The server has no `preStop` hook, and exits the moment it gets SIGTERM.
pub async fn a_rolling_update_fails_no_request(project: &Project) {
    let container = json!({
        "name": "main", "image": BUILTIN, "command": ["muster", "hello"], "readinessProbe": {"httpGet": {"port": 8080}},
    });
    let template = json!({"metadata": {"labels": {"app": "shop"}}, "spec": {"containers": [container]}});
    let spec = json!({"replicas": REPLICAS, "selector": {"matchLabels": {"app": "shop"}}, "template": template});
    let deployment = json!({"metadata": {"name": "shop"}, "spec": spec});
    project.api().request(Method::POST, DEPLOYMENTS, Some(&deployment)).await.unwrap();
    let spec = json!({"selector": {"app": "shop"}, "ports": [{"port": 80, "targetPort": 8080}]});
    project.create("services", &json!({"metadata": {"name": "shop"}, "spec": spec})).await;

    // Two clients with no pause, so that some request falls into any gap.
    let ask = "ask() { busybox timeout 10 busybox wget -q -O - http://shop; }
        until ask 2>/dev/null; do busybox sleep 0.2; done
        steadily() { while true; do ask || echo FAILED; done; }
        steadily & steadily";
    let mut client = pod_on("node-1", "shopper", &project.images.name("busybox"), &["sh", "-c", ask]);
    client["spec"]["containers"][0]["imagePullPolicy"] = "Never".into();
    project.create("pods", &client).await;

    let mut earlier = all_replicas_answer(project, &BTreeSet::new()).await;
    for release in ["2", "3"] {
        let patch = json!({"spec": {"template": {"metadata": {"annotations": {"release": release}}}}});
        project.api().request(Method::PATCH, &format!("{DEPLOYMENTS}/shop"), Some(&patch)).await.unwrap();
        earlier = all_replicas_answer(project, &earlier).await;
    }
    let answers = log(project, "shopper");
    let failures: Vec<_> = answers.lines().filter(|line| !line.starts_with("Hello from shop-")).collect();
    println!("{} answers during two rolling updates, and {} failures", answers.lines().count(), failures.len());
    assert!(failures.is_empty(), "{failures:?}");
    for path in [format!("{PODS}/shopper?gracePeriodSeconds=0"), format!("{DEPLOYMENTS}/shop")] {
        project.api().request(Method::DELETE, &path, None).await.unwrap();
    }
    until("no pods of the shop", async || replicas(project).await, BTreeSet::is_empty).await;
}

async fn replicas(project: &Project) -> BTreeSet<String> {
    let name = |pod: &Value| muster_testkit::objects::name(pod).to_owned();
    project.items(&format!("{PODS}?labelSelector=app%3Dshop")).await.iter().map(name).collect()
}

/// Waits until the `earlier` pods are gone, and the client has heard from each of their successors.
async fn all_replicas_answer(project: &Project, earlier: &BTreeSet<String>) -> BTreeSet<String> {
    let is_whole = |names: &BTreeSet<String>| names.len() == REPLICAS && names.is_disjoint(earlier);
    let names = until("a finished rollout", async || replicas(project).await, is_whole).await;
    let unheard = async || {
        let answers = log(project, "shopper");
        names.iter().filter(|name| !answers.contains(*name)).count()
    };
    until("an answer from each replica", unheard, |unheard| *unheard == 0).await;
    names
}
