//! The custom kinds. Each is whatever its stored definition says, so every replica serves it from the same version on.

use std::sync::Arc;

use muster_kinds::Kind;
use muster_kinds::custom::{Definition, Version};
use muster_objects::well_known::CUSTOM_RESOURCE_DEFINITIONS;
use muster_objects::{ApiError, Key, Reason};

use super::{State, split_key};
use crate::record::{Change, Record};
use crate::write::kind_of;

/// A request names a version other than the stored one as in `widgets.example.com/v2`.
pub fn split_version(resource: &str) -> (&str, Option<&str>) {
    resource.split_once('/').map_or((resource, None), |(name, version)| (name, Some(version)))
}

/// The version that a request names. `record` is the resource's definition, if it has one.
pub fn version_in<'a>(record: Option<&'a Arc<Record>>, resource: &str) -> Result<&'a Arc<Version>, ApiError> {
    let definition = record.and_then(|record| record.definition());
    let version = definition.and_then(|definition| match split_version(resource) {
        (_, Some(name)) => definition.version(name).filter(|version| version.is_served),
        (_, None) => Some(&definition.storage),
    });
    version.ok_or_else(|| match resource {
        "" => ApiError::bad_request("resource is required"),
        _ => ApiError::new(
            Reason::NotFound,
            format_args!(
                "the resource {resource:?} is neither built in, as \"pods\" and \"deployments.apps\" are, nor defined"
            ),
        ),
    })
}

impl State {
    /// Built in, or custom.
    pub fn kind(&self, resource: &str) -> Result<&'static Kind, ApiError> {
        muster_kinds::by_resource(resource).map_or_else(|| Ok(self.custom_version(resource)?.kind()), Ok)
    }

    pub fn custom_version(&self, resource: &str) -> Result<&Arc<Version>, ApiError> {
        let key = Key::cluster_wide(split_version(resource).0);
        version_in(self.get(kind_of(CUSTOM_RESOURCE_DEFINITIONS)?, &key), resource)
    }

    pub fn definitions(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.tables.get(CUSTOM_RESOURCE_DEFINITIONS).into_iter().flat_map(|table| table.all())
    }

    /// Takes in the objects that were loaded before their definition.
    pub(super) fn adopt(&mut self, definition: &Definition) {
        if self.foreign.is_empty() {
            return;
        }
        let kind = definition.storage.kind();
        // '0' is the character after '/'.
        let keys = format!("{}/", kind.resource)..format!("{}0", kind.resource);
        for (stored, json) in Vec::from_iter(self.foreign.extract_if(keys, |_, _| true)) {
            match split_key(&stored).and_then(|(_, key)| Record::restore(kind, key, &json)) {
                Ok(record) => self.restore(Arc::new(record)),
                Err(error) => {
                    tracing::error!(key = stored, error = format!("{error:#}"), "a custom object is damaged");
                    self.foreign.insert(stored, json);
                }
            }
        }
    }

    /// A watch of a kind ends when the kind changes or goes, so that its client learns what is served now.
    pub(super) fn follow_definition(&mut self, change: &Change) {
        let [before, after] = [change.before.as_ref(), change.live()].map(|record| record?.definition());
        let resource = &*change.after.key.name;
        match (before, after) {
            (None, Some(new)) => self.adopt(new),
            (Some(old), Some(new)) if old.generation != new.generation => self.watchers.end(resource),
            (Some(_), None) => {
                self.watchers.end(resource);
                self.tables.remove(resource);
            }
            _ => {}
        }
    }
}
