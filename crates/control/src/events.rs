//! Kubernetes Events: best effort, off the hot path, merged when repeated and limited for each object.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use muster_objects::error::shortened;
use muster_objects::well_known::{DEFAULT_NAMESPACE, EVENTS};
use muster_objects::{Key, Reason, time};
use muster_proto::MAX_BATCH_WRITES;
use muster_proto::v1::Write;
use serde_json::json;
use tokio::sync::mpsc;

use crate::{Store, writes};

/// Beyond this many unsent events, new ones are dropped.
const MAX_QUEUED: usize = 4096;
/// Events wait this long, so that they travel together and after the work that they describe.
const GATHER: Duration = Duration::from_millis(100);
/// As in Kubernetes, one object gets this many events at once, and then one every five minutes.
const BURST: i32 = 25;
const REFILL: SignedDuration = SignedDuration::from_mins(5);
/// Of the events and objects seen last, between this many and twice as many are remembered.
const REMEMBERED: usize = 512;
const MAX_MESSAGE_BYTES: usize = 1000;
/// Leaves room in an event's name for its suffix.
const MAX_NAME_PREFIX: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Severity {
    Normal,
    Warning,
}

/// What an event is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Subject {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub key: Key,
    pub uid: Box<str>,
    /// Such as `spec.containers{web}`.
    pub field_path: Option<String>,
}

