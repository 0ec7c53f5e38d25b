//! What workloads share: the bounds of a rollout, and the annotations that steer them.

use serde::Deserialize;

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

    #[test]
    fn a_share_is_rounded_and_a_number_is_not() {
        let rounded = |bound| from_value(bound).map(|it: Bound| (it.rounded_down(10), it.rounded_up(10))).unwrap();
        assert_eq!([json!("25%"), json!("0%"), json!(3)].map(rounded), [(2, 3), (0, 0), (3, 3)]);
    }
}
