//! The one task that writes. It decides requests in order, and those that arrive during a commit share the next one.

mod restore;
mod system;
mod upkeep;

use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use muster_objects::ApiError;
use muster_proto::v1::{Fence, Write, WriteResult};
use muster_rpc::Identity;
use tokio::sync::{mpsc, oneshot};

pub use self::restore::Contents;
use self::restore::Restore;
use crate::access::upkeep::Due;
use crate::backend::Backend;
use crate::journal::{Failure, Journal, RETRY};
use crate::leaders::Leaders;
use crate::policy::Policy;
use crate::state::SharedState;
use crate::write::{Context, Staged};

/// Calls waiting in each lane. One more waits for a place, under its deadline and its user's limit.
const LANE_CALLS: usize = 1024;
/// Refused and empty writes fill no commit, so this bounds how long the first of them waits for its answer.
const MAX_CALLS_A_ROUND: usize = 256;

/// The writes of one call.
pub struct Call {
    pub caller: Identity,
    pub writes: Vec<Write>,
    pub fence: Option<Fence>,
    /// A batch's answer holds no objects, which bounds its size.
    pub wants_objects: bool,
}

#[derive(Debug)]
pub struct Answer {
    pub result: Result<WriteResult, ApiError>,
    pub catch_up_version: u64,
}

type Reply = oneshot::Sender<Result<Vec<Answer>, ApiError>>;

/// The way to the writer. Services, kubelets and proxies have a lane of their own, so no flood from users can starve them.
#[derive(Clone)]
pub struct Writes {
    system: mpsc::Sender<(Call, Reply)>,
    users: mpsc::Sender<(Call, Reply)>,
    restores: mpsc::Sender<Restore>,
}

impl Writes {
    /// One answer for each write. After an error, any of them may or may not have happened.
    pub async fn submit(&self, call: Call) -> Result<Vec<Answer>, ApiError> {
        let is_system =
            call.caller.service().is_some() || call.caller.node_name().or(call.caller.proxy_node()).is_some();
        let (reply, answers) = oneshot::channel();
        // If the writer is gone, so is `reply`.
        let _ = if is_system { &self.system } else { &self.users }.send((call, reply)).await;
        answers.await.unwrap_or_else(|_| Err(gone()))
    }
}

pub fn gone() -> ApiError {
    ApiError::unavailable("the store is stopping, or its writer has changed")
}

pub struct Writer<B> {
    journal: Journal<B>,
    leaders: Leaders,
    policy: Policy,
    /// The lane whose turn is next comes first.
    lanes: [mpsc::Receiver<(Call, Reply)>; 2],
    restores: mpsc::Receiver<Restore>,
    staged: Staged,
    /// Decided on top of what is staged, so they stand or fall with its commit.
    decided: Vec<(Reply, Vec<Answer>)>,
    random: fastrand::Rng,
    upkeep: Option<(Arc<str>, Due)>,
}

impl<B: Backend> Writer<B> {
    pub fn new(journal: Journal<B>, policy: Policy) -> (Self, Writes) {
        let ((system, system_lane), (users, user_lane)) = (mpsc::channel(LANE_CALLS), mpsc::channel(LANE_CALLS));
        let (leaders, lanes) = (Leaders::new(journal.epoch()), [system_lane, user_lane]);
        let (restores, restore_lane) = mpsc::channel(1);
        let writer = Self {
            journal,
            leaders,
            policy,
            lanes,
            restores: restore_lane,
            staged: Staged::default(),
            decided: Vec::new(),
            random: fastrand::Rng::new(),
            upkeep: None,
        };
        (writer, Writes { system, users, restores })
    }

    pub fn state(&self) -> &SharedState {
        self.journal.state()
    }

    pub fn leaders(&self) -> &Leaders {
        &self.leaders
    }

    /// Ends with an error if another store takes over, and without one after a restore, which needs a new writer.
    pub async fn run(mut self) -> Result<()> {
        loop {
            while self.journal.is_in_doubt() {
                self.settle().await?;
            }
            self.restore_api_service().await?;
            self.do_upkeep().await?;
            if self.journal.is_in_doubt() {
                continue;
            }
            let [one, other] = &mut self.lanes;
            let first = tokio::select! {
                Some(call) = one.recv() => call,
                Some(call) = other.recv() => call,
                Some(restore) = self.restores.recv() => match self.restore(restore).await {
                    ControlFlow::Continue(()) => continue,
                    ControlFlow::Break(ended) => return ended,
                },
                else => return Ok(()),
            };
            self.round(first).await?;
        }
    }

