//! Learns from the kernel when processes end, whoever their parent is.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

use super::{Uid, Wakes};
use crate::support::{awaitable, lock};

/// A handle on one process, which never comes to mean another that reuses its number.
pub struct Process(AsyncFd<OwnedFd>);

impl Process {
    pub fn open(pid: u32) -> io::Result<Self> {
        let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self(awaitable(pidfd_open(pid, PidfdFlags::empty())?)?))
    }

    /// Succeeds too if the process has ended.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        match pidfd_send_signal(&self.0, signal) {
            Ok(()) | Err(rustix::io::Errno::SRCH) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    pub async fn ended(&self) {
        // It fails only while the whole async runtime shuts down.
        let _ = self.0.readable().await;
    }
}

/// From `/proc/PID/stat`.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Stat {
    #[serde(skip)]
    pub parent: u32,
    pub session: u32,
    pub start_ticks: u64,
}

impl Stat {
    pub fn of(pid: u32) -> Option<Self> {
        let line = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The command's name comes before these fields, and may hold anything.
        let mut fields = str::from_utf8(line.rsplit(|byte| *byte == b')').next()?).ok()?.split_whitespace();
        Some(Self {
            parent: fields.nth(1)?.parse().ok()?,
            session: fields.nth(1)?.parse().ok()?,
            start_ticks: fields.nth(15)?.parse().ok()?,
        })
    }
}

/// The runs and sandboxes whose end is awaited, by ID.
#[derive(Clone)]
pub struct Exits {
    awaited: Arc<Mutex<HashMap<String, watch::Sender<()>>>>,
    wakes: Wakes,
}

impl Exits {
    pub fn new(wakes: Wakes) -> Self {
        Self { awaited: Arc::default(), wakes }
    }

    pub fn awaits(&self, id: &str) -> bool {
        lock(&self.awaited).contains_key(id)
    }

    /// Wakes the pod when `end` resolves, unless the ID is awaited already.
    pub fn wake_after(&self, uid: &Uid, id: &str, end: impl Future<Output = ()> + Send + 'static) {
        if self.awaits(id) {
            return;
        }
        lock(&self.awaited).insert(id.into(), watch::Sender::new(()));
        let (exits, uid, id) = (self.clone(), uid.clone(), id.to_owned());
        tokio::spawn(async move {
            end.await;
            lock(&exits.awaited).remove(&id);
            exits.wakes.pod(uid);
        });
    }

    /// Resolves at once for an ID that is not awaited.
    pub async fn ended(&self, id: &str) {
        let receiver = lock(&self.awaited).get(id).map(watch::Sender::subscribe);
        if let Some(mut receiver) = receiver {
            // Nothing is ever sent: the sender's removal is the news.
            let _ = receiver.changed().await;
        }
    }
}
