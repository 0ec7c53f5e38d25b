//! Takes each request from its caller to its handler.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_TYPE, HeaderName};
use http::request::Parts;
use http::{HeaderMap, Method, Request, StatusCode};
use muster_control::Store;
use muster_objects::well_known::{DEFAULT_NAMESPACE, NAMESPACES};
use muster_objects::{ApiError, Reason};
use muster_proto::v1::{Subresource, Target};
use muster_rpc::{Credentials, Identity};
use muster_telemetry::{metrics, span, trace};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};
use tracing::{Instrument, Span};

use crate::authenticate::{Tokens, impersonated};
use crate::body::RequestBody;
use crate::catalog::{Part, Verb};
use crate::definitions::Definitions;
use crate::describe::describe;
use crate::negotiate::{Form, prefers_yaml};
use crate::overview::{self, Overview};
use crate::query::Query;
use crate::rate::Rates;
use crate::render::Renderer;
use crate::reply::{self, Response};
use crate::reviews::Question;
use crate::route::{self, Address, Route};
use crate::share::Pool;
use crate::tunnel::Tunnels;
use crate::{body, delete, encoding, list, logs, watch, write};

/// For an answer, or the start of a stream. It is kube-apiserver's, which clients expect.
const DEADLINE: Duration = Duration::from_secs(60);
/// A store that takes longer is of no use to a load balancer's clients.
const READINESS_DEADLINE: Duration = Duration::from_secs(2);

pub struct Api {
    /// With the gateway's own identity.
    store: Store,
    credentials: Credentials,
    bodies: Pool,
    watches: Pool,
    rates: Rates,
    tunnels: Tunnels,
    tokens: Tokens,
    definitions: Definitions,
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

/// Any word can be sent as a method.
fn known_name(method: &http::Method) -> &'static str {
    ["GET", "POST", "PUT", "PATCH", "DELETE"].into_iter().find(|name| method == name).unwrap_or("_OTHER")
}

impl Api {
    pub fn new(store: Store, credentials: Credentials) -> Self {
        Self {
            store,
            credentials,
            bodies: body::budget(),
            watches: watch::budget(),
            rates: Rates::default(),
            tunnels: Tunnels::default(),
            tokens: Tokens::default(),
            definitions: Definitions::default(),
            readiness_turn: Mutex::new(()),
        }
    }

    /// The holder of a request's bearer token, if it has a good one.
    pub async fn token_holder(&self, headers: &HeaderMap) -> Result<Option<Identity>, ApiError> {
        let late = |_| Err(ApiError::new(Reason::Timeout, format_args!("cannot check the token within {DEADLINE:?}")));
        timeout(DEADLINE, self.tokens.holder(&self.store, headers)).await.unwrap_or_else(late)
    }

    pub async fn answer(&self, caller: Option<Identity>, request: Request<impl RequestBody>) -> Response {
        let (head, body) = request.into_parts();
        let late = |_| Err(ApiError::new(Reason::Timeout, format_args!("no answer within {DEADLINE:?}")));
        let (began, method) = (Instant::now(), known_name(&head.method));
        // Strangers and health checks start no trace.
        let span = caller.as_ref().map_or_else(Span::none, |caller| {
            let parent = head.headers.get(trace::HEADER).and_then(|parent| parent.to_str().ok()).unwrap_or_default();
            span!(parent, method, otel.kind = "server", url.path = ?head.uri.path(), user = ?caller.user())
        });
        let admitted = self.admit(caller.as_ref(), &head, body).instrument(span.clone());
        let answer = timeout(DEADLINE, admitted).await.unwrap_or_else(late);
        let response = answer.unwrap_or_else(|error| reply::failure(&error));
        let (user, code) = (caller.as_ref().map(Identity::user), response.status().as_u16());
        metrics::http_request(method, code, began.elapsed());
        tracing::debug!(parent: &span, method = %head.method, path = ?head.uri.path(), ?user, code, "answered");
        encoding::compressed_if_worthwhile(response, header(&head.headers, ACCEPT_ENCODING))
    }

