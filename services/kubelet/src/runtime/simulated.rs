//! A runtime in which nothing runs: containers are running at once, and init containers have finished.
//!
//! A settled pod's stored status is its only record, so it costs no more than its address, and it survives a restart.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use super::{Exit, Fault, Launch, Observed, Run, Runtime, Sandbox, State, Uid};
use crate::machine::network::PodRange;
use crate::pod::history;
use crate::pod::spec::{PodExt, Role};
use crate::support::lock;

pub struct Simulated {
    range: PodRange,
    book: Mutex<Book>,
}

struct Book {
    unsettled: HashMap<Uid, Observed>,
    /// The pods that have a sandbox.
    addresses: HashMap<Uid, Ipv4Addr>,
    last_address: Ipv4Addr,
}

impl Simulated {
    pub fn new(range: PodRange) -> Self {
        let book = Book { unsettled: HashMap::new(), addresses: HashMap::new(), last_address: range.first };
        Self { range, book: book.into() }
    }

    fn change(&self, uid: &Uid, change: impl FnOnce(&mut Observed)) -> Result<()> {
        lock(&self.book).unsettled.get_mut(uid).map(change);
        Ok(())
    }
}

fn sandbox(address: Option<String>) -> Sandbox {
    Sandbox { id: "sandbox".into(), ready: true, address, ..Sandbox::default() }
}

fn from_status(pod: &Pod) -> Observed {
    let sandbox = sandbox(pod.status.as_ref().and_then(|status| status.pod_ip.clone()));
    let recorded = pod.containers().filter_map(|(_, container)| history::recorded(pod, &container.name).0);
    let runs: Vec<_> = recorded.map(|run| Run { sandbox: sandbox.id.clone(), ..run }).collect();
    Observed { sandboxes: runs.iter().any(Run::may_be_running).then_some(sandbox).into_iter().collect(), runs }
}

#[tonic::async_trait]
impl Runtime for Simulated {
    fn version(&self) -> String {
        concat!("simulated://", env!("CARGO_PKG_VERSION")).into()
    }

    fn is_simulated(&self) -> bool {
        true
    }

    fn unsupported(&self, _: &Pod) -> Vec<String> {
        Vec::new()
    }

    async fn pods(&self) -> Result<Vec<Uid>> {
        Ok(lock(&self.book).addresses.keys().cloned().collect())
    }

    async fn observe(&self, uid: &Uid, pod: Option<&Pod>) -> Result<Observed> {
        let mut book = lock(&self.book);
        if let Some(known) = book.unsettled.get(uid) {
            return Ok(known.clone());
        }
        let seen = pod.map(from_status).unwrap_or_default();
        if let Some(address) = seen.ready_sandbox().and_then(|sandbox| sandbox.address.as_ref()?.parse().ok()) {
            book.addresses.insert(uid.clone(), address);
        }
        book.unsettled.insert(uid.clone(), seen.clone());
        Ok(seen)
    }

    fn settled(&self, uid: &Uid) {
        let unsettled = &mut lock(&self.book).unsettled;
        unsettled.remove(uid);
        if unsettled.is_empty() {
            unsettled.shrink_to_fit();
        }
    }

    async fn start_sandbox(&self, uid: &Uid, _: &Pod, _: u32) -> Result<(), Fault> {
        let mut book = lock(&self.book);
        let free =
            self.range.next_free(book.last_address, |address| book.addresses.values().any(|taken| *taken == address));
        let address =
            free.ok_or_else(|| Fault::new(Fault::SANDBOX, format_args!("no address is free in {}", self.range)))?;
        book.last_address = address;
        book.addresses.insert(uid.clone(), address);
        book.unsettled.entry(uid.clone()).or_default().sandboxes = vec![sandbox(Some(address.to_string()))];
        Ok(())
    }

    async fn stop_sandbox(&self, uid: &Uid, _: &str) -> Result<()> {
        lock(&self.book).addresses.remove(uid);
        self.change(uid, |pod| pod.sandboxes.clear())
    }

    async fn remove_sandbox(&self, uid: &Uid, id: &str) -> Result<()> {
        self.stop_sandbox(uid, id).await
    }

    async fn start(&self, uid: &Uid, launch: Launch<'_>) -> Result<(), Fault> {
        let name = &launch.container.name;
        let is_init = launch.pod.containers().any(|(role, each)| role == Role::Init && each.name == *name);
        let run = Run {
            started: Some(Timestamp::now()),
            state: if is_init { State::Exited(Exit::now(0)) } else { State::Running },
            ..launch.run(format!("simulated://{:016x}", fastrand::u64(..)))
        };
        lock(&self.book).unsettled.entry(uid.clone()).or_default().runs.push(run);
        Ok(())
    }

    async fn stop(&self, uid: &Uid, id: &str, _: Duration) -> Result<()> {
        self.change(uid, |pod| {
            let running = pod.runs.iter_mut().filter(|run| run.id == id && run.may_be_running());
            running.for_each(|run| run.state = State::Exited(Exit::now(0)));
        })
    }

    async fn ended(&self, _: &str) {}

    async fn remove(&self, uid: &Uid, id: &str) -> Result<()> {
        self.change(uid, |pod| pod.runs.retain(|run| run.id != id))
    }

    fn log_file(&self, _: &Uid, _: &str, _: u32) -> Option<PathBuf> {
        None
    }

    async fn forget(&self, uid: &Uid) -> Result<()> {
        lock(&self.book).addresses.remove(uid);
        self.settled(uid);
        Ok(())
    }
}
