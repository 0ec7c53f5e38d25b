//! Which store a backup command speaks to.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use muster_proto::v1::backup_service_client::BackupServiceClient;
use muster_rpc::client::patient_channel;
use muster_rpc::flags::host_and_port;
use muster_rpc::{Credentials, Service};
use tonic::transport::Channel;

use crate::supervisor::Roster;

/// Those of `muster up` and `muster server`.
const USUAL_FOLDERS: [&str; 2] = [crate::up::DEFAULT_DATA_DIR, crate::server::DEFAULT_DATA_DIR];

#[derive(Debug, clap::Args)]
pub struct TargetFlags {
    /// Folder of a running `muster up` or `muster server` [default: .muster or /var/lib/muster/server]
    #[arg(long, value_name = "DIR", conflicts_with_all = ["store", "credentials"])]
    data_dir: Option<PathBuf>,
    /// Addresses of the store, tried in turn
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', value_parser = host_and_port, requires = "credentials")]
    store: Vec<String>,
    /// Folder that holds an administrator's ca.crt, tls.crt and tls.key
    #[arg(long, value_name = "DIR", requires = "store")]
    credentials: Option<PathBuf>,
}

pub struct Target {
    /// For messages.
    pub name: String,
    pub client: BackupServiceClient<Channel>,
}

impl TargetFlags {
    pub fn connect(&self) -> Result<Target> {
        match (&self.credentials, &self.data_dir) {
            (Some(credentials), _) => {
                Target::at(format!("the store at {}", self.store.join(",")), &self.store, credentials)
            }
            (None, Some(folder)) => Target::in_folder(folder),
            (None, None) => Target::only_one_in(&USUAL_FOLDERS.map(Path::new)),
        }
    }
}

impl Target {
    fn at(name: String, addresses: &[String], credentials: &Path) -> Result<Self> {
        let channel = patient_channel(&Credentials::load(credentials)?, &Service::Store.identity(), addresses)?;
        Ok(Self { name, client: BackupServiceClient::new(channel) })
    }

    fn in_folder(folder: &Path) -> Result<Self> {
        let (addresses, credentials) = Roster::look_up(folder, Service::Store.name())?;
        ensure!(!addresses.is_empty(), "no store is running in {}", folder.display());
        Self::at(format!("the cluster in {}", folder.display()), &addresses, &credentials)
    }

    /// A restore must never land on a guess between two clusters.
    fn only_one_in(folders: &[&Path]) -> Result<Self> {
        let (mut running, mut reasons) = (Vec::new(), Vec::new());
        for folder in folders {
            match Self::in_folder(folder) {
                Ok(target) => running.push(target),
                Err(error) => reasons.push(format!("{error:#}")),
            }
        }
        match (running.pop(), running.pop()) {
            (Some(target), None) => Ok(target),
            (Some(one), Some(other)) => bail!("give --data-dir to choose between {} and {}", other.name, one.name),
            (None, _) => bail!("give --data-dir, or --store with --credentials: {}", reasons.join("; ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use muster_rpc::{Authority, Identity};

    use super::*;
    use crate::supervisor::roster::Process;

    #[tokio::test]
    async fn without_flags_only_a_sole_running_cluster_is_taken() {
        let root = tempfile::tempdir().unwrap();
        let authority = Authority::load_or_create(&root.path().join("ca")).unwrap();
        authority.issue(&Identity::administrator(), &[]).unwrap().save(root.path()).unwrap();
        let [one, two, stopped] =
            [("one", "store"), ("two", "store"), ("stopped", "kubelet")].map(|(name, service)| {
                let folder = root.path().join(name);
                std::fs::create_dir(&folder).unwrap();
                let grpc = "127.0.0.1:1".parse().ok();
                let process = Process { service: service.into(), name: name.into(), pid: 1, grpc, metrics_port: None };
                Roster::new(&folder, root.path()).enter(process).unwrap();
                folder
            });
        let choice = |folders: &[&Path]| Target::only_one_in(folders).map_or_else(|it| it.to_string(), |it| it.name);
        assert_eq!(choice(&[&stopped, &two]), format!("the cluster in {}", two.display()));
        assert!(choice(&[&one, &two]).starts_with("give --data-dir to choose"));
        assert!(choice(&[&stopped, root.path()]).contains("no store is running in"));
    }
}
