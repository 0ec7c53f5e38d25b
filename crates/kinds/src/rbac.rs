//! Roles, ClusterRoles and their bindings.

use jiff::Timestamp;
use muster_objects::{names, well_known};
use serde_json::Value;

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, metadata, table};

const GROUP: &str = "rbac.authorization.k8s.io";

pub const ROLE: Kind = Kind {
    resource: well_known::ROLES,
    group: "rbac.authorization.k8s.io",
    version: "v1",
    api_version: "rbac.authorization.k8s.io/v1",
    kind: "Role",
    plural: "roles",
    singular: "role",
    namespaced: true,
    columns: &[Column::NAME, Column { r#type: "date", ..Column::text("Created At", "When it was created.") }],
    rules: &Roles { namespaced: true },
    ..Kind::PLAIN
};

pub const CLUSTER_ROLE: Kind = Kind {
    resource: well_known::CLUSTER_ROLES,
    kind: "ClusterRole",
    plural: "clusterroles",
    singular: "clusterrole",
    namespaced: false,
    rules: &Roles { namespaced: false },
    ..ROLE
};

pub const ROLE_BINDING: Kind = Kind {
    resource: well_known::ROLE_BINDINGS,
    kind: "RoleBinding",
    plural: "rolebindings",
    singular: "rolebinding",
    columns: &[
        Column::NAME,
        Column::text("Role", "The role that it grants."),
        Column::AGE,
        Column::text("Users", "The users who get the role.").wide(),
        Column::text("Groups", "The groups that get the role.").wide(),
        Column::text("ServiceAccounts", "The service accounts that get the role.").wide(),
    ],
    rules: &Bindings { namespaced: true },
    ..ROLE
};

pub const CLUSTER_ROLE_BINDING: Kind = Kind {
    resource: well_known::CLUSTER_ROLE_BINDINGS,
    kind: "ClusterRoleBinding",
    plural: "clusterrolebindings",
    singular: "clusterrolebinding",
    namespaced: false,
    rules: &Bindings { namespaced: false },
    ..ROLE_BINDING
};

/// Names such as `system:viewer` are usual, so nearly anything that can be one segment of a URL will do.
fn check_segment(name: &str) -> Result<(), &'static str> {
    match name {
        "." | ".." => Err("may not be '.' or '..'"),
        _ if name.contains(['/', '%']) => Err("may not contain '/' or '%'"),
        _ if name.contains(char::is_control) => Err("may not contain control characters"),
        _ if name.len() > 253 => Err("must be no more than 253 characters"),
        _ => Ok(()),
    }
}

struct Roles {
    namespaced: bool,
}

impl Roles {
    fn check_rule(&self, rule: &Value, at: &Field) {
        if rule["verbs"].is_blank() {
            at.child("verbs").required("a rule needs at least one verb");
        }
        let urls = &rule["nonResourceURLs"];
        if urls.is_blank() {
            for list in ["apiGroups", "resources"].into_iter().filter(|list| rule[list].is_blank()) {
                at.child(list).required("a rule about resources needs at least one");
            }
        } else if self.namespaced {
            at.child("nonResourceURLs").invalid(urls, "namespaced rules cannot apply to non-resource URLs");
        } else if ["apiGroups", "resources", "resourceNames"].iter().any(|list| !rule[list].is_blank()) {
            at.child("nonResourceURLs").invalid(urls, "a rule cannot apply to both resources and non-resource URLs");
        }
    }
}

impl Rules for Roles {
    fn check_name(&self, name: &str) -> Result<(), &'static str> {
        check_segment(name)
    }

    fn validate(&self, role: &Value, _: Option<&Value>, root: &Field) {
        for (rule, at) in root.child("rules").each(role["rules"].items()) {
            self.check_rule(rule, &at);
        }
        let Some(aggregation) = role.get("aggregationRule") else { return };
        let (selectors, at) =
            (&aggregation["clusterRoleSelectors"], root.child("aggregationRule.clusterRoleSelectors"));
        if selectors.is_blank() {
            at.required("an aggregationRule needs at least one selector");
        }
        for (selector, at) in at.each(selectors.items()) {
            metadata::check_label_selector(&at.decode(selector), &at);
        }
    }

    fn cells(&self, role: &Value, _: Timestamp) -> Vec<Value> {
        vec![table::name(role), role["metadata"]["creationTimestamp"].text().into()]
    }
}

struct Bindings {
    namespaced: bool,
}

