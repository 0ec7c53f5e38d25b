//! Finds the fields that a body sets twice. A parser keeps the last value, and says nothing.

use std::collections::HashSet;
use std::fmt::{self, Write};

use muster_objects::ApiError;
use muster_objects::error::shortened;
use muster_proto::v1::{FieldValidation, WriteOptions};
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

const MAX_REPORTS: usize = 32;
const MAX_PATH_BYTES: usize = 200;

/// Gives warnings. A write that neither names a manager nor is strict comes from a service, and is spared the search.
pub fn check(json: &[u8], options: &WriteOptions) -> Result<Vec<String>, ApiError> {
    let is_strict = options.field_validation() == FieldValidation::Strict;
    if options.field_validation() == FieldValidation::Ignore || (options.field_manager.is_empty() && !is_strict) {
        return Ok(Vec::new());
    }
    let mut search = Search::default();
    // Whoever parses the body reports its syntax.
    let _ = (&mut search).deserialize(&mut serde_json::Deserializer::from_slice(json));
    if is_strict && !search.found.is_empty() {
        return Err(ApiError::bad_request(format_args!("strict decoding error: {}", search.found.join(", "))));
    }
    Ok(search.found)
}

#[derive(Default)]
struct Search {
    path: String,
    found: Vec<String>,
}

impl<'de> DeserializeSeed<'de> for &mut Search {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! pass_over {
    ($($method:ident($($single:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $single)?) -> Result<(), E> { Ok(()) })*
    };
}

impl<'de> Visitor<'de> for &mut Search {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("JSON")
    }

    pass_over!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let parent = self.path.len();
        for index in 0_usize.. {
            let _ = write!(self.path, "[{index}]");
            let item = items.next_element_seed(&mut *self)?;
            self.path.truncate(parent);
            if item.is_none() {
                break;
            }
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        let (parent, mut seen) = (self.path.len(), HashSet::new());
        while let Some(name) = members.next_key::<String>()? {
            self.path.extend([if parent == 0 { "" } else { "." }, &name]);
            if !seen.insert(name) && self.found.len() < MAX_REPORTS {
                self.found.push(format!("duplicate field {:?}", shortened(self.path.clone(), MAX_PATH_BYTES)));
            }
            members.next_value_seed(&mut *self)?;
            self.path.truncate(parent);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_field_is_named_refused_or_ignored_as_asked() {
        let json = br#"{"a": 1, "spec": {"items": [null, {"b": 1.5, "c": "b", "b": true}]}, "a": -1}"#;
        let check = |validation: FieldValidation| {
            let options =
                WriteOptions { field_validation: validation.into(), field_manager: "me".into(), ..Default::default() };
            check(json, &options)
        };
        let found = [r#"duplicate field "spec.items[1].b""#, r#"duplicate field "a""#];
        assert_eq!(check(FieldValidation::Warn).unwrap(), found);
        assert!(check(FieldValidation::Strict).unwrap_err().message.ends_with(&found.join(", ")));
        assert_eq!(check(FieldValidation::Ignore), Ok(Vec::new()));
    }
}
