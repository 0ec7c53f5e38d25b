//! Whether the data folder can be written, has room, and syncs quickly.

use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use super::Check;

/// etcd asks the same of its disk. Every write to the cluster waits for one sync.
const SLOW_SYNC: Duration = Duration::from_millis(10);
const SYNCS: usize = 200;
const MEASURING_TIME: Duration = Duration::from_secs(3);
/// With less free, a kubelet on default settings evicts pods.
const MIN_FREE_PERCENT: u64 = 10;
const GIBIBYTE: f64 = (1 << 30) as f64;

/// The folder itself, or the one in which it would be made.
pub fn nearest_folder(path: &Path) -> &Path {
    path.ancestors().find(|each| each.exists()).unwrap_or(path)
}

pub fn check(data_dir: &Path) -> Vec<Check> {
    let folder = nearest_folder(data_dir);
    match sync_times(folder) {
        Ok(times) => vec![space(folder), sync(times)],
        Err(error) => {
            let fault = Err::<&str, _>(format!("cannot write in {}: {error}", folder.display()));
            vec![Check::of("data folder", fault, "Run as root, or give a --data-dir that you can write in.")]
        }
    }
}

fn sync_times(folder: &Path) -> io::Result<Vec<Duration>> {
    let (mut file, mut times, start) = (tempfile::tempfile_in(folder)?, Vec::new(), Instant::now());
    while times.len() < SYNCS && start.elapsed() < MEASURING_TIME {
        file.write_all(&[1; 4096])?;
        let began = Instant::now();
        file.sync_data()?;
        times.push(began.elapsed());
    }
    Ok(times)
}

fn sync(mut times: Vec<Duration>) -> Check {
    times.sort_unstable();
    let slow = times.get((times.len() * 99).div_ceil(100).saturating_sub(1)).copied().unwrap_or_default();
    let found = format!("{:.1} ms at the 99th percentile of {}", slow.as_secs_f64() * 1000.0, times.len());
    let remedy = format!("Give a --data-dir on a faster disk, such as a local SSD, to stay under {SLOW_SYNC:?}.");
    Check::of("disk sync", if slow <= SLOW_SYNC { Ok(&found) } else { Err(&found) }, remedy).only_a_warning()
}

fn space(folder: &Path) -> Check {
    let found = rustix::fs::statvfs(folder).map_err(|error| format!("cannot be measured: {error}")).and_then(|disk| {
        let percent = disk.f_bavail.saturating_mul(100).checked_div(disk.f_blocks).unwrap_or(100);
        let free = disk.f_bavail.saturating_mul(disk.f_frsize) as f64 / GIBIBYTE;
        let found = format!("{free:.1} GiB free in {} ({percent}%)", folder.display());
        if percent >= MIN_FREE_PERCENT { Ok(found) } else { Err(found) }
    });
    Check::of("disk space", found, format!("Free some: a node evicts pods below {MIN_FREE_PERCENT}%.")).only_a_warning()
}

#[cfg(test)]
mod tests {
    use super::super::Outcome;
    use super::*;

    #[test]
    fn two_slow_syncs_in_two_hundred_pass_and_three_do_not() {
        let outcome =
            |slow| sync((0..200).map(|each| Duration::from_millis(if each < slow { 50 } else { 1 })).collect()).outcome;
        assert_eq!((outcome(2), outcome(3)), (Outcome::Ok, Outcome::Warning));
    }
}
