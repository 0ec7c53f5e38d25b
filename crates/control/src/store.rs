//! The client of `StoreService`.

use std::time::Duration;

use futures_util::Stream;
use futures_util::stream::{BoxStream, StreamExt};
use muster_objects::{ApiError, Reason};
use muster_proto::v1::store_service_client::StoreServiceClient;
use muster_proto::v1::{AuthenticateRequest, CreateTokenRequest, CreateTokenResponse, ReviewRequest};
use muster_proto::v1::{
    AuthorizeRequest, BatchRequest, CreateRequest, DeleteRequest, Fence, GetRequest, LeadRequest, LeadResponse,
    ListRequest, ListResponse, Object, PatchRequest, Subresource, Target, UpdateRequest, WatchRequest, WatchResponse,
    Write, WriteResult,
};
use muster_proto::v1::{DescribeClusterRequest, DescribeClusterResponse};
use muster_proto::{MAX_BATCH_WRITES, MAX_MESSAGE_BYTES};
use muster_rpc::status::{from_failure, from_status};
use muster_rpc::{Credentials, Identity, Service, StoreFlags};
use muster_telemetry::trace;
use prost::Message;
use tokio::time::Instant;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

use crate::Backoff;

/// A batch of failures with all their causes is the largest answer.
const MAX_ANSWER_BYTES: usize = 8 * 1024 * 1024;
/// It covers the loss of a replica.
const READ_PATIENCE: Duration = Duration::from_secs(5);

/// The responses of a watch.
pub type Watch = BoxStream<'static, Result<WatchResponse, ApiError>>;

/// How one write of a batch ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// The object's version afterwards.
    pub result: Result<u64, ApiError>,
    /// A mirror of the whole resource that has reached this version has seen the write, or whatever made it fail.
    pub catch_up_version: u64,
}

/// A connection to the store. Clones share it, and every call has a deadline.
#[derive(Clone)]
pub struct Store {
    client: StoreServiceClient<Channel>,
    caller: Option<Identity>,
    fence: Option<Fence>,
    has_replicas: bool,
}

impl Store {
    /// It dials at the first call, and again after any failure.
    pub fn connect(credentials: &Credentials, flags: &StoreFlags) -> anyhow::Result<Self> {
        let channel = muster_rpc::client::channel(credentials, &Service::Store.identity(), &flags.store)?;
        let client = StoreServiceClient::new(channel).max_decoding_message_size(MAX_ANSWER_BYTES);
        Ok(Self { client, caller: None, fence: None, has_replicas: flags.store.len() > 1 })
    }

    /// A client whose calls the store judges as the caller's.
    pub fn on_behalf_of(&self, caller: Identity) -> Self {
        Self { client: self.client.clone(), caller: Some(caller), fence: None, has_replicas: self.has_replicas }
    }

    /// A client whose batches fail once the term has ended.
    pub(crate) fn fenced(&self, fence: Fence) -> Self {
        Self { fence: Some(fence), ..self.clone() }
    }

    pub async fn get(&self, target: Target, subresource: Subresource) -> Result<Object, ApiError> {
        let request = GetRequest { target: Some(target), subresource: subresource.into() };
        present(self.read(request, |mut client, request| async move { client.get(request).await }).await?.object)
    }

    pub async fn list(&self, request: ListRequest) -> Result<ListResponse, ApiError> {
        self.read(request, |mut client, request| async move { client.list(request).await }).await
    }

    pub async fn create(&self, request: CreateRequest) -> Result<WriteResult, ApiError> {
        present(answer(self.client.clone().create(self.request(request)).await)?.result)
    }

    pub async fn update(&self, request: UpdateRequest) -> Result<WriteResult, ApiError> {
        present(answer(self.client.clone().update(self.request(request)).await)?.result)
    }

    pub async fn patch(&self, request: PatchRequest) -> Result<WriteResult, ApiError> {
        present(answer(self.client.clone().patch(self.request(request)).await)?.result)
    }

    pub async fn delete(&self, request: DeleteRequest) -> Result<WriteResult, ApiError> {
        present(answer(self.client.clone().delete(self.request(request)).await)?.result)
    }

    /// One watch, with no resuming. [`crate::Feed`] keeps one going.
    pub async fn watch(&self, request: WatchRequest) -> Result<Watch, ApiError> {
        let responses = self.read(request, |mut client, request| async move { client.watch(request).await }).await?;
        Ok(responses.map(|response| response.map_err(from_status)).boxed())
    }

    /// Succeeds if `caller` may do this. Administrators pass without a call, so they can inspect a service while the
    /// store is down.
    pub async fn authorize(
        &self,
        caller: Identity,
        verb: &str,
        target: Target,
        subresource: &str,
    ) -> Result<(), ApiError> {
        if caller.is_administrator() {
            return Ok(());
        }
        let question = AuthorizeRequest {
            verb: verb.into(),
            target: Some(target),
            subresource: subresource.into(),
            subject: Some((&caller).into()),
        };
        self.read(question, |mut client, request| async move { client.authorize(request).await }).await.map(drop)
    }

    /// A new token for a service account. Keep it out of logs.
    pub async fn token(&self, request: CreateTokenRequest) -> Result<CreateTokenResponse, ApiError> {
        self.read(request, |mut client, request| async move { client.create_token(request).await }).await
    }

    /// The holder of a token for the API.
    pub async fn authenticate(&self, token: &str) -> Result<Identity, ApiError> {
        let request = AuthenticateRequest { token: token.into() };
        let answer = self.read(request, |mut client, request| async move { client.authenticate(request).await });
        present(answer.await?.user).map(Identity::from)
    }

