use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use prost::encoding::encode_varint;
use serde_json::json;

use super::*;

fn number(field: u64, value: i64) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_varint(field << 3, &mut bytes);
    encode_varint(value.cast_unsigned(), &mut bytes);
    bytes
}

fn bytes(field: u64, content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_varint(field << 3 | 2, &mut bytes);
    encode_varint(content.as_ref().len() as u64, &mut bytes);
    [&bytes, content.as_ref()].concat()
}

fn message(field: u64, fields: &[Vec<u8>]) -> Vec<u8> {
    bytes(field, fields.concat())
}

fn body(api_version: &str, kind: &str, fields: &[Vec<u8>]) -> Vec<u8> {
    [MAGIC.to_vec(), message(1, &[bytes(1, api_version), bytes(2, kind)]), message(2, fields)].concat()
}

fn pod() -> Vec<u8> {
    let label = message(11, &[bytes(1, "app"), bytes(2, "web")]);
    let metadata = message(1, &[bytes(1, "web"), bytes(2, ""), bytes(8, ""), message(9, &[number(1, 60)]), label]);
    let limits = message(8, &[message(1, &[bytes(1, "cpu"), message(2, &[bytes(1, "2")])])]);
    let named_port = message(1, &[number(1, 1), number(2, 0), bytes(3, "http")]);
    let probe = message(10, &[message(1, &[message(3, &[named_port])])]);
    let container =
        message(2, &[bytes(4, "a"), bytes(4, ""), message(6, &[number(2, 0), number(3, 80)]), limits, probe]);
    let volume = message(1, &[bytes(1, "v"), message(2, &[message(2, &[])])]);
    let spec = message(2, &[volume, container, number(4, 0), number(11, 0), number(25, -5), number(200, 1)]);
    body("v1", "Pod", &[metadata, spec])
}

#[test]
fn a_pod_reads_as_its_json_without_the_zeros_of_unset_fields() {
    let expected = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "web", "deletionTimestamp": "1970-01-01T00:01:00Z", "labels": {"app": "web"}},
        "spec": {
            "volumes": [{"name": "v", "emptyDir": {}}],
            "containers": [{
                "args": ["a", ""],
                "ports": [{"containerPort": 80}],
                "resources": {"limits": {"cpu": "2"}},
                "livenessProbe": {"tcpSocket": {"port": "http"}},
            }],
            "terminationGracePeriodSeconds": 0,
            "priority": -5,
        },
    });
    assert_eq!(protobuf_to_json(&pod()).unwrap(), expected);
}

#[test]
fn delete_options_are_known_in_every_group() {
    let options = protobuf_to_json(&body("apps/v1", "DeleteOptions", &[number(1, 0)])).unwrap();
    assert_eq!(options["gracePeriodSeconds"], 0);
}

#[test]
fn a_definition_reads_with_every_form_of_its_schema() {
    let typed = |number, name| message(number, &[bytes(5, name)]);
    let property = |name, fields: &[Vec<u8>]| message(29, &[bytes(1, name), message(2, fields)]);
    let schema = [
        property("list", &[message(24, &[typed(1, "string")])]),
        property("tuple", &[message(24, &[typed(2, "string"), typed(2, "integer")])]),
        property("map", &[message(30, &[number(1, 1), typed(2, "integer")])]),
        property("closed", &[message(30, &[number(1, 0)]), message(8, &[bytes(1, "{}")])]),
        message(32, &[bytes(1, "list"), message(2, &[bytes(2, "map")])]),
    ];
    let spec = message(2, &[message(7, &[message(4, &[message(1, &schema)])])]);
    let definition = protobuf_to_json(&body("apiextensions.k8s.io/v1", "CustomResourceDefinition", &[spec])).unwrap();
    let expected = json!({"dependencies": {"list": ["map"]}, "properties": {
        "list": {"items": {"type": "string"}},
        "tuple": {"items": [{"type": "string"}, {"type": "integer"}]},
        "map": {"additionalProperties": {"type": "integer"}},
        "closed": {"additionalProperties": false, "default": {}},
    }});
    assert_eq!(definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"], expected);
}

#[test]
fn bad_bodies_are_refused_with_their_cause() {
    let nested = (0..1000).fold(Vec::new(), |inner, _| bytes(28, inner));
    let definition = message(2, &[message(7, &[message(4, &[bytes(1, nested)])])]);
    let cases = [
        (b"{}".to_vec(), "does not start"),
        (pod()[..40].to_vec(), "cut short"),
        (body("v1", "Gadget", &[]), "no kind \"Gadget\""),
        (body("v1", "Pod", &[number(1, 1)]), "where bytes belong"),
        (body("apiextensions.k8s.io/v1", "CustomResourceDefinition", &[definition]), "too deeply"),
    ];
    for (body, cause) in cases {
        let message = protobuf_to_json(&body).unwrap_err().message;
        assert!(message.contains(cause), "{message}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(2000) })]

    #[test]
    fn a_damaged_body_is_read_or_is_a_bad_request(at in 0..pod().len(), byte: u8) {
        let mut body = pod();
        body[at] = byte;
        match protobuf_to_json(&body) {
            Ok(object) => prop_assert!(object["kind"].is_string()),
            Err(error) => prop_assert_eq!(error.reason, muster_objects::Reason::BadRequest),
        }
    }
}
