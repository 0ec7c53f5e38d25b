//! Service accounts' tokens. None is stored: one is good while the objects that it names exist.

mod jwt;

use std::sync::Arc;

use jiff::Timestamp;
use muster_kinds::SIGNING_KEY;
use muster_objects::well_known::{NODES, PODS, SECRETS, SERVICE_ACCOUNTS};
use muster_objects::{ApiError, Cause, Key, Reason};
use muster_proto::v1::{Caller, CreateTokenRequest, CreateTokenResponse, Extra, Owner};
use muster_rpc::Identity;
use muster_rpc::identity::account_user;
use serde::{Deserialize, Serialize};

pub use self::jwt::{KEY_NAME, new_key};
use self::jwt::{MAX_TOKEN_BYTES, Signer};
use crate::access::{Access, find};
use crate::record::{Record, text};
use crate::state::State;

/// It is the API's own audience too.
pub const ISSUER: &str = "https://kubernetes.default.svc.cluster.local";
const DEFAULT_SECONDS: i64 = 3600;
const SECONDS: std::ops::RangeInclusive<i64> = 600..=1 << 32;
/// For replicas' clocks, and for a pod that is still stopping.
const LEEWAY_SECONDS: i64 = 60;

/// The stored key, parsed when it changes.
#[derive(Default)]
pub struct Keyring(Option<Signer>);

impl Keyring {
    pub fn replace(&mut self, old: Option<&Record>, new: Option<&Record>) {
        if new.or(old).is_some_and(|it| it.kind.resource == SIGNING_KEY.resource && *it.key.name == *KEY_NAME) {
            self.0 = new.and_then(Signer::read);
        }
    }
}

/// Kubernetes' claims.
#[derive(Deserialize, Serialize)]
struct Claims {
    aud: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    exp: Option<i64>,
    iat: i64,
    iss: String,
    jti: String,
    #[serde(rename = "kubernetes.io")]
    objects: Objects,
    nbf: i64,
    sub: String,
}

#[derive(Default, Deserialize, Serialize)]
struct Objects {
    namespace: String,
    serviceaccount: Named,
    #[serde(skip_serializing_if = "Option::is_none")]
    pod: Option<Named>,
    #[serde(skip_serializing_if = "Option::is_none")]
    secret: Option<Named>,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<Named>,
}

#[derive(Default, Deserialize, Serialize)]
struct Named {
    name: String,
    uid: String,
}

impl Named {
    fn of(record: &Record) -> Self {
        Self { name: record.key.name.to_string(), uid: record.uid.to_string() }
    }
}

impl Claims {
    fn new(account: &Record, now: Timestamp) -> Self {
        let Key { namespace, name } = &account.key;
        Self {
            aud: vec![ISSUER.into()],
            exp: None,
            iat: now.as_second(),
            iss: ISSUER.into(),
            jti: uuid::Uuid::new_v4().to_string(),
            objects: Objects {
                namespace: namespace.to_string(),
                serviceaccount: Named::of(account),
                ..Objects::default()
            },
            nbf: now.as_second(),
            sub: account_user(namespace, name),
        }
    }
}

fn signer(state: &State) -> Result<&Signer, ApiError> {
    state.ledger().keyring.0.as_ref().ok_or_else(|| ApiError::unavailable("the store has no key for tokens yet"))
}

/// It does not expire, and lasts as long as the Secret.
pub fn for_secret(state: &State, account: &Record, secret: &Record, now: Timestamp) -> Result<String, ApiError> {
    let mut claims = Claims::new(account, now);
    claims.objects.secret = Some(Named::of(secret));
    signer(state)?.sign(&claims)
}

