//! Compares this crate with Kubernetes' own code, which kubectl runs on local files without a server.

use std::io::Write;
use std::process::{Command, Stdio};

use proptest::prelude::*;
use proptest::sample::subsequence;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::Schema;
use crate::conform::tests::values;

/// What kubectl prints, or its complaint.
fn kubectl(arguments: &[&str], object: &Value) -> Result<Value, String> {
    let mut command = Command::new("kubectl");
    command.args(arguments).args(["--local", "--kubeconfig=/dev/null", "--filename=-", "--output=json"]);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("kubectl is on the PATH");
    // Go takes no fraction in an integer, not even zero.
    child.stdin.take().unwrap().write_all(object.to_string().replace("3.0", "3").as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8_lossy(&output.stderr).into())
}

fn pod_schema() -> Schema {
    Schema::of("v1", "Pod").unwrap()
}

fn pod(mut members: Value) -> Value {
    (members["apiVersion"], members["kind"]) = ("v1".into(), "Pod".into());
    members["metadata"]["name"] = "it".into();
    members
}

fn drop_nulls_and_empty_lists(value: &mut Value) {
    match value {
        Value::Object(members) => {
            members.retain(|_, member| !member.is_null() && *member != json!([]));
            members.values_mut().for_each(drop_nulls_and_empty_lists);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls_and_empty_lists),
        _ => {}
    }
}

fn some_names() -> impl Strategy<Value = Vec<&'static str>> {
    subsequence(vec!["a", "b", "c", "d", "e", "f"], 1..6).prop_shuffle()
}

fn values_of(field: &str) -> impl Strategy<Value = Value> + use<> {
    values(pod_schema().field(field).unwrap().0)
}

/// Each case starts a process, so there are few.
fn config() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), max_shrink_iters: 100, ..ProptestConfig::with_cases(200) }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    #[ignore = "needs kubectl"]
    fn canonical_form_is_what_go_writes(spec in values_of("spec"), status in values_of("status")) {
        let mut ours = pod(json!({"spec": spec, "status": status}));
        let theirs = kubectl(&["set", "serviceaccount", "robot"], &ours);
        // This command also works out a patch, which it cannot for a list item without its key.
        prop_assume!(!theirs.as_ref().is_err_and(|complaint| complaint.contains("merge key")));
        let mut theirs = theirs.unwrap();
        drop_nulls_and_empty_lists(&mut theirs);
        ours["spec"]["serviceAccountName"] = "robot".into();
        pod_schema().conform(&mut ours, "").unwrap();
        prop_assert_eq!(ours.to_string(), theirs.to_string());
    }

    #[test]
    #[ignore = "needs kubectl"]
    fn lists_merge_in_the_order_that_go_gives(stored in some_names(), named in some_names(), changes: [u8; 6], ordered: bool) {
        let item = |name: &&str| json!({"name": name});
        let (mut order, mut items) = (Vec::new(), Vec::new());
        for (name, change) in named.iter().zip(changes) {
            match change % 4 {
                // With both directives, where Go puts a new item depends on how it happens to reuse a slice.
                0 if !ordered => items.push(json!({"name": name, "$patch": "delete"})),
                1 if stored.contains(name) => order.push(item(name)),
                _ => {
                    order.push(item(name));
                    items.push(json!({"name": name, "image": "new"}));
                }
            }
        }
        // kubectl's own patches put deletions last.
        items.sort_by_key(|item| item.get("$patch").is_some());
        let mut patch = json!({"spec": {"containers": items, "hostname": "changed"}});
        if ordered {
            patch["spec"]["$setElementOrder/containers"] = order.into();
        }
        let mut ours = pod(json!({"spec": {"containers": stored.iter().map(item).collect::<Value>()}}));
        let theirs = kubectl(&["patch", "--patch", &patch.to_string()], &ours).unwrap();
        pod_schema().strategic_merge(&mut ours, patch.clone()).unwrap();
        prop_assert_eq!(ours.to_string(), theirs.to_string(), "after {}", patch);
    }
}
