//! The expected fields and messages are those that Kubernetes 1.34 gives.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::Schema;

#[derive(Clone)]
struct Object<'a> {
    layout: Layout<'a>,
    value: Value,
    ownership: Ownership,
}

fn manager(name: &str) -> Manager<'_> {
    Manager { name, api_version: "v1", subresource: "", scope: Scope::AllButStatus, time: "2026-01-01T00:00:00Z" }
}

impl Object<'_> {
    fn of(kind: &str) -> Self {
        let (schema, mut value) = (Schema::of("v1", kind).unwrap(), json!({"apiVersion": "v1"}));
        schema.conform(&mut value, "").unwrap();
        Self { layout: Layout::of(schema), value, ownership: Ownership::default() }
    }

    fn try_apply(&mut self, name: &str, configuration: Value, force: bool) -> Result<(), ApiError> {
        self.value = self.ownership.apply(self.layout, &self.value, configuration, &manager(name), force)?;
        Ok(())
    }

    fn apply(&mut self, name: &str, configuration: Value) {
        self.try_apply(name, configuration, false).unwrap();
    }

    fn refusal(&mut self, name: &str, configuration: Value) -> String {
        self.try_apply(name, configuration, false).unwrap_err().message
    }

    fn update(&mut self, name: &str, edit: impl FnOnce(&mut Value)) {
        let old = self.value.clone();
        edit(&mut self.value);
        self.ownership.record_update(self.layout, &old, &self.value, &manager(name));
    }

    fn fields(&self, name: &str) -> Value {
        self.ownership.0.iter().find(|entry| entry.manager == name).map(|it| it.fields.to_value()).unwrap_or_default()
    }

    fn containers(&self) -> String {
        self.value["spec"]["containers"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap()).collect()
    }
}

fn containers(names: &str) -> Value {
    json!({"spec": {"containers": names.chars().map(|name| json!({"name": name})).collect::<Value>()}})
}

