//! Which nodes a pod may run on, as far as that depends on the node alone: its name, labels and taints.

use serde::Deserialize;

use crate::Labels;
use crate::label_selector::Expression;

/// Tolerating it lets a pod onto a cordoned node.
pub const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";
/// A pod condition, set just before the pod is evicted or preempted.
pub const DISRUPTION_TARGET: &str = "DisruptionTarget";
pub const NO_SCHEDULE: &str = "NoSchedule";
pub const NO_EXECUTE: &str = "NoExecute";

/// The classes that exist from the first start, with their values. No other may be above [`MAX_USER_PRIORITY`].
pub const SYSTEM_PRIORITY_CLASSES: [(&str, i32); 2] =
    [("system-cluster-critical", 2_000_000_000), ("system-node-critical", 2_000_001_000)];
pub const MAX_USER_PRIORITY: i32 = 1_000_000_000;

/// A slim view of a whole Node.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "StoredNode")]
pub struct NodeTraits {
    pub name: Box<str>,
    pub labels: Labels,
    pub taints: Box<[Taint]>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredNode {
    metadata: NodePart,
    spec: NodePart,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodePart {
    name: Box<str>,
    labels: Labels,
    taints: Box<[Taint]>,
}

impl From<StoredNode> for NodeTraits {
    fn from(StoredNode { metadata, spec }: StoredNode) -> Self {
        Self { name: metadata.name, labels: metadata.labels, taints: spec.taints }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: Box<str>,
    pub value: Box<str>,
    pub effect: Box<str>,
}

impl Taint {
    pub fn only_discourages(&self) -> bool {
        &*self.effect == "PreferNoSchedule"
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct Toleration {
    pub key: Box<str>,
    pub operator: Box<str>,
    pub value: Box<str>,
    pub effect: Box<str>,
}

impl Toleration {
    /// Tolerates any value of a taint.
    pub fn of(key: &str, effect: &str) -> Self {
        Self { key: key.into(), operator: "Exists".into(), value: "".into(), effect: effect.into() }
    }
}

/// A slim view of a pod's `spec`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeRules {
    pub node_selector: Labels,
    pub affinity: Affinity,
    pub tolerations: Vec<Toleration>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Affinity {
    pub node_affinity: NodeAffinity,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    pub required: Option<NodeSelector>,
    #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
    pub preferred: Vec<Preference>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct Preference {
    pub weight: i32,
    pub preference: NodeTerm,
}

impl NodeRules {
    /// Whether the node meets the node selector and the required affinity.
    pub fn selects(&self, node: &NodeTraits) -> bool {
        node.labels.includes(&self.node_selector)
            && self.affinity.node_affinity.required.as_ref().is_none_or(|required| required.matches(node))
    }

    /// The sum of the weights of the preferences that the node meets.
    pub fn liking(&self, node: &NodeTraits) -> i64 {
        let met = self.affinity.node_affinity.preferred.iter().filter(|each| each.preference.matches(node));
        met.map(|each| i64::from(each.weight)).sum()
    }

    pub fn tolerates(&self, key: &str, value: &str, effect: &str) -> bool {
        self.tolerations.iter().any(|each| {
            (each.effect.is_empty() || *each.effect == *effect)
                && (each.key.is_empty() || *each.key == *key)
                && (&*each.operator == "Exists" || *each.value == *value)
        })
    }

    /// The node's taints, of any effect, that the pod does not tolerate.
    pub fn untolerated<'a>(&'a self, node: &'a NodeTraits) -> impl Iterator<Item = &'a Taint> {
        node.taints.iter().filter(|taint| !self.tolerates(&taint.key, &taint.value, &taint.effect))
    }

    /// Whether a new pod may go there.
    pub fn may_start_on(&self, node: &NodeTraits) -> bool {
        self.selects(node) && self.untolerated(node).all(Taint::only_discourages)
    }

    /// Whether a daemon that is there already may stay.
    pub fn may_stay_on(&self, node: &NodeTraits) -> bool {
        self.selects(node) && self.untolerated(node).all(|taint| &*taint.effect != NO_EXECUTE)
    }

    /// The one node that the required affinity names, as that of a DaemonSet's pod does.
    pub fn pinned_node(&self) -> Option<&str> {
        let mut names = self.affinity.node_affinity.required.as_ref()?.node_selector_terms.iter().map(NodeTerm::pin);
        let first = names.next()??;
        names.all(|name| name == Some(first)).then_some(first)
    }
}

/// Terms of which one must hold.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSelector {
    node_selector_terms: Vec<NodeTerm>,
}

impl NodeSelector {
    pub fn matches(&self, node: &NodeTraits) -> bool {
        self.node_selector_terms.iter().any(|term| term.matches(node))
    }
}

/// Expressions that must all hold. A term without any matches no node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeTerm {
    match_expressions: Vec<Expression>,
    match_fields: Vec<Expression>,
}

impl NodeTerm {
    fn matches(&self, node: &NodeTraits) -> bool {
        !(self.match_expressions.is_empty() && self.match_fields.is_empty())
            && self.match_expressions.iter().all(|each| each.holds(node.labels.get(&each.key)))
            && self.match_fields.iter().all(|each| each.holds(each.is_about_the_name().then_some(&node.name)))
    }

    fn pin(&self) -> Option<&str> {
        self.match_fields.iter().filter(|each| each.is_about_the_name()).find_map(Expression::pin)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn requiring(terms: Value) -> NodeRules {
        let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
        from_value(json!({"affinity": {"nodeAffinity": required}})).unwrap()
    }

    #[test]
    fn one_term_must_hold_with_all_its_expressions() {
        let node = from_value(json!({"metadata": {"name": "a", "labels": {"size": "5"}}})).unwrap();
        let size = |operator, value| json!({"key": "size", "operator": operator, "values": [value]});
        let named = |name| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]});
        for (terms, selected, pin) in [
            (json!([{}]), false, None),
            (json!([{"matchExpressions": [size("Gt", "4"), size("Lt", "10"), size("NotIn", "6")]}]), true, None),
            (json!([{"matchExpressions": [size("In", "5"), size("Gt", "5")]}]), false, None),
            (json!([{"matchExpressions": [size("Lt", "x")]}]), false, None),
            (json!([named("b"), named("a")]), true, None),
            (json!([named("b")]), false, Some("b")),
        ] {
            let rules = requiring(terms.clone());
            assert_eq!((rules.selects(&node), rules.pinned_node()), (selected, pin), "{terms}");
        }
    }

    #[test]
    fn only_a_no_execute_taint_drives_a_daemon_off() {
        let judged = |effect| {
            let node = from_value(json!({"spec": {"taints": [{"key": "a", "effect": effect}]}})).unwrap();
            (NodeRules::default().may_start_on(&node), NodeRules::default().may_stay_on(&node))
        };
        assert_eq!(
            ["PreferNoSchedule", NO_SCHEDULE, NO_EXECUTE].map(judged),
            [(true, true), (false, true), (false, false)]
        );
    }
}
