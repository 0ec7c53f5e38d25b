//! How a runtime says that a pod deserves another look. Repeats merge, so the queue is bounded by the pods.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use super::Uid;
use crate::support::lock;

#[derive(Clone, Default)]
pub struct Wakes(Arc<(Mutex<Woken>, Notify)>);

#[derive(Default)]
pub struct Woken {
    /// Anything may have changed, as after a restart of the runtime.
    pub everything: bool,
    pub pods: HashSet<Uid>,
}

impl Wakes {
    pub fn pod(&self, uid: Uid) {
        lock(&self.0.0).pods.insert(uid);
        self.0.1.notify_one();
    }

    pub fn everything(&self) {
        lock(&self.0.0).everything = true;
        self.0.1.notify_one();
    }

    /// Cancelling it loses nothing.
    pub async fn next(&self) -> Woken {
        self.0.1.notified().await;
        std::mem::take(&mut lock(&self.0.0))
    }
}
