//! The gateway's copy of the CustomResourceDefinitions.
//!
//! It keeps no watch open. A request that depends on the copy first asks the store what has changed, so every gateway
//! serves a kind as soon as its definition's create has returned, and a cluster without custom kinds pays nothing.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use muster_control::Store;
use muster_kinds::custom::{Definition, Version};
use muster_objects::well_known::CUSTOM_RESOURCE_DEFINITIONS;
use muster_objects::{ApiError, Meta, Reason};
use muster_proto::v1::{Collection, WatchEvent, WatchEventType, WatchRequest};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::list;
use crate::render::read_stored;
use crate::route::{self, Route};

/// A copy that is still behind after this many answers is read afresh.
const MAX_ROUNDS: usize = 16;

/// The established definitions, by name.
#[derive(Clone, Default)]
pub struct Catalog(BTreeMap<String, Arc<Defined>>);

#[derive(Debug)]
pub struct Defined {
    /// The definition's UID and resource version.
    pub identity: (String, u64),
    pub definition: Definition,
}

/// One served version of a custom kind.
#[derive(Clone, Debug)]
pub struct Custom {
    pub defined: Arc<Defined>,
    pub version: Arc<Version>,
}

impl Catalog {
    pub fn find(&self, api_version: &str, plural: &str) -> Option<Custom> {
        let (group, version) = api_version.split_once('/').filter(|_| !plural.contains('.'))?;
        let defined = self.0.get(&format!("{plural}.{group}"))?;
        let version = defined.definition.version(version).filter(|version| version.is_served)?;
        Some(Custom { defined: defined.clone(), version: version.clone() })
    }

    pub fn served(&self) -> impl Iterator<Item = Custom> {
        self.0.values().flat_map(|defined| {
            let versions = defined.definition.versions.iter().filter(|version| version.is_served);
            versions.map(|version| Custom { defined: defined.clone(), version: version.clone() })
        })
    }

    pub fn apply(&mut self, event: WatchEvent) -> Result<(), ApiError> {
        self.0.remove(&event.name);
        let is_live = event.r#type() != WatchEventType::Deleted;
        if let Some(object) = event.object.filter(|_| is_live)
            && let stored = read_stored::<Value>(&object.json)?
            && let Some(definition) = Definition::read(&stored)
        {
            let identity = (stored["metadata"]["uid"].to_string(), object.resource_version);
            self.0.insert(event.name, Arc::new(Defined { identity, definition }));
        }
        Ok(())
    }
}

impl Custom {
    /// A stored object in this version, with the defaults of today's schema.
    pub fn present<'a>(&self, json: &'a [u8]) -> Result<Cow<'a, [u8]>, ApiError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Stored {
            api_version: String,
            metadata: Meta,
        }
        let (Stored { api_version, metadata }, Defined { identity: (_, revision), definition }) =
            (read_stored(json)?, &*self.defined);
        let knows_the_schema = definition.generation == 1 || metadata.resource_version > *revision;
        if api_version == self.version.api_version && knows_the_schema {
            return Ok(json.into());
        }
        let mut object: Value = read_stored(json)?;
        // One object that cannot be filled in must not keep a whole list from being read.
        if definition.convert(&mut object, &self.version).is_err() {
            object = read_stored(json)?;
            object["apiVersion"] = self.version.api_version.as_str().into();
        }
        serde_json::to_vec(&object).map(Cow::from).map_err(ApiError::internal)
    }
}

#[derive(Default)]
pub struct Definitions(Mutex<Held>);

#[derive(Default)]
struct Held {
    catalog: Arc<Catalog>,
    /// Zero until it has been read.
    version: u64,
    /// When the last question was put, and how it ended.
    last: Option<(Instant, Result<(), ApiError>)>,
}

impl Definitions {
    /// With every change that was answered before this call. Requests that wait together share one question.
    pub async fn current(&self, store: &Store) -> Result<Arc<Catalog>, ApiError> {
        let arrived = Instant::now();
        let mut held = self.0.lock().await;
        let outcome = match &held.last {
            Some((asked, outcome)) if *asked > arrived => outcome.clone(),
            _ => {
                let (asked, outcome) = (Instant::now(), held.catch_up(store).await);
                held.last.insert((asked, outcome)).1.clone()
            }
        };
        outcome.map(|()| held.catalog.clone())
    }

    /// For a path that names nothing built in.
    pub async fn route(&self, store: &Store, path: &str) -> Result<Option<Route>, ApiError> {
        let group = path.strip_prefix("/apis/").and_then(|rest| rest.split('/').next());
        if !group.is_some_and(|group| group.contains('.')) {
            return Ok(None);
        }
        Ok(route::parse_in(path, &*self.current(store).await?))
    }
}

impl Held {
    async fn catch_up(&mut self, store: &Store) -> Result<(), ApiError> {
        let watch = |after_version| {
            let collection = Some(Collection::all(CUSTOM_RESOURCE_DEFINITIONS));
            store.watch(WatchRequest { collection, after_version, send_initial: after_version == 0 })
        };
        for _ in 0..if self.version == 0 { 0 } else { MAX_ROUNDS } {
            let news = match async { list::next(&mut watch(self.version).await?, true).await }.await {
                Err(error) if error.reason == Reason::Expired => break,
                news => news?,
            };
            let is_current = news.events.is_empty();
            news.events.into_iter().try_for_each(|event| Arc::make_mut(&mut self.catalog).apply(event))?;
            self.version = news.resource_version;
            if is_current {
                return Ok(());
            }
        }
        let (mut catalog, mut responses) = (Catalog::default(), watch(0).await?);
        loop {
            let response = list::next(&mut responses, true).await?;
            response.events.into_iter().try_for_each(|event| catalog.apply(event))?;
            if !response.initial_incomplete {
                (self.catalog, self.version) = (Arc::new(catalog), response.resource_version);
                return Ok(());
            }
        }
    }
}
