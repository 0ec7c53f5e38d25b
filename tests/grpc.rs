//! The gRPC services, as programs and grpcurl see them.

#![cfg(test)]

mod support;

use muster_objects::Reason;
use muster_proto::v1::node_info_service_client::NodeInfoServiceClient;
use muster_proto::v1::node_status_service_client::NodeStatusServiceClient;
use muster_proto::v1::replication_controller_service_client::ReplicationControllerServiceClient;
use muster_proto::v1::watch_node_statuses_response::Change;
use muster_proto::v1::*;
use muster_rpc::client::check_health;
use muster_rpc::{Identity, Service};
use muster_testkit::{Cluster, eventually, until};
use tonic::Code;
use tonic::transport::Channel;

fn controllers(cluster: &Cluster, caller: &Identity) -> ReplicationControllerServiceClient<Channel> {
    ReplicationControllerServiceClient::new(cluster.channel(caller, &Service::ReplicationController.identity()))
}

fn statuses(cluster: &Cluster, caller: &Identity) -> NodeStatusServiceClient<Channel> {
    NodeStatusServiceClient::new(cluster.channel(caller, &Service::NodeController.identity()))
}

fn scale(name: &str, replicas: Option<i32>) -> ScaleReplicationControllerRequest {
    ScaleReplicationControllerRequest { name: name.into(), replicas, ..Default::default() }
}

#[tokio::test]
async fn every_process_reports_its_health() {
    let cluster = support::cluster().nodes(1).start().await;
    for server in Service::ALL.iter().map(|service| service.identity()).chain([Identity::node("node-1")]) {
        check_health(cluster.channel(&Identity::administrator(), &server)).await.unwrap();
    }
}

