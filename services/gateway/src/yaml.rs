//! YAML in requests and replies. It is turned into JSON text piece by piece, since a tree would take many times the memory.

use std::fmt;

use muster_objects::{ApiError, Reason};
use serde::Serialize;
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, UserMessageFormatter};

use crate::body::MAX_BYTES;

const MAX_ALIASES: usize = 10_000;
/// Keys and values, with aliases expanded. The store takes half as many members.
const MAX_NODES: usize = 200_000;
/// The store's limit.
const MAX_DEPTH: usize = 100;
/// A reply does become a tree.
pub const MAX_REPLY_BYTES: usize = 4 * 1024 * 1024;

/// A repeated key is passed on, for the store to judge as it does in JSON.
pub fn to_json(body: &[u8]) -> Result<Vec<u8>, ApiError> {
    let options = serde_saphyr::options! {
        // Manifests write file modes as `0644`.
        legacy_octal_numbers: true,
        with_snippet: false,
        emit_comments: false,
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        budget: serde_saphyr::budget! {
            max_aliases: MAX_ALIASES,
            max_anchors: MAX_ALIASES,
            max_nodes: MAX_NODES,
            max_depth: MAX_DEPTH,
            max_total_scalar_bytes: MAX_BYTES,
            max_recorded_anchor_events: MAX_NODES,
            max_recorded_anchor_bytes: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    let mut json = Json(Vec::new());
    serde_saphyr::with_deserializer_from_slice_with_options(body, options, |yaml| json.deserialize(yaml)).map_err(
        |error| {
            let why = error.render_with_formatter(&UserMessageFormatter);
            ApiError::bad_request(format_args!("the body is not valid YAML: {why}"))
        },
    )?;
    Ok(json.0)
}

pub fn from_json(json: &[u8]) -> Result<String, ApiError> {
    let value: Value = serde_json::from_slice(json).map_err(ApiError::internal)?;
    serde_saphyr::to_string(&value).map_err(ApiError::internal)
}

pub fn reply_too_large() -> ApiError {
    let message = format!("a reply of over {MAX_REPLY_BYTES} bytes comes only as JSON: accept that, or set a limit");
    ApiError::new(Reason::NotAcceptable, message)
}

struct Json(Vec<u8>);

impl Json {
    fn write<E: Error>(&mut self, scalar: impl Serialize) -> Result<(), E> {
        serde_json::to_writer(&mut self.0, &scalar).map_err(E::custom)?;
        if self.0.len() > MAX_BYTES {
            Err(E::custom(format_args!("it expands to over {MAX_BYTES} bytes")))
        } else {
            Ok(())
        }
    }

    fn close(&mut self, bracket: u8) {
        self.0.pop_if(|last| *last == b',');
        self.0.push(bracket);
    }
}

impl<'de> DeserializeSeed<'de> for &mut Json {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<(), D::Error> {
        yaml.deserialize_any(self)
    }
}

macro_rules! write_scalars {
    ($($method:ident: $scalar:ty),*) => {$(
        fn $method<E: Error>(self, scalar: $scalar) -> Result<(), E> {
            self.write(scalar)
        }
    )*};
}

impl<'de> Visitor<'de> for &mut Json {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a value that JSON can hold")
    }

    write_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.write(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.0.push(b'[');
        while items.next_element_seed(&mut *self)?.is_some() {
            self.0.push(b',');
        }
        self.close(b']');
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        self.0.push(b'{');
        while let Some(key) = members.next_key::<String>()? {
            self.write(key)?;
            self.0.push(b':');
            members.next_value_seed(&mut *self)?;
            self.0.push(b',');
        }
        self.close(b'}');
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn converted(yaml: &str) -> Result<String, Reason> {
        to_json(yaml.as_bytes()).map(|json| String::from_utf8(json).unwrap()).map_err(|error| error.reason)
    }

    #[test]
    fn anchors_are_expanded_and_repeated_keys_are_passed_on() {
        let yaml = "a: &x {b: [1, ',', ~, []], c: {}}\nd: {<<: *x, b: 2}\n7: no\n7: 1.5\n";
        let json = r#"{"a":{"b":[1,",",null,[]],"c":{}},"d":{"b":2,"c":{}},"7":false,"7":1.5}"#;
        assert_eq!(converted(yaml).unwrap(), json);
        assert!(converted(&format!("a: &x 1\nb: [{}]", "*x,".repeat(MAX_ALIASES))).is_ok());
    }

    #[test]
    fn aliases_and_nesting_are_bounded() {
        let doubling = |first: &str| {
            let levels = (1..40).map(|level| format!("k{level}: &k{level} [*k{0}, *k{0}]\n", level - 1));
            format!("k0: &k0 {first}\n{}", String::from_iter(levels))
        };
        let many = format!("a: &x 1\nb: [{}]", "*x,".repeat(MAX_ALIASES + 1));
        let deep = format!("{}1", "- ".repeat(MAX_DEPTH + 1));
        for yaml in [doubling("[]"), doubling(&"x".repeat(50_000)), many, deep, "[".repeat(100_000)] {
            assert_eq!(converted(&yaml), Err(Reason::BadRequest));
        }
    }

    #[test]
    fn text_that_looks_like_something_else_stays_text_in_a_reply() {
        let object = json!({"data": ["no", "y", "0644", "1e3", "~", "a: b\n c\n", ""], "on": {}}).to_string();
        assert_eq!(converted(&from_json(object.as_bytes()).unwrap()).unwrap(), object);
    }
}
