//! A process's key and certificate, and the TLS settings made from them.

use std::fs;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, ensure};
use rustls::client::{Resumption, WantsClientCert};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientCertVerifierBuilder, NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, ServerConfig};

use crate::{Identity, files};

pub const CA_FILE: &str = "ca.crt";
pub const CERTIFICATE_FILE: &str = "tls.crt";
pub const KEY_FILE: &str = "tls.key";

/// Credentials as text.
pub struct Pems {
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

impl Pems {
    pub fn save(&self, folder: &Path) -> Result<()> {
        files::create_private_dir(folder)?;
        let contents = [(CA_FILE, &self.ca), (KEY_FILE, &self.key), (CERTIFICATE_FILE, &self.certificate)];
        contents.iter().try_for_each(|(name, content)| files::replace(&folder.join(name), content.as_bytes()))
    }
}

/// An identity, its key, and the authority that it trusts. It is cheap to clone.
#[derive(Clone)]
pub struct Credentials {
    identity: Identity,
    roots: Arc<RootCertStore>,
    own: Arc<SingleCertAndKey>,
    client: Arc<ClientConfig>,
}

impl Credentials {
    /// Reads a folder that [`Pems::save`] wrote.
    pub fn load(folder: &Path) -> Result<Self> {
        let [ca, certificate, key] = [CA_FILE, CERTIFICATE_FILE, KEY_FILE].map(|name| read(&folder.join(name)));
        let pems = Pems { ca: ca?, certificate: certificate?, key: key? };
        Self::from_pems(&pems).with_context(|| format!("the credentials in {} are unusable", folder.display()))
    }

    pub fn from_pems(pems: &Pems) -> Result<Self> {
        let roots = Arc::new(roots(&pems.ca)?);
        let key = certified_key(&pems.certificate, &pems.key)?;
        let identity =
            Identity::from_certificate(key.end_entity_cert()?).context("the certificate has no common name")?;
        let own = Arc::new(SingleCertAndKey::from(key));
        let mut client = client_builder(roots.clone())?.with_client_cert_resolver(own.clone());
        client.alpn_protocols = vec![b"h2".to_vec()];
        // Connections are long-lived, so a session cache would only cost memory.
        client.resumption = Resumption::disabled();
        Ok(Self { identity, roots, own, client: Arc::new(client) })
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub(crate) fn client_config(&self) -> Arc<ClientConfig> {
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

    fn client_verifier(&self) -> ClientCertVerifierBuilder {
        WebPkiClientVerifier::builder_with_provider(self.roots.clone(), provider())
    }

    fn server_config(&self, verifier: ClientCertVerifierBuilder, protocols: &[&str]) -> Result<Arc<ServerConfig>> {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier.build()?)
            .with_cert_resolver(self.own.clone());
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
fn provider() -> Arc<CryptoProvider> {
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

fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>> {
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
