//! `BackupService` over gRPC.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use muster_objects::{ApiError, Reason};
use muster_proto::v1::backup_service_client::BackupServiceClient;
use muster_proto::v1::backup_service_server::BackupService;
use muster_proto::v1::{BackupRequest, BackupResponse, BackupSummary, RestoreRequest, RestoreResponse};
use muster_rpc::Identity;
use muster_rpc::status::to_status;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tonic::{Request, Response, Status, Streaming};

use crate::journal::FORMAT;
use crate::replica::{Route, Seat, forwarded, relayed, until_broken};
use crate::writer::Contents;

/// A restore whose sender falls silent must not keep the next one out.
const PART_TIMEOUT: Duration = Duration::from_secs(30);

pub struct BackupApi {
    seat: Arc<Seat>,
    /// A restore is held in memory, so there is one at a time.
    restoring: Semaphore,
}

impl BackupApi {
    pub fn new(seat: Arc<Seat>) -> Self {
        Self { seat, restoring: Semaphore::new(1) }
    }
}

fn authorize(caller: &Identity) -> Result<(), Status> {
    let why = || format!("User {:?} is no administrator", caller.user());
    if caller.is_administrator() { Ok(()) } else { Err(to_status(ApiError::forbidden("backups", "", why()))) }
}

async fn receive(mut parts: Streaming<RestoreRequest>) -> Result<Contents, Status> {
    let unfit =
        |error: anyhow::Error| to_status(ApiError::bad_request(format_args!("cannot restore the backup: {error:#}")));
    let late =
        |_| to_status(ApiError::new(Reason::Timeout, format_args!("no part of the backup for {PART_TIMEOUT:?}")));
    let mut contents = None;
    while let Some(RestoreRequest { summary, objects }) =
        timeout(PART_TIMEOUT, parts.message()).await.map_err(late)??
    {
        let contents = match (&mut contents, summary) {
            (Some(contents), None) => contents,
            (first @ None, Some(summary)) => first.insert(Contents::new(summary).map_err(unfit)?),
            _ => return Err(unfit(anyhow::anyhow!("its summary must come first, and once"))),
        };
        for object in objects {
            contents.add(object).map_err(unfit)?;
            tokio::task::consume_budget().await;
        }
    }
    let contents = contents.ok_or_else(|| unfit(anyhow::anyhow!("it is empty")))?;
    contents.check_whole().map_err(unfit)?;
    Ok(contents)
}

#[tonic::async_trait]
impl BackupService for BackupApi {
    type BackupStream = BoxStream<'static, Result<BackupResponse, Status>>;

    async fn backup(&self, request: Request<BackupRequest>) -> Result<Response<Self::BackupStream>, Status> {
        authorize(&Identity::of(&request)?)?;
        self.seat.catch_up().await.map_err(to_status)?;
        let mut snapshot = self.seat.state.lock().snapshot();
        let mut summary =
            Some(BackupSummary { format: FORMAT, version: snapshot.version, objects: snapshot.remaining() as u64 });
        let parts = std::iter::from_fn(move || {
            let goes_on = summary.is_some() || snapshot.remaining() > 0;
            goes_on.then(|| Ok(BackupResponse { summary: summary.take(), objects: snapshot.next_part() }))
        });
        Ok(stream::iter(parts).boxed().into())
    }

    async fn restore(&self, request: Request<Streaming<RestoreRequest>>) -> Result<Response<RestoreResponse>, Status> {
        authorize(&Identity::of(&request)?)?;
        let reign = match self.seat.route(request.metadata()).await? {
            Route::Here(reign) => reign,
            // The restore itself ends this replica's following, and its answer must still come through.
            Route::There(writer) => {
                let parts = forwarded(request)?.map(until_broken);
                return BackupServiceClient::new(writer.channel).restore(parts).await.map_err(relayed);
            }
        };
        let busy = |_| to_status(ApiError::new(Reason::Conflict, "another restore is under way"));
        let _only_one = self.restoring.try_acquire().map_err(busy)?;
        let contents = receive(request.into_inner()).await?;
        let version = reign.writes.restore(contents).await.map_err(to_status)?;
        tracing::info!(version, "restored a backup");
        Ok(RestoreResponse { version }.into())
    }
}
