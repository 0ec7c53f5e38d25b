//! The planner against a small store that has the real one's schemas, defaults and validation.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::Write;
use muster_proto::v1::write::Operation;
use muster_schema::Schema;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::packing::{MAX_ENDPOINTS, pack};
use super::view::Endpoint;
use super::*;

mod lost;

#[derive(Default)]
struct Bench {
    world: World,
    objects: BTreeMap<(String, String), Value>,
    version: u64,
    due: BTreeSet<Key>,
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().into()
}

impl Bench {
    /// A merge patch that also creates. Null deletes.
    fn put(&mut self, resource: &str, name: &str, patch: Value) {
        let (kind, id) = (muster_kinds::by_resource(resource).unwrap(), (resource.to_owned(), name.to_owned()));
        self.version += 1;
        let blank = json!({"metadata": {"name": name, "namespace": "default", "uid": format!("u{}", self.version)}});
        let mut object = self.objects.remove(&id).unwrap_or(blank);
        json_patch::merge(&mut object, &patch);
        if !object.is_null() {
            object["metadata"]["resourceVersion"] = self.version.to_string().into();
            assert_eq!(Schema::of(kind.api_version, kind.kind).unwrap().conform(&mut object, ""), Ok(Vec::new()));
            if ![PODS, NODES].contains(&resource) {
                let status = object.get("status").cloned();
                kind.prepare_create(&mut object).unwrap();
                status.into_iter().for_each(|status| object["status"] = status);
            }
            self.objects.insert(id, object.clone());
        }
        fn update<V: DeserializeOwned>(name: &str, object: &Value) -> Update<V> {
            let view = serde_json::from_str(&object.to_string()).unwrap();
            Update::Changed { changes: vec![(Key::new("default", name), view)], version: 1 }
        }
        self.due.extend(match resource {
            SERVICES => self.world.see_services(update(name, &object)),
            ENDPOINTS => self.world.see_endpoints(update(name, &object)),
            PODS => self.world.see_pods(update(name, &object)),
            NODES => self.world.see_nodes(update(name, &object)),
            _ => self.world.see_slices(update(name, &object)),
        });
    }

    fn apply(&mut self, write: Write) {
        let (resource, parse) =
            (write.resource().to_owned(), |json: &[u8]| serde_json::from_slice::<Value>(json).unwrap());
        let (name, patch) = match write.operation.unwrap() {
            Operation::Create(it) => {
                let name = text(&parse(&it.json)["metadata"]["name"]);
                assert_eq!(self.get(&resource, &name), &Value::Null);
                (name, parse(&it.json))
            }
            Operation::Patch(it) => (it.target.unwrap().name, parse(&it.json)),
            Operation::SetStatus(it) => (it.target.unwrap().name, json!({"status": parse(&it.json)})),
            Operation::Delete(it) => (it.target.unwrap().name, Value::Null),
            other => panic!("{other:?}"),
        };
        self.put(&resource, &name, patch);
    }

    /// Plans what is due, which must be enough to settle it. Gives the number of writes.
    fn settle(&mut self) -> usize {
        let mut count = 0;
        while let Some(key) = self.due.pop_first() {
            let writes = plan::plan(&self.world, &key);
            count += writes.len();
            writes.into_iter().for_each(|write| self.apply(write));
            assert_eq!(plan::plan(&self.world, &key), []);
        }
        count
    }

    fn get(&self, resource: &str, name: &str) -> &Value {
        self.objects.get(&(resource.into(), name.into())).unwrap_or(&Value::Null)
    }

    fn all<'a>(&'a self, resource: &'a str) -> impl Iterator<Item = &'a Value> {
        self.objects.iter().filter(move |((of, _), _)| of == resource).map(|(_, object)| object)
    }

    fn slices(&self, service: &str) -> Vec<&Value> {
        self.all(ENDPOINT_SLICES)
            .filter(|it| it["metadata"]["labels"]["kubernetes.io/service-name"] == service)
            .collect()
    }

    /// Such as `10.0.0.1:80 true`, sorted.
    fn sliced(&self, service: &str) -> Vec<String> {
        let mut found = Vec::new();
        for slice in self.slices(service) {
            for (it, port) in items(&slice["endpoints"])
                .iter()
                .flat_map(|it| items(&slice["ports"]).iter().map(move |port| (it, port)))
            {
                found.push(format!("{}:{} {}", text(&it["addresses"][0]), port["port"], it["conditions"]["ready"]));
            }
        }
        found.sort();
        found
    }

