//! Writes what `access::upkeep` plans, before the next caller's write is decided.

use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;

use super::Writer;
use crate::access::upkeep::Due;
use crate::backend::Backend;

impl<B: Backend> Writer<B> {
    /// From now on it keeps the objects that access needs. `authority` is the cluster's certificate, as PEM.
    pub fn keep_access(&mut self, authority: Arc<str>) {
        self.upkeep = Some((authority, Due::everything()));
    }

    /// What a failed commit leaves undone is tried again after the next round, so that a full disk can still be freed.
    pub(super) async fn do_upkeep(&mut self) -> Result<()> {
        while !self.journal.is_in_doubt()
            && let Some((authority, due)) = self.upkeep.as_mut().filter(|(_, due)| !due.is_empty())
        {
            let taken = std::mem::take(due);
            let writes = taken.plan(&self.journal.state().lock(), authority, Timestamp::now());
            if writes.is_empty() {
                break;
            }
            if let Err(error) = self.write_own(writes).await? {
                tracing::warn!(%error, "cannot keep a built-in role, account or token up to date");
                if error.is_transient() {
                    self.upkeep.iter_mut().for_each(|(_, due)| *due = Due::everything());
                    break;
                }
            }
        }
        Ok(())
    }
}
