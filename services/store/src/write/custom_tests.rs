//! Custom resources and their definitions, through the write path.

use std::sync::Arc;

use muster_objects::well_known::CUSTOM_RESOURCE_DEFINITIONS as DEFINITIONS;
use muster_objects::{ApiError, Reason};
use muster_proto::v1::{Collection, PatchType, Subresource, Target};
use serde_json::{Value, json};

use crate::state::{Filter, Start, State};
use crate::testing::{Bench, create, delete, patch, patch_as};

const WIDGETS: &str = "widgets.example.com";

fn version(name: &str, spec: &Value) -> Value {
    let status = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let scale = json!({"specReplicasPath": ".spec.size", "statusReplicasPath": ".status.count"});
    json!({
        "name": name, "served": true, "storage": name == "v1", "subresources": {"status": {}, "scale": scale},
        "schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec, "status": status}}},
    })
}

fn definition(plural: &str, spec: &Value) -> Value {
    let names = json!({"plural": plural, "kind": "Widget"});
    let spec =
        json!({"group": "example.com", "scope": "Namespaced", "names": names, "versions": [version("v1", spec)]});
    json!({"metadata": {"name": format!("{plural}.example.com")}, "spec": spec})
}

fn sized(least: u8) -> Value {
    let colour = json!({"type": "string", "default": "red"});
    json!({"type": "object", "properties": {"size": {"type": "integer", "minimum": least}, "colour": colour}})
}

fn defined(spec: &Value) -> Bench {
    let mut bench = Bench::new();
    bench.write(create(DEFINITIONS, &definition("widgets", spec))).unwrap();
    bench
}

fn widget(name: &str, spec: &Value) -> Value {
    json!({"metadata": {"name": name}, "spec": spec})
}

fn target(name: &str) -> Target {
    Target::new(WIDGETS, "default", name)
}

fn own() -> Target {
    Target::new(DEFINITIONS, "", WIDGETS)
}

fn faults(result: Result<Value, ApiError>) -> Vec<String> {
    result.unwrap_err().causes.into_iter().map(|cause| cause.field).collect()
}

