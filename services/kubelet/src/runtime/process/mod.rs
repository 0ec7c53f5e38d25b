//! A runtime that needs no root and no containerd. Each container's command runs on the host, with no isolation,
//! under a [`shim`]. A sandbox is no more than a loopback address.

mod execute;
mod record;
pub mod shim;
mod unsupported;
mod usage;

use std::collections::HashMap;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use rustix::process::Signal;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use self::record::Order;
use super::exits::{Exits, Process};
use super::folders::PodFolders;
use super::{Executed, Exit, Fault, Launch, NO_POD_RANGE, Observed, Runtime, Sandbox, Uid, Wakes};
use crate::logs::Rotation;
use crate::machine::network::PodRange;
use crate::pod::spec::PodExt;
use crate::support::{blocking, digest, if_present, lock, names_in};

const ID_PREFIX: &str = "process://";
const SANDBOX_FILE: &str = "sandbox.json";
const RUNS: &str = "runs";
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A shim starts, or ends after a kill, in milliseconds unless the machine is stuck.
const SHIM_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Processes {
    folders: PodFolders,
    executable: PathBuf,
    rotation: Rotation,
    /// The second byte of its pods' addresses.
    loopback_part: u8,
    addresses: Mutex<Addresses>,
    exits: Exits,
    wakes: Wakes,
}

struct Addresses {
    range: Option<PodRange>,
    taken: HashMap<Uid, Ipv4Addr>,
    last: Ipv4Addr,
}

impl Processes {
    /// Adopts whatever an earlier kubelet left in the data directory.
    pub fn open(data_dir: &Path, rotation: Rotation, wakes: Wakes) -> Result<Self> {
        // Clusters on one machine share its loopback and may be given the same range, so the folder picks the /16.
        let loopback_part = 1 + (digest(data_dir.as_os_str().as_bytes()) % 254) as u8;
        let folders = PodFolders::new(data_dir);
        let mut taken = HashMap::new();
        for uid in names_in(folders.root()).context("cannot list the pods' folders")? {
            let sandbox: Option<Sandbox> = record::read(&folders.of(&uid).join(SANDBOX_FILE))?;
            taken.extend(
                sandbox
                    .and_then(|sandbox| sandbox.address?.parse::<Ipv4Addr>().ok())
                    .map(|address| (Uid::from(uid), address)),
            );
        }
        let executable = std::env::current_exe().context("cannot find this executable")?;
        let addresses = Addresses { range: None, taken, last: Ipv4Addr::UNSPECIFIED }.into();
        Ok(Self { folders, executable, rotation, loopback_part, addresses, exits: Exits::new(wakes.clone()), wakes })
    }

    fn run_folder(&self, uid: &str, id: &str) -> PathBuf {
        self.folders.of(uid).join(RUNS).join(id.trim_start_matches(ID_PREFIX))
    }

    fn take_address(&self, uid: &Uid) -> Result<Ipv4Addr> {
        let mut addresses = lock(&self.addresses);
        let range = addresses.range.context(NO_POD_RANGE)?;
        let free = range.next_free(addresses.last, |address| addresses.taken.values().any(|taken| *taken == address));
        let address = free.with_context(|| format!("no address is free in {range}"))?;
        addresses.last = address;
        addresses.taken.insert(uid.clone(), address);
        Ok(address)
    }

    fn order(&self, uid: &str, launch: Launch) -> Order {
        let container = launch.container;
        let own_dir = self.folders.of(uid).join("work").join(&container.name);
        let path = format!("{}:{SYSTEM_PATH}", self.executable.parent().unwrap_or(Path::new("/")).display());
        let defaults =
            [("PATH", path), ("HOSTNAME", launch.pod.hostname().into()), ("HOME", own_dir.display().to_string())];
        let mut words = [&launch.command[..], &launch.args].concat();
        // The built-in image is this executable, whatever its file is called here.
        if container.image.as_deref() == Some(crate::builtin::image::STABLE_NAME)
            && let Some(program) = words.first_mut().filter(|program| *program == "muster")
        {
            *program = self.executable.display().to_string();
        }
        Order {
            run: launch.run(format!("{ID_PREFIX}{:032x}", fastrand::u128(..))),
            words,
            env: defaults.into_iter().map(|(name, value)| (name.into(), value)).chain(launch.env).collect(),
            working_dir: own_dir.join(container.working_dir.as_deref().unwrap_or_default()),
            log_file: self.folders.log_file(uid, &container.name, launch.attempt),
            rotation: self.rotation,
            keep_input_open: container.stdin == Some(true),
            no_new_privileges: container
                .security_context
                .as_ref()
                .is_some_and(|context| context.allow_privilege_escalation == Some(false)),
        }
    }

