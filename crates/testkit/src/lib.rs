//! Real clusters and real etcd servers on loopback, for tests.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a panic is how a test fails")]

mod cluster;
mod etcd;
mod isolation;
pub mod objects;
mod stores;

use std::fmt::Debug;
use std::time::{Duration, Instant};

pub use cluster::{Cluster, Process, Setup};
pub use etcd::Etcd;
pub use isolation::isolated;
pub use rustix::process::Signal;
pub use stores::Stores;

/// Long enough for a busy machine. It only bounds how long a failure takes to show.
const PATIENCE: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(20);

/// The first `Ok` of `probe`. On a time-out the panic shows the last `Err`, so put the state seen in there.
pub async fn eventually<T, E: Debug>(what: &str, mut probe: impl AsyncFnMut() -> Result<T, E>) -> T {
    let give_up = Instant::now() + PATIENCE;
    loop {
        match probe().await {
            Ok(value) => return value,
            Err(last) if Instant::now() > give_up => panic!("not within {PATIENCE:?}: {what}\nlast seen: {last:#?}"),
            Err(_) => tokio::time::sleep(POLL).await,
        }
    }
}

/// The first value of `read` that passes `test`.
pub async fn until<T: Debug>(what: &str, mut read: impl AsyncFnMut() -> T, test: impl Fn(&T) -> bool) -> T {
    eventually(what, async || {
        let value = read().await;
        if test(&value) { Ok(value) } else { Err(value) }
    })
    .await
}

pub fn signal(pid: u32, signal: Signal) {
    let pid = rustix::process::Pid::from_raw(pid.try_into().unwrap()).unwrap();
    rustix::process::kill_process(pid, signal).unwrap();
}

/// Whether a process exists and has not ended.
pub fn is_alive(pid: u32) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with('Z'))
}

/// Below the range from which the kernel picks, so that no connection takes it while its server is down.
pub fn free_port() -> u16 {
    std::iter::repeat_with(|| fastrand::u16(10_000..30_000))
        .find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}
