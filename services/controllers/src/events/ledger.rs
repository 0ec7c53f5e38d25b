//! Each event's key and time, and which events should go. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use muster_control::Update;
use muster_objects::Key;
use muster_proto::MAX_BATCH_WRITES;
use serde::Deserialize;
use serde::de::IgnoredAny;

/// Over the cap, this share of the events goes at once, so that each new event does not cost a batch of its own.
const TRIMMED_SHARE: usize = 10;

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub time_to_live: Duration,
    pub max_events: usize,
}

/// The second in which an event last happened. `None` once it is deleted and only a finalizer holds it.
pub type Second = Option<i64>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Stored {
    metadata: Metadata,
    last_timestamp: Option<Timestamp>,
    series: Series,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    creation_timestamp: Timestamp,
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Series {
    last_observed_time: Option<Timestamp>,
}

/// An event's own times come from its sender's clock, so they count only between its creation and now.
pub fn second_of(json: &[u8], now: Timestamp) -> serde_json::Result<Second> {
    let Stored { metadata, last_timestamp, series } = serde_json::from_slice(json)?;
    let claimed = last_timestamp.max(series.last_observed_time).unwrap_or_default();
    Ok(metadata.deletion_timestamp.is_none().then(|| claimed.max(metadata.creation_timestamp).min(now).as_second()))
}

#[derive(Default)]
pub struct Ledger {
    events: BTreeMap<Key, Second>,
    by_age: BTreeSet<(i64, Key)>,
    version: Option<u64>,
}

impl Ledger {
    pub fn version(&self) -> Option<u64> {
        self.version
    }

    /// Gives the keys of the events that changed.
    pub fn apply(&mut self, update: Update<Second>) -> Vec<Key> {
        let (changes, version) = match update {
            Update::Interrupted(_) => return Vec::new(),
            Update::Changed { changes, version } => (changes, version),
            Update::Listed { objects, version } => {
                let known = self.events.keys().map(|key| (key.clone(), None));
                (known.chain(objects.into_iter().map(|(key, second)| (key, Some(second)))).collect(), version)
            }
        };
        self.version = Some(version);
        for (key, new) in &changes {
            if let Some(Some(second)) = self.events.remove(key) {
                self.by_age.remove(&(second, key.clone()));
            }
            self.events.extend(new.map(|second| (key.clone(), second)));
            self.by_age.extend(new.flatten().map(|second| (second, key.clone())));
        }
        changes.into_iter().map(|(key, _)| key).collect()
    }

    /// A batch of the events that are too old or too many, and how long until the next one expires.
    pub fn sweep(&self, retention: Retention, now: Timestamp) -> (Vec<&Key>, Option<Duration>) {
        let Retention { time_to_live, max_events } = retention;
        let count = self.by_age.len();
        let surplus = if count > max_events { count - max_events + max_events / TRIMMED_SHARE } else { 0 };
        let mut doomed = Vec::new();
        for (second, key) in self.by_age.iter().take(MAX_BATCH_WRITES) {
            // Counted from the end of its second.
            let age = Duration::from_millis(u64::try_from(now.as_millisecond() - (second + 1) * 1000).unwrap_or(0));
            if doomed.len() >= surplus && age < time_to_live {
                return (doomed, Some(time_to_live - age));
            }
            doomed.push(key);
        }
        (doomed, None)
    }

    /// Each with whether it is yet to be deleted.
    pub fn in_namespace<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = (&'a Key, bool)> {
        let events =
            self.events.range(Key::new(namespace, "")..).take_while(move |(key, _)| *key.namespace == *namespace);
        events.map(|(key, second)| (key, second.is_some()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RETENTION: Retention = Retention { time_to_live: Duration::from_secs(100), max_events: 20 };

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn changed(events: impl IntoIterator<Item = (i64, Option<Second>)>) -> Update<Second> {
        let changes = events.into_iter().map(|(name, second)| (Key::new("n", &name.to_string()), second)).collect();
        Update::Changed { changes, version: 1 }
    }

    fn swept(ledger: &Ledger, now: i64) -> (Vec<&str>, Option<u64>) {
        let (doomed, wait) = ledger.sweep(RETENTION, at(now));
        (doomed.into_iter().map(|key| &*key.name).collect(), wait.map(|wait| wait.as_secs()))
    }

    #[test]
    fn an_event_expires_unless_it_is_repeated() {
        let mut ledger = Ledger::default();
        ledger.apply(changed([(1, Some(Some(0))), (2, Some(Some(0))), (2, Some(Some(50)))]));
        assert_eq!(swept(&ledger, 100), (vec![], Some(1)));
        assert_eq!(swept(&ledger, 101), (vec!["1"], Some(50)));
        ledger.apply(changed([(1, Some(None)), (2, None)]));
        assert_eq!(swept(&ledger, 1000), (vec![], None));
    }

    #[test]
    fn over_the_cap_the_oldest_go() {
        let mut ledger = Ledger::default();
        ledger.apply(changed((0..20).map(|second| (second, Some(Some(second))))));
        assert!(swept(&ledger, 20).0.is_empty());
        ledger.apply(changed([(20, Some(Some(20)))]));
        assert_eq!(swept(&ledger, 20).0, ["0", "1", "2"]);
    }

    #[test]
    fn a_senders_clock_neither_shortens_nor_stretches_an_events_life() {
        let second = |claimed: i64| {
            let event = serde_json::json!({"metadata": {"creationTimestamp": at(10)}, "lastTimestamp": at(claimed)});
            second_of(event.to_string().as_bytes(), at(20)).unwrap()
        };
        assert_eq!([0, 15, 9999].map(second), [10, 15, 20].map(Some));
    }
}