impl Subject {
    /// An object of the core group.
    pub fn new(kind: &'static str, key: &Key, uid: &str) -> Self {
        Self { api_version: "v1", kind, key: key.clone(), uid: uid.into(), field_path: None }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Occurrence {
    subject: Subject,
    severity: Severity,
    reason: &'static str,
    message: String,
}

/// Takes events without ever waiting. Its task ends when the last clone is dropped.
#[derive(Clone)]
pub struct Recorder(mpsc::Sender<Occurrence>);

impl Recorder {
    /// `component` and `host` (which may be empty) say where the events come from.
    pub fn start(store: &Store, component: &'static str, host: &str) -> Self {
        let (sender, inbox) = mpsc::channel(MAX_QUEUED);
        tokio::spawn(send(store.clone(), inbox, Correlator::new(component, host)));
        Self(sender)
    }

    pub fn record(&self, subject: Subject, severity: Severity, reason: &'static str, message: String) {
        let occurrence = Occurrence { subject, severity, reason, message: shortened(message, MAX_MESSAGE_BYTES) };
        if self.0.try_send(occurrence).is_err() {
            tracing::debug!(reason, "dropped an event");
        }
    }
}

async fn send(store: Store, mut inbox: mpsc::Receiver<Occurrence>, mut correlator: Correlator) {
    while let Some(first) = inbox.recv().await {
        if inbox.len() < MAX_BATCH_WRITES {
            tokio::time::sleep(GATHER).await;
        }
        let mut pending: Vec<_> =
            std::iter::once(first).chain(std::iter::from_fn(|| inbox.try_recv().ok())).take(MAX_BATCH_WRITES).collect();
        pending.retain(|occurrence| correlator.admits(&occurrence.subject, Timestamp::now()));
        // The second round creates anew the events that expired before they were repeated.
        for _ in 0..2 {
            let batch: Vec<_> =
                pending.iter().map(|occurrence| correlator.write_for(occurrence, Timestamp::now())).collect();
            let mut outcomes = store.try_writes(&batch).await.into_iter();
            pending.retain(|_| {
                outcomes.next().is_some_and(|end| end.result.is_err_and(|error| error.reason == Reason::NotFound))
            });
            pending.iter().for_each(|occurrence| drop(correlator.sent.take(occurrence)));
        }
    }
}

/// Decides what each occurrence becomes.
struct Correlator {
    component: &'static str,
    host: String,
    /// Each event's name and count.
    sent: Recent<Occurrence, (String, u32)>,
    /// When each object's allowance will be whole again.
    refilled_at: Recent<Box<str>, Timestamp>,
    last_suffix: i128,
}

impl Correlator {
    fn new(component: &'static str, host: &str) -> Self {
        Self { component, host: host.into(), sent: Recent::new(), refilled_at: Recent::new(), last_suffix: 0 }
    }

    fn admits(&mut self, subject: &Subject, now: Timestamp) -> bool {
        let refilled_at = self.refilled_at.take(&subject.uid).map_or(now, |time| time.max(now));
        let admitted = refilled_at.duration_since(now) <= REFILL * (BURST - 1);
        let refilled_at =
            if admitted { refilled_at.saturating_add(REFILL).unwrap_or(refilled_at) } else { refilled_at };
        self.refilled_at.put(subject.uid.clone(), refilled_at);
        admitted
    }

    fn write_for(&mut self, occurrence: &Occurrence, now: Timestamp) -> Write {
        let Occurrence { subject, severity, reason, message } = occurrence;
        let namespace = if subject.key.namespace.is_empty() { DEFAULT_NAMESPACE } else { &subject.key.namespace };
        let at = time::format(now);
        if let Some((name, count)) = self.sent.take(occurrence) {
            let (target, count) = (writes::target(EVENTS, &Key::new(namespace, &name)), count.saturating_add(1));
            self.sent.put(occurrence.clone(), (name, count));
            return writes::merge_patch(target, &json!({"count": count, "lastTimestamp": at}));
        }
        self.last_suffix = now.as_nanosecond().max(self.last_suffix + 1);
        let prefix = &subject.key.name[..subject.key.name.floor_char_boundary(MAX_NAME_PREFIX)];
        let name = format!("{}.{:x}", prefix.trim_end_matches(['-', '.']), self.last_suffix);
        let event = json!({
            "metadata": {"name": name},
            "involvedObject": {
                "apiVersion": subject.api_version, "kind": subject.kind, "namespace": subject.key.namespace,
                "name": subject.key.name, "uid": subject.uid, "fieldPath": subject.field_path,
            },
            "type": if *severity == Severity::Normal { "Normal" } else { "Warning" },
            "reason": reason, "message": message, "count": 1, "firstTimestamp": at, "lastTimestamp": at,
            "source": {"component": self.component, "host": self.host},
            "reportingComponent": self.component, "reportingInstance": self.host,
        });
        self.sent.put(occurrence.clone(), (name, 1));
        writes::create(EVENTS, namespace, &event)
    }
}

/// A bounded map that forgets its older half when the newer one is full.
struct Recent<K, V> {
    newer: HashMap<K, V>,
    older: HashMap<K, V>,
}

impl<K: Hash + Eq, V> Recent<K, V> {
    fn new() -> Self {
        Self { newer: HashMap::new(), older: HashMap::new() }
    }

    fn take(&mut self, key: &K) -> Option<V> {
        self.newer.remove(key).or_else(|| self.older.remove(key))
    }

    fn put(&mut self, key: K, value: V) {
        if self.newer.len() >= REMEMBERED {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(key, value);
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::write::Operation;

    use super::*;

    fn subject(uid: &str) -> Subject {
        Subject::new("Pod", &Key::new("default", "web"), uid)
    }

    #[test]
    fn a_repeated_event_raises_the_count_of_the_first() {
        let mut correlator = Correlator::new("test", "");
        let occurrence =
            Occurrence { subject: subject("1"), severity: Severity::Warning, reason: "BackOff", message: "x".into() };
        let [first, second] = [(); 2].map(|()| correlator.write_for(&occurrence, Timestamp::UNIX_EPOCH).operation);
        let (Some(Operation::Create(create)), Some(Operation::Patch(patch))) = (first, second) else {
            panic!("wrong writes")
        };
        let [created, patched] =
            [create.json, patch.json].map(|json| serde_json::from_slice::<serde_json::Value>(&json).unwrap());
        assert_eq!(created["metadata"]["name"], patch.target.unwrap().name);
        assert_eq!(patched["count"], 2);
    }

    #[test]
    fn one_object_gets_a_burst_and_then_a_trickle() {
        let (mut correlator, now) = (Correlator::new("test", ""), Timestamp::UNIX_EPOCH);
        let mut admitted = |uid, now| (0..100).filter(|_| correlator.admits(&subject(uid), now)).count();
        assert_eq!([admitted("a", now), admitted("a", now + REFILL), admitted("b", now)], [25, 1, 25]);
    }
}
