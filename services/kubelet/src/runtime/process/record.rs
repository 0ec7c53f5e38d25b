//! The files through which a kubelet and a shim talk, in one folder for each run.
//!
//! The kubelet writes the order, locks it, and hands it to the shim as its standard input. So the lock is held for
//! exactly as long as the shim lives, whatever happens to the kubelet or to process numbers.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jiff::Timestamp;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::runtime::exits::Stat;
use crate::runtime::{Exit, Run, State};
use crate::support::if_present;

pub const ORDER: &str = "order.json";
pub const STARTED: &str = "started.json";
pub const EXIT: &str = "exit.json";

/// What to run.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub run: Run,
    pub words: Vec<String>,
    pub env: Vec<(String, String)>,
    pub working_dir: PathBuf,
    pub log_file: PathBuf,
    #[serde(default)]
    pub rotation: crate::logs::Rotation,
    pub keep_input_open: bool,
    pub no_new_privileges: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Started {
    pub at: Timestamp,
    pub shim: u32,
    pub command: u32,
    pub command_stat: Option<Stat>,
}

pub fn pid(number: u32) -> Option<Pid> {
    Pid::from_raw(number.try_into().ok()?)
}

pub fn write(file: &Path, value: &impl Serialize) -> Result<()> {
    muster_rpc::files::replace(file, &serde_json::to_vec(value)?)
}

/// A success survives a power cut, or the work would be done again.
pub fn write_exit(folder: &Path, exit: &Exit) -> Result<()> {
    let replace = if exit.code == 0 { muster_rpc::files::replace_durably } else { muster_rpc::files::replace };
    replace(&folder.join(EXIT), &serde_json::to_vec(exit)?)
}

/// A file that a power cut left unreadable counts as absent.
pub fn read<T: DeserializeOwned>(file: &Path) -> Result<Option<T>> {
    let content = if_present(fs::read(file)).with_context(|| format!("cannot read {file:?}"))?;
    Ok(content.and_then(|content| serde_json::from_slice(&content).ok()))
}

pub fn shim_lives(folder: &Path) -> Result<bool> {
    match if_present(File::open(folder.join(ORDER)))?.map(|order| order.try_lock_shared()) {
        None | Some(Ok(())) => Ok(false),
        Some(Err(TryLockError::WouldBlock)) => Ok(true),
        Some(Err(TryLockError::Error(error))) => {
            Err(error).with_context(|| format!("cannot test the lock in {folder:?}"))
        }
    }
}

/// A run as it stands, and its shim's process number while it is running.
pub fn inspect(folder: &Path) -> Result<Option<(Run, Option<u32>)>> {
    let Some(Order { run, .. }) = read(&folder.join(ORDER))? else { return Ok(None) };
    // The lock comes first: a shim that is gone has written all that it ever will.
    let lives = shim_lives(folder)?;
    let (exit, started) = (read::<Exit>(&folder.join(EXIT))?, read::<Started>(&folder.join(STARTED))?);
    let (state, shim) = match (exit, &started) {
        (Some(exit), _) => (State::Exited(exit), None),
        (None, Some(started)) if lives => (State::Running, Some(started.shim)),
        (None, Some(started)) => (State::Exited(clear_up_after_shim(folder, started)?), None),
        (None, None) => (State::Created, None),
    };
    Ok(Some((Run { started: started.map(|started| started.at), state, ..run }, shim)))
}

/// The shim was killed, or the machine restarted. Its command must not run on beside a replacement.
fn clear_up_after_shim(folder: &Path, started: &Started) -> Result<Exit> {
    let now = Stat::of(started.command).map(|stat| Stat { parent: 0, ..stat });
    if let Some(group) = pid(started.command).filter(|_| now.is_some() && now == started.command_stat) {
        // It fails only if the command has just ended.
        let _ = kill_process_group(group, Signal::KILL);
    }
    let exit = Exit { message: "The process that watched this container is gone".into(), ..Exit::now(Exit::KILLED) };
    write_exit(folder, &exit)?;
    Ok(exit)
}
