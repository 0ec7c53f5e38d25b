//! The cluster's certificate authority.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use time::{Duration, OffsetDateTime};

use crate::credentials::{CA_FILE, Pems, read};
use crate::{Identity, files};

const KEY_FILE: &str = "ca.key";
const AUTHORITY_LIFETIME: Duration = Duration::days(3650);
const CERTIFICATE_LIFETIME: Duration = Duration::days(365);
/// Certificates start in the past, so that a peer whose clock runs behind accepts them.
const CLOCK_SKEW: Duration = Duration::hours(1);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
}

impl Authority {
    /// Reads `ca.crt` and `ca.key` from a folder, or makes them there if it has no certificate yet.
    pub fn load_or_create(folder: &Path) -> Result<Self> {
        if !fs::exists(folder.join(CA_FILE)).with_context(|| format!("cannot read {}", folder.display()))? {
            let key = KeyPair::generate()?;
            let mut parameters = parameters("muster-ca", AUTHORITY_LIFETIME);
            parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            parameters.key_usages.push(KeyUsagePurpose::KeyCertSign);
            files::create_private_dir(folder)?;
            // The key goes first: a certificate on disk then always has its key.
            files::replace_durably(&folder.join(KEY_FILE), key.serialize_pem().as_bytes())?;
            files::replace_durably(&folder.join(CA_FILE), parameters.self_signed(&key)?.pem().as_bytes())?;
        }
        Self::load(folder)
    }

    pub fn load(folder: &Path) -> Result<Self> {
        let (certificate, key) = (read(&folder.join(CA_FILE))?, read(&folder.join(KEY_FILE))?);
        let issuer = KeyPair::from_pem(&key).and_then(|key| Issuer::from_ca_cert_pem(&certificate, key));
        let issuer = issuer.with_context(|| format!("the certificate authority in {} is damaged", folder.display()))?;
        Ok(Self { issuer, certificate })
    }

    /// A new key and certificate. A service's or node's also serves, under its server name and as each of `hosts`
    /// (DNS names or IP addresses), which are what kubectl and grpcurl check.
    pub fn issue(&self, identity: &Identity, hosts: &[String]) -> Result<Pems> {
        let mut parameters = parameters(identity.user(), CERTIFICATE_LIFETIME);
        ensure!(identity.groups().len() <= 1, "a certificate from this authority names at most one group");
        for group in identity.groups() {
            parameters.distinguished_name.push(DnType::OrganizationName, group.as_str());
        }
        parameters.use_authority_key_identifier_extension = true;
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
        if let Some(server_name) = identity.server_name() {
            parameters.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
            let names: Vec<_> = hosts.iter().cloned().chain([server_name]).collect();
            parameters.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
        }
        let key = KeyPair::generate()?;
        let certificate = parameters.signed_by(&key, &self.issuer)?.pem();
        Ok(Pems { ca: self.certificate.clone(), certificate, key: key.serialize_pem() })
    }
}

fn parameters(common_name: &str, lifetime: Duration) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters.not_before = OffsetDateTime::now_utc() - CLOCK_SKEW;
    parameters.not_after = OffsetDateTime::now_utc() + lifetime;
    parameters.key_usages.push(KeyUsagePurpose::DigitalSignature);
    parameters
}
