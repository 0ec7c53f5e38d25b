//! The roles and bindings that every cluster has.

use muster_rpc::identity::{ADMINISTRATORS, AUTHENTICATED};
use serde_json::{Value, json};

use super::rule::PolicyRule;

const READ: &str = "get list watch";
const WRITE: &str = "create delete deletecollection patch update";
const RBAC: &str = "rbac.authorization.k8s.io";
/// Set to "false" on a built-in object to keep one's changes to it.
pub const AUTO_UPDATE: &str = "rbac.authorization.kubernetes.io/autoupdate";

/// By group: what `view` reads and `edit` also writes, and what both only read.
const WORKLOADS: &[(&str, &str, &str)] = &[
    (
        "",
        "configmaps events persistentvolumeclaims pods replicationcontrollers replicationcontrollers/scale \
         serviceaccounts services",
        "bindings endpoints limitranges namespaces namespaces/status persistentvolumeclaims/status pods/log \
         pods/status replicationcontrollers/status resourcequotas resourcequotas/status services/status",
    ),
    (
        "apps",
        "daemonsets deployments deployments/scale replicasets replicasets/scale statefulsets statefulsets/scale",
        "controllerrevisions daemonsets/status deployments/status replicasets/status statefulsets/status",
    ),
    ("metrics.k8s.io", "", "nodes pods"),
    ("autoscaling", "horizontalpodautoscalers", "horizontalpodautoscalers/status"),
    ("batch", "cronjobs jobs", "cronjobs/status jobs/status"),
    ("discovery.k8s.io", "", "endpointslices"),
    ("networking.k8s.io", "ingresses networkpolicies", "ingresses/status"),
    ("policy", "poddisruptionbudgets", "poddisruptionbudgets/status"),
];

fn aggregate_to(role: &str) -> String {
    format!("{RBAC}/aggregate-to-{role}")
}

fn object(name: &str, part_of: Option<&str>, mut body: Value) -> Value {
    let mut labels = json!({"kubernetes.io/bootstrapping": "rbac-defaults"});
    if let Some(role) = part_of {
        labels[aggregate_to(role)] = "true".into();
    }
    body["metadata"] = json!({"name": name, "labels": labels, "annotations": {AUTO_UPDATE: "true"}});
    body
}

pub fn everything() -> [PolicyRule; 2] {
    [PolicyRule::new("*", "*", "*"), PolicyRule::for_urls("*", "*")]
}

pub fn cluster_roles() -> Vec<Value> {
    let all = format!("{READ} {WRITE}");
    let view = WORKLOADS.iter().map(|(group, edited, read)| PolicyRule::new(READ, group, &format!("{edited} {read}")));
    let edited = WORKLOADS.iter().filter(|(_, edited, _)| !edited.is_empty());
    let edit = edited.map(|(group, edited, _)| PolicyRule::new(WRITE, group, edited)).chain([
        PolicyRule::new(&all, "", "pods/attach pods/exec pods/portforward pods/proxy secrets services/proxy"),
        PolicyRule::new("create", "", "pods/eviction serviceaccounts/token"),
        PolicyRule::new("impersonate", "", "serviceaccounts"),
        PolicyRule::new(&all, "coordination.k8s.io", "leases"),
    ]);
    let review = |group: &str, resources| PolicyRule::new("create", &format!("{group}.k8s.io"), resources);
    let admin =
        [PolicyRule::new(&all, RBAC, "rolebindings roles"), review("authorization", "localsubjectaccessreviews")];
    let basic = [
        review("authorization", "selfsubjectaccessreviews selfsubjectrulesreviews"),
        review("authentication", "selfsubjectreviews"),
    ];
    let delegated = [review("authentication", "tokenreviews"), review("authorization", "subjectaccessreviews")];
    let discovery = "/api /api/* /apis /apis/* /healthz /livez /openapi /openapi/* /readyz /version /version/";

    let plain = |name, part_of, rules: &[PolicyRule]| object(name, part_of, json!({"rules": rules}));
    let aggregated = |name, part_of| {
        let selectors = json!([{"matchLabels": {aggregate_to(name): "true"}}]);
        object(name, part_of, json!({"aggregationRule": {"clusterRoleSelectors": selectors}}))
    };
    vec![
        plain("cluster-admin", None, &everything()),
        plain("system:aggregate-to-admin", Some("admin"), &admin),
        plain("system:aggregate-to-edit", Some("edit"), &Vec::from_iter(edit)),
        plain("system:aggregate-to-view", Some("view"), &Vec::from_iter(view)),
        plain("system:auth-delegator", None, &delegated),
        plain("system:basic-user", None, &basic),
        plain("system:discovery", None, &[PolicyRule::for_urls("get", discovery)]),
        aggregated("admin", None),
        aggregated("edit", Some("admin")),
        aggregated("view", Some("edit")),
    ]
}

pub fn cluster_role_bindings() -> [Value; 3] {
    let bound =
        [("cluster-admin", ADMINISTRATORS), ("system:basic-user", AUTHENTICATED), ("system:discovery", AUTHENTICATED)];
    bound.map(|(role, group)| {
        let subjects = json!([{"apiGroup": RBAC, "kind": "Group", "name": group}]);
        object(role, None, json!({"roleRef": {"kind": "ClusterRole", "name": role}, "subjects": subjects}))
    })
}
