//! Allocation, and the limits on what kubelets, proxies and users write.

use std::collections::BTreeSet;

use muster_proto::v1::{CreateRequest, Target, UpdateRequest};
use muster_rpc::Service;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::claims::Ranges;
use crate::claims::{Claim, claims_of};
use crate::state::Filter;
use crate::testing::*;

fn service(name: &str, mut spec: Value) -> Value {
    members(&mut spec).entry("ports").or_insert(json!([{"port": 80}]));
    json!({"metadata": {"name": name}, "spec": spec})
}

fn new_service(name: &str, spec: Value) -> Write {
    create("services", &service(name, spec))
}

fn at(name: &str) -> Target {
    Target::new("services", "default", name)
}

fn refusal(bench: &mut Bench, write: Write) -> String {
    bench.write(write).unwrap_err().message
}

#[test]
fn a_number_that_cannot_be_had_is_refused_with_its_cause() {
    let mut bench = Bench { policy: policy("10.0.0.0/30"), ..Bench::new() };
    let node_port = |port: u32| json!({"type": "NodePort", "ports": [{"port": 80, "nodePort": port}]});
    assert_eq!(bench.write(new_service("a", node_port(30001))).unwrap()["spec"]["clusterIPs"], json!(["10.0.0.2"]));
    for (spec, cause) in [
        (json!({"clusterIP": "10.0.0.2"}), "is already allocated to the Service default/a"),
        (json!({"clusterIP": "10.0.0.1"}), "is not among the cluster IPs 10.0.0.2 to 10.0.0.2"),
        (json!({"clusterIP": "10.0.0.3"}), "--service-cluster-ip-range 10.0.0.0/30"),
        (node_port(30001), "spec.ports[0].nodePort: Invalid value: 30001: is already allocated"),
        (node_port(80), "is not among the node ports 30000-30003"),
        (json!({}), "the range is full: all of the cluster IPs"),
    ] {
        let message = refusal(&mut bench, new_service("b", spec));
        assert!(message.contains(cause), "{message}");
    }
    bench.write(new_service("b", json!({"clusterIP": "None"}))).unwrap();
}

#[test]
fn a_dry_run_shows_an_address_and_leaves_it_free() {
    let mut bench = Bench { policy: policy("10.0.0.0/30"), ..Bench::new() };
    for dry_run in [true, true, false] {
        let (resource, namespace, json) =
            ("services".into(), "default".into(), service("a", json!({})).to_string().into());
        let options = Some(WriteOptions { dry_run, ..WriteOptions::default() });
        let shown = bench.write(Operation::Create(CreateRequest { resource, namespace, json, options }).into());
        assert_eq!(shown.unwrap()["spec"]["clusterIP"], "10.0.0.2");
    }
}

#[test]
fn a_manifest_applied_again_keeps_its_numbers_even_outside_a_new_range() {
    let ports =
        json!([{"name": "t", "port": 53}, {"name": "u", "port": 53, "protocol": "UDP"}, {"name": "w", "port": 80}]);
    let manifest = service("a", json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "ports": ports}));
    let mut bench = Bench::new();
    let created = bench.write(create("services", &manifest)).unwrap();
    assert_eq!(created["spec"]["ports"][0]["nodePort"], created["spec"]["ports"][1]["nodePort"]);
    assert_eq!(claims_of(kind_of("services").unwrap(), &created).len(), 4);

    bench.policy.ranges = Ranges { node_ports: 1..=1, ..policy("10.0.0.0/24").ranges };
    let again = UpdateRequest { target: Some(at("a")), json: manifest.to_string().into(), ..UpdateRequest::default() };
    assert_eq!(bench.write(Operation::Update(again).into()).unwrap(), created);
}

fn node(name: &str, range: &str) -> Write {
    create("nodes", &json!({"metadata": {"name": name}, "spec": {"podCIDR": range}}))
}

