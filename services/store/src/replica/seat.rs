//! What this replica is at the moment, as its gRPC handlers see it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use muster_objects::ApiError;
use muster_proto::v1::replica_service_client::ReplicaServiceClient;
use muster_proto::v1::{DescribeClusterResponse, SyncRequest};
use muster_rpc::status::{from_status, to_status};
use muster_rpc::{Credentials, Identity, Shedding};
use muster_telemetry::trace;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::transport::Channel;
use tonic::{Request, Status, Streaming};

use super::peers::Peers;
use crate::journal::RETRY;
use crate::leaders::Leaders;
use crate::lease::Lease;
use crate::state::{SharedState, State};
use crate::writer::{Answer, Call, Writes, gone};

/// How long a call waits for there to be a writer. It covers a takeover.
const PATIENCE: Duration = Duration::from_secs(5);
/// Marks a call that a follower has passed on, so that two with outdated views cannot pass it back and forth.
const FORWARDED: &str = "muster-forwarded";

pub struct Seat {
    pub state: SharedState,
    pub address: String,
    /// The certificate of the cluster's authority, as PEM.
    pub(super) authority: Arc<str>,
    pub shedding: Shedding,
    pub(super) peers: Arc<Peers>,
    /// The highest that this replica has seen, or has tried to start.
    pub(super) epoch: AtomicU64,
    pub(super) role: watch::Sender<Role>,
    pub(super) is_open: watch::Sender<bool>,
}

#[derive(Clone)]
pub(super) enum Role {
    /// It has no writer, for this reason.
    Seeking(ApiError),
    Writer(Arc<Reign>),
    Follower(Upstream),
    /// The back end is too full for any store to take over, but can be read.
    Reader(Option<Arc<Lease>>, ApiError),
}

/// Resolves once the role that it belongs to is over.
#[derive(Clone)]
pub struct Ending(watch::Receiver<()>);

impl Ending {
    /// It ends when the first half is dropped.
    pub(super) fn new() -> (watch::Sender<()>, Self) {
        let (lasts, ending) = watch::channel(());
        (lasts, Self(ending))
    }

    pub async fn wait(mut self) {
        let _ = self.0.changed().await;
    }
}

/// One spell as the writer.
pub struct Reign {
    pub writes: Writes,
    pub leaders: Leaders,
    pub ending: Ending,
    pub(super) epoch: u64,
    /// `None` if no other store can reach the back end.
    pub(super) lease: Option<Arc<Lease>>,
    pub(super) peers: Arc<Peers>,
    /// Its name in messages.
    pub(super) backend: String,
}

impl Reign {
    /// As [`Writes::submit`]. A refusal, or a write that changes nothing, is a read, and must be as fresh as one.
    pub async fn submit(&self, call: Call) -> Result<Vec<Answer>, ApiError> {
        let began = Instant::now();
        let answers = self.writes.submit(call).await?;
        self.confirm(began).await.map(|()| answers)
    }

    /// Succeeds if no other store had written by `moment`: the back end says so, or else every known replica does.
    pub(super) async fn confirm(&self, moment: Instant) -> Result<(), ApiError> {
        let Some(lease) = &self.lease else { return Ok(()) };
        let confirmed = async {
            let Err(error) = lease.cover(moment).await else { return Ok(()) };
            let unsure = |doubt| ApiError::unavailable(format_args!("{error}, and {doubt}"));
            self.peers.vouch_for(self.epoch).await.map_err(unsure)
        };
        tokio::select! {
            biased;
            confirmed = confirmed => confirmed,
            () = self.ending.clone().wait() => Err(gone()),
        }
    }
}

/// A follower's way to the writer.
#[derive(Clone)]
pub struct Upstream {
    pub channel: Channel,
    pub ending: Ending,
    pub(super) address: Arc<str>,
}

impl Upstream {
    /// Waits for the writer's answer for as long as it is followed.
    pub async fn ask<T>(&self, call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        tokio::select! {
            biased;
            answer = call => answer.map_err(relayed),
            () = self.ending.clone().wait() => Err(to_status(gone())),
        }
    }
}

/// Where a write goes.
pub enum Route {
    Here(Arc<Reign>),
    There(Upstream),
}

pub(super) fn no_writer() -> ApiError {
    ApiError::unavailable("this replica of the store has no writer at the moment")
}

