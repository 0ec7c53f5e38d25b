//! Takes each request from its caller to its handler.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, HeaderName};
use http::request::Parts;
use http::{HeaderMap, Method, Request, StatusCode};
use hyper::body::Incoming;
use muster_control::Store;
use muster_objects::well_known::{DEFAULT_NAMESPACE, NAMESPACES};
use muster_objects::{ApiError, Reason};
use muster_proto::v1::{Subresource, Target};
use muster_rpc::{Credentials, Identity};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::catalog::{Part, Verb};
use crate::negotiate::Form;
use crate::query::Query;
use crate::render::Renderer;
use crate::reply::{self, Response};
use crate::route::{self, Address, Document, Route};
use crate::{body, delete, discovery, list, logs, openapi, watch, write};

/// For an answer, or the start of a stream. It is kube-apiserver's, which clients expect.
const DEADLINE: Duration = Duration::from_secs(60);
/// A store that takes longer is of no use to a load balancer's clients.
const READINESS_DEADLINE: Duration = Duration::from_secs(2);

pub struct Api {
    /// With the gateway's own identity.
    store: Store,
    credentials: Credentials,
    bodies: body::Budget,
    /// Anyone may ask for readiness, so only one such question at a time reaches the store.
    readiness_turn: Mutex<()>,
}

/// A request about objects, understood.
pub struct Call<'a> {
    /// Acts for the caller.
    pub store: Store,
    pub address: Address,
    pub query: Query<'a>,
    pub renderer: Renderer,
    pub content_type: &'a str,
    pub body: Bytes,
}

impl Api {
    pub fn new(store: Store, credentials: Credentials) -> Self {
        Self { store, credentials, bodies: body::Budget::default(), readiness_turn: Mutex::new(()) }
    }

    pub async fn answer(&self, caller: Option<Identity>, request: Request<Incoming>) -> Response {
        let (head, body) = request.into_parts();
        let late = |_| Err(ApiError::new(Reason::Timeout, format_args!("no answer within {DEADLINE:?}")));
        let answer = timeout(DEADLINE, self.admit(caller.as_ref(), &head, body)).await.unwrap_or_else(late);
        let response = answer.unwrap_or_else(|error| reply::failure(&error));
        let (user, code) = (caller.as_ref().map(Identity::user), response.status().as_u16());
        tracing::debug!(method = %head.method, path = ?head.uri.path(), ?user, code, "answered");
        response
    }

    async fn admit(&self, caller: Option<&Identity>, head: &Parts, body: Incoming) -> Result<Response, ApiError> {
        let route = route::parse(head.uri.path());
        let caller = match (&route, caller) {
            (Some(Route::Liveness), _) => return Ok(reply::text(StatusCode::OK, "ok")),
            (Some(Route::Readiness), _) => return Ok(self.readiness().await),
            (_, None) => return Err(ApiError::new(Reason::Unauthorized, "Unauthorized")),
            (_, Some(caller)) => caller,
        };
        // Read before anything is refused: a client that is still sending would see a reset, and not the refusal.
        let (body, _reserved) = self.bodies.read(body).await?;
        // To ignore these would grant the caller's own rights to a request that asked for fewer.
        if head.headers.keys().any(|name| name.as_str().starts_with("impersonate-")) {
            return Err(ApiError::new(Reason::Forbidden, "impersonation is not supported"));
        }
        match route {
            Some(Route::Objects(address)) => self.objects(caller, address, head, body).await,
            Some(Route::Document(document)) if matches!(head.method, Method::GET | Method::HEAD) => {
                describe(&document, head).ok_or_else(no_such_route)
            }
            Some(_) => Err(method_not_allowed(&head.method)),
            None => Err(no_such_route()),
        }
    }

    async fn objects(
        &self,
        caller: &Identity,
        address: Address,
        head: &Parts,
        body: Bytes,
    ) -> Result<Response, ApiError> {
        let query = Query::parse(head.uri.query());
        let verb = address.verb(&head.method, query.flag("watch")).ok_or_else(|| method_not_allowed(&head.method))?;
        if address.part == Some(Part::Log) {
            return logs::read(&self.store, &self.credentials, caller, &address, &query).await;
        }
        let form = Form::negotiate(header(&head.headers, ACCEPT), verb, address.part, &query)?;
        let call = Call {
            store: self.store.on_behalf_of(caller.clone()),
            renderer: Renderer::new(address.kind, form),
            content_type: header(&head.headers, CONTENT_TYPE),
            address,
            query,
            body,
        };
        match verb {
            Verb::Get => {
                let object = call.store.get(call.address.target(), call.address.subresource()).await?;
                Ok(reply::json(StatusCode::OK, call.renderer.object(&object)?))
            }
            Verb::List => list::list(call).await,
            Verb::Watch => watch::watch(call).await,
            Verb::Create if call.address.part == Some(Part::Binding) => write::bind(call).await,
            Verb::Create => write::create(call).await,
            Verb::Update => write::update(call).await,
            Verb::Patch => write::patch(call).await,
            Verb::Delete => delete::one(call).await,
            Verb::DeleteCollection => delete::collection(call).await,
        }
    }

    async fn readiness(&self) -> Response {
        let probe = async {
            let _turn = self.readiness_turn.lock().await;
            self.store.get(Target::new(NAMESPACES, "", DEFAULT_NAMESPACE), Subresource::Unspecified).await
        };
        match timeout(READINESS_DEADLINE, probe).await {
            // A refusal, too, comes from a store that is serving.
            Ok(answer) if !answer.as_ref().is_err_and(ApiError::is_transient) => reply::text(StatusCode::OK, "ok"),
            _ => reply::text(StatusCode::SERVICE_UNAVAILABLE, "the store does not answer"),
        }
    }
}

fn describe(document: &Document, head: &Parts) -> Option<Response> {
    let json = |value: serde_json::Value| reply::json(StatusCode::OK, value.to_string());
    match document {
        Document::Version => Some(json(discovery::version())),
        Document::CoreVersions => Some(json(discovery::core_versions())),
        Document::Groups => Some(json(discovery::groups())),
        Document::Group(name) => discovery::group(name).map(json),
        Document::Resources(api_version) => discovery::resources(api_version).map(json),
        Document::OpenApiV2 => Some(openapi::version_2(header(&head.headers, ACCEPT))),
        Document::OpenApiIndex => Some(json(openapi::index())),
        Document::OpenApi(api_version) => openapi::document(api_version, Query::parse(head.uri.query()).get("hash")),
    }
}

fn header(headers: &HeaderMap, name: HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn no_such_route() -> ApiError {
    ApiError::new(Reason::NotFound, "the server could not find the requested resource")
}

fn method_not_allowed(method: &Method) -> ApiError {
    ApiError::new(
        Reason::MethodNotAllowed,
        format_args!("the server does not allow {method} on the requested resource"),
    )
}
