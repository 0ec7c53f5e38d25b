//! Validation of a definition's schema. It must be structural: it names a type for every field outside `allOf` and its
//! like, and inside those it only narrows values. Pruning and defaults rely on that.

use serde_json::Value;

use crate::custom::{self, Node, pattern};
use crate::field::Field;
use crate::json::Read;

const EMBEDDED: &str = "x-kubernetes-embedded-resource";
const INT_OR_STRING: &str = "x-kubernetes-int-or-string";
const KEEPS_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";
const LIST_KEYS: &str = "x-kubernetes-list-map-keys";
const LIST_TYPE: &str = "x-kubernetes-list-type";
const MAP_TYPE: &str = "x-kubernetes-map-type";
const JUNCTORS: [&str; 3] = ["allOf", "anyOf", "oneOf"];
const MAX_LIST_KEYS: usize = 32;

pub fn check(schema: &Value, at: &Field) {
    if schema.is_null() {
        return at.required("schemas are required");
    }
    if !["", "object"].contains(&schema["type"].text()) {
        at.child("type").invalid(&schema["type"], "must be object at the root");
    }
    for keyword in ["additionalProperties", "nullable"].into_iter().filter(|keyword| is_set(&schema[keyword])) {
        at.child(keyword).forbidden("must not be used at the root");
    }
    let fields = &schema["properties"]["metadata"]["properties"];
    if fields.entries().any(|(name, _)| !["name", "generateName"].contains(&name.as_str())) {
        at.child("properties").key("metadata").forbidden("must not specify anything other than name and generateName");
    }
    check_field(schema, at);
}

/// Whether the schema, or any inside it, passes a test.
pub fn any(schema: &Value, test: fn(&Value) -> bool) -> bool {
    let properties = schema["properties"].entries().map(|(_, property)| property);
    let others = ["items", "additionalProperties", "not"].into_iter().filter_map(|keyword| schema.get(keyword));
    let branches = JUNCTORS.iter().flat_map(|keyword| schema[keyword].items());
    test(schema) || properties.chain(others).chain(branches).any(|inner| any(inner, test))
}

fn is_set(value: &Value) -> bool {
    !value.is_blank() && *value != false
}

fn check_field(schema: &Value, at: &Field) {
    if !check_keywords(schema, at) {
        return;
    }
    check_type(schema, at);
    check_list(schema, at);
    for (name, property) in schema["properties"].entries() {
        check_field(property, &at.child("properties").key(name));
    }
    if let Some(items) = schema.get("items").filter(|items| !items.is_null()) {
        check_field(items, &at.child("items"));
    }
    let (values, values_at) = (&schema["additionalProperties"], at.child("additionalProperties"));
    if values.is_object() {
        check_field(values, &values_at);
    }
    if !schema["properties"].is_blank() && (values.is_object() || *values == false) {
        values_at.forbidden("additionalProperties and properties are mutually exclusive");
    }
    check_branches(schema, schema[INT_OR_STRING] == true, at);
    if let Some(default) = schema.get("default").filter(|default| !default.is_null()) {
        check_default(schema, default.clone(), &at.child("default"));
    }
}

/// Gives whether it is a schema at all. Those under `items` and `additionalProperties` arrive undecoded.
fn check_keywords(schema: &Value, at: &Field) -> bool {
    if !schema.is_object() {
        at.forbidden("must be one schema, as an object");
    }
    for (keyword, value) in schema.entries().filter(|(_, value)| !value.is_null()) {
        let at = at.child(keyword);
        let is_text_list = || value.as_array().is_some_and(|items| items.iter().all(Value::is_string));
        let (expected, fits) = match keyword.as_str() {
            "type" | "format" | "pattern" | "description" | "title" | LIST_TYPE | MAP_TYPE => {
                ("a string", value.is_string())
            }
            "nullable" | "exclusiveMinimum" | "exclusiveMaximum" | EMBEDDED | INT_OR_STRING => {
                ("a boolean", value.is_boolean())
            }
            KEEPS_UNKNOWN => ("true or undefined", *value == true),
            "uniqueItems" => ("false: use x-kubernetes-list-type: set", *value == false),
            "minimum" | "maximum" => ("a number", value.is_number()),
            "multipleOf" => ("a positive number", value.as_f64().is_some_and(|factor| factor > 0.0)),
            "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" => {
                ("an integer", value.is_i64())
            }
            "required" | LIST_KEYS => ("a list of strings", is_text_list()),
            "enum" | "allOf" | "anyOf" | "oneOf" | "x-kubernetes-validations" => ("a list", value.is_array()),
            "properties" => ("an object", value.is_object()),
            "additionalProperties" => ("a schema or a boolean", value.is_object() || value.is_boolean()),
            "$ref" | "id" | "additionalItems" | "definitions" | "dependencies" | "patternProperties" => {
                ("left out: it is not supported", false)
            }
            _ => continue,
        };
        if !fits {
            at.invalid(value, format_args!("must be {expected}"));
        } else if keyword == "pattern"
            && let Err(error) = pattern::compile(value.text())
        {
            at.invalid(value, format_args!("must be a valid regular expression, but isn't: {error}"));
        }
    }
    schema.is_object()
}

