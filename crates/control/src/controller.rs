//! The executor that every planner shares.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fmt::Debug;
use std::hash::Hash;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use jiff::Timestamp;
use muster_objects::Reason;
use muster_proto::MAX_BATCH_WRITES;
use muster_proto::v1::Write;
use muster_proto::v1::write::Operation;
use muster_telemetry::{metrics, trace};
use tokio::time::Instant;
use tracing::Span;

use crate::causes::{self, Causes};
use crate::{Backoff, Outcome, Store, WorkQueue};

/// Enough to keep the store's next commit full while one is on its way to disk.
const MAX_BATCHES_IN_FLIGHT: usize = 4;
/// Plans between two looks at the watches, so that a long queue of idle keys cannot stall them.
const MAX_PLANS_A_TURN: usize = 1024;
/// After a refused write. A change to the objects brings the key back sooner.
const RETRY: Backoff = Backoff { first: Duration::from_millis(10), longest: Duration::from_secs(30) };
/// Stands in for a wait too long for the clock.
const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

/// What to do about one key.
#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    /// Applied in order, each by itself. Each must be safe to repeat.
    pub writes: Vec<Write>,
    /// Plan again after this long, even if nothing changes.
    pub again_after: Option<Duration>,
}

/// Mirrors and a planner. A key is planned when [`Self::observe`] names it, when its timer is due, and after a refusal,
/// but never before the mirrors have seen the writes of its previous plan.
pub trait Controller {
    type Key: Clone + Ord + Hash + Debug;

    /// Set where the grounds for a deletion lie outside the store, and can lapse while that takes no writes. A deletion
    /// that fails on its way is then planned afresh, and not repeated.
    const DELETIONS_PERISH: bool = false;

    /// Waits until a mirror has news, and gives the keys that this concerns. It must be safe to cancel.
    fn observe(&mut self) -> impl Future<Output = Vec<Self::Key>>;

    /// Each mirror's resource and [`crate::Cache::version`]. Such a mirror must select the whole resource.
    /// The resource that the controller is about comes first.
    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)>;

    fn plan(&mut self, key: &Self::Key, now: Timestamp) -> Plan;

    /// Learns how a plan's writes ended, one outcome for each.
    fn applied(&mut self, _key: &Self::Key, _writes: &[Write], _outcomes: &[Outcome]) {}
}

/// Drives a controller until the future is dropped.
pub async fn run<C: Controller>(controller: C, store: &Store) -> Infallible {
    let mut executor = Executor::new(controller);
    let mut in_flight = FuturesUnordered::new();
    loop {
        let now = Instant::now();
        let due = executor.next_due(now, in_flight.len());
        tokio::select! {
            (keys, causes) = causes::collect(executor.controller.observe()) => {
                executor.causes.note(&keys, &causes);
                executor.observed(keys);
            }
            Some((batch, outcomes)) = in_flight.next() => executor.finish(batch, outcomes, Instant::now()),
            () = wait_until(due, now) => {
                let batch = executor.plan(Instant::now(), Timestamp::now());
                if !batch.writes.is_empty() {
                    in_flight.push(async move {
                        let outcomes = store.write_repeating(&batch.writes, keeps::<C>).await;
                        (batch, outcomes)
                    });
                }
            }
        }
    }
}

/// Whether the write may be repeated, however much later.
fn keeps<C: Controller>(write: &Write) -> bool {
    !(C::DELETIONS_PERISH && matches!(write.operation, Some(Operation::Delete(_))))
}

async fn wait_until(due: Option<Instant>, now: Instant) {
    match due {
        None => std::future::pending().await,
        // A timer would round up to the next millisecond.
        Some(due) if due <= now => tokio::task::consume_budget().await,
        Some(due) => tokio::time::sleep_until(due).await,
    }
}

/// The writes of several plans, sent together.
pub struct Batch<K> {
    /// Each key, with the number of its writes.
    plans: Vec<(K, usize)>,
    pub writes: Vec<Write>,
    spans: Vec<Span>,
}

/// The bookkeeping of [`run`], without its I/O.
pub struct Executor<C: Controller> {
    pub controller: C,
    queue: WorkQueue<C::Key>,
    failures: HashMap<C::Key, u32>,
    causes: Causes<C::Key>,
    /// Keys that stay busy until each named resource's mirror reaches a version.
    catching_up: Vec<(C::Key, HashMap<String, u64>)>,
}

impl<C: Controller> Executor<C> {
    pub fn new(controller: C) -> Self {
        Self {
            controller,
            queue: WorkQueue::default(),
            failures: HashMap::new(),
            causes: Causes::new(),
            catching_up: Vec::new(),
        }
    }

    /// When to plan next, unless something happens first.
    pub fn next_due(&self, now: Instant, batches_in_flight: usize) -> Option<Instant> {
        let is_listed = self.controller.versions().all(|(_, version)| version.is_some());
        self.queue.next_due(now).filter(|_| is_listed && batches_in_flight < MAX_BATCHES_IN_FLIGHT)
    }

    pub fn observed(&mut self, keys: Vec<C::Key>) {
        keys.into_iter().for_each(|key| self.queue.add(key));
        self.release_caught_up();
    }