    /// While the back end is away, writes fail at once instead of piling up. Reads carry on.
    async fn settle(&mut self) -> Result<()> {
        match self.journal.settle().await {
            Ok(_) => tracing::info!("the back end takes writes again"),
            Err(Failure::Fatal(error)) => return Err(error),
            Err(Failure::Unavailable(error)) => self.turn_away(&error).await,
        }
        Ok(())
    }

    /// Fails the calls that wait, and pauses before the back end is tried again.
    pub async fn turn_away(&mut self, error: &ApiError) {
        while let Some((_, reply)) = self.next_waiting() {
            let _ = reply.send(Err(error.clone()));
        }
        if let Ok((_, reply)) = self.restores.try_recv() {
            let _ = reply.send(Err(error.clone()));
        }
        tokio::time::sleep(RETRY).await;
    }

    async fn round(&mut self, first: (Call, Reply)) -> Result<()> {
        let mut next = Some(first);
        for taken in 1.. {
            let Some((call, reply)) = next else { break };
            // A caller that has given up may already have retried, or acted on the write not having happened.
            if !reply.is_closed() {
                match self.decide(call).await? {
                    Ok(answers) => self.decided.push((reply, answers)),
                    Err(error) => {
                        let _ = reply.send(Err(error));
                        return Ok(());
                    }
                }
            }
            next = if taken < MAX_CALLS_A_ROUND { self.next_waiting() } else { None };
        }
        // A quota's usage shares the commit that changes it.
        let writes = self.staged.take_quota_writes(&self.journal.state().lock());
        let usage = Call { caller: Identity::administrator(), writes, fence: None, wants_objects: false };
        if self.decide(usage).await?.is_err() {
            return Ok(());
        }
        self.flush().await.map(drop)
    }

    fn next_waiting(&mut self) -> Option<(Call, Reply)> {
        self.lanes.swap(0, 1);
        self.lanes.iter_mut().find_map(|lane| lane.try_recv().ok())
    }

    /// Stages a call's writes, with a commit whenever the next one does not fit. The inner error is a failed commit.
    async fn decide(&mut self, call: Call) -> Result<Result<Vec<Answer>, ApiError>> {
        let fenced = call.fence.as_ref().map_or(Ok(()), |fence| self.leaders.check(fence));
        let mut answers = Vec::with_capacity(call.writes.len());
        for write in call.writes {
            // Lets reads and watches run between the writes of a long round.
            tokio::task::consume_budget().await;
            let (decision, catch_up_version) = {
                let state = self.journal.state().lock();
                let (staged, random) = (&self.staged, &mut self.random);
                let mut context = Context {
                    state: &state,
                    staged,
                    policy: &self.policy,
                    caller: &call.caller,
                    now: Timestamp::now(),
                    random,
                };
                let catch_up_version = context.latest_version_for(&write);
                (fenced.clone().and_then(|()| context.decide(write)), catch_up_version)
            };
            let (mut result, change) = match decision {
                Ok(decision) => (decision.result, decision.change),
                Err(refusal) => {
                    answers.push(Answer { result: Err(refusal), catch_up_version });
                    continue;
                }
            };
            let catch_up_version = change.as_ref().map_or(catch_up_version, |change| change.after.version);
            if let Some(change) = change {
                if !self.staged.has_room_for(&change)
                    && let Err(error) = self.flush().await?
                {
                    return Ok(Err(error));
                }
                self.upkeep.iter_mut().for_each(|(_, due)| due.note(&change.after));
                self.staged.push(change);
            }
            if !call.wants_objects {
                result.object.iter_mut().for_each(|object| object.json = bytes::Bytes::new());
                result.warnings = Vec::new();
            }
            answers.push(Answer { result: Ok(result), catch_up_version });
        }
        Ok(Ok(answers))
    }

    /// Commits what is staged, and answers the calls that waited for it.
    async fn flush(&mut self) -> Result<Result<(), ApiError>> {
        let committed = match self.journal.commit(self.staged.take()).await {
            Ok(()) => Ok(()),
            Err(Failure::Unavailable(error)) => Err(error),
            Err(Failure::Fatal(error)) => return Err(error),
        };
        for (reply, answers) in self.decided.drain(..) {
            let _ = reply.send(committed.clone().map(|()| answers));
        }
        Ok(committed)
    }
}

#[cfg(test)]
mod tests;
