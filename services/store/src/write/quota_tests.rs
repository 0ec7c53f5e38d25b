use std::collections::BTreeMap;

use muster_control::writes::set_status;
use muster_objects::Quantity;
use muster_objects::well_known::{
    LIMIT_RANGES, NODE_LOST_CONDITION, PERSISTENT_VOLUME_CLAIMS, PODS, PRIORITY_CLASSES, SERVICES, SLOT_ANNOTATION,
};
use muster_proto::v1::{CreateRequest, Target};
use muster_rpc::Service;
use muster_testkit::objects::pod;
use serde_json::json;

use super::*;
use crate::record::{items, text};
use crate::testing::*;

fn cap() -> Target {
    Target::new(RESOURCE_QUOTAS, "default", "cap")
}

fn quota(spec: Value) -> Write {
    create(RESOURCE_QUOTAS, &json!({"metadata": {"name": "cap"}, "spec": spec}))
}

fn pod_with(name: &str, resources: Value) -> Value {
    let mut pod = pod(name);
    pod["spec"]["containers"][0]["name"] = "main".into();
    pod["spec"]["containers"][0]["resources"] = resources;
    pod["spec"]["nodeName"] = "node-1".into();
    pod
}

fn asking(name: &str, cpu: &str) -> Value {
    pod_with(name, json!({"requests": {"cpu": cpu}}))
}

fn used(bench: &Bench) -> Value {
    bench.get(&cap()).unwrap()["status"]["used"].clone()
}

fn refusal(bench: &mut Bench, write: Write) -> String {
    let refusal = bench.write(write).unwrap_err();
    assert_eq!(refusal.reason, Reason::Forbidden, "{}", refusal.message);
    refusal.message.split_once(" is forbidden: ").unwrap().1.to_owned()
}

fn pod_status(name: &str, fields: Value) -> Write {
    set_status(pod_target(name), Preconditions::default(), &fields, &[])
}

fn lost(name: &str, status: &str) -> Write {
    pod_status(name, json!({"conditions": [{"type": NODE_LOST_CONDITION, "status": status}]}))
}

#[test]
fn a_quota_counts_what_is_there_and_says_why_it_refuses() {
    let mut bench = Bench::new();
    bench.write(create(PODS, &asking("a", "600m"))).unwrap();
    let hard = json!({"pods": "5", "requests.cpu": "1", "resourcequotas": "1"});
    let created = bench.write(quota(json!({"hard": hard}))).unwrap();
    let usage = json!({"pods": "1", "requests.cpu": "600m", "resourcequotas": "1"});
    assert_eq!(created["status"], json!({"hard": hard, "used": usage}));
    assert_eq!(
        refusal(&mut bench, create(PODS, &asking("b", "500m"))),
        "exceeded quota: cap, requested: requests.cpu=500m, used: requests.cpu=600m, limited: requests.cpu=1"
    );
    assert_eq!(
        refusal(&mut bench, create(PODS, &pod_with("b", json!({})))),
        "failed quota: cap: must specify requests.cpu for: main"
    );
    let (json, options) =
        (asking("b", "400m").to_string().into(), WriteOptions { dry_run: true, ..Default::default() });
    let dry_run = CreateRequest { resource: PODS.into(), namespace: "default".into(), json, options: Some(options) };
    bench.write(Operation::Create(dry_run).into()).unwrap();
    assert_eq!(bench.write(create(PODS, &asking("a", "1m"))).unwrap_err().reason, Reason::AlreadyExists);
    assert_eq!(used(&bench), usage);
    bench.write(create(PODS, &asking("b", "400m"))).unwrap();
    assert_eq!(used(&bench)["requests.cpu"], "1");
}

#[test]
fn over_a_lowered_quota_only_growth_is_refused() {
    let (mut bench, web) = (Bench::new(), Target::new(SERVICES, "default", "web"));
    let spec = json!({"ports": [{"name": "a", "port": 1}, {"name": "b", "port": 2}]});
    bench.write(create(SERVICES, &json!({"metadata": {"name": "web"}, "spec": spec}))).unwrap();
    let hard = json!({"services": "0", "services.nodeports": "2", "services.loadbalancers": "0"});
    bench.write(quota(json!({"hard": hard}))).unwrap();
    let retype = |to: &str| patch(&web, &json!({"spec": {"type": to}}));
    assert!(refusal(&mut bench, retype("LoadBalancer")).ends_with("limited: services.loadbalancers=0"));
    bench.write(retype("NodePort")).unwrap();
    assert_eq!(used(&bench), json!({"services": "1", "services.nodeports": "2", "services.loadbalancers": "0"}));
    bench.write(create(SERVICES, &json!({"metadata": {"name": "kubernetes"}, "spec": spec}))).unwrap();
}

