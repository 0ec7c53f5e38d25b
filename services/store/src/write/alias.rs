//! Writes through another API version of a built-in resource. They work in that version, and are converted at the end.

use std::sync::Arc;

use muster_kinds::Alias;
use muster_objects::ApiError;
use muster_proto::v1::FieldValidation;

use super::{Context, Draft, Part, decode, kind_of};
use crate::record::Record;

/// A stored object as the alias shows it.
pub(super) fn shown(alias: &'static Alias, stored: &Record) -> Result<Arc<Record>, ApiError> {
    let mut object = stored.parse()?;
    alias.show(&mut object);
    decode::conform(&mut object, alias.kind.api_version, alias.kind.kind, FieldValidation::Ignore)?;
    Ok(Arc::new(Record::seal(&alias.kind, stored.key.clone(), stored.version, &mut object)))
}

impl Context<'_> {
    /// Makes the draft one of the stored kind, whose rules it must then pass too.
    pub(super) fn resolve_alias(&self, draft: &mut Draft) -> Result<(), ApiError> {
        let Some(alias) = Alias::of(draft.address.kind) else { return Ok(()) };
        let kind = kind_of(alias.kind.resource)?;
        (draft.address.kind, draft.before) = (kind, self.get(kind, &draft.address.key).cloned());
        let old = draft.before.as_ref().map(|before| before.parse()).transpose()?.unwrap_or_default();
        alias.store(&mut draft.object, &old, kind);
        decode::conform(&mut draft.object, kind.api_version, kind.kind, FieldValidation::Ignore)?;
        let checked = match draft.part {
            _ if old.is_null() => kind.prepare_create(&mut draft.object),
            Part::Whole => kind.prepare_update(&mut draft.object, &old),
            _ => Ok(Vec::new()),
        };
        let invalid = |causes| ApiError::invalid(kind.kind, &draft.address.key.name, causes);
        draft.warnings.extend(checked.map_err(invalid)?);
        Ok(())
    }
}
