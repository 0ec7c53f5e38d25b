//! The three-way merge of a manifest, the one applied before it, and the live object.
//!
//! The manifest's fields are set, those that only the earlier one had are removed, and all others stay.

use std::collections::HashMap;

use muster_schema::{Components, Schema};
use serde_json::{Map, Value, json};

use crate::output::{items, text};

/// Where kubectl keeps the earlier manifest too, so that the two can take turns.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// A manifest saved from a cluster has these, but has no say over them.
const SERVERS_METADATA: [&str; 6] =
    ["creationTimestamp", "generation", "managedFields", "resourceVersion", "selfLink", "uid"];

/// The object that a manifest asks for, with a record of itself. `namespace` is empty for an object outside them.
pub fn annotated(manifest: &Value, namespace: &str) -> Value {
    let mut object = without_servers_metadata(manifest.clone());
    let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) else { return object };
    match namespace {
        "" => metadata.remove("namespace"),
        _ => metadata.insert("namespace".into(), namespace.into()),
    };
    let annotations = metadata.entry("annotations").or_insert(Value::Null);
    if annotations.is_null() {
        *annotations = json!({});
    }
    annotations.as_object_mut().map(|annotations| annotations.remove(LAST_APPLIED));
    let record = format!("{object}\n");
    if let Some(Value::Object(annotations)) = object.pointer_mut("/metadata/annotations") {
        annotations.insert(LAST_APPLIED.into(), record.into());
    }
    object
}

fn without_servers_metadata(mut object: Value) -> Value {
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.retain(|name, _| !SERVERS_METADATA.contains(&name.as_str()));
    }
    object
}

/// Whether two versions of an object differ only in what the cluster itself writes.
pub fn says_the_same(one: Value, other: Value) -> bool {
    let [one, other] = [one, other].map(|mut object| {
        object.as_object_mut().map(|fields| fields.remove("status"));
        without_servers_metadata(object)
    });
    one == other
}

/// The JSON merge patch that applies a manifest to the live object, if there is anything to change.
pub fn patch(manifest: &Value, namespace: &str, live: &Value) -> Option<Value> {
    let last = serde_json::from_str(text(&live["metadata"]["annotations"][LAST_APPLIED])).unwrap_or_default();
    let mut components = Components::default();
    let schema = Schema::of(text(&manifest["apiVersion"]), text(&manifest["kind"]));
    let root = schema.map(|schema| components.object(schema)).unwrap_or_default();
    let shape = Shape { schema: &root, definitions: &components.into_schemas() };
    let merged = merge(shape, &annotated(manifest, namespace), &without_servers_metadata(last), live);
    let mut patch = difference(live, &merged)?;
    // A patch replaces a list whole, so the list must still be as it was read. A manifest may demand a version too.
    let demanded = manifest["metadata"].get("resourceVersion").filter(|version| !text(version).is_empty());
    if let Some(version) = demanded.or(holds_a_list(&patch).then(|| &live["metadata"]["resourceVersion"]))
        && let Some(metadata) = patch.as_object_mut()?.entry("metadata").or_insert(json!({})).as_object_mut()
    {
        metadata.insert("resourceVersion".into(), version.clone());
    }
    Some(patch)
}

/// A value's OpenAPI schema. It is null for a kind without one, whose lists are then replaced whole.
#[derive(Clone, Copy)]
struct Shape<'a> {
    schema: &'a Value,
    definitions: &'a Value,
}

impl<'a> Shape<'a> {
    fn definition(self) -> &'a Value {
        let reference = self.schema["$ref"].as_str().or(self.schema["allOf"][0]["$ref"].as_str());
        reference.and_then(|path| path.rsplit('/').next()).map_or(self.schema, |name| &self.definitions[name])
    }

    fn field(self, name: &str) -> Self {
        Self { schema: &self.definition()["properties"][name], ..self }
    }

    fn item(self) -> Self {
        Self { schema: &self.schema["items"], ..self }
    }

    fn has_strategy(self, strategy: &str) -> bool {
        text(&self.schema["x-kubernetes-patch-strategy"]).split(',').any(|each| each == strategy)
    }

    /// A map or list whose entries may each have come from someone else.
    fn is_shared(self) -> bool {
        self.has_strategy("merge") || self.schema["additionalProperties"].is_object()
    }
}