pub fn issue(
    state: &State,
    caller: &Identity,
    request: CreateTokenRequest,
    now: Timestamp,
) -> Result<CreateTokenResponse, ApiError> {
    let CreateTokenRequest { namespace, service_account: name, audiences, expiration_seconds, bound_to } = request;
    let invalid = |cause| ApiError::invalid("TokenRequest", &name, vec![cause]);
    let bound = bound_to.as_ref().and_then(|it| bound_object(state, &it.resource, &namespace, &it.name));
    let pod = bound.filter(|it| it.kind.resource == PODS);
    let is_the_pods = pod.is_some_and(|pod| match pod.field("spec.serviceAccountName") {
        None | Some("") => name == crate::access::upkeep::DEFAULT_ACCOUNT,
        Some(own) => name == own,
    });
    let node = pod.filter(|_| is_the_pods).and_then(|pod| pod.node()).unwrap_or_default();
    Access {
        verb: "create",
        resource: SERVICE_ACCOUNTS,
        subresource: "token",
        namespace: &namespace,
        name: &name,
        node,
    }
    .check(caller, state)?;

    let account = find(state, SERVICE_ACCOUNTS, &Key::new(&namespace, &name));
    let mut claims = Claims::new(account.ok_or_else(|| ApiError::not_found(SERVICE_ACCOUNTS, &name))?, now);
    let seconds = expiration_seconds.unwrap_or(DEFAULT_SECONDS);
    if !SECONDS.contains(&seconds) {
        let why = "may not specify a duration less than 10 minutes or larger than 2^32 seconds";
        return Err(invalid(Cause::invalid("spec.expirationSeconds", seconds, why)));
    }
    let expires_at = now.as_second().saturating_add(seconds);
    claims.exp = Some(expires_at);
    if !audiences.is_empty() {
        claims.aud = audiences;
    }
    if let Some(Owner { resource, name: bound_name, uid }) = &bound_to {
        let slot = match &**resource {
            PODS => &mut claims.objects.pod,
            SECRETS => &mut claims.objects.secret,
            NODES => &mut claims.objects.node,
            _ => return Err(ApiError::bad_request(format_args!("a token cannot be bound to {resource:?}"))),
        };
        let record = bound.ok_or_else(|| ApiError::not_found(resource, bound_name))?;
        if !uid.is_empty() && *record.uid != **uid {
            return Err(ApiError::conflict(
                resource,
                bound_name,
                "it has another UID, so it was deleted and made again",
            ));
        }
        if pod.is_some() && !is_the_pods {
            return Err(ApiError::bad_request(format_args!("the pod {bound_name:?} does not run as {name:?}")));
        }
        *slot = Some(Named::of(record));
    }
    if let Some(node) = find(state, NODES, &Key::cluster_wide(node)) {
        claims.objects.node = Some(Named::of(node));
    }
    let token = signer(state)?.sign(&claims)?;
    if token.len() > MAX_TOKEN_BYTES {
        return Err(invalid(Cause::forbidden("spec.audiences", "they make the token too long")));
    }
    Ok(CreateTokenResponse { token, expires_at, audiences: claims.aud })
}

fn bound_object<'a>(state: &'a State, resource: &str, namespace: &str, name: &str) -> Option<&'a Arc<Record>> {
    find(state, resource, &Key::new(if resource == NODES { "" } else { namespace }, name))
}

/// Whom a token names, and which of the audiences it is for. No audiences means the API's own.
pub fn authenticate(
    state: &State,
    token: &str,
    audiences: &[String],
    now: Timestamp,
) -> Result<(Caller, Vec<String>), ApiError> {
    let refuse = |why: &str| ApiError::new(Reason::Unauthorized, format_args!("invalid bearer token: {why}"));
    let claims: Claims = signer(state)?.verify(token).ok_or_else(|| refuse("this cluster did not sign it"))?;
    if claims.exp.is_some_and(|end| end <= now.as_second()) || claims.nbf > now.as_second() + LEEWAY_SECONDS {
        return Err(refuse("it has expired, or is not valid yet"));
    }
    let is_wanted = |each: &String| if audiences.is_empty() { each == ISSUER } else { audiences.contains(each) };
    let shared = Vec::from_iter(claims.aud.into_iter().filter(is_wanted));
    if shared.is_empty() {
        return Err(refuse("it is for another audience"));
    }
    let Objects { namespace, serviceaccount: account, pod, secret, node } = &claims.objects;
    // A pod's token only mentions the node.
    let bound_node = node.as_ref().filter(|_| pod.is_none());
    let anchors =
        [(SERVICE_ACCOUNTS, Some(account)), (PODS, pod.as_ref()), (SECRETS, secret.as_ref()), (NODES, bound_node)];
    for (resource, Named { name, uid }) in anchors.into_iter().filter_map(|(resource, it)| Some((resource, it?))) {
        if !bound_object(state, resource, namespace, name).is_some_and(|it| *it.uid == **uid && lasts(it, now)) {
            return Err(refuse(&format!("{resource} {name:?} has been deleted")));
        }
    }
    let extra = |key: &str, value: &str| Extra {
        key: format!("authentication.kubernetes.io/{key}"),
        values: vec![value.into()],
    };
    let mut extras = vec![extra("credential-id", &format!("JTI={}", claims.jti))];
    for (kind, named) in [("node", node), ("pod", pod)] {
        extras.extend(
            named
                .iter()
                .flat_map(|it| [extra(&format!("{kind}-name"), &it.name), extra(&format!("{kind}-uid"), &it.uid)]),
        );
    }
    let user = Caller::from(&Identity::account(namespace, &account.name));
    Ok((Caller { uid: account.uid.clone(), extra: extras, ..user }, shared))
}

/// A finalizer does not keep a token alive.
fn lasts(record: &Record, now: Timestamp) -> bool {
    let end = || text(&record.parse().ok()?["metadata"]["deletionTimestamp"]).parse::<Timestamp>().ok();
    !record.is_deleting || end().is_some_and(|end| now.as_second() < end.as_second() + LEEWAY_SECONDS)
}