    async fn spawn_shim(&self, uid: &Uid, order: Order) -> Result<()> {
        let folder = self.run_folder(uid, &order.run.id);
        let (folders, uid, run_folder) = (self.folders.clone(), uid.clone(), folder.clone());
        let locked_order = blocking(move || {
            folders.prepare_log(&uid, &order.run.container, order.run.attempt)?;
            fs::create_dir_all(folders.of(&uid).join("work").join(&order.run.container))?;
            fs::create_dir_all(&run_folder)?;
            record::write(&run_folder.join(record::ORDER), &order)?;
            let file = File::open(run_folder.join(record::ORDER))?;
            file.lock()?;
            Ok(file)
        });
        // The link leads to this very build even if the file has been replaced or removed.
        let mut shim = tokio::process::Command::new("/proc/self/exe")
            .arg0("muster")
            .arg("shim")
            .arg(&folder)
            .env_clear()
            .current_dir("/")
            .stdin(locked_order.await?)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .context("cannot start a shim")?;
        let mut news = shim.stdout.take().context("the shim has no output")?;
        if timeout(SHIM_TIMEOUT, news.read_u8()).await.context("the shim did not answer")?.is_err() {
            let exit = blocking(move || record::read::<Exit>(&folder.join(record::EXIT))).await?;
            bail!(exit.map_or("the shim ended without starting the command".into(), |exit| exit.message));
        }
        Ok(())
    }
}

/// Unset if the shim has ended.
fn open_shim(folder: &Path, pid: u32) -> Result<Option<Process>> {
    let process = Process::open(pid);
    // Only a lock that is still held proves that the number meant the shim.
    if record::shim_lives(folder)? { Ok(Some(process.context("cannot watch a shim")?)) } else { Ok(None) }
}

#[tonic::async_trait]
impl Runtime for Processes {
    fn version(&self) -> String {
        concat!("process://", env!("CARGO_PKG_VERSION")).into()
    }

    fn problem(&self) -> Option<String> {
        lock(&self.addresses).range.is_none().then(|| NO_POD_RANGE.into())
    }

    async fn use_pod_range(&self, range: PodRange) -> Result<()> {
        let (mut addresses, range) = (lock(&self.addresses), range.moved_to(127, self.loopback_part));
        if addresses.range.replace(range) != Some(range) {
            addresses.last = range.first;
        }
        Ok(())
    }

    fn unsupported(&self, pod: &Pod) -> Vec<String> {
        unsupported::fields(pod)
    }

    async fn pods(&self) -> Result<Vec<Uid>> {
        self.folders.list().await
    }

    async fn observe(&self, uid: &Uid, _: Option<&Pod>) -> Result<Observed> {
        let folder = self.folders.of(uid);
        let (sandbox, runs) = blocking(move || {
            let runs =
                names_in(&folder.join(RUNS))?.into_iter().map(|name| record::inspect(&folder.join(RUNS).join(name)));
            Ok((
                record::read::<Sandbox>(&folder.join(SANDBOX_FILE))?,
                runs.filter_map(Result::transpose).collect::<Result<Vec<_>>>()?,
            ))
        })
        .await?;
        for (run, shim) in &runs {
            let Some(shim) = shim.filter(|_| !self.exits.awaits(&run.id)) else { continue };
            match open_shim(&self.run_folder(uid, &run.id), shim)? {
                Some(shim) => self.exits.wake_after(uid, &run.id, async move { shim.ended().await }),
                None => self.wakes.pod(uid.clone()),
            }
        }
        Ok(Observed { sandboxes: sandbox.into_iter().collect(), runs: runs.into_iter().map(|(run, _)| run).collect() })
    }