/// Null stands for an absent value.
fn merge(shape: Shape, wanted: &Value, last: &Value, live: &Value) -> Value {
    let merged = match (wanted, live) {
        (Value::Object(_), _) if shape.has_strategy("replace") => return wanted.clone(),
        (Value::Object(_), _) => return merge_fields(shape, shape.has_strategy("retainKeys"), wanted, last, live),
        (Value::Null, Value::Object(_)) if shape.is_shared() => merge_fields(shape, false, wanted, last, live),
        (Value::Array(_) | Value::Null, _) if shape.has_strategy("merge") => merge_items(shape, wanted, last, live),
        _ => return wanted.clone(),
    };
    if merged == json!({}) || merged == json!([]) { Value::Null } else { merged }
}

/// In a `union`, such as a volume's source, a changed choice leaves nothing of the one before, defaults included.
fn merge_fields(shape: Shape, union: bool, wanted: &Value, last: &Value, live: &Value) -> Value {
    let mut merged = live.as_object().cloned().unwrap_or_default();
    if union && wanted != last {
        merged.retain(|name, _| wanted.get(name).is_some());
    }
    let dropped = fields(last).filter(|(name, earlier)| !earlier.is_null() && wanted.get(name).is_none());
    for (name, _) in fields(wanted).chain(dropped) {
        match merge(shape.field(name), &wanted[name], &last[name], &live[name]) {
            Value::Null => merged.remove(name),
            value => merged.insert(name.clone(), value),
        };
    }
    merged.into()
}

/// The manifest's items come in its order. Each of the others stays behind the item that it followed.
fn merge_items(shape: Shape, wanted: &Value, last: &Value, live: &Value) -> Value {
    let key = text(&shape.schema["x-kubernetes-patch-merge-key"]);
    let [wanted, last, live] = [wanted, last, live].map(|list| identified(list, key));
    let [wanted_by_id, last_by_id, live_by_id] =
        [&wanted, &last, &live].map(|list| list.iter().copied().collect::<HashMap<_, _>>());
    let (mut followers, mut leader) = (HashMap::<_, Vec<Value>>::new(), None);
    for (id, item) in &live {
        if wanted_by_id.contains_key(id) {
            leader = Some(id);
        } else if !last_by_id.contains_key(id) {
            followers.entry(leader).or_default().push((*item).clone());
        }
    }
    let mut merged = followers.remove(&None).unwrap_or_default();
    for (id, item) in &wanted {
        let [last, live] = [&last_by_id, &live_by_id].map(|by_id| by_id.get(id).copied().unwrap_or(&Value::Null));
        merged.push(match item {
            Value::Object(_) => merge_fields(shape.item(), shape.has_strategy("retainKeys"), item, last, live),
            _ => (*item).clone(),
        });
        merged.extend(followers.remove(&Some(id)).unwrap_or_default());
    }
    merged.into()
}

/// An item's key, and how many earlier items share it: one port number may be listed for both TCP and UDP.
type Identity<'a> = (&'a Value, usize);

fn identified<'a>(list: &'a Value, key: &str) -> Vec<(Identity<'a>, &'a Value)> {
    let mut seen = HashMap::new();
    let identify = |item: &'a Value| {
        let key = if key.is_empty() { item } else { &item[key] };
        ((key, *seen.entry(key).and_modify(|count| *count += 1).or_insert(0)), item)
    };
    items(list).iter().map(identify).collect()
}

fn difference(from: &Value, to: &Value) -> Option<Value> {
    if !from.is_object() || !to.is_object() {
        return (from != to).then(|| to.clone());
    }
    let removed = fields(from).filter(|(name, _)| to.get(name).is_none());
    let changes =
        fields(to).chain(removed).filter_map(|(name, _)| Some((name.clone(), difference(&from[name], &to[name])?)));
    Some(changes.collect::<Map<_, _>>()).filter(|changes| !changes.is_empty()).map(Value::Object)
}

fn holds_a_list(patch: &Value) -> bool {
    patch.is_array() || fields(patch).any(|(_, value)| holds_a_list(value))
}

