//! Three machines made of network namespaces, each with a real proxy and two stand-ins for pods.
//!
//! `a` and `b` share a segment with the host `outside`, and `c` is behind a router, which is the test's own namespace.
//! The router knows no pod range. The pods of `a` are `a1` and `a2`, at 10.244.1.11 and 10.244.1.12, and so on.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::process::{Child, Command};
use std::thread;

use http::Method;
use muster_rpc::{Authority, Identity};
use muster_testkit::{Cluster, Signal, signal, until};
use rustix::thread::move_into_link_name_space;
use serde_json::{Value, json};

use crate::{ONE_TRY, SLICES, support};

const MACHINES: [(&str, &str); 3] = [("a", "10.250.0.2"), ("b", "10.250.0.3"), ("c", "10.251.0.2")];
const STORE: &str = "10.250.0.1:7000";
const WIRING: &str = r#"
    # Makes a namespace with an address, plugged into a bridge of another.
    plug() {
        ip netns add "$1"
        ip $4 link add "to-$1" type veth peer name eth0 netns "$1"
        ip $4 link set "to-$1" master "$3" up
        ip $4 link set "to-$1" type bridge_slave hairpin "$5"
        ip -n "$1" address add "$2/24" dev eth0
        ip -n "$1" link set lo up
        ip -n "$1" link set eth0 up
        ip -n "$1" route add default via "${2%.*}.1"
    }
    echo 1 >/proc/sys/net/ipv4/ip_forward
    ip link set eth0 address 02:00:00:00:00:01
    ip link add eth1 type bridge
    ip address add 10.251.0.1/24 dev eth1
    ip link set eth1 up
    plug a 10.250.0.2 eth0 "" off
    plug b 10.250.0.3 eth0 "" off
    plug outside 10.250.0.9 eth0 "" off
    plug c 10.251.0.2 eth1 "" off
    number=1
    for machine in a b c; do
        ip netns exec $machine sh -c 'echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter'
        ip -n $machine link add pods type bridge
        ip -n $machine address add 10.244.$number.1/24 dev pods
        ip -n $machine link set pods up
        for pod in 1 2; do plug $machine$pod 10.244.$number.1$pod pods "-n $machine" on; done
        number=$((number + 1))
    done
    ip netns exec a sh -c 'echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables'
    ip netns exec b sh -c 'echo 0 >/proc/sys/net/bridge/bridge-nf-call-iptables'"#;

pub struct Machines {
    pub cluster: Cluster,
    proxies: BTreeMap<&'static str, Child>,
}

impl Machines {
    pub async fn start() -> Self {
        shell(WIRING);
        for host in ["a1", "a2", "b1", "b2", "c1", "c2", "outside"] {
            serve(host);
        }
        let mut machines = Self { cluster: support::cluster().start().await, proxies: BTreeMap::new() };
        relay(TcpListener::bind(STORE).unwrap(), machines.cluster.process("store").grpc);
        let authority = Authority::load(&machines.cluster.dir().join("pki/ca")).unwrap();
        for (number, (name, address)) in (1..).zip(MACHINES) {
            let range = format!("10.244.{number}.0/24");
            let node = json!({
                "apiVersion": "v1", "kind": "Node", "metadata": {"name": name},
                "spec": {"podCIDR": range, "podCIDRs": [range]},
                "status": {"addresses": [{"type": "InternalIP", "address": address}]},
            });
            machines.cluster.create("/api/v1/nodes", &node).await;
            authority.issue(&Identity::proxy(name), &[]).unwrap().save(&machines.cluster.dir().join(name)).unwrap();
            machines.start_proxy(name);
        }
        machines
    }

    fn proxy_arguments(&self, machine: &str) -> Vec<String> {
        let credentials = format!("--credentials={}", self.cluster.dir().join(machine).display());
        let data = format!("--data-dir={}", self.cluster.dir().join(format!("{machine}-data")).display());
        let fixed = ["proxy", "--listen=127.0.0.1:0", "--resolv-conf=/dev/null", "--store", STORE, &credentials, &data];
        fixed.map(String::from).into()
    }

    pub fn start_proxy(&mut self, machine: &'static str) {
        let log = File::create(self.cluster.dir().join(format!("logs/{machine}.log"))).unwrap();
        let mut command = Command::new("ip");
        command.args(["netns", "exec", machine, support::MUSTER]).args(self.proxy_arguments(machine)).stderr(log);
        self.proxies.insert(machine, command.spawn().unwrap());
    }

