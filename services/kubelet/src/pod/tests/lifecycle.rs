//! Hooks, deadlines, gates and ephemeral containers.

use super::*;
use crate::pod::probe::PostStart;
use crate::pod::spec;

impl World {
    fn edit(&mut self, change: impl FnOnce(&mut Value)) {
        let mut pod = json!(self.pod);
        change(&mut pod);
        self.pod = spec::parse(pod.to_string().as_bytes()).unwrap();
    }

    fn reason(&self) -> Option<&str> {
        self.pod.stored_status().reason.as_deref()
    }
}

fn in_post_start(policy: &str) -> World {
    let mut world = World::new(policy, &[], &["a", "b"]);
    world.edit(|pod| pod["spec"]["containers"][0]["lifecycle"] = json!({"postStart": {"sleep": {"seconds": 1}}}));
    let verdict = Verdict::initial(&world.pod, &world.pod.spec().containers[0], "run-0");
    world.memory.verdicts.insert("run-0".into(), verdict);
    world.settle();
    world
}

#[test]
fn a_post_start_hook_holds_up_its_container_and_the_next_and_is_done_once_that_is_stored() {
    let mut world = in_post_start("Always");
    assert_eq!(
        (world.journal.join(""), world.phase(), world.waiting()),
        ("+a".into(), "Pending", Some("ContainerCreating"))
    );
    let after_restart =
        |world: &World| Verdict::initial(&world.pod, &world.pod.spec().containers[0], "run-0").post_start;
    assert_eq!(after_restart(&world), PostStart::UnderWay);
    world.judge("a", Verdict::PASSED);
    assert_eq!(
        (world.journal.join(""), world.holds("Ready"), after_restart(&world)),
        ("+a+b".into(), true, PostStart::Done)
    );
}

#[test]
fn a_failed_post_start_hook_stops_its_container_and_the_policy_decides_the_rest() {
    for (policy, restarts) in [("Always", 1), ("Never", 0)] {
        let mut world = in_post_start(policy);
        world.judge("a", Verdict { post_start: PostStart::Failed, ..Verdict::PASSED });
        assert!(world.journal.contains(&"-a".into()) && world.journal.contains(&"+b".into()));
        assert_eq!(world.first().restart_count, restarts);
    }
}

#[test]
fn a_deadline_fails_a_pod_unless_it_had_finished_in_time() {
    for (exit_at, phase, reason) in [(9, "Succeeded", None), (10, "Failed", Some("DeadlineExceeded"))] {
        let mut world = World::new("Never", &[], &["a"]);
        world.edit(|pod| pod["spec"]["activeDeadlineSeconds"] = json!(10));
        assert_eq!(world.settle().review_at, Some(after(world.now, Duration::from_secs(10))));
        // The kubelet is away meanwhile.
        world.now = after(world.now, Duration::from_secs(exit_at));
        world.end("a", 0);
        world.wait(100);
        assert_eq!((world.phase(), world.reason()), (phase, reason));
    }
    let mut world = started("Always", &["side"], &["a"]);
    world.edit(|pod| pod["spec"]["activeDeadlineSeconds"] = json!(10));
    world.wait(10);
    assert_eq!((world.journal.join(""), world.reason()), ("+side+a-a-side".into(), Some("DeadlineExceeded")));
}

#[test]
fn a_running_pod_that_is_rejected_is_stopped_and_keeps_its_history() {
    let mut world = started("Always", &[], &["a"]);
    world.bar = Some(Bar::Rejected { reason: "Evicted".into(), message: "full".into() });
    world.settle();
    assert_eq!((world.phase(), world.reason(), world.holds("Ready")), ("Failed", Some("Evicted"), false));
    assert!(world.first().state.as_ref().unwrap().terminated.is_some());
}

#[test]
fn readiness_gates_hold_back_ready_and_nothing_else() {
    for (gate, is_ready) in [(None, false), (Some("False"), false), (Some("True"), true)] {
        let mut world = started("Always", &[], &["a"]);
        world.edit(|pod| {
            pod["spec"]["readinessGates"] = json!([{"conditionType": "example.com/gate"}]);
            let own = gate.map(|status| json!({"type": "example.com/gate", "status": status}));
            pod["status"]["conditions"] = own.into_iter().collect();
        });
        assert!(world.report());
        assert_eq!((world.holds("ContainersReady"), world.holds("Ready")), (true, is_ready));
    }
}

#[test]
fn an_ephemeral_container_starts_beside_a_stuck_one_runs_once_and_decides_nothing() {
    let mut world = started("Always", &["setup"], &["a"]);
    world.edit(|pod| pod["spec"]["ephemeralContainers"] = json!([{"name": "debug", "image": "app:1"}]));
    world.settle();
    world.exit("setup", 0);
    assert!(world.holds("Ready"));
    world.exit("debug", 1);
    world.wait(100);
    assert_eq!((world.journal.join(""), world.holds("Ready")), ("+setup+debug+a".into(), true));
    world.reboot();
    let status = world.pod.stored_status();
    let debug = &status.ephemeral_container_statuses.as_ref().unwrap()[0];
    assert_eq!(debug.state.as_ref().unwrap().terminated.as_ref().unwrap().exit_code, 1);
    assert_eq!(
        (status.container_statuses.as_ref().unwrap().len(), &world.journal[3..]),
        (1, &["+setup".to_owned()][..])
    );
}

#[test]
fn the_cap_on_the_back_off_is_the_nodes() {
    for (cap, expected) in [(1, [0, 1, 1, 1, 1]), (300, [0, 10, 20, 40, 80])] {
        let mut world = started("Always", &[], &["a"]);
        world.memory.max_back_off = Some(Duration::from_secs(cap));
        let pauses = [(); 5].map(|()| {
            let pause = world.exit("a", 1).review_at.map_or(0, |end| end.duration_since(world.now).as_secs());
            world.wait(pause.unsigned_abs());
            pause
        });
        assert_eq!(pauses, expected);
    }
}
