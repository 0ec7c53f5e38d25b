//! The reads that several explanations share.

use std::collections::VecDeque;

use http::Method;
use muster_objects::ApiError;
use muster_objects::summary::{Event, NodeState};
use muster_objects::well_known::{EVENTS, NODES, PODS};
use serde_json::Value;

use super::finding::Finding;
use super::node;
use crate::Api;
use crate::commands::selection::Listing;
use crate::discovery::Resource;
use crate::output::text;

/// Of one object. Their names, by which they are listed, end in their time.
const MAX_EVENTS: usize = 200;

#[derive(Clone, Copy)]
pub struct Inquiry<'a> {
    pub api: &'a Api,
    pub namespace: &'a str,
}

impl Inquiry<'_> {
    pub async fn each(self, resource: &Resource, labels: &str, visit: impl FnMut(&Value)) -> Result<(), ApiError> {
        Listing { api: self.api, resource, namespace: Some(self.namespace), labels, fields: "" }.each(visit).await
    }

    pub async fn each_pod(self, labels: &str, visit: impl FnMut(&Value)) -> Result<(), ApiError> {
        self.each(&Resource::built_in(PODS, "v1", "Pod"), labels, visit).await
    }

    /// Newest first. They only add to an answer, so there are none if they cannot be read.
    pub async fn events_of(self, object: &Value) -> Vec<Value> {
        let (metadata, resource) = (&object["metadata"], &Resource::built_in(EVENTS, "v1", "Event"));
        let (namespace, fields) =
            (metadata["namespace"].as_str(), &format!("involvedObject.uid={}", text(&metadata["uid"])));
        let mut events = VecDeque::new();
        let keep = |event: &Value| {
            events.truncate(MAX_EVENTS - 1);
            events.push_front(event.clone());
        };
        let _ = Listing { api: self.api, resource, namespace, labels: "", fields }.each(keep).await;
        events.make_contiguous().sort_by_cached_key(|event| std::cmp::Reverse(Event::of(event).version));
        events.into()
    }

    /// What is wrong with a pod's node, if something is and the user may know.
    pub async fn node_trouble(self, pod: &Value) -> Option<Finding> {
        let name = pod["spec"]["nodeName"].as_str()?;
        let path = Resource::built_in(NODES, "v1", "Node").object("", name);
        match self.api.request(Method::GET, &path, None).await {
            Ok(found) if muster_objects::summary::Node::of(&found).state != NodeState::Ready => {
                Some(node::judge(&found, &[]))
            }
            Err(error) if error.reason == muster_objects::Reason::NotFound => {
                Some(Finding::wrong("NodeMissing", format!("There is no node/{name}")))
            }
            _ => None,
        }
    }
}
