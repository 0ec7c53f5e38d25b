//! What the node holds for one pod at one moment. It does no I/O.
//!
//! A look-up gives `Ok(None)` for an object that is known not to exist, and an error while nothing is known.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, ServiceAccountTokenProjection};
use muster_objects::ApiError;

use super::need::{Named, Need};
use super::views::{Claim, ConfigMap, Item, Node, Secret, Service, Volume};

/// By name. A token has the empty name.
pub type Items = BTreeMap<String, Item>;

/// What is known of one need.
#[derive(Clone, Default)]
pub struct Holding {
    pub items: Option<Arc<Items>>,
    /// The items came from the store, and not from the node's disk.
    pub is_heard: bool,
    /// Why the store is not telling of changes at present.
    pub trouble: Option<ApiError>,
}

impl Holding {
    /// Whether a store that answers is about to tell more.
    pub fn is_pending(&self) -> bool {
        self.trouble.as_ref().map_or(!self.is_heard, ApiError::is_transient)
    }
}

#[derive(Default)]
pub struct Stock(pub(super) BTreeMap<Need, Holding>);

impl Stock {
    pub fn is_heard(&self, need: &Need) -> bool {
        self.0.get(need).is_some_and(|holding| holding.is_heard)
    }

    pub fn config_map(&self, pod: &Pod, name: &str) -> Result<Option<&ConfigMap>, String> {
        let found = self.find(&Need::ConfigMap(Named::beside(pod, name)), "configmap", name)?;
        Ok(if let Some(Item::ConfigMap(found)) = found { Some(found) } else { None })
    }

    pub fn secret(&self, pod: &Pod, name: &str) -> Result<Option<&Secret>, String> {
        let found = self.find(&Need::Secret(Named::beside(pod, name)), "secret", name)?;
        Ok(if let Some(Item::Secret(found)) = found { Some(found) } else { None })
    }

    pub fn claim(&self, pod: &Pod, name: &str) -> Result<Option<&Claim>, String> {
        let found = self.find(&Need::Claim(Named::beside(pod, name)), "persistentvolumeclaim", name)?;
        Ok(if let Some(Item::Claim(found)) = found { Some(found) } else { None })
    }

    pub fn volume(&self, name: &str) -> Result<Option<&Volume>, String> {
        let found = self.find(&Need::Volume(name.into()), "persistentvolume", name)?;
        Ok(if let Some(Item::Volume(found)) = found { Some(found) } else { None })
    }

    pub fn node(&self, pod: &Pod) -> Result<Option<&Node>, String> {
        let name = pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref()).unwrap_or_default();
        Ok(if let Some(Item::Node(found)) = self.find(&Need::node(pod), "node", name)? { Some(found) } else { None })
    }

    pub fn token(&self, pod: &Pod, source: &ServiceAccountTokenProjection) -> Result<&str, String> {
        match self.items(&Need::token(pod, source)).map(|items| items.values().next()) {
            Ok(Some(Item::Token(token))) => Ok(token),
            other => Err(format!("failed to fetch token: {}", other.err().unwrap_or_default())),
        }
    }

    pub fn services(&self, need: &Need) -> Result<Vec<(&str, &Service)>, String> {
        let items = self.items(need).map_err(|why| format!("cannot read the Services for the environment: {why}"))?;
        let services = items.iter().filter_map(|(name, item)| match item {
            Item::Service(service) => Some((name.as_str(), service)),
            _ => None,
        });
        Ok(services.collect())
    }

    fn find(&self, need: &Need, kind: &str, name: &str) -> Result<Option<&Item>, String> {
        Ok(self.items(need).map_err(|why| format!("cannot read {kind} {name:?}: {why}"))?.get(name))
    }

    fn items(&self, need: &Need) -> Result<&Items, &str> {
        match self.0.get(need) {
            Some(Holding { items: Some(items), .. }) => Ok(items),
            Some(Holding { trouble: Some(error), .. }) => Err(&error.message),
            _ => Err("the store has not answered"),
        }
    }
}

#[cfg(test)]
impl Stock {
    /// `objects` maps names to objects, or to a token.
    pub fn with(mut self, need: Need, objects: serde_json::Value) -> Self {
        let read = |(name, object): (&String, &serde_json::Value)| {
            let stored = muster_proto::v1::Object { json: object.to_string().into(), resource_version: 1 };
            let item = match super::follow::Watched::of(&need) {
                Some(watched) => (watched.read)(&stored).unwrap(),
                None => Item::Token(object.as_str().unwrap().into()),
            };
            (name.clone(), item)
        };
        let items = Some(Arc::new(objects.as_object().unwrap().iter().map(read).collect()));
        self.0.insert(need, Holding { items, is_heard: true, trouble: None });
        self
    }
}
