//! `StoreService` over gRPC: parse, authorize, make one call, convert the answer.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use muster_objects::well_known::{COMPONENT_STATUSES, SERVICE_ACCOUNTS};
use muster_objects::{ApiError, Reason};
use muster_proto::MAX_BATCH_WRITES;
use muster_proto::v1::store_service_client::StoreServiceClient;
use muster_proto::v1::store_service_server::StoreService;
use muster_proto::v1::write::Operation;
use muster_proto::v1::{
    AuthenticateRequest, AuthenticateResponse, Candidate, CreateTokenRequest, CreateTokenResponse,
    DescribeClusterRequest, DescribeClusterResponse, ReviewRequest, ReviewResponse, Target,
};
use muster_proto::v1::{
    AuthorizeRequest, AuthorizeResponse, BatchRequest, BatchResponse, CreateRequest, CreateResponse, DeleteRequest,
    DeleteResponse, GetRequest, GetResponse, LeadRequest, LeadResponse, ListRequest, ListResponse, Object, Outcome,
    PatchRequest, PatchResponse, UpdateRequest, UpdateResponse, WatchRequest, WatchResponse, Write, WriteResult,
};
use muster_rpc::Identity;
use muster_rpc::status::{to_failure, to_status};
use muster_telemetry::{span, trace};
use tokio::sync::mpsc;
use tonic::transport::Channel;
use tonic::{Request, Response, Status, Streaming};
use tracing::Span;

use crate::access::{Access, TOKEN_REVIEWS, review};
use crate::audit::Audit;
use crate::replica::{Reign, Route, Seat, forwarded, relayed, until_broken};
use crate::state::{Filter, Start, State};
use crate::tenure::Tenure;
use crate::write::{Address, Part};
use crate::writer::{Answer, Call};
use crate::{tokens, watch};

type Reply<T> = Result<Response<T>, Status>;

/// A batch of failures with all their causes is the largest answer.
const MAX_ANSWER_BYTES: usize = 8 * 1024 * 1024;
const MAX_CANDIDATE_BYTES: usize = 255;

pub struct StoreApi {
    seat: Arc<Seat>,
    audit: Audit,
}

impl StoreApi {
    pub fn new(seat: Arc<Seat>, audit: Audit) -> Self {
        Self { seat, audit }
    }

    async fn submit(&self, reign: &Reign, call: Call) -> Result<Vec<Answer>, Status> {
        let pending = self.audit.begin(&call.caller, &call.writes);
        let answers = reign.submit(call).await;
        pending.end(&answers);
        answers.map_err(to_status)
    }

    fn opened<T>(&self, request: Request<T>) -> Result<(Identity, T), Status> {
        let caller = Identity::of(&request)?;
        if let Some(mut tenure) = Tenure::of(&caller) {
            tenure.check(&self.seat.state.lock()).map_err(to_status)?;
        }
        Ok((caller, request.into_inner()))
    }

    /// As [`Self::opened`], once this replica has seen every write that was answered before the call.
    async fn caught_up<T>(&self, request: Request<T>) -> Result<(Identity, T), Status> {
        self.seat.catch_up().await.map_err(to_status)?;
        self.opened(request)
    }

    async fn write_one<T, R, F: Future<Output = Reply<R>>>(
        &self,
        request: Request<T>,
        operation: fn(T) -> Operation,
        response: fn(Option<WriteResult>) -> R,
        forward: fn(StoreServiceClient<Channel>, Request<T>) -> F,
    ) -> Reply<R> {
        let reign = match self.seat.route(request.metadata()).await? {
            Route::Here(reign) => reign,
            Route::There(writer) => return writer.ask(forward(client(&writer.channel), forwarded(request)?)).await,
        };
        let (caller, request) = self.opened(request)?;
        let write = Write { operation: Some(operation(request)), traceparent: trace::current() };
        let call = Call { caller, writes: vec![write], fence: None, wants_objects: true };
        let answer = self.submit(&reign, call).await?.pop();
        Ok(response(answer.map(|answer| answer.result).transpose().map_err(to_status)?).into())
    }

    fn read_one(&self, caller: &Identity, request: GetRequest) -> Result<Object, ApiError> {
        let address = Address::resolve(request.target, |resource| self.seat.state.lock().kind(resource))?;
        let part = Part::parse(address.kind, request.subresource)?;
        let state = self.seat.state.lock();
        let found = state.get(address.kind, &address.key).cloned();
        let record = address.authorized(caller, &state, "get", part.name(), found)?;
        let record = if part == Part::Scale { record.as_kind(address.kind) } else { record };
        part.view(&record)
    }
}

fn client(writer: &Channel) -> StoreServiceClient<Channel> {
    StoreServiceClient::new(writer.clone()).max_decoding_message_size(MAX_ANSWER_BYTES)
}

