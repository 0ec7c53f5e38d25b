//! Encrypts Secrets on their way into any back end. Memory, replicas and backups hold them in the clear.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use anyhow::{Context, Result, anyhow};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use muster_objects::well_known::SECRETS;
use muster_rpc::files;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};

use super::{Backend, Entry, Head};
use crate::journal::layout::STAGED;

pub const ENCRYPTION_KEY_FILE: &str = "secrets.key";
/// The second holds the key that signs tokens.
const CONFIDENTIAL: [&str; 2] = [SECRETS, "signingkeys"];
/// Starts an encrypted value, as no JSON does. The nonce, the ciphertext and the tag follow.
const MARK: &[u8] = b"aes256gcm:";

/// The key file in an authority's folder, made if there is none. It is derived from the authority's own key, so
/// servers that share an authority make the same one.
pub fn provide_encryption_key(ca_dir: &Path) -> Result<PathBuf> {
    let (file, source) = (ca_dir.join(ENCRYPTION_KEY_FILE), ca_dir.join("ca.key"));
    if !fs::exists(&file).with_context(|| format!("cannot read {}", ca_dir.display()))? {
        let secret = fs::read(&source).with_context(|| format!("cannot read {}", source.display()))?;
        let key = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.trim_ascii()), b"muster secrets at rest");
        files::replace_durably(&file, format!("{}\n", STANDARD.encode(key)).as_bytes())?;
    }
    Ok(file)
}

pub struct Key {
    cipher: LessSafeKey,
    file: PathBuf,
}

impl Key {
    pub fn load(file: &Path) -> Result<Self> {
        let text = fs::read(file).with_context(|| format!("cannot read the encryption key {}", file.display()))?;
        let key = STANDARD.decode(text.trim_ascii()).ok().and_then(|key| UnboundKey::new(&AES_256_GCM, &key).ok());
        let key = key.with_context(|| format!("the encryption key {} is not 32 bytes in base64", file.display()))?;
        Ok(Self { cipher: LessSafeKey::new(key), file: file.into() })
    }

    /// The value is bound to its place, so that it cannot be read by moving it to another Secret's.
    fn encrypt(&self, place: &str, plain: &[u8]) -> Result<Bytes> {
        let failed = |_| anyhow!("cannot encrypt {place}");
        let mut nonce = [0; NONCE_LEN];
        SystemRandom::new().fill(&mut nonce).map_err(failed)?;
        let mut value = Vec::with_capacity(MARK.len() + NONCE_LEN + plain.len() + AES_256_GCM.tag_len());
        [MARK, &nonce, plain].iter().for_each(|part| value.extend_from_slice(part));
        let (nonce, text) = (Nonce::assume_unique_for_key(nonce), &mut value[MARK.len() + NONCE_LEN..]);
        let tag = self.cipher.seal_in_place_separate_tag(nonce, Aad::from(place), text).map_err(failed)?;
        value.extend_from_slice(tag.as_ref());
        Ok(value.into())
    }

    fn decrypt(&self, place: &str, encrypted: &[u8]) -> Option<Bytes> {
        let (nonce, text) = encrypted.split_first_chunk()?;
        let (nonce, mut text) = (Nonce::assume_unique_for_key(*nonce), text.to_vec());
        let length = self.cipher.open_in_place(nonce, Aad::from(place), &mut text).ok()?.len();
        text.truncate(length);
        Some(text.into())
    }
}

/// A stored value cannot be decrypted. It holds a message for users.
#[derive(Debug)]
pub struct WrongKey(String);

impl fmt::Display for WrongKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

pub struct Encrypted<B> {
    inner: B,
    /// Without one, new values are written in the clear.
    key: Option<Arc<Key>>,
    is_key_tried: bool,
    has_warned: bool,
}

impl<B: Backend> Encrypted<B> {
    pub fn new(inner: B, key: Option<Key>) -> Self {
        Self { inner, key: key.map(Arc::new), is_key_tried: false, has_warned: false }
    }

    fn decrypt(&mut self, place: &str, value: &mut Bytes) -> Result<()> {
        let refuse = |why| anyhow!(WrongKey(format!("{why}. Nothing was changed")));
        match (value.strip_prefix(MARK), &self.key) {
            (Some(encrypted), Some(key)) => {
                let why =
                    || format!("{place} was encrypted with another key than {}, or is damaged", key.file.display());
                *value = key.decrypt(place, encrypted).ok_or_else(|| refuse(why()))?;
            }
            (Some(_), None) => {
                let usual = format_args!("usually pki/ca/{ENCRYPTION_KEY_FILE}");
                return Err(refuse(format!("{place} is encrypted: give --encryption-key-file, {usual}")));
            }
            (None, Some(_)) if !std::mem::replace(&mut self.has_warned, true) => {
                tracing::warn!(
                    first = place,
                    "Secrets that were stored without a key stay unencrypted until they change"
                );
            }
            (None, _) => {}
        }
        Ok(())
    }
}