#[test]
fn pod_ranges_never_overlap_each_other_or_the_services() {
    let (mut bench, b) = (Bench::new(), Target::new("nodes", "", "b"));
    bench.write(node("a", "10.1.1.0/24")).unwrap();
    for range in ["10.1.1.0/24", "10.1.1.128/25", "10.1.0.0/16", "10.1.1.255/32"] {
        assert!(refusal(&mut bench, node("b", range)).ends_with("overlaps the pod range of the Node a"), "{range}");
    }
    assert!(refusal(&mut bench, node("b", "10.96.3.0/24")).ends_with("overlaps the Service range 10.96.0.0/16"));
    for (name, range) in [("b", ""), ("c", "10.1.0.0/24"), ("d", "10.1.2.0/24")] {
        bench.write(node(name, range)).unwrap();
    }
    let take_over = || patch(&b, &json!({"spec": {"podCIDR": "10.1.1.0/24"}}));
    assert!(bench.write(take_over()).is_err());
    bench.write(delete(&Target::new("nodes", "", "a"), None)).unwrap();
    bench.write(take_over()).unwrap();
}

#[test]
fn a_kubelet_describes_its_node_but_does_not_steer_pods_to_it() {
    let (mut bench, own) = (Bench { caller: Identity::node("a"), ..Bench::new() }, Target::new("nodes", "", "a"));
    let label = |key: &str, value: Value| json!({"metadata": {"name": "a", "labels": {key: value}}});
    let with_role = create("nodes", &label("node-role.kubernetes.io/db", "".into()));
    assert_eq!(bench.write(with_role).unwrap_err().reason, Reason::Forbidden);
    let spec = json!({"taints": [{"key": "a", "effect": "NoSchedule"}], "unschedulable": true});
    bench.write(create("nodes", &json!({"metadata": {"name": "a"}, "spec": spec}))).unwrap();
    bench.caller = Identity::administrator();
    bench.write(patch(&own, &label("node-restriction.kubernetes.io/zone", "a".into()))).unwrap();

    bench.caller = Identity::node("a");
    for key in ["rack", "kubernetes.io/os", "x.node.kubernetes.io/a", "notkubernetes.io/a"] {
        bench.write(patch(&own, &label(key, "a".into()))).unwrap();
    }
    for change in [
        json!({"spec": {"taints": null}}),
        json!({"spec": {"unschedulable": false}}),
        json!({"spec": {"podCIDR": "10.1.0.0/24"}}),
        json!({"metadata": {"ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": "b", "uid": "b"}]}}),
        json!({"metadata": {"finalizers": ["example.com/stay"]}}),
        label("node-restriction.kubernetes.io/zone", Value::Null),
        label("k8s.io/a", "a".into()),
    ] {
        assert_eq!(bench.write(patch(&own, &change)).unwrap_err().reason, Reason::Forbidden, "{change}");
    }
}

#[test]
fn a_node_writes_only_events_of_its_own() {
    let event = json!({"metadata": {"name": "e"}, "source": {"component": "kubelet", "host": "a"}});
    let (mut bench, target) = (Bench::new(), Target::new("events", "default", "e"));
    let mut may = |caller, write| {
        bench.caller = caller;
        bench.write(write).map_err(|error| assert_eq!(error.reason, Reason::Forbidden)).is_ok()
    };
    assert!(!may(Identity::node("b"), create("events", &event)) && may(Identity::node("a"), create("events", &event)));
    let (repeat, claim) = (patch(&target, &json!({"count": 2})), patch(&target, &json!({"source": {"host": "b"}})));
    assert!(!may(Identity::node("b"), repeat.clone()) && !may(Identity::proxy("a"), repeat.clone()));
    assert!(!may(Identity::node("b"), claim.clone()) && !may(Identity::node("a"), claim));
    assert!(may(Identity::node("a"), repeat));
}

