use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::Schema;

fn try_patch(mut spec: Value, patch: Value) -> Result<Value, String> {
    let schema = Schema::of("v1", "Pod").unwrap().field("spec").unwrap();
    schema.strategic_merge(&mut spec, patch).map(|()| spec).map_err(|error| error.message)
}

fn patched(spec: Value, patch: Value) -> Value {
    try_patch(spec, patch).unwrap()
}

fn named(names: &str) -> Value {
    names.chars().map(|name| json!({"name": name})).collect()
}

#[test]
fn objects_merge_and_null_removes() {
    let spec = json!({"nodeSelector": {"a": "1", "b": "2"}, "hostname": "h"});
    let patch = json!({"nodeSelector": {"a": null, "c": "3"}, "os": {"name": "linux", "other": null}});
    assert_eq!(
        patched(spec, patch),
        json!({"nodeSelector": {"b": "2", "c": "3"}, "hostname": "h", "os": {"name": "linux"}})
    );
}

#[test]
fn keyed_lists_merge_and_others_are_replaced() {
    let spec = json!({"containers": [{"name": "a", "image": "1", "args": ["x", "y"]}, {"name": "b"}]});
    let patch = json!({"containers": [{"name": "a", "args": ["z"]}]});
    assert_eq!(
        patched(spec, patch),
        json!({"containers": [{"name": "a", "image": "1", "args": ["z"]}, {"name": "b"}]})
    );
}

#[test]
fn a_new_item_goes_before_those_that_the_patch_does_not_name() {
    assert_eq!(
        patched(json!({"containers": named("ab")}), json!({"containers": named("c")}))["containers"],
        named("cab")
    );
    assert_eq!(
        patched(json!({"containers": named("ab")}), json!({"containers": named("bc")}))["containers"],
        named("abc")
    );
}

#[test]
fn an_order_directive_keeps_unnamed_items_in_place() {
    let patch = json!({"$setElementOrder/containers": named("cnb"), "containers": named("n")});
    assert_eq!(patched(json!({"containers": named("abcd")}), patch), json!({"containers": named("acnbd")}));
}

#[test]
fn directives_delete_and_replace_items_lists_and_objects() {
    let spec = || json!({"containers": named("ab"), "nodeSelector": {"a": "1"}});
    assert_eq!(patched(spec(), json!({"containers": [{"name": "a", "$patch": "delete"}]}))["containers"], named("b"));
    assert_eq!(
        patched(spec(), json!({"containers": [{"name": "c"}, {"$patch": "replace"}]}))["containers"],
        named("c")
    );
    assert_eq!(
        patched(spec(), json!({"nodeSelector": {"$patch": "replace", "b": "2"}}))["nodeSelector"],
        json!({"b": "2"})
    );
    assert_eq!(patched(spec(), json!({"nodeSelector": {"$patch": "delete"}})), json!({"containers": named("ab")}));
}

#[test]
fn retained_keys_clear_the_other_members_of_a_union() {
    let spec = json!({"volumes": [{"name": "v", "emptyDir": {}}]});
    let patch = json!({"volumes": [{"name": "v", "$retainKeys": ["name", "hostPath"], "hostPath": {"path": "/"}}]});
    assert_eq!(patched(spec, patch), json!({"volumes": [{"name": "v", "hostPath": {"path": "/"}}]}));
}

#[test]
fn lists_of_single_values_merge_as_sets() {
    let mut pod = json!({"metadata": {"finalizers": ["a", "b"]}});
    let patch = json!({"metadata": {"$deleteFromPrimitiveList/finalizers": ["a"], "finalizers": ["b", "c", "c"]}});
    Schema::of("v1", "Pod").unwrap().strategic_merge(&mut pod, patch).unwrap();
    assert_eq!(pod, json!({"metadata": {"finalizers": ["b", "c"]}}));
}

#[test]
fn a_new_list_may_repeat_a_key() {
    let ports = json!([{"containerPort": 53, "protocol": "TCP"}, {"containerPort": 53, "protocol": "UDP"}]);
    let patch = json!({"containers": [{"name": "a", "ports": ports}]});
    assert_eq!(patched(json!({"containers": named("a")}), patch.clone()), patch);
}

#[test]
fn malformed_patches_are_refused_with_their_cause() {
    let cases = [
        (json!([]), "JSON object"),
        (json!({"containers": [{"image": "x"}]}), "merge key \"name\""),
        (json!({"containers": [7]}), "merge key \"name\""),
        (json!({"containers": named("aaaaaaaaa")}), "the same \"name\""),
        (json!({"$patch": "shuffle"}), "$patch must be"),
        (json!({"$retainKeys": ["a"], "hostname": "h"}), "\"hostname\" is set"),
        (json!({"$setElementOrder/containers": 1}), "must be a list"),
    ];
    for (patch, cause) in cases {
        let message = try_patch(json!({"containers": named("a")}), patch).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

/// Made of a pod's words and the directives, in any arrangement.
fn any_patch() -> impl Strategy<Value = Value> {
    let names = "containers name ports containerPort nodeSelector volumes $patch $retainKeys $setElementOrder/containers \
                 $deleteFromPrimitiveList/args args";
    let leaves = select(vec![json!(null), json!(1), json!("a"), json!("name"), json!("delete"), json!("replace")]);
    leaves.prop_recursive(5, 30, 3, move |inner| {
        let members = prop::collection::vec((select(Vec::from_iter(names.split(' '))), inner.clone()), 0..4);
        prop_oneof![prop::collection::vec(inner, 0..3).prop_map(Value::from), members.prop_map(Value::from_iter)]
    })
}

fn some_names() -> impl Strategy<Value = String> {
    subsequence(vec!['a', 'b', 'c', 'd', 'e'], 0..5).prop_shuffle().prop_map(String::from_iter)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(1000) })]

    #[test]
    fn any_patch_is_merged_or_is_a_bad_request(containers in any_patch(), volumes in any_patch()) {
        let mut pod = json!({"spec": {"containers": named("ab")}});
        let patch = json!({"spec": {"containers": containers, "volumes": volumes}});
        match Schema::of("v1", "Pod").unwrap().strategic_merge(&mut pod, patch) {
            Ok(()) => prop_assert!(pod["spec"].is_object()),
            Err(error) => prop_assert_eq!(error.reason, muster_objects::Reason::BadRequest),
        }
    }

    #[test]
    fn a_keyed_list_gets_each_item_once_and_a_repeat_changes_nothing(stored in some_names(), added in some_names()) {
        let patch = json!({"containers": named(&added)});
        let merged = patched(json!({"containers": named(&stored)}), patch.clone());
        for name in 'a'..='e' {
            let found = merged["containers"].as_array().into_iter().flatten().filter(|it| it["name"] == json!(name));
            prop_assert_eq!(found.count(), usize::from(stored.contains(name) || added.contains(name)));
        }
        prop_assert_eq!(patched(merged.clone(), patch), merged);
    }
}
