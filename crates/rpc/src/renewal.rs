//! Replacing a running process's key and certificate before they expire.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, ensure};
use muster_proto::v1::RenewRequest;
use muster_proto::v1::certificate_service_client::CertificateServiceClient;

use crate::authority::NewKey;
use crate::credentials::Pems;
use crate::status::from_status;
use crate::{Certificate, Credentials, Service, client};

/// Timers stand still while a machine is suspended, so no wait trusts them for longer than this.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
/// Attempts are this share of the lifetime apart, within the bounds below.
const ATTEMPTS_IN_A_LIFETIME: u32 = 50;
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Waits by the wall clock, which is the one that certificates go by.
pub async fn sleep_until(time: SystemTime) {
    while let Ok(left) = time.duration_since(SystemTime::now()) {
        tokio::time::sleep(left.min(LONGEST_SLEEP)).await;
    }
}

/// Renews the credentials that came from `folder`, for ever. `certify` turns a public key into a PEM certificate.
pub async fn keep_fresh<F>(credentials: Credentials, folder: PathBuf, certify: impl Fn(Vec<u8>) -> F)
where
    F: Future<Output = Result<String>>,
{
    let mut last_complaint = String::new();
    while let Ok(current) = credentials.certificate() {
        // After a failure it does not wait, even if only the save failed and the certificate in use is new.
        if last_complaint.is_empty() {
            sleep_until(current.renewal_time()).await;
        }
        // Boxed, so that a process holds no memory for it during the months of waiting.
        match Box::pin(renew(&credentials, &current, &folder, &certify)).await {
            Ok(()) => {
                tracing::info!("renewed the certificate");
                last_complaint.clear();
            }
            Err(error) => {
                let expired = if current.has_expired() { ", which has expired" } else { "" };
                let complaint = format!("cannot renew the certificate{expired}");
                if complaint != last_complaint {
                    tracing::warn!(error = ?format!("{error:#}"), "{complaint}");
                    last_complaint = complaint;
                }
            }
        }
        // After a success too: by a clock that runs ahead, even a new certificate is due.
        tokio::time::sleep((current.lifetime() / ATTEMPTS_IN_A_LIFETIME).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
    }
}

async fn renew<F>(
    credentials: &Credentials,
    current: &Certificate,
    folder: &Path,
    certify: &impl Fn(Vec<u8>) -> F,
) -> Result<()>
where
    F: Future<Output = Result<String>>,
{
    let (from, to) = (folder.to_owned(), folder.to_owned());
    let stored = tokio::task::spawn_blocking(move || Pems::load(&from)).await??;
    // An expired certificate opens no connection, so whoever holds the authority puts its successor in the folder.
    if Certificate::from_pem(&stored.certificate)?.expires > current.expires {
        return credentials.replace(&stored);
    }
    let key = NewKey::generate()?;
    let certificate = certify(key.public()).await?;
    let renewed = key.with(stored.ca, certificate);
    ensure!(Credentials::from_pems(&renewed)?.identity() == credentials.identity(), "the answer names someone else");
    // A full disk must not cut a running process off, so the swap does not depend on the save.
    credentials.replace(&renewed)?;
    tokio::task::spawn_blocking(move || renewed.save_durably(&to)).await?
}

/// Asks a node controller at any of the comma-separated `addresses`, over a connection that lasts for this one call.
pub(crate) async fn ask(credentials: Credentials, addresses: String, public_key: Vec<u8>) -> Result<String> {
    let addresses: Vec<_> = addresses.split(',').map(String::from).collect();
    let channel = client::channel(&credentials, &Service::NodeController.identity(), &addresses)?;
    let answer = CertificateServiceClient::new(channel).renew(RenewRequest { public_key: public_key.into() }).await;
    Ok(answer.map_err(|status| anyhow!(from_status(status).message))?.into_inner().certificate)
}