    async fn admit(
        &self,
        caller: Option<&Identity>,
        head: &Parts,
        body: impl RequestBody,
    ) -> Result<Response, ApiError> {
        let (asset, route) = (overview::asset(head.uri.path()), route::parse(head.uri.path()));
        let is_public = asset.is_some() || matches!(route, Some(Route::Liveness | Route::Readiness));
        let Some(caller) = caller.filter(|_| !is_public) else {
            body::discard(body).await;
            return match (asset, route) {
                (Some(asset), _) => only(Method::GET, head).map(|()| asset),
                (_, Some(Route::Liveness)) => Ok(healthy(head, &["ping"])),
                (_, Some(Route::Readiness)) => Ok(self.readiness(head).await),
                _ => Err(ApiError::new(Reason::Unauthorized, "Unauthorized")),
            };
        };
        // Read before anything is refused: a client that is still sending would see a reset, and not the refusal.
        let (body, _reserved) = body::read(body, self.bodies.share(caller.user())).await?;
        self.rates.admit(caller.user())?;
        let caller = &impersonated(&self.store, caller, &head.headers).await?;
        if let Some(question) = Question::at(head.uri.path()) {
            only(Method::POST, head)?;
            let store = self.store.on_behalf_of(caller.clone());
            return question.answer(&store, header(&head.headers, CONTENT_TYPE), body).await;
        }
        if let Some(asked) = crate::metrics::Asked::at(head.uri.path()) {
            only(Method::GET, head)?;
            return asked.answer(&self.store, &self.credentials, caller, head).await;
        }
        if let Some(overview) = Overview::at(head.uri.path()) {
            only(Method::GET, head)?;
            let (query, watches) = (Query::parse(head.uri.query()), self.watches.share(caller.user()));
            // Boxed, so that other requests do not hold room for it.
            return Box::pin(overview.answer(&self.store, &self.credentials, caller, &query, watches)).await;
        }
        let route = if route.is_some() { route } else { self.definitions.route(&self.store, head.uri.path()).await? };
        match route {
            Some(Route::Objects(address)) => self.objects(caller, address, head, body).await,
            Some(Route::Document(document)) if matches!(head.method, Method::GET | Method::HEAD) => {
                let (accept, query) = (header(&head.headers, ACCEPT), Query::parse(head.uri.query()));
                describe(&document, accept, &query, &self.definitions, &self.store).await?.ok_or_else(no_such_route)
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
        let query = Query::parse(head.uri.query()).sent_by(header(&head.headers, http::header::USER_AGENT));
        let verb = address.verb(&head.method, query.flag("watch")).ok_or_else(|| method_not_allowed(&head.method))?;
        if address.part == Some(Part::Log) {
            return logs::read(&self.store, &self.credentials, caller, &address, &query).await;
        }
        if let Some(part) = address.part.filter(|part| part.is_tunnel()) {
            self.store.authorize(caller.clone(), "create", address.target(), part.name()).await?;
            return self.tunnels.open(&self.store, &self.credentials, &address, &query, head).await;
        }
        let form = Form::negotiate(header(&head.headers, ACCEPT), verb, &query)?;
        let call = Call {
            store: self.store.on_behalf_of(caller.asking_to(&verb.name())),
            renderer: Renderer::of(&address, form),
            content_type: header(&head.headers, CONTENT_TYPE),
            address,
            query,
            body,
        };
        let response = match verb {
            Verb::Get => {
                let object = call.store.get(call.address.target(), call.address.subresource()).await?;
                Ok(reply::json(StatusCode::OK, call.renderer.object(&object)?))
            }
            Verb::List => list::list(call).await,
            Verb::Watch => return watch::watch(call, self.watches.share(caller.user())).await,
            Verb::Create if call.address.part == Some(Part::Binding) => write::bind(call).await,
            Verb::Create if call.address.part == Some(Part::Eviction) => crate::evict::evict(call).await,
            Verb::Create => write::create(call).await,
            Verb::Update => write::update(call).await,
            Verb::Patch => write::patch(call).await,
            Verb::Delete => delete::one(call).await,
            Verb::DeleteCollection => delete::collection(call).await,
        }?;
        if prefers_yaml(header(&head.headers, ACCEPT)) { encoding::as_yaml(response).await } else { Ok(response) }
    }

    async fn readiness(&self, head: &Parts) -> Response {
        let probe = async {
            let _turn = self.readiness_turn.lock().await;
            self.store.get(Target::new(NAMESPACES, "", DEFAULT_NAMESPACE), Subresource::Unspecified).await
        };
        match timeout(READINESS_DEADLINE, probe).await {
            // A refusal, too, comes from a store that is serving.
            Ok(answer) if !answer.as_ref().is_err_and(ApiError::is_transient) => healthy(head, &["ping", "store"]),
            _ => reply::text(StatusCode::SERVICE_UNAVAILABLE, "the store does not answer"),
        }
    }
}

fn healthy(head: &Parts, checks: &[&str]) -> Response {
    if !Query::parse(head.uri.query()).flag("verbose") {
        return reply::text(StatusCode::OK, "ok");
    }
    let lines = String::from_iter(checks.iter().map(|check| format!("[+]{check} ok\n")));
    reply::whole(StatusCode::OK, reply::TEXT, format!("{lines}{} check passed\n", head.uri.path().trim_matches('/')))
}

fn header(headers: &HeaderMap, name: HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn only(method: Method, head: &Parts) -> Result<(), ApiError> {
    if head.method == method { Ok(()) } else { Err(method_not_allowed(&head.method)) }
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

#[cfg(test)]
mod tests {
    use http_body_util::{BodyExt, Full};
    use muster_rpc::{Authority, Service, StoreFlags};
    use tokio::net::TcpListener;

    use super::*;

    /// A gateway whose store hangs up on every connection.
    async fn cut_off() -> Api {
        let folder = tempfile::tempdir().unwrap();
        let pems = Authority::load_or_create(folder.path()).unwrap().issue(&Service::Gateway.identity(), &[]).unwrap();
        let credentials = Credentials::from_pems(&pems).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let flags = StoreFlags { store: vec![listener.local_addr().unwrap().to_string()] };
        tokio::spawn(async move { while listener.accept().await.is_ok() {} });
        Api::new(Store::connect(&credentials, &flags).unwrap(), credentials)
    }

    async fn ask(api: &Api, caller: Option<Identity>, request: http::request::Builder) -> (u16, String) {
        let response = api.answer(caller, request.body(Full::<Bytes>::default()).unwrap()).await;
        let code = response.status().as_u16();
        (code, String::from_utf8(response.into_body().collect().await.unwrap().to_bytes().into()).unwrap())
    }

    #[tokio::test]
    async fn anonymous_callers_get_health_and_nothing_else() {
        let api = cut_off().await;
        for path in ["/healthz", "/livez"] {
            assert_eq!(ask(&api, None, Request::get(path)).await, (200, "ok".into()));
        }
        for path in ["/version", "/api", "/openapi/v3", "/api/v1/pods", "/api/v1/namespaces/a/pods/b/log", "/nothing"] {
            assert_eq!(ask(&api, None, Request::get(path)).await.0, 401, "{path}");
        }
    }

    #[tokio::test]
    async fn a_stranger_may_finish_sending_before_the_answer() {
        let api = cut_off().await;
        for (path, code) in [("/api/v1/namespaces", 401), ("/ui/", 405), ("/livez", 200)] {
            let mut sent = 0;
            let pieces = futures_util::stream::iter((0..3).map(|_| {
                sent += 1;
                Ok::<_, std::convert::Infallible>(hyper::body::Frame::data(Bytes::from_static(b"piece")))
            }));
            let request = Request::post(path).body(http_body_util::StreamBody::new(pieces)).unwrap();
            assert_eq!((api.answer(None, request).await.status().as_u16(), sent), (code, 3));
        }
    }

    #[tokio::test]
    async fn without_its_store_the_gateway_is_unready_but_still_describes_itself() {
        let (api, admin) = (cut_off().await, || Some(Identity::administrator()));
        assert_eq!(ask(&api, None, Request::get("/readyz")).await.0, 503);
        assert_eq!(ask(&api, admin(), Request::get("/api/v1/pods")).await.0, 503);
        assert_eq!(ask(&api, admin(), Request::get("/api/v1?timeout=32s")).await.0, 200);
    }

    #[tokio::test]
    async fn wrong_requests_are_refused_with_a_status_before_they_reach_the_store() {
        let api = cut_off().await;
        let cases = [
            (Request::get("/api/v1/gadgets"), 404),
            (Request::get("/apis/gadgets/v1"), 404),
            (Request::post("/version"), 405),
            (Request::delete("/api/v1/namespaces"), 405),
            (Request::get("/api/v1/nodes").header(ACCEPT, "text/html"), 406),
            (Request::patch("/api/v1/nodes/a").header(CONTENT_TYPE, "application/apply-patch+cbor"), 415),
            (Request::get("/api/v1/nodes").header("Impersonate-Group", "nobody"), 400),
            (Request::post("/api/v1/namespaces/a/pods/b/binding?dryRun=All"), 400),
        ];
        for (request, expected) in cases {
            let (code, text) = ask(&api, Some(Identity::administrator()), request).await;
            let status: serde_json::Value = serde_json::from_str(&text).unwrap();
            assert!(code == expected && status["code"] == code && status["kind"] == "Status", "{text}");
        }
    }
}
