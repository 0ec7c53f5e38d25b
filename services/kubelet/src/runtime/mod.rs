//! The narrow trait behind which pods run. A runtime carries out single steps and reports what exists. When to take
//! which step is decided in [`crate::pod`], and everything that decision needs survives in the runtime.

pub mod cri;
mod exits;
mod folders;
mod grant;
pub mod process;
pub mod simulated;
mod usage;
mod wakes;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod};
use muster_proto::v1::Console;
use serde::{Deserialize, Serialize};

pub use self::folders::PodFolders;
pub use self::grant::Grant;
pub use self::usage::{ImageStore, Meter, Usage};
pub use self::wakes::{Wakes, Woken};
use crate::machine::network::PodRange;

/// A runtime's problem until it has been told its pods' addresses.
const NO_POD_RANGE: &str = "the node has no pod range yet: waiting for the node controller to set its spec.podCIDR";

/// A pod's `metadata.uid`.
pub type Uid = Arc<str>;

/// What exists of one pod.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    pub sandboxes: Vec<Sandbox>,
    pub runs: Vec<Run>,
}

impl Observed {
    /// The sandbox in which containers can start.
    pub fn ready_sandbox(&self) -> Option<&Sandbox> {
        self.sandboxes.iter().filter(|sandbox| sandbox.ready).max_by_key(|sandbox| sandbox.attempt)
    }
}

/// What a pod's containers share: above all, its address.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: String,
    pub attempt: u32,
    pub created: Timestamp,
    pub ready: bool,
    /// Unset once it is released, and on the host's network.
    pub address: Option<String>,
}

/// One run of one container.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// As a pod's status shows it, such as `containerd://4f2a`.
    pub id: String,
    pub container: String,
    pub sandbox: String,
    /// The number of runs before it.
    pub attempt: u32,
    /// The number of short runs straight before it, from which its back-off follows.
    pub streak: u32,
    /// As the pod's spec named it.
    pub image: String,
    pub image_id: String,
    pub started: Option<Timestamp>,
    pub state: State,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum State {
    /// Made, but its start was cut short.
    #[default]
    Created,
    Running,
    /// The runtime has lost track of it, so it may still run.
    Unknown,
    Exited(Exit),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    pub code: i32,
    pub reason: String,
    pub message: String,
    pub finished: Option<Timestamp>,
}

impl Exit {
    /// The code of a process that SIGKILL ended.
    pub const KILLED: i32 = 137;

    pub fn now(code: i32) -> Self {
        let reason = if code == 0 { "Completed" } else { "Error" };
        Self { code, reason: reason.into(), message: String::new(), finished: Some(Timestamp::now()) }
    }
}

impl Run {
    pub fn exit(&self) -> Option<&Exit> {
        if let State::Exited(exit) = &self.state { Some(exit) } else { None }
    }

    pub fn may_be_running(&self) -> bool {
        matches!(self.state, State::Running | State::Unknown)
    }
}

/// An image that is on the node.
#[derive(Clone, Debug, Default)]
pub struct Image {
    pub id: String,
    /// Whom it runs as, by number or by name. With neither it runs as root.
    pub uid: Option<i64>,
    pub user_name: String,
}

/// A run to start, with every variable already expanded.
pub struct Launch<'a> {
    pub pod: &'a Pod,
    pub container: &'a Container,
    pub sandbox: &'a Sandbox,
    pub image: Image,
    pub attempt: u32,
    pub streak: u32,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    /// Its variables are in `env` already.
    pub devices: Grant,
    /// One for each of the container's `volumeMounts`, in order.
    pub mounts: Vec<MountSource>,
}

/// What a mount shows, on the node.
pub struct MountSource {
    pub path: PathBuf,
    pub is_read_only: bool,
}

/// For a registry. It is not `Debug`, so that it cannot slip into a log.
pub struct Login {
    pub username: String,
    pub password: String,
}

impl Launch<'_> {
    /// The record of this run before it starts.
    pub fn run(&self, id: String) -> Run {
        Run {
            id,
            container: self.container.name.clone(),
            sandbox: self.sandbox.id.clone(),
            attempt: self.attempt,
            streak: self.streak,
            image: self.container.image.clone().unwrap_or_default(),
            image_id: self.image.id.clone(),
            started: None,
            state: State::Created,
        }
    }
}

/// How a command ended that ran beside a container.
pub struct Executed {
    pub code: i32,
    pub output: String,
}

impl Executed {
    /// As much as an event can show.
    pub const MAX_OUTPUT_BYTES: usize = 1000;

    pub fn new(code: i32, streams: [&[u8]; 2]) -> Self {
        let output: Vec<_> = streams.into_iter().flatten().copied().take(Self::MAX_OUTPUT_BYTES).collect();
        Self { code, output: String::from_utf8_lossy(&output).into() }
    }
}

/// Why something did not start, under the reason that Kubernetes gives it.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub reason: &'static str,
    pub message: String,
}

