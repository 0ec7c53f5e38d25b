//! The cluster's key for digests of ConfigMaps and Secrets. It is made at first use, and kept in a Secret.

use muster_control::{Backoff, Store, writes};
use muster_objects::well_known::SECRETS;
use muster_objects::{ApiError, Reason};
use muster_proto::v1::{Subresource, Target};
use ring::hmac;
use ring::rand::{SystemRandom, generate};
use serde_json::{Value, json};

const NAMESPACE: &str = "kube-system";
const NAME: &str = "muster-config-digest-key";

pub async fn obtain(store: &Store) -> hmac::Key {
    let mut failures = 0u32;
    loop {
        match read_or_make(store).await {
            Ok(key) => return key,
            Err(error) if failures == 0 => tracing::warn!(%error, "cannot get the Secret {NAMESPACE}/{NAME}"),
            Err(_) => {}
        }
        failures = failures.saturating_add(1);
        Backoff::RECONNECT.wait(failures).await;
    }
}

async fn read_or_make(store: &Store) -> Result<hmac::Key, ApiError> {
    let read = || store.get(Target::new(SECRETS, NAMESPACE, NAME), Subresource::default());
    let stored = match read().await {
        Err(error) if error.reason == Reason::NotFound => {
            make(store).await?;
            read().await?
        }
        found => found?,
    };
    let secret: Value = serde_json::from_slice(&stored.json).map_err(ApiError::internal)?;
    let text = secret["data"]["key"].as_str().filter(|text| !text.is_empty());
    let text = text.ok_or_else(|| ApiError::internal("it has no entry \"key\"; delete it to get a new one"))?;
    Ok(hmac::Key::new(hmac::HMAC_SHA256, text.as_bytes()))
}

async fn make(store: &Store) -> Result<(), ApiError> {
    let random: [u8; 32] = generate(&SystemRandom::new()).map_err(ApiError::internal)?.expose();
    // Hexadecimal digits are valid base64 too.
    let key: String = random.iter().map(|byte| format!("{byte:02x}")).collect();
    let secret = json!({"metadata": {"name": NAME}, "immutable": true, "data": {"key": key}});
    match store.write(&[writes::create(SECRETS, NAMESPACE, &secret)]).await.pop().map(|outcome| outcome.result) {
        Some(Err(error)) if error.reason != Reason::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}
