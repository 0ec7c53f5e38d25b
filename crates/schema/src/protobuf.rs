//! Reads request bodies in Kubernetes' protobuf encoding, guided by the table.

use std::cell::Cell;

use base64::Engine;
use jiff::Timestamp;
use muster_objects::ApiError;
use prost::encoding::decode_varint;
use serde_json::{Map, Value};

use crate::scalar::{self, BASE64};
use crate::table::{Field, Shape, TypeId, Zero};

const MAGIC: &[u8] = b"k8s\0";
const JSON_SCHEMA: &str = "apiextensions-apiserver.pkg.apis.apiextensions.v1.JSONSchemaProps";
/// Only custom resource schemas nest without end. This keeps them within what the JSON parser reads back.
const MAX_DEPTH: usize = 60;

/// Two bytes can make a value of hundreds, so the limit on a body's size does not bound the memory that it takes.
const MAX_VALUES: usize = 100_000;

/// How deep the reader is, and how many values it has made in all.
#[derive(Clone, Copy)]
struct Depth<'a> {
    levels: usize,
    values: &'a Cell<usize>,
}

type Decoded<T> = Result<T, &'static str>;

/// The JSON form of an `application/vnd.kubernetes.protobuf` body. Unknown field numbers are skipped.
pub fn protobuf_to_json(body: &[u8]) -> Result<Value, ApiError> {
    let malformed = |why| ApiError::bad_request(format_args!("the body is not valid Kubernetes protobuf: {why}"));
    let (api_version, kind, message) = open_envelope(body).map_err(malformed)?;
    // Every group has the options of its requests under its own version.
    let options = || (kind == "DeleteOptions").then(|| TypeId::named("apimachinery.pkg.apis.meta.v1.DeleteOptions"))?;
    let Some(id) = TypeId::of_kind(api_version, kind).or_else(options) else {
        return Err(ApiError::bad_request(format_args!("no kind {kind:?} is known in version {api_version:?}")));
    };
    let mut members = read_struct(id, message, Depth { levels: 0, values: &Cell::new(0) }).map_err(malformed)?;
    members.insert("apiVersion".into(), api_version.into());
    members.insert("kind".into(), kind.into());
    Ok(Value::Object(members))
}

fn open_envelope(body: &[u8]) -> Decoded<(&str, &str, &[u8])> {
    let envelope = body.strip_prefix(MAGIC).ok_or("it does not start with \"k8s\\0\"")?;
    let type_meta = bytes_at(envelope, 1)?;
    Ok((text(bytes_at(type_meta, 1)?)?, text(bytes_at(type_meta, 2)?)?, bytes_at(envelope, 2)?))
}

/// One value as the wire carries it.
#[derive(Clone, Copy)]
enum Wire<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

impl<'a> Wire<'a> {
    fn number(self) -> Decoded<u64> {
        if let Self::Number(number) = self { Ok(number) } else { Err("a field holds bytes where a number belongs") }
    }

    fn bytes(self) -> Decoded<&'a [u8]> {
        if let Self::Bytes(bytes) = self { Ok(bytes) } else { Err("a field holds a number where bytes belong") }
    }
}

fn each_field<'a>(mut message: &'a [u8], mut visit: impl FnMut(u64, Wire<'a>) -> Decoded<()>) -> Decoded<()> {
    const CUT_SHORT: &str = "a field is cut short";
    let varint = |rest: &mut &[u8]| decode_varint(rest).map_err(|_| CUT_SHORT);
    let take = |rest: &mut &'a [u8], length: u64| {
        usize::try_from(length).ok().and_then(|length| rest.split_off(..length)).ok_or(CUT_SHORT)
    };
    let fixed = |bytes: &[u8]| Wire::Number(bytes.iter().rev().fold(0, |sum, byte| sum << 8 | u64::from(*byte)));
    while !message.is_empty() {
        let tag = varint(&mut message)?;
        let value = match tag & 7 {
            0 => Wire::Number(varint(&mut message)?),
            1 => fixed(take(&mut message, 8)?),
            2 => Wire::Bytes(varint(&mut message).and_then(|length| take(&mut message, length))?),
            5 => fixed(take(&mut message, 4)?),
            _ => return Err("a field has an unknown wire type"),
        };
        visit(tag >> 3, value)?;
    }
    Ok(())
}

fn last(message: &[u8], wanted: u64) -> Decoded<Option<Wire<'_>>> {
    let mut found = None;
    each_field(message, |number, value| {
        found = if number == wanted { Some(value) } else { found };
        Ok(())
    })?;
    Ok(found)
}

fn bytes_at(message: &[u8], number: u64) -> Decoded<&[u8]> {
    last(message, number)?.map_or(Ok(&[]), Wire::bytes)
}

fn number_at(message: &[u8], number: u64) -> Decoded<u64> {
    last(message, number)?.map_or(Ok(0), Wire::number)
}

fn text(bytes: &[u8]) -> Decoded<&str> {
    str::from_utf8(bytes).map_err(|_| "a string is not UTF-8")
}

fn read_struct(id: TypeId, message: &[u8], depth: Depth) -> Decoded<Map<String, Value>> {
    if depth.levels > MAX_DEPTH {
        return Err("its messages are nested too deeply");
    }
    let mut members = Map::new();
    read_members(id, &[], message, &mut members, Depth { levels: depth.levels + 1, ..depth })?;
    Ok(members)
}

