//! What a private containerd needs when the node is itself a container.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use muster_rpc::files;
use rustix::process::{Pid, WaitOptions, getpid, set_child_subreaper, waitpid};
use tokio::signal::unix::{SignalKind, signal};

use crate::machine::mounts;
use crate::runtime::exits::Stat;
use crate::support::{blocking, if_present, names_in};

/// Processes that are being moved may fork meanwhile.
const MOVING_ROUNDS: usize = 10;

/// Empties a folder that describes the processes of an earlier start, and creates it. A machine's reboot clears `/run`,
/// but a container's restart does not.
pub fn clear_if_stale(state: &Path) -> Result<()> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let start = format!("{} {}\n", boot.trim(), Stat::of(1).map_or(0, |first| first.start_ticks));
    let file = state.join("started");
    if if_present(fs::read_to_string(&file))?.is_some_and(|recorded| recorded != start) {
        mounts::remove_folder(state)?;
    }
    files::create_private_dir(state)?;
    files::replace(&file, start.as_bytes())
}

/// Under cgroup v2 only the machine's root cgroup may both hold processes and hand controllers down. A container's top
/// cgroup only looks like that root, so its processes move into a child.
pub fn free_top_cgroup(top: &Path) -> Result<()> {
    // Neither the real root nor cgroup v1 has this file.
    if !top.join("cgroup.type").exists() {
        return Ok(());
    }
    let child = top.join("init");
    for _ in 0..MOVING_ROUNDS {
        let processes = fs::read_to_string(top.join("cgroup.procs"))?;
        if processes.is_empty() {
            break;
        }
        fs::create_dir_all(&child)?;
        for pid in processes.lines() {
            // It may have ended. One that stays shows in the write below.
            let _ = fs::write(child.join("cgroup.procs"), pid);
        }
    }
    let controllers = fs::read_to_string(top.join("cgroup.controllers"))?;
    let all: Vec<_> = controllers.split_whitespace().map(|name| format!("+{name}")).collect();
    fs::write(top.join("cgroup.subtree_control"), all.join(" ")).context("cannot hand the controllers down")
}

/// containerd's shims leave their parent, for init to collect when they end. Where Muster itself is the first process
/// there is no init, and the kubelet collects them.
pub fn collect_shims_without_init() -> Result<()> {
    if name_of("1") != name_of("self") {
        return Ok(());
    }
    set_child_subreaper(Some(getpid())).context("cannot adopt containerd's shims")?;
    let mut child_ended = signal(SignalKind::child()).context("cannot handle SIGCHLD")?;
    tokio::spawn(async move {
        while child_ended.recv().await.is_some() {
            // The next signal brings another try.
            let _ = blocking(collect_shims).await;
        }
    });
    Ok(())
}

/// The kubelet's own children are left to whoever waits for them.
fn collect_shims() -> Result<()> {
    for name in names_in(Path::new("/proc"))? {
        let Some(pid) = name.parse().ok().and_then(Pid::from_raw) else { continue };
        if name_of(&name).starts_with("containerd-shim") {
            // It fails for one that is not this process's child.
            let _ = waitpid(Some(pid), WaitOptions::NOHANG);
        }
    }
    Ok(())
}

fn name_of(process: &str) -> String {
    fs::read_to_string(format!("/proc/{process}/comm")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::folder_with;

    #[test]
    fn state_is_kept_within_one_start_and_cleared_after_another() {
        let folder = folder_with(&[("state/started", "an earlier start"), ("state/lease", "")]);
        let (state, lease) = (folder.path().join("state"), folder.path().join("state/lease"));
        clear_if_stale(&state).unwrap();
        assert!(!lease.exists());
        fs::write(&lease, "").unwrap();
        clear_if_stale(&state).unwrap();
        assert!(lease.exists());
    }

    #[test]
    fn only_a_containers_top_cgroup_is_emptied() {
        let files = [("cgroup.procs", "7\n"), ("cgroup.controllers", "cpu memory\n"), ("cgroup.type", "domain\n")];
        let (real_root, top) = (folder_with(&files[..2]), folder_with(&files));
        free_top_cgroup(real_root.path()).unwrap();
        assert!(!real_root.path().join("init").exists());
        free_top_cgroup(top.path()).unwrap();
        let read = |name| fs::read_to_string(top.path().join(name)).unwrap();
        assert_eq!([read("init/cgroup.procs"), read("cgroup.subtree_control")], ["7", "+cpu +memory"]);
    }
}
