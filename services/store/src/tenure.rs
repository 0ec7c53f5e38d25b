//! Whether a kubelet or proxy is that of its Node's present machine, and not of an earlier one with the same name.

use jiff::Timestamp;
use muster_objects::well_known::{JOINED_AT_ANNOTATION, NODES};
use muster_objects::{ApiError, Key, Labels, Reason};
use muster_rpc::Identity;
use serde::Deserialize;

use crate::state::State;
use crate::write::kind_of;

pub struct Tenure {
    node: Key,
    issued: i64,
    /// The Node's version that last passed, so that a watch reads each only once.
    passed: u64,
}

#[derive(Deserialize)]
struct Node {
    metadata: Metadata,
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(default)]
    annotations: Labels,
}

impl Tenure {
    /// None unless the caller has a node's certificate.
    pub fn of(caller: &Identity) -> Option<Self> {
        let node = caller.node_name().or(caller.proxy_node())?;
        Some(Self { node: Key::cluster_wide(node), issued: caller.certified_at()?, passed: 0 })
    }

    pub fn check(&mut self, state: &State) -> Result<(), ApiError> {
        let unread = state.get(kind_of(NODES)?, &self.node).filter(|record| record.version != self.passed);
        let Some(record) = unread else { return Ok(()) };
        let Node { metadata } = serde_json::from_slice(&record.json).map_err(ApiError::internal)?;
        let joined = metadata.annotations.get(JOINED_AT_ANNOTATION).and_then(|time| time.parse::<Timestamp>().ok());
        if joined.is_some_and(|joined| self.issued < joined.as_second()) {
            let why = format!("another machine has joined as the Node {}", self.node.name);
            return Err(ApiError::new(Reason::Forbidden, why));
        }
        self.passed = record.version;
        Ok(())
    }
}
