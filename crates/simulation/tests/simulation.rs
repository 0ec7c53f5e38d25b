//! Fixed seeds pass, exercise what they should, and replay. Each check catches a planted fault.

#![cfg(test)]

mod rollouts;

use std::process::Command;

use muster_simulation::{Check, Counts, Options, Plant, run};

/// A planted fault must show within this many seeds. The search ends at the first that shows it.
const SEARCHED: u64 = 1000;

fn passes_and_exercises_everything(seeds: std::ops::Range<u64>) {
    let mut counts = Counts::new();
    for seed in seeds {
        let report = run(seed, Options::default());
        assert_eq!(report.violation, None, "replay it with `muster-simulation --seed {seed}`");
        report.counts.into_iter().for_each(|(what, count)| *counts.entry(what).or_default() += count);
    }
    let expected = "losses, covers, returns, dismissals, evictions, promotions, quota refusals, fenced writes, \
        lost requests, lost replies, half-done calls, repeated creates, store crashes, expired watches, clock steps, \
        witnesses that got through";
    for what in expected.split(", ") {
        assert!(counts.get(what) >= Some(&5), "too few {what}: {counts:#?}");
    }
}

#[test]
fn the_first_hundred_seeds_pass() {
    passes_and_exercises_everything(0..100);
}

#[test]
fn the_second_hundred_seeds_pass() {
    passes_and_exercises_everything(100..200);
}

#[test]
fn a_seed_replays_exactly_with_or_without_a_trace() {
    let hashes = |trace| Vec::from_iter((0..8).map(|seed| run(seed, Options { plant: None, trace }).hash()));
    let first = hashes(false);
    assert_eq!(first, hashes(true));
    assert!(first.windows(2).all(|pair| pair[0] != pair[1]));
}

fn is_caught(plant: Plant, check: Check) {
    let failed = |seed| run(seed, Options { plant: Some(plant), trace: false }).violation.map(|it| it.check);
    assert!((0..SEARCHED).any(|seed| failed(seed) == Some(check)), "{check:?} never catches {plant:?}");
}

#[test]
fn a_leader_without_a_fence_makes_too_many_pods() {
    is_caught(Plant::NoFencing, Check::Slots);
}

#[test]
fn a_planner_that_does_not_wait_for_its_mirror_makes_too_many_pods() {
    is_caught(Plant::NoCatchUp, Check::Slots);
}

#[test]
fn a_create_that_is_repeated_under_a_new_name_makes_too_many_pods() {
    is_caught(Plant::RenamedRetry, Check::Slots);
}

#[test]
fn a_witness_that_lies_gets_a_reachable_pod_evicted() {
    is_caught(Plant::LyingWitness, Check::Eviction);
}

#[test]
fn a_store_that_forgets_a_quota_exceeds_it() {
    is_caught(Plant::ForgottenQuota, Check::Quota);
}

#[test]
fn a_kubelet_that_inflates_its_room_is_overfilled() {
    is_caught(Plant::InflatedRoom, Check::Room);
}

#[test]
fn a_watch_with_gaps_keeps_the_cluster_from_converging() {
    is_caught(Plant::WatchGaps, Check::Convergence);
}

#[test]
fn a_seed_that_fails_in_a_search_fails_the_same_way_in_another_process() {
    let simulate = |args: &[&str]| {
        let mut command = Command::new(std::env::var_os("CARGO_BIN_EXE_muster-simulation").unwrap());
        let output = command.args(["--plant", "no-catch-up"]).args(args).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let search = simulate(&["--seeds", "0..10"]);
    let (seed, violation) = search.lines().find_map(|line| line.strip_prefix("seed ")?.split_once(": ")).unwrap();
    let trace = simulate(&["--seed", seed]);
    assert!(
        trace.contains("replication-controller-0 writes pods/") && trace.trim_end().ends_with(violation),
        "{trace}"
    );
    assert_eq!(trace, simulate(&["--seed", seed]));
}