    fn listed(&self, service: &str) -> Vec<String> {
        let mut found = Vec::new();
        for subset in items(&self.get(ENDPOINTS, service)["subsets"]) {
            for (list, ready) in [("addresses", true), ("notReadyAddresses", false)] {
                for port in items(&subset["ports"]) {
                    found.extend(
                        items(&subset[list]).iter().map(|it| format!("{}:{} {ready}", text(&it["ip"]), port["port"])),
                    );
                }
            }
        }
        found.sort();
        found
    }
}

fn service(selector: Value) -> Value {
    json!({"spec": {"selector": selector, "ports": [{"port": 80, "targetPort": "http"}]}})
}

fn readiness(ready: bool) -> Value {
    json!([{"type": "Ready", "status": if ready { "True" } else { "False" }}])
}

fn pod(index: usize, labels: Value, port: u16, ready: bool) -> Value {
    let ports = json!([{"name": "http", "containerPort": port, "protocol": "TCP"}]);
    json!({
        "metadata": {"labels": labels}, "spec": {"nodeName": "n", "containers": [{"ports": ports}]},
        "status": {"podIP": format!("10.0.{}.{}", index / 250, index % 250), "conditions": readiness(ready)},
    })
}

fn with_pods(count: usize) -> Bench {
    let mut bench = Bench::default();
    bench.put(SERVICES, "web", service(json!({"app": "web"})));
    (0..count).for_each(|index| bench.put(PODS, &format!("p{index}"), pod(index, json!({"app": "web"}), 8080, true)));
    bench.settle();
    bench
}

#[test]
fn a_terminating_pod_serves_in_its_slice_until_it_finishes() {
    let mut bench = with_pods(1);
    let names = json!({"hostname": "first", "subdomain": "web"});
    bench.put(PODS, "p0", json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}, "spec": names}));
    bench.settle();
    let endpoint = json!({
        "addresses": ["10.0.0.0"], "conditions": {"ready": false, "serving": true, "terminating": true},
        "hostname": "first", "nodeName": "n", "targetRef": {"kind": "Pod", "namespace": "default", "name": "p0", "uid": "u2"},
    });
    assert_eq!((&bench.slices("web")[0]["endpoints"], bench.listed("web")), (&json!([endpoint]), Vec::new()));

    bench.put(SERVICES, "web", json!({"spec": {"publishNotReadyAddresses": true}}));
    bench.settle();
    assert_eq!([bench.sliced("web"), bench.listed("web")], [["10.0.0.0:8080 true"]; 2]);
    bench.put(PODS, "p0", json!({"status": {"phase": "Failed"}}));
    bench.settle();
    assert_eq!((bench.slices("web").len(), bench.sliced("web")), (1, Vec::new()));
}

#[test]
fn a_large_service_has_full_slices_and_one_pod_rewrites_one_of_them() {
    let mut bench = with_pods(1001);
    assert_eq!((bench.slices("web").len(), bench.sliced("web").len(), bench.listed("web").len()), (11, 1001, 1000));
    let annotations = |bench: &Bench| bench.get(ENDPOINTS, "web")["metadata"]["annotations"].clone();
    assert_eq!(annotations(&bench), json!({"endpoints.kubernetes.io/over-capacity": "truncated"}));
    bench.put(PODS, "p0", Value::Null);
    assert_eq!((bench.settle(), annotations(&bench)), (2, Value::Null));
    // It is last in order, so the addresses listed stay the same.
    bench.put(PODS, "z", pod(2000, json!({"app": "web"}), 8080, true));
    assert_eq!((bench.settle(), annotations(&bench).is_null()), (2, false));
}

#[test]
fn a_pod_that_cannot_change_an_endpoint_wakes_nothing() {
    let mut bench = with_pods(1);
    bench.put(PODS, "other", pod(1, json!({"app": "db"}), 8080, true));
    bench.put(PODS, "p0", json!({"metadata": {"annotations": {"a": "b"}}}));
    bench.put(PODS, "odd", json!({"metadata": {"labels": {"app": "web"}}, "status": {"podIP": "169.254.0.9"}}));
    assert_eq!(bench.due, BTreeSet::new());
}

