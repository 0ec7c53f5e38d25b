//! `muster why`, about faults that a real cluster has.

use http::Method;
use muster_testkit::objects::{is_ready, pod, replication_controller};
use muster_testkit::{Cluster, Signal, signal, until};
use serde_json::json;

use crate::{ask, support, viewer_kubeconfig};

/// Waits until the answer has all these words.
async fn says(cluster: &Cluster, object: &str, words: &[&str]) {
    let read = async || cluster.succeeds(&["muster", "why", object], "");
    until(&format!("{words:?}"), read, |answer| words.iter().all(|word| answer.contains(word))).await;
}

#[tokio::test]
async fn a_pending_pod_fits_after_the_change_that_is_suggested() {
    let cluster = support::cluster().simulated(3).start().await;
    let sized = |name, cpu: &str, node: Option<&str>| {
        let mut pod = pod(name);
        pod["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": cpu}});
        pod["spec"]["nodeName"] = json!(node);
        pod
    };
    cluster.patch("/api/v1/nodes/sim-3", &json!({"spec": {"unschedulable": true}})).await;
    cluster.create("pods", &sized("one", "30", Some("sim-1"))).await;
    cluster.create("pods", &sized("two", "20", Some("sim-2"))).await;
    cluster.create("pods", &sized("big", "16", None)).await;
    let advice = "for sim-2: lower the pod's cpu request to 12000m, or free 4000m on the node";
    says(
        &cluster,
        "pod/big",
        &["sim-1: Insufficient cpu (needs 16000m, and 2000m of 32000m is free)", "sim-3: unschedulable.\n", advice],
    )
    .await;
    let (answer, _) = ask(&cluster, &format!("why pod big --kubeconfig {}", viewer_kubeconfig(&cluster).await));
    assert_eq!((&answer["reason"], &answer["placement"]["nearestNode"]), (&json!("Unschedulable"), &json!("sim-2")));
    says(&cluster, "node/sim-3", &["is Ready", "cordoned"]).await;

    cluster.create("pods", &sized("smaller", "12000m", None)).await;
    says(&cluster, "pod/smaller", &["is Ready on sim-2"]).await;

    cluster.once("pods/big", "a verdict", |pod| pod["status"]["conditions"][0]["status"] == "False").await;
    let scheduler = cluster.process("scheduler").pid;
    signal(scheduler, Signal::STOP);
    says(&cluster, "pod/big", &["2 Insufficient cpu", "The scheduler cannot say more"]).await;
    signal(scheduler, Signal::CONT);
}

#[tokio::test]
async fn restarts_are_traced_to_an_exit_code_or_a_probe() {
    let cluster = support::cluster().nodes(1).start().await;
    let mut crashing = replication_controller("crash", 2);
    crashing["spec"]["template"]["spec"]["containers"][0]["command"] = json!(["sh", "-c", "exit 7"]);
    cluster.create("replicationcontrollers", &crashing).await;
    let mut probed = pod("probed");
    probed["spec"]["containers"][0]["livenessProbe"] =
        json!({"exec": {"command": ["false"]}, "periodSeconds": 1, "failureThreshold": 1});
    cluster.create("pods", &probed).await;
    says(
        &cluster,
        "rc/crash",
        &["has 0 of 2 pods Ready", "CrashLoopBackOff", "exited with code 7", "--previous", "Also failing: crash-"],
    )
    .await;
    says(&cluster, "pod/probed", &["restarted", "failed liveness probe"]).await;
}