#[test]
fn each_keyword_takes_and_refuses_what_it_should() {
    let keyed =
        json!({"type": "object", "required": ["k"], "properties": {"k": {"type": "string"}, "v": {"type": "integer"}}});
    let pair = json!({"a": {"type": "integer"}, "b": {"type": "integer"}});
    let either = json!([{"required": ["a"]}, {"required": ["b"]}]);
    let cases = json!([
        [{"type": "integer"}, 2.0, 2.5],
        [{"type": "integer", "format": "int32"}, 7, 3_000_000_000u32],
        [{"type": "number", "maximum": 2, "exclusiveMaximum": true}, 1.5, 2],
        [{"type": "number", "multipleOf": 0.1}, 0.3, 0.35],
        [{"type": "string", "enum": ["a"]}, "a", "b"],
        [{"type": "string", "pattern": "^a+$"}, "aa", "ab"],
        [{"type": "string", "maxLength": 2}, "éé", "abc"],
        [{"type": "string", "format": "date-time"}, "2026-01-01T00:00:00Z", "2026-01-01"],
        [{"type": "string", "format": "duration"}, "1h30m", "soon"],
        [{"type": "string", "format": "cidr"}, "10.0.0.0/8", "10.0.0.0/33"],
        [{"x-kubernetes-int-or-string": true, "anyOf": [{"type": "integer"}, {"type": "string"}]}, "5%", true],
        [{"type": "array", "items": {"type": "string", "nullable": true}, "minItems": 1}, [null], []],
        [{"type": "array", "items": {"type": "string"}}, ["a"], [null]],
        [{"type": "array", "items": {"type": "string"}, "x-kubernetes-list-type": "set"}, ["a", "b"], ["a", "a"]],
        [{"type": "array", "items": keyed, "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["k"]},
            [{"k": "a"}, {"k": "b"}], [{"k": "a", "v": 1}, {"k": "a", "v": 2}]],
        [{"type": "object", "additionalProperties": {"type": "string"}}, {"a": "b"}, {"a": 1}],
        [{"type": "object", "properties": pair, "oneOf": either}, {"a": 1}, {"a": 1, "b": 1}],
        [{"type": "object", "properties": pair, "anyOf": either}, {"b": 1}, {}],
        [{"type": "object", "properties": pair, "allOf": either}, {"a": 1, "b": 1}, {"a": 1}],
        [{"type": "string", "not": {"enum": ["a"]}}, "b", "a"],
        [{"type": "object", "x-kubernetes-embedded-resource": true, "x-kubernetes-preserve-unknown-fields": true},
            {"apiVersion": "v1", "kind": "Pod"}, {"kind": "Pod"}],
    ]);
    for case in cases.as_array().unwrap() {
        let mut bench = defined(&json!({"type": "object", "properties": {"it": case[0]}}));
        bench.write(create(WIDGETS, &widget("good", &json!({"it": case[1]})))).unwrap();
        let faults = faults(bench.write(create(WIDGETS, &widget("bad", &json!({"it": case[2]})))));
        assert!(faults.len() == 1 && faults[0].starts_with("spec.it"), "{case}: {faults:?}");
    }
}

#[test]
fn objects_are_pruned_and_defaulted_within_bounds() {
    let open =
        json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": {"shut": sized(0)}});
    let large = json!({"type": "object", "properties": {"text": {"type": "string", "default": "x".repeat(9999)}}});
    let mut nested = sized(0);
    nested["default"] = json!({});
    let properties =
        json!({"open": open, "nested": nested, "none": {"type": "string"}, "many": {"type": "array", "items": large}});
    let mut bench = defined(&json!({"type": "object", "properties": properties}));
    let mut sent =
        widget("a", &json!({"stray": 1, "none": null, "open": {"kept": null, "shut": {"stray": 1, "colour": null}}}));
    (sent["status"], sent["metadata"]["finalizers"]) = (json!({"count": 1}), json!(["cleanup.example.com"]));
    let warnings = bench.decide(create(WIDGETS, &sent)).unwrap().result.warnings;
    assert_eq!(warnings, [r#"unknown field "spec.open.shut.stray""#, r#"unknown field "spec.stray""#]);
    let stored = bench.write(create(WIDGETS, &sent)).unwrap();
    assert_eq!(stored["spec"], json!({"nested": {"colour": "red"}, "open": {"kept": null, "shut": {"colour": "red"}}}));
    assert_eq!(stored.get("status"), None);
    let swelling = bench.write(create(WIDGETS, &widget("b", &json!({"many": vec![json!({}); 9999]}))));
    assert!(swelling.unwrap_err().message.contains("too large"));
}

#[test]
fn a_schema_must_be_structural() {
    let cases = json!([
        [{}, ".type"],
        [{"type": "array"}, ".items"],
        [{"type": "array", "items": {"type": "integer", "minimum": "1"}}, ".items.minimum"],
        [{"type": "string", "pattern": "("}, ".pattern"],
        [{"type": "string", "$ref": "#/a"}, ".$ref"],
        [{"type": "integer", "minimum": 2, "default": 1}, ".default"],
        [{"type": "object", "default": {"stray": 1}}, ".default"],
        [{"type": "string", "anyOf": [{"type": "string"}]}, ".anyOf[0].type"],
        [{"type": "array", "items": {"type": "object"}, "x-kubernetes-list-type": "map"}, ".x-kubernetes-list-map-keys"],
    ]);
    for case in cases.as_array().unwrap() {
        let field = format!("spec.versions[0].schema.openAPIV3Schema.properties[spec]{}", case[1].as_str().unwrap());
        assert_eq!(faults(Bench::new().write(create(DEFINITIONS, &definition("widgets", &case[0])))), [field]);
    }
    let with_rule = definition("widgets", &json!({"type": "object", "x-kubernetes-validations": [{"rule": "true"}]}));
    assert!(Bench::new().decide(create(DEFINITIONS, &with_rule)).unwrap().result.warnings[0].contains("CEL"));
}

#[test]
fn a_kind_is_served_from_the_commit_that_defines_it_unless_its_names_are_taken() {
    let mut bench = Bench::new();
    let writes = [
        create(DEFINITIONS, &definition("widgets", &sized(0))),
        create(DEFINITIONS, &definition("gadgets", &sized(0))),
        create(WIDGETS, &widget("a", &json!({}))),
        create("gadgets.example.com", &widget("a", &json!({}))),
    ];
    let results = bench.round(writes.map(|write| (bench.caller.clone(), write)).into());
    assert_eq!(Vec::from_iter(results.iter().map(Result::is_ok)), [true, true, true, false]);
    assert_eq!(results[1].as_ref().unwrap()["status"]["conditions"][0]["reason"], "ListKindConflict");
    bench.write(delete(&target("a"), None)).unwrap();
    bench.write(delete(&own(), None)).unwrap();
    bench.write(patch(&Target::new(DEFINITIONS, "", "gadgets.example.com"), &json!({}))).unwrap();
    bench.write(create("gadgets.example.com", &widget("a", &json!({})))).unwrap();
}

#[test]
fn parts_follow_their_own_paths_and_only_the_spec_raises_the_generation() {
    let mut bench = defined(&sized(1));
    bench.write(create(WIDGETS, &widget("a", &json!({"size": 1})))).unwrap();
    let both = json!({"spec": {"size": 9}, "status": {"count": 4}});
    let stored = bench.write(patch_as(PatchType::Merge, &target("a"), Subresource::Status, &both)).unwrap();
    assert_eq!([&stored["spec"]["size"], &stored["status"]["count"], &stored["metadata"]["generation"]], [1, 4, 1]);
    let scale =
        |count| patch_as(PatchType::Merge, &target("a"), Subresource::Scale, &json!({"spec": {"replicas": count}}));
    let shown = bench.write(scale(3)).unwrap();
    assert_eq!([&shown["spec"]["replicas"], &shown["status"]["replicas"]], [3, 4]);
    let stored = bench.get(&target("a")).unwrap();
    assert_eq!([&stored["spec"]["size"], &stored["metadata"]["generation"]], [3, 2]);
    assert_eq!(faults(bench.write(scale(0))), ["spec.size"]);
    let strategic = patch_as(PatchType::StrategicMerge, &target("a"), Subresource::Unspecified, &json!({}));
    assert_eq!(bench.write(strategic).unwrap_err().reason, Reason::UnsupportedMediaType);
}

#[test]
fn each_version_has_its_own_schema_and_old_values_outlive_a_stricter_one() {
    let mut bench = defined(&sized(1));
    bench.write(create(WIDGETS, &widget("a", &json!({"size": 1})))).unwrap();
    let versions = |list: &[Value]| patch(&own(), &json!({"spec": {"versions": list}}));
    bench.write(versions(&[version("v1", &sized(2)), version("v2", &sized(5))])).unwrap();
    let second = Target::new("widgets.example.com/v2", "default", "a");
    assert!(bench.decide(patch(&second, &json!({}))).unwrap().change.is_none());
    bench.write(patch(&second, &json!({"spec": {"colour": "blue"}}))).unwrap();
    assert_eq!(faults(bench.write(patch(&second, &json!({"spec": {"size": 3}})))), ["spec.size"]);
    assert_eq!(bench.get(&target("a")).unwrap()["apiVersion"], "example.com/v1");
    bench.write(patch(&target("a"), &json!({"spec": {"size": 3}}))).unwrap();
    let mut only = version("v2", &sized(5));
    only["storage"] = true.into();
    assert_eq!(faults(bench.write(versions(&[only]))), ["status.storedVersions[0]"]);
}

#[test]
fn a_schema_can_change_without_a_new_entry_in_the_registry() {
    let (one, other) = (defined(&sized(1)), defined(&sized(2)));
    assert!(std::ptr::eq(one.state.kind(WIDGETS).unwrap(), other.state.kind(WIDGETS).unwrap()));
}

#[test]
fn objects_load_before_or_after_their_definition_and_are_selected_and_counted() {
    let mut bench = defined(&sized(1));
    let mut selectable = version("v1", &sized(1));
    for size in [1, 2] {
        bench.write(create(WIDGETS, &widget(&format!("w{size}"), &json!({"size": size})))).unwrap();
    }
    selectable["selectableFields"] = json!([{"jsonPath": ".spec.size"}]);
    bench.write(patch(&own(), &json!({"spec": {"versions": [selectable]}}))).unwrap();
    let hard = json!({"hard": {"count/widgets.example.com": "2"}});
    bench.write(create("resourcequotas", &json!({"metadata": {"name": "cap"}, "spec": hard}))).unwrap();
    let mut snapshot = bench.state.snapshot();
    let mut objects = Vec::from_iter(std::iter::from_fn(|| snapshot.next_object()));
    for _ in 0..2 {
        objects.reverse();
        bench.state = State::new(snapshot.version);
        objects.iter().for_each(|object| bench.state.load(&object.key, &object.json).unwrap());
        let collection = Collection { field_selector: "spec.size=2".into(), ..Collection::all(WIDGETS) };
        let filter = Filter::parse(Some(collection), &bench.state).unwrap();
        assert_eq!(Vec::from_iter(bench.state.select(&filter, None).map(|record| &*record.key.name)), ["w2"]);
        assert_eq!(bench.write(create(WIDGETS, &widget("w3", &json!({})))).unwrap_err().reason, Reason::Forbidden);
    }
}

#[test]
fn a_definition_and_a_namespace_outlast_their_objects_and_then_watches_end() {
    let mut bench = defined(&sized(1));
    let (object, namespace) = (Target::new(WIDGETS, "other", "a"), Target::new("namespaces", "", "other"));
    bench.write(create(WIDGETS, &json!({"metadata": {"name": "a", "namespace": "other"}}))).unwrap();
    for holder in [own(), namespace.clone()] {
        bench.write(delete(&holder, None)).unwrap();
    }
    assert_eq!(bench.get(&own()).unwrap()["status"]["conditions"][2]["type"], "Terminating");
    assert!(bench.get(&namespace).is_some());
    assert_eq!(bench.write(create(WIDGETS, &widget("b", &json!({})))).unwrap_err().reason, Reason::Forbidden);
    let filter = Filter::namespace(bench.state.kind(WIDGETS).unwrap(), "");
    let watch = bench.state.watch("someone", filter, Start::Now, Arc::default()).unwrap();
    for gone in [object, own(), namespace.clone()] {
        bench.write(delete(&gone, None)).unwrap();
    }
    assert_eq!((bench.get(&own()), bench.get(&namespace)), (None, None));
    assert_eq!(bench.state.drain(watch).unwrap().events.len(), 1);
    assert!(bench.state.drain(watch).unwrap_err().is_transient());
    assert_eq!(bench.state.kind(WIDGETS).unwrap_err().reason, Reason::NotFound);
}
