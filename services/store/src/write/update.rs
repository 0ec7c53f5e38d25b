//! Replacing and patching. Both arrive at a proposed document, of which each part takes only what is its own.

use std::sync::Arc;

use muster_kinds::Kind;
use muster_objects::well_known::{
    CLUSTER_ROLE_BINDINGS, CLUSTER_ROLES, CUSTOM_RESOURCE_DEFINITIONS, ENDPOINTS, EVENTS, LIMIT_RANGES, ROLE_BINDINGS,
    ROLES, SERVICES,
};
use muster_objects::{ApiError, Cause, Reason};
use muster_proto::v1::{CreateRequest, PatchRequest, PatchType, UpdateRequest, WriteOptions};
use serde_json::Value;

use super::create::namespace_for;
use super::part::wanted_replicas;
use super::{
    Address, Context, Draft, Part, check_preconditions, decode, duplicates, members, ownership, patch, section, set,
};
use crate::record::{Record, text, to_json};

/// Only the store sets these.
pub(super) const SYSTEM_METADATA: &[&str] = &[
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "selfLink",
];

const LEASES: &str = "leases.coordination.k8s.io";
/// As in Kubernetes, a replacement for a missing one of these creates it.
const CREATED_BY_UPDATE: &[&str] =
    &[CLUSTER_ROLE_BINDINGS, CLUSTER_ROLES, ENDPOINTS, EVENTS, LEASES, LIMIT_RANGES, ROLE_BINDINGS, ROLES, SERVICES];
/// Neither these nor custom resources can be replaced blindly.
const REPLACED_BY_VERSION: &[&str] = &[CUSTOM_RESOURCE_DEFINITIONS, LEASES];

impl Context<'_> {
    pub(super) fn update(&mut self, request: UpdateRequest) -> Result<Draft, ApiError> {
        let address = self.address(request.target)?;
        let (kind, part) = (address.kind, Part::parse(address.kind, request.subresource)?);
        // Muster's own services mean only the object that they have seen.
        let may_create =
            part == Part::Whole && CREATED_BY_UPDATE.contains(&kind.resource) && self.caller.service().is_none();
        let stored = match self.existing(&address, "update", part.name()) {
            Err(missing) if missing.reason == Reason::NotFound && may_create => {
                return self.create_by_update(&address, &request.json, request.options, missing);
            }
            found => found?,
        };
        let proposed = decode::parse(&request.json)?;
        let needs_version = part != Part::Scale && (kind.is_custom() || REPLACED_BY_VERSION.contains(&kind.resource));
        if needs_version && text(&proposed["metadata"]["resourceVersion"]).is_empty() {
            let cause = Cause::invalid("metadata.resourceVersion", 0, "must be specified for an update");
            return Err(ApiError::invalid(kind.kind, &address.key.name, vec![cause]));
        }
        let mut draft = self.replace(stored, part, proposed, request.options.unwrap_or_default())?;
        draft.warnings.extend(duplicates::check(&request.json, &draft.options)?);
        self.record_update(draft, "UpdateOptions")
    }

    fn create_by_update(
        &mut self,
        Address { kind, key }: &Address,
        json: &[u8],
        options: Option<WriteOptions>,
        missing: ApiError,
    ) -> Result<Draft, ApiError> {
        let mut object = decode::parse(json)?;
        // A UID says that it means an object that has gone.
        if object["metadata"]["name"] != *key.name || !text(&object["metadata"]["uid"]).is_empty() {
            return Err(missing);
        }
        section(&mut object, "metadata").remove("resourceVersion");
        let (resource, namespace) = (self.resource_of(kind), key.namespace.to_string());
        self.create_owned(CreateRequest { resource, namespace, json: to_json(&object).into(), options })
    }

    pub(super) fn patch(&mut self, request: PatchRequest) -> Result<Draft, ApiError> {
        let patch_type = request.patch_type();
        let address = self.address(request.target)?;
        let part = Part::parse(address.kind, request.subresource)?;
        let options = request.options.unwrap_or_default();
        let mut draft = if patch_type == PatchType::Apply {
            self.apply(&address, part, &request.json, options)?
        } else {
            self.patch_stored(&address, part, patch_type, &request.json, options)?
        };
        draft.warnings.extend(duplicates::check(&request.json, &draft.options)?);
        Ok(draft)
    }

    fn patch_stored(
        &self,
        address: &Address,
        part: Part,
        patch_type: PatchType,
        json: &[u8],
        options: WriteOptions,
    ) -> Result<Draft, ApiError> {
        let stored = self.existing(address, "patch", part.name())?;
        if options.force {
            let cause = Cause::forbidden("force", "may not be specified for non-apply patch");
            return Err(ApiError::invalid("PatchOptions", "", vec![cause]));
        }
        let (mut document, (api_version, kind)) = (part.document(&stored)?, part.type_in(address.kind));
        let schema = (part == Part::Scale || !address.kind.is_custom()).then(|| decode::schema(api_version, kind));
        patch::apply(&mut document, patch_type, decode::parse(json)?, schema.transpose()?)?;
        let uid = text(&document["metadata"]["uid"]);
        // A service names the UID as a precondition, and gets a conflict below. A user gets Kubernetes' answer.
        if !uid.is_empty() && uid != &*stored.uid && self.caller.service().is_none() {
            let cause = Cause::invalid("metadata.uid", uid, "field is immutable");
            return Err(ApiError::invalid(kind, &stored.key.name, vec![cause]));
        }
        // The request was readable, so a result that is not makes the patch invalid.
        let warnings = self.conform_proposal(&mut document, address.kind, part, &options).map_err(|error| {
            let cause = Cause::new("FieldValueInvalid", "patch", format_args!("Invalid value: {error}"));
            ApiError::invalid(kind, &stored.key.name, vec![cause])
        })?;
        self.record_update(Self::take_proposal(stored, part, document, options, warnings)?, "PatchOptions")
    }

    pub(super) fn replace(
        &self,
        stored: Arc<Record>,
        part: Part,
        mut proposed: Value,
        options: WriteOptions,
    ) -> Result<Draft, ApiError> {
        let warnings = self.conform_proposal(&mut proposed, stored.kind, part, &options)?;
        Self::take_proposal(stored, part, proposed, options, warnings)
    }

    fn conform_proposal(
        &self,
        proposed: &mut Value,
        kind: &Kind,
        part: Part,
        options: &WriteOptions,
    ) -> Result<Vec<String>, ApiError> {
        ownership::preserve_reset(proposed);
        self.conform(proposed, kind, part, options.field_validation())
    }

    fn take_proposal(
        stored: Arc<Record>,
        part: Part,
        mut proposed: Value,
        options: WriteOptions,
        mut warnings: Vec<String>,
    ) -> Result<Draft, ApiError> {
        let kind = stored.kind;
        check_identity(&stored, &proposed["metadata"])?;
        let mut draft = Draft::of(stored, None)?;
        let checked = match part {
            Part::Whole => revise(kind, &mut draft.object, proposed),
            Part::Scale => {
                let mut scaled = draft.object.clone();
                *wanted_replicas(kind, &mut scaled) = proposed["spec"]["replicas"].as_i64().unwrap_or(0).into();
                // Warnings about the rest of the spec are not about this write.
                revise(kind, &mut draft.object, scaled).map(|_| Vec::new())
            }
            Part::EphemeralContainers => {
                let before = draft.object.clone();
                let taken = muster_kinds::take_ephemeral_containers(&mut draft.object, &proposed);
                count_generation(&mut draft.object, &before);
                taken.map(|()| Vec::new())
            }
            Part::Status => {
                *section(&mut draft.object, "status") = std::mem::take(section(&mut proposed, "status"));
                kind.check_status(&draft.object["status"]).map(|()| Vec::new())
            }
        };
        warnings.extend(checked.map_err(|causes| ApiError::invalid(kind.kind, &draft.address.key.name, causes))?);
        Ok(Draft { warnings, options, part, ..draft })
    }
}

