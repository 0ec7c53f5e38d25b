//! How a value divides into parts that can have different owners, whether the table or a definition describes it.

use serde_json::{Map, Value};

use crate::table::{Field, Shape, TypeId, Zero};
use crate::{Schema, Topology, scalar};

const OBJECT_META: &str = "apimachinery.pkg.apis.meta.v1.ObjectMeta";

/// A schema, as server-side apply sees it.
#[derive(Clone, Copy)]
pub struct Layout<'a>(Node<'a>);

#[derive(Clone, Copy)]
enum Node<'a> {
    /// With the field that holds it, if one does.
    Table(Shape, Option<&'static Field>),
    Custom(&'a dyn Topology),
    /// A custom object with `apiVersion`, `kind` and `metadata`.
    Resource(&'a dyn Topology),
    /// No schema describes it: its objects divide, and its lists do not.
    Free,
}

/// Where an object's member stands in its schema.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    Declared,
    /// A map's.
    Entry,
    Unknown,
}

/// How a list's items are told apart: by these members, or by their whole value if there are none.
pub(super) struct Items<'a> {
    pub layout: Layout<'a>,
    keys: Vec<&'a str>,
}

impl<'a> Layout<'a> {
    pub fn of(schema: Schema) -> Self {
        Self(Node::Table(schema.0, None))
    }

    /// A custom resource's.
    pub fn custom(root: &'a dyn Topology) -> Self {
        Self(Node::Resource(root))
    }

    fn within(schema: &'a dyn Topology) -> Self {
        Self(if schema.is_resource() { Node::Resource(schema) } else { Node::Custom(schema) })
    }

    pub(super) fn member(self, name: &str) -> (Self, Standing) {
        let table = |shape| Self(Node::Table(shape, None));
        let free = |standing| (Self(Node::Free), standing);
        match self.0 {
            Node::Table(Shape::Struct(id), _) => id.field(name).map_or(free(Standing::Unknown), |field| {
                (Self(Node::Table(field.shape, Some(field))), Standing::Declared)
            }),
            Node::Table(Shape::Map(values), _) => (table(values.shape()), Standing::Entry),
            Node::Resource(_) if name == "metadata" => {
                (table(TypeId::named(OBJECT_META).map_or(Shape::Any, Shape::Struct)), Standing::Declared)
            }
            Node::Resource(_) if matches!(name, "apiVersion" | "kind") => (table(Shape::String), Standing::Declared),
            Node::Custom(schema) | Node::Resource(schema) => match (schema.property(name), schema.element()) {
                (Some(property), _) => (Self::within(property), Standing::Declared),
                (_, Some(values)) => (Self::within(values), Standing::Entry),
                _ => free(if schema.is_open() { Standing::Entry } else { Standing::Unknown }),
            },
            Node::Table(..) | Node::Free => free(Standing::Entry),
        }
    }

    /// Whether the members of an object here are owned one by one.
    pub(super) fn divides_objects(self) -> bool {
        match self.0 {
            Node::Table(shape, field) => match (shape, field.map_or("", |field| field.merge().map_type.get())) {
                (Shape::Struct(id), "") => !id.get().atomic,
                (Shape::Struct(_) | Shape::Map(_), map_type) => map_type != "atomic",
                _ => false,
            },
            Node::Custom(schema) | Node::Resource(schema) => schema.merge_type() != "atomic",
            Node::Free => true,
        }
    }

    pub(super) fn element(self) -> Self {
        match self.0 {
            Node::Table(Shape::List(element), _) => Self(Node::Table(element.shape(), None)),
            Node::Custom(schema) => schema.element().map_or(Self(Node::Free), Self::within),
            _ => Self(Node::Free),
        }
    }

    /// `None` unless the items of a list here are owned one by one.
    pub(super) fn items(self) -> Option<Items<'a>> {
        let keys = match self.0 {
            Node::Table(Shape::List(_), Some(field)) => match field.merge().list_type.get() {
                "map" => field.merge().list_keys.get().split(',').collect(),
                "set" => Vec::new(),
                _ => return None,
            },
            Node::Custom(schema) if matches!(schema.merge_type(), "map" | "set") => schema.list_keys(),
            _ => return None,
        };
        Some(Items { layout: self.element(), keys })
    }

    /// Whether Go writes the field even when it is unset, so that nobody ever adds or removes the field itself.
    pub(super) fn is_always_present(self) -> bool {
        matches!(self.0, Node::Table(_, Some(field)) if field.zero == Zero::Written)
    }

    /// Respells a single value as it would be stored, or says what belongs here.
    pub(super) fn conform_single(self, value: &mut Value) -> Result<(), &'static str> {
        match (self.0, &*value) {
            (_, Value::Null)
            | (Node::Table(Shape::Struct(_) | Shape::Map(_), _), Value::Object(_))
            | (Node::Table(Shape::List(_), _), Value::Array(_)) => Ok(()),
            (Node::Table(shape, _), _) => scalar::conform(shape, value),
            _ => Ok(()),
        }
    }

    /// What a list's key counts as when an item leaves it out.
    fn default_key(self) -> Option<Value> {
        match self.0 {
            Node::Table(_, Some(field)) if field.name.get() == "protocol" => Some("TCP".into()),
            Node::Table(shape, Some(field)) if field.zero != Zero::Distinct => Some(scalar::zero(shape)),
            Node::Custom(schema) => schema.default_value().cloned(),
            _ => None,
        }
    }
}

impl Items<'_> {
    /// The step from the list to this item.
    pub fn step(&self, item: &Value) -> String {
        if self.keys.is_empty() { format!("v:{item}") } else { format!("k:{}", Value::Object(self.keys_of(item))) }
    }

    /// Why the item cannot be told from others, if it cannot.
    pub fn fault(&self, item: &Value) -> Option<String> {
        if item.is_null() {
            Some("a list that merges cannot hold null".into())
        } else if self.keys.is_empty() || (item.is_object() && !self.keys_of(item).is_empty()) {
            None
        } else {
            Some(format!("associative list with keys has an element that omits all key fields {:?}", self.keys))
        }
    }

    fn keys_of(&self, item: &Value) -> Map<String, Value> {
        let value_of = |key: &str| {
            item.get(key).filter(|value| !value.is_null()).cloned().or_else(|| self.layout.member(key).0.default_key())
        };
        self.keys.iter().filter_map(|key| Some(((*key).to_owned(), value_of(key)?))).collect()
    }
}
