//! Which pods go first when there are too many.

use std::cmp::Reverse;
use std::collections::HashMap;

use jiff::Timestamp;
use muster_objects::pod::Phase;

use crate::plan::Member;
use crate::pod::Pod;

/// Kubernetes' order: unplaced, then not running, not ready, cheaper to delete, on a node with more of the set, ready
/// for less time, restarted more often, and newer.
pub fn by_deletion_order<'a>(mut pods: Vec<Member<'a>>, now: Timestamp) -> Vec<Member<'a>> {
    pods.sort_by_cached_key(|(_, pod)| Reverse((usefulness(pod), seniority(pod, now))));
    // A pod's crowd is the pods on its node that would outlast it. So deleting many thins all nodes evenly.
    let mut crowds = HashMap::<&str, usize>::new();
    let mut ranked: Vec<_> = (pods.into_iter())
        .map(|member @ (_, pod)| {
            let crowd = crowds.entry(&pod.node).or_default();
            *crowd += 1;
            ((usefulness(pod), Reverse(*crowd), seniority(pod, now)), member)
        })
        .collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, member)| member).collect()
}

pub fn usefulness(pod: &Pod) -> impl Ord + Copy + use<> {
    let progress = match pod.phase {
        Phase::Running => 2,
        Phase::Unknown => 1,
        _ => 0,
    };
    (!pod.node.is_empty(), progress, pod.ready_since.is_some(), pod.deletion_cost)
}

/// Times of readiness are compared by their order of magnitude, so that restarts decide among pods of a similar age.
fn seniority(pod: &Pod, now: Timestamp) -> impl Ord + Copy + use<> {
    let ready_for = pod.ready_since.and_then(|since| now.duration_since(since).as_secs().checked_ilog2());
    (ready_for, Reverse(pod.restarts), Reverse(pod.created))
}

#[cfg(test)]
mod tests {
    use muster_objects::Key;

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn ready_on(node: &str) -> Pod {
        Pod { node: node.into(), phase: Phase::Running, ready_since: Some(at(0)), ..Pod::default() }
    }

    fn ranked(pods: &[Pod]) -> Vec<Pod> {
        let key = Key::new("n", "p");
        let members = pods.iter().rev().map(|pod| (&key, pod)).collect();
        by_deletion_order(members, at(1000)).into_iter().map(|(_, pod)| pod.clone()).collect()
    }

    #[test]
    fn the_least_useful_pods_go_first() {
        let pods = [
            Pod::default(),
            Pod { node: "a".into(), ..Pod::default() },
            Pod { ready_since: None, ..ready_on("b") },
            Pod { deletion_cost: -1, ..ready_on("c") },
            Pod { ready_since: Some(at(990)), ..ready_on("d") },
            Pod { restarts: 3, ..ready_on("e") },
            Pod { created: at(5), ..ready_on("f") },
            ready_on("g"),
        ];
        assert_eq!(ranked(&pods), pods);
    }

    #[test]
    fn the_survivors_are_spread_over_the_nodes() {
        let order = ranked(&["a", "a", "a", "a", "b", "b", "c"].map(ready_on));
        let mut survivors: Vec<_> = order[4..].iter().map(|pod| &*pod.node).collect();
        survivors.sort_unstable();
        assert_eq!(survivors, ["a", "b", "c"]);
    }
}
