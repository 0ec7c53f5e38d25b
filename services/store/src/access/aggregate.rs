//! The rules of ClusterRoles that gather those of others.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use muster_objects::Labels;
use serde::Deserialize;

use super::grants::read;
use super::rule::PolicyRule;
use crate::record::Record;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClusterRole {
    rules: Vec<PolicyRule>,
    aggregation_rule: Option<Aggregation>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Aggregation {
    cluster_role_selectors: Vec<Selector>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Selector {
    match_labels: Labels,
    match_expressions: Vec<Expression>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Expression {
    key: String,
    operator: String,
    values: Vec<String>,
}

impl Selector {
    fn matches(&self, labels: &Labels) -> bool {
        let holds = |Expression { key, operator, values }: &Expression| {
            let is_listed = values.iter().any(|value| labels.get(key) == Some(value));
            match &**operator {
                "In" => is_listed,
                "NotIn" => !is_listed,
                "Exists" => labels.get(key).is_some(),
                "DoesNotExist" => labels.get(key).is_none(),
                _ => false,
            }
        };
        labels.includes(&self.match_labels) && self.match_expressions.iter().all(holds)
    }
}

/// The aggregated roles whose rules are out of date, with the right ones. Those come only from plain roles, however
/// many steps away, so that roles which gather each other cannot keep a withdrawn rule alive.
pub fn outdated<'a>(records: &[&'a Arc<Record>]) -> Vec<(&'a Arc<Record>, Vec<PolicyRule>)> {
    let roles: Vec<_> = records.iter().map(|record| (*record, read::<ClusterRole>(record))).collect();
    let gather = |from: &Aggregation| {
        let (mut reached, mut open) = (BTreeSet::new(), vec![from]);
        while let Some(Aggregation { cluster_role_selectors: selectors }) = open.pop() {
            for (index, (record, role)) in roles.iter().enumerate() {
                if selectors.iter().any(|selector| selector.matches(&record.labels)) && reached.insert(index) {
                    open.extend(&role.aggregation_rule);
                }
            }
        }
        let plain = reached.into_iter().filter_map(|index| roles.get(index));
        let rules = plain.filter(|(_, role)| role.aggregation_rule.is_none()).flat_map(|(_, role)| &role.rules);
        let mut seen = HashSet::new();
        rules.filter(|rule| seen.insert(*rule)).cloned().collect::<Vec<_>>()
    };
    let outdated = |(record, role): &(&'a Arc<Record>, ClusterRole)| {
        let rules = gather(role.aggregation_rule.as_ref()?);
        (rules != role.rules).then_some((*record, rules))
    };
    roles.iter().filter_map(outdated).collect()
}