/// `within` holds the numbers of the inlined messages that lead to this one.
fn read_members(
    id: TypeId,
    within: &[u8],
    message: &[u8],
    members: &mut Map<String, Value>,
    depth: Depth,
) -> Decoded<()> {
    each_field(message, |number, wire| {
        let leads_here = |field: &&Field| match field.numbers.strip_prefix(within) {
            Some([next, ..]) => *next != 0 && u64::from(*next) == number,
            _ => false,
        };
        let Some(field) = id.fields().iter().find(leads_here) else { return Ok(()) };
        match field.numbers.split_at(within.len() + 1) {
            (inlined, [1..=u8::MAX, ..]) => read_members(id, inlined, wire.bytes()?, members, depth),
            _ => read_member(field, wire, members, depth),
        }
    })
}

fn read_member(field: &Field, wire: Wire, members: &mut Map<String, Value>, depth: Depth) -> Decoded<()> {
    let member = members.entry(field.name.get()).or_insert_with(|| scalar::zero(field.shape));
    match (field.shape, &mut *member) {
        (Shape::List(element), Value::Array(items)) if !field.wrapped => {
            items.push(read(element.shape(), wire, depth)?)
        }
        (Shape::Map(values), Value::Object(entries)) => {
            let entry = wire.bytes()?;
            let value = read_held(field, values.shape(), Wire::Bytes(bytes_at(entry, 2)?), depth)?;
            entries.insert(text(bytes_at(entry, 1)?)?.into(), value);
        }
        (shape, _) => *member = read_held(field, shape, wire, depth)?,
    }
    // Go writes every field that is not a pointer, set or not.
    if member.is_null() || (field.zero == Zero::Omitted && scalar::is_zero(field.shape, member)) {
        members.remove(field.name.get());
    }
    Ok(())
}

/// A field's value, or one of its map's. A union is a message with a field for each form, so only the name of the field
/// that holds it tells how to read it.
fn read_held(field: &Field, shape: Shape, wire: Wire, depth: Depth) -> Decoded<Value> {
    if shape != Shape::Union {
        return read(shape, wire, depth);
    }
    let schema = TypeId::named(JSON_SCHEMA).map_or(Shape::Any, Shape::Struct);
    let message = wire.bytes()?;
    let item = match field.name.get() {
        "items" => schema,
        "dependencies" => Shape::String,
        _ => {
            let allows = Wire::Number(number_at(message, 1)?);
            return last(message, 2)?.map_or_else(|| read(Shape::Bool, allows, depth), |it| read(schema, it, depth));
        }
    };
    match (read_repeated(item, message, 2, depth)?, last(message, 1)?) {
        (items, Some(single)) if items.is_empty() => read(schema, single, depth),
        (items, _) => Ok(Value::Array(items)),
    }
}

fn read_repeated(shape: Shape, message: &[u8], wanted: u64, depth: Depth) -> Decoded<Vec<Value>> {
    let mut items = Vec::new();
    each_field(message, |number, item| {
        if number == wanted {
            items.push(read(shape, item, depth)?);
        }
        Ok(())
    })?;
    Ok(items)
}

fn read(shape: Shape, wire: Wire, depth: Depth) -> Decoded<Value> {
    if depth.values.replace(depth.values.get() + 1) >= MAX_VALUES {
        return Err("it holds too many values");
    }
    Ok(match shape {
        Shape::Bool => (wire.number()? != 0).into(),
        Shape::Int32 => (wire.number()? as i32).into(),
        Shape::Int64 => wire.number()?.cast_signed().into(),
        Shape::Double => f64::from_bits(wire.number()?).into(),
        Shape::String => text(wire.bytes()?)?.into(),
        Shape::Bytes => BASE64.encode(wire.bytes()?).into(),
        Shape::Quantity => text(bytes_at(wire.bytes()?, 1)?)?.into(),
        Shape::Time | Shape::MicroTime => read_time(shape, wire.bytes()?)?,
        Shape::IntOrString => match number_at(wire.bytes()?, 1)? {
            0 => (number_at(wire.bytes()?, 2)? as i32).into(),
            _ => text(bytes_at(wire.bytes()?, 3)?)?.into(),
        },
        Shape::Any => match bytes_at(wire.bytes()?, 1)? {
            [] => Value::Null,
            json => serde_json::from_slice(json).map_err(|_| "an embedded value is not JSON")?,
        },
        Shape::Struct(id) => Value::Object(read_struct(id, wire.bytes()?, depth)?),
        // A list that is not itself a repeated field is the first field of a message.
        Shape::List(element) => Value::Array(read_repeated(element.shape(), wire.bytes()?, 1, depth)?),
        Shape::Map(_) | Shape::Union => return Err("it holds a value that must be sent as JSON"),
    })
}

fn read_time(shape: Shape, message: &[u8]) -> Decoded<Value> {
    if message.is_empty() {
        return Ok(Value::Null);
    }
    let (seconds, nanos) = (number_at(message, 1)?.cast_signed(), number_at(message, 2)? as i32);
    let time = Timestamp::new(seconds, nanos).map_err(|_| "a time is out of range")?;
    Ok(if shape == Shape::Time { format!("{time:.0}") } else { format!("{time:.6}") }.into())
}

#[cfg(test)]
mod tests;