#[test]
fn an_apply_owns_what_it_states_and_an_update_what_it_adds() {
    let pod = json!({
        "metadata": {"name": "a", "finalizers": ["a.io/a"], "ownerReferences": [{"uid": "u", "name": "o"}]},
        "spec": {"nodeSelector": {"a": "b"}, "containers": [{"name": "w", "args": ["a"], "ports": [{"containerPort": 80}]}]},
        "status": {"phase": "Running"},
    });
    let mut expected = json!({
        "f:metadata": {"f:finalizers": {r#"v:"a.io/a""#: {}}, "f:ownerReferences": {r#"k:{"uid":"u"}"#: {}}},
        "f:spec": {"f:nodeSelector": {}, "f:containers": {r#"k:{"name":"w"}"#: {
            ".": {}, "f:name": {}, "f:args": {},
            "f:ports": {r#"k:{"containerPort":80,"protocol":"TCP"}"#: {".": {}, "f:containerPort": {}}},
        }}},
    });
    let (mut applied, mut updated) = (Object::of("Pod"), Object::of("Pod"));
    applied.apply("me", pod.clone());
    assert_eq!(applied.fields("me"), expected);
    updated.update("me", |value| *value = pod);
    for list in
        ["/f:metadata/f:finalizers", "/f:metadata/f:ownerReferences", r#"/f:spec/f:containers/k:{"name":"w"}/f:ports"#]
    {
        expected.pointer_mut(list).unwrap()["."] = json!({});
    }
    assert_eq!(updated.fields("me"), expected);
}

#[test]
fn a_conflict_names_each_owner_and_force_takes_the_fields() {
    let mut map = Object::of("ConfigMap");
    map.apply("alice", json!({"data": {"a": "1", "b": "2"}}));
    map.apply("bob", json!({"data": {"a": "1"}}));
    map.update("tool", |value| value["data"]["c"] = "3".into());
    let one = r#"Apply failed with 1 conflict: conflict with "tool" using v1: .data.c"#;
    assert_eq!(map.refusal("eve", json!({"data": {"c": "9"}})), one);
    let all = json!({"data": {"a": "9", "b": "9", "c": "9"}});
    let several = "Apply failed with 4 conflicts: conflicts with \"alice\":\n- .data.a\n- .data.b\n\
        conflicts with \"bob\":\n- .data.a\nconflicts with \"tool\" using v1:\n- .data.c";
    assert_eq!(map.refusal("eve", all.clone()), several);
    map.try_apply("eve", all, true).unwrap();
    assert_eq!(map.ownership.0.len(), 1);
}

#[test]
fn a_field_goes_with_its_last_owner_and_takes_its_defaults_along() {
    let mut pod = Object::of("Pod");
    let probe = json!({"spec": {"containers": [{"name": "w", "livenessProbe": {"grpc": {"port": 1}}}]}});
    pod.apply("alice", probe.clone());
    pod.apply("bob", probe);
    pod.value["spec"]["containers"][0]["livenessProbe"]["periodSeconds"] = 10.into();
    pod.apply("alice", containers("w"));
    assert!(pod.value["spec"]["containers"][0]["livenessProbe"].is_object());
    pod.apply("bob", containers("w"));
    assert_eq!(pod.value["spec"], containers("w")["spec"]);
}

#[test]
fn applied_items_take_their_order_among_the_others() {
    for (live, applied, merged) in
        [("ab", "c", "abc"), ("abc", "xb", "axbc"), ("abc", "ca", "bca"), ("abc", "ax", "abcx")]
    {
        let mut pod = Object::of("Pod");
        pod.apply("one", containers(live));
        pod.apply("two", containers(applied));
        assert_eq!(pod.containers(), merged);
    }
}

#[test]
fn a_bad_configuration_is_refused_by_its_path() {
    let mut pod = Object::of("Pod");
    assert!(pod.refusal("me", containers("aa")).ends_with(r#".spec.containers: duplicate entries for key [name="a"]"#));
    assert!(pod.refusal("me", json!({"spec": {"foo": 1}})).ends_with(".spec.foo: field not declared in schema"));
    assert!(pod.refusal("me", json!({"spec": {"containers": {}}})).ends_with(".spec.containers: must be a list"));
}

#[test]
fn kubectl_takes_over_what_it_last_applied_unless_that_has_changed() {
    const KEY: &str = "kubectl.kubernetes.io/last-applied-configuration";
    let (mut map, with) = (Object::of("ConfigMap"), |data| json!({"apiVersion": "v1", "data": data}));
    map.update("kubectl-client-side-apply", |value| {
        *value = with(json!({"a": "1", "b": "2"}));
        value["metadata"] = json!({"annotations": {KEY: value.to_string()}});
    });
    map.update("editor", |value| value["data"]["b"] = "3".into());
    assert!(map.refusal("other", with(json!({"a": "5"}))).ends_with(".data.a"));
    assert!(map.refusal("kubectl", with(json!({"a": "5", "b": "5"}))).ends_with(r#"with "editor" using v1: .data.b"#));
    map.apply("kubectl", with(json!({"a": "5"})));
    assert_eq!(map.value["metadata"]["annotations"][KEY], format!("{}\n", with(json!({"a": "5"}))));
}

#[test]
fn entries_are_bounded() {
    let mut map = Object::of("ConfigMap");
    for number in 10..23 {
        map.update(&format!("m{number}"), |value| value["data"][number.to_string()] = "".into());
    }
    assert_eq!(map.ownership.0.len(), MAX_UPDATERS);
    assert_eq!(
        map.fields(ANCIENT_CHANGES),
        json!({"f:data": {".": {}, "f:10": {}, "f:11": {}, "f:12": {}, "f:13": {}}})
    );
    let shared = || json!({"data": {"10": ""}});
    (MAX_UPDATERS..MAX_ENTRIES).for_each(|number| map.apply(&number.to_string(), shared()));
    assert!(map.refusal("late", shared()).contains("limit"));
}

#[test]
fn a_custom_resource_merges_as_its_definition_says() {
    let schema = json!({"properties": {"spec": {"properties": {
        "ports": {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["port", "via"],
                  "items": {"properties": {"port": {}, "via": {"default": "tcp"}}}},
        "tags": {"x-kubernetes-list-type": "set", "items": {}},
        "plain": {"items": {}},
        "whole": {"x-kubernetes-map-type": "atomic", "additionalProperties": {}},
        "free": {"x-kubernetes-preserve-unknown-fields": true},
    }}}});
    let mut widget = Object { layout: Layout::custom(&schema), value: json!({}), ownership: Ownership::default() };
    let spec = json!({"ports": [{"port": 1}], "tags": [1], "plain": [1], "whole": {"a": 1}, "free": {"a": {"b": [1]}}});
    widget.apply("me", json!({"kind": "Widget", "metadata": {"labels": {"a": "b"}}, "spec": spec}));
    let expected = json!({"f:metadata": {"f:labels": {"f:a": {}}}, "f:spec": {
        "f:ports": {r#"k:{"port":1,"via":"tcp"}"#: {".": {}, "f:port": {}}},
        "f:tags": {"v:1": {}}, "f:plain": {}, "f:whole": {}, "f:free": {"f:a": {".": {}, "f:b": {}}},
    }});
    assert_eq!(widget.fields("me"), expected);
    assert!(widget.refusal("you", json!({"spec": {"whole": {"b": 1}}})).ends_with(".spec.whole"));
}

fn configuration() -> impl Strategy<Value = Value> {
    let container = (prop::option::of("[xy]"), prop::collection::btree_map("[AB]", "[12]", 0..3));
    let containers = prop::collection::btree_map("[abc]", container, 1..4).prop_map(Vec::from_iter).prop_shuffle();
    (containers, prop::collection::btree_set("[fg]", 0..3)).prop_map(|(containers, finalizers)| {
        let containers = containers.into_iter().map(|(name, (image, env))| {
            let env: Value = env.into_iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
            let members = [("name", Some(name.into())), ("image", image.map(Value::from)), ("env", Some(env))];
            members.into_iter().filter_map(|(name, value)| Some((name, value?))).collect::<Value>()
        });
        json!({"metadata": {"finalizers": finalizers}, "spec": {"containers": containers.collect::<Value>()}})
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(100) })]

    #[test]
    fn applies_keep_what_is_owned_and_leave_nothing_behind(
        steps in prop::collection::vec(("[pqr]", configuration(), any::<bool>()), 1..6),
    ) {
        let mut pod = Object::of("Pod");
        for (name, configuration, force) in steps {
            let before = pod.clone();
            if pod.try_apply(&name, configuration.clone(), force).is_err() {
                prop_assert!(!force && pod.ownership.is_like(&before.ownership));
                continue;
            }
            let changed = Difference::between(pod.layout, Some(&before.value), Some(&pod.value));
            for other in before.ownership.0.iter().filter(|other| other.manager != name && !force) {
                prop_assert!(other.fields.intersection(&changed.written).is_empty());
                prop_assert!(other.fields.intersection(&changed.removed).is_empty());
            }
            let mut again = pod.clone();
            again.apply(&name, configuration);
            for object in [&mut again, &mut pod] {
                Schema::of("v1", "Pod").unwrap().conform(&mut object.value, "").unwrap();
            }
            prop_assert_eq!((&again.value, again.ownership.to_value()), (&pod.value, pod.ownership.to_value()));
            prop_assert!(Ownership::read(&pod.ownership.to_value()).unwrap().is_like(&pod.ownership));
        }
        ["p", "q", "r"].into_iter().for_each(|name| pod.apply(name, json!({})));
        prop_assert!(pod.ownership.is_empty() && pod.value["spec"]["containers"].is_null(), "{}", pod.value);
    }

    #[test]
    fn a_strategic_patch_applied_twice_changes_nothing_more(mut pod in configuration(), patch in configuration()) {
        let schema = Schema::of("v1", "Pod").unwrap();
        schema.strategic_merge(&mut pod, patch.clone()).unwrap();
        prop_assert!(Difference::between(Layout::of(schema), Some(&patch), Some(&pod)).removed.is_empty());
        let once = pod.clone();
        schema.strategic_merge(&mut pod, patch).unwrap();
        prop_assert_eq!(pod, once);
    }
}
