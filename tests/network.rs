//! Services, pod routes and DNS. All that needs root runs in namespaces of its own.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

#[path = "network/machines.rs"]
mod machines;
mod support;

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use muster_testkit::objects::{self, name};
use muster_testkit::{Cluster, Signal, eventually, isolated, signal, until};
use serde_json::{Value, json};

use self::machines::{Machines, ask, inside, shell};

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/hello.yaml");
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
/// Only bounds how long a lost packet delays the next try.
const ONE_TRY: Duration = Duration::from_millis(500);

/// Gives the stored spec.
async fn service(cluster: &Cluster, name: &str, spec: Value) -> Value {
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec});
    cluster.create("services", &service).await["spec"].clone()
}

/// The body of an HTTP answer.
fn fetch(address: &str) -> io::Result<String> {
    let (mut stream, mut answer) = (TcpStream::connect_timeout(&address.parse().unwrap(), ONE_TRY)?, String::new());
    stream.set_read_timeout(Some(10 * ONE_TRY))?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    stream.read_to_string(&mut answer)?;
    Ok(answer.rsplit("\r\n\r\n").next().unwrap().trim().into())
}

/// The path of a copy of the cluster's kubeconfig, with another server.
fn kubeconfig_for(cluster: &Cluster, server: &str) -> String {
    let (original, copy) = (cluster.dir().join("kubeconfig"), cluster.dir().join("other-kubeconfig"));
    let text = std::fs::read_to_string(original).unwrap();
    let (before, rest) = text.split_once("https://127.0.0.1:").unwrap();
    std::fs::write(&copy, format!("{before}https://{server}{}", rest.trim_start_matches(char::is_numeric))).unwrap();
    copy.display().to_string()
}

