//! The connection to a CRI runtime, on which every call has a deadline.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use hyper_util::rt::TokioIo;
use muster_foreign_proto::cri::image_service_client::ImageServiceClient;
use muster_foreign_proto::cri::runtime_service_client::RuntimeServiceClient;
use muster_foreign_proto::cri::{AuthConfig, ImageSpec, ImageStatusRequest, PullImageRequest};
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

use crate::runtime::{Image, Images, Login};

/// Kubernetes' default for calls that move no image.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// Enough for gigabytes over a slow link. What was fetched is kept for the next try.
const PULL_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// A verbose status holds the container's whole environment twice.
const MAX_ANSWER_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub struct Client {
    channel: Channel,
    pub socket: PathBuf,
    arrivals: Arc<AtomicU64>,
}

impl Client {
    /// It dials at the first call, and again after any failure.
    pub fn new(socket: &Path) -> Self {
        let path = socket.to_owned();
        let dial = tower::service_fn(move |_| {
            let path = path.clone();
            async move { UnixStream::connect(path).await.map(TokioIo::new) }
        });
        Self {
            channel: Endpoint::from_static("http://localhost").connect_with_connector_lazy(dial),
            socket: socket.into(),
            arrivals: Arc::default(),
        }
    }

    pub fn count_arrival(&self) {
        self.arrivals.fetch_add(1, Ordering::Relaxed);
    }

    pub fn runtime(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_ANSWER_BYTES)
    }

    pub fn images(&self) -> ImageServiceClient<Channel> {
        ImageServiceClient::new(self.channel.clone())
    }
}

pub async fn call<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    call_within(CALL_TIMEOUT, call).await
}

pub async fn call_within<T>(deadline: Duration, call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    in_time(deadline, call).await?.map(Response::into_inner).map_err(plain)
}

/// For a call about something that may be gone, which is then unset.
pub async fn call_if_present<T>(
    deadline: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<Option<T>> {
    match in_time(deadline, call).await? {
        Err(status) if status.code() == Code::NotFound => Ok(None),
        other => other.map(|response| Some(response.into_inner())).map_err(plain),
    }
}

async fn in_time<T>(deadline: Duration, call: impl Future<Output = T>) -> Result<T> {
    let answer = tokio::time::timeout(deadline, call).await.ok();
    answer.with_context(|| format!("the container runtime did not answer within {} seconds", deadline.as_secs()))
}

pub fn plain(status: Status) -> anyhow::Error {
    anyhow!(muster_rpc::status::root_cause(&status))
}

pub fn image_spec(name: &str) -> Option<ImageSpec> {
    Some(ImageSpec { image: name.into(), ..ImageSpec::default() })
}

#[tonic::async_trait]
impl Images for Client {
    async fn find(&self, name: &str) -> Result<Option<Image>> {
        let found =
            call(self.images().image_status(ImageStatusRequest { image: image_spec(name), verbose: false })).await?;
        Ok(found.image.map(|image| Image {
            id: image.id,
            uid: image.uid.map(|uid| uid.value),
            user_name: image.username,
        }))
    }

    async fn pull(&self, name: &str, login: Option<&Login>) -> Result<()> {
        let auth = login.map(|Login { username, password }| AuthConfig {
            username: username.clone(),
            password: password.clone(),
            ..AuthConfig::default()
        });
        let request = PullImageRequest { image: image_spec(name), auth, ..PullImageRequest::default() };
        call_within(PULL_TIMEOUT, self.images().pull_image(request)).await.map(|_| self.count_arrival())
    }

    fn arrivals(&self) -> u64 {
        self.arrivals.load(Ordering::Relaxed)
    }
}
