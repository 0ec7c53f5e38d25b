//! Clients that read, write and watch a few ConfigMaps, and record what they see.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::StreamExt;
use muster_control::Store;
use muster_objects::{ApiError, Reason};
use muster_proto::v1::{
    Collection, CreateRequest, DeleteRequest, ListRequest, Object, Preconditions, Subresource, Target, UpdateRequest,
    WatchEventType, WatchRequest, WriteResult,
};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::record::{History, Key, Objects, Operation, Outcome, Refusal, Seen, Stored, Version, Watch, Write};

const RESOURCE: &str = "configmaps";
const NAMESPACE: &str = "default";
const KEYS: usize = 4;
/// Longer than a pause, so that a store which wakes up gets to answer what it was asked meanwhile.
const CALL_PATIENCE: Duration = Duration::from_secs(20);
const AFTER_FAILURE: Duration = Duration::from_millis(100);

pub struct Recorder {
    pub history: RefCell<History>,
    /// When each write was acknowledged.
    pub acknowledgements: RefCell<Vec<Instant>>,
    clock: Cell<u64>,
}

impl Recorder {
    pub async fn new(store: &Store) -> Self {
        let (objects, start) = list(store).await.unwrap();
        assert_eq!(objects, Objects::new());
        let history = RefCell::new(History { start, ..History::default() });
        Self { history, acknowledgements: RefCell::default(), clock: Cell::new(0) }
    }

    fn tick(&self) -> u64 {
        self.clock.replace(self.clock.get() + 1)
    }

    /// Calls at random, for ever.
    pub async fn work(&self, store: &Store, mut random: Rng, writes: bool) {
        let mut versions = [None; KEYS];
        loop {
            let (key, value) = (random.usize(..KEYS), self.tick());
            let outcome = match random.u8(..if writes { 12 } else { 3 }) {
                0 | 1 => self.record(None, async { Ok(Outcome::Got(key, get(store, key).await?)) }).await,
                2 => self.list(store).await,
                3 | 4 => self.write(store, Write::Create(key, value)).await,
                5..=7 => self.write(store, Write::Update(key, value, None)).await,
                8..=10 => self.write(store, Write::Update(key, value, versions[key])).await,
                _ => self.write(store, Write::Delete(key, versions[key].filter(|_| random.bool()))).await,
            };
            match outcome {
                Some(Outcome::Wrote(_, version) | Outcome::Got(_, Some(Stored { version, .. }))) => {
                    versions[key] = Some(version);
                }
                None | Some(Outcome::Unknown(_)) => sleep(AFTER_FAILURE).await,
                Some(_) => {}
            }
            sleep(Duration::from_millis(random.u64(..15))).await;
        }
    }

    /// Resumes each broken watch at any replica, and lists again when it must, for ever.
    pub async fn watch(&self, stores: &[Store], mut random: Rng, reached: &Cell<Version>) {
        let mut must_list = true;
        loop {
            let store = &stores[random.usize(..stores.len())];
            if must_list && let Some(Outcome::Listed(_, version)) = self.list(store).await {
                reached.set(version);
                must_list = false;
            }
            if !must_list {
                must_list = self.follow(store, reached).await.is_err_and(|error| error.reason == Reason::Expired);
            }
            sleep(AFTER_FAILURE).await;
        }
    }

