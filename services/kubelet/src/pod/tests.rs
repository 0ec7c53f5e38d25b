//! Plays whole lifecycles against a model of a runtime and a store.

mod lifecycle;

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::memory::{Memory, PULL_FAILED, Pull, Setback};
use super::plan::{Bar, Plan, Situation, Step, needs_pull};
use super::probe::{Kind, Verdict};
use super::spec::PodExt;
use crate::runtime::{Exit, Fault, Image, Launch, Observed, Run, Sandbox, State};
use crate::support::after;
use crate::testing::pod_with;

struct World {
    pod: Pod,
    seen: Observed,
    memory: Memory,
    bar: Option<Bar>,
    now: Timestamp,
    /// Such as "+a" for a start and "-a" for a stop.
    journal: Vec<String>,
    writes: usize,
}

impl World {
    /// Init containers whose names start with "side" are sidecars.
    fn new(policy: &str, init: &[&str], main: &[&str]) -> Self {
        let container = |name: &&str| json!({"name": name, "image": "app:1", "restartPolicy": name.starts_with("side").then_some("Always")});
        let all = |names: &[&str]| names.iter().map(container).collect::<Value>();
        let pod = pod_with(json!({"restartPolicy": policy, "initContainers": all(init), "containers": all(main)}));
        let now = "2026-01-01T00:00:00Z".parse().unwrap();
        Self {
            pod,
            seen: Observed::default(),
            memory: Memory::default(),
            bar: None,
            now,
            journal: Vec::new(),
            writes: 0,
        }
    }

    fn situation(&self) -> Situation<'_> {
        Situation::new(&self.pod, &self.seen, &self.memory, self.bar.as_ref(), self.now)
    }

    fn settle(&mut self) -> Plan {
        for _ in 0..50 {
            let plan = self.situation().plan();
            if plan.steps.is_empty() && !self.report() {
                return plan;
            }
            plan.steps.into_iter().for_each(|step| self.take(step));
        }
        panic!("the pod does not settle: {:?}", self.journal);
    }

    fn report(&mut self) -> bool {
        let Some(change) = self.situation().status_change([10, 0, 0, 1].into()) else { return false };
        let (mut stored, change) = (json!(self.pod.stored_status()), json!(change));
        stored.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        self.pod.status = serde_json::from_value(stored).unwrap();
        self.writes += 1;
        true
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::StartSandbox { attempt } => {
                let (id, address) =
                    (format!("box-{}", self.journal.len()) + &attempt.to_string(), Some("10.1.0.2".into()));
                self.seen.sandboxes.push(Sandbox { id, attempt, created: self.now, ready: true, address });
            }
            Step::StopSandbox { id } => {
                assert!(self.seen.runs.iter().all(|run| run.sandbox != id || !run.may_be_running()));
                self.seen
                    .sandboxes
                    .iter_mut()
                    .filter(|each| each.id == id)
                    .for_each(|each| (each.ready, each.address) = (false, None));
            }
            Step::RemoveSandbox { id } => self.seen.sandboxes.retain(|sandbox| sandbox.id != id),
            Step::Start { container, attempt, streak } => {
                let (pod, (_, container)) = (&self.pod, self.pod.containers().nth(container).unwrap());
                assert!(self.seen.runs.iter().all(|run| run.container != container.name || !run.may_be_running()));
                let (sandbox, image) = (self.seen.ready_sandbox().unwrap(), Image::default());
                let launch = Launch {
                    devices: Default::default(),
                    pod,
                    container,
                    sandbox,
                    image,
                    attempt,
                    streak,
                    command: vec![],
                    args: vec![],
                    env: vec![],
                    mounts: vec![],
                };
                let run = Run {
                    state: State::Running,
                    started: Some(self.now),
                    ..launch.run(format!("run-{}", self.journal.len()))
                };
                self.journal.push(format!("+{}", run.container));
                self.seen.runs.push(run);
            }
            Step::Stop { id, container, to_replace, .. } => {
                self.memory.replaced.extend(to_replace.then_some(id));
                self.journal.push(format!("-{container}"));
                self.end(&container, 143);
            }
            Step::Remove { id } => self.seen.runs.retain(|run| run.id != id),
        }
    }

    fn end(&mut self, container: &str, code: i32) {
        for run in self.seen.runs.iter_mut().filter(|run| run.container == container && run.may_be_running()) {
            run.state = State::Exited(Exit { finished: Some(self.now), ..Exit::now(code) });
        }
    }

    fn exit(&mut self, container: &str, code: i32) -> Plan {
        self.end(container, code);
        self.settle()
    }

    fn wait(&mut self, seconds: u64) -> Plan {
        self.now = after(self.now, Duration::from_secs(seconds));
        self.settle()
    }

    fn judge(&mut self, container: &str, verdict: Verdict) -> Plan {
        let run = self.seen.runs.iter().find(|run| run.container == container && run.may_be_running()).unwrap();
        self.memory.verdicts.insert(run.id.clone(), verdict);
        self.settle()
    }

    fn reboot(&mut self) -> Plan {
        (self.seen, self.memory) = Default::default();
        self.settle()
    }

    fn phase(&self) -> &str {
        self.pod.stored_status().phase.as_deref().unwrap()
    }

    fn first(&self) -> &ContainerStatus {
        &self.pod.stored_status().container_statuses.as_ref().unwrap()[0]
    }

    fn waiting(&self) -> Option<&str> {
        self.first().state.as_ref()?.waiting.as_ref()?.reason.as_deref()
    }

    fn holds(&self, kind: &str) -> bool {
        self.pod.stored_status().conditions.iter().flatten().any(|each| each.type_ == kind && each.status == "True")
    }
}

