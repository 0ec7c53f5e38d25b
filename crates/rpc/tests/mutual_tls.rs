//! A real server and real clients on loopback.

#![cfg(test)]

use muster_rpc::client::{channel, check_health, tls_channel};
use muster_rpc::credentials::foreign_client_config;
use muster_rpc::status::root_cause;
use muster_rpc::{Authority, Credentials, Identity, Server, Service, listen};
use tempfile::TempDir;

struct Cluster(TempDir);

impl Cluster {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn credentials(&self, identity: &Identity) -> Credentials {
        let authority = Authority::load_or_create(self.0.path()).unwrap();
        Credentials::from_pems(&authority.issue(identity, &[]).unwrap()).unwrap()
    }

    fn serve(&self, identity: &Identity) -> String {
        let server = Server::new(listen(([127, 0, 0, 1], 0).into()).unwrap(), &self.credentials(identity)).unwrap();
        let address = server.address().unwrap().to_string();
        tokio::spawn(server.serve());
        address
    }
}

#[tokio::test]
async fn a_client_skips_an_impostor_and_reaches_the_real_server() {
    let (cluster, store) = (Cluster::new(), Service::Store.identity());
    let addresses = [cluster.serve(&Identity::node("store")), cluster.serve(&store)];
    let client = cluster.credentials(&Identity::administrator());

    let refusal = check_health(channel(&client, &store, &addresses[..1]).unwrap()).await.unwrap_err();
    assert!(root_cause(&refusal).contains("not valid for name"), "{refusal:?}");
    check_health(channel(&client, &store, &addresses).unwrap()).await.unwrap();
}

#[tokio::test]
async fn a_client_needs_a_certificate_from_the_same_authority() {
    let (cluster, store) = (Cluster::new(), Service::Store.identity());
    let (addresses, name) = ([cluster.serve(&store)], store.server_name().unwrap());
    let ca = cluster.0.path().join("ca.crt");

    let anonymous = tls_channel(foreign_client_config(&ca, None).unwrap(), &name, &addresses).unwrap();
    assert!(check_health(anonymous).await.is_err());

    let elsewhere = Cluster::new();
    let mut foreign =
        Authority::load_or_create(elsewhere.0.path()).unwrap().issue(&Identity::administrator(), &[]).unwrap();
    foreign.ca = std::fs::read_to_string(ca).unwrap();
    assert!(
        check_health(channel(&Credentials::from_pems(&foreign).unwrap(), &store, &addresses).unwrap()).await.is_err()
    );
}

#[tokio::test]
async fn a_taken_port_is_named() {
    let taken = listen(([127, 0, 0, 1], 0).into()).unwrap();
    let address = taken.local_addr().unwrap();
    let refusal = format!("{:#}", listen(address).unwrap_err());
    assert!(refusal.starts_with(&format!("cannot listen on {address}: Address already in use")), "{refusal}");
}

#[tokio::test]
async fn peers_that_say_nothing_do_not_keep_a_client_out() {
    muster_rpc::process::raise_open_file_limit();
    let (cluster, store) = (Cluster::new(), Service::Store.identity());
    let addresses = [cluster.serve(&store)];
    let mut silent = Vec::new();
    for _ in 0..520 {
        silent.push(tokio::net::TcpStream::connect(&addresses[0]).await.unwrap());
    }
    check_health(channel(&cluster.credentials(&Identity::administrator()), &store, &addresses).unwrap()).await.unwrap();
}
