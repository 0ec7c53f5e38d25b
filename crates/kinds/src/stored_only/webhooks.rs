//! Both kinds of webhook configuration.

use jiff::Timestamp;
use muster_objects::names;
use serde_json::Value;

use super::{check_names_differ, matching, one_of_if_set, warning};
use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, pod_spec, table};

pub const VALIDATING: Kind = Kind {
    resource: "validatingwebhookconfigurations.admissionregistration.k8s.io",
    group: "admissionregistration.k8s.io",
    version: "v1",
    api_version: "admissionregistration.k8s.io/v1",
    kind: "ValidatingWebhookConfiguration",
    plural: "validatingwebhookconfigurations",
    singular: "validatingwebhookconfiguration",
    categories: &["api-extensions"],
    namespaced: false,
    has_generation: true,
    columns: &[Column::NAME, Column::integer("Webhooks", "The number of its webhooks."), Column::AGE],
    rules: &Webhooks { mutating: false },
    ..Kind::PLAIN
};

pub const MUTATING: Kind = Kind {
    resource: "mutatingwebhookconfigurations.admissionregistration.k8s.io",
    kind: "MutatingWebhookConfiguration",
    plural: "mutatingwebhookconfigurations",
    singular: "mutatingwebhookconfiguration",
    rules: &Webhooks { mutating: true },
    ..VALIDATING
};

struct Webhooks {
    mutating: bool,
}

impl Rules for Webhooks {
    fn fill_defaults(&self, configuration: &mut Value, _: Option<&Value>) {
        for webhook in configuration.items_at("webhooks") {
            matching::fill_defaults(webhook);
            webhook.fill("failurePolicy", "Fail");
            webhook.fill("timeoutSeconds", 10);
            webhook.fill("reinvocationPolicy", self.mutating.then_some("Never"));
            if let Some(service) = webhook.pointer_mut("/clientConfig/service") {
                service.fill("port", 443);
            }
        }
    }

    fn validate(&self, configuration: &Value, _: Option<&Value>, root: &Field) {
        let (webhooks, at) = (&configuration["webhooks"], root.child("webhooks"));
        check_names_differ(webhooks, &at);
        at.each(webhooks.items()).for_each(|(webhook, at)| check_webhook(webhook, &at));
    }

    fn warnings(&self, configuration: &Value, old: Option<&Value>) -> Vec<String> {
        let kind = if self.mutating { &MUTATING } else { &VALIDATING };
        warning(kind, "webhooks are never called, so they refuse and change nothing", configuration, old)
    }

    fn cells(&self, configuration: &Value, now: Timestamp) -> Vec<Value> {
        vec![table::name(configuration), configuration["webhooks"].items().len().into(), table::age(configuration, now)]
    }
}

fn check_webhook(webhook: &Value, at: &Field) {
    at.child("name").spelled_unless_blank(&webhook["name"], |name| match name.split('.').count() {
        ..3 => Err("must be a domain of at least three parts"),
        _ => names::check_dns_subdomain(name),
    });
    matching::check(webhook, at);
    matching::check_conditions(webhook, at);
    at.child("sideEffects").present(webhook["sideEffects"].text());
    one_of_if_set(&webhook["sideEffects"], &["None", "NoneOnDryRun"], &at.child("sideEffects"));
    one_of_if_set(&webhook["reinvocationPolicy"], &["IfNeeded", "Never"], &at.child("reinvocationPolicy"));
    at.child("timeoutSeconds").within(webhook["timeoutSeconds"].as_i64(), 1..=30);
    if webhook["admissionReviewVersions"].is_blank() {
        at.child("admissionReviewVersions").required("give v1 or v1beta1");
    }
    let (client, at) = (&webhook["clientConfig"], at.child("clientConfig"));
    match (client["url"].as_str(), client.get("service")) {
        (Some(url), None) if url.starts_with("https://") => {}
        (Some(url), None) => at.child("url").invalid(url, "must start with https://"),
        (None, Some(service)) => {
            at.child("service.name").present(service["name"].text());
            at.child("service.namespace").present(service["namespace"].text());
            at.child("service.port").within(service["port"].as_i64(), pod_spec::PORTS);
        }
        _ => at.required("give either a url or a service"),
    }
}
