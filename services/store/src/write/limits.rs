//! Finds the LimitRanges that a new pod or a claim must keep to.

use muster_objects::ApiError;
use muster_objects::well_known::{LIMIT_RANGES, PERSISTENT_VOLUME_CLAIMS, PODS};
use serde_json::Value;

use super::{Address, Context, Draft, kind_of};
use crate::state::Filter;

impl Context<'_> {
    /// In the order of their names.
    pub(super) fn limit_ranges(&self, Address { key, .. }: &Address) -> Result<Vec<Value>, ApiError> {
        let kind = kind_of(LIMIT_RANGES)?;
        let filter = Filter::namespace(kind, &key.namespace);
        let stored = self.state.select(&filter, None).filter(|range| self.staged.get(kind, &range.key).is_none());
        let staged = self.staged.changes().iter().filter_map(|change| change.live());
        let staged = staged.filter(|record| record.kind.resource == LIMIT_RANGES && filter.matches(record));
        let mut ranges = Vec::from_iter(stored.chain(staged));
        ranges.sort_by_key(|range| &range.key.name);
        ranges.into_iter().map(|range| range.parse()).collect()
    }

    /// What is stored already may stay as it is under a later range.
    pub(super) fn check_limit_ranges(&self, draft: &Draft) -> Result<(), ApiError> {
        let resource = draft.address.kind.resource;
        let asks_anew = match (resource, &draft.before) {
            (PODS | PERSISTENT_VOLUME_CLAIMS, None) => true,
            (PERSISTENT_VOLUME_CLAIMS, Some(old)) => {
                old.parse()?["spec"]["resources"] != draft.object["spec"]["resources"]
            }
            _ => false,
        };
        let ranges = if asks_anew { self.limit_ranges(&draft.address)? } else { Vec::new() };
        if ranges.is_empty() {
            return Ok(());
        }
        let why = match &muster_kinds::limit_range_violations(resource, &draft.object, &ranges)
            .map_err(ApiError::internal)?[..]
        {
            [] => return Ok(()),
            [only] => only.clone(),
            several => format!("[{}]", several.join(", ")),
        };
        Err(ApiError::forbidden(resource, &draft.address.key.name, why))
    }
}
