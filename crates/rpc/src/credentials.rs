//! A process's key and certificate, and the TLS settings made from them.

use std::fs;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use rustls::client::{ResolvesClientCert, Resumption, WantsClientCert};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{
    ClientCertVerifierBuilder, ClientHello, NoServerSessionStorage, ResolvesServerCert, WebPkiClientVerifier,
};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, ServerConfig, SignatureScheme};

use crate::{Certificate, Identity, files};

pub const CA_FILE: &str = "ca.crt";
pub const CERTIFICATE_FILE: &str = "tls.crt";
pub const KEY_FILE: &str = "tls.key";
/// Holds a new key and certificate together, while the two files above are replaced one by one.
const PENDING_FILE: &str = "pending.pem";

/// Credentials as text.
pub struct Pems {
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

impl Pems {
    /// Reads a folder that [`Self::save`] or [`Self::save_durably`] wrote, or began to.
    pub fn load(folder: &Path) -> Result<Self> {
        let ca = read(&folder.join(CA_FILE))?;
        let pending = fs::read_to_string(folder.join(PENDING_FILE)).unwrap_or_default();
        let (key, certificate) = match pending.find("-----BEGIN CERTIFICATE") {
            Some(middle) => (pending[..middle].to_owned(), pending[middle..].to_owned()),
            None => (read(&folder.join(KEY_FILE))?, read(&folder.join(CERTIFICATE_FILE))?),
        };
        Ok(Self { ca, certificate, key })
    }

    /// For credentials that are made anew at each start.
    pub fn save(&self, folder: &Path) -> Result<()> {
        files::create_private_dir(folder)?;
        files::remove(&folder.join(PENDING_FILE))?;
        let contents = [(CA_FILE, &self.ca), (KEY_FILE, &self.key), (CERTIFICATE_FILE, &self.certificate)];
        contents.iter().try_for_each(|(name, content)| files::replace(&folder.join(name), content.as_bytes()))
    }

    /// Wherever a crash or a power cut stops it, [`Self::load`] finds a key and a certificate that belong together.
    pub fn save_durably(&self, folder: &Path) -> Result<()> {
        files::create_private_dir(folder)?;
        let pair = [self.key.as_str(), &self.certificate].concat();
        let steps =
            [(CA_FILE, &self.ca), (PENDING_FILE, &pair), (KEY_FILE, &self.key), (CERTIFICATE_FILE, &self.certificate)];
        steps.iter().try_for_each(|(name, content)| files::replace_durably(&folder.join(name), content.as_bytes()))?;
        files::remove(&folder.join(PENDING_FILE))
    }
}

/// The key and certificate that each new handshake uses, as client and as server.
#[derive(Debug)]
struct Current(Mutex<Arc<CertifiedKey>>);

impl Current {
    fn lock(&self) -> MutexGuard<'_, Arc<CertifiedKey>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.lock().clone())
    }
}

impl ResolvesClientCert for Current {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.lock().clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

/// Shows the authority's certificate after one's own.
#[derive(Debug)]
struct WithAuthority(Arc<Current>, Vec<CertificateDer<'static>>);

impl ResolvesServerCert for WithAuthority {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let own = self.0.lock();
        Some(Arc::new(CertifiedKey::new([&own.cert[..], &self.1].concat(), own.key.clone())))
    }
}

/// An identity, its key, and the authority that it trusts. It is cheap to clone, and clones share renewals.
#[derive(Clone)]
pub struct Credentials {
    identity: Identity,
    authority: Arc<str>,
    roots: Arc<RootCertStore>,
    own: Arc<Current>,
    client: Arc<ClientConfig>,
}

impl Credentials {
    /// Reads a folder that [`Pems::save`] wrote.
    pub fn load(folder: &Path) -> Result<Self> {
        // Another process may have renewed them between the reads of the key and of the certificate.
        let loaded = match Self::from_pems(&Pems::load(folder)?) {
            Err(_) => Self::from_pems(&Pems::load(folder)?),
            loaded => loaded,
        };
        loaded.with_context(|| format!("the credentials in {} are unusable", folder.display()))
    }

