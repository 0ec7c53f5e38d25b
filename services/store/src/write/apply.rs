//! Server-side apply: the merged object takes the path of a create or an update, and then gets its new owners.

use std::sync::Arc;

use muster_objects::{ApiError, Cause, Reason};
use muster_proto::v1::{CreateRequest, WriteOptions};
use muster_schema::{Manager, Ownership};
use serde_json::{Value, json};

use super::ownership::{MANAGED_FIELDS, check_manager, put_entries, take_entries};
use super::part::wanted_replicas;
use super::{Address, Context, Draft, Part, decode, section};
use crate::record::{Record, text, to_json};

/// It owns whatever an object without entries holds when it is first applied to.
const BEFORE_FIRST_APPLY: &str = "before-first-apply";

impl Context<'_> {
    pub(super) fn apply(
        &mut self,
        address: &Address,
        part: Part,
        json: &[u8],
        options: WriteOptions,
    ) -> Result<Draft, ApiError> {
        let stored = match self.existing(address, "patch", part.name()) {
            Err(error) if error.reason == Reason::NotFound && part == Part::Whole => None,
            found => Some(found?),
        };
        if options.field_manager.is_empty() {
            let cause = Cause::required("fieldManager", "is required for apply patch");
            return Err(ApiError::invalid("PatchOptions", "", vec![cause]));
        }
        check_manager(&options, "PatchOptions")?;
        let configuration = decode::parse(json)?;
        check_configuration(&configuration, part.type_in(address.kind))?;
        match stored {
            Some(stored) => self.apply_to(stored, part, configuration, options),
            None => self.create_by_apply(address, configuration, options),
        }
    }

    fn create_by_apply(
        &mut self,
        Address { kind, key }: &Address,
        configuration: Value,
        options: WriteOptions,
    ) -> Result<Draft, ApiError> {
        let (name, uid) = (text(&configuration["metadata"]["name"]), text(&configuration["metadata"]["uid"]));
        if name != &*key.name {
            let message = format!("metadata.name is {name:?}, but the request is for {:?}", key.name);
            return Err(ApiError::bad_request(message));
        }
        if !uid.is_empty() {
            let why =
                format!("uid mismatch: the provided object specified UID {uid}, and no existing object was found");
            return Err(ApiError::conflict(kind.resource, name, why));
        }
        let mut ownership = Ownership::default();
        let mut object = self.as_manager(kind, Part::Whole, &options.field_manager, |layout, manager| {
            ownership.apply(layout, &self.blank(kind), configuration, &manager, options.force)
        })??;
        section(&mut object, "metadata").remove("resourceVersion");
        let mut draft = self.create(CreateRequest {
            resource: self.resource_of(kind),
            namespace: key.namespace.to_string(),
            json: to_json(&object).into(),
            options: Some(options),
        })?;
        put_entries(&mut draft.object, &ownership)?;
        Ok(draft)
    }

    fn apply_to(
        &self,
        stored: Arc<Record>,
        part: Part,
        mut configuration: Value,
        options: WriteOptions,
    ) -> Result<Draft, ApiError> {
        let (kind, mut live) = (stored.kind, stored.parse()?);
        let before = Ownership::read(&take_entries(&mut live)).unwrap_or_default();
        let mut scale = None;
        if part == Part::Scale {
            // The replicas are owned in the object itself.
            let (mut document, replicas) = (part.document(&stored)?, configuration["spec"]["replicas"].clone());
            json_patch::merge(&mut document, &configuration);
            configuration = json!({});
            if !replicas.is_null() {
                *wanted_replicas(kind, &mut configuration) = replicas;
            }
            scale = Some(document);
        }
        let mut ownership = before.clone();
        let merged = self.as_manager(kind, part, &options.field_manager, |layout, manager| {
            if ownership.is_empty() {
                let earlier = Manager { name: BEFORE_FIRST_APPLY, subresource: "", ..manager };
                ownership.record_update(layout, &self.blank(kind), &live, &earlier);
            }
            ownership.apply(layout, &live, configuration, &manager, options.force)
        })??;
        let mut draft = self.replace(stored, part, scale.unwrap_or(merged), options)?;
        take_entries(&mut draft.object);
        // Defaults can undo what the merge changed, and then a new time alone is not worth a write.
        let is_unchanged = draft.object == live && ownership.is_like(&before);
        put_entries(&mut draft.object, if is_unchanged { &before } else { &ownership })?;
        Ok(draft)
    }
}

fn check_configuration(configuration: &Value, (api_version, kind): (&str, &str)) -> Result<(), ApiError> {
    if decode::depth(configuration) > decode::MAX_DEPTH {
        return Err(decode::too_deep());
    }
    for (field, expected) in [("apiVersion", api_version), ("kind", kind)] {
        if configuration[field] != expected {
            let given = &configuration[field];
            return Err(ApiError::bad_request(format_args!("{field} must be {expected:?} here, and is {given}")));
        }
    }
    if !configuration["metadata"][MANAGED_FIELDS].is_null() {
        return Err(ApiError::bad_request("metadata.managedFields must be nil"));
    }
    Ok(())
}

#[cfg(test)]
mod tests;