#[test]
fn a_priority_scope_counts_pods_that_get_their_class_by_default() {
    let mut bench = Bench::new();
    let scope = json!({"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": ["usual"]}]});
    bench.write(quota(json!({"hard": {"pods": "1"}, "scopeSelector": scope}))).unwrap();
    bench.write(create(PODS, &pod("classless"))).unwrap();
    bench.write(create(PRIORITY_CLASSES, &json!({"metadata": {"name": "usual"}, "globalDefault": true}))).unwrap();
    bench.write(create(PODS, &pod("first"))).unwrap();
    assert_eq!(used(&bench), json!({"pods": "1"}));
    assert!(refusal(&mut bench, create(PODS, &pod("second"))).starts_with("exceeded quota"));
}

#[test]
fn claims_keep_to_a_limit_range_and_to_the_quota_of_their_class() {
    const FAST: &str = "fast.storageclass.storage.k8s.io/requests.storage";
    let mut bench = Bench::new();
    let limits = json!([{"type": "PersistentVolumeClaim", "max": {"storage": "4Gi"}}]);
    bench.write(create(LIMIT_RANGES, &json!({"metadata": {"name": "sizes"}, "spec": {"limits": limits}}))).unwrap();
    bench.write(quota(json!({"hard": {"requests.storage": "8Gi", FAST: "3Gi"}}))).unwrap();
    let claim = |name, class, size| {
        let resources = json!({"requests": {"storage": size}});
        let spec = json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": resources});
        create(PERSISTENT_VOLUME_CLAIMS, &json!({"metadata": {"name": name}, "spec": spec}))
    };
    bench.write(claim("a", "fast", "2Gi")).unwrap();
    bench.write(claim("b", "slow", "4Gi")).unwrap();
    for (class, size, why) in
        [("slow", "5Gi", "maximum storage"), ("slow", "3Gi", "requests.storage=8Gi"), ("fast", "2Gi", FAST)]
    {
        assert!(refusal(&mut bench, claim("c", class, size)).contains(why), "{class} {size}");
    }
    assert_eq!(used(&bench), json!({"requests.storage": "6Gi", FAST: "2Gi"}));
}

#[test]
fn a_spare_fits_a_full_quota_and_an_evicted_pod_makes_room() {
    let mut bench = Bench::new();
    bench.write(quota(json!({"hard": {"count/pods": "1", "cpu": "1"}}))).unwrap();
    let mut spare = asking("spare", "1");
    let original = bench.write(create(PODS, &asking("a", "1"))).unwrap();
    spare["metadata"]["annotations"] = json!({SLOT_ANNOTATION: original["metadata"]["uid"]});
    assert!(refusal(&mut bench, create(PODS, &spare)).starts_with("exceeded quota"));
    bench.caller = Service::ReplicationController.identity();
    bench.write(create(PODS, &spare)).unwrap();
    bench.caller = Identity::administrator();
    for write in [lost("a", "True"), delete(&pod_target("a"), Some(30))] {
        bench.write(write).unwrap();
        assert_eq!(used(&bench), json!({"count/pods": "1", "cpu": "1"}));
    }
    bench.write(delete(&pod_target("spare"), Some(0))).unwrap();
    assert_eq!(used(&bench), json!({"count/pods": "0", "cpu": "0"}));
}

#[test]
fn a_limit_range_fills_in_before_quota_counts_and_bounds_containers_and_pods() {
    let mut bench = Bench::new();
    let limits = json!([
        {"type": "Container", "default": {"cpu": "500m"}, "defaultRequest": {"cpu": "200m"}, "min": {"cpu": "100m"},
         "max": {"cpu": "1"}, "maxLimitRequestRatio": {"cpu": "4"}},
        {"type": "Pod", "max": {"cpu": "900m"}},
    ]);
    bench.write(create(LIMIT_RANGES, &json!({"metadata": {"name": "a"}, "spec": {"limits": limits}}))).unwrap();
    bench.write(quota(json!({"hard": {"cpu": "9", "limits.cpu": "9"}}))).unwrap();
    let filled = bench.write(create(PODS, &pod_with("a", json!({})))).unwrap();
    assert_eq!(
        filled["metadata"]["annotations"]["kubernetes.io/limit-ranger"],
        "LimitRanger plugin set: cpu request for container main; cpu limit for container main"
    );
    bench.write(create(PODS, &pod_with("b", json!({"limits": {"cpu": "700m"}})))).unwrap();
    assert_eq!(used(&bench), json!({"cpu": "900m", "limits.cpu": "1200m"}));
    for (request, limit, why) in [
        ("50m", "100m", "minimum cpu usage per Container is 100m, but request is 50m"),
        ("1", "1", "maximum cpu usage per Pod is 900m, but limit is 1"),
        ("100m", "450m", "cpu max limit to request ratio per Container is 4, but provided ratio is 4.500000"),
        (
            "1",
            "2",
            "[maximum cpu usage per Container is 1, but limit is 2, maximum cpu usage per Pod is 900m, but limit is 2]",
        ),
    ] {
        let pod = pod_with("c", json!({"requests": {"cpu": request}, "limits": {"cpu": limit}}));
        assert_eq!(refusal(&mut bench, create(PODS, &pod)), why);
    }
}