    async fn follow(&self, store: &Store, reached: &Cell<Version>) -> Result<(), ApiError> {
        let request = WatchRequest { collection: collection(), after_version: reached.get(), send_initial: false };
        let mut responses = store.watch(request).await?;
        let index = self.history.borrow().watches.len();
        self.history.borrow_mut().watches.push(Watch { after: reached.get(), seen: Vec::new() });
        while let Some(response) = responses.next().await.transpose()? {
            let seen = &mut self.history.borrow_mut().watches[index].seen;
            for event in &response.events {
                let (key, Stored { value, version }) = parse(event.object.as_ref().unwrap());
                seen.push(Seen::Event(version, (key, (event.r#type() != WatchEventType::Deleted).then_some(value))));
            }
            seen.push(Seen::Progress(response.resource_version));
            reached.set(reached.get().max(response.resource_version));
        }
        Ok(())
    }

    pub async fn list(&self, store: &Store) -> Option<Outcome> {
        self.record(None, async { list(store).await.map(|(objects, version)| Outcome::Listed(objects, version)) }).await
    }

    async fn write(&self, store: &Store, write: Write) -> Option<Outcome> {
        let call = async {
            let refusal = match send(store, write).await {
                Ok(result) => {
                    self.acknowledgements.borrow_mut().push(Instant::now());
                    return Ok(Outcome::Wrote(write, result.object.unwrap().resource_version));
                }
                Err(error) if error.reason == Reason::AlreadyExists => Refusal::AlreadyExists,
                Err(error) if error.reason == Reason::NotFound => Refusal::NotFound,
                Err(error) if error.reason == Reason::Conflict => Refusal::Conflict,
                Err(error) => return Err(error),
            };
            Ok(Outcome::Refused(write, refusal))
        };
        self.record(Some(write), call).await
    }

    async fn record(
        &self,
        write: Option<Write>,
        call: impl Future<Output = Result<Outcome, ApiError>>,
    ) -> Option<Outcome> {
        let called = self.tick();
        // A write is on record from its call, since the test may end before its answer.
        let place =
            write.map(|write| self.push(Operation { called, returned: u64::MAX, outcome: Outcome::Unknown(write) }));
        let outcome = match timeout(CALL_PATIENCE, call).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(error)) if !error.is_transient() => panic!("{write:?}: {error:?}"),
            _ => return write.map(Outcome::Unknown),
        };
        let operation = Operation { called, returned: self.tick(), outcome: outcome.clone() };
        match place {
            Some(place) => self.history.borrow_mut().operations[place] = operation,
            None => drop(self.push(operation)),
        }
        Some(outcome)
    }

    fn push(&self, operation: Operation) -> usize {
        let operations = &mut self.history.borrow_mut().operations;
        operations.push(operation);
        operations.len() - 1
    }
}

fn collection() -> Option<Collection> {
    let field_selector = "metadata.name!=kube-root-ca.crt".into();
    Some(Collection { namespace: NAMESPACE.into(), field_selector, ..Collection::all(RESOURCE) })
}

fn target(key: Key) -> Target {
    Target::new(RESOURCE, NAMESPACE, &key.to_string())
}

fn parse(object: &Object) -> (Key, Stored) {
    let json: serde_json::Value = serde_json::from_slice(&object.json).unwrap();
    let number = |pointer| json.pointer(pointer).unwrap().as_str().unwrap().parse::<u64>().unwrap();
    assert_eq!(number("/metadata/resourceVersion"), object.resource_version);
    (number("/metadata/name") as Key, Stored { value: number("/data/value"), version: object.resource_version })
}

async fn get(store: &Store, key: Key) -> Result<Option<Stored>, ApiError> {
    match store.get(target(key), Subresource::Unspecified).await {
        Err(error) if error.reason == Reason::NotFound => Ok(None),
        found => Ok(Some(parse(&found?).1)),
    }
}

async fn list(store: &Store) -> Result<(Objects, Version), ApiError> {
    let page = store.list(ListRequest { collection: collection(), ..ListRequest::default() }).await?;
    Ok((page.objects.iter().map(parse).collect(), page.resource_version))
}

async fn send(store: &Store, write: Write) -> Result<WriteResult, ApiError> {
    let object = |key: Key, value: u64, version: Option<Version>| {
        let metadata = json!({"name": key.to_string(), "resourceVersion": version.map(|it| it.to_string())});
        json!({"metadata": metadata, "data": {"value": value.to_string()}}).to_string().into()
    };
    match write {
        Write::Create(key, value) => {
            let (resource, namespace) = (RESOURCE.into(), NAMESPACE.into());
            store.create(CreateRequest { resource, namespace, json: object(key, value, None), options: None }).await
        }
        Write::Update(key, value, version) => {
            let json = object(key, value, version);
            store.update(UpdateRequest { target: Some(target(key)), json, ..UpdateRequest::default() }).await
        }
        Write::Delete(key, version) => {
            let preconditions = version.map(|resource_version| Preconditions { resource_version, uid: String::new() });
            store.delete(DeleteRequest { target: Some(target(key)), preconditions, ..DeleteRequest::default() }).await
        }
    }
}
