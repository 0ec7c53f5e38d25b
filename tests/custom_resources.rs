//! Custom resources in a whole cluster.

#![cfg(test)]

mod support;

use http::Method;
use muster_objects::Reason;
use muster_testkit::objects::condition;
use muster_testkit::{Cluster, until};
use serde_json::{Value, json};

const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
const WIDGETS: &str = "/apis/example.com/v1/namespaces/default/widgets";

fn definition(plural: &str, kind: &str, scope: &str) -> Value {
    let version = |name: &str| {
        let spec =
            json!({"type": "object", "properties": {"size": {"type": "integer", "description": "How large it is."}}});
        let status = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let ready = r#".status.conditions[?(@.type=="Ready")].status"#;
        json!({
            "name": name, "served": true, "storage": name == "v1",
            "schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec, "status": status}}},
            "subresources": {"scale": {"specReplicasPath": ".spec.size", "statusReplicasPath": ".status.size"}},
            "additionalPrinterColumns": [{"name": "Ready", "type": "string", "jsonPath": ready}],
        })
    };
    let names = json!({"plural": plural, "kind": kind});
    let spec =
        json!({"group": "example.com", "scope": scope, "names": names, "versions": (["v1beta1", "v1"].map(version))});
    json!({"metadata": {"name": format!("{plural}.example.com")}, "spec": spec})
}

fn named(name: &str) -> Value {
    json!({"metadata": {"name": name}})
}

fn owned_by(name: &str, owner: &Value) -> Value {
    let Value::Object(mut reference) = owner["metadata"].clone() else { panic!("{owner}") };
    reference.retain(|field, _| field == "name" || field == "uid");
    reference.extend(["apiVersion", "kind"].map(|field| (field.to_owned(), owner[field].clone())));
    json!({"metadata": {"name": name, "ownerReferences": [reference]}})
}

async fn until_gone(cluster: &Cluster, path: &str) {
    let read = async || cluster.call(Method::GET, path, None).await;
    until(path, read, |answer| answer.as_ref().is_err_and(|error| error.reason == Reason::NotFound)).await.unwrap_err();
}

#[tokio::test]
async fn a_custom_kind_is_served_at_once_survives_a_restart_and_is_collected() {
    let cluster = support::cluster().start().await;
    cluster.create(DEFINITIONS, &definition("widgets", "Widget", "Namespaced")).await;
    let old = "/apis/example.com/v1beta1/namespaces/default/widgets";
    let widget = cluster.create(old, &named("a")).await;
    assert_eq!(widget["apiVersion"], "example.com/v1beta1");
    assert_eq!(cluster.get("/apis/example.com").await["preferredVersion"]["version"], "v1");
    let schemas = &cluster.get("/openapi/v3/apis/example.com/v1").await["components"]["schemas"];
    assert_eq!(schemas["com.example.v1.Widget"]["properties"]["spec"]["type"], "object");

    // Its keys sort before those of the definitions.
    cluster.create(DEFINITIONS, &definition("areas", "Area", "Cluster")).await;
    let area = cluster.create("/apis/example.com/v1/areas", &named("a")).await;
    cluster.create(WIDGETS, &owned_by("b", &area)).await;
    cluster.create("configmaps", &owned_by("of-widget", &widget)).await;
    cluster.kill("store").await;
    assert_eq!(cluster.items("/apis/example.com/v1/areas").await, [area]);
    assert_eq!(cluster.items(old).await[0], widget);

    cluster.delete("/apis/example.com/v1/areas/a").await;
    until_gone(&cluster, &format!("{WIDGETS}/b")).await;
    cluster.create("/api/v1/namespaces", &named("brief")).await;
    cluster.create("/apis/example.com/v1/namespaces/brief/widgets", &named("c")).await;
    cluster.delete("/api/v1/namespaces/brief").await;
    until_gone(&cluster, "/api/v1/namespaces/brief").await;

    let rival = cluster.create(DEFINITIONS, &definition("gadgets", "Widget", "Namespaced")).await;
    assert_eq!(condition(&rival, "Established")["status"], "False");
    cluster.delete(&format!("{DEFINITIONS}/widgets.example.com")).await;
    until_gone(&cluster, WIDGETS).await;
    until_gone(&cluster, "configmaps/of-widget").await;
    let is_established = |rival: &Value| condition(rival, "Established")["status"] == "True";
    cluster.once(&format!("{DEFINITIONS}/gadgets.example.com"), "the freed names", is_established).await;
}

#[tokio::test]
#[ignore = "needs kubectl"]
async fn kubectl_applies_prints_scales_and_explains_a_custom_kind() {
    let cluster = support::cluster().start().await;
    let kubectl = |words: &str| {
        let mut command = std::process::Command::new("kubectl");
        command.current_dir(cluster.dir()).args(["--kubeconfig=kubeconfig", "--cache-dir=kubectl-cache"]);
        let output = command.args(words.split(' ')).output().unwrap();
        assert!(output.status.success(), "{words}: {}", String::from_utf8_lossy(&output.stderr));
        Vec::from_iter(String::from_utf8(output.stdout).unwrap().split_whitespace()).join(" ")
    };
    let mut widgets = definition("widgets", "Widget", "Namespaced");
    widgets["spec"]["names"]["shortNames"] = json!(["wd"]);
    cluster.create(DEFINITIONS, &widgets).await;
    for (size, flags) in [(1, "--server-side"), (2, "--validate=strict"), (3, "--server-side --force-conflicts")] {
        let widget = json!({
            "apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "a"}, "spec": {"size": size},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        std::fs::write(cluster.dir().join("widget.json"), widget.to_string()).unwrap();
        assert_eq!(kubectl(&format!("apply -f widget.json {flags} -o jsonpath={{.spec.size}}")), size.to_string());
    }
    assert_eq!(kubectl("get wd"), "NAME READY a True");
    kubectl("scale widget a --replicas=5");
    assert_eq!(
        kubectl("get widgets.v1beta1.example.com a -o jsonpath={.apiVersion},{.spec.size}"),
        "example.com/v1beta1,5"
    );
    assert!(kubectl("explain widget.spec.size").contains("How large it is."));
}