#[test]
fn services_that_share_a_label_are_not_all_candidates_for_a_pod() {
    let mut bench = Bench::default();
    (0..50).for_each(|it| {
        bench.put(SERVICES, &format!("s{it}"), service(json!({"app": "shop", "part": format!("{it}")})))
    });
    let labels = [("app", "shop"), ("part", "7")].into_iter().collect();
    assert_eq!(bench.world.selection.candidates(&Key::new("default", "p"), &labels).count(), 2);
}

#[test]
fn endpoints_written_by_hand_are_mirrored_and_what_is_anothers_is_left_alone() {
    let mut bench = Bench::default();
    let labels = json!({"kubernetes.io/service-name": "db"});
    bench.put(ENDPOINT_SLICES, "mine", json!({"metadata": {"labels": labels}, "addressType": "IPv4"}));
    let addresses = json!([{"ip": "192.0.2.1"}, {"ip": "192.0.2.1"}, {"ip": "fd00::1"}]);
    let subset = json!({"addresses": addresses, "notReadyAddresses": [{"ip": "192.0.2.2"}], "ports": [{"port": 5432}]});
    bench.put(ENDPOINTS, "db", json!({"subsets": [subset]}));
    assert_eq!(bench.settle(), 0);
    let before = bench.objects.clone();
    bench.put(SERVICES, "db", service(Value::Null));
    assert_eq!(bench.settle(), 1);
    assert_eq!(bench.sliced("db"), ["192.0.2.1:5432 true", "192.0.2.2:5432 false"]);
    bench.put(SERVICES, "db", Value::Null);
    bench.settle();
    assert_eq!(bench.objects, before);
}

#[test]
fn labels_follow_the_service_and_nothing_is_created_for_one_that_is_being_deleted() {
    let mut bench = with_pods(1);
    for labels in [json!({"old": "a"}), json!({"old": null, "new": "b"})] {
        bench.put(SERVICES, "web", json!({"metadata": {"labels": labels}, "spec": {"clusterIP": "None"}}));
        assert_eq!(bench.settle(), 2);
    }
    let manager = "endpoints.kubernetes.io/managed-by";
    let labels = json!({"new": "b", "service.kubernetes.io/headless": "", manager: "endpoint-controller"});
    assert_eq!(bench.get(ENDPOINTS, "web")["metadata"]["labels"], labels);
    bench.put(SERVICES, "web", json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}));
    bench.put(ENDPOINT_SLICES, &text(&bench.slices("web")[0]["metadata"]["name"]), Value::Null);
    bench.put(ENDPOINTS, "web", Value::Null);
    assert_eq!(bench.settle(), 0);
}

#[test]
fn the_api_has_endpoints_only_while_it_is_advertised() {
    let gateways =
        ["192.0.2.2:6443", "192.0.2.1:6443", "192.0.2.1:6443", "192.0.2.3:443"].map(|it| it.parse().unwrap());
    let mut bench = Bench { world: World::new(&gateways), ..Bench::default() };
    bench.put(SERVICES, "kubernetes", service(Value::Null));
    bench.settle();
    assert_eq!(
        [bench.sliced("kubernetes"), bench.listed("kubernetes")],
        [["192.0.2.1:6443 true", "192.0.2.2:6443 true", "192.0.2.3:443 true"]; 2]
    );
    bench.world.api.clear();
    bench.put(SERVICES, "kubernetes", json!({}));
    assert_eq!((bench.settle(), bench.objects.len()), (3, 1));
}

#[test]
fn a_load_balancer_without_a_class_has_the_ready_nodes_addresses() {
    let mut bench = Bench::default();
    for (name, class) in [("ours", None), ("theirs", Some("example.com/a"))] {
        bench.put(
            SERVICES,
            name,
            json!({"spec": {"type": "LoadBalancer", "loadBalancerClass": class, "ports": [{"port": 80}]}}),
        );
    }
    for (name, address, ready) in
        [("a", "192.0.2.1", true), ("b", "192.0.2.1", true), ("c", "192.0.2.3", true), ("c", "192.0.2.3", false)]
    {
        let addresses = json!([{"type": "Hostname", "address": name}, {"type": "InternalIP", "address": address}]);
        bench.put(NODES, name, json!({"status": {"addresses": addresses, "conditions": readiness(ready)}}));
        bench.settle();
    }
    let status = |name| &bench.get(SERVICES, name)["status"]["loadBalancer"];
    assert_eq!(
        [status("ours"), status("theirs")],
        [&json!({"ingress": [{"ip": "192.0.2.1", "ipMode": "VIP"}]}), &json!({})]
    );
}