fn started(policy: &str, init: &[&str], main: &[&str]) -> World {
    let mut world = World::new(policy, init, main);
    world.settle();
    world
}

#[test]
fn a_plain_pod_becomes_ready_in_one_write_and_is_mended_if_marked_unready() {
    let mut world = started("Always", &[], &["a", "b"]);
    assert_eq!((world.phase(), world.holds("Ready"), world.writes), ("Running", true, 1));
    world.pod.status.as_mut().unwrap().conditions.iter_mut().flatten().for_each(|each| each.status = "False".into());
    assert_eq!(world.wait(1000).review_at, None);
    assert_eq!((world.holds("Ready"), world.writes, world.journal.len()), (true, 2, 2));
}

#[test]
fn probes_decide_whether_a_running_container_has_started_and_is_ready() {
    let mut world = started("Always", &[], &["a"]);
    for (started, ready, shown) in [(false, true, false), (true, false, false), (true, true, true)] {
        world.judge("a", Verdict { started, ready, ..Verdict::PASSED });
        assert_eq!((world.first().started, world.first().ready, world.holds("Ready")), (Some(started), shown, shown));
    }
    assert_eq!(world.journal, ["+a"]);
}

#[test]
fn a_failed_probe_stops_only_its_container_which_runs_again_unless_it_is_never_to() {
    for (policy, journal) in [("Always", "+a +b -a +a"), ("OnFailure", "+a +b -a +a"), ("Never", "+a +b -a")] {
        let mut world = started(policy, &[], &["a", "b"]);
        world.judge("a", Verdict { failed: Some(Kind::Liveness), ..Verdict::PASSED });
        assert_eq!(world.journal.join(" "), journal);
    }
}

#[test]
fn a_sidecar_holds_up_the_rest_until_its_startup_probe_passes() {
    let mut world = World::new("Always", &["side"], &["a"]);
    world.memory.verdicts.insert("run-0".into(), Verdict { started: false, ..Verdict::PASSED });
    world.settle();
    assert_eq!(world.journal, ["+side"]);
    world.judge("side", Verdict::PASSED);
    assert_eq!(world.journal, ["+side", "+a"]);
}

#[test]
fn the_restart_policy_and_the_exit_code_decide_the_phase() {
    let table = [
        ("Always", 0, "Running"),
        ("OnFailure", 0, "Succeeded"),
        ("OnFailure", 1, "Running"),
        ("Never", 0, "Succeeded"),
        ("Never", 1, "Failed"),
    ];
    for (policy, code, phase) in table {
        let mut world = started(policy, &[], &["a"]);
        world.exit("a", code);
        assert_eq!(
            (world.phase(), world.seen.ready_sandbox().is_some()),
            (phase, phase == "Running"),
            "{policy} {code}"
        );
    }
}

