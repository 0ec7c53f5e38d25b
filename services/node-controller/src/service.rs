//! `NodeStatusService`.

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt, future};
use muster_control::Store;
use muster_objects::well_known::NODES;
use muster_objects::{ApiError, Cause, Reason};
use muster_proto::v1::node_status_service_server::NodeStatusService;
use muster_proto::v1::watch_node_statuses_response::Change;
use muster_proto::v1::{
    GetNodeStatusRequest, GetNodeStatusResponse, ListNodeStatusesRequest, ListNodeStatusesResponse, Target,
    WatchNodeStatusesRequest, WatchNodeStatusesResponse,
};
use muster_rpc::Identity;
use muster_rpc::status::to_status;
use tokio::sync::broadcast::error::RecvError;
use tonic::{Request, Response, Status};

use crate::board::{Board, not_leading};

/// About 2 MB.
const MAX_PAGE: usize = 5000;

type Answer<T> = Result<Response<T>, Status>;

pub struct Api {
    store: Store,
    board: Board,
}

impl Api {
    pub fn new(store: Store, board: Board) -> Self {
        Self { store, board }
    }

    async fn authorize(&self, caller: Identity, verb: &str, name: &str) -> Result<(), Status> {
        self.store.authorize(caller, verb, Target::new(NODES, "", name), "").await.map_err(to_status)
    }
}

#[tonic::async_trait]
impl NodeStatusService for Api {
    async fn get_node_status(&self, request: Request<GetNodeStatusRequest>) -> Answer<GetNodeStatusResponse> {
        let name = &request.get_ref().name;
        if name.is_empty() {
            return Err(to_status(ApiError::invalid("Node", "", vec![Cause::required("name", "")])));
        }
        self.authorize(Identity::of(&request)?, "get", name).await?;
        Ok(Response::new(GetNodeStatusResponse { node: Some(self.board.get(name).map_err(to_status)?) }))
    }

    async fn list_node_statuses(&self, request: Request<ListNodeStatusesRequest>) -> Answer<ListNodeStatusesResponse> {
        self.authorize(Identity::of(&request)?, "list", "").await?;
        let ListNodeStatusesRequest { limit, continue_token } = request.into_inner();
        let limit = if limit == 0 { MAX_PAGE } else { MAX_PAGE.min(limit as usize) };
        let (nodes, more) = self.board.page(&continue_token, limit).map_err(to_status)?;
        let continue_token = nodes.last().filter(|_| more).map(|last| last.name.clone()).unwrap_or_default();
        Ok(Response::new(ListNodeStatusesResponse { nodes, continue_token }))
    }

    type WatchNodeStatusesStream = BoxStream<'static, Result<WatchNodeStatusesResponse, Status>>;

    async fn watch_node_statuses(
        &self,
        request: Request<WatchNodeStatusesRequest>,
    ) -> Answer<Self::WatchNodeStatusesStream> {
        self.authorize(Identity::of(&request)?, "watch", &request.get_ref().name).await?;
        let wanted = request.into_inner().name;
        let (current, notices) = self.board.watch().map_err(to_status)?;
        let later = stream::try_unfold(notices, async |mut notices| match notices.recv().await {
            Ok(notice) => Ok(Some((notice, notices))),
            Err(RecvError::Lagged(_)) => {
                Err(to_status(ApiError::new(Reason::Expired, "the watch fell too far behind")))
            }
            Err(RecvError::Closed) => Err(to_status(not_leading())),
        });
        let responses = (stream::iter(current).map(Ok).chain(later))
            .try_filter(move |(name, _)| future::ready(wanted.is_empty() || **name == *wanted))
            .map_ok(|(name, entry)| {
                let change =
                    entry.map_or_else(|| Change::Deleted(name.to_string()), |it| Change::Updated(it.status(&name)));
                WatchNodeStatusesResponse { change: Some(change) }
            });
        Ok(Response::new(responses.boxed()))
    }
}
