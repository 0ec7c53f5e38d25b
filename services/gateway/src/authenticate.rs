//! Who a request is from, if a certificate does not say, and whom it asks to be taken for.

use std::collections::BTreeMap;

use http::HeaderMap;
use http::header::AUTHORIZATION;
use muster_control::Store;
use muster_objects::well_known::SERVICE_ACCOUNTS;
use muster_objects::{ApiError, Reason};
use muster_proto::v1::{Caller, Extra, Target};
use muster_rpc::Identity;
use muster_rpc::identity::{UNAUTHENTICATED, split_account_user};
use percent_encoding::percent_decode_str;
use tokio::sync::Semaphore;

/// Anyone can send a token, and the gateway's own calls to the store must still have room.
const MAX_TOKEN_CHECKS: usize = 64;
/// The store refuses a longer one.
const MAX_TOKEN_BYTES: usize = 16 * 1024;
/// Each is a question to the store, and all travel in one gRPC header.
const MAX_IMPERSONATIONS: usize = 64;
const MAX_IMPERSONATION_BYTES: usize = 8 * 1024;
const PREFIX: &str = "impersonate-";

pub struct Tokens(Semaphore);

impl Default for Tokens {
    fn default() -> Self {
        Self(Semaphore::new(MAX_TOKEN_CHECKS))
    }
}

impl Tokens {
    /// The holder of a request's bearer token, if it has a good one. No answer is kept, so a token dies at once.
    pub async fn holder(&self, store: &Store, headers: &HeaderMap) -> Result<Option<Identity>, ApiError> {
        let Some(token) = bearer(headers) else { return Ok(None) };
        let _turn = self.0.acquire().await.map_err(ApiError::internal)?;
        match store.authenticate(token).await {
            Err(error) if error.reason == Reason::Unauthorized => {
                tracing::debug!(%error, "refused a token");
                Ok(None)
            }
            answer => answer.map(Some),
        }
    }
}

/// Only what has the form of a JSON Web Token is worth a question to the store.
fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let is_plausible = token.len() <= MAX_TOKEN_BYTES && token.split('.').count() == 3;
    (scheme.eq_ignore_ascii_case("bearer") && is_plausible).then(|| token.trim())
}

/// The user that the `Impersonate-` headers describe, if the caller may pose as each part of it, or else the caller.
pub async fn impersonated(store: &Store, caller: &Identity, headers: &HeaderMap) -> Result<Identity, ApiError> {
    let Some(mut wanted) = wanted(headers)? else { return Ok(caller.clone()) };
    let account = split_account_user(&wanted.user);
    let named = |resource, name: &str| Target::new(resource, "", name);
    let user = account.map_or(named("users", &wanted.user), |(home, name)| Target::new(SERVICE_ACCOUNTS, home, name));
    let mut parts = vec![(user, "")];
    parts.extend(wanted.groups.iter().map(|group| (named("groups", group), "")));
    parts.extend((!wanted.uid.is_empty()).then(|| (named("uids.authentication.k8s.io", &wanted.uid), "")));
    for Extra { key, values } in &wanted.extra {
        parts.extend(values.iter().map(|value| (named("userextras.authentication.k8s.io", value), key.as_str())));
    }
    for (target, subresource) in parts {
        store.authorize(caller.clone(), "impersonate", target, subresource).await?;
    }
    if let Some((home, name)) = account.filter(|_| wanted.groups.is_empty()) {
        wanted.groups = Identity::account(home, name).groups().into();
    }
    if wanted.user == "system:anonymous" {
        wanted.groups.push(UNAUTHENTICATED.into());
    }
    Ok(Caller { impersonator: caller.user().into(), ..wanted }.into())
}

/// To ignore one of these headers would grant the caller's own rights to a request that asked for fewer.
fn wanted(headers: &HeaderMap) -> Result<Option<Caller>, ApiError> {
    let given = headers.iter().filter_map(|(name, value)| Some((name.as_str().strip_prefix(PREFIX)?, value)));
    let given = Vec::from_iter(given);
    if given.is_empty() {
        return Ok(None);
    }
    let bytes: usize = given.iter().map(|(name, value)| name.len() + value.len()).sum();
    if given.len() > MAX_IMPERSONATIONS || bytes > MAX_IMPERSONATION_BYTES {
        return Err(ApiError::bad_request(format_args!(
            "a request takes at most {MAX_IMPERSONATIONS} Impersonate headers, of {MAX_IMPERSONATION_BYTES} bytes in all"
        )));
    }
    let (mut wanted, mut extra) = (Caller::default(), BTreeMap::<String, Vec<String>>::new());
    for (name, value) in given {
        let unusable =
            || ApiError::bad_request(format_args!("the header {PREFIX}{name} is unknown, empty or repeated"));
        let value = str::from_utf8(value.as_bytes()).ok().filter(|it| !it.is_empty()).ok_or_else(unusable)?.to_owned();
        match (name, name.strip_prefix("extra-")) {
            ("user", _) if wanted.user.is_empty() => wanted.user = value,
            ("uid", _) if wanted.uid.is_empty() => wanted.uid = value,
            ("group", _) => wanted.groups.push(value),
            (_, Some(key)) => extra.entry(percent_decode_str(key).decode_utf8_lossy().into()).or_default().push(value),
            _ => return Err(unusable()),
        }
    }
    if wanted.user.is_empty() {
        return Err(ApiError::bad_request("to impersonate a group, a UID or an extra needs Impersonate-User too"));
    }
    wanted.extra = extra.into_iter().map(|(key, values)| Extra { key, values }).collect();
    Ok(Some(wanted))
}
