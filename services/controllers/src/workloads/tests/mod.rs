//! The planners under the real executor, with mirrors that lag, writes that fail and leaders that change.

mod bench;
mod cron_jobs;
mod daemon_sets;
mod jobs;
mod stateful_sets;
mod storage;

use serde_json::{Value, json};

/// Each property is tried with these seeds.
const SEEDS: std::ops::Range<u64> = 0..24;

fn template(image: &str) -> Value {
    json!({"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [{"name": "main", "image": image}]}})
}

/// The spec of a DaemonSet or StatefulSet.
fn set_spec(mut spec: Value) -> Value {
    spec["selector"] = json!({"matchLabels": {"app": "a"}});
    spec["template"] = template("one");
    spec
}

fn job_spec(mut spec: Value) -> Value {
    spec["template"] = template("one");
    spec["template"]["spec"]["restartPolicy"] = "Never".into();
    spec
}

fn with_image(image: &str) -> Value {
    json!({"spec": {"template": template(image)}})
}

fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

fn image(pod: &Value) -> &str {
    pod["spec"]["containers"][0]["image"].as_str().unwrap()
}

fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

fn is_deleting(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

fn is_active(pod: &Value) -> bool {
    !is_deleting(pod) && pod["status"]["phase"] != "Failed" && pod["status"]["phase"] != "Succeeded"
}

fn is_ready(pod: &Value) -> bool {
    is_active(pod) && condition(pod, "Ready")["status"] == "True"
}
