//! Tokens, roles, impersonation and the audit log in a whole cluster.

#![cfg(test)]

mod support;

use std::fs;

use http::Method;
use muster_client::Api;
use muster_objects::Reason;
use muster_proto::v1::node_info_service_client::NodeInfoServiceClient;
use muster_proto::v1::{Collection, GetNodeInfoRequest, ListRequest};
use muster_rpc::Identity;
use muster_testkit::objects::pod;
use muster_testkit::{Cluster, Signal, until};
use serde_json::{Value, json};

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
const PODS: &str = "/api/v1/namespaces/default/pods";
const WHO_AM_I: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

/// A kubeconfig with this token and no certificate.
fn kubeconfig(cluster: &Cluster, token: &str) -> std::path::PathBuf {
    let own = fs::read_to_string(cluster.dir().join("kubeconfig")).unwrap();
    let server = own.split(['"', ' ', '\n']).find(|word| word.starts_with("https://")).unwrap();
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "it",
        "clusters": [{"name": "it", "cluster": {"server": server, "certificate-authority": cluster.dir().join("pki/ca/ca.crt")}}],
        "users": [{"name": "it", "user": {"token": token}}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
    });
    let file = cluster.dir().join("token.kubeconfig");
    fs::write(&file, config.to_string()).unwrap();
    file
}

async fn ask(cluster: &Cluster, token: &str, method: Method, path: &str) -> Result<Value, Reason> {
    let (api, body) = (Api::from_kubeconfig(&kubeconfig(cluster, token)).unwrap(), json!({}));
    let body = (method == Method::POST).then_some(&body);
    api.request(method, path, body).await.map_err(|error| error.reason)
}

async fn grant(cluster: &Cluster, subject: Value, verbs: &[&str], resources: &[&str]) {
    let (metadata, rules) =
        (json!({"name": subject["name"]}), json!([{"apiGroups": [""], "verbs": verbs, "resources": resources}]));
    cluster.create(&format!("{RBAC}/clusterroles"), &json!({"metadata": metadata, "rules": rules})).await;
    let binding = json!({"metadata": metadata, "roleRef": {"kind": "ClusterRole", "name": subject["name"]}, "subjects": [subject]});
    cluster.create(&format!("{RBAC}/clusterrolebindings"), &binding).await;
}

#[tokio::test]
async fn a_token_has_its_accounts_rights_outlives_a_restart_and_is_never_logged() {
    let folder = tempfile::tempdir().unwrap();
    let audit = folder.path().join("logs/audit");
    let mut cluster =
        support::cluster().flags([format!("--audit-log-path={}", audit.display())]).start_in(folder).await;
    cluster.create("serviceaccounts", &json!({"metadata": {"name": "robot"}})).await;
    let issued = cluster.create("serviceaccounts/robot/token", &json!({})).await;
    let token = issued["status"]["token"].as_str().unwrap();
    assert_eq!(ask(&cluster, token, Method::GET, PODS).await, Err(Reason::Forbidden));
    let robot = json!({"kind": "ServiceAccount", "namespace": "default", "name": "robot"});
    grant(&cluster, robot, &["list", "deletecollection"], &["pods"]).await;
    cluster.create("pods", &pod("web")).await;
    assert_eq!(ask(&cluster, token, Method::GET, PODS).await.unwrap()["items"][0]["metadata"]["name"], "web");
    assert_eq!(
        ask(&cluster, token, Method::GET, &format!("{PODS}?watch=1&timeoutSeconds=1")).await,
        Err(Reason::Forbidden)
    );
    assert_eq!(ask(&cluster, token, Method::DELETE, &format!("{PODS}/web")).await, Err(Reason::Forbidden));
    ask(&cluster, token, Method::DELETE, PODS).await.unwrap();

    let robots_writes = async || {
        let text = fs::read_to_string(&audit).unwrap();
        let lines = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let own = lines.filter(|line| line["user"] == "system:serviceaccount:default:robot");
        Value::from_iter(own.map(|line| json!([line["verb"], line["name"], line["outcome"]])))
    };
    let expected = json!([["delete", "web", "Forbidden"], ["deletecollection", "web", "Success"]]);
    until("the audit log", robots_writes, |lines| *lines == expected).await;

    let metadata = json!({"name": "lasting", "annotations": {"kubernetes.io/service-account.name": "robot"}});
    cluster.create("secrets", &json!({"metadata": metadata, "type": "kubernetes.io/service-account-token"})).await;
    cluster.once("secrets/lasting", "a token", |secret| secret["data"]["token"].is_string()).await;
    let roles = cluster.items(&format!("{RBAC}/clusterroles")).await;
    cluster.stop(Signal::TERM);
    for log in fs::read_dir(cluster.dir().join("logs")).unwrap() {
        assert!(!fs::read_to_string(log.unwrap().path()).unwrap().contains(token));
    }
    cluster.start().await;
    assert_eq!(cluster.items(&format!("{RBAC}/clusterroles")).await, roles);
    let user = ask(&cluster, token, Method::POST, WHO_AM_I).await.unwrap();
    assert_eq!(user["status"]["userInfo"]["username"], "system:serviceaccount:default:robot");

    cluster.delete("serviceaccounts/robot").await;
    assert_eq!(ask(&cluster, token, Method::POST, WHO_AM_I).await, Err(Reason::Unauthorized));
    until("no Secret", async || cluster.items("secrets").await, Vec::is_empty).await;
}

