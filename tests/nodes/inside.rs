//! What a kubelet tells of itself over gRPC and through `metrics.k8s.io`, and to whom.

use futures_util::TryStreamExt;
use http::Method;
use muster_objects::Reason;
use muster_proto::v1::node_pod_service_client::NodePodServiceClient;
use muster_proto::v1::node_stats_service_client::NodeStatsServiceClient;
use muster_proto::v1::{
    GetMachineSpecRequest, GetPodStatusRequest, GetStatsRequest, ListBoundPodsRequest, ReadKubeletLogRequest,
};
use muster_rpc::Identity;
use muster_testkit::objects::{name, pod};
use muster_testkit::{Cluster, Signal, signal};
use serde_json::json;
use tonic::Code;

use crate::support;

const METRICS: &str = "/apis/metrics.k8s.io/v1beta1";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

/// How each of the five calls ends.
async fn codes(cluster: &Cluster, caller: &Identity) -> [Code; 5] {
    let channel = cluster.channel(caller, &Identity::node("node-1"));
    let (mut pods, mut stats) = (NodePodServiceClient::new(channel.clone()), NodeStatsServiceClient::new(channel));
    let failures = [
        pods.list_bound_pods(ListBoundPodsRequest {}).await.err(),
        pods.get_pod_status(GetPodStatusRequest { namespace: "default".into(), pod: "on-node-1".into() }).await.err(),
        stats.get_machine_spec(GetMachineSpecRequest {}).await.err(),
        stats.get_stats(GetStatsRequest::default()).await.err(),
        stats.read_kubelet_log(ReadKubeletLogRequest::default()).await.err(),
    ];
    failures.map(|failure| failure.map_or(Code::Ok, |status| status.code()))
}

#[tokio::test]
async fn real_and_simulated_nodes_show_their_pods_and_use_to_those_who_may_see_them() {
    let cluster = support::cluster().nodes(1).simulated(1).start().await;
    for node in ["node-1", "sim-1"] {
        let mut pod = pod(&format!("on-{node}"));
        pod["spec"]["nodeName"] = json!(node);
        cluster.create("pods", &pod).await;
        cluster.ready_pods(name(&pod), 1).await;
    }
    let admin = Identity::administrator();
    let channel = cluster.channel(&admin, &Identity::node("node-1"));
    let (mut pods, mut stats) = (NodePodServiceClient::new(channel.clone()), NodeStatsServiceClient::new(channel));
    let bound: Vec<_> =
        pods.list_bound_pods(ListBoundPodsRequest {}).await.unwrap().into_inner().try_collect().await.unwrap();
    assert_eq!(Vec::from_iter(bound.iter().map(|pod| &pod.name)), ["on-node-1"]);
    let spec = stats.get_machine_spec(GetMachineSpecRequest {}).await.unwrap().into_inner();
    assert!(spec.cpus > 0 && spec.memory_bytes > 0 && spec.file_systems[0].capacity_bytes > 0, "{spec:?}");
    let mut log = stats.read_kubelet_log(ReadKubeletLogRequest::default()).await.unwrap().into_inner();
    assert!(log.message().await.unwrap().unwrap().text.contains("serving") && log.message().await.unwrap().is_none());
    let mut status = async |pod: &str| {
        pods.get_pod_status(GetPodStatusRequest { namespace: "default".into(), pod: pod.into() }).await
    };
    assert_eq!(status("on-node-1").await.unwrap().into_inner().phase, "Running");
    assert_eq!(status("on-sim-1").await.unwrap_err().code(), Code::NotFound);

    let names = async |path: &str| {
        Vec::from_iter(cluster.items(&format!("{METRICS}/{path}")).await.iter().map(|it| name(it).to_owned()))
    };
    assert_eq!(names("nodes").await, ["node-1", "sim-1"]);
    assert_eq!(names("pods").await, ["on-node-1", "on-sim-1"]);
    let simulated = cluster.get(&format!("{METRICS}/namespaces/default/pods/on-sim-1")).await;
    assert_eq!(simulated["containers"], json!([{"name": "main", "usage": {"cpu": "0", "memory": "0"}}]));
    let absent = cluster.call(Method::GET, &format!("{METRICS}/nodes/absent"), None).await;
    assert_eq!(absent.unwrap_err().reason, Reason::NotFound);

    let (user, denied) = (Identity::new("someone", &[]), Code::PermissionDenied);
    assert_eq!([codes(&cluster, &user).await, codes(&cluster, &Identity::node("sim-1")).await], [[denied; 5]; 2]);
    let metadata = json!({"name": "stats"});
    let rules = json!([{"apiGroups": [""], "verbs": ["get"], "resources": ["nodes/stats"]}]);
    cluster.create(&format!("{RBAC}/clusterroles"), &json!({"metadata": metadata, "rules": rules})).await;
    let binding = json!({"metadata": metadata, "roleRef": {"kind": "ClusterRole", "name": "stats"}, "subjects": [{"kind": "User", "name": "someone"}]});
    cluster.create(&format!("{RBAC}/clusterrolebindings"), &binding).await;
    assert_eq!(codes(&cluster, &user).await, [denied, denied, denied, Code::Ok, denied]);

    let kubelet = cluster.process("node-1").pid;
    signal(kubelet, Signal::STOP);
    cluster.once(crate::NODE, "silent", |node| !muster_testkit::objects::is_ready(node)).await;
    let answering = names("nodes").await;
    signal(kubelet, Signal::CONT);
    assert_eq!(answering, ["sim-1"]);
}

#[tokio::test]
#[ignore = "needs kubectl"]
async fn kubectl_top_works_under_roles() {
    let cluster = support::cluster().nodes(1).simulated(1).start().await;
    cluster.create("pods", &pod("app")).await;
    cluster.ready_pods("app", 1).await;
    let nodes = cluster.succeeds(&["kubectl", "top", "nodes"], "");
    assert!(nodes.contains("node-1") && nodes.contains("sim-1") && !nodes.contains("unknown"), "{nodes}");
    let as_viewer = ["kubectl", "top", "pods", "--containers", "--as=viewer"];
    assert!(cluster.fails(&as_viewer, "").contains("Forbidden"));
    cluster.succeeds(&["kubectl", "create", "rolebinding", "viewer", "--clusterrole=view", "--user=viewer"], "");
    assert!(cluster.succeeds(&as_viewer, "").contains("main"));
    assert!(cluster.fails(&["kubectl", "top", "nodes", "--as=viewer"], "").contains("Forbidden"));
    assert!(cluster.succeeds(&["kubectl", "get", "podmetrics"], "").contains("app"));
}
