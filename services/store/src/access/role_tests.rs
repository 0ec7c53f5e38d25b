use muster_objects::Reason;
use muster_objects::well_known::{CLUSTER_ROLE_BINDINGS, CLUSTER_ROLES, CONFIG_MAPS, ROLE_BINDINGS, ROLES, SECRETS};
use muster_proto::v1::{CreateTokenRequest, Owner, ReviewRequest, Target};
use serde_json::{Value, json};

use super::rule::{PolicyRule, Right};
use super::upkeep::Due;
use super::*;
use crate::testing::{Bench, create, delete, patch, pod_target};
use crate::tokens;

/// Does the upkeep, and gives the number of writes that it took.
fn settle(bench: &mut Bench) -> usize {
    let mut count = 0;
    for _ in 0..5 {
        let writes = Due::everything().plan(&bench.state, "authority", bench.now);
        if writes.is_empty() {
            return count;
        }
        count += writes.len();
        let writes = writes.into_iter().map(|write| (Identity::administrator(), write)).collect();
        bench.round(writes).into_iter().for_each(|result| drop(result.unwrap()));
    }
    panic!("the upkeep does not settle");
}

fn cluster() -> Bench {
    let mut bench = Bench::new();
    settle(&mut bench);
    bench.write(create(SERVICE_ACCOUNTS, &json!({"metadata": {"name": "robot"}}))).unwrap();
    bench
}

fn robot() -> Identity {
    Identity::account("default", "robot")
}

fn role(name: &str, rules: &[PolicyRule]) -> Value {
    json!({"metadata": {"name": name}, "rules": rules})
}

fn binding(kind: &str, role: &str) -> Value {
    let subjects = json!([{"kind": "ServiceAccount", "namespace": "default", "name": "robot"}]);
    json!({"metadata": {"name": format!("robot-{role}")}, "roleRef": {"kind": kind, "name": role}, "subjects": subjects})
}

fn grant(bench: &mut Bench, name: &str, rules: &[PolicyRule]) {
    bench.write(create(ROLES, &role(name, rules))).unwrap();
    bench.write(create(ROLE_BINDINGS, &binding("Role", name))).unwrap();
}

fn attempt(bench: &mut Bench, resource: &str, object: &Value) -> Result<(), Reason> {
    bench.round(vec![(robot(), create(resource, object))]).remove(0).map(drop).map_err(|error| error.reason)
}

/// The question is a verb, a resource with its subresource, and `namespace/name`.
fn may(bench: &Bench, user: &Identity, question: &str) -> bool {
    let [verb, resource, object] = Vec::from_iter(question.split(' '))[..] else { panic!("{question}") };
    let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
    let (namespace, name) = object.split_once('/').unwrap();
    Access { verb, resource, subresource, namespace, name, node: "" }.check(user, &bench.state).is_ok()
}

fn assert_rights(bench: &Bench, user: &Identity, allowed: &str, refused: &str) {
    for (questions, expected) in [(allowed, true), (refused, false)] {
        for question in questions.split_terminator(", ") {
            assert_eq!(may(bench, user, question), expected, "{question}");
        }
    }
}

fn pod(name: &str, mut spec: Value) -> Value {
    spec["containers"] = json!([{"name": "web", "image": "web", "envFrom": [{"configMapRef": {"name": "settings"}}]}]);
    json!({"metadata": {"name": name}, "spec": spec})
}

