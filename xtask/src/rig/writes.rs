//! How long writes stop when a control-plane machine is lost.

use std::fmt;
use std::io::Write;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{PATIENCE, Replicated};

/// A write starts this often, whether or not earlier ones have ended. It is the gap's resolution.
const PERIOD: Duration = Duration::from_millis(100);
/// Another write ends the oldest.
const MAX_UNANSWERED: usize = 50;
const POLL: Duration = Duration::from_millis(5);

pub struct Outage {
    /// The longest time with no acknowledgement, from the last one before the loss.
    pub longest_gap: Duration,
    pub acknowledged: usize,
    /// Refused, or given up on.
    pub failed: usize,
}

impl fmt::Display for Outage {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { longest_gap, acknowledged, failed } = self;
        let gap = longest_gap.as_secs_f64();
        write!(formatter, "longest gap {gap:.2} s ({acknowledged} writes acknowledged, {failed} not)")
    }
}

/// Cuts a machine off amid writes, until they have worked again for the time `steady`. The machine stays cut off.
///
/// Each write is a `muster apply` of a new ConfigMap, so it includes the client's search for a gateway.
pub fn lose_machine(cluster: &Replicated, machine: &str, steady: Duration) -> Result<Outage> {
    let mut writes = Writes { cluster, machine, started: 0, unanswered: Vec::new(), acknowledged: Vec::new() };
    let begun = Instant::now();
    writes.go_on_until("a write before the loss", |writes| writes.first_answer_since(begun).is_some())?;
    let cutting = Instant::now();
    std::thread::scope(|scope| {
        let cut = scope.spawn(|| cluster.isolate(machine));
        writes.go_on_until("the cut", |_| cut.is_finished())?;
        cut.join().ok().context("the cut panicked")?
    })?;
    let cut = Instant::now();
    let is_steady = |writes: &Writes| {
        writes.first_answer_since(cut).is_some_and(|resumed| writes.first_answer_since(resumed + steady).is_some())
    };
    writes.go_on_until("writes after the loss", is_steady)?;
    ensure!(cluster.packets(machine)?.dropped > 0, "no packet to {machine} was dropped");

    let answers: Vec<_> = writes.acknowledged.iter().map(|write| write.answered).collect();
    let failed = writes.started - answers.len() - writes.unanswered.len();
    Ok(Outage { longest_gap: longest_gap(&answers, cutting), acknowledged: answers.len(), failed })
}

fn longest_gap(answers: &[Instant], since: Instant) -> Duration {
    let pairs = answers.iter().zip(answers.iter().skip(1)).filter(|(_, end)| **end > since);
    pairs.map(|(start, end)| *end - *start).max().unwrap_or_default()
}

struct Acknowledged {
    started: Instant,
    answered: Instant,
}

struct Writes<'a> {
    cluster: &'a Replicated,
    machine: &'a str,
    started: usize,
    unanswered: Vec<(Instant, Child)>,
    acknowledged: Vec<Acknowledged>,
}

impl Writes<'_> {
    /// To a write that started after that time.
    fn first_answer_since(&self, time: Instant) -> Option<Instant> {
        self.acknowledged.iter().find(|write| write.started >= time).map(|write| write.answered)
    }

    fn go_on_until(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        let (give_up, mut next) = (Instant::now() + PATIENCE, Instant::now());
        while !is_done(self) {
            ensure!(Instant::now() < give_up, "not within {PATIENCE:?}: {what}");
            if Instant::now() >= next {
                next = Instant::now() + PERIOD;
                self.start_one()?;
            }
            std::thread::sleep(POLL);
            self.unanswered.retain_mut(|(started, child)| {
                let Ok(Some(status)) = child.try_wait() else { return true };
                if status.success() {
                    self.acknowledged.push(Acknowledged { started: *started, answered: Instant::now() });
                }
                false
            });
        }
        Ok(())
    }

    fn start_one(&mut self) -> Result<()> {
        if self.unanswered.len() >= MAX_UNANSWERED {
            end(self.unanswered.remove(0).1);
        }
        self.started += 1;
        let name = format!("without-{}-{}", self.machine, self.started);
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}});
        let (input, mut feed) = std::io::pipe()?;
        feed.write_all(object.to_string().as_bytes())?;
        let mut apply = self.cluster.muster(&["apply", "--filename=-"]);
        let child = apply.stdin(input).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        self.unanswered.push((Instant::now(), child));
        Ok(())
    }
}

impl Drop for Writes<'_> {
    fn drop(&mut self) {
        self.unanswered.drain(..).for_each(|(_, child)| end(child));
    }
}

fn end(mut child: Child) {
    let _ = child.kill();
    let _ = child.wait();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gap_runs_from_the_last_answer_before_the_loss() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        assert_eq!(longest_gap(&[0, 9, 10, 14, 15, 17].map(at), at(12)), Duration::from_secs(4));
    }
}
