//! The registry's entries for custom kinds.
//!
//! An entry lasts as long as the process, as a built-in one does, so it holds only names: a few hundred bytes. The same
//! names always get the same entry, however often their schema changes or their definition is deleted and made again.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;
use muster_objects::Cause;
use serde_json::Value;

use super::value_at;
use crate::field::Field;
use crate::json::Read;
use crate::kind::Rules;
use crate::{Column, Kind, table};

/// About 10 MB. Past this, the store takes no definition that needs a new entry.
const MAX_ENTRIES: usize = 16_384;

static ENTRIES: Mutex<BTreeMap<&'static Identity, &'static Kind>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    pub group: Box<str>,
    pub version: Box<str>,
    pub kind: Box<str>,
    plural: Box<str>,
    singular: Box<str>,
    namespaced: bool,
    has_status: bool,
    pub scale: Option<ScalePaths>,
}

/// Where a custom object keeps what its `Scale` shows, each as in `.spec.replicas`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ScalePaths {
    pub wanted: Box<str>,
    pub observed: Box<str>,
    /// Empty if there is none.
    selector: Box<str>,
}

impl Identity {
    pub fn read(spec: &Value, names: &Value, version: &Value) -> Self {
        let parts = &version["subresources"];
        Self {
            group: spec["group"].text().into(),
            version: version["name"].text().into(),
            kind: names["kind"].text().into(),
            plural: names["plural"].text().into(),
            singular: names["singular"].text().into(),
            namespaced: spec["scope"] == "Namespaced",
            has_status: parts["status"].is_object(),
            scale: parts.get("scale").map(|scale| ScalePaths {
                wanted: scale["specReplicasPath"].text().into(),
                observed: scale["statusReplicasPath"].text().into(),
                selector: scale["labelSelectorPath"].text().into(),
            }),
        }
    }
}

impl ScalePaths {
    pub(super) fn faults(&self, object: &Value, old: Option<&Value>) -> Vec<Cause> {
        let fault = |path: &str| {
            let count = value_at(object, path);
            let is_new = !count.is_null() && old.is_none_or(|old| value_at(old, path) != count);
            let fits = count.as_u64().is_some_and(|count| i32::try_from(count).is_ok());
            (is_new && !fits).then(|| Cause::invalid(path, count, "should be a non-negative 32-bit integer"))
        };
        [&*self.wanted, &*self.observed].into_iter().filter_map(fault).collect()
    }
}

fn entries() -> MutexGuard<'static, BTreeMap<&'static Identity, &'static Kind>> {
    ENTRIES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn has_room_for(spec: &Value) -> bool {
    let entries = entries();
    let is_known = |version| entries.contains_key(&Identity::read(spec, &spec["names"], version));
    entries.len() < MAX_ENTRIES || spec["versions"].items().iter().all(is_known)
}

pub fn intern(identity: &Identity) -> &'static Kind {
    let mut entries = entries();
    if let Some(kind) = entries.get(identity) {
        return kind;
    }
    let identity: &'static Identity = Box::leak(Box::new(identity.clone()));
    let kind = Box::leak(Box::new(Kind {
        resource: Box::leak(format!("{}.{}", identity.plural, identity.group).into_boxed_str()),
        group: &identity.group,
        version: &identity.version,
        api_version: Box::leak(format!("{}/{}", identity.group, identity.version).into_boxed_str()),
        kind: &identity.kind,
        plural: &identity.plural,
        singular: &identity.singular,
        short_names: &[],
        categories: &[],
        namespaced: identity.namespaced,
        has_status: identity.has_status,
        has_scale: identity.scale.is_some(),
        has_generation: true,
        extra_subresources: &[],
        selectable_fields: &[],
        columns: &[Column::NAME, Column::AGE],
        rules: identity,
    }));
    entries.insert(identity, kind);
    kind
}

impl Rules for Identity {
    fn is_custom(&self) -> bool {
        true
    }

    fn scale_paths(&self) -> Option<&ScalePaths> {
        self.scale.as_ref()
    }

    fn initial_status(&self, _: &Value) -> Option<Value> {
        self.has_status.then_some(Value::Null)
    }

    /// The schema is not part of the entry: see [`super::Version::validate`].
    fn validate(&self, _: &Value, _: Option<&Value>, _: &Field) {}

    fn scale_selector(&self, object: &Value) -> String {
        self.scale.as_ref().map_or("", |scale| value_at(object, &scale.selector).text()).into()
    }

    fn cells(&self, object: &Value, now: Timestamp) -> Vec<Value> {
        vec![table::name(object), table::age(object, now)]
    }
}
