//! The node's pods, for those who only look at them.

use bytes::Bytes;
use muster_objects::well_known::PODS;
use muster_objects::{ApiError, Key};
use muster_proto::v1::{Collection, ListRequest};
use serde::Deserialize;

use super::Agent;
use super::roster::Source;
use crate::runtime::Uid;
use crate::support::lock;

pub struct Bound {
    pub key: Key,
    pub uid: Uid,
    pub json: Bytes,
    /// It takes no room: it has ended, or was refused.
    pub is_finished: bool,
}

impl Agent {
    /// In order. A simulated node keeps no objects, and asks the store.
    pub async fn bound_pods(&self) -> Result<Vec<Bound>, ApiError> {
        if lock(&self.roster).source() == Source::Nowhere {
            return Err(ApiError::unavailable("the kubelet has not heard of its pods yet"));
        }
        if let Some(kept) = lock(&self.roster).bound() {
            return Ok(kept);
        }
        let field_selector = format!("spec.nodeName={}", self.machine.name);
        let (collection, mut pods) = (Some(Collection { field_selector, ..Collection::all(PODS) }), Vec::new());
        let mut next = Some(String::new());
        while let Some(continue_token) = next {
            let page = self
                .store
                .list(ListRequest { collection: collection.clone(), continue_token, ..ListRequest::default() })
                .await?;
            for object in page.objects {
                pods.push(read(object.json).map_err(ApiError::internal)?);
            }
            next = Some(page.continue_token).filter(|token| !token.is_empty());
        }
        Ok(pods)
    }
}

fn read(json: Bytes) -> serde_json::Result<Bound> {
    #[derive(Deserialize)]
    struct Pod {
        metadata: Metadata,
        #[serde(default)]
        status: Status,
    }
    #[derive(Deserialize)]
    struct Metadata {
        namespace: String,
        name: String,
        uid: Uid,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Status {
        phase: muster_objects::pod::Phase,
    }
    let Pod { metadata: Metadata { namespace, name, uid }, status } = serde_json::from_slice(&json)?;
    Ok(Bound { key: Key::new(&namespace, &name), uid, json, is_finished: status.phase.is_finished() })
}