fn fields(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(spec: Value) -> Value {
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": spec})
    }

    /// The patch to the spec, when `wanted` follows `last` and others have since made the spec `live`.
    fn spec_patch(last: Value, live: Value, wanted: Value) -> Value {
        let mut object = annotated(&pod(last), "default");
        object["spec"] = live;
        patch(&pod(wanted), "default", &object).unwrap_or_default()["spec"].clone()
    }

    fn container(fields: Value) -> Value {
        let mut spec = json!({"containers": [fields]});
        spec["containers"][0]["name"] = "web".into();
        spec
    }

    #[test]
    fn the_record_is_spelled_as_kubectl_spells_it() {
        let record =
            r#"{"apiVersion":"v1","kind":"Pod","metadata":{"annotations":{},"name":"web","namespace":"a"},"spec":{}}"#;
        assert_eq!(annotated(&pod(json!({})), "a")["metadata"]["annotations"][LAST_APPLIED], format!("{record}\n"));
    }

    #[test]
    fn applying_again_changes_nothing_whatever_others_have_added() {
        let manifest = pod(container(json!({"image": "a", "env": null})));
        let mut live = annotated(&manifest, "default");
        live["spec"] =
            json!({"nodeName": "n", "containers": [{"name": "proxy"}, {"name": "web", "image": "a", "tty": true}]});
        assert_eq!(patch(&manifest, "default", &live), None);
    }

    #[test]
    fn a_field_that_left_the_file_is_removed_and_others_entries_stay() {
        let last = json!({"hostname": "a", "nodeSelector": {"ours": "1"}});
        let live = json!({"hostname": "a", "nodeName": "n", "nodeSelector": {"ours": "1", "theirs": "2"}});
        assert_eq!(spec_patch(last, live, json!({})), json!({"hostname": null, "nodeSelector": {"ours": null}}));
    }

    #[test]
    fn a_removed_structure_takes_its_defaults_with_it() {
        let last = container(json!({"livenessProbe": {"grpc": {"port": 1}}}));
        let live = container(json!({"livenessProbe": {"grpc": {"port": 1}, "periodSeconds": 10}}));
        assert_eq!(spec_patch(last, live, container(json!({}))), container(json!({})));
    }

    #[test]
    fn keyed_lists_merge_by_key_and_others_are_replaced() {
        let spec = |names: &[&str], args: &[&str]| {
            container(json!({"env": names.iter().map(|name| json!({"name": name})).collect::<Vec<_>>(), "args": args}))
        };
        let patch =
            spec_patch(spec(&["A", "B"], &["1"]), spec(&["A", "X", "B"], &["1", "2"]), spec(&["C", "A"], &["3"]));
        assert_eq!(patch, spec(&["C", "A", "X"], &["3"]));
    }

    #[test]
    fn one_port_can_be_listed_for_two_protocols() {
        let [tcp, udp] = ["TCP", "UDP"].map(|protocol| json!({"containerPort": 53, "protocol": protocol}));
        let (one, both) = (container(json!({"ports": [tcp]})), container(json!({"ports": [tcp, udp]})));
        assert_eq!(spec_patch(one.clone(), one.clone(), both.clone()), both);
        assert_eq!(spec_patch(both.clone(), both, one.clone()), one);
    }

    #[test]
    fn a_new_volume_source_displaces_the_defaulted_one() {
        let (last, live) = (json!({"volumes": [{"name": "v"}]}), json!({"volumes": [{"name": "v", "emptyDir": {}}]}));
        let wanted = json!({"volumes": [{"name": "v", "hostPath": {"path": "/srv"}}]});
        assert_eq!(spec_patch(last, live, wanted.clone()), wanted);
    }

    #[test]
    fn only_a_patch_with_a_list_insists_on_the_version_that_was_read() {
        let mut live = annotated(&pod(json!({})), "default");
        live["metadata"]["resourceVersion"] = "7".into();
        let version = |spec| patch(&pod(spec), "default", &live).unwrap()["metadata"]["resourceVersion"].clone();
        assert_eq!(version(json!({"hostname": "a"})), Value::Null);
        assert_eq!(version(container(json!({}))), "7");
    }
}