fn is_refused<T>(outcome: &io::Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

/// Starts the example's three pods, and waits until each has answered at `address`.
async fn reach_the_example(cluster: &Cluster, address: &str) {
    cluster.succeeds(&["muster", "apply", "-f", EXAMPLE], "");
    let pods = cluster.ready_pods("web", 3).await;
    let mut silent: BTreeSet<_> = pods.iter().map(|pod| format!("Hello from {}", name(pod))).collect();
    let try_again = async || {
        silent.remove(&fetch(address).unwrap_or_default());
        silent.len()
    };
    until("an answer from each pod", try_again, |left| *left == 0).await;
}

#[tokio::test]
async fn without_root_node_ports_and_balancer_ports_are_relayed_on_loopback() {
    let cluster = support::cluster().nodes(2).start().await;
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    // The test itself answers UDP, at the pods' addresses.
    let echo = UdpSocket::bind("127.0.0.1:0").unwrap();
    let echo_port = echo.local_addr().unwrap().port();
    let tcp = json!({"name": "http", "port": port, "targetPort": 8080});
    let udp = json!({"name": "echo", "protocol": "UDP", "port": port, "targetPort": echo_port});
    let spec = json!({"type": "LoadBalancer", "selector": {"app": "web"}, "ports": [tcp, udp]});
    let node_port = format!("127.0.0.1:{}", service(&cluster, "web", spec).await["ports"][0]["nodePort"]);
    reach_the_example(&cluster, &node_port).await;
    reach_the_example(&cluster, &format!("127.0.0.1:{port}")).await;

    for pod in cluster.ready_pods("web", 3).await {
        let socket = UdpSocket::bind((pod["status"]["podIP"].as_str().unwrap(), echo_port)).unwrap();
        machines::answer_datagrams(socket, "pod");
    }
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    assert_eq!(eventually("a datagram", async || machines::send(&client, &format!("127.0.0.1:{port}"))).await, "pod");
    cluster.delete("services/web").await;
    _ = until("a closed port", async || fetch(&node_port), is_refused).await;
}

#[tokio::test]
#[ignore = "needs root, containerd, the CNI plugins, nft, iptables and a static busybox"]
async fn pods_reach_services_by_name_on_nodes_that_share_a_machine() {
    isolated("pods_reach_services_by_name_on_nodes_that_share_a_machine", async {
        // As Docker leaves a machine.
        shell("iptables -P FORWARD DROP");
        let resolv_conf = tempfile::NamedTempFile::new().unwrap();
        shell(&format!("mount --bind {} /etc/resolv.conf", resolv_conf.path().display()));
        let mut cluster = support::cluster().nodes(2).runtime("cri").start().await;
        let ports = json!([{"name": "http", "port": 80, "targetPort": 8080}]);
        let spec =
            service(&cluster, "web", json!({"type": "LoadBalancer", "selector": {"app": "web"}, "ports": ports}));
        let cluster_ip = spec.await["clusterIP"].as_str().unwrap().to_owned();
        _ = until("a refusal", async || fetch(&format!("{cluster_ip}:80")), is_refused).await;
        reach_the_example(&cluster, &format!("{cluster_ip}:80")).await;
        reach_the_example(&cluster, "10.250.0.1:80").await;

        let script = "until timeout 2 wget -qO- web && nslookup -type=srv _http._tcp.web.default.svc.cluster.local \
                      && nc -w 1 kubernetes.default 443 -e true; do sleep 0.1; done";
        let mut client = objects::pod("client");
        client["spec"]["restartPolicy"] = json!("Never");
        client["spec"]["volumes"] = json!([{"name": "busybox", "hostPath": {"path": "/bin/busybox"}}]);
        client["spec"]["containers"] = json!([{
            "name": "main", "image": "muster.local/builtin:1", "command": ["/busybox", "sh", "-c", script],
            "volumeMounts": [{"name": "busybox", "mountPath": "/busybox"}],
        }]);
        cluster.create("pods", &client).await;
        cluster.once("pods/client", "success", |pod| pod["status"]["phase"] == "Succeeded").await;
        let log = cluster.succeeds(&["muster", "logs", "client"], "");
        assert!(log.contains("Hello from web-") && log.contains("80 web.default.svc.cluster.local"), "{log}");

        let through_service = ["muster", "get", "pods", "--kubeconfig", &kubeconfig_for(&cluster, "10.96.0.1:443")];
        assert!(cluster.succeeds(&through_service, "").contains("client"));

        cluster.patch("services/web", &json!({"spec": {"loadBalancerSourceRanges": ["192.0.2.0/24"]}})).await;
        _ = until("silence", async || fetch("10.250.0.1:80"), Result::is_err).await;
        cluster.patch("services/web", &json!({"spec": {"loadBalancerSourceRanges": ["10.250.0.0/24"]}})).await;
        eventually("an answer", async || fetch("10.250.0.1:80")).await;

        assert!(cluster.stop(Signal::TERM).success());
        let left = shell("nft list tables; iptables -S FORWARD; ip route show table all");
        assert!(!left.contains("muster") && !left.contains("10.244."), "{left}");
    })
    .await;
}

/// Declares tests on [`Machines`]. Isolation needs a test's name, to run it again.
macro_rules! machine_tests {
    ($($name:ident => $body:ident;)*) => {$(
        #[tokio::test]
        #[ignore = "needs root, nft and iproute2"]
        async fn $name() {
            isolated(stringify!($name), async { $body(&mut Machines::start().await).await }).await;
        }
    )*};
}

machine_tests! {
    pods_keep_their_addresses_between_machines_and_lose_them_to_the_outside => cross_machines;
    services_follow_their_policies_between_machines => follow_policies;
    a_udp_client_on_one_port_follows_the_endpoints => follow_udp_endpoints;
    rules_outlive_a_proxy_and_return_after_a_flush => disturb_the_rules;
    rules_routes_and_names_return_after_a_reboot_without_the_store => reboot_while_cut_off;
}

async fn expect(from: &str, address: &str, answer: &str) {
    let what = format!("{answer:?} at {address} from {from}");
    _ = until(&what, async || ask(from, address), |got| got.as_ref().is_ok_and(|got| got == answer)).await;
}

async fn cross_machines(machines: &mut Machines) {
    for (from, address, answer) in [
        ("a1", "10.244.2.11:80", "b1 10.244.1.11"),
        ("a1", "10.244.3.11:80", "c1 10.244.1.11"),
        ("c1", "10.244.2.12:80", "b2 10.244.3.11"),
        ("a", "10.244.3.11:80", "c1 10.244.1.1"),
        ("a1", "10.250.0.9:80", "outside 10.250.0.2"),
    ] {
        expect(from, address, answer).await;
    }
    let routes = || shell("ip -n a route; ip -n a neighbour; bridge -n a fdb");
    assert!(routes().contains("10.244.2.0/24 via 10.250.0.3 dev eth0"), "{}", routes());
    assert!(routes().contains("10.244.3.0/24 via 10.244.3.0 dev muster-vxlan"), "{}", routes());

    shell("ip -n a link set eth0 down; ip -n a link set eth0 up; ip -n a route add default via 10.250.0.1");
    expect("a1", "10.244.2.11:80", "b1 10.244.1.11").await;
    shell("ip -n a link delete muster-vxlan");
    expect("a1", "10.244.3.11:80", "c1 10.244.1.11").await;
    machines.cluster.delete("/api/v1/nodes/b").await;
    until(
        "no route to b",
        async || (routes(), shell("bridge -n c fdb; ip -n c neighbour")),
        |(on_a, on_c)| {
            !on_a.contains("10.244.2.0") && !on_c.contains("02:6d:0a:f4:02:00") && on_c.contains("02:6d:0a:f4:01:00")
        },
    )
    .await;
    shell("ip -n a address add 10.245.7.1/24 dev eth0");
    machines.warning("overlaps 10.245.7.0/24 on eth0").await;
}

async fn follow_policies(machines: &mut Machines) {
    let spec = json!({"type": "NodePort", "externalIPs": ["10.250.0.3"], "ports": [{"port": 81, "nodePort": 30080}]});
    let address = &machines.service("web", spec).await;
    for from in ["a", "a1"] {
        _ = until("a refusal", async || ask(from, address), is_refused).await;
    }
    // Machine a filters its bridge, and b does not.
    machines.endpoints("web", "TCP", &["a1"]).await;
    for (from, answer) in [("a1", "a1 10.244.1.1"), ("a2", "a1 10.244.1.12"), ("c1", "a1 10.244.3.11")] {
        expect(from, address, answer).await;
    }
    expect("outside", "10.250.0.3:81", "a1 10.250.0.3").await;
    expect("outside", "10.251.0.2:30080", "a1 10.244.3.1").await;
    machines.endpoints("web", "TCP", &["b1"]).await;
    for from in ["b1", "b2", "b"] {
        expect(from, address, "b1 10.244.2.1").await;
    }

    let local = json!({"spec": {"externalTrafficPolicy": "Local", "internalTrafficPolicy": "Local"}});
    machines.cluster.patch("services/web", &local).await;
    expect("outside", "10.250.0.3:30080", "b1 10.250.0.9").await;
    _ = until("a refusal", async || ask("outside", "10.250.0.2:30080"), is_refused).await;
    _ = until("a refusal", async || ask("a1", address), is_refused).await;
    expect("a1", "10.250.0.2:30080", "b1 10.244.1.11").await;

    let sticky = &machines.service("sticky", json!({"sessionAffinity": "ClientIP", "ports": [{"port": 81}]})).await;
    let mut pods = vec!["a2", "b1", "b2", "c1"];
    while !pods.is_empty() {
        machines.endpoints("sticky", "TCP", &pods).await;
        let is_current = |answer: &io::Result<String>| answer.as_ref().is_ok_and(|it| pods.contains(&&it[..2]));
        let first = until("a current pod", async || ask("a1", sticky), is_current).await.unwrap();
        assert!((0..20).all(|_| ask("a1", sticky).unwrap() == first));
        pods.retain(|pod| !first.starts_with(pod));
    }
    assert!(!machines.log("a").contains("ERROR"));
}

async fn follow_udp_endpoints(machines: &mut Machines) {
    let client = inside("a1", || UdpSocket::bind("0.0.0.0:0").unwrap());
    // The flow begins before the Service does, and so is not translated.
    let address = "10.96.200.200:81";
    let spec = json!({"clusterIP": "10.96.200.200", "ports": [{"port": 81, "protocol": "UDP"}]});
    expect("a1", "10.250.0.9:80", "outside 10.250.0.2").await;
    client.send_to(b"early", address).unwrap();
    machines.service("echo", spec).await;
    for pod in ["b1", "c1", "a2"] {
        machines.endpoints("echo", "UDP", &[pod]).await;
        _ = until(pod, async || machines::send(&client, address), |got| got.as_ref().is_ok_and(|got| got == pod)).await;
    }
    machines.endpoints("echo", "UDP", &[]).await;
    _ = until("a refusal", async || machines::send(&client, address), is_refused).await;
}

async fn disturb_the_rules(machines: &mut Machines) {
    let address = &machines.service("web", json!({"ports": [{"port": 81}]})).await;
    machines.endpoints("web", "TCP", &["b1"]).await;
    expect("a1", address, "b1 10.244.1.11").await;
    shell("ip netns exec a nft flush ruleset");
    expect("a1", address, "b1 10.244.1.11").await;
    // The next transaction fails, since it deletes what is not there.
    shell("ip netns exec a nft flush map ip muster-10.244.0.0-a inside-tcp");
    machines.endpoints("web", "TCP", &["b2"]).await;
    expect("a1", address, "b2 10.244.1.11").await;

    let complaint = machines.fail_to_start("a", &["ip", "netns", "exec", "a"]);
    assert!(complaint.contains("another proxy on this machine"), "{complaint}");
    machines.stop_proxy("a", Signal::TERM);
    machines.endpoints("web", "TCP", &["c1"]).await;
    assert_eq!(ask("a1", address).unwrap(), "b2 10.244.1.11");
    machines.start_proxy("a");
    expect("a1", address, "c1 10.244.1.11").await;
    machines.stop_proxy("a", Signal::USR1);
    let left = shell("ip netns exec a sh -c 'nft list ruleset; ip link; ip route show table all'");
    assert!(!left.contains("muster") && !left.contains("proto 109"), "{left}");

    let complaint = machines.fail_to_start("a", &["setpriv", "--bounding-set=-net_admin"]);
    assert!(complaint.contains("CAP_NET_ADMIN"), "{complaint}");
    shell(
        "ip netns exec a nft 'add table inet wall; add chain inet wall f { type filter hook forward priority 0; policy drop; }'",
    );
    machines.start_proxy("a");
    machines.warning("table \"inet wall\" drops forwarded packets").await;
}

async fn reboot_while_cut_off(machines: &mut Machines) {
    let address = &machines.service("web", json!({"clusterIP": "10.96.200.201", "ports": [{"port": 81}]})).await;
    machines.endpoints("web", "TCP", &["c1"]).await;
    expect("a1", address, "c1 10.244.1.11").await;
    let (store, file) = (machines.cluster.process("store").pid, machines.cluster.dir().join("a-data/network.json"));
    let read = async || std::fs::read_to_string(&file).unwrap_or_default();
    until("a saved endpoint", read, |saved| saved.contains("10.244.3.11")).await;
    signal(store, Signal::STOP);
    // It leaves the kernel as a reboot does.
    machines.stop_proxy("a", Signal::USR1);
    assert!(ask("a1", address).is_err());

    machines.start_proxy("a");
    expect("a1", address, "c1 10.244.1.11").await;
    let client = inside("a1", || UdpSocket::bind("0.0.0.0:0").unwrap());
    client.set_read_timeout(Some(ONE_TRY)).unwrap();
    let resolve = async || {
        let question = b"id\x01\0\0\x01\0\0\0\0\0\0\x03web\x07default\x03svc\x07cluster\x05local\0\0\x01\0\x01";
        client.send_to(question, "10.244.1.1:53")?;
        let mut answer = [0; 512];
        client.recv(&mut answer).map(|length| answer[..length].to_vec())
    };
    assert!(eventually("an answer", resolve).await.ends_with(&[10, 96, 200, 201]));

    signal(store, Signal::CONT);
    machines.endpoints("web", "TCP", &["b1"]).await;
    expect("a1", address, "b1 10.244.1.11").await;
}
