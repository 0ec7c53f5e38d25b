//! The join port on loopback, with the health service standing in for the one that admits nodes.

#![cfg(test)]

use std::time::Duration;

use muster_rpc::client::check_health;
use muster_rpc::status::root_cause;
use muster_rpc::{Authority, Credentials, Identity, Service, joining, listen};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

fn authority() -> Authority {
    Authority::load_or_create(tempfile::tempdir().unwrap().path()).unwrap()
}

/// A server whose certificate is from `issuer`, and which shows the certificate of `shown` beside it.
fn serve(issuer: &Authority, identity: &Identity, shown: &Authority) -> String {
    let credentials = Credentials::from_pems(&issuer.issue(identity, &[]).unwrap()).unwrap();
    let (listener, ca) = (listen(([127, 0, 0, 1], 0).into()).unwrap(), shown.certificate().to_owned());
    let (address, (_, health)) = (listener.local_addr().unwrap(), tonic_health::server::health_reporter());
    tokio::spawn(async move { joining::serve(listener, &credentials, &ca, health).await });
    address.to_string()
}

async fn call(address: &str, cluster: &Authority) -> Result<(), String> {
    let channel = joining::channel(address, &cluster.token(Duration::ZERO).unwrap()).unwrap();
    check_health(channel).await.map_err(|status| root_cause(&status))
}

#[tokio::test]
async fn a_client_talks_only_to_the_node_controller_of_its_tokens_cluster() {
    let (ours, other, controller) = (authority(), authority(), Service::NodeController.identity());
    call(&serve(&ours, &controller, &ours), &ours).await.unwrap();

    let refusal = call(&serve(&other, &controller, &other), &ours).await.unwrap_err();
    assert!(joining::distrust(&refusal).unwrap().contains("not the one that the token names"), "{refusal}");
    let refusal = call(&serve(&other, &controller, &ours), &ours).await.unwrap_err();
    assert!(refusal.contains("invalid peer certificate"), "{refusal}");
    let refusal = call(&serve(&ours, &Identity::node("a"), &ours), &ours).await.unwrap_err();
    assert!(refusal.contains("not valid for name"), "{refusal}");
}

#[tokio::test]
async fn silent_connections_are_few_and_end() {
    let ours = authority();
    let address = serve(&ours, &Service::NodeController.identity(), &ours);
    let mut silent = Vec::new();
    for _ in 0..8 {
        silent.push(TcpStream::connect(&address).await.unwrap());
    }
    call(&address, &ours).await.unwrap_err();

    tokio::time::pause();
    for mut socket in silent {
        assert_eq!(socket.read(&mut [0]).await.unwrap(), 0);
    }
    tokio::time::resume();
    call(&address, &ours).await.unwrap();
}
