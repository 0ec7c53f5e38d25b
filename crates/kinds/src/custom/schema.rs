//! A structural schema, compiled. Most nodes only name a type, so the rarer keywords are kept out of line.

use muster_schema::Topology;
use serde_json::{Map, Value};

use super::pattern::Pattern;
use crate::json::Read;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Type {
    #[default]
    Any,
    Array,
    Boolean,
    Integer,
    IntOrString,
    Number,
    Object,
    String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum ListType {
    #[default]
    Atomic,
    Set,
    Map,
}

#[derive(Debug, Default)]
pub struct Node {
    pub(super) r#type: Type,
    pub(super) list_type: ListType,
    pub(super) is_atomic_map: bool,
    pub(super) is_nullable: bool,
    pub(super) keeps_unknown: bool,
    /// It has `apiVersion`, `kind` and `metadata`, whether or not its properties say so.
    pub(super) is_resource: bool,
    /// Sorted by name.
    pub(super) properties: Box<[(Box<str>, Node)]>,
    /// Of a list's items, or of a map's values.
    pub(super) each: Option<Box<Node>>,
    /// With its size as JSON.
    pub(super) default: Option<Box<(Value, usize)>>,
    pub(super) required: Box<[Box<str>]>,
    pub(super) list_keys: Box<[Box<str>]>,
    pub(super) checks: Box<[Check]>,
}

#[derive(Debug)]
pub(super) enum Check {
    Enum(Box<[Value]>),
    Format(Box<str>),
    Pattern(Box<Pattern>),
    Minimum { bound: f64, is_exclusive: bool },
    Maximum { bound: f64, is_exclusive: bool },
    MultipleOf(f64),
    AtLeast(Measure, u64),
    AtMost(Measure, u64),
    AllOf(Box<[Node]>),
    AnyOf(Box<[Node]>),
    OneOf(Box<[Node]>),
    Not(Box<Node>),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Measure {
    Length,
    Items,
    Properties,
}

impl Node {
    pub(super) fn root(schema: &Value) -> Self {
        Self { is_resource: true, ..Self::compile(schema) }
    }

    /// It passes over whatever is malformed, since a definition is validated before it is stored.
    pub(crate) fn compile(schema: &Value) -> Self {
        let names = |keyword: &str| schema[keyword].items().iter().map(|name| name.text().into()).collect();
        let each = schema.get("items").or(schema.get("additionalProperties")).filter(|each| **each != false);
        let property = |(name, schema): (&String, &Value)| (name.as_str().into(), Self::compile(schema));
        Self {
            r#type: match schema["type"].text() {
                _ if schema["x-kubernetes-int-or-string"] == true => Type::IntOrString,
                "array" => Type::Array,
                "boolean" => Type::Boolean,
                "integer" => Type::Integer,
                "number" => Type::Number,
                "object" => Type::Object,
                "string" => Type::String,
                _ => Type::Any,
            },
            list_type: match schema["x-kubernetes-list-type"].text() {
                "set" => ListType::Set,
                "map" => ListType::Map,
                _ => ListType::Atomic,
            },
            is_atomic_map: schema["x-kubernetes-map-type"] == "atomic",
            // The schema `true`, as in `additionalProperties: true`, takes anything.
            is_nullable: schema["nullable"] == true || *schema == true,
            keeps_unknown: schema["x-kubernetes-preserve-unknown-fields"] == true || *schema == true,
            is_resource: schema["x-kubernetes-embedded-resource"] == true,
            properties: schema["properties"].entries().map(property).collect(),
            each: each.map(|each| Box::new(Self::compile(each))),
            default: (schema.get("default").filter(|default| !default.is_null()))
                .map(|default| Box::new((default.clone(), default.to_string().len()))),
            required: names("required"),
            list_keys: names("x-kubernetes-list-map-keys"),
            checks: schema.as_object().map(checks).unwrap_or_default(),
        }
    }

    pub(super) fn property(&self, name: &str) -> Option<&Self> {
        let found = self.properties.binary_search_by(|(each, _)| (**each).cmp(name)).ok()?;
        self.properties.get(found).map(|(_, node)| node)
    }

    /// The schema of an object's member, or of a map's value.
    pub(super) fn member(&self, name: &str) -> Option<&Self> {
        self.property(name).or(self.each.as_deref().filter(|_| self.r#type != Type::Array))
    }
}

impl Topology for Node {
    fn property(&self, name: &str) -> Option<&dyn Topology> {
        Some(Self::property(self, name)?)
    }

    fn element(&self) -> Option<&dyn Topology> {
        Some(self.each.as_deref()?)
    }

    fn merge_type(&self) -> &str {
        match self.list_type {
            ListType::Set => "set",
            ListType::Map => "map",
            ListType::Atomic if self.is_atomic_map => "atomic",
            ListType::Atomic => "",
        }
    }

    fn list_keys(&self) -> Vec<&str> {
        self.list_keys.iter().map(|key| &**key).collect()
    }

    fn default_value(&self) -> Option<&Value> {
        self.default.as_deref().map(|(value, _)| value)
    }

    fn is_open(&self) -> bool {
        self.keeps_unknown
    }

    fn is_resource(&self) -> bool {
        self.is_resource
    }
}

fn checks(schema: &Map<String, Value>) -> Box<[Check]> {
    let is_set = |keyword: &str| schema.get(keyword).is_some_and(|value| *value == true);
    let check = |(keyword, value): (&String, &Value)| {
        let nodes = || value.items().iter().map(Node::compile).collect();
        Some(match keyword.as_str() {
            _ if value.is_blank() => return None,
            "enum" => Check::Enum(value.items().into()),
            "format" => Check::Format(value.text().into()),
            "pattern" => Check::Pattern(Box::new(Pattern::new(value.text()))),
            "minimum" => Check::Minimum { bound: value.as_f64()?, is_exclusive: is_set("exclusiveMinimum") },
            "maximum" => Check::Maximum { bound: value.as_f64()?, is_exclusive: is_set("exclusiveMaximum") },
            "multipleOf" => Check::MultipleOf(value.as_f64()?),
            "minLength" => Check::AtLeast(Measure::Length, value.as_u64()?),
            "maxLength" => Check::AtMost(Measure::Length, value.as_u64()?),
            "minItems" => Check::AtLeast(Measure::Items, value.as_u64()?),
            "maxItems" => Check::AtMost(Measure::Items, value.as_u64()?),
            "minProperties" => Check::AtLeast(Measure::Properties, value.as_u64()?),
            "maxProperties" => Check::AtMost(Measure::Properties, value.as_u64()?),
            "allOf" => Check::AllOf(nodes()),
            "anyOf" => Check::AnyOf(nodes()),
            "oneOf" => Check::OneOf(nodes()),
            "not" => Check::Not(Box::new(Node::compile(value))),
            _ => return None,
        })
    };
    schema.iter().filter_map(check).collect()
}