impl Bindings {
    fn check_subject(&self, subject: &Value, at: &Field) {
        let (kind, name, group) = (subject["kind"].text(), subject["name"].text(), subject["apiGroup"].text());
        at.child("kind").one_of(kind, &["ServiceAccount", "User", "Group"]);
        if kind == "ServiceAccount" {
            at.child("name").present_and_spelled(name, names::check_dns_subdomain);
            at.child("apiGroup").one_of(group, &[""]);
            if !self.namespaced {
                at.child("namespace").present(subject["namespace"].text());
            }
        } else {
            at.child("name").present(name);
        }
        if ["User", "Group"].contains(&kind) {
            at.child("apiGroup").one_of(group, &[GROUP]);
        }
    }
}

impl Rules for Bindings {
    fn check_name(&self, name: &str) -> Result<(), &'static str> {
        check_segment(name)
    }

    fn fill_defaults(&self, binding: &mut Value, _: Option<&Value>) {
        binding.map_at("roleRef").fill("apiGroup", GROUP);
        for subject in binding.items_at("subjects") {
            if ["User", "Group"].contains(&subject["kind"].text()) {
                subject.fill("apiGroup", GROUP);
            } else if subject["apiGroup"].is_blank() {
                subject.set("apiGroup", Value::Null);
            }
        }
    }

    fn validate(&self, binding: &Value, old: Option<&Value>, root: &Field) {
        let (role, at) = (&binding["roleRef"], root.child("roleRef"));
        at.child("apiGroup").one_of(role["apiGroup"].text(), &[GROUP]);
        let kinds: &[&str] = if self.namespaced { &["Role", "ClusterRole"] } else { &["ClusterRole"] };
        at.child("kind").one_of(role["kind"].text(), kinds);
        at.child("name").present_and_spelled(role["name"].text(), check_segment);
        if old.is_some_and(|old| old["roleRef"] != *role) {
            at.invalid(role, "cannot change roleRef");
        }
        for (subject, at) in root.child("subjects").each(binding["subjects"].items()) {
            self.check_subject(subject, &at);
        }
    }

    fn cells(&self, binding: &Value, now: Timestamp) -> Vec<Value> {
        let subjects = |kind: &str| {
            let of_kind = binding["subjects"].items().iter().filter(|subject| subject["kind"] == kind);
            let names = of_kind.map(|subject| match kind {
                "ServiceAccount" => format!("{}/{}", subject["namespace"].text(), subject["name"].text()),
                _ => subject["name"].text().to_owned(),
            });
            Value::from(names.collect::<Vec<_>>().join(", "))
        };
        let role = format!("{}/{}", binding["roleRef"]["kind"].text(), binding["roleRef"]["name"].text());
        let first = [table::name(binding), role.into(), table::age(binding, now)];
        first.into_iter().chain(["User", "Group", "ServiceAccount"].map(subjects)).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn faults(kind: &Kind, mut object: Value) -> Vec<String> {
        object["metadata"] = json!({"name": "system:it", "namespace": "default"});
        kind.prepare_create(&mut object).err().into_iter().flatten().map(|cause| cause.field).collect()
    }

    #[test]
    fn a_rule_is_about_resources_or_about_urls() {
        let urls = json!({"rules": [{"verbs": ["get"], "nonResourceURLs": ["/metrics"]}]});
        assert!(faults(&CLUSTER_ROLE, urls.clone()).is_empty());
        assert_eq!(faults(&ROLE, urls), ["rules[0].nonResourceURLs"]);
        assert_eq!(
            faults(&ROLE, json!({"rules": [{"resources": ["pods"]}]})),
            ["rules[0].verbs", "rules[0].apiGroups"]
        );
        assert_eq!(faults(&CLUSTER_ROLE, json!({"aggregationRule": {}})), ["aggregationRule.clusterRoleSelectors"]);
    }

    #[test]
    fn a_cluster_wide_binding_cannot_lean_on_a_namespace() {
        let subjects = json!([{"kind": "ServiceAccount", "name": "robot"}, {"kind": "User", "name": "Some One"}]);
        let binding = json!({"roleRef": {"kind": "Role", "name": "it"}, "subjects": subjects});
        assert!(faults(&ROLE_BINDING, binding.clone()).is_empty());
        assert_eq!(faults(&CLUSTER_ROLE_BINDING, binding), ["roleRef.kind", "subjects[0].namespace"]);
    }

    #[test]
    fn a_binding_keeps_its_role() {
        let of = |role| json!({"metadata": {"name": "it"}, "roleRef": {"kind": "ClusterRole", "name": role}});
        let mut old = of("view");
        CLUSTER_ROLE_BINDING.prepare_create(&mut old).unwrap();
        assert!(CLUSTER_ROLE_BINDING.prepare_update(&mut of("view"), &old).is_ok());
        assert_eq!(CLUSTER_ROLE_BINDING.prepare_update(&mut of("edit"), &old).unwrap_err()[0].field, "roleRef");
    }
}
