use std::collections::BTreeSet;

use muster_objects::well_known::{JOBS, PODS};

use super::bench::Bench;
use super::*;

fn started(seed: u64, spec: Value) -> Bench {
    let mut bench = Bench::new(seed);
    bench.create(JOBS, "j", job_spec(spec));
    bench.after(0);
    bench
}

fn index(pod: &Value) -> &str {
    pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"].as_str().unwrap_or(name(pod))
}

fn exit_index(bench: &mut Bench, at: &str, code: i32) {
    let pod = bench.active().into_iter().find(|pod| index(pod) == at).unwrap();
    bench.exit(&pod, code);
    bench.after(0);
}

fn reason(bench: &Bench, kind: &str) -> Value {
    condition(&bench.get(JOBS, "j"), kind)["reason"].clone()
}

#[test]
fn every_pod_is_counted_once_whenever_it_is_deleted() {
    for seed in SEEDS {
        let mut spec = json!({"completions": 6, "parallelism": 3, "backoffLimit": 1000});
        spec["completionMode"] = ["NonIndexed", "Indexed", "Indexed"][seed as usize % 3].into();
        spec["backoffLimitPerIndex"] = json!((seed % 3 == 2).then_some(1000));
        spec["podReplacementPolicy"] = ["Failed", "TerminatingOrFailed"][seed as usize % 2].into();
        let (mut bench, mut failures, mut successes) = (started(seed, spec), 0, 0);
        for turn in 0..2000 {
            bench.stumble();
            let pods = bench.all(PODS);
            let busy = Vec::from_iter(pods.iter().filter(|pod| is_active(pod)).map(index));
            assert!(busy.len() <= 3.min(6 - successes), "seed {seed}");
            assert_eq!(BTreeSet::from_iter(&busy).len(), busy.len(), "seed {seed}");
            if reason(&bench, "Complete").is_string() {
                break;
            }
            let Some(pod) = bench.any_pod() else { continue };
            match bench.random.u8(..8) {
                0 if is_active(&pod) => {
                    successes += 1;
                    bench.exit(&pod, 0);
                }
                1 if is_active(&pod) && turn < 40 => {
                    failures += 1;
                    bench.exit(&pod, 1);
                }
                2 | 3 if !is_active(&pod) || turn < 40 => {
                    failures += u64::from(is_active(&pod));
                    bench.delete(PODS, name(&pod));
                }
                _ => drop(bench.tend(&pod)),
            }
        }
        let status = &bench.get(JOBS, "j")["status"];
        assert_eq!(reason(&bench, "Complete"), "CompletionsReached", "seed {seed}: {status}");
        assert_eq!(
            (status["succeeded"].as_u64(), status["failed"].as_u64().unwrap_or(0)),
            (Some(6), failures),
            "{seed}"
        );
        assert!(bench.all(PODS).iter().all(|pod| pod["metadata"]["finalizers"].is_null()), "seed {seed}");
    }
}

#[test]
fn retries_wait_twice_as_long_each_time_up_to_the_limit() {
    let mut bench = started(0, json!({"backoffLimit": 2}));
    for wait in [10, 20] {
        bench.exit(&bench.active()[0], 1);
        bench.change_leader();
        bench.after(wait - 1);
        assert!(bench.active().is_empty());
        bench.after(1);
    }
    bench.exit(&bench.active()[0], 1);
    bench.after(1000);
    assert_eq!((reason(&bench, "Failed"), bench.storage.pods_made), ("BackoffLimitExceeded".into(), 3));
}

#[test]
fn suspension_costs_no_failure_and_stops_the_deadline() {
    let mut bench = started(0, json!({"activeDeadlineSeconds": 100, "ttlSecondsAfterFinished": 5}));
    bench.patch(JOBS, "j", json!({"spec": {"suspend": true}}));
    bench.after(0);
    bench.after(1000);
    assert!(bench.all(PODS).is_empty() && bench.get(JOBS, "j")["status"]["failed"].is_null());
    bench.patch(JOBS, "j", json!({"spec": {"suspend": false}}));
    bench.after(0);
    bench.tend(&bench.active()[0]);
    bench.after(99);
    assert_eq!((reason(&bench, "Suspended"), reason(&bench, "FailureTarget")), ("JobResumed".into(), Value::Null));
    bench.after(1);
    assert_eq!((reason(&bench, "FailureTarget"), reason(&bench, "Failed")), ("DeadlineExceeded".into(), Value::Null));
    bench.tend(&bench.all(PODS)[0]);
    bench.after(0);
    bench.after(4);
    assert_eq!(reason(&bench, "Failed"), "DeadlineExceeded");
    assert_eq!(bench.get(JOBS, "j")["status"]["failed"], 1);
    bench.after(1);
    assert!(bench.all(JOBS).is_empty());
}

