//! `ReplicaService` over gRPC: the writer's side of following.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use muster_objects::ApiError;
use muster_proto::v1::follow_response::News;
use muster_proto::v1::replica_service_server::ReplicaService;
use muster_proto::v1::{
    ChangeList, DescribeReplicaRequest, DescribeReplicaResponse, FollowRequest, FollowResponse, SnapshotPart,
    SyncRequest, SyncResponse, WriterState,
};
use muster_rpc::status::to_status;
use muster_rpc::{Identity, Service};
use tokio::sync::watch;
use tokio::time::Instant;
use tonic::{Request, Response, Status};

use super::seat::{Reign, Role, Seat};
use crate::lease::Sight;
use crate::state::{SharedState, Snapshot};

/// How long a follower is kept waiting by a store that may be about to write, as one is that reloads after a restore.
pub const WELCOME_PATIENCE: Duration = Duration::from_secs(3);

pub struct ReplicaApi {
    seat: Arc<Seat>,
}

impl ReplicaApi {
    pub fn new(seat: Arc<Seat>) -> Self {
        Self { seat }
    }

    async fn reign(&self, patience: Duration) -> Result<Arc<Reign>, Status> {
        match self.seat.settled(patience).await {
            Role::Writer(reign) => Ok(reign),
            _ => Err(to_status(ApiError::unavailable(format_args!("{} is not the writer", self.seat.address)))),
        }
    }
}

fn authorize(caller: &Identity) -> Result<(), Status> {
    if caller.service() == Some(Service::Store) {
        return Ok(());
    }
    Err(to_status(ApiError::forbidden("replicas", "", format_args!("User {:?} is no store", caller.user()))))
}

#[tonic::async_trait]
impl ReplicaService for ReplicaApi {
    type FollowStream = BoxStream<'static, Result<FollowResponse, Status>>;

    async fn describe_replica(
        &self,
        request: Request<DescribeReplicaRequest>,
    ) -> Result<Response<DescribeReplicaResponse>, Status> {
        let (caller, seat) = (Identity::of(&request)?, &self.seat);
        if !caller.is_administrator() {
            authorize(&caller)?;
        }
        let writer = match &*seat.role.borrow() {
            Role::Writer(_) => seat.address.clone(),
            Role::Follower(writer) => writer.address.to_string(),
            Role::Seeking(_) | Role::Reader(..) => String::new(),
        };
        let (version, epoch) = (seat.state.lock().version(), seat.epoch.load(Ordering::SeqCst));
        Ok(DescribeReplicaResponse { address: seat.address.clone(), writer, version, epoch }.into())
    }

    async fn follow(&self, request: Request<FollowRequest>) -> Result<Response<Self::FollowStream>, Status> {
        authorize(&Identity::of(&request)?)?;
        let FollowRequest { address, version } = request.into_inner();
        self.seat.peers.meet(&address).map_err(|error| to_status(ApiError::bad_request(error)))?;
        let reign = self.reign(WELCOME_PATIENCE).await?;
        let lease =
            reign.lease.as_ref().ok_or_else(|| to_status(ApiError::bad_request("this store is not on etcd")))?;
        let (state, moves) = (self.seat.state.clone(), self.seat.state.lock().moves());
        let (epoch, sights) = (reign.epoch, lease.sights());
        let feed = Feed { state, moves, sights, epoch, version, snapshot: None, stranded: None, proposed: None };
        let news =
            stream::unfold(feed, async |mut feed| Some((Ok(FollowResponse { news: Some(feed.next().await) }), feed)));
        Ok(news.take_until(reign.ending.clone().wait()).boxed().into())
    }

    async fn sync(&self, request: Request<SyncRequest>) -> Result<Response<SyncResponse>, Status> {
        authorize(&Identity::of(&request)?)?;
        self.reign(Duration::ZERO).await?.confirm(Instant::now()).await.map_err(to_status)?;
        Ok(SyncResponse { version: self.seat.state.lock().version() }.into())
    }
}

/// What one follower has been sent. It reads the state's history, so a slow follower costs no queue.
struct Feed {
    state: SharedState,
    moves: watch::Receiver<()>,
    sights: watch::Receiver<Sight>,
    epoch: u64,
    version: u64,
    snapshot: Option<Snapshot>,
    stranded: Option<bool>,
    /// The epoch and version of the last proposal.
    proposed: Option<(u64, u64)>,
}

impl Feed {
    async fn next(&mut self) -> News {
        loop {
            if let Some(news) = self.unsent() {
                return news;
            }
            tokio::select! {
                Ok(()) = self.moves.changed() => {}
                Ok(()) = self.sights.changed() => {}
                else => std::future::pending().await,
            }
        }
    }

    fn unsent(&mut self) -> Option<News> {
        let state = self.state.lock();
        let Some(changes) = self.snapshot.is_none().then(|| state.changes_for_follower(self.version)).flatten() else {
            let snapshot = self.snapshot.get_or_insert_with(|| state.snapshot());
            let (version, objects) = (snapshot.version, snapshot.next_part());
            let last = self.snapshot.take_if(|snapshot| snapshot.remaining() == 0).is_some();
            self.version = version;
            return Some(News::Snapshot(SnapshotPart { version, objects, last }));
        };
        let stranded = self.sights.borrow().failure.is_some();
        if self.stranded.replace(stranded) != Some(stranded) {
            return Some(News::Writer(WriterState { epoch: self.epoch, stranded }));
        }
        if let Some(last) = changes.last() {
            self.version = last.version;
            return Some(News::Committed(ChangeList { changes }));
        }
        let proposal = state.proposal()?;
        let head = Some((proposal.epoch, proposal.version));
        (std::mem::replace(&mut self.proposed, head) != head).then(|| News::Proposed(proposal.clone()))
    }
}
