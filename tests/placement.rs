//! Placement, preemption and eviction in a whole cluster.

#![cfg(test)]

mod support;

use futures_util::future::join_all;
use http::Method;
use muster_objects::Reason;
use muster_objects::placement::CORDON_TAINT;
use muster_proto::v1::ExplainRequest;
use muster_proto::v1::scheduler_service_client::SchedulerServiceClient;
use muster_rpc::{Identity, Service};
use muster_testkit::objects::{condition, is_deleting, is_ready, name, pod, replication_controller};
use serde_json::{Value, json};

const BUDGETS: &str = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";

#[tokio::test]
async fn evictions_at_once_stop_at_the_budget() {
    let cluster = support::cluster().simulated(1).start().await;
    cluster.create("replicationcontrollers", &replication_controller("web", 5)).await;
    let pods = cluster.ready_pods("web", 5).await;
    // No replacement can start, and so give the budget room again.
    cluster.patch("/api/v1/nodes/sim-1", &json!({"spec": {"unschedulable": true}})).await;
    cluster.once("/api/v1/nodes/sim-1", "a taint", |node| node["spec"]["taints"][0]["key"] == CORDON_TAINT).await;
    let spec = json!({"selector": {"matchLabels": {"app": "web"}}, "maxUnavailable": "40%"});
    cluster.create(BUDGETS, &json!({"metadata": {"name": "web"}, "spec": spec})).await;
    let budget = format!("{BUDGETS}/web");
    cluster.once(&budget, "two disruptions", |budget| budget["status"]["disruptionsAllowed"] == 2).await;

    let evict = async |pod: &Value, query: &str| {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name(pod)}});
        cluster.call(Method::POST, &format!("pods/{}/eviction{query}", name(pod)), Some(&eviction)).await
    };
    assert!(join_all(pods.iter().map(|pod| evict(pod, "?dryRun=All"))).await.iter().all(Result::is_ok));
    let answers = join_all(pods.iter().map(|pod| evict(pod, ""))).await;
    let refusals = answers.iter().filter_map(|answer| answer.as_ref().err());
    let refusals = Vec::from_iter(refusals.map(|refusal| (refusal.reason, &*refusal.causes[0].reason)));
    assert_eq!(refusals, [(Reason::TooManyRequests, "DisruptionBudget"); 3]);
    cluster.once(&budget, "no disruption", |budget| condition(budget, "DisruptionAllowed")["status"] == "False").await;

    cluster.patch("/api/v1/nodes/sim-1", &json!({"spec": {"unschedulable": null}})).await;
    cluster.ready_pods("web", 5).await;
    cluster.once(&budget, "room again", |budget| budget["status"]["disruptionsAllowed"] == 2).await;
}

#[tokio::test]
async fn a_waiting_pod_is_explained_and_a_higher_one_preempts() {
    let cluster = support::cluster().simulated(1).start().await;
    let big = |name, class| {
        let mut pod = pod(name);
        pod["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "20"}});
        pod["spec"]["priorityClassName"] = json!(class);
        pod
    };
    let mut low = big("low", "");
    low["metadata"]["finalizers"] = json!(["example.com/hold"]);
    cluster.create("pods", &low).await;
    cluster.once("pods/low", "Ready", is_ready).await;
    cluster.create("pods", &big("equal", "")).await;
    cluster.once("pods/equal", "a verdict", |pod| condition(pod, "PodScheduled")["status"] == "False").await;

    let explain = async |caller: Identity| {
        let mut client = SchedulerServiceClient::new(cluster.channel(&caller, &Service::Scheduler.identity()));
        client.explain(ExplainRequest { namespace: String::new(), name: "equal".into() }).await
    };
    let explanation = explain(Identity::administrator()).await.unwrap().into_inner();
    assert_eq!(explanation.nodes[0].refusals[0].detail, "needs 20000m, and 12000m of 32000m is free");
    assert_eq!(explain(Identity::new("someone", &[])).await.unwrap_err().code(), tonic::Code::PermissionDenied);

    cluster.create("pods", &big("high", "system-cluster-critical")).await;
    let victim = cluster.once("pods/low", "preempted", is_deleting).await;
    assert_eq!(condition(&victim, "DisruptionTarget")["reason"], "PreemptionByScheduler");
    cluster.patch("pods/low", &json!({"metadata": {"finalizers": null}})).await;
    cluster.once("pods/high", "Ready", is_ready).await;
    assert!(cluster.get("pods/equal").await["spec"]["nodeName"].is_null());
}