    async fn start_sandbox(&self, uid: &Uid, pod: &Pod, attempt: u32) -> Result<(), Fault> {
        let folder = self.folders.of(uid);
        let start = async {
            let address = if pod.on_host_network() { None } else { Some(self.take_address(uid)?.to_string()) };
            let sandbox = Sandbox {
                id: format!("{:016x}", fastrand::u64(..)),
                attempt,
                created: Timestamp::now(),
                ready: true,
                address,
            };
            blocking(move || {
                fs::create_dir_all(&folder)?;
                record::write(&folder.join(SANDBOX_FILE), &sandbox)
            })
            .await
        };
        start.await.map_err(|error| Fault::new(Fault::SANDBOX, error))
    }

    async fn stop_sandbox(&self, uid: &Uid, _: &str) -> Result<()> {
        let file = self.folders.of(uid).join(SANDBOX_FILE);
        blocking(move || match record::read::<Sandbox>(&file)? {
            Some(sandbox) => record::write(&file, &Sandbox { ready: false, address: None, ..sandbox }),
            None => Ok(()),
        })
        .await?;
        lock(&self.addresses).taken.remove(uid);
        Ok(())
    }

    async fn remove_sandbox(&self, uid: &Uid, _: &str) -> Result<()> {
        let file = self.folders.of(uid).join(SANDBOX_FILE);
        blocking(move || Ok(if_present(fs::remove_file(file)).map(drop)?)).await
    }

    async fn start(&self, uid: &Uid, launch: Launch<'_>) -> Result<(), Fault> {
        if let Some(path) = launch.devices.needs_container() {
            let why = format!("this node (runtime: process) cannot provide a device plugin's {path:?}");
            return Err(Fault::new(Fault::CONFIG, why));
        }
        self.spawn_shim(uid, self.order(uid, launch)).await.map_err(|error| Fault::new("RunContainerError", error))
    }

    async fn stop(&self, uid: &Uid, id: &str, grace: Duration) -> Result<()> {
        let folder = self.run_folder(uid, id);
        let inspected = blocking({
            let folder = folder.clone();
            move || record::inspect(&folder)
        });
        let Some((_, Some(pid))) = inspected.await? else { return Ok(()) };
        let Some(shim) = open_shim(&folder, pid)? else { return Ok(()) };
        // The last is for a shim that is itself stuck. Its command is then killed when the run is next inspected.
        for (signal, patience) in
            [(Signal::TERM, grace), (shim::KILL_SIGNAL, SHIM_TIMEOUT), (Signal::KILL, SHIM_TIMEOUT)]
        {
            shim.signal(signal)?;
            if timeout(patience, shim.ended()).await.is_ok() {
                return Ok(());
            }
        }
        bail!("process {pid} outlived SIGKILL")
    }

    async fn ended(&self, id: &str) {
        self.exits.ended(id).await;
    }

    async fn execute(&self, uid: &Uid, id: &str, command: &[String], time: Duration) -> Result<Option<Executed>> {
        execute::beside(&self.run_folder(uid, id), command, time).await
    }

    fn meter(&self) -> Option<&dyn super::Meter> {
        Some(&self.folders)
    }

    async fn remove(&self, uid: &Uid, id: &str) -> Result<()> {
        let folder = self.run_folder(uid, id);
        blocking(move || {
            let has_exited = folder.join(record::EXIT).exists();
            ensure!(has_exited || !record::shim_lives(&folder)?, "the container is still starting");
            Ok(if_present(fs::remove_dir_all(folder)).map(drop)?)
        })
        .await
    }

    fn log_file(&self, uid: &Uid, container: &str, attempt: u32) -> Option<PathBuf> {
        Some(self.folders.log_file(uid, container, attempt))
    }

    async fn forget(&self, uid: &Uid) -> Result<()> {
        lock(&self.addresses).taken.remove(uid);
        self.folders.remove(uid).await
    }
}