/// Pods and thousandths of CPU, worked out from the objects with none of the code under test.
fn recount(bench: &Bench, only_terminating: bool) -> [i64; 2] {
    let mut slots = BTreeMap::<String, i64>::new();
    for record in bench.state.select(&pods("default", "", ""), None) {
        let pod = record.parse().unwrap();
        let is_lost = items(&pod["status"]["conditions"]).iter().any(|it| it["status"] == "True");
        let is_in_scope = !only_terminating || !pod["spec"]["activeDeadlineSeconds"].is_null();
        if is_in_scope && pod["status"]["phase"] != "Failed" && !(is_lost && record.is_deleting) {
            let slot = pod["metadata"]["annotations"][SLOT_ANNOTATION].as_str().unwrap_or(&record.uid);
            let most = slots.entry(slot.into()).or_default();
            *most = amount(&pod["spec"]["containers"][0]["resources"]["requests"]["cpu"]).max(*most);
        }
    }
    [slots.len() as i64 * 1000, slots.values().sum()]
}

fn amount(quantity: &Value) -> i64 {
    text(quantity).parse::<Quantity>().unwrap().millis()
}

fn random_pod_write(bench: &Bench, random: &mut fastrand::Rng) -> (Identity, Write) {
    let name = random.u8(0..8).to_string();
    let mut pod = asking(&name, &format!("{}m", random.u32(1..6) * 100));
    let write = match random.u8(0..12) {
        0..3 => create(PODS, &pod),
        3..5 => {
            let covered = bench.get(&pod_target(&random.u8(0..8).to_string())).unwrap_or_default();
            let (metadata, slot) = (&covered["metadata"], &covered["metadata"]["annotations"][SLOT_ANNOTATION]);
            pod["metadata"]["annotations"] =
                json!({SLOT_ANNOTATION: slot.as_str().or(metadata["uid"].as_str()).unwrap_or("gone")});
            return (Service::ReplicationController.identity(), create(PODS, &pod));
        }
        5..7 => delete(&pod_target(&name), Some(random.i64(0..2))),
        7..9 => lost(&name, if random.bool() { "True" } else { "False" }),
        9 => pod_status(&name, json!({"phase": if random.bool() { "Failed" } else { "Running" }})),
        10 => patch(&pod_target(&name), &json!({"spec": {"activeDeadlineSeconds": 9}})),
        _ => {
            pod["metadata"]["namespace"] = "other".into();
            create(PODS, &pod)
        }
    };
    (Identity::administrator(), write)
}

fn random_quota_write(random: &mut fastrand::Rng) -> (Identity, Write) {
    let scope = json!({"matchExpressions": [{"scopeName": "Terminating", "operator": "Exists"}]});
    let hard = json!({"pods": random.u8(1..5).to_string(), "cpu": format!("{}m", random.u32(3..15) * 100)});
    let spec = json!({"hard": hard, "scopeSelector": (random.u8(0..4) == 0).then_some(scope)});
    let write = match random.u8(0..6) {
        0 => delete(&cap(), None),
        1..4 => quota(spec),
        _ => patch(&cap(), &json!({"spec": spec})),
    };
    (Identity::administrator(), write)
}

#[test]
fn usage_equals_a_recount_and_never_grows_past_the_limit() {
    let mut refusals = 0;
    for seed in 0..24 {
        let (mut bench, mut random) = (Bench::new(), fastrand::Rng::with_seed(seed));
        for round in 0..20 {
            let mut writes = Vec::from_iter((0..random.usize(1..8)).map(|_| random_pod_write(&bench, &mut random)));
            let keeps_quota = round > 0 && random.u8(0..4) > 0;
            if !keeps_quota {
                writes.insert(random.usize(..=writes.len()), random_quota_write(&mut random));
            }
            if random.u8(0..10) == 0 {
                bench.restart();
            }
            let before = [false, true].map(|scoped| recount(&bench, scoped));
            let is_exceeded = |error: &ApiError| error.message.contains("exceeded quota");
            refusals += bench.round(writes).iter().filter(|it| it.as_ref().is_err_and(is_exceeded)).count();
            let Some(quota) = bench.get(&cap()) else { continue };
            let scoped = !quota["spec"]["scopeSelector"].is_null();
            let [hard, used] =
                ["hard", "used"].map(|list| ["pods", "cpu"].map(|name| amount(&quota["status"][list][name])));
            assert_eq!(
                (used, &quota["status"]["hard"]),
                (recount(&bench, scoped), &quota["spec"]["hard"]),
                "seed {seed}"
            );
            for index in (0..2).filter(|_| keeps_quota) {
                assert!(used[index] <= hard[index].max(before[usize::from(scoped)][index]), "seed {seed}");
            }
        }
    }
    assert!(refusals > 50, "only {refusals} writes met a full quota");
}
