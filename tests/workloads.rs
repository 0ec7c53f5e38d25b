//! DaemonSets, StatefulSets, Jobs and CronJobs, on simulated nodes.

#![cfg(test)]

mod support;

use http::Method;
use muster_testkit::objects::{condition, is_deleting, name, pod};
use muster_testkit::{Cluster, until};
use serde_json::{Value, json};

const DAEMON_SETS: &str = "/apis/apps/v1/namespaces/default/daemonsets";
const STATEFUL_SETS: &str = "/apis/apps/v1/namespaces/default/statefulsets";
const REVISIONS: &str = "/apis/apps/v1/namespaces/default/controllerrevisions";
const JOBS: &str = "/apis/batch/v1/namespaces/default/jobs";
const CRON_JOBS: &str = "/apis/batch/v1/namespaces/default/cronjobs";

fn template(app: &str) -> Value {
    json!({"metadata": {"labels": {"app": app}}, "spec": pod(app)["spec"]})
}

fn set(app: &str) -> Value {
    json!({"metadata": {"name": app}, "spec": {"selector": {"matchLabels": {"app": app}}, "template": template(app)}})
}

/// Its pods stay unplaced, so that a test can end them.
fn job(app: &str, mut spec: Value) -> Value {
    spec["template"] = template(app);
    spec["template"]["spec"]["restartPolicy"] = "Never".into();
    spec["template"]["spec"]["nodeSelector"] = json!({"no": "such"});
    json!({"metadata": {"name": app}, "spec": spec})
}

async fn until_count(cluster: &Cluster, path: &str, count: usize) -> Vec<Value> {
    until(&format!("{count} in {path}"), async || cluster.items(path).await, |items| items.len() == count).await
}

async fn pending(cluster: &Cluster, count: usize) -> Vec<Value> {
    until_count(cluster, "pods?fieldSelector=status.phase%3DPending", count).await
}

async fn succeed(cluster: &Cluster, pod: &Value) {
    cluster.patch(&format!("pods/{}/status", name(pod)), &json!({"status": {"phase": "Succeeded"}})).await;
}

#[tokio::test]
async fn a_daemon_set_waits_for_quota_rolls_and_follows_its_nodes() {
    let cluster = support::cluster().simulated(3).start().await;
    let agent = format!("{DAEMON_SETS}/agent");
    cluster.create("resourcequotas", &json!({"metadata": {"name": "few"}, "spec": {"hard": {"pods": "1"}}})).await;
    cluster.create(DAEMON_SETS, &set("agent")).await;
    let is_refused = |it: &Value| condition(it, "ReplicaFailure")["message"].to_string().contains("exceeded quota");
    cluster.once(&agent, "a refusal", is_refused).await;
    cluster.delete("resourcequotas/few").await;
    cluster.ready_pods("agent", 3).await;

    cluster.patch(&agent, &json!({"spec": {"template": {"metadata": {"labels": {"round": "2"}}}}})).await;
    let rolled_out = json!({
        "observedGeneration": 2, "desiredNumberScheduled": 3, "currentNumberScheduled": 3, "numberMisscheduled": 0,
        "numberReady": 3, "numberAvailable": 3, "updatedNumberScheduled": 3,
    });
    cluster.once(&agent, "a finished rollout", |it| it["status"] == rolled_out).await;
    let revisions = until_count(&cluster, REVISIONS, 2).await;
    assert!(revisions.iter().all(|it| it["data"]["spec"]["template"]["$patch"] == "replace"));

    let taint = json!({"spec": {"taints": [{"key": "repair", "effect": "NoExecute"}]}});
    cluster.patch("/api/v1/nodes/sim-2", &taint).await;
    cluster.once(&agent, "two nodes", |it| it["status"]["desiredNumberScheduled"] == 2).await;
    cluster.delete(&agent).await;
    until_count(&cluster, "pods", 0).await;
    until_count(&cluster, REVISIONS, 0).await;
}

