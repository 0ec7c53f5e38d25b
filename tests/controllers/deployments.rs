use muster_testkit::objects::{condition, name, pod};
use muster_testkit::{Cluster, until};
use serde_json::{Value, json};

use super::until_told;
use crate::{support, until_empty};

const APPS: &str = "/apis/apps/v1/namespaces/default";

/// Any workload with a selector and a template.
fn workload(name: &str, annotation: &str) -> Value {
    let (labels, metadata) = (json!({"app": name}), json!({"name": name, "annotations": {annotation: "true"}}));
    let template = json!({"metadata": {"labels": labels}, "spec": pod(name)["spec"]});
    json!({"metadata": metadata, "spec": {"selector": {"matchLabels": labels}, "template": template}})
}

/// Waits until no pod is among `before`.
async fn rolled(cluster: &Cluster, app: &str, before: &[Value]) -> Vec<Value> {
    let is_new = |pod: &Value| before.iter().all(|old| old["metadata"]["uid"] != pod["metadata"]["uid"]);
    until("new pods", async || cluster.ready_pods(app, 1).await, |pods| pods.iter().all(is_new)).await
}

#[tokio::test]
async fn a_workload_that_asks_rolls_for_each_change_to_its_configuration() {
    let cluster = support::cluster().simulated(1).start().await;
    let kinds = ["deployments", "daemonsets", "statefulsets"];
    for source in ["configmaps", "secrets"] {
        cluster.create(source, &json!({"metadata": {"name": "settings"}, "data": {"a": "MQ=="}})).await;
    }
    let mut pods = Vec::new();
    for kind in kinds {
        let mut user = workload(kind, "muster.io/roll-on-config-change");
        let spec = &mut user["spec"]["template"]["spec"];
        spec["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": "settings"}}]);
        spec["volumes"] = json!([{"name": "secret", "secret": {"secretName": "settings"}}]);
        cluster.create(&format!("{APPS}/{kind}"), &user).await;
        let is_seen = |it: &Value| it["metadata"]["annotations"]["muster.io/config-seen"].is_string();
        assert_eq!(cluster.once(&format!("{APPS}/{kind}/{kind}"), "noted", is_seen).await["metadata"]["generation"], 1);
        pods.push(cluster.ready_pods(kind, 1).await);
    }
    for source in ["configmaps", "secrets"] {
        cluster.patch(&format!("{source}/settings"), &json!({"data": {"a": "Mg=="}})).await;
        for (kind, pods) in kinds.iter().zip(&mut pods) {
            *pods = rolled(&cluster, kind, pods).await;
        }
    }
    until_told(&cluster, "ConfigChanged").await;
    for kind in kinds {
        assert_eq!(cluster.get(&format!("{APPS}/{kind}/{kind}")).await["metadata"]["generation"], 3, "{kind}");
    }
}

#[tokio::test]
async fn replicas_spread_out_to_an_uncordoned_node_once_their_budget_allows() {
    let cluster = support::cluster().simulated(2).start().await;
    cluster.once("/api/v1/nodes/sim-2", "Ready", muster_testkit::objects::is_ready).await;
    let cordon = async |is_on: bool| {
        cluster.patch("/api/v1/nodes/sim-2", &json!({"spec": {"unschedulable": is_on}})).await;
    };
    cordon(true).await;
    let mut web = workload("web", "muster.io/rebalance");
    web["spec"]["replicas"] = 4.into();
    cluster.create(&format!("{APPS}/deployments"), &web).await;
    let before = cluster.ready_pods("web", 4).await;
    let (budgets, spec) =
        ("/apis/policy/v1/namespaces/default/poddisruptionbudgets", json!({"selector": {}, "minAvailable": 5}));
    cluster.create(budgets, &json!({"metadata": {"name": "web"}, "spec": spec})).await;

    cordon(false).await;
    let during = cluster.ready_pods("web", 5).await;
    assert!(before.iter().all(|old| during.iter().any(|pod| name(pod) == name(old))));
    cluster.patch(&format!("{budgets}/web"), &json!({"spec": {"minAvailable": 4}})).await;
    let moved = |pods: &Vec<Value>| pods.iter().filter(|pod| pod["spec"]["nodeName"] == "sim-2").count();
    until("two on each node", async || cluster.items("pods").await, |pods| (pods.len(), moved(pods)) == (4, 2)).await;
    until_told(&cluster, "Rebalanced").await;

    cluster.delete(&format!("{APPS}/deployments/web")).await;
    until_empty(&cluster, "pods").await;
}

#[tokio::test]
async fn a_taken_name_gives_another_hash_and_overlapping_deployments_keep_their_own_pods() {
    let cluster = support::cluster().simulated(1).start().await;
    let (deployments, sets) = (format!("{APPS}/deployments"), format!("{APPS}/replicasets"));
    let mut web = workload("web", "note");
    cluster.create(&deployments, &web).await;
    cluster.ready_pods("web", 1).await;
    let taken = cluster.items(&sets).await.remove(0);
    cluster.delete(&format!("{deployments}/web")).await;
    until_empty(&cluster, "pods").await;

    let mut squatter = workload("other", "note");
    squatter["metadata"]["name"] = name(&taken).into();
    cluster.create(&sets, &squatter).await;
    for (name, collisions) in [("web", json!(1)), ("twin", Value::Null)] {
        web["metadata"]["name"] = name.into();
        cluster.create(&deployments, &web).await;
        let is_up = |it: &Value| it["status"]["availableReplicas"] == 1;
        let running = cluster.once(&format!("{deployments}/{name}"), "available", is_up).await;
        assert_eq!(running["status"]["collisionCount"], collisions);
    }
    assert_eq!((cluster.items(&sets).await.len(), cluster.ready_pods("web", 2).await.len()), (3, 2));
}

#[tokio::test]
#[ignore = "needs kubectl"]
async fn a_rollout_that_cannot_advance_passes_its_deadline_and_can_be_undone() {
    let cluster = support::cluster().simulated(1).start().await;
    let (path, mut web) = (format!("{APPS}/deployments/web"), workload("web", "example.com/first"));
    web["spec"]["progressDeadlineSeconds"] = 1.into();
    cluster.create(&format!("{APPS}/deployments"), &web).await;
    let first = cluster.ready_pods("web", 1).await.remove(0);
    let because = |reason: &'static str| move |it: &Value| condition(it, "Progressing")["reason"] == reason;
    cluster.once(&path, "rolled out", because("NewReplicaSetAvailable")).await;

    cluster.patch(&path, &json!({"spec": {"template": {"spec": {"nodeSelector": {"no": "such"}}}}})).await;
    cluster.once(&path, "stuck", because("ProgressDeadlineExceeded")).await;

    cluster.succeeds(&["kubectl", "rollout", "undo", "deployment/web"], "");
    let annotations = &cluster.once(&path, "back", because("NewReplicaSetAvailable")).await["metadata"]["annotations"];
    assert_eq!(annotations["deployment.kubernetes.io/revision"], "3");
    assert_eq!(cluster.ready_pods("web", 1).await[0]["metadata"]["uid"], first["metadata"]["uid"]);
}