#[test]
fn a_role_reaches_just_what_it_names_until_it_is_unbound() {
    let mut bench = cluster();
    let named = PolicyRule { resource_names: vec!["one".into()], ..PolicyRule::new("*", "", "configmaps") };
    grant(&mut bench, "it", &[PolicyRule::new("get", "", "pods */scale"), named, PolicyRule::new("list", "apps", "*")]);
    let allowed = "get pods default/a, get replicationcontrollers/scale default/a, list configmaps default/one, \
                   list deployments.apps default/";
    let refused = "get pods other/a, get pods/log default/a, get replicationcontrollers default/a, \
                   list configmaps default/, get configmaps default/two, create configmaps default/one, \
                   list deployments.apps /, list pods default/";
    assert_rights(&bench, &robot(), allowed, refused);
    assert_rights(&bench, &Identity::account("other", "robot"), "", allowed);
    assert_rights(&bench, &robot().asking_to("patch"), "create configmaps default/one", "");
    bench.restart();
    assert_rights(&bench, &robot(), allowed, refused);
    bench.write(delete(&Target::new(ROLE_BINDINGS, "default", "robot-it"), None)).unwrap();
    assert_rights(&bench, &robot(), "", allowed);
}

#[test]
fn a_call_is_judged_by_the_request_that_it_serves() {
    let mut bench = cluster();
    grant(
        &mut bench,
        "it",
        &[PolicyRule::new("list delete", "", "pods"), PolicyRule::new("watch deletecollection", "", "events")],
    );
    assert_rights(&bench, &robot().asking_to("list"), "watch pods default/", "watch events default/");
    assert_rights(&bench, &robot(), "watch events default/", "watch pods default/, delete events default/a");
    let sweeping = robot().asking_to("deletecollection");
    assert_rights(
        &bench,
        &sweeping,
        "list events default/, delete events default/a",
        "list pods default/, delete pods default/a",
    );
}

#[test]
fn the_built_in_roles_nest_gather_others_and_are_not_rewritten() {
    let mut bench = cluster();
    assert_eq!(settle(&mut bench), 0);
    let steps = [
        (
            "view",
            "list pods default/, get namespaces /default, list poddisruptionbudgets.policy default/",
            "get secrets default/a, create pods default/, get namespaces /other, create pods/eviction default/a",
        ),
        (
            "edit",
            "get secrets default/a, patch deployments.apps/scale default/a, create pods/eviction default/a, \
             create poddisruptionbudgets.policy default/",
            &format!("create {ROLES} default/, create priorityclasses.scheduling.k8s.io /"),
        ),
        (
            "admin",
            &format!("create {ROLES} default/"),
            "create resourcequotas default/, get widgets.example.com default/a",
        ),
    ];
    for (name, allowed, refused) in steps {
        bench.write(create(ROLE_BINDINGS, &binding("ClusterRole", name))).unwrap();
        assert_rights(&bench, &robot(), allowed, refused);
    }
    let mut widgets = role("widgets", &[PolicyRule::new("get", "example.com", "widgets")]);
    widgets["metadata"]["labels"] = json!({"rbac.authorization.k8s.io/aggregate-to-view": "true"});
    bench.write(create(CLUSTER_ROLES, &widgets)).unwrap();
    // Now the three gather each other in a circle.
    let circle = json!({"metadata": {"labels": widgets["metadata"]["labels"]}});
    bench.write(patch(&Target::new(CLUSTER_ROLES, "", "admin"), &circle)).unwrap();
    settle(&mut bench);
    assert!(may(&bench, &robot(), "get widgets.example.com default/a"));
    bench.write(delete(&Target::new(CLUSTER_ROLES, "", "widgets"), None)).unwrap();
    settle(&mut bench);
    assert!(!may(&bench, &robot(), "get widgets.example.com default/a"));
}

#[test]
fn no_role_and_no_service_reaches_the_signing_key() {
    let mut bench = cluster();
    bench.write(create(CLUSTER_ROLE_BINDINGS, &binding("ClusterRole", "cluster-admin"))).unwrap();
    for user in [robot(), Service::Controllers.identity()] {
        assert_rights(&bench, &user, "list nodes /", "get signingkeys /tokens, watch signingkeys /");
    }
}

