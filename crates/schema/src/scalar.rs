//! The zero values of all shapes, and the canonical spelling of single values.

use std::fmt::{self, Display, Write};

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use jiff::Timestamp;
use muster_objects::Quantity;
use serde_json::{Map, Value};

use crate::table::Shape;

/// As lenient as Go's decoder about the unused bits of the last character.
pub const BASE64: GeneralPurpose =
    GeneralPurpose::new(&STANDARD, GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true));

/// Go's zero times, which it writes as null.
const ZERO_TIME: &str = "0001-01-01T00:00:00Z";
const ZERO_MICRO_TIME: &str = "0001-01-01T00:00:00.000000Z";

pub fn zero(shape: Shape) -> Value {
    match shape {
        Shape::Bool => false.into(),
        Shape::Int32 | Shape::Int64 | Shape::Double | Shape::IntOrString => 0.into(),
        Shape::String | Shape::Bytes => "".into(),
        Shape::Quantity => "0".into(),
        Shape::Time => ZERO_TIME.into(),
        Shape::MicroTime => ZERO_MICRO_TIME.into(),
        Shape::Any | Shape::Union => Value::Null,
        Shape::List(_) => Value::Array(Vec::new()),
        Shape::Map(_) | Shape::Struct(_) => Value::Object(Map::new()),
    }
}

/// Whether a value in canonical form is its shape's zero.
pub fn is_zero(shape: Shape, value: &Value) -> bool {
    match (shape, value) {
        (Shape::Quantity, Value::String(text)) => text == "0",
        (Shape::Time, Value::String(text)) => text == ZERO_TIME,
        (Shape::MicroTime, Value::String(text)) => text == ZERO_MICRO_TIME,
        (_, Value::String(text)) => text.is_empty(),
        (_, Value::Null) => true,
        (_, Value::Bool(flag)) => !flag,
        (_, Value::Number(number)) => number.as_f64() == Some(0.0),
        (_, Value::Array(items)) => items.is_empty(),
        (_, Value::Object(members)) => members.is_empty(),
    }
}

/// Respells a single value, or says what it must be.
pub fn conform(shape: Shape, value: &mut Value) -> Result<(), &'static str> {
    let conformed = match (shape, &mut *value) {
        (Shape::Any | Shape::Union, _)
        | (Shape::Bool, Value::Bool(_))
        | (Shape::String | Shape::IntOrString, Value::String(_)) => Some(()),
        (Shape::Int32 | Shape::IntOrString, _) => {
            integer(value).and_then(|number| i32::try_from(number).ok()).map(|number| *value = number.into())
        }
        (Shape::Int64, _) => integer(value).map(|number| *value = number.into()),
        (Shape::Double, Value::Number(_)) => {
            *value = integer(value).map_or_else(|| value.take(), Value::from);
            Some(())
        }
        (Shape::Bytes, Value::String(text)) => {
            text.retain(|each| !matches!(each, '\r' | '\n'));
            BASE64.decode(&text).ok().map(|bytes| *text = BASE64.encode(bytes))
        }
        (Shape::Quantity, Value::String(text)) => {
            text.trim().parse().ok().map(|amount: Quantity| respell(text, amount))
        }
        (Shape::Quantity, Value::Number(number)) => {
            number.to_string().parse().ok().map(|amount: Quantity| *value = amount.to_string().into())
        }
        (Shape::Time, Value::String(text)) => time(text).map(|time| respell(text, format_args!("{time:.0}"))),
        (Shape::MicroTime, Value::String(text)) => time(text).map(|time| respell(text, format_args!("{time:.6}"))),
        _ => None,
    };
    conformed.ok_or_else(|| expectation(shape))
}

fn expectation(shape: Shape) -> &'static str {
    match shape {
        Shape::Bool => "must be true or false",
        Shape::Int32 => "must be an integer that fits in 32 bits",
        Shape::Int64 => "must be an integer that fits in 64 bits",
        Shape::Double => "must be a number",
        Shape::String => "must be a string",
        Shape::Bytes => "must be a string in base64",
        Shape::Quantity => "must be a quantity: a number with an optional suffix, such as 250m, 2 or 512Mi",
        Shape::Time | Shape::MicroTime => "must be an RFC 3339 time, such as 2026-01-02T03:04:05Z",
        Shape::IntOrString => "must be a string, or an integer that fits in 32 bits",
        Shape::List(_) => "must be a list",
        Shape::Map(_) | Shape::Struct(_) | Shape::Any | Shape::Union => "must be an object",
    }
}

/// A whole number, also when it is written as `3.0`, up to where a float is exact.
fn integer(value: &Value) -> Option<i64> {
    let exact = |float: &f64| float.fract() == 0.0 && float.abs() < 2f64.powi(53);
    value.as_i64().or_else(|| value.as_f64().filter(exact).map(|float| float as i64))
}

/// Go cannot read a year before zero, so one such time would break every list that holds it.
fn time(text: &str) -> Option<Timestamp> {
    const YEAR_ZERO: i64 = -62_167_219_200;
    text.parse().ok().filter(|time: &Timestamp| time.as_second() > YEAR_ZERO)
}

/// Rewrites the text in its own buffer.
fn respell(text: &mut String, canonical: impl Display) {
    text.clear();
    let _: fmt::Result = write!(text, "{canonical}");
}
