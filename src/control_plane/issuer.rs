//! The certificates that the supervisor issues itself: its children's first ones, and the administrator's.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use muster_client::failover_kubeconfig_text;
use muster_rpc::authority::LifetimeFlag;
use muster_rpc::credentials::Pems;
use muster_rpc::renewal::sleep_until;
use muster_rpc::{Authority, Certificate, Identity, Service, files};

use crate::console::warn;
use crate::supervisor::Child;

/// Also lets a child finish saving a renewal that it got in its last moment.
const PAUSE: Duration = Duration::from_secs(1);
/// After a failure, which only the disk can cause.
const RETRY: Duration = Duration::from_secs(10);

pub struct Issuer {
    authority: Authority,
    pki: PathBuf,
    /// The credentials' folders of the children that renew over the network.
    wards: Vec<PathBuf>,
}

pub fn ca_dir(data_dir: &Path) -> PathBuf {
    data_dir.join("pki/ca")
}

impl Issuer {
    /// Makes the authority if there is none, and a new administrator.
    pub fn open(data_dir: &Path, lifetime: LifetimeFlag) -> Result<Self> {
        let authority = Authority::load_or_create(&ca_dir(data_dir))?.with_lifetime(lifetime);
        let issuer = Self { authority, pki: data_dir.join("pki"), wards: Vec::new() };
        issuer.renew_administrator()?;
        Ok(issuer)
    }

    pub fn admin_dir(&self) -> PathBuf {
        self.pki.join("admin")
    }

    /// Gives a child fresh credentials, which also name loopback.
    pub fn equip(&mut self, child: &mut Child, hosts: &[String]) -> Result<()> {
        let hosts = [hosts, &["127.0.0.1".into(), "localhost".into()]].concat();
        let (issued, folder) = (self.authority.issue(&child.identity, &hosts), self.pki.join(child.label()));
        issued.with_context(|| format!("cannot issue a certificate for {hosts:?}"))?.save(&folder)?;
        child.flag("--credentials", &folder);
        self.wards.extend((child.identity.service() != Some(Service::NodeController)).then_some(folder));
        Ok(())
    }

    pub fn write_kubeconfig(&self, file: &Path, api_urls: &[String]) -> Result<()> {
        let Pems { ca, certificate, key } = Pems::load(&self.admin_dir())?;
        files::replace(file, failover_kubeconfig_text(api_urls, &ca, &certificate, &key).as_bytes())
    }

    /// Runs for ever, and calls `renewed` after each renewal of the administrator's files.
    pub async fn keep_fresh<T>(&self, renewed: impl Fn() -> Result<()>) -> T {
        // Nothing is due at first, and a start has better things to do than to find that out.
        tokio::time::sleep(PAUSE).await;
        let mut is_unpublished = false;
        loop {
            let step = self.renew_what_is_due(&mut is_unpublished).and_then(|next| {
                if is_unpublished {
                    renewed()?;
                    is_unpublished = false;
                }
                Ok(next)
            });
            let next = step.unwrap_or_else(|error| {
                warn(&format!("cannot renew a certificate: {error:#}"));
                SystemTime::now() + RETRY
            });
            sleep_until(next).await;
        }
    }

    /// Gives the time of the next look.
    fn renew_what_is_due(&self, administrator_changed: &mut bool) -> Result<SystemTime> {
        let mut next = stored(&self.admin_dir()).map_or(SystemTime::UNIX_EPOCH, |admin| admin.renewal_time());
        if next <= SystemTime::now() {
            self.renew_administrator()?;
            *administrator_changed = true;
            next = stored(&self.admin_dir())?.renewal_time();
        }
        for folder in &self.wards {
            // A child renews its own, unless the machine slept through the chance. It then looks in its folder.
            let mut current = stored(folder)?;
            if current.expires + PAUSE <= SystemTime::now() {
                self.authority.issue(&current.identity, &current.hosts)?.save(folder)?;
                current = stored(folder)?;
            }
            next = next.min(current.expires + PAUSE);
        }
        Ok(next)
    }

    fn renew_administrator(&self) -> Result<()> {
        self.authority.issue(&Identity::administrator(), &[])?.save(&self.admin_dir())
    }
}

fn stored(folder: &Path) -> Result<Certificate> {
    Certificate::from_pem(&Pems::load(folder)?.certificate)
}
