//! Walks a value beside its schema, and brings it to canonical form.

use std::fmt;

use muster_objects::Cause;
use muster_objects::error::shortened;
use serde_json::{Map, Value};

use crate::scalar;
use crate::table::{Field, Shape, TypeId, Zero};

/// More than anyone reads. It bounds what a hostile object can make the server collect and send back.
const MAX_REPORTS: usize = 32;
const MAX_PATH_BYTES: usize = 200;

pub fn conform(shape: Shape, value: &mut Value, path: &str) -> Result<Vec<String>, Vec<Cause>> {
    let mut walk = Walk::default();
    walk.value(shape, value, &Path::Root(path));
    if walk.faults.is_empty() { Ok(walk.unknown) } else { Err(walk.faults) }
}

/// Where the walk is. It lives on the stack, and becomes text only for a report.
enum Path<'a> {
    Root(&'a str),
    Member(&'a Path<'a>, &'a str),
    Key(&'a Path<'a>, &'a str),
    Index(&'a Path<'a>, usize),
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Root(name) | Self::Member(Self::Root(""), name) => out.write_str(name),
            Self::Member(parent, name) => write!(out, "{parent}.{name}"),
            Self::Key(parent, key) => write!(out, "{parent}[{key}]"),
            Self::Index(parent, index) => write!(out, "{parent}[{index}]"),
        }
    }
}

#[derive(Default)]
struct Walk {
    unknown: Vec<String>,
    faults: Vec<Cause>,
}

impl Walk {
    fn value(&mut self, shape: Shape, value: &mut Value, path: &Path) {
        // As in Go, a null in a list or map stands for the zero value.
        if value.is_null() {
            *value = scalar::zero(shape);
        }
        match (shape, &mut *value) {
            (Shape::Struct(id), Value::Object(members)) => self.members(id, members, path),
            (Shape::Map(values), Value::Object(entries)) => {
                for (key, value) in entries {
                    self.value(values.shape(), value, &Path::Key(path, key));
                }
            }
            (Shape::List(element), Value::Array(items)) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.value(element.shape(), item, &Path::Index(path, index));
                }
            }
            _ => {
                if let Err(why) = scalar::conform(shape, value)
                    && self.faults.len() < MAX_REPORTS
                {
                    self.faults.push(Cause::invalid(path, &*value, why));
                }
            }
        }
    }

    fn members(&mut self, id: TypeId, members: &mut Map<String, Value>, path: &Path) {
        let mut written = 0;
        members.retain(|name, value| {
            let path = Path::Member(path, name);
            let Some(field) = id.field(name) else {
                if self.unknown.len() < MAX_REPORTS {
                    self.unknown.push(shortened(path.to_string(), MAX_PATH_BYTES));
                }
                return false;
            };
            if value.is_null() {
                return false;
            }
            self.value(field.shape, value, &path);
            written += usize::from(is_always_written(field));
            !is_omitted(field, value)
        });
        let always_written = id.fields().iter().filter(|field| is_always_written(field));
        if written < always_written.clone().count() {
            for field in always_written {
                let name = field.name.get();
                if !members.contains_key(name) {
                    self.value(field.shape, members.entry(name).or_insert(Value::Null), &Path::Member(path, name));
                }
            }
        }
    }
}

/// The shapes left out here are those whose zero Go writes as null.
fn is_always_written(field: &Field) -> bool {
    use Shape::{Any, Bytes, List, Map, MicroTime, Time, Union};
    field.zero == Zero::Written && !matches!(field.shape, List(_) | Map(_) | Bytes | Time | MicroTime | Any | Union)
}

fn is_omitted(field: &Field, value: &Value) -> bool {
    match field.shape {
        Shape::List(_) | Shape::Map(_) | Shape::Bytes | Shape::Time | Shape::MicroTime => {
            scalar::is_zero(field.shape, value)
        }
        Shape::Struct(_) | Shape::Any | Shape::Union => false,
        shape => field.zero == Zero::Omitted && scalar::is_zero(shape, value),
    }
}

#[cfg(test)]
pub mod tests;
