//! The refusal of an apply that would change what others own.

use muster_objects::{ApiError, Cause, Reason};

use super::entry::Entry;
use super::set::FieldSet;

/// The error travels in a gRPC trailer, which has little room.
const MAX_LISTED: usize = 12;

/// `None` if no owner has a field in conflict.
pub fn refusal<'a>(conflicts: impl Iterator<Item = (&'a Entry, FieldSet)>) -> Option<ApiError> {
    let mut conflicts: Vec<_> = conflicts.filter(|(_, fields)| !fields.is_empty()).collect();
    conflicts.sort_by_key(|(owner, _)| owner.identity());
    let count: usize = conflicts.iter().map(|(_, fields)| fields.len()).sum();
    let (mut causes, mut lines) = (Vec::new(), Vec::new());
    for (owner, fields) in conflicts {
        let mut paths = Vec::new();
        fields.list_paths("", &mut paths, MAX_LISTED - causes.len());
        lines.extend(paths.first().map(|_| format!("conflicts with {owner}:")));
        for path in paths {
            lines.push(format!("- {path}"));
            causes.push(Cause::new("FieldManagerConflict", path, format_args!("conflict with {owner}")));
        }
    }
    if count > causes.len() {
        lines.push(format!("and {} more", count - causes.len()));
    }
    let message = match causes.as_slice() {
        [] => return None,
        [only] => format!("Apply failed with 1 conflict: {}: {}", only.message, only.field),
        _ => format!("Apply failed with {count} conflicts: {}", lines.join("\n")),
    };
    Some(ApiError { causes, ..ApiError::new(Reason::Conflict, message) })
}
