//! Store processes with no other service, so that nothing writes but the test.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};

use muster_control::Store;
use muster_rpc::client::{channel, check_health};
use muster_rpc::{Authority, Credentials, Identity, Service, StoreFlags};
use tempfile::TempDir;

use crate::{Etcd, Signal, eventually, free_port, signal};

/// Dropping it kills them, and shows their logs if the test is failing.
pub struct Stores {
    binary: PathBuf,
    dir: TempDir,
    backend: Vec<String>,
    replicas: Vec<Replica>,
}

struct Replica {
    address: String,
    process: Option<Child>,
}

impl Stores {
    /// One store on a data file. Returns once it serves.
    pub async fn embedded(binary: impl Into<PathBuf>) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let backend = vec![format!("--data-dir={}", dir.path().join("data").display())];
        Self::start(binary.into(), dir, backend, 1).await
    }

    /// Returns once all of them serve.
    pub async fn replicated(binary: impl Into<PathBuf>, etcd: &Etcd, count: usize) -> Self {
        Self::start(binary.into(), tempfile::tempdir().unwrap(), etcd.flags(), count).await
    }

    async fn start(binary: PathBuf, dir: TempDir, backend: Vec<String>, count: usize) -> Self {
        let authority = Authority::load_or_create(&dir.path().join("ca")).unwrap();
        for (identity, folder) in [(Service::Store.identity(), "store"), (Identity::administrator(), "admin")] {
            authority.issue(&identity, &["127.0.0.1".into()]).unwrap().save(&dir.path().join(folder)).unwrap();
        }
        let replica = |_| Replica { address: format!("127.0.0.1:{}", free_port()), process: None };
        let mut stores = Self { binary, dir, backend, replicas: (0..count).map(replica).collect() };
        (0..count).for_each(|index| stores.revive(index));
        for index in 0..count {
            stores.until_serving(index).await;
        }
        stores
    }

    pub fn addresses(&self) -> Vec<String> {
        self.replicas.iter().map(|replica| replica.address.clone()).collect()
    }

    /// The folder with an administrator's credentials.
    pub fn admin_dir(&self) -> PathBuf {
        self.dir.path().join("admin")
    }

    /// An administrator's connection to just that replica.
    pub fn client(&self, index: usize) -> Store {
        let store = vec![self.replicas[index].address.clone()];
        Store::connect(&Credentials::load(&self.admin_dir()).unwrap(), &StoreFlags { store }).unwrap()
    }

    /// Starts it again, as a supervisor would, if it ends meanwhile.
    pub async fn until_serving(&mut self, index: usize) {
        let (admin, address) = (Credentials::load(&self.admin_dir()).unwrap(), [self.addresses().remove(index)]);
        eventually("a serving store", async || {
            self.revive(index);
            check_health(channel(&admin, &Service::Store.identity(), &address).unwrap()).await
        })
        .await;
    }

    pub fn kill(&mut self, index: usize) {
        if let Some(mut process) = self.replicas[index].process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    /// Such as `STOP` and `CONT`.
    pub fn signal(&self, index: usize, with: Signal) {
        signal(self.replicas[index].process.as_ref().expect("a running store").id(), with);
    }

    /// Starts a replica unless it is running, and does not wait for it.
    pub fn revive(&mut self, index: usize) {
        let log = File::options().append(true).create(true).open(self.log(index)).unwrap();
        let Replica { address, process } = &mut self.replicas[index];
        if process.as_mut().is_none_or(|process| process.try_wait().unwrap().is_some()) {
            let mut command = Command::new(&self.binary);
            command.args(["store", "--listen", address]).args(&self.backend);
            command.arg("--credentials").arg(self.dir.path().join("store"));
            *process = Some(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        }
    }

    fn log(&self, index: usize) -> PathBuf {
        self.dir.path().join(format!("store-{index}.log"))
    }
}

impl Drop for Stores {
    fn drop(&mut self) {
        for index in 0..self.replicas.len() {
            self.kill(index);
            if std::thread::panicking() {
                let log = fs::read_to_string(self.log(index)).unwrap_or_default();
                eprintln!("--- store {index}\n{}", &log[log.floor_char_boundary(log.len().saturating_sub(2000))..]);
            }
        }
    }
}
