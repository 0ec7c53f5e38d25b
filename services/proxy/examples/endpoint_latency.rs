//! Measures how long a change of endpoints takes to reach the kernel: from sending the API write until a connection to
//! the cluster IP arrives at the new endpoint. It needs root, and runs in namespaces of its own.
//!
//! Usage: `endpoint_latency PATH-OF-MUSTER [SERVICES]`

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a panic is how a benchmark fails")]

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, fs};

use muster_rpc::{Authority, Identity};
use muster_testkit::{Setup, Signal, signal};
use serde_json::{Value, json};

const INSIDE: &str = "MUSTER_BENCHMARK_ISOLATED";
const NETWORK: &str = r#"set -e
    ip link set lo up
    ip link add eth0 type bridge
    ip address add 10.250.0.1/16 dev eth0
    ip link set eth0 up
    ip route add default dev eth0
    ip route add local 10.250.1.0/24 dev lo
    "$@"
    exit $?"#;
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
const ENDPOINTS_EACH: usize = 5;
const CHANGES: usize = 200;
const GOAL: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(60);

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    if env::var_os(INSIDE).is_none() {
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "--pid", "--kill-child", "--mount-proc", "bash", "-c", NETWORK, "-"]).env(INSIDE, "1");
        let status = unshare.arg(env::current_exe().unwrap()).args(env::args().skip(1)).status().expect("unshare");
        return ExitCode::from(u8::from(!status.success()));
    }
    let muster = env::args().nth(1).expect("the path of muster");
    let services: usize = env::args().nth(2).map_or(1000, |count| count.parse().expect("a number of Services"));
    let cluster = Setup::new(&muster).start().await;
    let node = json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": "bench"},
        "status": {"addresses": [{"type": "InternalIP", "address": "10.250.0.1"}]},
    });
    cluster.create("/api/v1/nodes", &node).await;

    // Every endpoint is an address of this namespace. The port says whether a connection met the old or the new rules.
    let (old, new) = (TcpListener::bind("0.0.0.0:8080").unwrap(), TcpListener::bind("0.0.0.0:8081").unwrap());
    let mut addresses = Vec::<SocketAddr>::new();
    for number in 0..services {
        let metadata = json!({"name": format!("s{number}")});
        let service =
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 80}]}});
        let stored = cluster.create("services", &service).await;
        addresses.push(SocketAddr::new(stored["spec"]["clusterIP"].as_str().unwrap().parse().unwrap(), 80));
        cluster.create(SLICES, &slice(number, ENDPOINTS_EACH, 8080)).await;
    }

    let credentials = cluster.dir().join("bench");
    let authority = Authority::load(&cluster.dir().join("pki/ca")).unwrap();
    authority.issue(&Identity::proxy("bench"), &[]).unwrap().save(&credentials).unwrap();
    let mut proxy = Command::new(&muster);
    proxy.args(["proxy", "--listen=127.0.0.1:0", "--resolv-conf=/dev/null", "--store", &cluster.process("store").grpc]);
    let started = Instant::now();
    let mut proxy = proxy.arg("--credentials").arg(&credentials).spawn().unwrap();
    await_arrival(addresses[0], &old, &new);
    println!(
        "{services} Services with {ENDPOINTS_EACH} endpoints each: served {:.0?} after the start",
        started.elapsed()
    );

    let mut times = Vec::new();
    for (number, address) in addresses.iter().enumerate().take(CHANGES) {
        // Counts vary, so that some changes need a chain that does not exist yet.
        let patch = slice(number, 1 + number % (4 * ENDPOINTS_EACH), 8081);
        let sent = Instant::now();
        cluster.patch(&format!("{SLICES}/s{number}"), &patch).await;
        await_arrival(*address, &new, &old);
        times.push(sent.elapsed());
    }
    times.sort();
    let [median, high, worst] = [50, 99, 100].map(|percent| times[(times.len() - 1) * percent / 100]);
    println!("{} changes: median {median:.1?}, 99th percentile {high:.1?}, worst {worst:.1?}", times.len());
    let status = fs::read_to_string(format!("/proc/{}/status", proxy.id())).unwrap();
    status.lines().filter(|line| line.starts_with("Rss")).for_each(|line| println!("proxy {line}"));
    signal(proxy.id(), Signal::USR1);
    proxy.wait().unwrap();
    ExitCode::from(u8::from(high > GOAL))
}

fn slice(service: usize, endpoints: usize, port: u16) -> Value {
    let name = format!("s{service}");
    json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
        "ports": [{"name": "", "protocol": "TCP", "port": port}],
        "endpoints": Vec::from_iter((1..=endpoints).map(|host| json!({"addresses": [format!("10.250.1.{host}")]}))),
    })
}

/// Connects again and again, until a connection arrives at `wanted`.
fn await_arrival(address: SocketAddr, wanted: &TcpListener, other: &TcpListener) {
    let started = Instant::now();
    let has_arrivals = |listener: &TcpListener| {
        listener.set_nonblocking(true).unwrap();
        listener.incoming().map_while(Result::ok).count() > 0
    };
    while started.elapsed() < PATIENCE {
        let _connection = TcpStream::connect_timeout(&address, Duration::from_millis(5));
        has_arrivals(other);
        if has_arrivals(wanted) {
            return;
        }
        std::thread::sleep(Duration::from_micros(500));
    }
    unreachable!("no connection to {address} arrived");
}