fn is_confidential(place: &str) -> bool {
    let resource = place.strip_prefix(STAGED).unwrap_or(place).split('/').next();
    resource.is_some_and(|resource| CONFIDENTIAL.contains(&resource))
}

impl<B: Backend> Backend for Encrypted<B> {
    fn describe(&self) -> String {
        self.inner.describe()
    }

    fn share(&self) -> Option<Self> {
        Some(Self { inner: self.inner.share()?, key: self.key.clone(), is_key_tried: true, has_warned: true })
    }

    /// A follower gets its objects from the writer, and would otherwise never learn that its own key is another.
    async fn head(&mut self) -> Result<Option<Head>> {
        let head = self.inner.head().await?;
        if head.is_some() && !self.is_key_tried {
            for resource in CONFIDENTIAL {
                self.page(resource).await?;
            }
            self.is_key_tried = true;
        }
        Ok(head)
    }

    async fn commit(&mut self, expected: Option<Head>, next: Head, mut entries: Vec<Entry>) -> Result<bool> {
        for Entry { key: place, value } in entries.iter_mut().filter(|entry| is_confidential(&entry.key)) {
            if let (Some(key), Some(value)) = (&self.key, value) {
                *value = key.encrypt(place, value)?;
            }
        }
        self.inner.commit(expected, next, entries).await
    }

    async fn page(&mut self, after: &str) -> Result<Vec<(String, Bytes)>> {
        let mut page = self.inner.page(after).await?;
        for (place, value) in page.iter_mut().filter(|(place, _)| is_confidential(place)) {
            self.decrypt(place, value)?;
        }
        Ok(page)
    }
}

#[cfg(test)]
mod tests {
    use muster_rpc::Authority;

    use super::*;
    use crate::backend::memory::Memory;
    use crate::journal::Failure;
    use crate::journal::layout::{self, EMPTY};

    const PLACES: [&str; 3] = ["secrets/a/b", "signingkeys//tokens", "~staged/secrets/a/b"];

    fn authority() -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        Authority::load_or_create(folder.path()).unwrap();
        folder
    }

    fn key_of(authority: &tempfile::TempDir) -> Option<Key> {
        Some(Key::load(&provide_encryption_key(authority.path()).unwrap()).unwrap())
    }

    async fn filled(key: Option<Key>) -> Memory {
        let (memory, entry) = (Memory::default(), |key: &str| Entry { key: key.into(), value: Some("hunter2".into()) });
        assert!(Encrypted::new(memory.clone(), key).commit(None, EMPTY, PLACES.map(entry).into()).await.unwrap());
        memory
    }

    #[tokio::test]
    async fn stored_and_staged_secrets_are_encrypted_and_plain_ones_still_open() {
        let authority = authority();
        let (encrypted, plain) = (filled(key_of(&authority)).await, filled(None).await);
        let shows = |value: &Bytes| value.windows(7).any(|part| part == b"hunter2");
        assert!(!encrypted.0.lock().unwrap().objects.values().any(shows));
        // The key is made again, as by another server with the same authority.
        fs::remove_file(authority.path().join(ENCRYPTION_KEY_FILE)).unwrap();
        for memory in [encrypted, plain] {
            let page = Encrypted::new(memory, key_of(&authority)).page("").await.unwrap();
            assert_eq!(page, PLACES.map(|place| (place.into(), "hunter2".into())));
        }
    }

    #[tokio::test]
    async fn a_store_with_another_key_or_none_stops_before_it_takes_a_role() {
        let memory = filled(key_of(&authority())).await;
        for (key, why) in [(key_of(&authority()), "another key than"), (None, "give --encryption-key-file")] {
            let refusal = layout::head(&mut Encrypted::new(memory.clone(), key)).await.unwrap_err();
            assert!(matches!(&refusal, Failure::Fatal(error) if format!("{error:#}").contains(why)), "{refusal:?}");
        }
    }

    #[tokio::test]
    async fn a_value_opens_only_whole_and_in_its_own_place() {
        let authority = authority();
        let memory = filled(key_of(&authority)).await;
        let value = memory.0.lock().unwrap().objects[PLACES[0]].clone();
        for (place, value) in [("secrets/a/a", value.clone()), (PLACES[0], value.slice(..MARK.len() + 3))] {
            memory.0.lock().unwrap().objects = [(place.into(), value)].into();
            assert!(Encrypted::new(memory.clone(), key_of(&authority)).page("").await.unwrap_err().is::<WrongKey>());
        }
    }
}
