//! JSON Web Tokens signed with ES256, and the stored key. Nothing here can be printed.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use muster_objects::ApiError;
use ring::rand::SystemRandom;
use ring::signature::{
    ECDSA_P256_SHA256_FIXED, ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair, UnparsedPublicKey,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::record::{Record, text};

pub const KEY_NAME: &str = "tokens";
/// A token's own header is never read, so it cannot choose another algorithm.
const HEADER: &str = r#"{"alg":"ES256","typ":"JWT"}"#;
pub const MAX_TOKEN_BYTES: usize = 16 * 1024;

pub struct Signer(EcdsaKeyPair);

/// The object that holds a new key, unless the system has no randomness to give.
pub fn new_key() -> Option<Value> {
    let key = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &SystemRandom::new()).ok()?;
    Some(json!({"metadata": {"name": KEY_NAME}, "data": {"pkcs8": STANDARD.encode(key)}}))
}

impl Signer {
    pub fn read(key: &Record) -> Option<Self> {
        let pkcs8 = STANDARD.decode(text(&key.parse().ok()?["data"]["pkcs8"])).ok()?;
        EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &pkcs8, &SystemRandom::new()).ok().map(Self)
    }

    pub fn sign(&self, claims: &impl Serialize) -> Result<String, ApiError> {
        let claims = serde_json::to_vec(claims).map_err(ApiError::internal)?;
        let signed = format!("{}.{}", URL_SAFE_NO_PAD.encode(HEADER), URL_SAFE_NO_PAD.encode(claims));
        let signature = self.0.sign(&SystemRandom::new(), signed.as_bytes()).map_err(ApiError::internal)?;
        Ok(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature)))
    }

    /// The claims of a token that this key signed.
    pub fn verify<T: DeserializeOwned>(&self, token: &str) -> Option<T> {
        let (signed, signature) = token.rsplit_once('.').filter(|_| token.len() <= MAX_TOKEN_BYTES)?;
        let key = UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, self.0.public_key());
        key.verify(signed.as_bytes(), &URL_SAFE_NO_PAD.decode(signature).ok()?).ok()?;
        serde_json::from_slice(&URL_SAFE_NO_PAD.decode(signed.split_once('.')?.1).ok()?).ok()
    }
}
