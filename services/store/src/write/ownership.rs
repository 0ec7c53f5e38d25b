//! Keeps `metadata.managedFields` through ordinary writes. Only a write that names its manager gets an entry. Muster's
//! own services name none, so the pods that they make stay small.

use muster_kinds::Kind;
use muster_objects::well_known::PODS;
use muster_objects::{ApiError, Cause, time};
use muster_proto::v1::{CreateRequest, FieldValidation, WriteOptions};
use muster_schema::{Layout, MAX_MANAGER_BYTES, Manager, Ownership, Scope};
use serde_json::{Value, json};

use super::bulk::Bulk;
use super::{Context, Draft, MAX_OBJECT_BYTES, Part, decode, duplicates, section, set};
use crate::record::to_json;

pub(super) const MANAGED_FIELDS: &str = "managedFields";
/// Entries smaller than this are never why an object is too large.
const SMALL_ENTRIES_BYTES: usize = 4096;
/// What the server chooses for a new object whose creator left it out. Unlike a default, it has no owner.
const CHOSEN: &[(&str, &[&str])] = &[
    ("jobs.batch", &["/spec/selector", "/spec/template/metadata/labels"]),
    ("namespaces", &["/spec/finalizers"]),
    ("persistentvolumeclaims", &["/metadata/finalizers", "/spec/storageClassName"]),
    ("persistentvolumes", &["/metadata/finalizers"]),
    ("services", &["/spec/clusterIPs", "/spec/ipFamilies", "/spec/ipFamilyPolicy"]),
];

impl Context<'_> {
    /// Gives `work` the kind's layout, and the manager of a write to this part of it.
    pub(super) fn as_manager<T>(
        &self,
        kind: &'static Kind,
        part: Part,
        name: &str,
        work: impl FnOnce(Layout, Manager) -> T,
    ) -> Result<T, ApiError> {
        let scope = match part {
            Part::Status => Scope::Status,
            _ if kind.has_status => Scope::AllButStatus,
            _ => Scope::Whole,
        };
        let time = &time::format(self.now);
        let manager = Manager { name, api_version: kind.api_version, subresource: part.name(), scope, time };
        let layout = match self.custom(kind) {
            Some((_, version)) => Layout::custom(&version.schema),
            None => Layout::of(decode::schema(kind.api_version, kind.kind)?),
        };
        Ok(work(layout, manager))
    }

    /// The object before anyone has written to it.
    pub(super) fn blank(&self, kind: &'static Kind) -> Value {
        let mut blank = json!({"metadata": {}});
        let _ = decode::conform(&mut blank, kind.api_version, kind.kind, FieldValidation::Ignore);
        blank
    }

    pub(super) fn create_owned(&mut self, request: CreateRequest) -> Result<Draft, ApiError> {
        let json = request.json.clone();
        let mut draft = self.create(request)?;
        draft.warnings.extend(duplicates::check(&json, &draft.options)?);
        let claimed = take_entries(&mut draft.object);
        let mut ownership = Ownership::read(&claimed).unwrap_or_default();
        if !draft.options.field_manager.is_empty() {
            check_manager(&draft.options, "CreateOptions")?;
            let (kind, written) = (draft.address.kind, self.as_created(&draft, &json)?);
            self.as_manager(kind, Part::Whole, &draft.options.field_manager, |layout, manager| {
                ownership.record_update(layout, &self.blank(kind), &written, &manager);
            })?;
        }
        keep_if_it_fits(&mut draft, &ownership);
        Ok(draft)
    }

    /// A new object with its defaults, and without what the server chose or admission added.
    fn as_created(&self, draft: &Draft, json: &[u8]) -> Result<Value, ApiError> {
        let (kind, mut object) = (draft.address.kind, draft.object.clone());
        let chosen = CHOSEN.iter().find(|(resource, _)| *resource == kind.resource).map_or(&[][..], |(_, paths)| paths);
        if chosen.is_empty() && kind.resource != PODS {
            return Ok(object);
        }
        let mut sent = decode::parse(json)?;
        if kind.resource == PODS {
            decode::conform(&mut sent, kind.api_version, kind.kind, FieldValidation::Ignore)?;
            // Only the defaults are wanted: the pod has been judged already.
            let _ = kind.prepare_create(&mut sent);
            return Ok(sent);
        }
        for path in chosen {
            if let Some(value) = object.pointer_mut(path) {
                *value = sent.pointer(path).cloned().unwrap_or_default();
            }
        }
        Ok(object)
    }

    /// Entries that the write brings replace the stored ones, if they are valid. One empty entry clears them all, and an
    /// object without entries gets none until it is applied to.
    pub(super) fn record_update(&self, mut draft: Draft, options_kind: &str) -> Result<Draft, ApiError> {
        check_manager(&draft.options, options_kind)?;
        let claimed = take_entries(&mut draft.object);
        let before = draft.before.as_ref().filter(|before| !claimed.is_null() || before.mentions(MANAGED_FIELDS));
        let Some(before) = before.filter(|_| claimed != json!([{}])) else { return Ok(draft) };
        let mut old = before.parse()?;
        let stored = take_entries(&mut old);
        let Some(mut ownership) = Ownership::read(&claimed).or_else(|| Ownership::read(&stored)) else {
            return Ok(draft);
        };
        self.as_manager(draft.address.kind, draft.part, &draft.options.field_manager, |layout, manager| {
            ownership.record_update(layout, &old, &draft.object, &manager);
        })?;
        keep_if_it_fits(&mut draft, &ownership);
        Ok(draft)
    }
}

pub(super) fn check_manager(options: &WriteOptions, options_kind: &str) -> Result<(), ApiError> {
    let name = &options.field_manager;
    if name.len() <= MAX_MANAGER_BYTES && !name.contains(char::is_control) {
        return Ok(());
    }
    let why = format!("must be printable, and at most {MAX_MANAGER_BYTES} bytes long");
    Err(ApiError::invalid(options_kind, "", vec![Cause::invalid("fieldManager", name, why)]))
}

/// An empty list clears the entries too, and canonical form would make it look like no list at all.
pub(super) fn preserve_reset(proposed: &mut Value) {
    if let Some(entries) = proposed.pointer_mut("/metadata/managedFields").filter(|entries| **entries == json!([])) {
        *entries = json!([{}]);
    }
}

pub(super) fn take_entries(object: &mut Value) -> Value {
    section(object, "metadata").remove(MANAGED_FIELDS).unwrap_or_default()
}

/// Fails if the object, with its entries, could not be read and sent back.
pub(super) fn put_entries(object: &mut Value, ownership: &Ownership) -> Result<usize, ApiError> {
    set(section(object, "metadata"), MANAGED_FIELDS, ownership.to_value());
    if decode::depth(object) > decode::MAX_DEPTH {
        return Err(decode::too_deep());
    }
    let json = to_json(object);
    Bulk::default().add(&json).map(|()| json.len())
}

/// As in Kubernetes, an ordinary write loses the entries rather than fail for their sake.
fn keep_if_it_fits(draft: &mut Draft, ownership: &Ownership) {
    let fits = ownership.is_empty()
        || put_entries(&mut draft.object, ownership).is_ok_and(|bytes| {
            bytes <= MAX_OBJECT_BYTES || to_json(&draft.object["metadata"][MANAGED_FIELDS]).len() < SMALL_ENTRIES_BYTES
        });
    if !fits {
        take_entries(&mut draft.object);
        draft.warnings.push("metadata.managedFields is dropped, since the object is too large with it".into());
    }
}
