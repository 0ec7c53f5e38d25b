//! A containerd of one node's own, with its own bridge, cgroup and state. It outlives the kubelet, which adopts it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use muster_rpc::files;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::process::Signal;
use serde_json::json;
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use super::{CgroupDriver, host, mirrors, nested};
use crate::builtin::image::STABLE_NAME;
use crate::machine::network::PodRange;
use crate::machine::{bridge, mounts};
use crate::runtime::exits::Process;
use crate::support::{blocking, digest, if_present, names_in};

/// It reads back every container first, which is slow on a full and busy node.
const START_TIMEOUT: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(3);
/// Nothing announces that its socket is listening.
const START_POLL: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct Containerd {
    /// Names its bridge, cgroup and folder under `/run`. It follows from the data directory, and fits an interface name.
    name: String,
    /// Images and settings.
    home: PathBuf,
    /// Sockets and whatever else a reboot should clear. It is short, as a socket's path must be.
    state: PathBuf,
    pub snapshotter: &'static str,
    driver: CgroupDriver,
}

impl Containerd {
    /// Writes its settings.
    pub fn prepare(data_dir: &Path, driver: CgroupDriver) -> Result<Self> {
        let name = format!("muster{:08x}", digest(data_dir.as_os_str().as_bytes()) as u32);
        let (home, state) = (data_dir.join("containerd"), Path::new("/run/muster").join(&name));
        nested::clear_if_stale(&state)?;
        nested::free_top_cgroup(Path::new("/sys/fs/cgroup")).context("cannot make room for the pods' cgroups")?;
        files::create_private_dir(&home.join("cni"))?;
        let snapshotter = if overlay_works(&home.join("probe")) { "overlayfs" } else { "native" };
        let containerd = Self { name, home, state, snapshotter, driver };
        files::replace(&containerd.home.join("config.toml"), containerd.settings()?.as_bytes())?;
        Ok(containerd)
    }

    /// Makes the bridge, and writes the network's settings, which containerd watches.
    pub fn set_up_network(&self, range: PodRange) -> Result<()> {
        bridge::ensure(&self.name, range)?;
        let (file, settings) = (self.home.join("cni/10-muster.conflist"), self.network(range).to_string());
        if fs::read_to_string(&file).is_ok_and(|present| present == settings) {
            return Ok(());
        }
        files::replace(&file, settings.as_bytes())
    }

    pub fn socket(&self) -> PathBuf {
        self.state.join("containerd.sock")
    }

    pub fn cgroup(&self) -> String {
        self.driver.parent(&self.name)
    }

    /// A file that lasts just as long as its images do.
    pub fn beside_images(&self, name: &str) -> PathBuf {
        self.home.join("root").join(name)
    }

