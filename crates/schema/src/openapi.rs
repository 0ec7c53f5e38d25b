//! The table as OpenAPI v3 component schemas.

use serde_json::{Map, Value, json};

use crate::Schema;
use crate::descriptions::describe;
use crate::table::{Field, Shape, TypeId};

const LIST_META: &str = "apimachinery.pkg.apis.meta.v1.ListMeta";
/// The one type whose `apiVersion` and `kind` have descriptions. Theirs suit every object.
const DELETE_OPTIONS: &str = "apimachinery.pkg.apis.meta.v1.DeleteOptions";

/// The `components.schemas` of one OpenAPI document. Each method adds what it needs, and returns a reference to it.
#[derive(Default)]
pub struct Components(Map<String, Value>);

impl Components {
    pub fn object(&mut self, schema: Schema) -> Value {
        self.shape(schema.0)
    }

    /// The list kind of an object's kind, such as `PodList`.
    pub fn list(&mut self, schema: Schema) -> Value {
        let items = json!({"type": "array", "items": self.shape(schema.0)});
        let Shape::Struct(id) = schema.0 else { return items };
        let metadata = self.shape(TypeId::named(LIST_META).map_or(Shape::Any, Shape::Struct));
        let text = json!({"type": "string"});
        let list = json!({
            "type": "object",
            "required": ["items"],
            "properties": {"apiVersion": text, "kind": text, "metadata": metadata, "items": items},
            "x-kubernetes-group-version-kind": group_version_kind(id, "List"),
        });
        self.define(&format!("{}List", id.get().name.get()), |_| list)
    }

    pub fn into_schemas(self) -> Value {
        Value::Object(self.0)
    }

    fn define(&mut self, name: &str, schema: impl FnOnce(&mut Self) -> Value) -> Value {
        let name = format!("io.k8s.{name}");
        if !self.0.contains_key(&name) {
            // Claimed first, since a type may contain itself.
            self.0.insert(name.clone(), Value::Null);
            let schema = schema(self);
            self.0.insert(name.clone(), schema);
        }
        json!({"$ref": format!("#/components/schemas/{name}")})
    }

    fn shape(&mut self, shape: Shape) -> Value {
        let time = |_: &mut Self| json!({"type": "string", "format": "date-time"});
        match shape {
            Shape::Bool => json!({"type": "boolean"}),
            Shape::Int32 => json!({"type": "integer", "format": "int32"}),
            Shape::Int64 => json!({"type": "integer", "format": "int64"}),
            Shape::Double => json!({"type": "number", "format": "double"}),
            Shape::String => json!({"type": "string"}),
            Shape::Bytes => json!({"type": "string", "format": "byte"}),
            Shape::Quantity => self.define(
                "apimachinery.pkg.api.resource.Quantity",
                |_| json!({"oneOf": [{"type": "string"}, {"type": "number"}]}),
            ),
            Shape::Time => self.define("apimachinery.pkg.apis.meta.v1.Time", time),
            Shape::MicroTime => self.define("apimachinery.pkg.apis.meta.v1.MicroTime", time),
            Shape::IntOrString => self.define(
                "apimachinery.pkg.util.intstr.IntOrString",
                |_| json!({"format": "int-or-string", "oneOf": [{"type": "integer"}, {"type": "string"}]}),
            ),
            Shape::Any | Shape::Union => json!({"x-kubernetes-preserve-unknown-fields": true}),
            Shape::List(items) => json!({"type": "array", "items": self.nested(items.shape())}),
            Shape::Map(values) => json!({"type": "object", "additionalProperties": self.nested(values.shape())}),
            Shape::Struct(id) => self.define(id.get().name.get(), |components| components.definition(id)),
        }
    }

    /// Readers ignore the siblings of a `$ref`, so one that may get any is wrapped.
    fn nested(&mut self, shape: Shape) -> Value {
        let schema = self.shape(shape);
        if schema.get("$ref").is_some() { json!({"allOf": [schema]}) } else { schema }
    }

