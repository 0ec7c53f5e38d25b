//! What workloads share: the selector of their pods, the bounds of a rollout, and the annotations that steer them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Labels;

/// On a Deployment and its ReplicaSets: the number of the rollout.
pub const REVISION_ANNOTATION: &str = "deployment.kubernetes.io/revision";
/// Set to "true" on a workload whose replicas should spread out again when a node joins or returns.
pub const REBALANCE_ANNOTATION: &str = "muster.io/rebalance";
/// On a pod that was made to move a replica: the UID of the pod that it takes over from.
pub const REPLACES_ANNOTATION: &str = "muster.io/replaces";
/// Set to "true" on a workload that should roll when a ConfigMap or Secret that it uses changes.
pub const ROLL_ON_CONFIG_ANNOTATION: &str = "muster.io/roll-on-config-change";
/// On such a workload: a keyed digest of each ConfigMap and Secret, as last seen.
pub const CONFIG_SEEN_ANNOTATION: &str = "muster.io/config-seen";

/// A `spec.selector` with `matchLabels` and `matchExpressions`. The default selects everything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSelector {
    pub match_labels: Labels,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    match_expressions: Vec<Expression>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Expression {
    key: Box<str>,
    operator: Operator,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    values: Vec<Box<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl From<Labels> for PodSelector {
    fn from(match_labels: Labels) -> Self {
        Self { match_labels, match_expressions: Vec::new() }
    }
}

impl PodSelector {
    pub fn is_empty(&self) -> bool {
        self.match_labels.is_empty() && self.match_expressions.is_empty()
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        let holds = |Expression { key, operator, values }: &Expression| {
            let value = labels.get(key);
            let among = value.is_some_and(|value| values.iter().any(|each| **each == *value));
            match operator {
                Operator::In => among,
                Operator::NotIn => !among,
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
            }
        };
        labels.includes(&self.match_labels) && self.match_expressions.iter().all(holds)
    }
}

/// The form that `labelSelector` takes in a query, with the terms in the order of their keys.
impl fmt::Display for PodSelector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut terms: Vec<_> = self.match_labels.iter().map(|(key, value)| (key, format!("{key}={value}"))).collect();
        for Expression { key, operator, values } in &self.match_expressions {
            let mut values = values.clone();
            values.sort();
            let term = match operator {
                Operator::In => format!("{key} in ({})", values.join(",")),
                Operator::NotIn => format!("{key} notin ({})", values.join(",")),
                Operator::Exists => key.to_string(),
                Operator::DoesNotExist => format!("!{key}"),
            };
            terms.push((key, term));
        }
        terms.sort_by_key(|(key, _)| *key);
        out.write_str(&Vec::from_iter(terms.into_iter().map(|(_, term)| term)).join(","))
    }
}

/// A `maxSurge` or `maxUnavailable`: a number of pods, or a text such as `25%`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged)]
pub enum Bound {
    Pods(u32),
    Share(Box<str>),
}

impl Default for Bound {
    fn default() -> Self {
        Self::Pods(0)
    }
}

impl Bound {
    /// The number before the `%` of a well-formed share.
    pub fn percent(&self) -> Option<u32> {
        let Self::Share(text) = self else { return None };
        text.strip_suffix('%').filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))?.parse().ok()
    }

    pub fn is_zero(&self) -> bool {
        *self == Self::Pods(0) || self.percent() == Some(0)
    }

    pub fn rounded_up(&self, total: usize) -> usize {
        self.hundredths(total).div_ceil(100)
    }

    pub fn rounded_down(&self, total: usize) -> usize {
        self.hundredths(total) / 100
    }

    fn hundredths(&self, total: usize) -> usize {
        match self {
            Self::Pods(pods) => (*pods as usize).saturating_mul(100),
            Self::Share(_) => total.saturating_mul(self.percent().unwrap_or(0) as usize),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::Selector;

    #[test]
    fn a_selector_and_its_text_choose_the_same_pods() {
        let selector: PodSelector = from_value(json!({"matchLabels": {"b": "1"}, "matchExpressions": [
            {"key": "a", "operator": "In", "values": ["y", "x"]},
            {"key": "c", "operator": "NotIn", "values": ["z"]},
            {"key": "d", "operator": "Exists"},
            {"key": "e", "operator": "DoesNotExist"},
        ]}))
        .unwrap();
        assert_eq!(selector.to_string(), "a in (x,y),b=1,c notin (z),d,!e");
        let parsed = Selector::parse_labels(&selector.to_string()).unwrap();
        for (extra, expected) in
            [(("c", "w"), true), (("c", "z"), false), (("e", ""), false), (("a", "w"), false), (("b", "0"), false)]
        {
            let base = [("a", "x"), ("b", "1"), ("d", "")].into_iter().filter(|(key, _)| *key != extra.0);
            let labels = Labels::from_iter(base.chain([extra]));
            assert_eq!([selector.matches(&labels), parsed.matches(|key| labels.get(key))], [expected; 2], "{extra:?}");
        }
    }

    #[test]
    fn a_share_is_rounded_and_a_number_is_not() {
        let rounded = |bound| from_value(bound).map(|it: Bound| (it.rounded_down(10), it.rounded_up(10))).unwrap();
        assert_eq!([json!("25%"), json!("0%"), json!(3)].map(rounded), [(2, 3), (0, 0), (3, 3)]);
    }
}