    fn settings(&self) -> Result<String> {
        // A JSON string is a TOML string too.
        let quoted = |path: PathBuf| json!(path.to_string_lossy());
        let cri = r#"plugins."io.containerd.grpc.v1.cri""#;
        Ok(format!(
            r#"version = 2
root = {root}
state = {state}
[grpc]
address = {socket}
[debug]
level = "warn"
[plugins."io.containerd.internal.v1.opt"]
path = {opt}
[{cri}]
sandbox_image = "{STABLE_NAME}"
restrict_oom_score_adj = {restricted}
netns_mounts_under_state_dir = true
enable_unprivileged_ports = true
stream_server_address = "127.0.0.1"
stream_server_port = "0"
[{cri}.registry]
config_path = {registries}
[{cri}.cni]
bin_dir = "{plugins}"
conf_dir = {networks}
[{cri}.containerd]
snapshotter = "{snapshotter}"
[{cri}.containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[{cri}.containerd.runtimes.runc.options]
Root = {runc}
SystemdCgroup = {systemd}
"#,
            root = quoted(self.home.join("root")),
            state = quoted(self.state.join("state")),
            socket = quoted(self.socket()),
            opt = quoted(self.home.join("opt")),
            restricted =
                !rustix::thread::capabilities(None)?.effective.contains(rustix::thread::CapabilitySet::SYS_RESOURCE),
            plugins = host::cni_folder().map_err(|why| anyhow!(why))?,
            registries = quoted(mirrors::folder(self.home.parent().unwrap_or(&self.home))),
            networks = quoted(self.home.join("cni")),
            systemd = self.driver == CgroupDriver::Systemd,
            snapshotter = self.snapshotter,
            runc = quoted(self.state.join("runc")),
        ))
    }

    fn network(&self, range: PodRange) -> serde_json::Value {
        let addresses = json!({
            "type": "host-local",
            "ranges": [[{"subnet": range.to_string(), "gateway": range.gateway()}]],
            "routes": [{"dst": "0.0.0.0/0"}],
            "dataDir": self.state.join("addresses").to_string_lossy(),
        });
        json!({"cniVersion": "0.4.0", "name": self.name, "plugins": [
            {
                "type": "bridge", "bridge": self.name, "mtu": bridge::MTU, "ipam": addresses,
                "isGateway": true, "hairpinMode": true, "ipMasq": false,
            },
            {"type": "portmap", "capabilities": {"portMappings": true}},
        ]})
    }

    /// Adopts the one that is running, or starts it. Either way it prints `containerd PID`.
    pub async fn ensure_running(&self) -> Result<Process> {
        let (pid, process) = match self.find().await {
            Some(found) => found,
            None => self.start().await?,
        };
        // Whoever asked may have stopped listening.
        let _ = writeln!(std::io::stdout(), "containerd {pid}");
        Ok(process)
    }

    /// The process that listens on the socket.
    async fn find(&self) -> Option<(u32, Process)> {
        let pid = UnixStream::connect(self.socket()).await.ok()?.peer_cred().ok()?.pid()?.try_into().ok()?;
        Some((pid, Process::open(pid).ok()?))
    }

    async fn start(&self) -> Result<(u32, Process)> {
        let log = self.home.join("containerd.log");
        if_present(fs::rename(&log, crate::logs::rotated(&log)))?;
        let mut child = tokio::process::Command::new(host::program("containerd").map_err(|why| anyhow!(why))?)
            .arg("--config")
            .arg(self.home.join("config.toml"))
            .env("PATH", std::env::join_paths(host::search_path())?)
            .env_remove("NOTIFY_SOCKET")
            .current_dir("/")
            // Ctrl-C in the kubelet's terminal is not for it.
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::options().create(true).append(true).open(&log)?)
            .spawn()
            .context("cannot start containerd")?;
        let listening = async {
            loop {
                match self.find().await {
                    Some(found) => return found,
                    None => sleep(START_POLL).await,
                }
            }
        };
        let why = tokio::select! {
            found = listening => {
                // An earlier kubelet's may have been still starting, and have won.
                if child.id() != Some(found.0) {
                    child.kill().await?;
                }
                return Ok(found);
            }
            status = child.wait() => format!("ended with {}", status?),
            () = sleep(START_TIMEOUT) => child.kill().await.map(|()| "did not start in time".into())?,
        };
        let last_words = fs::read_to_string(&log).unwrap_or_default();
        bail!("containerd {why}: {} (see {})", last_words.lines().last().unwrap_or_default(), log.display())
    }

    /// Stops it, and removes everything of it but its images and settings.
    pub async fn shut_down(&self) -> Result<()> {
        if let Some((_, process)) = self.find().await {
            for signal in [Signal::TERM, Signal::KILL] {
                process.signal(signal)?;
                let _ = timeout(STOP_TIMEOUT, process.ended()).await;
            }
        }
        let Self { name, state, .. } = self.clone();
        blocking(move || {
            let top = Path::new("/sys/fs/cgroup");
            for hierarchy in names_in(top)?.into_iter().chain([String::new()]) {
                // Its children are those of containers that died with the node, and that runc no longer knows.
                let own = top.join(hierarchy).join(&name);
                for child in names_in(&own).unwrap_or_default().into_iter().chain([String::new()]) {
                    // Most of these are no cgroups, and one that still holds a process has to stay.
                    let _ = fs::remove_dir(own.join(child));
                }
            }
            bridge::delete(&name).with_context(|| format!("cannot remove the bridge {name}"))?;
            mounts::remove_folder(&state)
        })
        .await
    }
}

/// Tries a mount, since overlayfs may be missing, or refuse the file system under the data directory.
pub fn overlay_works(folder: &Path) -> bool {
    let attempt = || -> Result<()> {
        let parts = ["lower", "upper", "work", "merged"].map(|part| folder.join(part));
        parts.iter().try_for_each(fs::create_dir_all)?;
        let [lower, upper, work, merged] = &parts;
        let options = format!("lowerdir={},upperdir={},workdir={}", lower.display(), upper.display(), work.display());
        mount("overlay", merged, "overlay", MountFlags::empty(), std::ffi::CString::new(options)?.as_c_str())?;
        Ok(unmount(merged, UnmountFlags::DETACH)?)
    };
    let works = attempt()
        .inspect_err(|error| tracing::info!(%error, "no overlayfs here: images are copied for each container"))
        .is_ok();
    // A leftover is a few empty folders.
    let _ = mounts::remove_folder(folder);
    works
}