impl Fault {
    /// The reason for a spec that cannot be run as it is.
    pub const CONFIG: &str = "CreateContainerConfigError";
    pub const SANDBOX: &str = "FailedCreatePodSandBox";
    /// Room for any useful explanation, and a bound on what a runtime can put into a status.
    const MAX_MESSAGE_BYTES: usize = 1000;

    pub fn new(reason: &'static str, cause: impl std::fmt::Display) -> Self {
        Self { reason, message: muster_objects::error::shortened(format!("{cause:#}"), Self::MAX_MESSAGE_BYTES) }
    }
}

/// Stopping and removing succeed if the thing is already stopped or gone. When a run or sandbox that `observe` has
/// shown ends by itself, the runtime tells its [`Wakes`].
#[tonic::async_trait]
pub trait Runtime: Send + Sync {
    /// Such as `containerd://1.7.27`.
    fn version(&self) -> String;

    /// Such as `containerd`.
    fn name(&self) -> String {
        self.version().split("://").next().unwrap_or_default().into()
    }

    /// Why it cannot run pods at present.
    fn problem(&self) -> Option<String> {
        None
    }

    /// New sandboxes take their addresses from this range.
    async fn use_pod_range(&self, _range: PodRange) -> Result<()> {
        Ok(())
    }

    /// Nothing really runs, so nothing ends by itself and nothing is worth an event.
    fn is_simulated(&self) -> bool {
        false
    }

    /// The fields of a pod that it cannot honour.
    fn unsupported(&self, pod: &Pod) -> Vec<String>;

    /// The pods of which anything is left.
    async fn pods(&self) -> Result<Vec<Uid>>;

    /// `pod` is unset if the object is gone.
    async fn observe(&self, uid: &Uid, pod: Option<&Pod>) -> Result<Observed>;

    /// The pod's stored status now tells the whole truth.
    fn settled(&self, _uid: &Uid) {}

    /// Makes a sandbox.
    async fn start_sandbox(&self, uid: &Uid, pod: &Pod, attempt: u32) -> Result<(), Fault>;

    /// Releases a sandbox's address and ports. Its runs stay on record.
    async fn stop_sandbox(&self, uid: &Uid, id: &str) -> Result<()>;

    async fn remove_sandbox(&self, uid: &Uid, id: &str) -> Result<()>;

    /// Unset for a runtime that uses no images.
    fn images(&self) -> Option<&dyn Images> {
        None
    }

    /// A command that cannot be executed is an error, and also leaves a run that has exited.
    async fn start(&self, uid: &Uid, launch: Launch<'_>) -> Result<(), Fault>;

    /// Sends SIGTERM, then SIGKILL after `grace`, and returns once the run has ended.
    async fn stop(&self, uid: &Uid, id: &str, grace: Duration) -> Result<()>;

    /// Resolves once a run that `observe` has shown is no longer running.
    async fn ended(&self, id: &str);

    /// Runs a probe's command beside a run. Unset if it was killed for lack of time.
    async fn execute(&self, _uid: &Uid, _id: &str, _command: &[String], _time: Duration) -> Result<Option<Executed>> {
        anyhow::bail!("the runtime runs no commands")
    }

    /// Unset for a runtime that cannot let a client into a pod.
    fn streams(&self) -> Option<&dyn Streams> {
        None
    }

    /// Unset for a runtime in which nothing really runs.
    fn meter(&self) -> Option<&dyn Meter> {
        None
    }

    /// Unset for a runtime that uses no images.
    fn image_store(&self) -> Option<&dyn ImageStore> {
        None
    }

    /// Drops the record of a run that is not running.
    async fn remove(&self, uid: &Uid, id: &str) -> Result<()>;

    /// Where a run's output is, in the format of [`crate::logs`].
    fn log_file(&self, uid: &Uid, container: &str, attempt: u32) -> Option<PathBuf>;

    /// Removes the volumes and logs of a pod that has no sandbox left.
    async fn forget(&self, uid: &Uid) -> Result<()>;

    /// Undoes what the runtime set up on the machine, once no sandbox is left. Logs and volumes on disk stay.
    async fn shut_down(&self) -> Result<()> {
        Ok(())
    }
}

#[tonic::async_trait]
pub trait Images: Send + Sync {
    async fn find(&self, name: &str) -> Result<Option<Image>>;

    async fn pull(&self, name: &str, login: Option<&Login>) -> Result<()>;

    /// Rises whenever images have come, by a pull or otherwise. The pods that may wait for one are then woken.
    fn arrivals(&self) -> u64;
}

/// Each call gives the URL at which the runtime expects one client, once, to ask for an HTTP upgrade.
#[tonic::async_trait]
pub trait Streams: Send + Sync {
    /// Without a command, the client is attached to the run's own.
    async fn to_run(&self, id: &str, console: Console) -> Result<String>;

    async fn to_ports(&self, sandbox: &str, ports: Vec<i32>) -> Result<String>;
}
