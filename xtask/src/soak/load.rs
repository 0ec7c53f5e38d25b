//! Saturating the CPUs, and the proof of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::{Context, Result};

/// With one, a CPU could idle while two burners share another.
const BURNERS_FOR_EACH_CPU: usize = 2;

/// Threads that spin at this process's priority until it is dropped.
pub struct Burners {
    pub count: usize,
    is_over: Arc<AtomicBool>,
}

impl Burners {
    pub fn start() -> Result<Self> {
        let count = BURNERS_FOR_EACH_CPU * thread::available_parallelism()?.get();
        let burners = Self { count, is_over: Arc::default() };
        for _ in 0..count {
            let is_over = burners.is_over.clone();
            thread::Builder::new().spawn(move || while !is_over.load(Ordering::Relaxed) {})?;
        }
        Ok(burners)
    }
}

impl Drop for Burners {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
    }
}

/// In the kernel's ticks, over all CPUs.
pub struct CpuTimes {
    idle: f64,
    total: f64,
}

impl CpuTimes {
    pub fn now() -> Result<Self> {
        let stat = std::fs::read_to_string("/proc/stat")?;
        // User, nice, system, idle, I/O wait, interrupts, soft interrupts and steal.
        let ticks = stat.split_whitespace().skip(1).take(8).map(str::parse);
        let ticks: Vec<f64> = ticks.collect::<Result<_, _>>().context("cannot read /proc/stat")?;
        Ok(Self { idle: ticks.iter().skip(3).take(2).sum(), total: ticks.iter().sum() })
    }

    pub fn busy_percent_since(&self, earlier: &Self) -> f64 {
        100.0 * (1.0 - (self.idle - earlier.idle) / (self.total - earlier.total))
    }
}