    /// The review with its status, as JSON.
    pub async fn review(&self, request: ReviewRequest) -> Result<prost::bytes::Bytes, ApiError> {
        Ok(self.read(request, |mut client, request| async move { client.review(request).await }).await?.json)
    }

    pub async fn describe_cluster(&self, check_leaders: bool) -> Result<DescribeClusterResponse, ApiError> {
        let request = DescribeClusterRequest { check_leaders };
        self.read(request, |mut client, request| async move { client.describe_cluster(request).await }).await
    }

    /// Tries each write once, in order, in as few calls as hold them. There is one outcome for each write.
    pub async fn try_writes(&self, writes: &[Write]) -> Vec<Outcome> {
        let mut outcomes = Vec::with_capacity(writes.len());
        while outcomes.len() < writes.len() {
            let batch = first_batch(&writes[outcomes.len()..]);
            match self.batch(batch).await {
                Ok(answered) => outcomes.extend(answered),
                Err(error) => {
                    // While the store is away, the batches that follow would each wait out a deadline of their own.
                    let failed = if error.is_transient() { writes.len() } else { outcomes.len() + batch.len() };
                    outcomes.resize(failed, Outcome { result: Err(error), catch_up_version: 0 });
                }
            }
        }
        outcomes
    }

    /// As [`Self::try_writes`], but repeats each write until its outcome is known. So each must be safe to repeat: a
    /// create names its object, and may then end as "AlreadyExists".
    pub async fn write(&self, writes: &[Write]) -> Vec<Outcome> {
        self.write_repeating(writes, |_| true).await
    }

    /// As [`Self::write`], but a write that `keeps` rejects is tried only once.
    pub(crate) async fn write_repeating(&self, writes: &[Write], keeps: impl Fn(&Write) -> bool) -> Vec<Outcome> {
        let mut outcomes = self.try_writes(writes).await;
        for failures in 1.. {
            let is_open = |outcome: &Outcome| outcome.result.as_ref().is_err_and(ApiError::is_transient);
            let (open, again): (Vec<_>, Vec<_>) = (outcomes.iter_mut().zip(writes))
                .filter(|(outcome, write)| is_open(outcome) && keeps(write))
                .map(|(outcome, write)| (outcome, write.clone()))
                .unzip();
            match open.first() {
                None => break,
                Some(Outcome { result: Err(error), .. }) if failures == 1 => tracing::warn!(%error, "repeating writes"),
                Some(_) => {}
            }
            Backoff::RECONNECT.wait(failures).await;
            for (slot, outcome) in open.into_iter().zip(self.try_writes(&again).await) {
                *slot = outcome;
            }
        }
        outcomes
    }

    pub(crate) async fn stand(
        &self,
        requests: impl Stream<Item = LeadRequest> + Send + 'static,
    ) -> Result<tonic::Streaming<LeadResponse>, ApiError> {
        answer(self.client.clone().lead(requests).await)
    }

    /// Repeats a read that failed on its way, if there is another replica that it may reach.
    async fn read<M: Clone, T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        message: M,
        call: impl Fn(StoreServiceClient<Channel>, Request<M>) -> F,
    ) -> Result<T, ApiError> {
        let (give_up, mut failures) = (Instant::now() + READ_PATIENCE, 0);
        loop {
            match answer(call(self.client.clone(), self.request(message.clone())).await) {
                Err(ApiError { reason: Reason::ServiceUnavailable | Reason::Timeout, .. })
                    if self.has_replicas && Instant::now() < give_up =>
                {
                    failures += 1
                }
                ended => return ended,
            }
            Backoff::RECONNECT.wait(failures).await;
        }
    }

    async fn batch(&self, writes: &[Write]) -> Result<Vec<Outcome>, ApiError> {
        let request = self.request(BatchRequest { writes: writes.to_vec(), fence: self.fence.clone() });
        let outcomes = answer(self.client.clone().batch(request).await)?.outcomes;
        if outcomes.len() != writes.len() {
            return Err(ApiError::internal("the store did not answer each write of a batch"));
        }
        let read = |outcome: muster_proto::v1::Outcome| Outcome {
            result: outcome.failure.map_or(Ok(outcome.resource_version), |failure| Err(from_failure(failure))),
            catch_up_version: outcome.catch_up_version,
        };
        Ok(outcomes.into_iter().map(read).collect())
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if let Some(caller) = &self.caller {
            caller.pass_on(request.metadata_mut());
        }
        if let Some(parent) = trace::current().parse().ok().filter(|parent: &AsciiMetadataValue| !parent.is_empty()) {
            request.metadata_mut().insert(trace::HEADER, parent);
        }
        request
    }
}

fn answer<T>(response: Result<Response<T>, Status>) -> Result<T, ApiError> {
    response.map(Response::into_inner).map_err(from_status)
}

fn present<T>(field: Option<T>) -> Result<T, ApiError> {
    field.ok_or_else(|| ApiError::internal("the store's answer is empty"))
}

/// The longest start of `writes` that fills at most half a message, and at least one write.
fn first_batch(writes: &[Write]) -> &[Write] {
    let mut bytes = 0;
    let fitting = writes.iter().take(MAX_BATCH_WRITES).take_while(|write| {
        bytes += write.encoded_len();
        bytes <= MAX_MESSAGE_BYTES / 2
    });
    &writes[..fitting.count().max(1)]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::writes;

    #[test]
    fn batches_are_bounded_in_count_and_bytes() {
        let sized = |bytes: usize, count: usize| vec![writes::create("pods", "a", &"x".repeat(bytes)); count];
        assert_eq!(first_batch(&sized(10, 2000)).len(), MAX_BATCH_WRITES);
        assert_eq!(first_batch(&sized(1_000_000, 10)).len(), 2);
        assert_eq!(first_batch(&sized(3_000_000, 2)).len(), 1);
    }
}
