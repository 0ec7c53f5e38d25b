//! The selector of a workload, an affinity term, a spread constraint or a budget: `matchLabels` and `matchExpressions`.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Labels;

/// The default selects everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LabelSelector {
    pub match_labels: Labels,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    match_expressions: Vec<Expression>,
}

impl LabelSelector {
    pub fn is_empty(&self) -> bool {
        self.match_labels.is_empty() && self.match_expressions.is_empty()
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        labels.includes(&self.match_labels) && self.match_expressions.iter().all(|it| it.holds(labels.get(&it.key)))
    }

    /// Compares each of `keys` with its value in `own`, as `matchLabelKeys` does. A key that `own` lacks is skipped.
    pub fn narrow(&mut self, keys: &[Box<str>], operator: &str, own: &Labels) {
        self.match_expressions.extend(keys.iter().filter_map(|key| {
            Some(Expression { key: key.clone(), operator: operator.into(), values: vec![own.get(key)?.into()] })
        }));
    }

    /// Labels that whatever is selected must have. An index can then stand in for a scan.
    pub fn pins(&self) -> impl Iterator<Item = (&str, &str)> {
        self.match_labels.iter().chain(self.match_expressions.iter().filter_map(|it| Some((&*it.key, it.pin()?))))
    }
}

impl From<Labels> for LabelSelector {
    fn from(match_labels: Labels) -> Self {
        Self { match_labels, match_expressions: Vec::new() }
    }
}

/// The form that `labelSelector` takes in a query, with the terms in the order of their keys.
impl fmt::Display for LabelSelector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut terms: Vec<_> = self.match_labels.iter().map(|(key, value)| (key, format!("{key}={value}"))).collect();
        for Expression { key, operator, values } in &self.match_expressions {
            let mut values = values.clone();
            values.sort();
            let term = match &**operator {
                "In" => format!("{key} in ({})", values.join(",")),
                "NotIn" => format!("{key} notin ({})", values.join(",")),
                "Exists" => key.to_string(),
                _ => format!("!{key}"),
            };
            terms.push((key, term));
        }
        terms.sort_by_key(|(key, _)| *key);
        out.write_str(&Vec::from_iter(terms.into_iter().map(|(_, term)| term)).join(","))
    }
}

/// Node selectors have these too.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Expression {
    pub key: Box<str>,
    operator: Box<str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    values: Vec<Box<str>>,
}

impl Expression {
    pub fn is_about_the_name(&self) -> bool {
        &*self.key == "metadata.name"
    }

    pub fn pin(&self) -> Option<&str> {
        match &*self.values {
            [only] if &*self.operator == "In" => Some(only),
            _ => None,
        }
    }

    pub fn holds(&self, value: Option<&str>) -> bool {
        let among = || value.is_some_and(|value| self.values.iter().any(|each| **each == *value));
        let order = || Some(value?.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?));
        match &*self.operator {
            "In" => among(),
            "NotIn" => !among(),
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => order().is_some_and(|order| order.is_gt()),
            "Lt" => order().is_some_and(|order| order.is_lt()),
            _ => false,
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
        let selector: LabelSelector = from_value(json!({"matchLabels": {"b": "1"}, "matchExpressions": [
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
}