impl Seat {
    pub fn new(credentials: Credentials, address: String) -> Arc<Self> {
        Arc::new(Self {
            state: SharedState::new(State::new(0)),
            address,
            authority: credentials.authority().clone(),
            shedding: Shedding::default(),
            peers: Arc::new(Peers::new(credentials)),
            epoch: AtomicU64::new(0),
            role: watch::Sender::new(Role::Seeking(no_writer())),
            is_open: watch::Sender::new(false),
        })
    }

    /// Resolves once the replica is fit to take calls.
    pub async fn opened(&self) {
        let _ = self.is_open.subscribe().wait_for(|is_open| *is_open).await;
    }

    /// The role, once there is one or after `patience`.
    pub(super) async fn settled(&self, patience: Duration) -> Role {
        let _ = timeout(patience, self.role.subscribe().wait_for(|role| !matches!(role, Role::Seeking(_)))).await;
        self.role.borrow().clone()
    }

    pub async fn route(&self, metadata: &MetadataMap) -> Result<Route, Status> {
        match self.settled(PATIENCE).await {
            Role::Writer(reign) => Ok(Route::Here(reign)),
            Role::Follower(_) if metadata.contains_key(FORWARDED) => Err(to_status(gone())),
            Role::Follower(writer) => Ok(Route::There(writer)),
            Role::Seeking(why) | Role::Reader(_, why) => Err(to_status(why)),
        }
    }

    pub async fn describe(&self, reign: &Reign, check_leaders: bool) -> DescribeClusterResponse {
        let peers = async { if check_leaders { self.peers.roll_call(&self.address).await } else { Vec::new() } };
        let (roles, peers) = tokio::join!(reign.leaders.describe(check_leaders), peers);
        let failure = reign.lease.as_ref().and_then(|lease| lease.sights().borrow().failure.clone());
        let state = self.state.lock();
        DescribeClusterResponse {
            backend: reign.backend.clone(),
            backend_failure: failure.map(|error| error.message).unwrap_or_default(),
            version: state.version(),
            objects: state.count() as u64,
            writer: self.address.clone(),
            peers,
            roles,
        }
    }

    /// Succeeds once the state holds every write that any replica had answered when this was called.
    pub async fn catch_up(&self) -> Result<(), ApiError> {
        let (began, mut roles, mut last_failure) = (Instant::now(), self.role.subscribe(), None);
        loop {
            let role = roles.borrow_and_update().clone();
            let attempt = async {
                if last_failure.is_some() {
                    sleep(RETRY).await;
                }
                self.catch_up_as(&role, began).await
            };
            let failure = tokio::select! {
                biased;
                _ = roles.changed() => continue,
                caught_up = attempt => match caught_up {
                    Ok(()) => return Ok(()),
                    Err(error) => error,
                },
                () = sleep_until(began + PATIENCE) => return Err(last_failure.unwrap_or_else(no_writer)),
            };
            last_failure = Some(failure);
        }
    }

    async fn catch_up_as(&self, role: &Role, began: Instant) -> Result<(), ApiError> {
        match role {
            Role::Seeking(why) => Err(why.clone()),
            Role::Writer(reign) => reign.confirm(began).await,
            Role::Reader(None, _) => Ok(()),
            Role::Reader(Some(lease), _) => lease.cover(began).await,
            Role::Follower(writer) => {
                let synced = ReplicaServiceClient::new(writer.channel.clone()).sync(SyncRequest {}).await;
                let (version, mut moves) = (synced.map_err(from_status)?.get_ref().version, self.state.lock().moves());
                while self.state.lock().version() < version {
                    let _ = moves.changed().await;
                }
                Ok(())
            }
        }
    }
}

/// The same call, for the writer to judge as the caller's.
pub fn forwarded<T>(request: Request<T>) -> Result<Request<T>, Status> {
    let caller = Identity::of(&request)?;
    let mut request = Request::new(request.into_inner());
    let metadata = request.metadata_mut();
    caller.pass_on(metadata);
    metadata.insert(FORWARDED, AsciiMetadataValue::from_static("1"));
    if let Some(parent) = trace::current().parse().ok().filter(|parent: &AsciiMetadataValue| !parent.is_empty()) {
        metadata.insert(trace::HEADER, parent);
    }
    Ok(request)
}

/// The writer's error as it was, and a broken connection to it as UNAVAILABLE.
pub fn relayed(status: Status) -> Status {
    to_status(from_status(status))
}

pub fn until_broken<T>(requests: Streaming<T>) -> impl Stream<Item = T> + Unpin {
    requests.scan((), |(), request| std::future::ready(request.ok()))
}