fn any_change() -> impl Strategy<Value = (&'static str, String, Value)> {
    let tier = prop::sample::select(vec![Value::Null, json!("x"), json!("y")]);
    let labels = (prop::sample::select(vec!["a", "b"]), tier).prop_map(|(app, tier)| json!({"app": app, "tier": tier}));
    (0..10, 0..6usize, labels, 8080..8082u16, any::<bool>()).prop_map(|(action, index, labels, port, ready)| {
        match action {
            0..5 => (PODS, format!("p{index}"), pod(index, labels, port, ready)),
            5 => (PODS, format!("p{index}"), Value::Null),
            6 | 7 => (SERVICES, format!("s{}", index % 3), service(labels)),
            8 => (SERVICES, format!("s{}", index % 3), Value::Null),
            _ => (ENDPOINTS, format!("s{}", index % 3), Value::Null),
        }
    })
}

/// Found by reading every pod.
fn expected(bench: &Bench, service: &str) -> Vec<String> {
    let Some(selector) = bench.get(SERVICES, service)["spec"]["selector"].as_object() else { return Vec::new() };
    let selected =
        bench.all(PODS).filter(|pod| selector.iter().all(|(key, value)| pod["metadata"]["labels"][key] == *value));
    let show = |pod: &Value| {
        let (port, status) = (&pod["spec"]["containers"][0]["ports"][0]["containerPort"], &pod["status"]);
        format!("{}:{port} {}", text(&status["podIP"]), status["conditions"][0]["status"] == "True")
    };
    selected.map(show).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 48, ..ProptestConfig::default() })]

    #[test]
    fn whatever_happens_both_kinds_list_just_the_selected_pods(
        steps in prop::collection::vec(prop::collection::vec(any_change(), 1..5), 0..16),
    ) {
        let mut bench = Bench::default();
        for changes in steps {
            changes.into_iter().for_each(|(resource, name, patch)| bench.put(resource, &name, patch));
            bench.settle();
            for service in ["s0", "s1", "s2"] {
                let expected = expected(&bench, service);
                prop_assert_eq!([&bench.sliced(service), &bench.listed(service)], [&expected; 2]);
                let exists = !bench.get(SERVICES, service).is_null();
                prop_assert_eq!([!bench.slices(service).is_empty(), !bench.get(ENDPOINTS, service).is_null()], [exists; 2]);
            }
        }
    }

    #[test]
    fn endpoints_never_move_and_newcomers_cost_no_more_writes_than_they_fill(
        spans in prop::collection::vec((0..200usize, 0..350usize), 1..8),
    ) {
        let mut slices: Vec<Slice> = Vec::new();
        for (first, count) in spans {
            let endpoint = |index: usize| Endpoint { addresses: [index.to_string().into()].into(), ..Endpoint::default() };
            let wanted: Vec<_> = (first..first + count).map(endpoint).collect();
            let is_wanted = |it: &&Endpoint| (first..first + count).contains(&it.addresses[0].parse().unwrap());
            let groups = wanted::Groups::from([(Box::default(), wanted)]);
            let bins = pack(&groups, &slices.iter().collect::<Vec<_>>());

            let placed: Vec<_> = bins.iter().flat_map(|bin| &bin.endpoints).collect();
            prop_assert!(placed.len() == count && placed.iter().all(|it| is_wanted(it)));
            prop_assert_eq!(BTreeSet::from_iter(placed.iter().map(|it| &it.addresses)).len(), count);
            let (mut stayed, mut avoidable) = (0, bins.len() - slices.len());
            for (slice, bin) in slices.iter().zip(&bins) {
                let kept: Vec<_> = slice.endpoints.iter().filter(is_wanted).collect();
                prop_assert!(bin.endpoints.starts_with(&kept));
                stayed += kept.len();
                avoidable += usize::from(kept.len() == slice.endpoints.len() && !bin.is_held_by(slice));
            }
            prop_assert!(avoidable <= (count - stayed).div_ceil(MAX_ENDPOINTS));
            prop_assert!(bins.iter().all(|bin| bin.endpoints.len() <= MAX_ENDPOINTS));
            let full = bins.iter().filter(|bin| !bin.endpoints.is_empty());
            slices = full.map(|bin| Slice { endpoints: bin.endpoints.iter().copied().cloned().collect(), ..Slice::default() }).collect();
        }
    }
}
