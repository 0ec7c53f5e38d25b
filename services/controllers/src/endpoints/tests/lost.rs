//! Pods on lost nodes.

use super::*;

impl Bench {
    /// Gives the indexes of the ready endpoints, on which both kinds must agree.
    fn report(&mut self, index: usize, node: &str, ready: bool, lost: bool) -> Vec<usize> {
        let mut pod = pod(index, json!({"app": "web"}), 8080, ready);
        pod["spec"]["nodeName"] = node.into();
        let mark = json!({"type": "muster.io/NodeLost", "status": if lost { "True" } else { "False" }});
        pod["status"]["conditions"].as_array_mut().unwrap().push(mark);
        self.put(PODS, &format!("p{index}"), pod);
        self.settle();
        assert_eq!(self.sliced("web"), self.listed("web"));
        (0..9).filter(|index| self.sliced("web").contains(&format!("10.0.0.{index}:8080 true"))).collect()
    }

    fn restart(&mut self) {
        self.world = World::default();
        for (resource, name) in self.objects.keys().cloned().collect::<Vec<_>>() {
            self.put(&resource, &name, json!({}));
        }
    }
}

#[test]
fn a_lost_pod_leaves_and_serves_again_as_soon_as_it_is_ready() {
    for publishes_all in [false, true] {
        let mut bench = with_pods(1);
        bench.put(SERVICES, "web", json!({"spec": {"publishNotReadyAddresses": publishes_all}}));
        assert_eq!(bench.report(1, "other", true, false), [0, 1]);
        assert_eq!(bench.report(0, "n", false, true), [1]);
        assert_eq!(bench.report(0, "n", true, true), [0, 1]);
    }
}

#[test]
fn the_last_ready_endpoints_stay_until_another_is_ready_even_across_a_restart() {
    let mut bench = with_pods(2);
    assert_eq!(bench.report(2, "n", false, false), [0, 1]);
    for index in 0..3 {
        assert_eq!(bench.report(index, "n", false, true), [0, 1]);
    }
    bench.restart();
    assert_eq!(bench.settle(), 0);
    assert_eq!(bench.report(3, "other", false, false), [0, 1]);
    assert_eq!(bench.report(3, "other", true, false), [3]);
    assert_eq!(bench.report(3, "other", false, false), [0; 0]);
}

#[test]
fn a_last_endpoint_goes_when_it_is_evicted_or_returns_unready() {
    let mut bench = with_pods(2);
    bench.report(0, "n", false, true);
    bench.report(1, "n", false, true);
    assert_eq!(bench.report(0, "n", false, false), [1]);
    bench.put(PODS, "p1", json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}));
    bench.settle();
    assert_eq!(bench.sliced("web"), ["10.0.0.0:8080 false", "10.0.0.1:8080 false"]);
}