#[tokio::test]
async fn roles_guard_grpc_and_namespaces_come_furnished() {
    let cluster = support::cluster().nodes(1).start().await;
    let user = Identity::new("someone", &["operators"]);
    let mut kubelet = NodeInfoServiceClient::new(cluster.channel(&user, &Identity::node("node-1")));
    kubelet.get_node_info(GetNodeInfoRequest {}).await.unwrap_err();
    grant(&cluster, json!({"kind": "Group", "name": "operators"}), &["get", "list"], &["nodes"]).await;
    kubelet.get_node_info(GetNodeInfoRequest {}).await.unwrap();
    let all = |resource| ListRequest { collection: Some(Collection::all(resource)), ..Default::default() };
    assert_eq!(cluster.store(&user).list(all("nodes")).await.unwrap().objects.len(), 1);
    assert_eq!(cluster.store(&user).list(all("pods")).await.unwrap_err().reason, Reason::Forbidden);

    cluster.create("/api/v1/namespaces", &json!({"metadata": {"name": "new"}})).await;
    cluster.create("/api/v1/namespaces/new/pods", &pod("web")).await;
    cluster.get("/api/v1/namespaces/new/serviceaccounts/default").await;
    let authority = cluster.get("/api/v1/namespaces/new/configmaps/kube-root-ca.crt").await;
    assert_eq!(authority["data"]["ca.crt"], fs::read_to_string(cluster.dir().join("pki/ca/ca.crt")).unwrap());
    cluster.once("/api/v1/namespaces/new/pods/web", "running", |web| web["status"]["phase"] == "Running").await;
    cluster.delete("/api/v1/namespaces/new").await;
    let _ =
        until("no namespace", async || cluster.call(Method::GET, "/api/v1/namespaces/new", None).await, Result::is_err)
            .await;
}

#[tokio::test]
#[ignore = "needs kubectl"]
async fn kubectl_poses_only_as_those_whom_it_may() {
    let cluster = support::cluster().start().await;
    let words = |line: &'static str| Vec::from_iter(["kubectl"].into_iter().chain(line.split(' ')));
    cluster.succeeds(&words("create rolebinding edit --clusterrole=edit --serviceaccount=default:default"), "");
    cluster.succeeds(&words("auth can-i create pods --as=system:serviceaccount:default:default"), "");
    cluster.fails(&words("get pods --as=intern --as-group=students"), "");
    let token = cluster.succeeds(&words("create token default --duration=10m"), "");
    let config = format!("--kubeconfig={}", kubeconfig(&cluster, token.trim()).display());
    let with_token = |line| [words(line), vec![&config]].concat();

    assert!(cluster.succeeds(&with_token("auth can-i --list"), "").contains("secrets"));
    let posing = cluster.succeeds(&with_token("auth whoami --as=system:serviceaccount:default:other"), "");
    assert!(posing.contains("default:other") && posing.contains("system:serviceaccounts:default"), "{posing}");
    for line in [
        "get --raw=/api/v1/nodes --as=system:muster:controllers",
        "get --raw=/api/v1/nodes --as=system:serviceaccount:kube-system:default",
        "get --raw=/api/v1/nodes --as=system:serviceaccount:default:other --as-group=system:masters",
    ] {
        assert!(cluster.fails(&with_token(line), "").contains("cannot impersonate"), "{line}");
    }
}
