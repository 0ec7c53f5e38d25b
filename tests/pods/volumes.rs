//! Volumes in real containers.

use std::fs;
use std::path::Path;

use muster_testkit::objects;
use muster_testkit::{Cluster, until};
use serde_json::{Value, json};

use super::supplies::{await_event, config_map, secret};
use super::{await_file, ended, folder_of, log, ready, shared, waiting};

fn pod(name: &str, script: &str, volumes: Value, mounts: Value) -> Value {
    let mut pod = objects::pod(name);
    pod["spec"]["restartPolicy"] = json!("Never");
    pod["spec"]["volumes"] = volumes;
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    pod["spec"]["containers"][0]["volumeMounts"] = mounts;
    pod
}

async fn output(cluster: &Cluster, pod: &Value) -> String {
    cluster.create("pods", pod).await;
    ended(cluster, objects::name(pod)).await;
    log(cluster, objects::name(pod)).await
}

fn has_mounts(folder: &Path) -> bool {
    fs::read_to_string("/proc/self/mountinfo").unwrap().contains(folder.to_str().unwrap())
}

pub async fn files_follow_their_sources(cluster: &Cluster) {
    let volumes = json!([
        {"name": "c", "configMap": {"name": "settings"}},
        {"name": "s", "secret": {"secretName": "login", "defaultMode": 0o400}},
        {"name": "d", "downwardAPI": {"items": [{"path": "labels", "fieldRef": {"fieldPath": "metadata.labels"}}]}},
    ]);
    let mounts = json!([
        {"name": "c", "mountPath": "/c"},
        {"name": "s", "mountPath": "/c/nested"},
        {"name": "d", "mountPath": "/d"},
        {"name": "c", "mountPath": "/fixed", "subPath": "colour"},
    ]);
    let mut app = pod("app", "exec sleep 3600", volumes, mounts);
    app["spec"]["securityContext"] = json!({"runAsUser": 1000, "fsGroup": 3000});
    config_map(cluster, "settings", json!({"colour": "blue", "old": ""})).await;
    let folder = folder_of(cluster, &cluster.create("pods", &app).await);
    await_event(cluster, "FailedMount", r#"MountVolume.SetUp failed for volume "s" : secret "login" not found"#).await;
    assert!(waiting(cluster, "app", "ContainerCreating").await.contains("login"));
    secret(cluster, "login", json!({"password": "hush"})).await;
    ready(cluster, "app").await;

    let inside =
        |script| cluster.succeeds(&["kubectl", "exec", "app", "--", "sh", "-c", script], "").replace('\n', " ");
    let facts = "stat -Lc '%a %g' /c/nested/password; stat -fc %T /c/nested; touch /c/x 2>&- || echo read-only";
    assert_eq!(inside(facts), "440 3000 tmpfs read-only ");
    let read = async || inside("ls /c; awk 1 /c/colour /c/nested/password /d/labels /fixed");
    assert_eq!(read().await, r#"colour nested old blue hush app="app" blue "#);
    cluster.kill("node-1").await;
    cluster.patch("configmaps/settings", &json!({"data": {"colour": "red", "old": null}})).await;
    await_file(&folder.join("volumes/c/old"), false).await;
    cluster.patch("secrets/login", &json!({"stringData": {"password": "new"}})).await;
    cluster.patch("pods/app", &json!({"metadata": {"labels": {"app": "other"}}})).await;
    until("the new Secret", async || fs::read(folder.join("volumes/s/password")).ok(), |it| it == &Some("new".into()))
        .await;
    let has_label = |it: &String| it.contains("other");
    until("the new label", async || fs::read_to_string(folder.join("volumes/d/labels")).unwrap_or_default(), has_label)
        .await;
    cluster.delete("configmaps/settings").await;
    await_event(cluster, "FailedMount", r#"configmap "settings" not found"#).await;
    assert_eq!(read().await, r#"colour nested red new app="other" blue "#);

    assert!(has_mounts(&folder));
    cluster.delete("pods/app").await;
    await_file(&folder, false).await;
    assert!(!has_mounts(&folder));
}

pub async fn a_pod_reaches_the_api_with_its_token(cluster: &Cluster) {
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "robot"}});
    cluster.create("serviceaccounts", &account).await;
    let path = std::env::var_os("PATH").unwrap();
    let kubectl = std::env::split_paths(&path).map(|folder| folder.join("kubectl")).find(|file| file.is_file());
    let mut volumes = vec![json!({"name": "kubectl", "hostPath": {"path": kubectl.unwrap(), "type": "File"}})];
    let mut mounts = vec![json!({"name": "kubectl", "mountPath": "/bin/kubectl"})];
    // It may need the machine's loader.
    for folder in ["/lib", "/lib64"].into_iter().filter(|folder| Path::new(folder).exists()) {
        volumes.push(json!({"name": folder[1..], "hostPath": {"path": folder}}));
        mounts.push(json!({"name": folder[1..], "mountPath": folder, "readOnly": true}));
    }
    let ask = "until kubectl auth whoami -o 'jsonpath={.status.userInfo.username}' 2>/dev/null; do sleep 0.2; done";
    let mut app = pod("app", ask, volumes.into(), mounts.into());
    app["spec"]["serviceAccountName"] = json!("robot");
    assert_eq!(output(cluster, &app).await.trim(), "system:serviceaccount:default:robot");
}

pub async fn a_sub_path_stays_in_its_volume(cluster: &Cluster) {
    let volumes = json!([{"name": "v", "hostPath": {"path": shared(cluster)}}]);
    let mounts = json!([{"name": "v", "mountPath": "/part", "subPathExpr": "logs/$(POD)"}]);
    let mut writer = pod("writer", "echo kept >/part/file; ln -s / /part/root", volumes.clone(), mounts);
    writer["spec"]["containers"][0]["env"] =
        json!([{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]);
    assert_eq!(output(cluster, &writer).await, "");
    let folder = folder_of(cluster, &cluster.get("pods/writer").await);
    until("a finished pod's mounts to go", async || has_mounts(&folder), |has| !has).await;

    let mounts = json!([{"name": "v", "mountPath": "/part", "subPath": "logs/writer/root"}]);
    cluster.create("pods", &pod("linked", "true", volumes, mounts)).await;
    assert!(waiting(cluster, "linked", "CreateContainerConfigError").await.contains("leads out of the volume"));
    cluster.delete("pods/writer").await;
    await_file(&folder, false).await;
    assert_eq!(fs::read_to_string(shared(cluster).join("logs/writer/file")).unwrap(), "kept\n");
}

pub async fn a_claim_outlives_its_pods_and_takes_its_folder_along(cluster: &Cluster) {
    let user = |name, script, is_read_only: bool| {
        let volumes = json!([{"name": "v", "persistentVolumeClaim": {"claimName": "data", "readOnly": is_read_only}}]);
        pod(name, script, volumes, json!([{"name": "v", "mountPath": "/data"}]))
    };
    let mut reader =
        user("reader", "until cat /data/note 2>&-; do sleep 0.1; done; rm /data/note 2>&- || echo read-only", true);
    reader["spec"]["nodeName"] = json!("node-1");
    cluster.create("pods", &reader).await;
    await_event(cluster, "FailedMount", r#"persistentvolumeclaims "data" not found"#).await;
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}});
    let claim =
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": spec});
    cluster.create("persistentvolumeclaims", &claim).await;
    let mut writer = user("writer", "echo kept >/data/new; stat -c %g /data/new; mv /data/new /data/note", false);
    writer["spec"]["securityContext"] = json!({"runAsUser": 1000, "fsGroup": 3000});
    assert_eq!(output(cluster, &writer).await, "3000\n");
    ended(cluster, "reader").await;
    assert_eq!(log(cluster, "reader").await, "kept\nread-only\n");

    let volume = cluster.get("persistentvolumeclaims/data").await["spec"]["volumeName"].clone();
    let folder = cluster.dir().join("nodes/node-1/volumes").join(volume.as_str().unwrap());
    for name in ["pods/reader", "pods/writer"] {
        await_file(&folder_of(cluster, &cluster.delete(name).await), false).await;
    }
    assert!(folder.join("data/note").exists());
    cluster.delete("persistentvolumeclaims/data").await;
    await_file(&folder, false).await;
}
