//! What the planner needs to know of a node.

use muster_objects::Condition;
use muster_objects::placement::NodeTraits;
use serde::Deserialize;

#[derive(Debug, Default, PartialEq)]
pub struct Host {
    /// Without the taints of pressure.
    pub traits: NodeTraits,
    pub is_ready: bool,
    /// Ready, and not cordoned.
    pub is_open: bool,
    pub is_under_pressure: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    spec: Part,
    status: Part,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Part {
    unschedulable: bool,
    conditions: Vec<Condition>,
}

impl Host {
    pub fn read(json: &[u8]) -> serde_json::Result<Self> {
        let (mut traits, Stored { spec, status }): (NodeTraits, _) =
            (serde_json::from_slice(json)?, serde_json::from_slice(json)?);
        let is_pressure = |key: &str| key.starts_with("node.kubernetes.io/") && key.ends_with("-pressure");
        let (pressure, others): (Vec<_>, Vec<_>) = traits.taints.into_iter().partition(|taint| is_pressure(&taint.key));
        traits.taints = others.into();
        let is_ready = Condition::find(&status.conditions, "Ready").is_some_and(Condition::is_true);
        Ok(Self { traits, is_ready, is_open: is_ready && !spec.unschedulable, is_under_pressure: !pressure.is_empty() })
    }

    /// Whether it may take pods that it would not have before. The end of pressure does not count: it often comes from
    /// evicting the very pods that would then be moved back.
    pub fn is_an_opening(&self, before: Option<&Self>) -> bool {
        self.is_open && before.is_none_or(|before| !before.is_open || before.traits != self.traits)
    }
}