#[test]
fn nobody_grants_more_than_they_hold_without_leave() {
    let (mut bench, rbac) = (cluster(), "rbac.authorization.k8s.io");
    grant(
        &mut bench,
        "granter",
        &[PolicyRule::new("create patch", rbac, "roles rolebindings"), PolicyRule::new("get list", "", "pods")],
    );
    assert_eq!(attempt(&mut bench, ROLES, &role("held", &[PolicyRule::new("get", "", "pods")])), Ok(()));
    assert_eq!(attempt(&mut bench, ROLE_BINDINGS, &binding("Role", "held")), Ok(()));
    for rule in [("*", "", "pods"), ("get", "*", "pods"), ("get", "", "pods/log"), ("get", "", "*")] {
        let wider = role("wider", &[PolicyRule::new(rule.0, rule.1, rule.2)]);
        assert_eq!(attempt(&mut bench, ROLES, &wider), Err(Reason::Forbidden), "{rule:?}");
    }
    let widening =
        patch(&Target::new(ROLES, "default", "held"), &json!({"rules": [PolicyRule::new("get", "", "nodes")]}));
    assert!(bench.round(vec![(robot(), widening.clone())])[0].is_err());
    assert_eq!(attempt(&mut bench, ROLE_BINDINGS, &binding("ClusterRole", "view")), Err(Reason::Forbidden));
    assert_eq!(attempt(&mut bench, ROLE_BINDINGS, &binding("Role", "made-later")), Err(Reason::NotFound));

    let bind = PolicyRule { resource_names: vec!["view".into()], ..PolicyRule::new("bind", rbac, "clusterroles") };
    grant(&mut bench, "trusted", &[bind, PolicyRule::new("escalate", rbac, "roles")]);
    assert_eq!(attempt(&mut bench, ROLE_BINDINGS, &binding("ClusterRole", "view")), Ok(()));
    assert_eq!(attempt(&mut bench, ROLE_BINDINGS, &binding("ClusterRole", "edit")), Err(Reason::Forbidden));
    assert!(bench.round(vec![(robot(), widening)])[0].is_ok());
}

#[test]
fn a_rule_that_covers_another_allows_all_that_it_does() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut rule = || {
        let mut some = |words: &[&str]| Vec::from_iter((0..2).map(|_| random.choice(words).unwrap().to_string()));
        let (verbs, api_groups) = (some(&["get", "list", "*"]), some(&["", "apps", "*"]));
        let (resources, names) = (some(&["pods", "pods/log", "*/log", "nodes", "*"]), some(&["a", "b", "*"]));
        let resource_names = if random.bool() { names } else { Vec::new() };
        PolicyRule { verbs, api_groups, resources, resource_names, urls: Vec::new() }
    };
    let every = PolicyRule {
        resource_names: vec!["".into(), "a".into(), "c".into()],
        ..PolicyRule::new("get list patch", "", "pods pods/log nodes/log nodes.apps jobs.batch")
    };
    let mut covered = 0;
    for (held, wanted) in std::iter::repeat_with(|| (rule(), rule())).take(2000) {
        if wanted.rights().all(|right| held.grants(right)) {
            covered += 1;
            for right in every.rights() {
                let Right::Resource { verb, plural, subresource, name: Some(name), .. } = right else { panic!() };
                let access = Access { verb, resource: plural, subresource, name, ..Access::default() };
                assert!(held.allows(&access) || !wanted.allows(&access), "{held:?} {wanted:?} {right}");
            }
        }
    }
    assert!(covered > 50);
}

#[test]
fn a_pod_gets_its_account_and_token_unless_it_declines() {
    let mut bench = Bench::new();
    let spec = bench.write(create(PODS, &pod("early", json!({})))).unwrap()["spec"].take();
    assert_eq!(spec["serviceAccountName"], "default");
    assert!(spec["volumes"][0]["projected"]["sources"][0]["serviceAccountToken"].is_object());
    assert_eq!(spec["containers"][0]["volumeMounts"][0]["name"], spec["volumes"][0]["name"]);
    let copy = bench.write(create(PODS, &json!({"metadata": {"name": "copy"}, "spec": spec}))).unwrap();
    assert_eq!(copy["spec"], spec);

    let quiet = pod("quiet", json!({"serviceAccount": "robot"}));
    assert_eq!(bench.write(create(PODS, &quiet)).unwrap_err().reason, Reason::Forbidden);
    let pull = json!([{"name": "registry"}]);
    let account =
        json!({"metadata": {"name": "robot"}, "automountServiceAccountToken": false, "imagePullSecrets": pull});
    bench.write(create(SERVICE_ACCOUNTS, &account)).unwrap();
    let spec = &bench.write(create(PODS, &quiet)).unwrap()["spec"];
    assert!(spec["volumes"].is_null() && spec["imagePullSecrets"] == pull, "{spec}");
}

