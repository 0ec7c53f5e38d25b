//! What a certificate says, and when it is due for renewal.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::extensions::GeneralName;

use crate::Identity;
use crate::authority::CLOCK_SKEW;
use crate::listener::Peer;

/// The share of its life after which a certificate is renewed. The rest is for outages of the node controller.
const RENEW_AFTER: f64 = 0.5;
/// Up to this share is added, so that certificates made together are not renewed together.
const RENEW_SPREAD: f64 = 0.15;

/// Reading one verifies nothing: that is the TLS handshake's job.
#[derive(Clone, Debug, PartialEq)]
pub struct Certificate {
    pub identity: Identity,
    /// The DNS names and IP addresses under which it serves.
    pub hosts: Vec<String>,
    pub issued: SystemTime,
    pub expires: SystemTime,
}

impl Certificate {
    pub fn from_pem(pem: &str) -> Result<Self> {
        Self::from_der(&CertificateDer::from_pem_slice(pem.as_bytes()).context("there is no PEM certificate")?)
    }

    /// The one that the peer connected with, whomever the request is for.
    pub fn of<T>(request: &tonic::Request<T>) -> Option<Self> {
        Self::from_der(request.extensions().get::<Peer>()?.1.as_deref()?).ok()
    }

    pub(crate) fn from_der(der: &[u8]) -> Result<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(der).context("the certificate is damaged")?;
        let names = parsed.subject_alternative_name()?.into_iter().flat_map(|names| &names.value.general_names);
        let hosts = names.filter_map(|name| match *name {
            GeneralName::DNSName(name) => Some(name.to_owned()),
            GeneralName::IPAddress(bytes) => {
                let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
                v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok().map(|address| address.to_string())
            }
            _ => None,
        });
        let [start, expires] = [parsed.validity().not_before, parsed.validity().not_after]
            .map(|time| SystemTime::from(time.to_datetime()));
        Ok(Self {
            identity: Identity::from_certificate(der).context("the certificate has no common name")?,
            hosts: hosts.collect(),
            issued: expires.min(start + CLOCK_SKEW),
            expires,
        })
    }

    pub fn has_expired(&self) -> bool {
        SystemTime::now() >= self.expires
    }

    /// It differs a little from call to call.
    pub fn renewal_time(&self) -> SystemTime {
        self.issued + self.lifetime().mul_f64(RENEW_AFTER + RENEW_SPREAD * fastrand::f64())
    }

    pub(crate) fn lifetime(&self) -> Duration {
        self.expires.duration_since(self.issued).unwrap_or_default()
    }
}
