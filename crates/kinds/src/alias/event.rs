//! Events as `events.k8s.io/v1` has them: under other field names, and by stricter rules.

use jiff::Timestamp;
use muster_objects::names;
use serde_json::Value;

use super::{Alias, take};
use crate::Kind;
use crate::event::KIND as STORED;
use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;

pub const ALIAS: Alias = Alias {
    name: "events.events.k8s.io/v1",
    kind: Kind { group: "events.k8s.io", api_version: "events.k8s.io/v1", rules: &Events, ..STORED },
    selectable_fields: &[
        ("reason", "reason"),
        ("regarding.apiVersion", "involvedObject.apiVersion"),
        ("regarding.fieldPath", "involvedObject.fieldPath"),
        ("regarding.kind", "involvedObject.kind"),
        ("regarding.name", "involvedObject.name"),
        ("regarding.namespace", "involvedObject.namespace"),
        ("regarding.resourceVersion", "involvedObject.resourceVersion"),
        ("regarding.uid", "involvedObject.uid"),
        ("reportingController", "reportingComponent"),
        ("type", "type"),
    ],
    show: |event| RENAMED.iter().for_each(|(shown, stored)| rename(event, stored, shown)),
    store: |event, _| RENAMED.iter().for_each(|(shown, stored)| rename(event, shown, stored)),
};

const RENAMED: [(&str, &str); 7] = [
    ("deprecatedCount", "count"),
    ("deprecatedFirstTimestamp", "firstTimestamp"),
    ("deprecatedLastTimestamp", "lastTimestamp"),
    ("deprecatedSource", "source"),
    ("note", "message"),
    ("regarding", "involvedObject"),
    ("reportingController", "reportingComponent"),
];
/// A repeat changes only the series.
const ALSO_IMMUTABLE: [&str; 6] = ["action", "eventTime", "reason", "related", "reportingInstance", "type"];

fn rename(event: &mut Value, from: &str, to: &str) {
    let value = take(event, from);
    event.set(to, value);
}

struct Events;

/// The stored kind's rules apply too.
impl Rules for Events {
    fn check_name(&self, name: &str) -> Result<(), &'static str> {
        STORED.rules.check_name(name)
    }

    fn validate(&self, event: &Value, old: Option<&Value>, root: &Field) {
        let series = &event["series"];
        if !series.is_null() && old.is_none_or(|old| old["series"] != *series) {
            root.child("series.count").within(Some(series["count"].integer()), 2..=i32::MAX.into());
            root.child("series.lastObservedTime").present(series["lastObservedTime"].text());
        }
        if let Some(old) = old {
            let differs = |name: &&str| event[name] != old[name] && !(event[name].is_blank() && old[name].is_blank());
            for name in RENAMED.iter().map(|(shown, _)| *shown).chain(ALSO_IMMUTABLE).filter(differs) {
                root.child(name).invalid(&event[name], "field is immutable");
            }
            return;
        }
        root.child("metadata.name").spelled(event["metadata"]["name"].text(), names::check_dns_subdomain);
        root.child("eventTime").present(event["eventTime"].text());
        root.child("type").spelled(event["type"].text(), |given| match given {
            "Normal" | "Warning" => Ok(()),
            _ => Err("must be Normal or Warning"),
        });
        for (name, _) in RENAMED.iter().filter(|(name, _)| name.starts_with("deprecated") && !event[name].is_blank()) {
            root.child(name).invalid(&event[name], "needs to be unset");
        }
    }

    fn cells(&self, stored: &Value, now: Timestamp) -> Vec<Value> {
        STORED.rules.cells(stored, now)
    }
}
