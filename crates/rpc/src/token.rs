//! Join tokens: `muster1.CA_HASH.EXPIRY.SECRET`.
//!
//! The secret is a MAC of the rest, under a key that comes from the authority's own. So nothing is stored, and whoever
//! can read the authority's folder can make a token.

use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use ring::{digest, hmac};

const VERSION: &str = "muster1";

/// It has neither `Debug` nor `Display`, so that it cannot slip into a log.
pub struct Token {
    pub(crate) ca_hash: [u8; 32],
    /// In seconds since 1970.
    expiry: u64,
    secret: [u8; 32],
}

/// Makes and checks the tokens of one authority.
pub(crate) struct Mint {
    key: hmac::Key,
    ca_hash: [u8; 32],
}

pub(crate) fn sha256(bytes: &[u8]) -> [u8; 32] {
    digest::digest(&digest::SHA256, bytes).as_ref().try_into().unwrap_or_default()
}

/// A SHA-256 hash as text.
pub fn fingerprint(bytes: &[u8]) -> String {
    BASE64.encode(sha256(bytes))
}

impl Token {
    pub fn reveal(&self) -> String {
        format!("{}.{}", claims(&self.ca_hash, self.expiry), BASE64.encode(self.secret))
    }

    /// Whether it was made by the authority with this PEM certificate.
    pub fn is_from(&self, ca: &str) -> bool {
        crate::credentials::certificates(ca).is_ok_and(|all| all.iter().any(|each| sha256(each) == self.ca_hash))
    }
}

fn claims(ca_hash: &[u8], expiry: u64) -> String {
    format!("{VERSION}.{}.{expiry}", BASE64.encode(ca_hash))
}

impl FromStr for Token {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let hash = |text: &str| BASE64.decode(text).ok()?.try_into().ok();
        let parse = || match text.trim().splitn(4, '.').collect::<Vec<_>>()[..] {
            [VERSION, ca_hash, expiry, secret] => {
                Some(Self { ca_hash: hash(ca_hash)?, expiry: expiry.parse().ok()?, secret: hash(secret)? })
            }
            _ => None,
        };
        parse().context("the token is malformed: copy the whole of what `muster token` prints")
    }
}

impl Mint {
    pub fn new(ca_certificate: &[u8], ca_key: &[u8]) -> Self {
        let derived = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, ca_key), b"muster join tokens");
        Self { key: hmac::Key::new(hmac::HMAC_SHA256, derived.as_ref()), ca_hash: sha256(ca_certificate) }
    }

    pub fn make(&self, now: SystemTime, ttl: Duration) -> Result<Token> {
        let expiry = seconds(now).saturating_add(ttl.as_secs());
        let secret = hmac::sign(&self.key, claims(&self.ca_hash, expiry).as_bytes()).as_ref().try_into()?;
        Ok(Token { ca_hash: self.ca_hash, expiry, secret })
    }

    pub fn check(&self, token: &Token, now: SystemTime) -> Result<()> {
        let is_ours = hmac::verify(&self.key, claims(&token.ca_hash, token.expiry).as_bytes(), &token.secret).is_ok();
        ensure!(is_ours, "the token is wrong: this cluster did not make it");
        let late = Duration::from_secs(seconds(now).saturating_sub(token.expiry));
        ensure!(
            late.is_zero(),
            "the token expired {} ago: make another with `muster token` on the server",
            humantime::format_duration(late)
        );
        Ok(())
    }
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn a_token_holds_until_its_expiry_which_cannot_be_moved() {
        let mint = Mint::new(b"certificate", b"key");
        let token: Token = mint.make(UNIX_EPOCH, MINUTE).unwrap().reveal().parse().unwrap();
        let refusal = |mint: &Mint, token: &Token, now| mint.check(token, now).unwrap_err().to_string();
        mint.check(&token, UNIX_EPOCH + MINUTE).unwrap();
        assert!(refusal(&mint, &token, UNIX_EPOCH + 3 * MINUTE).contains("expired 2m ago"));
        assert!(refusal(&mint, &Token { expiry: 61, ..token }, UNIX_EPOCH).contains("is wrong"));
        assert!(refusal(&Mint::new(b"certificate", b"other key"), &token, UNIX_EPOCH).contains("is wrong"));
    }

    #[test]
    fn a_token_that_was_cut_short_is_refused_and_not_repeated() {
        let text = Mint::new(b"certificate", b"key").make(UNIX_EPOCH, Duration::MAX).unwrap().reveal();
        for length in 0..text.len() {
            let refusal = format!("{:#}", text[..length].parse::<Token>().err().unwrap());
            assert!(refusal.contains("malformed") && !refusal.contains(VERSION), "{refusal}");
        }
    }
}
