//! What keeps an object that is marked for deletion from being removed.

use serde_json::Value;

use crate::json::{items, text};

pub const GRACE_FIELD: &str = "deletionGracePeriodSeconds";

#[derive(Debug, PartialEq)]
pub enum Hold<'a> {
    /// A pod's kubelet has yet to say that its containers have stopped.
    GracePeriod,
    Finalizer(&'a str),
}

/// `None` unless the object is marked. A namespace or a definition also waits for the objects in it.
pub fn holds_on(object: &Value) -> Option<impl Iterator<Item = Hold<'_>>> {
    let metadata = &object["metadata"];
    let grace = (metadata[GRACE_FIELD].as_i64()? != 0).then_some(Hold::GracePeriod);
    Some(grace.into_iter().chain(items(&metadata["finalizers"]).iter().map(|name| Hold::Finalizer(text(name)))))
}
