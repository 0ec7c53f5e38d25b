//! Validation of a container's environment, and of references to a pod's own fields and resources.

use k8s_openapi::api::core::v1::{Container, EnvFromSource, EnvVarSource, ObjectFieldSelector, ResourceFieldSelector};
use muster_objects::{Quantity, names};

use super::chosen;
use crate::field::{Field, list_of, text_of};

const VARIABLE_FIELDS: &[&str] = &[
    "metadata.name",
    "metadata.namespace",
    "metadata.uid",
    "spec.nodeName",
    "spec.serviceAccountName",
    "status.hostIP",
    "status.hostIPs",
    "status.podIP",
    "status.podIPs",
];
pub const FILE_FIELDS: &[&str] =
    &["metadata.annotations", "metadata.labels", "metadata.name", "metadata.namespace", "metadata.uid"];
const RESOURCES: &[&str] = &[
    "limits.cpu",
    "limits.ephemeral-storage",
    "limits.memory",
    "requests.cpu",
    "requests.ephemeral-storage",
    "requests.memory",
];
const CPU_DIVISORS: &[&str] = &["1m", "1"];
const SIZE_DIVISORS: &[&str] = &["1", "1k", "1M", "1G", "1T", "1P", "1E", "1Ki", "1Mi", "1Gi", "1Ti", "1Pi", "1Ei"];

pub fn check(container: &Container, at: &Field) {
    for (variable, at) in at.child("env").each(list_of(&container.env)) {
        at.child("name").present_and_spelled(&variable.name, check_variable_name);
        if let Some(source) = &variable.value_from {
            check_source(source, !text_of(&variable.value).is_empty(), &at.child("valueFrom"));
        }
    }
    let list = at.child("envFrom");
    for (source, at) in list.each(list_of(&container.env_from)) {
        check_bulk_source(source, &at);
        if source.config_map_ref.is_some() == source.secret_ref.is_some() {
            list.invalid("", "each entry needs either configMapRef or secretRef");
        }
    }
}

fn check_variable_name(name: &str) -> Result<(), &'static str> {
    let allowed = name.bytes().all(|byte| (b' '..=b'~').contains(&byte) && byte != b'=');
    if allowed { Ok(()) } else { Err("must consist of printable ASCII characters other than '='") }
}

fn check_source(source: &EnvVarSource, has_value: bool, at: &Field) {
    if let Some(field) = &source.field_ref {
        check_field_reference(field, VARIABLE_FIELDS, &at.child("fieldRef"));
    }
    if let Some(resource) = &source.resource_field_ref {
        check_resource_reference(resource, &at.child("resourceFieldRef"));
    }
    if let Some(entry) = &source.config_map_key_ref {
        check_key_reference(&entry.name, &entry.key, &at.child("configMapKeyRef"));
    }
    if let Some(entry) = &source.secret_key_ref {
        check_key_reference(&entry.name, &entry.key, &at.child("secretKeyRef"));
    }
    if source.file_key_ref.is_some() {
        return at.child("fileKeyRef").forbidden("variables from files are not supported");
    }
    let sources = chosen([
        ("fieldRef", source.field_ref.is_some()),
        ("resourceFieldRef", source.resource_field_ref.is_some()),
        ("configMapKeyRef", source.config_map_key_ref.is_some()),
        ("secretKeyRef", source.secret_key_ref.is_some()),
    ]);
    if sources.count() != 1 {
        at.invalid("", "needs exactly one of fieldRef, resourceFieldRef, configMapKeyRef and secretKeyRef");
    } else if has_value {
        at.invalid("", "cannot be given together with value");
    }
}

fn check_bulk_source(source: &EnvFromSource, at: &Field) {
    at.child("prefix").spelled_if_set(&source.prefix, check_variable_name);
    if let Some(config_map) = &source.config_map_ref {
        at.child("configMapRef.name").present_and_spelled(&config_map.name, names::check_dns_subdomain);
    }
    if let Some(secret) = &source.secret_ref {
        at.child("secretRef.name").present_and_spelled(&secret.name, names::check_dns_subdomain);
    }
}

fn check_key_reference(name: &str, key: &str, at: &Field) {
    at.child("name").spelled(name, names::check_dns_subdomain);
    at.child("key").present_and_spelled(key, crate::config_map::check_key);
}

pub fn check_field_reference(reference: &ObjectFieldSelector, supported: &[&str], at: &Field) {
    let (path, at_path) = (reference.field_path.as_str(), at.child("fieldPath"));
    if !at_path.present(path) {
        return;
    }
    if text_of(&reference.api_version) != "v1" {
        return at_path.invalid(path, "only the fields of apiVersion v1 can be named");
    }
    match path.strip_suffix("']").and_then(|path| path.split_once("['")) {
        Some(("metadata.labels", key)) => at.spelled(key, names::check_qualified_name),
        Some(("metadata.annotations", key)) => at.spelled(&key.to_ascii_lowercase(), names::check_qualified_name),
        None if VARIABLE_FIELDS.contains(&path) || FILE_FIELDS.contains(&path) => at_path.one_of(path, supported),
        _ => at_path.invalid(path, format_args!("must be a label, an annotation or one of {}", supported.join(", "))),
    }
}

pub fn check_resource_reference(reference: &ResourceFieldSelector, at: &Field) {
    let resource = reference.resource.as_str();
    let huge_pages = ["limits.hugepages-", "requests.hugepages-"].iter().any(|prefix| resource.starts_with(prefix));
    if at.child("resource").present(resource) && !huge_pages {
        at.child("resource").one_of(resource, RESOURCES);
    }
    let divisor = reference.divisor.as_ref().and_then(|divisor| divisor.0.parse::<Quantity>().ok());
    if let Some(divisor) = divisor.filter(|divisor| divisor.millis() != 0).map(|divisor| divisor.to_string()) {
        let supported = if resource.ends_with(".cpu") { CPU_DIVISORS } else { SIZE_DIVISORS };
        if !supported.contains(&divisor.as_str()) {
            at.child("divisor").invalid(divisor, format_args!("must be one of {}", supported.join(", ")));
        }
    }
}