#[test]
fn crashes_back_off_up_to_a_cap_until_a_long_run() {
    let mut world = started("Always", &[], &["a"]);
    let pause_after = |world: &mut World, ran| {
        world.wait(ran);
        let pause =
            world.exit("a", 1).review_at.map_or(0, |end| end.duration_since(world.now).as_secs().unsigned_abs());
        assert_eq!(world.waiting(), (pause > 0).then_some("CrashLoopBackOff"));
        world.wait(pause);
        pause
    };
    assert_eq!([1, 1, 1, 1, 1, 60, 1].map(|ran| pause_after(&mut world, ran)), [0, 10, 20, 30, 30, 0, 10]);
    assert_eq!((world.first().restart_count, world.seen.runs.len()), (7, 2));
}

#[test]
fn init_containers_take_turns_and_sidecars_stop_last_in_reverse() {
    let mut world = started("Never", &["side1", "setup", "side2"], &["a"]);
    assert_eq!(
        (world.phase(), world.holds("Initialized"), world.waiting()),
        ("Pending", false, Some("PodInitializing"))
    );
    world.exit("setup", 0);
    assert!(world.holds("Initialized") && world.holds("Ready"));
    world.exit("side1", 1);
    world.exit("a", 0);
    assert_eq!(world.journal, ["+side1", "+setup", "+side2", "+a", "+side1", "-side2", "-side1"]);
    assert_eq!(world.phase(), "Succeeded");
}

#[test]
fn a_failed_init_container_is_retried_or_fails_the_pod() {
    for (policy, phase, starts) in [("Always", "Pending", 2), ("Never", "Failed", 1)] {
        let mut world = started(policy, &["setup"], &["a"]);
        world.exit("setup", 4);
        assert_eq!((world.phase(), world.journal.clone()), (phase, vec!["+setup".to_owned(); starts]));
    }
}

#[test]
fn a_dead_sandbox_is_replaced_and_initialized_again() {
    let mut world = started("Always", &["setup"], &["a"]);
    world.exit("setup", 0);
    world.seen.sandboxes[0].ready = false;
    world.wait(5);
    world.exit("setup", 0);
    assert_eq!(world.journal, ["+setup", "+a", "-a", "+setup", "+a"]);
}

#[test]
fn a_new_image_replaces_the_container_under_any_policy() {
    let mut world = started("Never", &[], &["a", "b"]);
    world.pod.spec.as_mut().unwrap().containers[0].image = Some("app:2".into());
    world.settle();
    assert_eq!(world.journal, ["+a", "+b", "-a", "+a"]);
    assert_eq!((&*world.first().image, world.first().restart_count), ("app:2", 1));
}

#[test]
fn after_a_reboot_what_ran_runs_again_and_what_finished_does_not() {
    let mut world = started("OnFailure", &[], &["a", "b"]);
    world.exit("b", 0);
    world.reboot();
    assert_eq!((world.journal.join(""), world.first().restart_count), ("+a+b+a".into(), 1));
    world.exit("a", 0);
    let writes = world.writes;
    world.reboot();
    assert_eq!((world.phase(), world.journal.len(), world.writes), ("Succeeded", 3, writes));
}

#[test]
fn after_a_reboot_a_pod_that_must_never_run_twice_fails() {
    let mut world = started("Never", &[], &["main"]);
    world.reboot();
    assert_eq!((world.phase(), world.first().restart_count), ("Failed", 0));
}

#[test]
fn a_saved_object_replaces_no_running_container_and_starts_nothing_that_must_run_once() {
    let needs_store = |world: &World| {
        Vec::from_iter(world.situation().plan().steps.iter().map(|step| step.needs_current_object(&world.pod)))
    };
    assert_eq!(needs_store(&World::new("Never", &[], &["app"])), [true]);
    assert_eq!(needs_store(&World::new("Always", &[], &["app"])), [false]);
    let mut world = started("Always", &[], &["app"]);
    world.pod.spec.as_mut().unwrap().containers[0].image = Some("older".into());
    assert_eq!(needs_store(&world), [true]);
}

#[test]
fn a_stored_failure_is_final() {
    let mut world = started("Always", &[], &["a"]);
    world.pod.status.as_mut().unwrap().phase = Some("Failed".into());
    world.wait(100);
    assert_eq!((world.phase(), world.journal.join(""), world.holds("Ready")), ("Failed", "+a-a".into(), false));
}