fn authorized_filter(
    state: &State,
    caller: &Identity,
    verb: &str,
    collection: Option<muster_proto::v1::Collection>,
) -> Result<Filter, ApiError> {
    let filter = Filter::parse(collection, state)?;
    let (name, node) = (filter.name().unwrap_or_default(), filter.node().unwrap_or_default());
    Access { verb, resource: filter.kind.resource, subresource: "", namespace: &filter.namespace, name, node }
        .check(caller, state)?;
    Ok(filter)
}

/// Gives a traced write of a batch a span of its own, whose context then goes to the watchers.
fn continue_trace(write: &mut Write) -> Option<Span> {
    let parent = Some(std::mem::take(&mut write.traceparent)).filter(|parent| !parent.is_empty())?;
    let resource = muster_kinds::by_resource(write.resource())?.resource;
    let span = span!(&parent, format_args!("{} {resource}", write.verb()), otel.kind = "server");
    write.traceparent = trace::parent_text(&span);
    Some(span)
}

fn outcome(Answer { result, catch_up_version }: Answer) -> Outcome {
    let resource_version =
        result.as_ref().ok().and_then(|done| done.object.as_ref()).map_or(0, |object| object.resource_version);
    Outcome { failure: result.err().map(to_failure), resource_version, catch_up_version }
}

#[tonic::async_trait]
impl StoreService for StoreApi {
    type WatchStream = BoxStream<'static, Result<WatchResponse, Status>>;
    type LeadStream = BoxStream<'static, Result<LeadResponse, Status>>;

    async fn create(&self, request: Request<CreateRequest>) -> Reply<CreateResponse> {
        let forward = |mut writer: StoreServiceClient<_>, request| async move { writer.create(request).await };
        self.write_one(request, Operation::Create, |result| CreateResponse { result }, forward).await
    }

    async fn update(&self, request: Request<UpdateRequest>) -> Reply<UpdateResponse> {
        let forward = |mut writer: StoreServiceClient<_>, request| async move { writer.update(request).await };
        self.write_one(request, Operation::Update, |result| UpdateResponse { result }, forward).await
    }

    async fn patch(&self, request: Request<PatchRequest>) -> Reply<PatchResponse> {
        let forward = |mut writer: StoreServiceClient<_>, request| async move { writer.patch(request).await };
        self.write_one(request, Operation::Patch, |result| PatchResponse { result }, forward).await
    }

    async fn delete(&self, request: Request<DeleteRequest>) -> Reply<DeleteResponse> {
        let forward = |mut writer: StoreServiceClient<_>, request| async move { writer.delete(request).await };
        self.write_one(request, Operation::Delete, |result| DeleteResponse { result }, forward).await
    }

    async fn batch(&self, request: Request<BatchRequest>) -> Reply<BatchResponse> {
        let reign = match self.seat.route(request.metadata()).await? {
            Route::Here(reign) => reign,
            Route::There(writer) => return writer.ask(client(&writer.channel).batch(forwarded(request)?)).await,
        };
        let (caller, BatchRequest { mut writes, fence }) = self.opened(request)?;
        if writes.len() > MAX_BATCH_WRITES {
            let message = format!("writes has {} entries, and a batch takes {MAX_BATCH_WRITES}", writes.len());
            return Err(to_status(ApiError::new(Reason::RequestEntityTooLarge, message)));
        }
        let _until_answered: Vec<_> = writes.iter_mut().filter_map(continue_trace).collect();
        let answers = self.submit(&reign, Call { caller, writes, fence, wants_objects: false }).await?;
        Ok(BatchResponse { outcomes: answers.into_iter().map(outcome).collect() }.into())
    }

    async fn get(&self, request: Request<GetRequest>) -> Reply<GetResponse> {
        let (caller, request) = self.caught_up(request).await?;
        Ok(GetResponse { object: Some(self.read_one(&caller, request).map_err(to_status)?) }.into())
    }

