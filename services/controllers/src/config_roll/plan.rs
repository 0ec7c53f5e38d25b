//! The planner: compares what a workload uses with what it was last seen to use.

use std::collections::BTreeMap;

use muster_objects::workload::CONFIG_SEEN_ANNOTATION;
use ring::hmac;
use serde_json::{Value, json};

use super::view::{Contents, Source, Workload};

/// On the template. A new value is what starts a rollout.
const DIGEST_ANNOTATION: &str = "muster.io/config-digest";
/// Stands for the digest of something optional that does not exist.
const ABSENT: &str = "absent";
/// The entry that tells which key the others were made with.
const KEY_ENTRY: &str = "key";
const DIGEST_BYTES: usize = 8;

pub struct Decision {
    pub patch: Value,
    /// What the workload rolls for, such as `secret/password`.
    pub changed: Vec<String>,
}

/// Without the key, a digest cannot confirm a guess. With the workload's UID in it, neither can another workload's.
fn keyed(key: &hmac::Key, workload: &Workload, name: &str, contents: &[u8]) -> String {
    let tag = hmac::sign(key, &[workload.uid.as_bytes(), name.as_bytes(), contents].join(&0));
    tag.as_ref().iter().take(DIGEST_BYTES).map(|byte| format!("{byte:02x}")).collect()
}

pub fn decide<'a>(
    workload: &Workload,
    key: &hmac::Key,
    contents_of: impl Fn(Source, &str) -> Option<&'a Contents>,
) -> Option<Decision> {
    let key_id = keyed(key, workload, KEY_ENTRY, &[]);
    let entries = workload.seen.iter().flat_map(|seen| seen.split(',')).filter_map(|entry| entry.split_once('='));
    let mut before: BTreeMap<_, _> = entries.collect();
    // Digests from another key, or copied from another workload, say nothing of a change.
    if before.get(KEY_ENTRY) != Some(&&*key_id) {
        before.clear();
    }
    let (mut entries, mut changed) = (vec![format!("{KEY_ENTRY}={key_id}")], Vec::new());
    for ((source, name), is_optional) in &workload.uses {
        let entry = format!("{}/{name}", if *source == Source::Secret { "secret" } else { "configmap" });
        let old = before.get(&*entry).copied();
        let new = contents_of(*source, name).map(|contents| keyed(key, workload, &entry, &contents.0));
        // A deletion rolls nothing: new pods might not start, and the object may be about to come back.
        let Some(new) = new.as_deref().or(old).or(is_optional.then_some(ABSENT)) else { continue };
        entries.push(format!("{entry}={new}"));
        if old.is_some_and(|old| old != new) {
            changed.push(entry);
        }
    }
    let seen = workload.asks.then(|| entries.join(","));
    if seen.as_deref() == workload.seen.as_deref() {
        return None;
    }
    let mut patch =
        json!({"metadata": {"resourceVersion": workload.version, "annotations": {CONFIG_SEEN_ANNOTATION: seen}}});
    if !changed.is_empty() {
        // The version makes it differ from the template's even if that was undone to the same contents.
        let digest = keyed(key, workload, &workload.version, entries.concat().as_bytes());
        patch["spec"] = json!({"template": {"metadata": {"annotations": {DIGEST_ANNOTATION: digest}}}});
    }
    Some(Decision { patch, changed })
}

#[cfg(test)]
mod tests {
    use muster_objects::workload::ROLL_ON_CONFIG_ANNOTATION;

    use super::*;

    fn workload(uid: &str) -> Value {
        let pod = json!({
            "volumes": [{"secret": {"secretName": "a"}}, {"projected": {"sources": [{"configMap": {"name": "b"}}]}}],
            "initContainers": [{"envFrom": [{"secretRef": {"name": "c", "optional": true}}]}],
            "containers": [{"env": [{"valueFrom": {"configMapKeyRef": {"name": "d"}}}]}],
        });
        let metadata = json!({"uid": uid, "annotations": {ROLL_ON_CONFIG_ANNOTATION: "true"}});
        json!({"metadata": metadata, "spec": {"template": {"spec": pod}}})
    }

    /// Plans until nothing is left to do, and gives what it rolled for.
    fn settle(workload: &mut Value, key: u8, values: &[(&str, &str)]) -> Vec<String> {
        let contents = |value| serde_json::from_value::<Contents>(json!({"data": {"x": value}})).unwrap();
        let objects: BTreeMap<_, _> = values.iter().map(|(name, value)| (*name, contents(value))).collect();
        let key = hmac::Key::new(hmac::HMAC_SHA256, &[key]);
        let plan = |it: &Value| decide(&serde_json::from_value(it.clone()).unwrap(), &key, |_, name| objects.get(name));
        let Some(Decision { patch, changed }) = plan(workload) else { return Vec::new() };
        let template = workload["spec"].clone();
        json_patch::merge(workload, &patch);
        assert_eq!(workload["spec"] == template, changed.is_empty());
        assert!(plan(workload).is_none());
        changed
    }

    #[test]
    fn only_a_change_of_contents_rolls() {
        let mut web = workload("1");
        for (key, values, expected) in [
            (0, &[("a", "1"), ("b", "1")][..], &[][..]),
            (0, &[("a", "1"), ("b", "1"), ("d", "1"), ("unused", "1")], &[]),
            (0, &[("a", "2"), ("b", "2"), ("d", "2")], &["configmap/b", "configmap/d", "secret/a"]),
            (0, &[], &[]),
            (0, &[("a", "2"), ("b", "3"), ("c", "1")], &["configmap/b", "secret/c"]),
            (1, &[("a", "2"), ("b", "3"), ("c", "1")], &[]),
        ] {
            assert_eq!(settle(&mut web, key, values), expected, "{values:?}");
        }
        web["metadata"]["annotations"][ROLL_ON_CONFIG_ANNOTATION] = "false".into();
        assert!(settle(&mut web, 1, &[("a", "9")]).is_empty());
        assert!(web["metadata"]["annotations"][CONFIG_SEEN_ANNOTATION].is_null());
    }

    #[test]
    fn the_same_secret_leaves_another_digest_under_another_key_or_workload() {
        let digests = [("1", 0), ("2", 0), ("1", 1)].map(|(uid, key)| {
            let mut web = workload(uid);
            settle(&mut web, key, &[("a", "hunter2")]);
            let seen = web["metadata"]["annotations"][CONFIG_SEEN_ANNOTATION].as_str().unwrap().to_owned();
            seen.split(',').find(|entry| entry.starts_with("secret/a=")).unwrap().to_owned()
        });
        assert!(digests[0] != digests[1] && digests[0] != digests[2]);
    }
}
