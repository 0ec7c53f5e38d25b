//! What writes do for custom resources and their definitions.
//!
//! A write works in the version that it names. The stored object is converted on the way in, and back at the end.

use std::sync::Arc;

use muster_kinds::custom::{Definition, Version};
use muster_kinds::{Alias, Kind, settle_definition};
use muster_objects::well_known::{CUSTOM_RESOURCE_DEFINITIONS, NAMESPACES};
use muster_objects::{ApiError, Key};
use muster_proto::v1::{FieldValidation, Target};
use serde_json::Value;

use super::{Address, Context, Draft, Part, alias, decode, kind_of, section, set};
use crate::record::{Record, text};
use crate::state::{Filter, split_version, version_in};

impl Context<'_> {
    /// Built in, an alias, or custom.
    pub(super) fn kind(&self, resource: &str) -> Result<&'static Kind, ApiError> {
        let custom = || version_in(self.definition_record(split_version(resource).0), resource);
        let built_in = muster_kinds::by_resource(resource).or_else(|| Some(&Alias::named(resource)?.kind));
        built_in.map_or_else(|| Ok(custom()?.kind()), Ok)
    }

    /// The name for which [`Self::kind`] gives this kind.
    pub(super) fn resource_of(&self, kind: &Kind) -> String {
        match self.custom(kind) {
            Some((definition, _)) if definition.storage.name() != kind.version => {
                format!("{}/{}", kind.resource, kind.version)
            }
            _ => Alias::of(kind).map_or(kind.resource, |alias| alias.name).into(),
        }
    }

    pub(super) fn address(&self, target: Option<Target>) -> Result<Address, ApiError> {
        Address::resolve(target, |resource| self.kind(resource))
    }

    fn definition_record(&self, resource: &str) -> Option<&Arc<Record>> {
        self.get(kind_of(CUSTOM_RESOURCE_DEFINITIONS).ok()?, &Key::cluster_wide(resource))
    }

    /// `None` for a built-in kind.
    pub(super) fn custom(&self, kind: &Kind) -> Option<(&Definition, &Version)> {
        let definition = kind.is_custom().then(|| self.definition_record(kind.resource))??.definition()?;
        Some((definition, definition.version(kind.version)?))
    }

    /// A stored object as a request for `kind` sees it.
    pub(super) fn as_requested(&self, kind: &'static Kind, stored: Arc<Record>) -> Result<Arc<Record>, ApiError> {
        if let Some(alias) = Alias::of(kind) {
            return alias::shown(alias, &stored);
        }
        let Some((definition, version)) = self.custom(kind) else { return Ok(stored) };
        let mut object = stored.parse()?;
        // An object that today's schema cannot fill in must still be open to a mend, or a deletion.
        if definition.convert(&mut object, version).is_err() {
            object = stored.parse()?;
            set(super::members(&mut object), "apiVersion", kind.api_version);
        }
        Ok(Arc::new(Record::seal(kind, stored.key.clone(), stored.version, &mut object)))
    }

    /// Checks that the value is what this part of the kind holds, and brings it to canonical form. Gives warnings.
    pub(super) fn conform(
        &self,
        object: &mut Value,
        kind: &Kind,
        part: Part,
        validation: FieldValidation,
    ) -> Result<Vec<String>, ApiError> {
        let (api_version, name) = part.type_in(kind);
        match self.custom(kind).filter(|_| part != Part::Scale) {
            Some((_, version)) => decode::conform_custom(object, version, validation),
            None => decode::conform(object, api_version, name, validation),
        }
    }

    /// The last step of every write, after which the draft is in the form in which it is stored.
    pub(super) fn finish_custom(&self, draft: &mut Draft) -> Result<(), ApiError> {
        let kind = draft.address.kind;
        let name = draft.address.key.name.clone();
        let invalid = |causes| ApiError::invalid(kind.kind, &name, causes);
        let old = || draft.before.as_ref().map(|before| before.parse()).transpose();
        if kind.resource == CUSTOM_RESOURCE_DEFINITIONS {
            let group = Some(text(&draft.object["spec"]["group"]));
            let is_rival = |other: &&Arc<Record>| {
                other.key.name != name && other.key.name.split_once('.').map(|(_, group)| group) == group
            };
            let others = Vec::from_iter(self.definitions().filter(is_rival).filter_map(|other| other.names()));
            let old = old()?;
            return settle_definition(&mut draft.object, old.as_ref(), &others, self.now).map_err(invalid);
        }
        let Some((definition, version)) = self.custom(kind) else { return Ok(()) };
        let old = old()?;
        if old.is_none() && self.definition_record(kind.resource).is_some_and(|record| record.is_deleting) {
            let why = "create not allowed while custom resource definition is terminating";
            return Err(ApiError::forbidden(kind.resource, &name, why));
        }
        // Whatever the schema says by now, an object can be deleted, and lose its finalizers and owners.
        if old.as_ref().is_none_or(|old| !content(old).eq(content(&draft.object))) {
            version.validate(&draft.object, old.as_ref()).map_err(invalid)?;
        }
        // Without the subresource, a status is a field like any other.
        if let Some(old) = old.filter(|old| !kind.has_status && old["status"] != draft.object["status"]) {
            let generation = old["metadata"]["generation"].as_i64().unwrap_or(0).saturating_add(1);
            set(section(&mut draft.object, "metadata"), "generation", generation);
        }
        draft.warnings.extend(version.deprecation.clone());
        // It also gives a new object the default of its status, which its creator cannot set.
        if draft.before.is_none() || version.name() != definition.storage.name() {
            definition.convert(&mut draft.object, &definition.storage).map_err(invalid)?;
        }
        draft.before = self.get(kind, &draft.address.key).map(|stored| stored.as_kind(kind));
        Ok(())
    }

    /// Whether custom objects keep this definition or namespace from being removed.
    pub(super) fn holds_custom_objects(&self, kind: &Kind, key: &Key) -> bool {
        let exist = |definition: &Definition, namespace: &str| {
            let kind = definition.storage.kind();
            let filter = Filter::namespace(kind, namespace);
            let mut staged = self.staged.changes().iter().filter_map(|change| change.live());
            staged.any(|record| record.kind.resource == kind.resource && filter.matches(record))
                || self.state.select(&filter, None).any(|record| self.get(kind, &record.key).is_some())
        };
        match kind.resource {
            CUSTOM_RESOURCE_DEFINITIONS => {
                self.get(kind, key).and_then(|record| record.definition()).is_some_and(|it| exist(it, ""))
            }
            NAMESPACES => self.definitions().filter_map(|record| record.definition()).any(|it| exist(it, &key.name)),
            _ => false,
        }
    }

    /// As the staged changes leave them.
    fn definitions(&self) -> impl Iterator<Item = &Arc<Record>> {
        let stored = self.state.definitions().filter(|record| self.staged.get(record.kind, &record.key).is_none());
        let staged = self.staged.changes().iter().filter_map(|change| change.live());
        stored.chain(staged.filter(|record| record.kind.resource == CUSTOM_RESOURCE_DEFINITIONS))
    }
}

fn content(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten().filter(|(name, _)| *name != "metadata")
}
