//! What `soak` and `outage` share: a replicated cluster that is removed even after Ctrl-C.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use xtask::rig::{Images, Replicated};

use crate::images;

const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Flags {
    /// Use this `muster` executable, and do not build the release one.
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

pub struct Bench {
    pub cluster: Replicated,
    is_interrupted: Arc<AtomicBool>,
}

impl Bench {
    pub fn start(flags: &Flags) -> Result<Self> {
        let binary = images::prepare(flags.binary.clone())?;
        let is_interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, is_interrupted.clone())?;
        }
        eprintln!("Building the images.");
        let images = Images::build_with(|tag| images::build(&binary, tag).map(drop))?;
        eprintln!("Starting three control-plane machines and three nodes.");
        Ok(Self { cluster: Replicated::start(images, &binary)?, is_interrupted })
    }

    /// Fails if a signal has come, or comes meanwhile.
    pub fn sleep(&self, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        while Instant::now() < end {
            ensure!(!self.is_interrupted.load(Ordering::Relaxed), "interrupted");
            std::thread::sleep(POLL.min(end.saturating_duration_since(Instant::now())));
        }
        Ok(())
    }
}
