//! Several servers for one cluster.

use muster_testkit::{Etcd, free_port};

use super::*;

const ADDRESSES: [&str; 3] = ["127.0.0.1", "127.0.0.2", "127.0.0.3"];

#[test]
fn a_server_that_cannot_be_one_of_several_says_why() {
    let refusal = |flags: &[&str]| {
        let shared = ["server", "--advertise-address=127.0.0.1", "--etcd=http://127.0.0.1:1"];
        String::from_utf8(Machine::new().command(&[&shared, flags].concat()).output().unwrap().stderr).unwrap()
    };
    assert!(refusal(&["--servers=127.0.0.2"]).contains("does not name this machine's address"));
    assert!(refusal(&["--servers=127.0.0.1,127.0.0.2", "--store_port=0"]).contains("the same ports"));
    assert!(refusal(&["--servers=127.0.0.1,127.0.0.2"]).contains("copy the folder pki/ca"));
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn clients_nodes_and_joins_carry_on_when_the_first_server_goes_silent() {
    let etcd = Etcd::start(1, false);
    let ports = ["port", "join-port", "store-port", "node-controller-port", "replication-controller-port"];
    let mut shared = ports.map(|flag| format!("--{flag}={}", free_port())).to_vec();
    shared.extend(etcd.flags().into_iter().chain([format!("--servers={}", ADDRESSES.join(","))]));
    let mut servers = Vec::<Server>::new();
    for address in ADDRESSES {
        let mut machine = Machine::new();
        let mut words = vec!["server", "--advertise-address", address];
        words.extend(shared.iter().map(String::as_str));
        match servers.first() {
            None => words.push("--new-cluster"),
            Some(first) => {
                fs::create_dir_all(machine.path("pki/ca")).unwrap();
                for file in ["pki/ca/ca.crt", "pki/ca/ca.key"] {
                    fs::copy(first.machine.path(file), machine.path(file)).unwrap();
                }
            }
        }
        let output = machine.start(&words, "A token lasts").await;
        servers.push(Server::announced(machine, &output));
    }
    let first = &servers[0];
    let _earlier = first.joined("a").await;

    let silenced = Frozen::all_of(&first.machine);
    // The first server's URLs, token and kubeconfig, each of which names it first.
    let _later = first.joined("b").await;
    for node in ["a", "b"] {
        let mut web = pod(node);
        web["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": node});
        first.call(Method::POST, "/api/v1/namespaces/default/pods", Some(&web)).await;
        first.once(&format!("/api/v1/namespaces/default/pods/{node}"), is_ready).await;
    }
    drop(silenced);
    first.once("/api/v1/namespaces/default/pods/b", is_ready).await;
}

/// Processes that are stopped until this is dropped.
struct Frozen(Vec<u32>);

impl Frozen {
    fn all_of(machine: &Machine) -> Self {
        let pids: Vec<_> = machine.processes().iter().map(|each| each["pid"].as_u64().unwrap() as u32).collect();
        pids.iter().for_each(|pid| signal(*pid, Signal::STOP));
        Self(pids)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        self.0.iter().for_each(|pid| signal(*pid, Signal::CONT));
    }
}
