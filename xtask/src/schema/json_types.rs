//! Reads each type's JSON form from the sources of k8s-openapi.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Context;

use super::{between, sources, type_name};

pub type JsonTypes = BTreeMap<String, JsonType>;

pub struct JsonType {
    /// Such as `apps/v1/Deployment`, for a type that is a whole object.
    pub kind: Option<String>,
    pub description: String,
    pub fields: BTreeMap<String, JsonField>,
}

pub struct JsonField {
    /// In the table's notation, such as `[]string`.
    pub shape: String,
    pub required: bool,
    pub description: String,
}

pub fn read(folder: &Path) -> anyhow::Result<JsonTypes> {
    let mut types = JsonTypes::new();
    for (module, text) in sources(folder, "")? {
        let header = text.lines().find_map(|line| line.strip_prefix("pub struct ")?.strip_suffix(" {"));
        // The generic list is the only struct with a space in its header.
        if let Some(name) = header.filter(|name| !name.contains(' ')) {
            let parsed = parse(&text).with_context(|| format!("cannot understand k8s-openapi's {name}"))?;
            types.insert(type_name(&format!("{module}.{name}")), parsed);
        }
    }
    Ok(types)
}

fn parse(text: &str) -> Option<JsonType> {
    let constant = |name| between(text, &format!("const {name}: &'static str = \""), "\"");
    let kind = constant("API_VERSION").zip(constant("KIND")).map(|(version, kind)| format!("{version}/{kind}"));
    let mut fields = BTreeMap::new();
    for (name, key) in text.lines().filter_map(|line| line.trim().strip_prefix('"')?.split_once("\" => Field::Key_")) {
        let declaration = format!("\n    pub {}: ", key.trim_end_matches(','));
        let description = comment_above(text, &declaration);
        let field = match between(text, &declaration, ",\n") {
            Some(rust) => {
                let optional = inside(rust, "Option<");
                // k8s-openapi makes every object's metadata required, which the API does not.
                let required = optional.is_none() && name != "metadata";
                JsonField { shape: shape(optional.unwrap_or(rust)), required, description }
            }
            None if matches!(name, "apiVersion" | "kind") => {
                JsonField { shape: "string".into(), required: false, description }
            }
            None => return None,
        };
        fields.insert(name.to_owned(), field);
    }
    Some(JsonType { kind, description: comment_above(text, "\n#[derive("), fields })
}

/// The documentation before a declaration, without the escapes that rustdoc needs.
fn comment_above(text: &str, declaration: &str) -> String {
    let above = text.split_once(declaration).map_or("", |(above, _)| above);
    let mut lines: Vec<_> = above.lines().rev().map_while(|line| line.trim_start().strip_prefix("///")).collect();
    lines.reverse();
    let comment = lines.iter().map(|line| line.strip_prefix(' ').unwrap_or(line)).collect::<Vec<_>>().join("\n");
    ["[", "]", "<", ">", "\\"].iter().fold(comment, |comment, plain| comment.replace(&format!("\\{plain}"), plain))
}

fn inside<'a>(rust: &'a str, wrapper: &str) -> Option<&'a str> {
    rust.strip_prefix(wrapper)?.strip_suffix('>')
}

fn shape(rust: &str) -> String {
    if let Some(item) = inside(rust, "std::vec::Vec<") {
        return format!("[]{}", shape(item));
    }
    if let Some(value) = inside(rust, "std::collections::BTreeMap<std::string::String, ") {
        return format!("{{}}{}", shape(value));
    }
    let rust = inside(rust, "std::boxed::Box<").unwrap_or(rust);
    let plain = match rust.rsplit("::").next().unwrap_or(rust) {
        "bool" => "bool",
        "i32" => "int32",
        "i64" => "int64",
        "f64" => "double",
        "String" => "string",
        "ByteString" => "bytes",
        "Quantity" => "quantity",
        "Time" => "time",
        "MicroTime" => "microTime",
        "IntOrString" => "intOrString",
        "RawExtension" | "FieldsV1" | "JSON" | "CustomResourceSubresourceStatus" | "StorageVersionSpec" => "any",
        "JSONSchemaPropsOrArray" | "JSONSchemaPropsOrBool" | "JSONSchemaPropsOrStringArray" => "union",
        _ => return type_name(rust.trim_start_matches("crate::")),
    };
    plain.into()
}