#[tokio::test]
async fn a_controller_is_created_scaled_watched_and_deleted() {
    let cluster = support::cluster().simulated(1).start().await;
    let mut client = controllers(&cluster, &Identity::administrator());
    let mut changes =
        client.watch_replication_controllers(WatchReplicationControllersRequest::default()).await.unwrap().into_inner();
    let container = Container { name: "main".into(), image: "busybox:1".into(), ..Default::default() };
    let template = PodTemplate {
        labels: [("app".into(), "web".into())].into(),
        containers: vec![container],
        ..Default::default()
    };
    let controller = Some(ReplicationController { name: "web".into(), template: Some(template), ..Default::default() });
    let created =
        client.create_replication_controller(CreateReplicationControllerRequest { controller, dry_run: false }).await;
    assert_eq!(created.unwrap().into_inner().controller.unwrap().replicas, Some(1));
    assert_eq!(changes.message().await.unwrap().unwrap().r#type(), WatchEventType::Added);

    client.scale_replication_controller(scale("web", Some(3))).await.unwrap();
    let get = GetReplicationControllerRequest { name: "web".into(), ..Default::default() };
    let read = async || client.get_replication_controller(get.clone()).await.unwrap().into_inner().controller.unwrap();
    until("three ready replicas", read, |web| web.status.as_ref().unwrap().ready_replicas == 3).await;
    let listed =
        client.list_replication_controllers(ListReplicationControllersRequest::default()).await.unwrap().into_inner();
    assert_eq!(listed.controllers.len(), 1);
    let wrong = [
        (scale("web", Some(-1)), Code::InvalidArgument),
        (scale("web", None), Code::InvalidArgument),
        (scale("absent", Some(1)), Code::NotFound),
    ];
    for (request, code) in wrong {
        assert_eq!(client.scale_replication_controller(request).await.unwrap_err().code(), code);
    }

    client
        .delete_replication_controller(DeleteReplicationControllerRequest { name: "web".into(), ..Default::default() })
        .await
        .unwrap();
    while changes.message().await.unwrap().unwrap().r#type() != WatchEventType::Deleted {}
    until("no pod", async || cluster.items("pods").await, Vec::is_empty).await;
}

#[tokio::test]
async fn node_status_is_live_while_a_settled_store_is_not_written() {
    let cluster = support::cluster().nodes(1).start().await;
    let admin = Identity::administrator();
    let mut kubelet = NodeInfoServiceClient::new(cluster.channel(&admin, &Identity::node("node-1")));
    let info = kubelet.get_node_info(GetNodeInfoRequest {}).await.unwrap().into_inner();
    let mut client = statuses(&cluster, &admin);
    let mut changes = client.watch_node_statuses(WatchNodeStatusesRequest::default()).await.unwrap().into_inner();
    let Some(Change::Updated(first)) = changes.message().await.unwrap().unwrap().change else { panic!("no status") };
    assert_eq!((first.name.as_str(), &first.capacity, &first.addresses), ("node-1", &info.capacity, &info.addresses));

    // The last events of the start may still be on their way, so one quiet stretch is enough.
    let quiet_through_four_probes = async || {
        let before = cluster.get("pods").await["metadata"].take();
        let mut probe_times = Vec::new();
        while probe_times.len() <= 4 {
            let read = async || {
                client
                    .get_node_status(GetNodeStatusRequest { name: "node-1".into() })
                    .await
                    .unwrap()
                    .into_inner()
                    .node
                    .unwrap()
            };
            let status = until("another probe", read, |status| !probe_times.contains(&status.last_probe_time)).await;
            probe_times.push(status.last_probe_time);
        }
        let after = cluster.get("pods").await["metadata"].take();
        if before == after { Ok(()) } else { Err((before, after)) }
    };
    eventually("no write", quiet_through_four_probes).await;

    cluster.delete("/api/v1/nodes/node-1").await;
    while changes.message().await.unwrap().unwrap().change != Some(Change::Deleted("node-1".into())) {}
}

#[tokio::test]
async fn a_certificate_alone_opens_nothing() {
    let cluster = support::cluster().nodes(1).start().await;
    let stranger = Identity::new("stranger", &[]);
    let mut kubelet = NodeInfoServiceClient::new(cluster.channel(&stranger, &Identity::node("node-1")));
    let refusals = [
        controllers(&cluster, &stranger).scale_replication_controller(scale("web", Some(0))).await.unwrap_err(),
        statuses(&cluster, &stranger).list_node_statuses(ListNodeStatusesRequest::default()).await.unwrap_err(),
        kubelet.get_node_info(GetNodeInfoRequest {}).await.unwrap_err(),
    ];
    for refusal in refusals {
        assert!(refusal.code() == Code::PermissionDenied && refusal.message().contains("stranger"), "{refusal}");
    }
    let all_pods = ListRequest { collection: Some(Collection::all("pods")), ..Default::default() };
    let posing = cluster.store(&stranger).on_behalf_of(Identity::administrator());
    for store in [cluster.store(&stranger), cluster.store(&Identity::node("node-1")), posing] {
        assert_eq!(store.list(all_pods.clone()).await.unwrap_err().reason, Reason::Forbidden);
    }
}

#[tokio::test]
#[ignore = "needs grpcurl"]
async fn grpcurl_finds_the_services_and_reads_objects_as_text() {
    let cluster = support::cluster().start().await;
    let [ca, cert, key] =
        ["ca.crt", "tls.crt", "tls.key"].map(|file| cluster.dir().join("pki/admin").join(file).display().to_string());
    let (admin, store) = (["grpcurl", "-cacert", &ca, "-cert", &cert, "-key", &key], cluster.process("store").grpc);
    let listed = cluster.succeeds(&[&admin[..], &[&store, "list"]].concat(), "");
    assert!(listed.contains("muster.v1.StoreService") && !listed.contains("NodeInfoService"), "{listed}");

    let get = [&admin[..], &["-d", "@", &store, "muster.v1.StoreService/Get"]].concat();
    let found = cluster.succeeds(&get, r#"{"target": {"resource": "namespaces", "name": "default"}}"#);
    assert!(found.contains(r#"\"kind\":\"Namespace\""#), "{found}");
    let refused = cluster.fails(&get, r#"{"target": {"resource": "namespaces", "name": "absent"}}"#);
    assert!(refused.contains("Code: NotFound") && refused.contains("muster.v1.Failure"), "{refused}");
    cluster.fails(&[&admin[..3], &["-connect-timeout", "3", &store, "list"]].concat(), "");
}
