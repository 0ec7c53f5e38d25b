use std::collections::BTreeMap;

use muster_objects::well_known::{CRON_JOBS, JOBS};

use super::bench::Bench;
use super::*;

/// It is made half a minute before its first run.
fn every_minute(seed: u64, mut spec: Value) -> Bench {
    let mut bench = Bench::new(seed);
    spec["schedule"] = "* * * * *".into();
    spec["jobTemplate"] = json!({"spec": job_spec(json!({"backoffLimit": 0}))});
    bench.create(CRON_JOBS, "c", spec);
    bench.after(0);
    bench
}

/// The minutes for which there is a Job.
fn runs(bench: &Bench) -> Vec<i64> {
    Vec::from_iter(bench.all(JOBS).iter().map(|job| name(job)[2..].parse::<i64>().unwrap() % (24 * 60)))
}

#[test]
fn no_run_starts_twice_and_only_allow_lets_runs_overlap() {
    for seed in SEEDS {
        let policy = ["Allow", "Forbid", "Replace"][seed as usize % 3];
        let mut bench = every_minute(seed, json!({"concurrencyPolicy": policy, "successfulJobsHistoryLimit": 0}));
        let mut seen = BTreeMap::new();
        for _ in 0..300 {
            bench.stumble();
            let jobs = bench.all(JOBS);
            for job in &jobs {
                let uid = &job["metadata"]["uid"];
                assert_eq!(seen.entry(name(job).to_owned()).or_insert(uid.clone()), uid, "seed {seed}");
            }
            let running = jobs.iter().filter(|job| condition(job, "Complete").is_null()).count();
            assert!(policy == "Allow" || running <= 1, "seed {seed}");
            if bench.random.u8(..60) == 0 {
                bench.active().iter().for_each(|pod| bench.exit(pod, 0));
            }
        }
        assert!(policy == "Forbid" || seen.len() == 5, "seed {seed}: {seen:?}");
    }
}

#[test]
fn of_many_missed_runs_the_latest_starts_unless_it_is_past_its_deadline() {
    for (deadline, expected, event) in [(30, vec![200], "TooManyMissedTimes"), (29, vec![], "MissSchedule")] {
        let mut bench = every_minute(0, json!({"suspend": true, "startingDeadlineSeconds": deadline}));
        bench.after(200 * 60);
        bench.patch(CRON_JOBS, "c", json!({"spec": {"suspend": false}}));
        bench.after(0);
        assert_eq!(runs(&bench), expected);
        assert!(bench.events().contains(&event));
        bench.after(30);
        assert_eq!(runs(&bench).last(), Some(&201));
    }
}

#[test]
fn a_forbidden_run_starts_when_the_one_before_ends_and_history_is_trimmed() {
    let mut bench = every_minute(0, json!({"concurrencyPolicy": "Forbid", "successfulJobsHistoryLimit": 2}));
    bench.after(30);
    for code in [1, 1, 0, 0, 0] {
        bench.after(60);
        bench.exit(&bench.active()[0], code);
        bench.after(0);
    }
    assert_eq!(runs(&bench), [2, 4, 5, 6]);
    let status = &bench.get(CRON_JOBS, "c")["status"];
    assert_eq!([&status["lastScheduleTime"], &status["lastSuccessfulTime"]], ["2026-01-01T00:06:00Z"; 2]);
    assert_eq!(status["active"].as_array().unwrap().len(), 1);
}