fn check_type(schema: &Value, at: &Field) {
    let (name, type_at) = (schema["type"].text(), at.child("type"));
    match name {
        "" if schema[INT_OR_STRING] == true || schema[KEEPS_UNKNOWN] == true => {}
        "" => type_at.required("must not be empty for a specified field"),
        _ => type_at.one_of(name, &["array", "boolean", "integer", "number", "object", "string"]),
    }
    if name == "array" && schema["items"].is_null() {
        at.child("items").required("must be specified");
    }
    if name != "object" && (schema[EMBEDDED] == true || is_set(&schema[MAP_TYPE])) {
        type_at.invalid(name, format_args!("must be object where {EMBEDDED} or {MAP_TYPE} is set"));
    }
    if schema[EMBEDDED] == true && schema[KEEPS_UNKNOWN] != true && schema["properties"].is_blank() {
        at.child("properties").required("an embedded resource needs these, or to preserve unknown fields");
    }
    if let Some(map_type) = schema[MAP_TYPE].as_str() {
        at.child(MAP_TYPE).one_of(map_type, &["atomic", "granular"]);
    }
}

fn check_list(schema: &Value, at: &Field) {
    let (list_type, keys, items) = (schema[LIST_TYPE].text(), schema[LIST_KEYS].items(), &schema["items"]);
    if !list_type.is_empty() {
        at.child(LIST_TYPE).one_of(list_type, &["atomic", "set", "map"]);
        if schema["type"] != "array" {
            at.child("type").invalid(&schema["type"], format_args!("must be array where {LIST_TYPE} is set"));
        }
    }
    if (list_type == "map") == keys.is_empty() {
        at.child(LIST_KEYS).invalid(keys, format_args!("must be set just when {LIST_TYPE} is map"));
    }
    if list_type == "set" && items["type"] == "object" && items[MAP_TYPE] != "atomic" {
        at.child("items").child(MAP_TYPE).invalid(&items[MAP_TYPE], "must be atomic for the items of a set");
    }
    for key in at.child(LIST_KEYS).at_most(keys, MAX_LIST_KEYS) {
        let property = &items["properties"][key.text()];
        if property.is_null() || property["type"] == "object" || property["type"] == "array" {
            at.child(LIST_KEYS).invalid(key, "must name a scalar property of the items");
        } else if property["default"].is_null() && !items["required"].items().contains(key) {
            let why = "a key of a list must have a default, or be required";
            at.child("items").child("properties").key(key.text()).child("default").required(why);
        }
    }
}

fn check_branches(schema: &Value, may_name_type: bool, at: &Field) {
    for keyword in JUNCTORS {
        for (branch, at) in at.child(keyword).each(schema[keyword].items()) {
            check_branch(branch, may_name_type, &at);
        }
    }
    if let Some(branch) = schema.get("not").filter(|branch| !branch.is_null()) {
        check_branch(branch, false, &at.child("not"));
    }
}

/// An int-or-string may spell out its two types in branches.
fn check_branch(branch: &Value, may_name_type: bool, at: &Field) {
    check_keywords(branch, at);
    let structure = ["additionalProperties", "default", "description", "nullable", "title"];
    let extensions = [EMBEDDED, INT_OR_STRING, KEEPS_UNKNOWN, LIST_KEYS, LIST_TYPE, MAP_TYPE];
    for keyword in structure.into_iter().chain(extensions).chain((!may_name_type).then_some("type")) {
        if is_set(&branch[keyword]) {
            at.child(keyword).forbidden("must be undefined to be structural");
        }
    }
    for (name, property) in branch["properties"].entries() {
        check_branch(property, false, &at.child("properties").key(name));
    }
    if let Some(items) = branch.get("items").filter(|items| !items.is_null()) {
        check_branch(items, false, &at.child("items"));
    }
    check_branches(branch, may_name_type, at);
}

fn check_default(schema: &Value, mut default: Value, at: &Field) {
    let node = Node::compile(schema);
    if !custom::conform_default(&node, &mut default) {
        return at.invalid(&schema["default"], "must not have unknown fields");
    }
    if let Some(fault) = custom::validate(&node, &default, None, "default").first() {
        at.invalid(&schema["default"], format_args!("does not pass its schema: {}: {}", fault.field, fault.message));
    }
}
