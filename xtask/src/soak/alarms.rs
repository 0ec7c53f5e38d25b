//! What the control plane wrongly concluded of nodes that were healthy throughout.

use std::collections::BTreeSet;
use std::fmt;

use serde_json::Value;
use xtask::rig::condition;

#[derive(Debug, PartialEq)]
pub struct Alarms {
    not_ready: usize,
    unknown: usize,
    lost: usize,
    spares: usize,
    /// Original pods that were deleted, or whose containers restarted.
    pub harmed_pods: usize,
}

impl Alarms {
    /// From every version of the nodes and of the pods, in order.
    pub fn count(nodes: &[Value], original_pods: &[Value], pods: &[Value]) -> Self {
        let originals: BTreeSet<_> = original_pods.iter().map(uid).collect();
        let distinct =
            |test: &dyn Fn(&&Value) -> bool| pods.iter().filter(test).map(uid).collect::<BTreeSet<_>>().len();
        let is_harmed = |pod: &Value| {
            let restarts = pod["status"]["containerStatuses"][0]["restartCount"].as_u64();
            !pod["metadata"]["deletionTimestamp"].is_null() || restarts > Some(0)
        };
        let is_lost = |node: &Value| {
            let mut taints = node["spec"]["taints"].as_array().into_iter().flatten();
            taints.any(|taint| taint["key"] == "node.kubernetes.io/unreachable")
        };
        Self {
            not_ready: onsets(nodes, |node| condition(node, "Ready") == "False"),
            unknown: onsets(nodes, |node| condition(node, "Ready") == "Unknown"),
            lost: onsets(nodes, is_lost),
            spares: distinct(&|pod| pod["metadata"]["annotations"]["muster.io/covers"].is_string()),
            harmed_pods: distinct(&|pod| originals.contains(uid(pod)) && is_harmed(pod)),
        }
    }
}

impl fmt::Display for Alarms {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { not_ready, unknown, lost, spares, harmed_pods } = self;
        writeln!(formatter, "Original pods deleted or restarted, by the API: {harmed_pods}")?;
        write!(
            formatter,
            "False alarms: {not_ready} not Ready, {unknown} Unknown, {lost} confirmed lost, {spares} spares"
        )
    }
}

fn uid(object: &Value) -> &str {
    object["metadata"]["uid"].as_str().unwrap_or_default()
}

/// How often any object came into a state.
fn onsets(versions: &[Value], is_in_state: impl Fn(&Value) -> bool) -> usize {
    let (mut in_state, mut count) = (BTreeSet::new(), 0);
    for version in versions {
        if is_in_state(version) {
            count += usize::from(in_state.insert(uid(version)));
        } else {
            in_state.remove(uid(version));
        }
    }
    count
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_alarm_counts_once_however_many_versions_show_it() {
        let node = |uid: &str, ready: &str, taint: &str| {
            let status = json!({"conditions": [{"type": "Ready", "status": ready}]});
            json!({"metadata": {"uid": uid}, "spec": {"taints": [{"key": taint}]}, "status": status})
        };
        let lost = "node.kubernetes.io/unreachable";
        let nodes = [
            node("a", "Unknown", ""),
            node("b", "False", ""),
            node("a", "Unknown", lost),
            node("a", "True", lost),
            node("a", "Unknown", lost),
        ];
        let original = |uid: &str| json!({"metadata": {"uid": uid}});
        let spare =
            json!({"metadata": {"uid": "s", "deletionTimestamp": "t", "annotations": {"muster.io/covers": "p"}}});
        let deleted = json!({"metadata": {"uid": "p", "deletionTimestamp": "t"}});
        let restarted = json!({"metadata": {"uid": "q"}, "status": {"containerStatuses": [{"restartCount": 1}]}});
        let pods = [original("r"), spare.clone(), spare, deleted, restarted];
        let counted = Alarms::count(&nodes, &["p", "q", "r"].map(original), &pods);
        assert_eq!(counted, Alarms { not_ready: 1, unknown: 2, lost: 1, spares: 1, harmed_pods: 2 });
    }
}
