//! Keeps one need supplied: by a watch, or by asking for a new token before the last one runs out.

use std::time::Duration;

use muster_control::{Backoff, Feed, Store, Update};
use muster_objects::well_known::{
    CONFIG_MAPS, NODES, PERSISTENT_VOLUME_CLAIMS, PERSISTENT_VOLUMES, PODS, SECRETS, SERVICES,
};
use muster_objects::{ApiError, Key};
use muster_proto::v1::{Collection, CreateTokenRequest, Object, Owner};
use tokio::time::sleep;

use super::need::{Named, Need, TokenOrder};
use super::views::Item;

/// The cap bounds how late an account that was missing is noticed.
const TOKEN_RETRY: Backoff = Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(5) };
/// As in Kubernetes, a token is replaced after four fifths of its life, or after a day.
const RENEWAL_SHARE: f64 = 0.8;
const LONGEST_USE: Duration = Duration::from_secs(24 * 3600);

pub struct Watched {
    collection: Collection,
    pub read: fn(&Object) -> serde_json::Result<Item>,
}

impl Watched {
    /// Unset for a token.
    pub fn of(need: &Need) -> Option<Self> {
        let all = |resource, namespace: &str| Collection { namespace: namespace.into(), ..Collection::all(resource) };
        let one = |resource, Named { namespace, name }: &Named| by_name(resource, namespace, name);
        let (collection, read): (_, fn(&Object) -> _) = match need {
            Need::ConfigMap(named) => (one(CONFIG_MAPS, named), |object| view(object).map(Item::ConfigMap)),
            Need::Secret(named) => (one(SECRETS, named), |object| view(object).map(Item::Secret)),
            Need::Claim(named) => (one(PERSISTENT_VOLUME_CLAIMS, named), |object| view(object).map(Item::Claim)),
            Need::Service(named) => (one(SERVICES, named), |object| view(object).map(Item::Service)),
            Need::Services(namespace) => (all(SERVICES, namespace), |object| view(object).map(Item::Service)),
            Need::Volume(name) => (by_name(PERSISTENT_VOLUMES, "", name), |object| view(object).map(Item::Volume)),
            Need::Node(name) => (by_name(NODES, "", name), |object| view(object).map(Item::Node)),
            Need::Token(_) => return None,
        };
        Some(Self { collection, read })
    }

    pub async fn follow(self, store: &Store, tell: impl Fn(Update<Item>)) {
        let mut feed = Feed::new(store, self.collection, self.read);
        loop {
            tell(feed.next().await);
        }
    }
}

fn view<T: serde::de::DeserializeOwned>(object: &Object) -> serde_json::Result<T> {
    serde_json::from_slice(&object.json)
}

/// The store lets a kubelet watch such objects only one by one.
pub fn by_name(resource: &str, namespace: &str, name: &str) -> Collection {
    let field_selector = format!("metadata.name={name}");
    Collection { namespace: namespace.into(), field_selector, ..Collection::all(resource) }
}

pub async fn renew_token(store: &Store, order: &TokenOrder, tell: impl Fn(Update<Item>)) {
    let ask = || {
        let request = CreateTokenRequest {
            namespace: order.pod.namespace.clone(),
            service_account: order.account.clone(),
            audiences: order.audience.iter().cloned().collect(),
            expiration_seconds: Some(order.seconds),
            bound_to: Some(Owner { resource: PODS.into(), name: order.pod.name.clone(), uid: order.pod_uid.clone() }),
        };
        // Boxed, so that the task is small while it sleeps.
        Box::pin(async move { store.token(request).await.map(|answer| answer.token) })
    };
    keep_fresh(Duration::from_secs(order.seconds.unsigned_abs()), ask, tell).await;
}

/// It is timed on the node's own steady clock, so a clock that disagrees with the store's does no harm.
async fn keep_fresh<F: Future<Output = Result<String, ApiError>>>(
    life: Duration,
    ask: impl Fn() -> F,
    tell: impl Fn(Update<Item>),
) {
    let mut failures = 0_u32;
    loop {
        match ask().await {
            Ok(token) => {
                failures = 0;
                tell(Update::Listed { objects: [(Key::cluster_wide(""), Item::Token(token))].into(), version: 0 });
                sleep(life.mul_f64(RENEWAL_SHARE).min(LONGEST_USE)).await;
            }
            Err(error) => {
                failures = failures.saturating_add(1);
                tell(Update::Interrupted(error));
                TOKEN_RETRY.wait(failures).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use tokio::time::{Instant, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_token_is_renewed_early_and_again_soon_after_an_outage() {
        let (began, issued) = (Instant::now(), RefCell::new(Vec::new()));
        let ask = || async {
            let is_down = (900..1000).contains(&began.elapsed().as_secs());
            if is_down { Err(ApiError::unavailable("down")) } else { Ok(String::new()) }
        };
        let tell = |update| {
            issued.borrow_mut().extend(matches!(update, Update::Listed { .. }).then(|| began.elapsed().as_secs()))
        };
        assert!(timeout(Duration::from_secs(1100), keep_fresh(Duration::from_secs(600), ask, tell)).await.is_err());
        assert!(matches!(issued.borrow()[..], [0, 480, 1000..=1005]), "{issued:?}");
    }
}