#[tokio::test]
async fn a_short_workload_and_an_empty_service_name_their_causes() {
    let cluster = support::cluster().simulated(1).start().await;
    cluster.create("resourcequotas", &json!({"metadata": {"name": "few"}, "spec": {"hard": {"pods": "1"}}})).await;
    let template = &replication_controller("web", 0)["spec"]["template"];
    let spec = json!({"replicas": 3, "selector": {"matchLabels": {"app": "web"}}, "template": template});
    cluster
        .create("/apis/apps/v1/namespaces/default/deployments", &json!({"metadata": {"name": "web"}, "spec": spec}))
        .await;
    says(&cluster, "deploy/web", &["has 1 of 3 pods Ready", "lacks 2 pods", "exceeded quota: few"]).await;

    let service =
        |selector: &str, target| json!({"selector": {"app": selector}, "ports": [{"port": 80, "targetPort": target}]});
    cluster.create("services", &json!({"metadata": {"name": "web"}, "spec": service("wbe", json!(80))})).await;
    says(&cluster, "svc/web", &["no ready endpoints", "has the labels app=wbe", r#"the label app is "web""#]).await;
    cluster.patch("services/web", &json!({"spec": service("web", json!("http"))})).await;
    says(&cluster, "svc/web", &["no ready endpoints", "no container has a TCP port named http"]).await;
    cluster.patch("services/web", &json!({"spec": service("web", json!(80))})).await;
    says(&cluster, "svc/web", &["has 1 ready endpoint."]).await;
}

#[tokio::test]
async fn a_stalled_rollout_and_a_stuck_job_are_unwell_and_answer_only_for_their_own_pods() {
    let cluster = support::cluster().simulated(1).start().await;
    let (deployments, mut stray) = ("/apis/apps/v1/namespaces/default/deployments", pod("a-stray"));
    (stray["metadata"]["labels"]["app"], stray["spec"]["nodeSelector"]) = (json!("web"), json!({"a": "b"}));
    cluster.create("pods", &stray).await;
    let template = &replication_controller("web", 0)["spec"]["template"];
    let spec = json!({"progressDeadlineSeconds": 1, "selector": {"matchLabels": {"app": "web"}}, "template": template});
    cluster.create(deployments, &json!({"metadata": {"name": "web"}, "spec": spec})).await;
    says(&cluster, "deploy/web", &["has 1 of 1 pod Ready.\n"]).await;
    let unplaceable = json!({"spec": {"template": {"spec": {"nodeSelector": {"a": "b"}}}}});
    cluster.patch(&format!("{deployments}/web"), &unplaceable).await;
    says(&cluster, "deploy/web", &["rollout is stalled", "pod/web-", "label the node"]).await;
    assert!(!cluster.succeeds(&["muster", "why", "deploy/web"], "").contains("a-stray"));
    assert_eq!(ask(&cluster, "status").1, 3);

    stray["spec"]["restartPolicy"] = "Never".into();
    let job = json!({"template": {"spec": stray["spec"]}});
    let spec = json!({"schedule": "0 0 29 2 *", "jobTemplate": {"spec": job}});
    let cron_job = json!({"metadata": {"name": "nightly"}, "spec": spec});
    let uid = &cluster.create("/apis/batch/v1/namespaces/default/cronjobs", &cron_job).await["metadata"]["uid"];
    let owner = json!({"apiVersion": "batch/v1", "kind": "CronJob", "name": "nightly", "uid": uid, "controller": true});
    let run = json!({"metadata": {"name": "run", "ownerReferences": [owner]}, "spec": job});
    cluster.create("/apis/batch/v1/namespaces/default/jobs", &run).await;
    says(&cluster, "cronjob/nightly", &["is not well", "job.batch/run has 0 of 1 pod done", "waits for a node"]).await;
}

#[tokio::test]
async fn a_deletion_is_traced_to_the_finalizer_that_holds_it() {
    let cluster = support::cluster().simulated(1).start().await;
    cluster.create("/api/v1/namespaces", &json!({"metadata": {"name": "old"}})).await;
    let held = json!({"metadata": {"name": "kept", "finalizers": ["example.com/hold"]}});
    cluster.create("/api/v1/namespaces/old/configmaps", &held).await;
    cluster.delete("/api/v1/namespaces/old").await;
    says(
        &cluster,
        "ns/old",
        &["still holds: configmap/kept.", "example.com/hold", "kubectl edit configmap/kept -n old"],
    )
    .await;

    let mut owner = replication_controller("web", 1);
    owner["spec"]["template"]["metadata"]["finalizers"] = json!(["example.com/hold"]);
    cluster.create("replicationcontrollers", &owner).await;
    assert!(is_ready(&cluster.ready_pods("web", 1).await[0]));
    cluster.call(Method::DELETE, "replicationcontrollers/web?propagationPolicy=Foreground", None).await.unwrap();
    says(&cluster, "rc/web", &["until its dependents are gone", "left: pod/web-", "example.com/hold"]).await;
    assert!(cluster.fails(&["muster", "why", "pod/none"], "").contains("not found"));
    assert!(cluster.fails(&["muster", "why", "pods"], "").contains("name one object"));
}
