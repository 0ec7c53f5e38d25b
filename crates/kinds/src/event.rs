//! Events of the core group.

use jiff::Timestamp;
use muster_objects::{names, well_known};
use serde_json::Value;

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, SelectableField, table};

pub const KIND: Kind = Kind {
    resource: well_known::EVENTS,
    group: "",
    version: "v1",
    api_version: "v1",
    kind: "Event",
    plural: "events",
    singular: "event",
    short_names: &["ev"],
    namespaced: true,
    selectable_fields: &[
        SelectableField::text("involvedObject.apiVersion", &["involvedObject", "apiVersion"]),
        SelectableField::text("involvedObject.fieldPath", &["involvedObject", "fieldPath"]),
        SelectableField::text("involvedObject.kind", &["involvedObject", "kind"]),
        SelectableField::text("involvedObject.name", &["involvedObject", "name"]),
        SelectableField::text("involvedObject.namespace", &["involvedObject", "namespace"]),
        SelectableField::text("involvedObject.resourceVersion", &["involvedObject", "resourceVersion"]),
        SelectableField::text("involvedObject.uid", &["involvedObject", "uid"]),
        SelectableField::text("reason", &["reason"]),
        SelectableField::text("reportingComponent", &["reportingComponent"]),
        SelectableField::text("source", &["source", "component"]),
        SelectableField::text("type", &["type"]),
    ],
    columns: &[
        Column::text("Last Seen", "The time since it last happened."),
        Column::text("Type", "Normal or Warning."),
        Column::text("Reason", "What happened, in one word."),
        Column::text("Object", "What it happened to."),
        Column::text("Subobject", "The part of the object concerned, such as a container.").wide(),
        Column::text("Source", "Who reported it.").wide(),
        Column::text("Message", "What happened, in full."),
        Column::text("First Seen", "The time since it first happened.").wide(),
        Column::integer("Count", "How often it has happened.").wide(),
        Column::NAME.wide(),
    ],
    rules: &Events,
    ..Kind::PLAIN
};

/// Kubernetes' limits for events that carry an `eventTime`.
const MAX_WORD_BYTES: usize = 128;
const MAX_MESSAGE_BYTES: usize = 1024;
/// An event is named after its object, whose name has up to 253 bytes, with a suffix.
const MAX_NAME_BYTES: usize = 512;

struct Events;

impl Rules for Events {
    /// Any name that fits in a URL's path will do, since it starts with the name of an object of any kind.
    fn check_name(&self, name: &str) -> Result<(), &'static str> {
        if name.len() > MAX_NAME_BYTES {
            Err("must be no more than 512 characters")
        } else if name == "." || name == ".." || name.contains(['/', '%']) || name.contains(char::is_control) {
            Err("must not be '.' or '..', nor contain '/', '%' or a control character")
        } else {
            Ok(())
        }
    }

    fn fill_defaults(&self, event: &mut Value, _: Option<&Value>) {
        event.map_at("involvedObject");
        event.map_at("source");
    }

    fn validate(&self, event: &Value, _: Option<&Value>, root: &Field) {
        let (own, involved) = (event["metadata"]["namespace"].text(), event["involvedObject"]["namespace"].text());
        let timed = !event["eventTime"].is_null();
        let belongs_here = match involved {
            "" => own == well_known::DEFAULT_NAMESPACE || (timed && own == "kube-system"),
            _ => timed || own == involved,
        };
        if !belongs_here {
            root.child("involvedObject.namespace").invalid(involved, "must be the event's own namespace");
        }
        if timed {
            let component = event["reportingComponent"].text();
            root.child("reportingComponent").present(component);
            root.child("reportingComponent").spelled(component, names::check_qualified_name);
            for name in ["reportingInstance", "action", "reason"] {
                if root.child(name).present(event[name].text()) && event[name].text().len() > MAX_WORD_BYTES {
                    root.child(name).invalid(&event[name], format_args!("must be no more than {MAX_WORD_BYTES} bytes"));
                }
            }
            if event["message"].text().len() > MAX_MESSAGE_BYTES {
                let why = format_args!("must be no more than {MAX_MESSAGE_BYTES} bytes");
                root.child("message").invalid(&event["message"], why);
            }
        }
    }

    fn cells(&self, event: &Value, now: Timestamp) -> Vec<Value> {
        let (involved, series) = (&event["involvedObject"], &event["series"]);
        let first_seen = event["firstTimestamp"].time().or_else(|| event["eventTime"].time());
        let last_seen = series["lastObservedTime"].time().or_else(|| event["lastTimestamp"].time()).or(first_seen);
        let count = if series.is_null() { event["count"].integer().max(1) } else { series["count"].integer() };
        let either = |part: &str, fallback: &str| match event["source"][part].text() {
            "" => event[fallback].text(),
            text => text,
        };
        vec![
            table::since(last_seen, now).into(),
            event["type"].text().into(),
            event["reason"].text().into(),
            joined(&involved["kind"].text().to_lowercase(), "/", involved["name"].text()),
            involved["fieldPath"].text().into(),
            joined(either("component", "reportingComponent"), ", ", either("host", "reportingInstance")),
            event["message"].text().trim().into(),
            table::since(first_seen, now).into(),
            count.into(),
            table::name(event),
        ]
    }
}

fn joined(whole: &str, separator: &str, detail: &str) -> Value {
    if detail.is_empty() { whole.into() } else { [whole, separator, detail].concat().into() }
}
