//! Finds the run that a log request means, and streams its log.

use std::path::PathBuf;

use anyhow::Result;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use muster_objects::{ApiError, Key};
use muster_proto::v1::{ReadLogsRequest, ReadLogsResponse};
use muster_rpc::status::to_status;
use tonic::Status;

use super::Kubelet;
use crate::logs::{Reader, Selection};
use crate::pod::history::{self, Track};
use crate::pod::memory::Memory;
use crate::pod::spec::{PodExt, Role, container_statuses};
use crate::runtime::Run;
use crate::support::blocking;

pub async fn open(
    kubelet: &Kubelet,
    request: ReadLogsRequest,
) -> Result<BoxStream<'static, Result<ReadLogsResponse, Status>>, ApiError> {
    if request.namespace.is_empty() || request.pod.is_empty() {
        return Err(ApiError::bad_request("namespace and pod are required"));
    }
    let since = request.since.map(|time| Timestamp::new(time.seconds, time.nanos)).transpose();
    let selection = Selection {
        tail_lines: request.tail_lines,
        since: since.map_err(|error| ApiError::bad_request(format_args!("since: {error}")))?,
        timestamps: request.timestamps,
        limit_bytes: Some(request.limit_bytes).filter(|limit| *limit > 0),
    };
    let (uid, pod) = kubelet.agent.pod(&Key::new(&request.namespace, &request.pod)).await?;
    let runtime = &kubelet.agent.runtime;
    // While the runtime is down, the stored status still tells which log is meant.
    let seen = if runtime.is_simulated() { None } else { runtime.observe(&uid, Some(&pod)).await.ok() };
    let run = choose(&pod, history::tracks(&pod, &seen.unwrap_or_default(), &Memory::default()), &request)?;

    let first = stream::iter([Ok(ReadLogsResponse::default())]);
    let Some(file) = runtime.log_file(&uid, &run.container, run.attempt) else { return Ok(first.boxed()) };
    let path = file.clone();
    let reader = blocking(move || Ok(Reader::open(&path, selection)?)).await.map_err(unreadable)?;
    let followed = (request.follow && run.may_be_running()).then_some(run.id);
    let rest = stream::try_unfold((Source { kubelet: kubelet.clone(), file, followed }, reader), Source::next);
    Ok(first.chain(rest.map(|piece| piece.map_err(|error| to_status(unreadable(error))))).boxed())
}

fn unreadable(error: anyhow::Error) -> ApiError {
    ApiError::internal(format_args!("cannot read the log: {error:#}"))
}

fn choose(pod: &Pod, tracks: Vec<Track>, request: &ReadLogsRequest) -> Result<Run, ApiError> {
    let pod_name = pod.name();
    let name = super::container_name(pod, &request.container)?;
    let has_init = tracks.iter().any(|track| matches!(track.role, Role::Init | Role::Sidecar));
    let track = tracks.into_iter().find(|track| track.spec.name == name);
    let track = track
        .ok_or_else(|| ApiError::bad_request(format_args!("container {name:?} is not valid for pod {pod_name}")))?;
    let status = container_statuses(pod.stored_status()).find(|status| status.name == name);
    let waiting = status.and_then(|status| status.state.as_ref()?.waiting.as_ref()?.reason.as_deref());
    if request.previous {
        // While a container waits to restart, its latest run is the one that its status calls the last.
        let is_between_runs = waiting.is_some() && track.exit_code().is_some();
        let missing = format!("previous terminated container {name:?} in pod {pod_name:?} not found");
        return if is_between_runs { track.latest } else { track.previous }
            .ok_or_else(|| ApiError::bad_request(missing));
    }
    let reason = waiting.unwrap_or(if has_init { "PodInitializing" } else { "ContainerCreating" });
    track.latest.ok_or_else(|| {
        ApiError::bad_request(format_args!("container {name:?} in pod {pod_name:?} is waiting to start: {reason}"))
    })
}

struct Source {
    kubelet: Kubelet,
    file: PathBuf,
    /// The run whose end the stream waits for.
    followed: Option<String>,
}

impl Source {
    async fn next((mut source, mut reader): (Self, Reader)) -> Result<Option<(ReadLogsResponse, (Self, Reader))>> {
        loop {
            let grown = source.followed.is_some().then(|| source.kubelet.log_changes.after_now(&source.file));
            let piece;
            (piece, reader) = blocking(move || Ok((reader.next_piece()?, reader))).await?;
            if let Some(data) = piece {
                return Ok(Some((ReadLogsResponse { data: data.into() }, (source, reader))));
            }
            let Some((id, grown)) = source.followed.as_ref().zip(grown).filter(|_| !reader.is_spent()) else {
                return Ok(None);
            };
            tokio::select! {
                () = grown => {}
                // What it wrote last is read on the next round.
                () = source.kubelet.agent.runtime.ended(id) => source.followed = None,
            }
        }
    }
}