    pub fn plan(&mut self, now: Instant, wall_clock: Timestamp) -> Batch<C::Key> {
        let mut batch = Batch { plans: Vec::new(), writes: Vec::new(), spans: Vec::new() };
        for _ in 0..MAX_PLANS_A_TURN {
            let Some(key) = self.queue.take(now) else { break };
            let (mut plan, causes) = (self.controller.plan(&key, wall_clock), self.causes.take(&key));
            if let Some(wait) = plan.again_after {
                self.queue.add_at(key.clone(), now + wait.min(LONGEST_WAIT));
            }
            if plan.writes.is_empty() {
                self.failures.remove(&key);
                self.queue.done(&key);
                continue;
            }
            if trace::is_enabled() {
                let main_resource = self.controller.versions().next().map_or("", |(resource, _)| resource);
                batch.spans.extend(causes::trace(&mut plan.writes, &causes, main_resource));
            }
            batch.plans.push((key, plan.writes.len()));
            batch.writes.extend(plan.writes);
            if batch.writes.len() >= MAX_BATCH_WRITES {
                break;
            }
        }
        batch
    }

    pub fn finish(&mut self, batch: Batch<C::Key>, outcomes: Vec<Outcome>, now: Instant) {
        let refused = outcomes.iter().filter(|outcome| outcome.result.is_err()).count();
        metrics::controller_writes(outcomes.len() - refused, refused);
        let mut start = 0;
        for (key, count) in batch.plans {
            let (writes, outcomes) = (&batch.writes[start..start + count], &outcomes[start..start + count]);
            start += count;
            self.controller.applied(&key, writes, outcomes);
            self.retry_if_refused(&key, outcomes, now);
            // Versions only rise within a batch, but a repeated write may be answered after those that follow it.
            let mut needed = HashMap::<String, u64>::new();
            for (write, outcome) in writes.iter().zip(outcomes) {
                let version = needed.entry(write.resource().to_owned()).or_default();
                *version = outcome.catch_up_version.max(*version);
            }
            self.catching_up.push((key, needed));
        }
        self.release_caught_up();
    }

    fn retry_if_refused(&mut self, key: &C::Key, outcomes: &[Outcome], now: Instant) {
        let Some(error) = outcomes.iter().find_map(|outcome| outcome.result.as_ref().err()) else {
            self.failures.remove(key);
            return;
        };
        if matches!(error.reason, Reason::Conflict | Reason::NotFound | Reason::AlreadyExists | Reason::NotLeader) {
            tracing::debug!(?key, error = ?error.message, "a write lost a race");
        } else {
            tracing::warn!(?key, error = ?error.message, "a write was refused");
        }
        let failures = self.failures.entry(key.clone()).or_default();
        *failures = failures.saturating_add(1);
        self.queue.add_at(key.clone(), now + RETRY.delay(*failures));
    }

    fn release_caught_up(&mut self) {
        let Self { controller, queue, catching_up, .. } = self;
        catching_up.retain(|(key, needed)| {
            let behind = controller.versions().any(|(resource, version)| version < needed.get(resource).copied());
            if !behind {
                queue.done(key);
            }
            behind
        });
    }
}

#[cfg(test)]
mod tests {
    use muster_objects::ApiError;

    use super::*;
    use crate::writes;

    /// Always wants one more pod.
    struct Greedy {
        pods_version: Option<u64>,
    }

    impl Controller for Greedy {
        type Key = &'static str;

        async fn observe(&mut self) -> Vec<&'static str> {
            std::future::pending().await
        }

        fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
            [("pods", self.pods_version)].into_iter()
        }

        fn plan(&mut self, _: &&'static str, _: Timestamp) -> Plan {
            Plan { writes: vec![writes::create("pods", "a", &())], again_after: None }
        }
    }

    fn after_one_write(result: Result<u64, ApiError>, now: Instant) -> Executor<Greedy> {
        let mut executor = Executor::new(Greedy { pods_version: Some(10) });
        executor.observed(vec!["web"]);
        let batch = executor.plan(now, Timestamp::UNIX_EPOCH);
        executor.finish(batch, vec![Outcome { result, catch_up_version: 12 }], now);
        executor
    }

    fn plans_at(executor: &mut Executor<Greedy>, pods_version: u64, keys: Vec<&'static str>, now: Instant) -> bool {
        executor.controller.pods_version = Some(pods_version);
        executor.observed(keys);
        !executor.plan(now, Timestamp::UNIX_EPOCH).writes.is_empty()
    }

    #[test]
    fn a_key_waits_until_the_mirror_has_seen_its_write() {
        let now = Instant::now();
        let mut executor = after_one_write(Ok(12), now);
        assert!(!plans_at(&mut executor, 11, vec!["web"], now));
        assert!(plans_at(&mut executor, 12, vec![], now));
    }

    #[test]
    fn a_refused_key_returns_after_a_delay() {
        let now = Instant::now();
        let mut executor = after_one_write(Err(ApiError::forbidden("pods", "", "no room")), now);
        assert!(!plans_at(&mut executor, 12, vec![], now));
        assert!(plans_at(&mut executor, 12, vec![], now + RETRY.first));
    }
}
