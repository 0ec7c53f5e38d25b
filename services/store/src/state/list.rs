//! Paged lists. A later page is read as of the first one's version, by undoing the changes since.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use muster_objects::{ApiError, Key};
use muster_proto::v1::ListResponse;

use super::{Filter, State};
use crate::record::Record;

/// A page ends with the object that takes it past this. With the largest object it still fits one gRPC message.
const PAGE_BYTES: usize = 2 * 1024 * 1024;

impl State {
    /// A `version` of zero takes the newest snapshot.
    pub fn list(
        &self,
        filter: &Filter,
        version: u64,
        limit: u32,
        continue_token: &str,
    ) -> Result<ListResponse, ApiError> {
        let (version, remaining, after) = match continue_token {
            "" => (if version == 0 { self.version } else { version.min(self.version) }, 0, None),
            token => decode(token).ok_or_else(|| ApiError::bad_request("the continue token is not valid"))?,
        };
        let mut undone = BTreeMap::new();
        for change in self.changes_after(filter.kind, version)? {
            undone.entry(&change.after.key).or_insert(change.before.as_ref());
        }
        let unchanged = self.select(filter, after.as_ref()).filter(|record| !undone.contains_key(&record.key));
        let is_wanted = |record: &&Arc<Record>| filter.matches(record) && Some(&record.key) > after.as_ref();
        let mut records = merged(unchanged, undone.values().copied().flatten().filter(is_wanted)).peekable();

        let mut page = ListResponse { resource_version: version, ..ListResponse::default() };
        let mut bytes = 0;
        while let Some(record) = records.next() {
            page.objects.push(record.to_object());
            bytes += record.json.len();
            if (page.objects.len() == limit as usize || bytes >= PAGE_BYTES) && records.peek().is_some() {
                // Only the first page counts, and its token carries the number on.
                page.remaining_count = match after {
                    None if limit > 0 && !filter.has_selector() => records.count() as u64,
                    _ => remaining.saturating_sub(page.objects.len() as u64),
                };
                let Key { namespace, name } = &record.key;
                page.continue_token =
                    URL_SAFE_NO_PAD.encode(format!("{version}+{}/{namespace}/{name}", page.remaining_count));
                break;
            }
        }
        Ok(page)
    }
}

fn decode(token: &str) -> Option<(u64, u64, Option<Key>)> {
    let text = String::from_utf8(URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
    let (version, key) = text.split_once('/')?;
    let (namespace, name) = key.split_once('/')?;
    let (version, remaining) = version.split_once('+').unwrap_or((version, "0"));
    Some((version.parse().ok()?, remaining.parse().ok()?, Some(Key::new(namespace, name))))
}

/// Two runs in key order, as one.
fn merged<'a>(
    one: impl Iterator<Item = &'a Arc<Record>>,
    other: impl Iterator<Item = &'a Arc<Record>>,
) -> impl Iterator<Item = &'a Arc<Record>> {
    let (mut one, mut other) = (one.peekable(), other.peekable());
    std::iter::from_fn(move || {
        let comes_first = |record: &&Arc<Record>| other.peek().is_none_or(|next| record.key < next.key);
        one.next_if(comes_first).or_else(|| other.next())
    })
}