fn request(account: &str, pod: Option<&str>) -> CreateTokenRequest {
    let bound_to = pod.map(|name| Owner { resource: PODS.into(), name: name.into(), uid: String::new() });
    CreateTokenRequest { namespace: "default".into(), service_account: account.into(), bound_to, ..Default::default() }
}

#[test]
fn a_kubelet_gets_what_its_own_pods_name() {
    let mut bench = cluster();
    let volumes = json!([{"name": "a", "secret": {"secretName": "keys"}}, {"name": "b", "persistentVolumeClaim": {"claimName": "data"}}]);
    bench
        .write(create(PODS, &pod("web", json!({"nodeName": "a", "serviceAccountName": "robot", "volumes": volumes}))))
        .unwrap();
    let named = "get secrets default/keys, watch configmaps default/settings, get configmaps default/kube-root-ca.crt, \
                 get persistentvolumeclaims default/data";
    let others = "get secrets default/settings, get secrets other/keys, watch secrets default/, watch secrets /keys, \
                  patch secrets default/keys, watch persistentvolumes /data";
    assert_rights(&bench, &Identity::node("a"), named, others);
    assert_rights(&bench, &Identity::node("b"), "watch services /", named);
    let gets = |node, account, pod| {
        tokens::issue(&bench.state, &Identity::node(node), request(account, pod), bench.now).is_ok()
    };
    assert!(gets("a", "robot", Some("web")));
    assert!(!gets("b", "robot", Some("web")) && !gets("a", "default", Some("web")) && !gets("a", "robot", None));
}

#[test]
fn a_kubelet_follows_the_volumes_whose_folders_it_keeps() {
    let mut bench = cluster();
    let terms = json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["a"]}]}]);
    let spec = json!({
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "csi": {"driver": muster_objects::storage::LOCAL_PATH_PROVISIONER, "volumeHandle": "kept"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
    });
    bench.write(create("persistentvolumes", &json!({"metadata": {"name": "kept"}, "spec": spec}))).unwrap();
    let own = "get persistentvolumes /kept, watch persistentvolumes /kept";
    assert_rights(&bench, &Identity::node("a"), own, "watch persistentvolumes /, delete persistentvolumes /kept");
    assert_rights(&bench, &Identity::node("b"), "get persistentvolumes /gone", own);
}

