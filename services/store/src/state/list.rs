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
    pub fn list(&self, filter: &Filter, limit: u32, continue_token: &str) -> Result<ListResponse, ApiError> {
        let (version, after) = match continue_token {
            "" => (self.version, None),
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
                page.continue_token =
                    URL_SAFE_NO_PAD.encode(format!("{version}/{}/{}", record.key.namespace, record.key.name));
                break;
            }
        }
        Ok(page)
    }
}

fn decode(token: &str) -> Option<(u64, Option<Key>)> {
    let text = String::from_utf8(URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
    let (version, key) = text.split_once('/')?;
    let (namespace, name) = key.split_once('/')?;
    Some((version.parse().ok()?, Some(Key::new(namespace, name))))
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