    pub fn stop_proxy(&mut self, machine: &str, with: Signal) {
        let mut proxy = self.proxies.remove(machine).unwrap();
        signal(proxy.id(), with);
        assert!(proxy.wait().unwrap().success());
    }

    /// What a proxy says that must not start under this wrapper.
    pub fn fail_to_start(&self, machine: &str, wrapper: &[&str]) -> String {
        let mut command = Command::new(wrapper[0]);
        let output =
            command.args(&wrapper[1..]).arg(support::MUSTER).args(self.proxy_arguments(machine)).output().unwrap();
        assert!(!output.status.success());
        String::from_utf8(output.stderr).unwrap()
    }

    /// Waits for an event with these words.
    pub async fn warning(&self, words: &str) {
        let has_words = |event: &Value| event["message"].as_str().unwrap().contains(words);
        until(words, async || self.cluster.items("events").await, |events| events.iter().any(has_words)).await;
    }

    pub fn log(&self, machine: &str) -> String {
        fs::read_to_string(self.cluster.dir().join(format!("logs/{machine}.log"))).unwrap()
    }

    /// Makes a Service with no selector, and gives its cluster IP and first port.
    pub async fn service(&self, name: &str, spec: Value) -> String {
        let spec = crate::service(&self.cluster, name, spec).await;
        format!("{}:{}", spec["clusterIP"].as_str().unwrap(), spec["ports"][0]["port"])
    }

    pub async fn endpoints(&self, service: &str, protocol: &str, pods: &[&str]) {
        let endpoint = |pod: &&str| {
            let (machine, number) = pod.split_at(1);
            let range = 1 + MACHINES.iter().position(|(name, _)| *name == machine).unwrap();
            json!({"addresses": [format!("10.244.{range}.1{number}")], "nodeName": machine})
        };
        let slice = json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": {"name": service, "labels": {"kubernetes.io/service-name": service}},
            "ports": [{"name": "", "protocol": protocol, "port": 80}],
            "endpoints": Vec::from_iter(pods.iter().map(endpoint)),
        });
        if self.cluster.call(Method::PATCH, &format!("{SLICES}/{service}"), Some(&slice)).await.is_err() {
            self.cluster.create(SLICES, &slice).await;
        }
    }
}

/// The standard output of a script that must succeed.
pub fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs `work` in a network namespace. Sockets that it makes stay there.
pub fn inside<T: Send>(namespace: &str, work: impl FnOnce() -> T + Send) -> T {
    let enter_and_work = || {
        move_into_link_name_space(File::open(format!("/run/netns/{namespace}")).unwrap().as_fd(), None).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(enter_and_work).join().unwrap())
}

/// Who answers a connection from that namespace, and the address that it sees the client at.
pub fn ask(from: &str, address: &str) -> io::Result<String> {
    let mut stream = inside(from, || TcpStream::connect_timeout(&address.parse().unwrap(), ONE_TRY))?;
    let mut answer = String::new();
    stream.set_read_timeout(Some(10 * ONE_TRY))?;
    stream.read_to_string(&mut answer).map(|_| answer)
}

/// Who answers a datagram.
pub fn send(client: &UdpSocket, address: &str) -> io::Result<String> {
    let mut answer = [0; 16];
    client.set_read_timeout(Some(ONE_TRY))?;
    client.connect(address)?;
    client.send(b"who")?;
    client.recv(&mut answer).map(|length| String::from_utf8_lossy(&answer[..length]).into())
}

pub fn answer_datagrams(socket: UdpSocket, name: &'static str) {
    thread::spawn(move || {
        while let Ok((_, client)) = socket.recv_from(&mut [0; 16]) {
            socket.send_to(name.as_bytes(), client).unwrap();
        }
    });
}

fn serve(host: &'static str) {
    let (tcp, udp) =
        inside(host, || (TcpListener::bind("0.0.0.0:80").unwrap(), UdpSocket::bind("0.0.0.0:80").unwrap()));
    answer_datagrams(udp, host);
    thread::spawn(move || {
        while let Ok((mut stream, client)) = tcp.accept() {
            let _ = stream.write_all(format!("{host} {}", client.ip()).as_bytes());
        }
    });
}

/// The store listens on loopback, which the machines cannot reach.
fn relay(listener: TcpListener, target: String) {
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(&target) else { continue };
            for (mut from, mut to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
                thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
            }
        }
    });
}
