//! Strategic merge patches and server-side apply, on a pod. The input's bytes choose from a pod's own vocabulary, since
//! random text would seldom be JSON and never name a field.

#![no_main]

use muster_schema::{Layout, Manager, Ownership, Schema, Scope};
use serde_json::{Value, json};

const NAMES: &str = "metadata labels finalizers ownerReferences uid spec containers name image ports containerPort \
    protocol env value args resources limits cpu volumes emptyDir nodeSelector status $patch $retainKeys \
    $setElementOrder/containers $setElementOrder/finalizers $deleteFromPrimitiveList/finalizers . f:spec k:{} v:1";
const TEXTS: [&str; 9] = ["a", "b", "", "TCP", "UDP", "0.5", "delete", "replace", "name"];

fn next(bytes: &mut &[u8]) -> usize {
    bytes.split_off_first().map_or(0, |byte| usize::from(*byte))
}

fn value(bytes: &mut &[u8], depth: usize) -> Value {
    let choice = next(bytes);
    match (choice % 6, choice / 6) {
        (1, number) => number.into(),
        (2, index) => TEXTS[index % TEXTS.len()].into(),
        (3, length) if depth < 12 => (0..length % 5).map(|_| value(bytes, depth + 1)).collect(),
        (4 | 5, length) if depth < 12 => (0..length % 5)
            .map(|_| (NAMES.split(' ').nth(next(bytes) % 32).unwrap_or("other"), value(bytes, depth + 1)))
            .collect(),
        _ => Value::Null,
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(schema) = Schema::of("v1", "Pod") else { panic!("the table has no Pod") };
    let (layout, mut bytes, mut ownership) = (Layout::of(schema), input, Ownership::default());
    let mut pod = json!({"metadata": {"finalizers": ["a", "b"]}, "spec": {"containers": [
        {"name": "a", "ports": [{"containerPort": 1, "protocol": "TCP"}]}, {"name": "b", "env": [{"name": "a"}]},
    ]}});
    for _ in 0..4 {
        let (choice, patch) = (next(&mut bytes), value(&mut bytes, 0));
        let name = ["one", "two"][choice % 2];
        let manager = Manager { name, api_version: "v1", subresource: "", scope: Scope::Whole, time: "" };
        let _ = Ownership::read(
            &json!([{"operation": "Apply", "apiVersion": "v1", "fieldsType": "FieldsV1", "fieldsV1": patch}]),
        );
        if choice & 2 == 0 {
            let mut patched = pod.clone();
            if schema.strategic_merge(&mut patched, patch).is_ok() && schema.conform(&mut patched, "").is_ok() {
                ownership.record_update(layout, &pod, &patched, &manager);
                pod = patched;
            }
        } else if let Ok(applied) = ownership.apply(layout, &pod, patch.clone(), &manager, choice & 4 == 0) {
            let again = ownership.clone().apply(layout, &applied, patch, &manager, false);
            assert!(again.is_ok(), "a manager conflicts with its own last apply: {again:?}");
            pod = applied;
        }
        assert_eq!(Ownership::read(&ownership.to_value()).map(|read| read.to_value()), Some(ownership.to_value()));
    }
});
