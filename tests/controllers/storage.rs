use muster_testkit::objects::{name, pod};
use muster_testkit::{Cluster, until};
use serde_json::{Value, json};

use super::until_told;
use crate::{support, until_empty};

const CLAIMS: &str = "persistentvolumeclaims";
const VOLUMES: &str = "/api/v1/persistentvolumes";

fn claim(name: &str, class: Option<&str>) -> Value {
    let resources = json!({"requests": {"storage": "1Gi"}});
    let spec = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": class, "resources": resources});
    json!({"metadata": {"name": name}, "spec": spec})
}

async fn run_with(cluster: &Cluster, name: &str, mut volume: Value) -> Value {
    let mut user = pod(name);
    volume["name"] = "data".into();
    user["spec"]["volumes"] = json!([volume]);
    cluster.create("pods", &user).await;
    cluster.ready_pods(name, 1).await.remove(0)
}

async fn in_phase(cluster: &Cluster, path: &str, phase: &str) -> Value {
    cluster.once(path, phase, |object| object["status"]["phase"] == phase).await
}

#[tokio::test]
async fn a_default_claim_binds_at_first_use_pins_its_pods_and_outlasts_them() {
    let cluster = support::cluster().simulated(3).start().await;
    let (data, source) = (format!("{CLAIMS}/data"), json!({"persistentVolumeClaim": {"claimName": "data"}}));
    assert_eq!(cluster.create(CLAIMS, &claim("data", None)).await["spec"]["storageClassName"], "local-path");
    until_told(&cluster, "WaitForFirstConsumer").await;
    let first = run_with(&cluster, "first", source.clone()).await;
    let bound = in_phase(&cluster, &data, "Bound").await;
    let volume = cluster.items(VOLUMES).await.remove(0);
    assert_eq!((&bound["spec"]["volumeName"], &volume["status"]["phase"]), (&json!(name(&volume)), &json!("Bound")));
    assert_eq!(run_with(&cluster, "second", source).await["spec"]["nodeName"], first["spec"]["nodeName"]);
    cluster.patch(&data, &json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}})).await;
    cluster.once(&data, "grown", |claim| claim["status"]["capacity"]["storage"] == "2Gi").await;

    run_with(&cluster, "brief", json!({"ephemeral": {"volumeClaimTemplate": {"spec": claim("", None)["spec"]}}})).await;
    in_phase(&cluster, &format!("{CLAIMS}/brief-data"), "Bound").await;

    cluster.delete(&data).await;
    until_told(&cluster, "InUse").await;
    assert_eq!(cluster.items(VOLUMES).await.len(), 2);
    cluster.delete("pods").await;
    until_empty(&cluster, CLAIMS).await;
    until_empty(&cluster, VOLUMES).await;
}

#[tokio::test]
async fn claims_made_together_get_a_volume_each_and_a_released_one_waits_to_be_freed() {
    let cluster = support::cluster().start().await;
    for index in 0..6 {
        cluster.create(CLAIMS, &claim(&format!("c{index}"), Some(""))).await;
    }
    let spec = json!({"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "5Gi"}, "hostPath": {"path": "/srv"}});
    for index in 0..5 {
        cluster.create(VOLUMES, &json!({"metadata": {"name": format!("v{index}")}, "spec": spec})).await;
    }
    let bound = async || {
        let claims = cluster.items(CLAIMS).await;
        Vec::from_iter(claims.into_iter().filter(|claim| claim["status"]["phase"] == "Bound"))
    };
    let claims = until("five bound claims", bound, |claims| claims.len() == 5).await;
    let path_of = |claim: &Value| format!("{VOLUMES}/{}", claim["spec"]["volumeName"].as_str().unwrap());
    for claim in &claims {
        assert_eq!(cluster.get(&path_of(claim)).await["spec"]["claimRef"]["uid"], claim["metadata"]["uid"]);
    }
    until_told(&cluster, "FailedBinding").await;

    cluster.delete(&format!("{CLAIMS}/{}", name(&claims[0]))).await;
    in_phase(&cluster, &path_of(&claims[0]), "Released").await;
    assert_eq!(bound().await.len(), 4);
    cluster.patch(&path_of(&claims[0]), &json!({"spec": {"claimRef": null}})).await;
    until("the last claim bound", bound, |claims| claims.len() == 5).await;

    cluster.delete(VOLUMES).await;
    assert_eq!(cluster.items(VOLUMES).await.len(), 5);
    cluster.delete(CLAIMS).await;
    until_empty(&cluster, VOLUMES).await;
}
