//! What a budget's status should say.

use muster_objects::Meta;
use muster_objects::budget::{BudgetSpec, Member, Scaled};
use serde::{Deserialize, Serialize};

const DISRUPTION_ALLOWED: &str = "DisruptionAllowed";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Budget {
    pub metadata: Meta,
    spec: BudgetSpec,
    status: Status,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    observed_generation: i64,
    expected_pods: i32,
    desired_healthy: i32,
    current_healthy: i32,
    disruptions_allowed: i32,
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
    reason: String,
    message: String,
    observed_generation: i64,
}

impl Budget {
    pub fn covers(&self, pod: &Member) -> bool {
        self.spec.covers(&pod.labels)
    }

    /// `None` if the stored one is right. `pods` are those of the namespace.
    pub fn next_status<'a>(
        &self,
        pods: impl Iterator<Item = &'a Member>,
        find: impl Fn(&str, &str) -> Option<Scaled>,
    ) -> Option<Status> {
        let (members, observed_generation) =
            (Vec::from_iter(pods.filter(|pod| self.covers(pod))), self.metadata.generation);
        let (standing, status, reason, message) = match self.spec.standing(&members, find) {
            Ok(standing) if standing.allowed() > 0 => (standing, "True", "SufficientPods", String::new()),
            Ok(standing) => (standing, "False", "InsufficientPods", String::new()),
            Err(why) => (Default::default(), "False", "SyncFailed", why),
        };
        let (kind, status, reason) = (DISRUPTION_ALLOWED.into(), status.into(), reason.into());
        let count = |slots: usize| i32::try_from(slots).unwrap_or(i32::MAX);
        let next = Status {
            observed_generation,
            expected_pods: count(standing.expected),
            desired_healthy: count(standing.desired),
            current_healthy: count(standing.healthy),
            disruptions_allowed: count(standing.allowed()),
            conditions: vec![Condition { kind, status, reason, message, observed_generation }],
        };
        let mut stored = self.status.clone();
        stored.conditions.retain(|condition| condition.kind == DISRUPTION_ALLOWED);
        (next != stored).then_some(next)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn the_status_counts_the_selected_pods_and_is_written_once() {
        let pods = [("a", "web"), ("b", "web"), ("c", "db")].map(|(uid, app)| {
            let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
            from_value::<Member>(json!({"metadata": {"uid": uid, "labels": {"app": app}}, "status": status})).unwrap()
        });
        let next = |status: &Value| {
            let spec = json!({"selector": {"matchLabels": {"app": "web"}}, "minAvailable": 1});
            let budget: Budget =
                from_value(json!({"metadata": {"generation": 2}, "spec": spec, "status": status})).unwrap();
            json!(budget.next_status(pods.iter(), |_, _| None))
        };
        let status = next(&json!({}));
        let fields = ["observedGeneration", "expectedPods", "currentHealthy", "desiredHealthy", "disruptionsAllowed"];
        assert_eq!(fields.map(|name| status[name].as_i64().unwrap()), [2, 2, 2, 1, 1]);
        assert_eq!((&status["conditions"][0]["reason"], next(&status)), (&json!("SufficientPods"), Value::Null));
    }
}
