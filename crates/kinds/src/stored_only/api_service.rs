//! APIServices, which charts of metrics adapters bring.

use jiff::Timestamp;
use muster_objects::names;
use serde_json::Value;

use super::warning;
use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, table};

pub const KIND: Kind = Kind {
    resource: "apiservices.apiregistration.k8s.io",
    group: "apiregistration.k8s.io",
    version: "v1",
    api_version: "apiregistration.k8s.io/v1",
    kind: "APIService",
    plural: "apiservices",
    singular: "apiservice",
    categories: &["api-extensions"],
    namespaced: false,
    has_status: true,
    columns: &[
        Column::NAME,
        Column::text("Service", "The Service that would answer."),
        Column::text("Available", "Whether requests reach it."),
        Column::AGE,
    ],
    rules: &Services,
    ..Kind::PLAIN
};

struct Services;

impl Rules for Services {
    fn fill_defaults(&self, object: &mut Value, _: Option<&Value>) {
        if let Some(service) = object.map_at("spec").get_mut("service") {
            service.fill("port", 443);
        }
    }

    fn validate(&self, object: &Value, _: Option<&Value>, root: &Field) {
        let (spec, at) = (&object["spec"], root.child("spec"));
        let (name, group, version) = (object["metadata"]["name"].text(), spec["group"].text(), spec["version"].text());
        if name != format!("{version}.{group}") {
            root.child("metadata.name").invalid(name, "must be spec.version, a dot and spec.group");
        }
        at.child("group").present_and_spelled(group, names::check_dns_subdomain);
        at.child("version").spelled(version, names::check_dns_label);
        at.child("groupPriorityMinimum").within(Some(spec["groupPriorityMinimum"].integer()), 1..=20_000);
        at.child("versionPriority").within(Some(spec["versionPriority"].integer()), 1..=1000);
        if let Some(service) = spec.get("service") {
            at.child("service.namespace").present(service["namespace"].text());
            at.child("service.name").present(service["name"].text());
            at.child("service.port").within(service["port"].as_i64(), 1..=65_535);
        }
        if spec["insecureSkipTLSVerify"] == true && !spec["caBundle"].is_blank() {
            at.child("insecureSkipTLSVerify").invalid(true, "may not be true if caBundle is present");
        }
    }

    fn warnings(&self, object: &Value, old: Option<&Value>) -> Vec<String> {
        warning(&KIND, "no request is passed on to its service", object, old)
    }

    fn cells(&self, object: &Value, now: Timestamp) -> Vec<Value> {
        let service = object["spec"].get("service");
        let service = service.map(|it| format!("{}/{}", it["namespace"].text(), it["name"].text()));
        vec![
            table::name(object),
            service.as_deref().unwrap_or("Local").into(),
            "Unknown".into(),
            table::age(object, now),
        ]
    }
}
