//! How webhooks and admission policies say which requests they are about.

use serde_json::Value;

use super::{check_names_differ, check_selector, one_of_if_set};
use crate::field::Field;
use crate::json::{Edit, Read};

const RULE_LISTS: [&str; 3] = ["rules", "resourceRules", "excludeResourceRules"];
const SELECTORS: [&str; 2] = ["namespaceSelector", "objectSelector"];

pub fn fill_defaults(matcher: &mut Value) {
    matcher.fill("matchPolicy", "Equivalent");
    for name in SELECTORS {
        matcher.map_at(name);
    }
    for list in RULE_LISTS {
        matcher.items_at(list).for_each(|rule| rule.fill("scope", "*"));
    }
}

pub fn check(matcher: &Value, at: &Field) {
    one_of_if_set(&matcher["matchPolicy"], &["Equivalent", "Exact"], &at.child("matchPolicy"));
    SELECTORS.iter().for_each(|name| check_selector(&matcher[name], &at.child(name)));
    for list in RULE_LISTS {
        at.child(list).each(matcher[list].items()).for_each(|(rule, at)| check_rule(rule, &at));
    }
}

fn check_rule(rule: &Value, at: &Field) {
    for list in ["operations", "apiGroups", "apiVersions", "resources"].iter().filter(|list| rule[list].is_blank()) {
        at.child(list).required("");
    }
    for (operation, at) in at.child("operations").each(rule["operations"].items()) {
        at.one_of(operation.text(), &["*", "CONNECT", "CREATE", "DELETE", "UPDATE"]);
    }
    one_of_if_set(&rule["scope"], &["*", "Cluster", "Namespaced"], &at.child("scope"));
}

/// The fields that a webhook and a policy both have. CEL is not compiled.
pub fn check_conditions(holder: &Value, at: &Field) {
    one_of_if_set(&holder["failurePolicy"], &["Fail", "Ignore"], &at.child("failurePolicy"));
    check_names_differ(&holder["matchConditions"], &at.child("matchConditions"));
    check_expressions(&holder["matchConditions"], &at.child("matchConditions"));
}

pub fn check_expressions(list: &Value, at: &Field) {
    for (entry, at) in at.each(list.items()) {
        at.child("expression").present(entry["expression"].text().trim());
    }
}