#[test]
fn only_the_controller_writes_a_loopback_endpoint() {
    let (metadata, ports) = (json!({"name": "a"}), json!([{"port": 22}]));
    for (resource, object, repointing) in [
        (
            "endpoints",
            json!({"metadata": metadata, "subsets": [{"notReadyAddresses": [{"ip": "127.1.0.2"}]}]}),
            json!({"subsets": [{"addresses": [{"ip": "::ffff:127.0.0.1"}], "ports": ports}]}),
        ),
        (
            "endpointslices.discovery.k8s.io",
            json!({"metadata": metadata, "addressType": "IPv4", "endpoints": [{"addresses": ["127.1.0.2"]}]}),
            json!({"ports": ports}),
        ),
    ] {
        let (mut bench, target) = (Bench::new(), Target::new(resource, "default", "a"));
        assert!(refusal(&mut bench, create(resource, &object)).contains("loopback"));
        bench.caller = Service::Controllers.identity();
        bench.write(create(resource, &object)).unwrap();
        bench.caller = Identity::administrator();
        bench.write(patch(&target, &json!({"metadata": {"labels": {"a": "b"}}}))).unwrap();
        assert!(refusal(&mut bench, patch(&target, &repointing)).contains("loopback"));
    }
}

fn any_write() -> impl Strategy<Value = Write> {
    let name = (0..8).prop_map(|index| format!("s{index}"));
    let spec = prop_oneof![
        3 => prop::sample::select(vec!["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"])
            .prop_map(|kind| json!({"type": kind, "externalName": "a.b"})),
        1 => (0..8).prop_map(|host| json!({"clusterIP": format!("10.0.0.{host}")})),
        1 => (30000..30004).prop_map(|port| json!({"type": "NodePort", "ports": [{"port": 80, "nodePort": port}]})),
    ];
    (name, spec, 0..7, 22..26).prop_map(|(name, spec, action, prefix)| match action {
        0..3 => new_service(&name, spec),
        3 => patch(&at(&name), &json!({"spec": spec})),
        4 => delete(&at(&name), None),
        5 => node(&name, &format!("10.1.{}.0/{prefix}", &name[1..])),
        _ => delete(&Target::new("nodes", "", &name), None),
    })
}

/// Everything held, found by reading each object.
fn held(context: &Context) -> Vec<Claim> {
    let mut claims = Vec::new();
    for kind in ["services", "nodes"].map(|resource| kind_of(resource).unwrap()) {
        let filter = Filter::namespace(kind, "");
        let staged = context.staged.changes().iter().map(|change| &change.after);
        let keys: BTreeSet<_> = context.state.select(&filter, None).chain(staged).map(|it| &it.key).collect();
        let objects = keys.into_iter().filter_map(|key| context.get(kind, key));
        claims.extend(objects.flat_map(|record| claims_of(kind, &record.parse().unwrap())));
    }
    claims.sort();
    claims
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 96, ..ProptestConfig::default() })]

    #[test]
    fn nothing_is_held_twice_and_a_range_is_full_only_when_it_is(
        steps in prop::collection::vec((any_write(), prop::bool::weighted(0.15)), 0..60),
    ) {
        let Bench { mut state, policy, caller, now } = Bench { policy: policy("10.0.0.0/29"), ..Bench::new() };
        let (mut staged, mut random) = (Staged::default(), fastrand::Rng::with_seed(1));
        for (write, commits) in steps {
            let (policy, caller, random) = (&policy, &caller, &mut random);
            let mut context = Context { state: &state, staged: &staged, policy, caller, now, random };
            let (decision, claims) = (context.decide(write), held(&context));
            for pair in claims.windows(2) {
                prop_assert_ne!(pair[0], pair[1]);
                prop_assert!(!matches!(pair, [Claim::PodRange(one), Claim::PodRange(next)] if one.last >= next.first));
            }
            let count = |pool| claims.iter().filter(|it| matches!(it, Claim::Number(of, _) if *of == pool)).count();
            match decision.map(|decision| decision.change).map_err(|error| error.message) {
                Err(why) if why.contains("all of the cluster IPs") => prop_assert_eq!(count(crate::claims::Pool::ClusterIps), 5),
                Err(why) if why.contains("all of the node ports") => prop_assert_eq!(count(crate::claims::Pool::NodePorts), 4),
                Ok(Some(change)) => {
                    if commits || !staged.has_room_for(&change) {
                        staged.take().into_iter().for_each(|change| state.apply(change));
                    }
                    staged.push(change);
                }
                _ => {}
            }
        }
    }
}