#[tokio::test]
async fn a_stateful_pod_is_not_replaced_while_it_exists_and_its_claim_follows_the_policy() {
    let cluster = support::cluster().simulated(1).start().await;
    cluster.create(STATEFUL_SETS, &set("db")).await;
    let first = cluster.ready_pods("db", 1).await.remove(0);
    cluster.patch("pods/db-0", &json!({"metadata": {"finalizers": ["example.com/hold"]}})).await;
    cluster.delete("pods/db-0").await;
    cluster.once(&format!("{STATEFUL_SETS}/db"), "no ready pod", |it| it["status"]["readyReplicas"].is_null()).await;
    assert!(cluster.items("pods").await.iter().all(is_deleting));
    cluster.patch("pods/db-0", &json!({"metadata": {"finalizers": null}})).await;
    assert_ne!(cluster.ready_pods("db", 1).await[0]["metadata"]["uid"], first["metadata"]["uid"]);

    let mut logs = set("logs");
    let storage = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}});
    logs["spec"]["volumeClaimTemplates"] = json!([{"metadata": {"name": "data"}, "spec": storage}]);
    logs["spec"]["persistentVolumeClaimRetentionPolicy"] = json!({"whenScaled": "Delete"});
    logs["spec"]["podManagementPolicy"] = "Parallel".into();
    logs["spec"]["replicas"] = 2.into();
    cluster.create(STATEFUL_SETS, &logs).await;
    until_count(&cluster, "pods?labelSelector=app%3Dlogs", 2).await;
    cluster.patch(&format!("{STATEFUL_SETS}/logs/scale"), &json!({"spec": {"replicas": 1}})).await;
    let kept = async || {
        Vec::from_iter(cluster.items("persistentvolumeclaims").await.into_iter().filter(|it| !is_deleting(it)))
    };
    until("one claim", kept, |claims| claims.len() == 1 && name(&claims[0]) == "data-logs-0").await;
}

#[tokio::test]
async fn a_job_counts_deleted_pods_expires_and_leaves_no_pod_behind() {
    let cluster = support::cluster().simulated(1).start().await;
    let work = format!("{JOBS}/work");
    cluster.create(JOBS, &job("work", json!({"completions": 2, "parallelism": 2}))).await;
    let pods = pending(&cluster, 2).await;
    succeed(&cluster, &pods[0]).await;
    for pod in &pods {
        cluster.delete(&format!("pods/{}", name(pod))).await;
    }
    cluster.once(&work, "both counted", |it| it["status"]["succeeded"] == 1 && it["status"]["failed"] == 1).await;
    succeed(&cluster, &pending(&cluster, 1).await[0]).await;
    let done = cluster.once(&work, "completion", |it| condition(it, "Complete")["status"] == "True").await;
    assert_eq!((&done["status"]["succeeded"], &done["status"]["failed"]), (&json!(2), &json!(1)));
    cluster.patch(&work, &json!({"spec": {"ttlSecondsAfterFinished": 0}})).await;
    until_count(&cluster, JOBS, 0).await;

    // The controller stops with the last Job, whose pod still has the finalizer.
    cluster.create(JOBS, &job("work", json!({}))).await;
    pending(&cluster, 1).await;
    cluster.call(Method::DELETE, &format!("{work}?propagationPolicy=Background"), None).await.unwrap();
    until_count(&cluster, "pods", 0).await;
}

#[tokio::test]
async fn a_cron_job_makes_up_one_missed_run() {
    let cluster = support::cluster().simulated(1).start().await;
    let (yearly, template) = (format!("{CRON_JOBS}/yearly"), json!({"spec": job("work", json!({}))["spec"]}));
    let spec = json!({"schedule": "@yearly", "timeZone": "Asia/Tokyo", "jobTemplate": template});
    cluster.create(CRON_JOBS, &json!({"metadata": {"name": "yearly"}, "spec": spec})).await;
    cluster.patch(&format!("{yearly}/status"), &json!({"status": {"lastScheduleTime": "2001-06-01T00:00:00Z"}})).await;
    succeed(&cluster, &pending(&cluster, 1).await[0]).await;
    let done = cluster.once(&yearly, "a success", |it| it["status"]["lastSuccessfulTime"].is_string()).await;
    assert!(done["status"]["lastScheduleTime"].as_str().unwrap().ends_with("-12-31T15:00:00Z"), "{done}");
    assert_eq!(cluster.items(JOBS).await.len(), 1);
    cluster.patch(&yearly, &json!({"spec": {"successfulJobsHistoryLimit": 0}})).await;
    until_count(&cluster, "pods", 0).await;
}
