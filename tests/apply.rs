//! Server-side apply and `explain`, through stock kubectl.

#![cfg(test)]

mod support;

use serde_json::json;

#[tokio::test]
#[ignore = "needs kubectl"]
async fn kubectl_moves_to_server_side_apply_and_shares_an_object() {
    let cluster = support::cluster().nodes(0).start().await;
    let manifest = |data| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": data});
    let words =
        |flags: &'static str| "kubectl apply -f -".split(' ').chain(flags.split_whitespace()).collect::<Vec<_>>();
    let apply = |flags, data| cluster.succeeds(&words(flags), &manifest(data).to_string());

    apply("", json!({"a": "1", "b": "1"}));
    apply("--server-side", json!({"a": "2"}));
    apply("--server-side --field-manager=other", json!({"c": "1"}));
    let shared = cluster.get("configmaps/a").await;
    assert_eq!(shared["data"], json!({"a": "2", "c": "1"}));

    let said = cluster.fails(&words("--server-side"), &manifest(json!({"c": "2"})).to_string());
    assert!(said.contains(r#"conflict with "other": .data.c"#), "{said}");
    apply("--server-side --force-conflicts --dry-run=server", json!({"c": "2"}));
    apply("--server-side --field-manager=other", json!({"c": "1"}));
    assert_eq!(cluster.get("configmaps/a").await, shared);
    apply("--server-side --force-conflicts", json!({"c": "2"}));
    assert_eq!(cluster.get("configmaps/a").await["data"], json!({"c": "2"}));

    let explained = cluster.succeeds(&["kubectl", "explain", "pod.spec"], "");
    assert!(
        explained.contains("enum: Always, Never, OnFailure") && explained.contains("Restart policy"),
        "{explained}"
    );
}
