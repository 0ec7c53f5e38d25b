//! Records an event for each process that the kernel kills for lack of memory, as its log tells.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::OwnedFd;

use muster_control::{Severity, Subject};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use tokio::io::unix::AsyncFd;

use crate::agent::Agent;
use crate::support::awaitable;

/// The kernel's longest record.
const RECORD_BYTES: usize = 8192;

#[derive(Debug, PartialEq)]
struct Kill {
    /// The machine ran out, and not one cgroup.
    is_global: bool,
    cgroup: String,
    process: String,
    pid: u32,
}

/// Ends if the log cannot be read, as without root.
pub async fn watch(agent: &Agent) {
    let watching = async {
        let mut log = File::from(rustix::fs::open("/dev/kmsg", OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?);
        log.seek(SeekFrom::End(0))?;
        let log = awaitable(log.into())?;
        while let Some(kill) = next_kill(&log).await? {
            Box::pin(record(agent, kill)).await;
        }
        io::Result::Ok(())
    };
    if let Err(error) = watching.await {
        tracing::info!(%error, "cannot read /dev/kmsg, so out-of-memory kills get no events");
    }
}

/// Unset at the log's end, which only a stand-in for it has.
async fn next_kill(log: &AsyncFd<OwnedFd>) -> io::Result<Option<Kill>> {
    loop {
        let mut ready = log.readable().await?;
        let mut record = vec![0; RECORD_BYTES];
        match rustix::io::read(log, &mut record[..]) {
            Ok(0) => return Ok(None),
            Ok(length) => {
                if let Some(kill) = parse(&String::from_utf8_lossy(&record[..length])) {
                    return Ok(Some(kill));
                }
            }
            Err(Errno::AGAIN) => ready.clear_ready(),
            // Records were overwritten before they were read.
            Err(Errno::PIPE | Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        tokio::task::consume_budget().await;
    }
}

fn parse(record: &str) -> Option<Kill> {
    let (head, text) = record.lines().next()?.split_once(';')?;
    // What a program writes to the log has a facility, and so a higher number.
    head.split(',').next()?.parse::<u8>().ok().filter(|priority| *priority < 8)?;
    let (constraint, rest) = text.strip_prefix("oom-kill:constraint=")?.split_once(',')?;
    // A process may have any name, so the fields around it are found from both ends.
    let (before, rest) = rest.split_once(",task=")?;
    let (process, after) = rest.rsplit_once(",pid=")?;
    Some(Kill {
        is_global: constraint != "CONSTRAINT_MEMCG",
        cgroup: before.split_once("task_memcg=").map_or("", |(_, path)| path).into(),
        process: process.into(),
        pid: after.split(',').next()?.parse().ok()?,
    })
}

async fn record(agent: &Agent, Kill { is_global, cgroup, process, pid }: Kill) {
    if is_global {
        let message = format!("System OOM encountered, victim process: {process}, pid: {pid}");
        agent.node_event(Severity::Warning, "SystemOOM", message);
    }
    let Some(meter) = agent.runtime.meter() else { return };
    let runs = meter.usage().await.unwrap_or_default();
    let Some(run) = runs.iter().find(|run| !run.id.is_empty() && cgroup.contains(&run.id)) else { return };
    if let Some(pod) = agent.bound_pods().await.unwrap_or_default().iter().find(|pod| pod.uid == run.uid) {
        let why = if is_global { "the node ran out of memory" } else { "a memory limit was reached" };
        let message = format!("The kernel killed process {process} of container {}: {why}", run.container);
        agent.event(&Subject::new("Pod", &pod.key, &pod.uid), &run.container, Severity::Warning, "OOMKilled", message);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[tokio::test]
    async fn only_the_kernels_own_records_of_kills_count() {
        let (kernel, log) = UnixDatagram::pair().unwrap();
        log.set_nonblocking(true).unwrap();
        for record in [
            "6,1,5,-;eth0: link up\n SUBSYSTEM=net\n",
            "14,2,6,-;oom-kill:constraint=CONSTRAINT_NONE,global_oom,task_memcg=/,task=forged,pid=1,uid=0\n",
            "6,3,7,-;oom-kill:constraint=CONSTRAINT_NONE,nodemask=(null),global_oom,task_memcg=/a,task=x,pid=9,pid=41,uid=0\n",
            "6,4,8,-;oom-kill:constraint=CONSTRAINT_MEMCG,cpuset=/,oom_memcg=/m,task_memcg=/m/4f2a,task=dd,pid=42,uid=0\n",
        ] {
            kernel.send(record.as_bytes()).unwrap();
        }
        let log = awaitable(log.into()).unwrap();
        for (is_global, cgroup, process, pid) in [(true, "/a", "x,pid=9", 41), (false, "/m/4f2a", "dd", 42)] {
            let kill = Kill { is_global, cgroup: cgroup.into(), process: process.into(), pid };
            assert_eq!(next_kill(&log).await.unwrap(), Some(kill));
        }
    }
}