#[test]
fn a_token_is_good_for_its_time_its_audience_and_its_objects() {
    let mut bench = cluster();
    bench.write(create(PODS, &pod("web", json!({"serviceAccountName": "robot"})))).unwrap();
    let issue = |bench: &Bench, request| tokens::issue(&bench.state, &bench.caller, request, bench.now).unwrap().token;
    let holder = |bench: &Bench, token: &str, audiences: &[String]| {
        tokens::authenticate(&bench.state, token, audiences, bench.now).ok().map(|(user, _)| Identity::from(user))
    };
    let [plain, bound] = [None, Some("web")].map(|pod| issue(&bench, request("robot", pod)));
    let vault = ["vault".to_owned()];
    let foreign = issue(&bench, CreateTokenRequest { audiences: vault.to_vec(), ..request("robot", None) });
    assert_eq!([holder(&bench, &bound, &[]), holder(&bench, &foreign, &vault)], [Some(robot()), Some(robot())]);
    assert_eq!([holder(&bench, &foreign, &[]), holder(&bench, &plain, &vault)], [None, None]);
    let spliced = format!("{}.{}", plain.rsplit_once('.').unwrap().0, bound.rsplit_once('.').unwrap().1);
    for token in [&spliced, &issue(&cluster(), request("robot", None)), "", "..", "a.b.c"] {
        assert_eq!(holder(&bench, token, &[]), None);
    }

    bench.write(delete(&pod_target("web"), Some(0))).unwrap();
    assert_eq!([holder(&bench, &bound, &[]), holder(&bench, &plain, &[])], [None, Some(robot())]);
    bench.now += jiff::SignedDuration::from_hours(1);
    assert_eq!(holder(&bench, &plain, &[]), None);
    let fresh = issue(&bench, request("robot", None));
    bench.write(delete(&Target::new(SERVICE_ACCOUNTS, "default", "robot"), None)).unwrap();
    bench.write(create(SERVICE_ACCOUNTS, &json!({"metadata": {"name": "robot"}}))).unwrap();
    assert_eq!(holder(&bench, &fresh, &[]), None);
}

#[test]
fn each_namespace_keeps_its_account_and_its_authority() {
    let mut bench = cluster();
    let authority = Target::new(CONFIG_MAPS, "other", upkeep::ROOT_CA);
    bench.write(patch(&authority, &json!({"data": {"ca.crt": "another"}}))).unwrap();
    bench.write(delete(&Target::new(SERVICE_ACCOUNTS, "other", "default"), None)).unwrap();
    assert_eq!(settle(&mut bench), 2);
    assert_eq!(bench.get(&authority).unwrap()["data"]["ca.crt"], "authority");
    bench.write(delete(&Target::new(NAMESPACES, "", "other"), None)).unwrap();
    bench.write(delete(&authority, None)).unwrap();
    assert_eq!(settle(&mut bench), 0);
}

#[test]
fn reviews_answer_for_oneself_and_with_leave_for_others() {
    let mut bench = cluster();
    grant(&mut bench, "it", &[PolicyRule::new("get", "", "pods")]);
    let ask = |caller: &Identity, plural: &str, spec: Value| {
        let (resource, json) = (format!("{plural}.authorization.k8s.io"), json!({"spec": spec}).to_string().into());
        let request = ReviewRequest { resource, namespace: "default".into(), json };
        review::answer(&bench.state, caller, &request, bench.now)
            .map(|mut it| it["status"].take())
            .map_err(|it| it.reason)
    };
    let about = |resource: &str, namespace: &str| json!({"user": robot().user(), "resourceAttributes": {"verb": "get", "resource": resource, "namespace": namespace}});
    let verdict = |allowed| Ok(json!({"allowed": allowed}));
    assert_eq!(ask(&robot(), "selfsubjectaccessreviews", about(PODS, "default")), verdict(true));
    assert_eq!(ask(&robot(), "selfsubjectaccessreviews", about(SECRETS, "default")), verdict(false));
    assert_eq!(ask(&robot(), "subjectaccessreviews", about(PODS, "default")), Err(Reason::Forbidden));
    assert_eq!(ask(&bench.caller, "subjectaccessreviews", about(PODS, "other")), verdict(false));
    assert_eq!(ask(&bench.caller, "localsubjectaccessreviews", about(PODS, "default")), verdict(true));
    assert_eq!(ask(&bench.caller, "localsubjectaccessreviews", about(PODS, "other")), Err(Reason::Invalid));
    for (path, allowed) in [("/apis/apps", true), ("/metrics", false)] {
        let spec = json!({"nonResourceAttributes": {"verb": "get", "path": path}});
        assert_eq!(ask(&robot(), "selfsubjectaccessreviews", spec), verdict(allowed));
    }
    let rules = ask(&robot(), "selfsubjectrulesreviews", json!({"namespace": "default"})).unwrap();
    assert_eq!(rules["resourceRules"][0]["resources"], json!(["pods"]));
}