/// The proposal must be about the stored object, and about its current version if it names one.
fn check_identity(stored: &Record, metadata: &Value) -> Result<(), ApiError> {
    let (name, wanted) = (text(&metadata["name"]), &*stored.key.name);
    if name != wanted {
        return Err(ApiError::bad_request(format_args!(
            "metadata.name is {name:?}, but the request is for {wanted:?}"
        )));
    }
    namespace_for(stored.kind, &stored.key.namespace, text(&metadata["namespace"]))?;
    let version = match text(&metadata["resourceVersion"]) {
        "" => 0,
        version => version.parse().map_err(|_| {
            let cause =
                Cause::invalid("metadata.resourceVersion", version, "must be a version that the server gave out");
            ApiError::invalid(stored.kind.kind, name, vec![cause])
        })?,
    };
    check_preconditions(stored, text(&metadata["uid"]), version)
}

/// Replaces `object` with the proposal, except for its status and system metadata. Gives warnings.
fn revise(kind: &Kind, object: &mut Value, mut proposed: Value) -> Result<Vec<String>, Vec<Cause>> {
    let old_metadata = &object["metadata"];
    let metadata = section(&mut proposed, "metadata");
    for field in SYSTEM_METADATA.iter().chain(&["namespace"]) {
        set(metadata, field, old_metadata[field].clone());
    }
    if kind.has_status {
        set(members(&mut proposed), "status", object["status"].clone());
    }
    let warnings = kind.prepare_update(&mut proposed, object)?;
    if kind.has_generation {
        count_generation(&mut proposed, object);
    }
    *object = proposed;
    Ok(warnings)
}

fn count_generation(new: &mut Value, old: &Value) {
    if !wishes(old).eq(wishes(new)) {
        let generation = old["metadata"]["generation"].as_i64().unwrap_or(0).saturating_add(1);
        set(section(new, "metadata"), "generation", generation);
    }
}

/// What an object asks for: all but its metadata and status.
fn wishes(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten().filter(|(name, _)| !["metadata", "status"].contains(&name.as_str()))
}