    async fn list(&self, request: Request<ListRequest>) -> Reply<ListResponse> {
        let (caller, request) = self.caught_up(request).await?;
        let filter =
            authorized_filter(&self.seat.state.lock(), &caller, "list", request.collection).map_err(to_status)?;
        let page =
            self.seat.state.lock().list(&filter, request.resource_version, request.limit, &request.continue_token);
        Ok(page.map_err(to_status)?.into())
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Reply<Self::WatchStream> {
        let (caller, request) = self.caught_up(request).await?;
        let filter =
            authorized_filter(&self.seat.state.lock(), &caller, "watch", request.collection).map_err(to_status)?;
        let start = match request.after_version {
            _ if request.send_initial => Start::Snapshot,
            0 => Start::Now,
            version => Start::After(version),
        };
        let responses = watch::open(&self.seat.state, &caller, filter, start).map_err(to_status)?;
        Ok(responses.map_err(to_status).boxed().into())
    }

    async fn lead(&self, request: Request<Streaming<LeadRequest>>) -> Reply<Self::LeadStream> {
        let reign = match self.seat.route(request.metadata()).await? {
            Route::Here(reign) => reign,
            Route::There(writer) => {
                let answers = writer.ask(client(&writer.channel).lead(forwarded(request)?.map(until_broken))).await?;
                return Ok(answers.into_inner().map_err(relayed).take_until(writer.ending.wait()).boxed().into());
            }
        };
        let (caller, mut requests) = self.opened(request)?;
        let LeadRequest { role: name, host, address } = requests.message().await?.unwrap_or_default();
        if host.len().max(address.len()) > MAX_CANDIDATE_BYTES {
            let why = format!("host and address take at most {MAX_CANDIDATE_BYTES} bytes each");
            return Err(to_status(ApiError::bad_request(why)));
        }
        let role = reign.leaders.role_for(&caller, &name).map_err(to_status)?;
        let (announce, mut announced) = mpsc::channel(2);
        tokio::spawn(async move {
            let barrier = Call { caller, writes: Vec::new(), fence: None, wants_objects: false };
            let ending = reign.ending.clone();
            let earlier_writes_done = async move || reign.submit(barrier).await.map(drop);
            let answers = until_broken(requests).map(drop);
            let served = tokio::select! {
                served = role.serve(Candidate { host, address }, answers, &announce, earlier_writes_done) => served,
                () = ending.wait() => Err(ApiError::new(Reason::NotLeader, "the store has a new writer, or was restored")),
            };
            if let Err(error) = served {
                let _ = announce.try_send(Err(error));
            }
        });
        let announcements = stream::poll_fn(move |context| announced.poll_recv(context));
        Ok(announcements.map_ok(|fence| LeadResponse { fence: Some(fence) }).map_err(to_status).boxed().into())
    }

    async fn authorize(&self, request: Request<AuthorizeRequest>) -> Reply<AuthorizeResponse> {
        let (caller, AuthorizeRequest { verb, target, subresource, subject }) = self.caught_up(request).await?;
        let target = target.ok_or_else(|| to_status(ApiError::bad_request("target is required")))?;
        let (resource, namespace, name) = (&target.resource, &target.namespace, &target.name);
        let access = Access { verb: &verb, resource, subresource: &subresource, namespace, name, node: "" };
        access.review(&caller, subject.map(Identity::from), &self.seat.state.lock()).map_err(to_status)?;
        Ok(AuthorizeResponse {}.into())
    }

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Reply<CreateTokenResponse> {
        let (caller, request) = self.caught_up(request).await?;
        let account = Target::new(SERVICE_ACCOUNTS, &request.namespace, &request.service_account);
        let issued = tokens::issue(&self.seat.state.lock(), &caller, request, Timestamp::now());
        self.audit.token(&caller, &account, issued.as_ref().err());
        Ok(issued.map_err(to_status)?.into())
    }

    async fn authenticate(&self, request: Request<AuthenticateRequest>) -> Reply<AuthenticateResponse> {
        let (caller, AuthenticateRequest { token }) = self.caught_up(request).await?;
        let state = self.seat.state.lock();
        let access = Access { verb: "create", resource: TOKEN_REVIEWS, ..Access::default() };
        access.check(&caller, &state).map_err(to_status)?;
        let (user, _) = tokens::authenticate(&state, &token, &[], Timestamp::now()).map_err(to_status)?;
        Ok(AuthenticateResponse { user: Some(user) }.into())
    }

    async fn review(&self, request: Request<ReviewRequest>) -> Reply<ReviewResponse> {
        let (caller, request) = self.caught_up(request).await?;
        let review = review::answer(&self.seat.state.lock(), &caller, &request, Timestamp::now()).map_err(to_status)?;
        Ok(ReviewResponse { json: review.to_string().into() }.into())
    }

    async fn describe_cluster(&self, request: Request<DescribeClusterRequest>) -> Reply<DescribeClusterResponse> {
        let reign = match self.seat.route(request.metadata()).await? {
            Route::Here(reign) => reign,
            Route::There(writer) => {
                return writer.ask(client(&writer.channel).describe_cluster(forwarded(request)?)).await;
            }
        };
        let (caller, request) = self.opened(request)?;
        let access = Access { verb: "list", resource: COMPONENT_STATUSES, ..Access::default() };
        access.check(&caller, &self.seat.state.lock()).map_err(to_status)?;
        Ok(self.seat.describe(&reign, request.check_leaders).await.into())
    }
}