    pub fn from_pems(pems: &Pems) -> Result<Self> {
        let roots = Arc::new(roots(&pems.ca)?);
        let key = certified_key(&pems.certificate, &pems.key)?;
        let identity =
            Identity::from_certificate(key.end_entity_cert()?).context("the certificate has no common name")?;
        let own = Arc::new(Current(Mutex::new(Arc::new(key))));
        let mut client = client_builder(roots.clone())?.with_client_cert_resolver(own.clone());
        client.alpn_protocols = vec![b"h2".to_vec()];
        // Connections are long-lived, so a session cache would only cost memory.
        client.resumption = Resumption::disabled();
        Ok(Self { identity, authority: pems.ca.as_str().into(), roots, own, client: Arc::new(client) })
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The authority's certificate, as PEM.
    pub fn authority(&self) -> &Arc<str> {
        &self.authority
    }

    /// The one in use now.
    pub fn certificate(&self) -> Result<Certificate> {
        Certificate::from_der(self.own.lock().end_entity_cert()?)
    }

    /// New connections use this key and certificate from now on. Open ones carry on.
    pub(crate) fn replace(&self, pems: &Pems) -> Result<()> {
        ensure!(Certificate::from_pem(&pems.certificate)?.identity == self.identity, "the certificate is another's");
        *self.own.lock() = Arc::new(certified_key(&pems.certificate, &pems.key)?);
        Ok(())
    }

    /// For a caller that dials by itself. Most want [`crate::client::channel`].
    pub fn client_config(&self) -> Arc<ClientConfig> {
        self.client.clone()
    }

    /// For gRPC: no certificate, no answer.
    pub(crate) fn grpc_server_config(&self) -> Result<Arc<ServerConfig>> {
        self.server_config(self.client_verifier(), &["h2"])
    }

    /// For HTTPS: a client may come without a certificate, but one that it shows must be good.
    pub fn https_server_config(&self) -> Result<Arc<ServerConfig>> {
        self.server_config(self.client_verifier().allow_unauthenticated(), &["h2", "http/1.1"])
    }

    /// For the join port: clients have no certificate, and know the authority only by its hash.
    pub(crate) fn join_server_config(&self, ca: &str) -> Result<Arc<ServerConfig>> {
        let own = Arc::new(WithAuthority(self.own.clone(), certificates(ca)?));
        Self::server_config_of(own, WebPkiClientVerifier::no_client_auth(), &["h2"])
    }

    fn client_verifier(&self) -> ClientCertVerifierBuilder {
        WebPkiClientVerifier::builder_with_provider(self.roots.clone(), provider())
    }

    fn server_config(&self, verifier: ClientCertVerifierBuilder, protocols: &[&str]) -> Result<Arc<ServerConfig>> {
        Self::server_config_of(self.own.clone(), verifier.build()?, protocols)
    }

    fn server_config_of(
        own: Arc<dyn ResolvesServerCert>,
        verifier: Arc<dyn ClientCertVerifier>,
        protocols: &[&str],
    ) -> Result<Arc<ServerConfig>> {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(own);
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config))
    }
}

/// Settings for a gRPC server that has an authority of its own, such as etcd, with an optional certificate and key.
pub fn foreign_client_config(ca: &Path, own: Option<(&Path, &Path)>) -> Result<Arc<ClientConfig>> {
    let roots = roots(&read(ca)?).with_context(|| format!("cannot use {}", ca.display()))?;
    let builder = client_builder(Arc::new(roots))?;
    let mut config = match own {
        Some((certificate, key)) => {
            let own = certified_key(&read(certificate)?, &read(key)?);
            let own = own.with_context(|| format!("cannot use {} with {}", certificate.display(), key.display()))?;
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own)))
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config))
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it is small and builds with a C compiler alone"
)]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> =
        LazyLock::new(|| Arc::new(rustls::crypto::ring::default_provider()));
    PROVIDER.clone()
}

fn client_builder(roots: Arc<RootCertStore>) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
    Ok(ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots))
}

pub(crate) fn read(file: &Path) -> Result<String> {
    fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
}

pub(crate) fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>()?;
    ensure!(!found.is_empty(), "there is no PEM certificate");
    Ok(found)
}

fn roots(pem: &str) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    certificates(pem)?.into_iter().try_for_each(|certificate| roots.add(certificate))?;
    Ok(roots)
}

fn certified_key(certificate: &str, key: &str) -> Result<CertifiedKey> {
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).context("there is no PEM private key")?;
    Ok(CertifiedKey::from_der(certificates(certificate)?, key, &provider())?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Authority;

    #[test]
    fn a_save_that_stops_at_any_file_leaves_a_key_and_its_certificate() {
        for blocked in [CA_FILE, PENDING_FILE, KEY_FILE, CERTIFICATE_FILE] {
            let folder = tempfile::tempdir().unwrap();
            let authority = Authority::load_or_create(&folder.path().join("ca")).unwrap();
            let [old, new] = [(); 2].map(|()| authority.issue(&Identity::node("a"), &[]).unwrap());
            old.save(folder.path()).unwrap();
            fs::create_dir(folder.path().join(blocked).with_added_extension("new")).unwrap();
            new.save_durably(folder.path()).unwrap_err();

            let expected = if [CA_FILE, PENDING_FILE].contains(&blocked) { old } else { new };
            let found = Pems::load(folder.path()).unwrap();
            assert_eq!((found.key, found.certificate), (expected.key, expected.certificate), "{blocked}");
        }
    }
}