#[test]
fn the_failure_policy_ignores_one_code_and_ends_the_job_on_another() {
    let rule = |action: &str, code: i32| json!({"action": action, "onExitCodes": {"operator": "In", "values": [code]}});
    let policy = json!({"rules": [rule("Ignore", 3), rule("FailJob", 42)]});
    let mut bench = started(0, json!({"backoffLimit": 0, "podFailurePolicy": policy}));
    bench.exit(&bench.active()[0], 3);
    bench.after(10);
    bench.exit(&bench.active()[0], 42);
    bench.after(0);
    let job = bench.get(JOBS, "j");
    let message = condition(&job, "Failed")["message"].as_str().unwrap();
    assert!(message.ends_with("failed with exit code 42 matching FailJob rule at index 1"), "{message}");
    assert_eq!(job["status"]["failed"], 1);
}

#[test]
fn an_index_fails_by_itself_even_if_its_failed_pod_is_deleted() {
    let spec = json!({"completionMode": "Indexed", "completions": 3, "parallelism": 3, "backoffLimitPerIndex": 1});
    let mut bench = started(0, spec);
    let first = bench.active().remove(1);
    assert_eq!(
        [&first["spec"]["hostname"], &first["spec"]["containers"][0]["env"][0]["name"]],
        ["j-1", "JOB_COMPLETION_INDEX"]
    );
    exit_index(&mut bench, "1", 1);
    assert_eq!(bench.active().len(), 2);
    bench.delete(PODS, name(&first));
    bench.after(0);
    [("1", 1), ("0", 0), ("2", 0)].into_iter().for_each(|(at, code)| exit_index(&mut bench, at, code));
    let status = &bench.get(JOBS, "j")["status"];
    assert_eq!([&status["completedIndexes"], &status["failedIndexes"]], ["0,2", "1"]);
    assert_eq!((reason(&bench, "Failed"), &status["failed"]), ("FailedIndexes".into(), &json!(2)));
}

#[test]
fn a_success_policy_ends_the_job_early() {
    let policy = json!({"rules": [{"succeededIndexes": "0,2", "succeededCount": 1}]});
    let mut bench =
        started(0, json!({"completionMode": "Indexed", "completions": 4, "parallelism": 4, "successPolicy": policy}));
    exit_index(&mut bench, "1", 0);
    assert_eq!(bench.active().len(), 3);
    exit_index(&mut bench, "2", 0);
    assert!(bench.active().is_empty() && bench.get(JOBS, "j")["status"]["failed"].is_null());
    assert_eq!(reason(&bench, "Complete"), "SuccessPolicy");
}

#[test]
fn the_replacement_policy_says_whether_a_terminating_pod_keeps_its_place() {
    for (policy, replacements) in [("Failed", 0), ("TerminatingOrFailed", 1)] {
        let mut bench = started(0, json!({"podReplacementPolicy": policy}));
        let pod = bench.active().remove(0);
        bench.tend(&pod);
        bench.delete(PODS, name(&pod));
        bench.after(600);
        assert_eq!((bench.active().len(), &bench.get(JOBS, "j")["status"]["terminating"]), (replacements, &json!(1)));
    }
}

#[test]
fn a_work_queue_starts_no_pod_after_its_first_success_and_restarts_count_as_failures() {
    let mut bench = started(0, json!({"parallelism": 2}));
    bench.exit(&bench.active()[0], 0);
    bench.after(600);
    assert_eq!((bench.storage.pods_made, reason(&bench, "Complete")), (2, Value::Null));

    let mut spec = job_spec(json!({"backoffLimit": 2}));
    spec["template"]["spec"]["restartPolicy"] = "OnFailure".into();
    let mut bench = Bench::new(0);
    bench.create(JOBS, "j", spec);
    bench.after(0);
    bench.patch(PODS, name(&bench.active()[0]), json!({"status": {"containerStatuses": [{"restartCount": 2}]}}));
    bench.after(0);
    assert_eq!(reason(&bench, "Failed"), "BackoffLimitExceeded");
}
