use k8s_openapi::api::core::v1::Pod;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::Union;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::Schema;

fn pod() -> Schema {
    Schema::of("v1", "Pod").unwrap()
}

fn conformed(schema: Schema, mut value: Value) -> Value {
    assert_eq!(schema.conform(&mut value, ""), Ok(Vec::new()));
    value
}

fn spec(value: Value) -> Value {
    conformed(pod().field("spec").unwrap(), value)
}

#[test]
fn kinds_are_found_only_under_their_own_version() {
    assert!(Schema::of("autoscaling/v1", "Scale").is_some());
    assert!(Schema::of("v1", "Scale").is_none());
    assert!(Schema::of("", "").is_none());
}

#[test]
fn zeros_go_unless_the_field_is_a_pointer() {
    let given = json!({"hostNetwork": false, "nodeName": "", "priority": 0, "hostUsers": false, "securityContext": {}});
    assert_eq!(spec(given), json!({"priority": 0, "hostUsers": false, "securityContext": {}}));
}

#[test]
fn nulls_and_empty_collections_go() {
    assert_eq!(spec(json!({"volumes": null, "tolerations": [], "nodeSelector": {}, "affinity": null})), json!({}));
}

#[test]
fn a_manifest_and_its_copy_from_a_go_client_become_equal() {
    let written = json!({"spec": {"containers": [{"name": "a"}]}});
    let from_go = json!({
        "metadata": {"creationTimestamp": null},
        "spec": {"containers": [{"name": "a", "resources": {}}]},
        "status": {},
    });
    assert_eq!(conformed(pod(), written), conformed(pod(), from_go));
}

#[test]
fn zeros_that_go_always_writes_are_added() {
    let status = Schema::of("v1", "ReplicationController").unwrap().field("status").unwrap();
    assert_eq!(conformed(status, json!({"readyReplicas": 0})), json!({"replicas": 0}));
}

#[test]
fn quantities_and_times_are_respelled() {
    let given = json!({"overhead": {"a": 0.5, "b": "1024Mi", "c": 2, "d": null}});
    assert_eq!(spec(given), json!({"overhead": {"a": "500m", "b": "1Gi", "c": "2", "d": "0"}}));
    let event = json!({"eventTime": "2026-01-02T04:04:05.5+01:00", "lastTimestamp": "2026-01-02T04:04:05.9+01:00"});
    let event = conformed(Schema::of("v1", "Event").unwrap(), event);
    assert_eq!(event["eventTime"], "2026-01-02T03:04:05.500000Z");
    assert_eq!(event["lastTimestamp"], "2026-01-02T03:04:05Z");
}

#[test]
fn unknown_fields_are_dropped_and_named_up_to_a_limit() {
    let mut value = json!({"containers": [{"name": "a", "imag": "b"}], "replicas": 1});
    let unknown = pod().field("spec").unwrap().conform(&mut value, "spec").unwrap();
    assert_eq!(unknown, ["spec.containers[0].imag", "spec.replicas"]);
    assert_eq!(value, json!({"containers": [{"name": "a", "resources": {}}]}));

    let mut flood: Value = (0..1000).map(|index| (format!("x{index}"), 1)).collect();
    assert_eq!(pod().conform(&mut flood, "").unwrap().len(), MAX_REPORTS);
    assert_eq!(flood, conformed(pod(), json!({})));
}

#[test]
fn each_wrong_value_is_named_by_its_path() {
    let mut value = json!({
        "metadata": {"deletionTimestamp": "-000001-01-01T00:00:00Z", "labels": {"a": 1}},
        "spec": {"containers": {}, "hostPID": "yes", "overhead": {"cpu": "lots"}, "priority": 1_u64 << 31},
        "status": {"observedGeneration": 1.5, "startTime": "today"},
    });
    let fields: Vec<_> = pod().conform(&mut value, "").unwrap_err().into_iter().map(|cause| cause.field).collect();
    let expected = "metadata.deletionTimestamp metadata.labels[a] spec.containers spec.hostPID spec.overhead[cpu] \
                    spec.priority status.observedGeneration status.startTime";
    assert_eq!(fields.join(" "), expected);
}

#[test]
fn bytes_must_be_base64() {
    let secret = Schema::of("v1", "Secret").unwrap();
    assert_eq!(conformed(secret, json!({"data": {"a": "aGVs\nbG8="}}))["data"]["a"], "aGVsbG8=");
    assert!(secret.conform(&mut json!({"data": {"a": "hello!"}}), "").is_err());
}

/// Values of a shape, in any spelling that is allowed.
pub fn values(shape: Shape) -> BoxedStrategy<Value> {
    let spellings = match shape {
        Shape::Struct(id) => {
            let fields = id.fields().iter().filter(|field| !matches!(field.name.get(), "apiVersion" | "kind"));
            let members = fields.map(|field| (Just(field.name.get()), Just(field.shape).prop_flat_map(values)));
            return prop::collection::vec(Union::new(members), 0..6).prop_map(Value::from_iter).boxed();
        }
        Shape::List(items) => return prop::collection::vec(values(items.shape()), 0..3).prop_map(Value::from).boxed(),
        Shape::Map(entries) => return values(entries.shape()).prop_map(|value| json!({"key": value})).boxed(),
        Shape::Bool => json!([true, false, null]),
        Shape::Int32 | Shape::Int64 | Shape::Double => json!([0, -1, 3.0, null]),
        Shape::Quantity => json!([0, 1.5, "0Mi", "1000m", null]),
        Shape::Time | Shape::MicroTime => json!(["2026-01-02T03:04:05.678-02:00", "0001-01-01T00:00:00Z", null]),
        Shape::IntOrString => json!([0, 80, "", "http", null]),
        Shape::String | Shape::Bytes | Shape::Any | Shape::Union => json!(["", "abcd", null]),
    };
    select(spellings.as_array().unwrap().clone()).boxed()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn canonical_form_is_stable_and_survives_the_typed_form(value in values(pod().0)) {
        let once = conformed(pod(), value);
        prop_assert_eq!(&conformed(pod(), once.clone()), &once);
        let typed: Pod = serde_json::from_value(once).unwrap();
        let again = conformed(pod(), serde_json::to_value(&typed).unwrap());
        prop_assert_eq!(serde_json::from_value::<Pod>(again).unwrap(), typed);
    }
}
