//! ValidatingAdmissionPolicies and their bindings.

use jiff::Timestamp;
use muster_objects::names;
use serde_json::{Value, json};

use super::{check_names_differ, check_selector, matching, one_of_if_set, warning};
use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, table};

pub const KIND: Kind = Kind {
    resource: "validatingadmissionpolicies.admissionregistration.k8s.io",
    group: "admissionregistration.k8s.io",
    version: "v1",
    api_version: "admissionregistration.k8s.io/v1",
    kind: "ValidatingAdmissionPolicy",
    plural: "validatingadmissionpolicies",
    singular: "validatingadmissionpolicy",
    categories: &["api-extensions"],
    namespaced: false,
    has_status: true,
    has_generation: true,
    columns: &[
        Column::NAME,
        Column::integer("Validations", "The number of its rules."),
        Column::text("ParamKind", "The kind of its parameters."),
        Column::AGE,
    ],
    rules: &Policies,
    ..Kind::PLAIN
};

pub const BINDING: Kind = Kind {
    resource: "validatingadmissionpolicybindings.admissionregistration.k8s.io",
    group: "admissionregistration.k8s.io",
    version: "v1",
    api_version: "admissionregistration.k8s.io/v1",
    kind: "ValidatingAdmissionPolicyBinding",
    plural: "validatingadmissionpolicybindings",
    singular: "validatingadmissionpolicybinding",
    categories: &["api-extensions"],
    namespaced: false,
    has_generation: true,
    columns: &[
        Column::NAME,
        Column::text("PolicyName", "The policy that it binds."),
        Column::text("ParamRef", "The object that holds its parameters."),
        Column::AGE,
    ],
    rules: &Bindings,
    ..Kind::PLAIN
};

const CONSEQUENCE: &str = "CEL is not evaluated, so the policy refuses nothing";
const UNSET: &str = "<unset>";

struct Policies;

impl Rules for Policies {
    fn fill_defaults(&self, policy: &mut Value, _: Option<&Value>) {
        let spec = policy.map_at("spec");
        spec.fill("failurePolicy", "Fail");
        spec.get_mut("matchConstraints").into_iter().for_each(matching::fill_defaults);
    }

    fn initial_status(&self, _: &Value) -> Option<Value> {
        Some(json!({}))
    }

    fn validate(&self, policy: &Value, _: Option<&Value>, root: &Field) {
        let (spec, at) = (&policy["spec"], root.child("spec"));
        match spec.get("matchConstraints") {
            None => at.child("matchConstraints").required(""),
            Some(all) if all["resourceRules"].is_blank() => at.child("matchConstraints.resourceRules").required(""),
            Some(constraints) => matching::check(constraints, &at.child("matchConstraints")),
        }
        matching::check_conditions(spec, &at);
        check_names_differ(&spec["variables"], &at.child("variables"));
        for list in ["variables", "validations"] {
            matching::check_expressions(&spec[list], &at.child(list));
        }
        if spec["validations"].is_blank() && spec["auditAnnotations"].is_blank() {
            for list in ["validations", "auditAnnotations"] {
                at.child(list).required("give validations or auditAnnotations");
            }
        }
    }

    fn warnings(&self, policy: &Value, old: Option<&Value>) -> Vec<String> {
        warning(&KIND, CONSEQUENCE, policy, old)
    }

    fn cells(&self, policy: &Value, now: Timestamp) -> Vec<Value> {
        let spec = &policy["spec"];
        let of_kind = |kind: &Value| format!("{}/{}", kind["apiVersion"].text(), kind["kind"].text());
        let parameters = spec.get("paramKind").map_or(UNSET.into(), of_kind);
        vec![table::name(policy), spec["validations"].items().len().into(), parameters.into(), table::age(policy, now)]
    }
}

struct Bindings;

impl Rules for Bindings {
    fn fill_defaults(&self, binding: &mut Value, _: Option<&Value>) {
        binding.map_at("spec").get_mut("matchResources").into_iter().for_each(matching::fill_defaults);
    }

    fn validate(&self, binding: &Value, _: Option<&Value>, root: &Field) {
        let (spec, at) = (&binding["spec"], root.child("spec"));
        at.child("policyName").present_and_spelled(spec["policyName"].text(), names::check_dns_subdomain);
        matching::check(&spec["matchResources"], &at.child("matchResources"));
        if spec["validationActions"].is_blank() {
            at.child("validationActions").required("give Audit, Deny or Warn");
        }
        for (action, at) in at.child("validationActions").each(spec["validationActions"].items()) {
            at.one_of(action.text(), &["Audit", "Deny", "Warn"]);
        }
        let Some(parameters) = spec.get("paramRef") else { return };
        check_selector(&parameters["selector"], &at.child("paramRef.selector"));
        let (action, at) = (&parameters["parameterNotFoundAction"], at.child("paramRef.parameterNotFoundAction"));
        at.present(action.text());
        one_of_if_set(action, &["Allow", "Deny"], &at);
    }

    fn warnings(&self, binding: &Value, old: Option<&Value>) -> Vec<String> {
        warning(&BINDING, CONSEQUENCE, binding, old)
    }

    fn cells(&self, binding: &Value, now: Timestamp) -> Vec<Value> {
        let (spec, parameters) = (&binding["spec"], &binding["spec"]["paramRef"]);
        let namespace = parameters["namespace"].as_str().unwrap_or("*");
        let parameters = parameters["name"].as_str().map_or(UNSET.into(), |name| format!("{namespace}/{name}"));
        vec![table::name(binding), spec["policyName"].text().into(), parameters.into(), table::age(binding, now)]
    }
}