#[test]
fn a_grace_period_can_shrink_but_never_starts_anew() {
    let mut world = started("Always", &[], &["a"]);
    let began = world.now;
    world.pod.metadata.deletion_timestamp = Some(k8s_openapi::apimachinery::pkg::apis::meta::v1::Time(began));
    let deadlines = [100, 100, 5, i64::MAX].map(|grace| {
        world.pod.metadata.deletion_grace_period_seconds = Some(grace);
        world.memory.kill_at = world.situation().plan().kill_at;
        world.now = after(world.now, Duration::from_secs(1));
        world.memory.kill_at.unwrap().duration_since(began).as_secs()
    });
    assert_eq!(deadlines, [100, 100, 7, 7]);
}

#[test]
fn a_barred_pod_starts_nothing_and_says_why() {
    let rejected = Bar::Rejected { reason: "OutOfcpu".into(), message: "full".into() };
    for (bar, phase) in [(rejected, "Failed"), (Bar::Unsupported(Fault::new(Fault::CONFIG, "hostUsers")), "Pending")] {
        let mut world = World { bar: Some(bar), ..World::new("Always", &[], &["a"]) };
        world.settle();
        assert_eq!((world.phase(), world.seen.sandboxes.len(), world.writes), (phase, 0, 1));
    }
}

#[test]
fn a_failed_pull_shows_as_an_error_then_as_a_back_off_and_holds_up_no_other_container() {
    let mut world = World::new("Always", &[], &["a", "b"]);
    let start = world.memory.start_mut(&world.pod.spec().containers[0], 0);
    Setback::record(&mut start.setback, Fault::new(PULL_FAILED, "no such image"), world.now);
    let reasons = [0, 5, 5].map(|seconds| {
        world.wait(seconds);
        world.waiting().unwrap_or_default().to_owned()
    });
    assert_eq!(
        (reasons, world.journal.join("")),
        (["ErrImagePull", "ImagePullBackOff", ""].map(String::from), "+b+a".into())
    );
}

#[test]
fn the_pull_policy_decides_when_to_pull() {
    let decide = |image: &str, policy: &str, is_present, pull| {
        let container =
            serde_json::from_value(json!({"name": "c", "image": image, "imagePullPolicy": policy})).unwrap();
        needs_pull(&container, is_present, pull).map_err(|fault| fault.reason)
    };
    assert_eq!(decide("Host:5000/a/b:V1", "Always", true, Pull::NotBegun), Ok(true));
    assert_eq!(decide("a@sha256:00", "Always", true, Pull::Done), Ok(false));
    assert_eq!(decide("a", "IfNotPresent", false, Pull::NotBegun), Ok(true));
    assert_eq!(decide("a", "Never", false, Pull::NotBegun), Err("ErrImageNeverPull"));
    for bad in ["Nginx", "a b", "a:", "/a", ""] {
        assert_eq!(decide(bad, "Always", false, Pull::NotBegun), Err("InvalidImageName"));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..ProptestConfig::default() })]

    /// The model itself checks that every situation settles, and that no container runs twice at once.
    #[test]
    fn whatever_happens_history_stays_bounded_and_an_end_is_final(
        policy in prop::sample::select(vec!["Always", "OnFailure", "Never"]),
        happenings in prop::collection::vec((0..8, prop::sample::select(vec!["setup", "side", "a", "b"]), 0..2), 0..25),
    ) {
        let mut world = started(policy, &["setup", "side"], &["a", "b"]);
        for (kind, container, code) in happenings {
            let (phase, restarts, steps) = (world.phase().to_owned(), world.first().restart_count, world.journal.len());
            match kind {
                0 => drop(world.reboot()),
                1 => world.seen.sandboxes.iter_mut().for_each(|sandbox| sandbox.ready = false),
                2 | 3 => drop(world.wait(31)),
                _ => world.end(container, code),
            }
            world.settle();
            prop_assert!(world.first().restart_count >= restarts && world.seen.runs.len() <= 8);
            prop_assert!(phase == "Pending" || world.phase() != "Pending");
            if phase == "Succeeded" || phase == "Failed" {
                prop_assert_eq!((world.phase(), world.journal.len(), world.situation().anything_runs()), (&*phase, steps, false));
            }
            // A restarted kubelet has lost its memory, and must find nothing to do or to write.
            let before = (world.journal.len(), world.writes);
            world.memory = Memory::default();
            world.settle();
            prop_assert_eq!((world.journal.len(), world.writes), before);
        }
    }
}
