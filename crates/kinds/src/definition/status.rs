//! A definition's status. The store works it out with each write, so a kind is served from the commit that defines it.

use std::collections::BTreeSet;

use jiff::Timestamp;
use muster_objects::{Cause, time};
use serde_json::{Value, json};

use crate::json::{Edit, Read};

const ACCEPTED: &str = "NamesAccepted";
const ESTABLISHED: &str = "Established";
const TERMINATING: &str = "Terminating";

/// The names that definitions hold in their group.
#[derive(Debug, Default)]
pub struct Names {
    resources: BTreeSet<String>,
    kinds: BTreeSet<String>,
}

impl Names {
    pub fn held_by(definition: &Value) -> Self {
        let names = &definition["status"]["acceptedNames"];
        let of = |fields: &[&str]| fields.iter().flat_map(|field| each(&names[field])).map(str::to_owned).collect();
        Self { resources: of(&["plural", "singular", "shortNames"]), kinds: of(&["kind", "listKind"]) }
    }
}

/// One name, or those of a list.
fn each(names: &Value) -> impl Iterator<Item = &str> {
    names.items().iter().chain([names]).filter_map(Value::as_str).filter(|name| !name.is_empty())
}

pub fn is_established(definition: &Value) -> bool {
    definition["status"]["conditions"].items().iter().any(|it| it["type"] == ESTABLISHED && it["status"] == "True")
}

/// Sets the accepted names, stored versions and conditions. `others` are the names of the group's other definitions.
pub fn settle_definition(
    definition: &mut Value,
    old: Option<&Value>,
    others: &[&Names],
    now: Timestamp,
) -> Result<(), Vec<Cause>> {
    let earlier = old.map_or(&Value::Null, |old| &old["status"]);
    let (accepted, conflict) = accept(&definition["spec"]["names"], &earlier["acceptedNames"], others);
    let stored_versions = stored_versions(definition)?;
    let mut news = vec![match &conflict {
        None => (ACCEPTED, true, "NoConflicts", "no conflicts found"),
        Some((reason, message)) => (ACCEPTED, false, *reason, message.as_str()),
    }];
    news.push(match conflict.is_none() || old.is_some_and(is_established) {
        true => (ESTABLISHED, true, "InitialNamesAccepted", "the initial names have been accepted"),
        false => (ESTABLISHED, false, "NotAccepted", "not all names are accepted"),
    });
    if !definition["metadata"]["deletionTimestamp"].is_null() {
        news.push((TERMINATING, true, "InstanceDeletionInProgress", "its objects are being deleted"));
    }
    let condition = |(kind, holds, reason, message)| {
        let status = if holds { "True" } else { "False" };
        let same = earlier["conditions"].items().iter().find(|it| it["type"] == kind && it["status"] == status);
        let since = same.map_or_else(|| time::format(now).into(), |same| same["lastTransitionTime"].clone());
        json!({"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": since})
    };
    let is_foreign = |it: &&Value| ![ACCEPTED, ESTABLISHED, TERMINATING].contains(&it["type"].text());
    let foreign = definition["status"]["conditions"].items().iter().filter(is_foreign).cloned();
    let conditions = Vec::from_iter(news.into_iter().map(condition).chain(foreign));
    let status = json!({"acceptedNames": accepted, "conditions": conditions, "storedVersions": stored_versions});
    definition.set("status", status);
    Ok(())
}

/// Takes each name that is free, and keeps the earlier one otherwise. Also gives a conflict's reason and message.
fn accept(wanted: &Value, earlier: &Value, others: &[&Names]) -> (Value, Option<(&'static str, String)>) {
    let (mut accepted, mut conflict) = (json!({"kind": "", "plural": ""}), None);
    accepted.set("categories", wanted["categories"].clone());
    for (field, reason, is_kind) in [
        ("plural", "PluralConflict", false),
        ("singular", "SingularConflict", false),
        ("shortNames", "ShortNamesConflict", false),
        ("kind", "KindConflict", true),
        ("listKind", "ListKindConflict", true),
    ] {
        let is_held =
            |name: &&str| others.iter().any(|it| if is_kind { &it.kinds } else { &it.resources }.contains(*name));
        let taken = each(&wanted[field]).find(is_held);
        let names = if taken.is_some() { &earlier[field] } else { &wanted[field] };
        if !names.is_null() {
            accepted.set(field, names.clone());
        }
        conflict = taken.map(|name| (reason, format!("{name:?} is already in use"))).or(conflict);
    }
    (accepted, conflict)
}

/// Every version in which an object may still be stored. Whoever has migrated the objects takes the old ones out.
fn stored_versions(definition: &Value) -> Result<Vec<Value>, Vec<Cause>> {
    let versions = definition["spec"]["versions"].items();
    let mut stored = definition["status"]["storedVersions"].items().to_vec();
    if let Some(index) = stored.iter().position(|name| !versions.iter().any(|version| version["name"] == *name)) {
        let field = format_args!("status.storedVersions[{index}]");
        return Err(vec![Cause::invalid(field, stored.get(index), "must appear in spec.versions")]);
    }
    let current = versions.iter().find(|version| version["storage"] == true).map(|version| version["name"].clone());
    stored.extend(current.filter(|current| !stored.contains(current)));
    Ok(stored)
}
