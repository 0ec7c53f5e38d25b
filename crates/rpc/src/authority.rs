//! The cluster's certificate authority.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PublicKeyData, SignatureAlgorithm, SubjectPublicKeyInfo,
};
use time::OffsetDateTime;

use crate::credentials::{CA_FILE, Pems, certificates, read};
use crate::token::{Mint, Token};
use crate::{Identity, files};

const KEY_FILE: &str = "ca.key";
/// Every client knows it, and its handshakes are the cheapest among the NIST curves.
const ALGORITHM: &SignatureAlgorithm = &PKCS_ECDSA_P256_SHA256;
const AUTHORITY_LIFETIME: Duration = Duration::from_hours(3650 * 24);
const CERTIFICATE_LIFETIME: Duration = Duration::from_hours(365 * 24);
/// Certificates count in whole seconds, and a renewal needs a few of them.
const SHORTEST_LIFETIME: Duration = Duration::from_secs(5);
/// Certificates start in the past, so that a peer whose clock runs behind accepts them.
pub(crate) const CLOCK_SKEW: Duration = Duration::from_hours(1);

/// The flag of each command that issues certificates.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct LifetimeFlag {
    /// How long each certificate is valid. It is renewed a little after half of that
    #[arg(long, value_name = "DURATION", default_value = "365d", value_parser = lifetime)]
    pub certificate_lifetime: Duration,
}

fn lifetime(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let is_sensible = (SHORTEST_LIFETIME..=AUTHORITY_LIFETIME).contains(&time);
    if is_sensible { Ok(time) } else { Err("must be between 5s and 3650d".into()) }
}

/// A key that waits for its certificate. Only its public half leaves the process that made it.
pub struct NewKey(KeyPair);

impl NewKey {
    pub fn generate() -> Result<Self> {
        Ok(Self(KeyPair::generate_for(ALGORITHM)?))
    }

    /// As a DER SubjectPublicKeyInfo.
    pub fn public(&self) -> Vec<u8> {
        self.0.subject_public_key_info()
    }

    pub fn with(self, ca: String, certificate: String) -> Pems {
        Pems { ca, certificate, key: self.0.serialize_pem() }
    }
}

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
    lifetime: Duration,
    mint: Mint,
}

impl Authority {
    /// Reads `ca.crt` and `ca.key` from a folder, or makes them there if it has no certificate yet.
    pub fn load_or_create(folder: &Path) -> Result<Self> {
        if !fs::exists(folder.join(CA_FILE)).with_context(|| format!("cannot read {}", folder.display()))? {
            let key = KeyPair::generate_for(ALGORITHM)?;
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
        let parse = || -> Result<Self> {
            let key = KeyPair::from_pem(&key)?;
            let mint = Mint::new(&certificates(&certificate)?.swap_remove(0), key.serialized_der());
            let issuer = Issuer::from_ca_cert_pem(&certificate, key)?;
            Ok(Self { issuer, certificate, lifetime: CERTIFICATE_LIFETIME, mint })
        };
        parse().with_context(|| format!("the certificate authority in {} is damaged", folder.display()))
    }

    /// Sets the lifetime of the certificates that it issues.
    pub fn with_lifetime(self, flag: LifetimeFlag) -> Self {
        Self { lifetime: flag.certificate_lifetime.min(AUTHORITY_LIFETIME), ..self }
    }

    /// Its own, as PEM.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    pub fn token(&self, ttl: Duration) -> Result<Token> {
        self.mint.make(SystemTime::now(), ttl)
    }

    pub fn check_token(&self, token: &Token) -> Result<()> {
        self.mint.check(token, SystemTime::now())
    }

    /// A new key and certificate. A service's or node's also serves, under its server name and as each of `hosts`
    /// (DNS names or IP addresses), which are what kubectl and grpcurl check.
    pub fn issue(&self, identity: &Identity, hosts: &[String]) -> Result<Pems> {
        let key = NewKey::generate()?;
        let certificate = self.sign(identity, hosts, &key.0)?;
        Ok(key.with(self.certificate.clone(), certificate))
    }

    /// As [`Self::issue`], for a key that was made elsewhere: see [`NewKey::public`]. It gives the certificate as PEM.
    pub fn certify(&self, identity: &Identity, hosts: &[String], public_key: &[u8]) -> Result<String> {
        let key = SubjectPublicKeyInfo::from_der(public_key).ok().filter(|key| key.algorithm() == ALGORITHM);
        self.sign(identity, hosts, &key.context("the public key is not an ECDSA P-256 key in DER")?)
    }

    fn sign(&self, identity: &Identity, hosts: &[String], key: &impl PublicKeyData) -> Result<String> {
        let mut parameters = parameters(identity.user(), self.lifetime);
        ensure!(identity.groups().len() <= 1, "a certificate from this authority names at most one group");
        for group in identity.groups() {
            parameters.distinguished_name.push(DnType::OrganizationName, group.as_str());
        }
        parameters.use_authority_key_identifier_extension = true;
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
        if let Some(server_name) = identity.server_name() {
            parameters.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
            let names: Vec<_> =
                hosts.iter().filter(|host| **host != server_name).chain([&server_name]).cloned().collect();
            parameters.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
        }
        Ok(parameters.signed_by(key, &self.issuer)?.pem())
    }
}

fn parameters(common_name: &str, lifetime: Duration) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    let now = OffsetDateTime::now_utc();
    (parameters.not_before, parameters.not_after) = (now - CLOCK_SKEW, now + lifetime);
    parameters.key_usages.push(KeyUsagePurpose::DigitalSignature);
    parameters
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Credentials;

    #[test]
    fn a_key_made_elsewhere_is_certified_and_nothing_else_is() {
        let authority = Authority::load_or_create(tempfile::tempdir().unwrap().path()).unwrap();
        let (node, key) = (Identity::node("a"), NewKey::generate().unwrap());
        let other_curve = KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap().subject_public_key_info();
        for wrong in [&[][..], &key.public()[..40], &other_curve] {
            assert!(authority.certify(&node, &[], wrong).is_err());
        }
        let certificate = authority.certify(&node, &["::1".into(), "10.0.0.1".into()], &key.public()).unwrap();
        let credentials = Credentials::from_pems(&key.with(authority.certificate().into(), certificate)).unwrap();
        let certificate = credentials.certificate().unwrap();
        assert_eq!(certificate.hosts, ["::1", "10.0.0.1", "a.node.muster.internal"]);
        assert_eq!(certificate.lifetime(), CERTIFICATE_LIFETIME);
    }
}
