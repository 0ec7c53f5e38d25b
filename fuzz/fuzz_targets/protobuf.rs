//! Any message is read or refused, and what is read has only known fields and one canonical form.

#![no_main]

use muster_schema::{Schema, protobuf_to_json};

const KINDS: [(&str, &str); 5] = [
    ("v1", "Pod"),
    ("v1", "Secret"),
    ("apps/v1", "StatefulSet"),
    ("events.k8s.io/v1", "Event"),
    ("apiextensions.k8s.io/v1", "CustomResourceDefinition"),
];

/// A length-delimited field of under 16 KiB.
fn field(number: u8, content: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2, content.len() as u8 | 0x80, (content.len() >> 7) as u8], content].concat()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = protobuf_to_json(input);
    let Some((choice, message)) = input.split_first() else { return };
    let (api_version, kind) = KINDS[usize::from(*choice) % KINDS.len()];
    let type_meta = [field(1, api_version.as_bytes()), field(2, kind.as_bytes())].concat();
    let body = [b"k8s\0".to_vec(), field(1, &type_meta), field(2, message)].concat();
    let (Ok(mut object), Some(schema)) = (protobuf_to_json(&body), Schema::of(api_version, kind)) else { return };
    let Ok(unknown) = schema.conform(&mut object, "") else { return };
    assert_eq!(unknown, Vec::<String>::new());
    let mut again = object.clone();
    assert_eq!(schema.conform(&mut again, ""), Ok(Vec::new()));
    assert_eq!(again, object);
});
