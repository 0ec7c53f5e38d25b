//! Whole stores on loopback, each on a thread of its own, so that one can be frozen or killed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use anyhow::{Result, ensure};
use bytes::Bytes;
use muster_control::{Store, Watch};
use muster_objects::ApiError;
use muster_proto::v1::{Collection, Subresource, WatchRequest};
use muster_rpc::{Authority, Credentials, Identity, Server, Service, StoreFlags, listen};
use muster_testkit::objects::pod;
use muster_testkit::{eventually, until};
use tempfile::TempDir;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tonic::transport::Channel;

use crate::backend::memory::Memory;
use crate::backend::{Backend, Entry, Head};
use crate::replica::Seat;
use crate::replica::seat::Role;
use crate::testing::{create, pod_target, policy};

/// One store's way to a back end that others reach too.
#[derive(Clone)]
pub struct Wire {
    memory: Memory,
    pub is_cut: Arc<AtomicBool>,
    /// Commits land, and their answers never come.
    pub is_mute: Arc<AtomicBool>,
}

impl Wire {
    pub fn to(memory: &Memory) -> Self {
        Self { memory: memory.clone(), is_cut: Arc::default(), is_mute: Arc::default() }
    }

    fn memory(&mut self) -> Result<&mut Memory> {
        ensure!(!self.is_cut.load(Ordering::SeqCst), "the wire is cut");
        Ok(&mut self.memory)
    }
}

impl Backend for Wire {
    fn describe(&self) -> String {
        self.memory.describe()
    }

    fn share(&self) -> Option<Self> {
        Some(self.clone())
    }

    async fn head(&mut self) -> Result<Option<Head>> {
        self.memory()?.head().await
    }

    async fn commit(&mut self, expected: Option<Head>, next: Head, entries: Vec<Entry>) -> Result<bool> {
        let committed = self.memory()?.commit(expected, next, entries).await;
        if self.is_mute.load(Ordering::SeqCst) { std::future::pending().await } else { committed }
    }

    async fn page(&mut self, after: &str) -> Result<Vec<(String, Bytes)>> {
        self.memory()?.page(after).await
    }
}

pub struct Rig(TempDir);

/// Dropping it kills the store.
pub struct Running {
    pub address: String,
    pub seat: Arc<Seat>,
    pub store: Store,
    freezes: UnboundedSender<mpsc::Receiver<()>>,
}

impl Rig {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn credentials(&self, identity: &Identity) -> Credentials {
        let authority = Authority::load_or_create(self.0.path()).unwrap();
        Credentials::from_pems(&authority.issue(identity, &[]).unwrap()).unwrap()
    }

    pub fn client(&self, caller: &Identity, stores: &[&Running]) -> Store {
        let store = stores.iter().map(|store| store.address.clone()).collect();
        Store::connect(&self.credentials(caller), &StoreFlags { store }).unwrap()
    }

    pub fn channel(&self, caller: &Identity, store: &Running) -> Channel {
        let address = std::slice::from_ref(&store.address);
        muster_rpc::client::channel(&self.credentials(caller), &Service::Store.identity(), address).unwrap()
    }

    pub async fn start(&self, wire: &Wire) -> Running {
        let wire = wire.clone();
        self.start_with(async move || wire, None).await
    }

    pub async fn start_with<B: Backend>(
        &self,
        backend: impl AsyncFnOnce() -> B + Send + 'static,
        advertised: Option<String>,
    ) -> Running {
        let credentials = self.credentials(&Service::Store.identity());
        let ((freezes, mut orders), (started, start)) = (unbounded_channel::<mpsc::Receiver<()>>(), mpsc::channel());
        let process = async move || {
            let server = Server::new(listen(([127, 0, 0, 1], 0).into()).unwrap(), &credentials).unwrap();
            let address = server.address().unwrap().to_string();
            let seat = Seat::new(credentials, advertised.unwrap_or(address.clone()));
            started.send((address, seat.clone())).unwrap();
            let obey = async {
                while let Some(thaw) = orders.recv().await {
                    let _ = thaw.recv();
                }
            };
            tokio::select! {
                ended = crate::serve(server, seat, backend().await, policy("10.96.0.0/16"), Default::default()) => ended.unwrap(),
                () = obey => {}
            }
        };
        std::thread::spawn(|| {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(process());
        });
        let (address, seat) = start.recv().unwrap();
        until("a serving store", async || *seat.is_open.borrow(), |is_open| *is_open).await;
        let flags = StoreFlags { store: vec![address.clone()] };
        let store = Store::connect(&self.credentials(&Identity::administrator()), &flags).unwrap();
        Running { address, seat, store, freezes }
    }
}

impl Running {
    /// Stops the store, as SIGSTOP would, until the result is dropped.
    pub fn freeze(&self) -> mpsc::Sender<()> {
        let (frozen, thaw) = mpsc::channel();
        self.freezes.send(thaw).unwrap();
        frozen
    }

    pub fn writes(&self) -> bool {
        matches!(*self.seat.role.borrow(), Role::Writer(_))
    }

    pub fn follows(&self) -> bool {
        matches!(*self.seat.role.borrow(), Role::Follower(_))
    }

    pub async fn has(&self, pod: &str) -> Result<(), ApiError> {
        self.store.get(pod_target(pod), Subresource::Unspecified).await.map(drop)
    }

    pub async fn watch(&self, after_version: u64) -> Result<Watch, ApiError> {
        self.store
            .watch(WatchRequest { collection: Some(Collection::all("pods")), after_version, send_initial: false })
            .await
    }
}

/// Creates a pod, however many tries that takes. Gives a version that covers it.
pub async fn add(store: &Store, name: &str) -> u64 {
    eventually("a write", async || match store.try_writes(&[create("pods", &pod(name))]).await.remove(0) {
        muster_control::Outcome { result: Err(error), .. } if error.is_transient() => Err(error),
        known => Ok(known.catch_up_version),
    })
    .await
}