    fn definition(&mut self, id: TypeId) -> Value {
        let properties: Map<_, _> =
            id.fields().iter().map(|field| (field.name.get().into(), self.property(id, field))).collect();
        let mut schema = json!({"type": "object", "properties": properties});
        describe(&mut schema, id.get().name.get());
        let required: Vec<_> =
            id.fields().iter().filter(|field| field.required).map(|field| field.name.get()).collect();
        if !required.is_empty() {
            schema["required"] = required.into();
        }
        if !id.get().kind.get().is_empty() {
            schema["x-kubernetes-group-version-kind"] = group_version_kind(id, "");
        }
        if id.get().atomic {
            schema["x-kubernetes-map-type"] = "atomic".into();
        }
        schema
    }

    fn property(&mut self, of: TypeId, field: &Field) -> Value {
        let (mut schema, merge) = (self.nested(field.shape), field.merge());
        let names_type = !of.get().kind.get().is_empty() && matches!(field.name.get(), "apiVersion" | "kind");
        let holder = if names_type { DELETE_OPTIONS } else { of.get().name.get() };
        describe(&mut schema, &format!("{holder}.{}", field.name.get()));
        let extensions = [
            ("x-kubernetes-patch-strategy", merge.strategy),
            ("x-kubernetes-patch-merge-key", merge.key),
            ("x-kubernetes-list-type", merge.list_type),
            ("x-kubernetes-map-type", merge.map_type),
        ];
        for (name, value) in extensions.into_iter().filter(|(_, value)| !value.get().is_empty()) {
            schema[name] = value.get().into();
        }
        if !merge.list_keys.get().is_empty() {
            schema["x-kubernetes-list-map-keys"] = merge.list_keys.get().split(',').collect();
        }
        schema
    }
}

fn group_version_kind(id: TypeId, suffix: &str) -> Value {
    let api_version = id.get().api_version.get();
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    json!([{"group": group, "version": version, "kind": format!("{}{suffix}", id.get().kind.get())}])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reference_resolves_even_in_a_type_that_contains_itself() {
        let mut components = Components::default();
        components.list(Schema::of("apiextensions.k8s.io/v1", "CustomResourceDefinition").unwrap());
        let schemas = components.into_schemas();
        let text = schemas.to_string();
        let names: Vec<_> =
            text.split("#/components/schemas/").skip(1).filter_map(|rest| rest.split('"').next()).collect();
        assert!(names.iter().any(|name| name.ends_with(".JSONSchemaProps")));
        assert!(names.iter().all(|name| schemas[name].is_object()));
    }

    #[test]
    fn schemas_tell_clients_their_kind_and_how_lists_merge() {
        let mut components = Components::default();
        let reference = components.object(Schema::of("apps/v1", "Deployment").unwrap());
        assert_eq!(reference, json!({"$ref": "#/components/schemas/io.k8s.api.apps.v1.Deployment"}));
        let schemas = components.into_schemas();
        let kinds = &schemas["io.k8s.api.apps.v1.Deployment"]["x-kubernetes-group-version-kind"];
        assert_eq!(*kinds, json!([{"group": "apps", "version": "v1", "kind": "Deployment"}]));
        let ports = &schemas["io.k8s.api.core.v1.Container"]["properties"]["ports"];
        assert_eq!(ports["x-kubernetes-patch-merge-key"], "containerPort");
        assert_eq!(ports["x-kubernetes-list-map-keys"], json!(["containerPort", "protocol"]));
        assert_eq!(schemas["io.k8s.api.core.v1.Container"]["required"], json!(["name"]));
    }

    #[test]
    fn fields_have_descriptions_and_their_allowed_values() {
        let mut components = Components::default();
        components.object(Schema::of("v1", "PersistentVolumeClaim").unwrap());
        let schemas = components.into_schemas();
        let claim = &schemas["io.k8s.api.core.v1.PersistentVolumeClaim"];
        let spec = &schemas["io.k8s.api.core.v1.PersistentVolumeClaimSpec"]["properties"];
        assert!(
            [claim, &claim["properties"]["kind"], &spec["selector"]].iter().all(|it| it["description"].is_string())
        );
        assert_eq!(spec["volumeMode"]["enum"], json!(["Block", "Filesystem"]));
        assert_eq!(spec["accessModes"]["items"]["enum"][0], "ReadOnlyMany");
    }
}
