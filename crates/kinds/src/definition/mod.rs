//! CustomResourceDefinitions.

mod status;
mod structural;
mod versions;

use jiff::Timestamp;
use muster_objects::{names, well_known};
use serde_json::{Value, json};

pub(crate) use self::status::is_established;
pub use self::status::{Names, settle_definition};
use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, custom, table};

pub const KIND: Kind = Kind {
    resource: well_known::CUSTOM_RESOURCE_DEFINITIONS,
    group: "apiextensions.k8s.io",
    version: "v1",
    api_version: "apiextensions.k8s.io/v1",
    kind: "CustomResourceDefinition",
    plural: "customresourcedefinitions",
    singular: "customresourcedefinition",
    short_names: &["crd", "crds"],
    categories: &["api-extensions"],
    namespaced: false,
    has_status: true,
    has_generation: true,
    columns: &[Column::NAME, Column { r#type: "date", ..Column::text("Created At", "When it was created.") }],
    rules: &Definitions,
    ..Kind::PLAIN
};

/// A group of Kubernetes' own needs this, with a link to its review or a text that starts with `unapproved`.
const APPROVAL_ANNOTATION: &str = "api-approved.kubernetes.io";
/// Groups that the gateway serves by itself, besides those of the registry.
const OTHER_BUILT_IN_GROUPS: [&str; 3] = ["authentication.k8s.io", "authorization.k8s.io", "events.k8s.io"];
const MAX_ALIASES: usize = 64;

struct Definitions;

impl Rules for Definitions {
    fn fill_defaults(&self, definition: &mut Value, _: Option<&Value>) {
        let spec = definition.map_at("spec");
        let names = spec.map_at("names");
        let kind = names["kind"].text().to_owned();
        if !kind.is_empty() {
            names.fill("singular", kind.to_lowercase());
            names.fill("listKind", format!("{kind}List"));
        }
        spec.fill("conversion", json!({"strategy": "None"}));
        if let Some(service) = spec.pointer_mut("/conversion/webhook/clientConfig/service") {
            service.fill("port", 443);
        }
    }

    fn initial_status(&self, _: &Value) -> Option<Value> {
        Some(json!({}))
    }

    fn validate(&self, definition: &Value, old: Option<&Value>, root: &Field) {
        let (spec, at) = (&definition["spec"], root.child("spec"));
        let name = definition["metadata"]["name"].text();
        if !name.is_empty() && name != format!("{}.{}", spec["names"]["plural"].text(), spec["group"].text()) {
            root.child("metadata").child("name").invalid(name, r#"must be spec.names.plural+"."+spec.group"#);
        }
        check_group(definition, root);
        check_names(&spec["names"], &at.child("names"));
        if at.child("scope").present(spec["scope"].text()) {
            at.child("scope").one_of(spec["scope"].text(), &["Cluster", "Namespaced"]);
        }
        if spec["preserveUnknownFields"] == true {
            let why = "cannot be true: set x-kubernetes-preserve-unknown-fields in spec.versions[*].schema instead";
            at.child("preserveUnknownFields").invalid(true, why);
        }
        check_conversion(&spec["conversion"], &at.child("conversion"));
        if old.is_none_or(|old| old["spec"] != *spec) {
            versions::check(&spec["versions"], &at.child("versions"));
            if !custom::has_room_for(spec) {
                at.child("names").forbidden("the store has served too many different kinds since it started");
            }
        }
        if let Some(old) = old.filter(|old| is_established(old)).map(|old| &old["spec"]) {
            if spec["scope"] != old["scope"] {
                at.child("scope").invalid(&spec["scope"], "field is immutable");
            }
            if spec["names"]["kind"] != old["names"]["kind"] {
                at.child("names").child("kind").invalid(&spec["names"]["kind"], "field is immutable");
            }
        }
    }

    fn warnings(&self, definition: &Value, old: Option<&Value>) -> Vec<String> {
        let spec = &definition["spec"];
        let mut warnings = Vec::new();
        if old.is_some_and(|old| old["spec"] == *spec) {
            return warnings;
        }
        let mut warn = |path: &str, consequence: &str| {
            warnings.push(format!("{path}: stored but not acted on: {consequence}"));
        };
        if spec["conversion"]["strategy"] == "Webhook" {
            warn("spec.conversion.webhook", "it is never called, and versions differ only in their apiVersion");
        }
        let any = |test: fn(&Value) -> bool| {
            spec["versions"].items().iter().any(|version| structural::any(&version["schema"]["openAPIV3Schema"], test))
        };
        if any(|schema| !schema["x-kubernetes-validations"].is_blank()) {
            warn("x-kubernetes-validations", "CEL rules are not checked");
        }
        if any(|schema| !custom::pattern::is_checked(schema["pattern"].text())) {
            warn("pattern", "one with a Unicode class is not checked");
        }
        if spec["versions"].items().iter().any(versions::has_blank_column) {
            warn("additionalPrinterColumns", "one whose jsonPath is not understood stays empty");
        }
        warnings
    }

    fn cells(&self, definition: &Value, _: Timestamp) -> Vec<Value> {
        vec![table::name(definition), definition["metadata"]["creationTimestamp"].clone()]
    }
}

fn check_group(definition: &Value, root: &Field) {
    let (group, spec) = (definition["spec"]["group"].text(), root.child("spec"));
    let at = spec.child("group");
    at.present_and_spelled(group, names::check_dns_subdomain);
    if !group.is_empty() && !group.contains('.') {
        at.invalid(group, "should be a domain with at least one dot");
    }
    if OTHER_BUILT_IN_GROUPS.contains(&group) || crate::by_resource(definition["metadata"]["name"].text()).is_some() {
        at.invalid(group, "already serves a built-in resource of this name, or takes no custom ones");
    }
    let is_protected = [".k8s.io", ".kubernetes.io"].iter().any(|suffix| format!(".{group}").ends_with(suffix));
    let approval = definition["metadata"]["annotations"][APPROVAL_ANNOTATION].text();
    if is_protected && !approval.starts_with("unapproved") && !approval.contains("://") {
        let why =
            r#"a group under k8s.io or kubernetes.io needs a URL here, or a reason that starts with "unapproved""#;
        root.child("metadata").child("annotations").key(APPROVAL_ANNOTATION).required(why);
    }
}

fn check_names(names: &Value, at: &Field) {
    for name in ["plural", "singular"] {
        at.child(name).present_and_spelled(names[name].text(), check_label);
    }
    for name in ["kind", "listKind"] {
        at.child(name).present_and_spelled(names[name].text(), |kind| check_label(&kind.to_ascii_lowercase()));
    }
    if !names["kind"].is_blank() && names["kind"] == names["listKind"] {
        at.child("listKind").invalid(&names["listKind"], "kind and listKind may not be the same");
    }
    for list in ["shortNames", "categories"] {
        let at = at.child(list);
        at.each(at.at_most(names[list].items(), MAX_ALIASES))
            .for_each(|(name, at)| at.spelled(name.text(), check_label));
    }
}

fn check_label(name: &str) -> Result<(), &'static str> {
    names::check_dns_label(name)?;
    if name.starts_with(|first: char| first.is_ascii_alphabetic()) { Ok(()) } else { Err("must start with a letter") }
}

fn check_conversion(conversion: &Value, at: &Field) {
    let (strategy, webhook) = (conversion["strategy"].text(), at.child("webhook"));
    at.child("strategy").one_of(strategy, &["None", "Webhook"]);
    if strategy == "Webhook" {
        for name in ["clientConfig", "conversionReviewVersions"] {
            if conversion["webhook"][name].is_blank() {
                webhook.child(name).required("required when strategy is set to Webhook");
            }
        }
    } else if !conversion["webhook"].is_blank() {
        webhook.forbidden("should not be set when strategy is not set to Webhook");
    }
}
