//! What each run's processes use. A shim adopts orphans, so they are exactly its descendants.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::Result;

use super::{RUNS, record};
use crate::machine::vitals::nanoseconds_of;
use crate::runtime::{Meter, PodFolders, Usage};
use crate::support::{blocking, names_in};

struct Task {
    pid: u32,
    own_ticks: u64,
    /// Of the children that it has collected.
    reaped_ticks: u64,
    threads: u64,
}

#[tonic::async_trait]
impl Meter for PodFolders {
    async fn usage(&self) -> Result<Vec<Usage>> {
        let folders = self.clone();
        blocking(move || {
            let mut shims = Vec::new();
            for uid in names_in(folders.root())? {
                let runs = folders.of(&uid).join(RUNS);
                for id in names_in(&runs)? {
                    if let Some((run, Some(shim))) = record::inspect(&runs.join(&id))? {
                        let (uid, container) = (uid.as_str().into(), run.container);
                        shims.push((shim, Usage { id, uid, container, is_running: true, ..Usage::default() }));
                    }
                }
            }
            let proc = Path::new("/proc");
            let mut children = if shims.is_empty() { HashMap::new() } else { children_by_parent(proc)? };
            Ok(shims.into_iter().map(|(shim, run)| measure(proc, shim, &mut children, run)).collect())
        })
        .await
    }
}

/// With the process's parent.
fn task(proc: &Path, pid: u32) -> Option<(u32, Task)> {
    let line = fs::read(proc.join(format!("{pid}/stat"))).ok()?;
    // The command's name comes before these fields, and may hold anything.
    let fields: Vec<_> = str::from_utf8(line.rsplit(|byte| *byte == b')').next()?).ok()?.split_whitespace().collect();
    let number = |position: usize| fields.get(position)?.parse::<u64>().ok();
    let task = Task {
        pid,
        own_ticks: number(11)? + number(12)?,
        reaped_ticks: number(13)? + number(14)?,
        threads: number(17)?,
    };
    Some((number(1)?.try_into().ok()?, task))
}

fn children_by_parent(proc: &Path) -> Result<HashMap<u32, Vec<Task>>> {
    let mut children = HashMap::<_, Vec<_>>::new();
    for (parent, task) in names_in(proc)?.iter().filter_map(|name| task(proc, name.parse().ok()?)) {
        children.entry(parent).or_default().push(task);
    }
    Ok(children)
}

fn measure(proc: &Path, shim: u32, children: &mut HashMap<u32, Vec<Task>>, run: Usage) -> Usage {
    let mut ticks = task(proc, shim).map_or(0, |(_, shim)| shim.reaped_ticks);
    let (mut threads, mut resident, mut shared) = (0, 0, 0);
    let mut unvisited = children.remove(&shim).unwrap_or_default();
    while let Some(task) = unvisited.pop() {
        unvisited.extend(children.remove(&task.pid).unwrap_or_default());
        let pages = fs::read_to_string(proc.join(format!("{}/statm", task.pid))).unwrap_or_default();
        let mut pages = pages.split_whitespace().skip(1).map(|count| count.parse::<u64>().unwrap_or(0));
        resident += pages.next().unwrap_or(0);
        shared += pages.next().unwrap_or(0);
        ticks += task.own_ticks + task.reaped_ticks;
        threads += task.threads;
    }
    let page_bytes = rustix::param::page_size() as u64;
    Usage {
        cpu_nanoseconds: nanoseconds_of(ticks),
        working_set_bytes: resident * page_bytes,
        rss_bytes: resident.saturating_sub(shared) * page_bytes,
        tasks: Some(threads),
        ..run
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::folder_with;

    #[test]
    fn a_run_is_every_descendant_of_its_shim_and_not_the_shim() {
        let stat = |parent| format!("0 (a) b) S {parent} 0 0 0 0 0 0 0 0 0 1 2 10 20 0 0 3 0");
        let proc = folder_with(&[
            ("5/stat", &stat(1)),
            ("6/stat", &stat(5)),
            ("6/statm", "99 10 4"),
            ("7/stat", &stat(6)),
            ("7/statm", "99 20 6"),
            ("8/stat", &stat(1)),
        ]);
        let run = measure(proc.path(), 5, &mut children_by_parent(proc.path()).unwrap(), Usage::default());
        let pages = [run.working_set_bytes, run.rss_bytes].map(|bytes| bytes / rustix::param::page_size() as u64);
        assert_eq!((run.cpu_nanoseconds, run.tasks, pages), (nanoseconds_of(96), Some(6), [30, 20]));
    }
}
