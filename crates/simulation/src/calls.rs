//! Calls to the store, which may be lost on the way there, halfway through, or on the way back.

use anyhow::{Context, Result};
use muster_control::Outcome;
use muster_objects::well_known::RESOURCE_QUOTAS;
use muster_objects::{ApiError, Reason};
use muster_proto::v1::write::Operation;
use muster_proto::v1::{Fence, Write};
use muster_rpc::{Identity, Service};
use muster_store::simulated::Core;
use serde_json::Value;

use crate::Plant;
use crate::network::{Party, Trouble};
use crate::processes::{Input, ROLES, TermId};
use crate::world::{EVICTION_TIMEOUT, Event, World};

#[derive(Clone)]
pub struct Call {
    pub from: Party,
    pub writes: Vec<Write>,
    pub fence: Option<Fence>,
    /// The term that awaits the outcomes, and the number of its batch.
    pub reply_to: Option<(TermId, u64)>,
    /// The version of the planner's mirror of the sets when it planned these writes.
    pub sets_seen: u64,
    pub is_repeat: bool,
}

impl Call {
    pub fn new(from: Party, writes: Vec<Write>) -> Self {
        Self { from, writes, fence: None, reply_to: None, sets_seen: 0, is_repeat: false }
    }
}

impl World<'_> {
    /// A crash keeps the objects, and loses history, watches and terms.
    pub fn tend_store(&mut self) -> Result<()> {
        let is_up = self.network.is_running(Party::Store);
        if !is_up && self.store.is_some() {
            self.break_watches();
            (self.store, self.seats) = Default::default();
            self.count("store crashes");
        } else if is_up && self.store.is_none() {
            self.store_starts += 1;
            let forgets = self.plant == Some(Plant::ForgottenQuota);
            let objects = self.books.disk.values().filter(|object| !forgets || object.resource != RESOURCE_QUOTAS);
            let (version, epoch) = (self.books.version, self.store_starts << 32);
            self.store = Some(Core::load(objects, version, epoch, EVICTION_TIMEOUT, self.random.fork())?);
        }
        Ok(())
    }

    pub fn serve(&mut self, call: Call) -> Result<()> {
        self.last_call_at = self.now;
        let is_unlucky = self.network.has(Trouble::Lossy) && self.random.bool();
        let (failure, served) = match is_unlucky.then(|| self.random.u8(..3)) {
            _ if !self.network.carries(call.from, Party::Store) => ("lost requests", 0),
            Some(0) => ("lost requests", 0),
            Some(1) if call.writes.len() > 1 => ("half-done calls", self.random.usize(1..call.writes.len())),
            None if self.network.carries(Party::Store, call.from) => {
                let (outcomes, latency) = (self.apply(&call)?, self.latency());
                if let Some((term, batch)) = call.reply_to {
                    self.after(latency, Event::For(term, Input::Reply { batch, outcomes }));
                }
                return Ok(());
            }
            _ => ("lost replies", call.writes.len()),
        };
        self.count(failure);
        self.note(format_args!("a call of {:?} fails after {served} of {} writes", call.from, call.writes.len()));
        if served > 0 {
            self.apply(&Call { writes: call.writes[..served].to_vec(), ..call.clone() })?;
        }
        let Some((term, _)) = call.reply_to else { return Ok(()) };
        let call = if self.plant == Some(Plant::RenamedRetry) { self.renamed(call)? } else { call };
        let patience = self.random.u64(20..2_000);
        self.after(patience, Event::For(term, Input::Repeat(Call { is_repeat: true, ..call })));
        Ok(())
    }

    /// Decides and commits a call's writes, and has them judged and watched.
    pub fn apply(&mut self, call: &Call) -> Result<Vec<Outcome>> {
        let caller = match call.from {
            Party::Process(index) => ROLES[index % ROLES.len()].identity(),
            Party::Node(index) => Identity::node(&self.kubelets[index].name),
            Party::Store | Party::User => Identity::administrator(),
        };
        let now = self.wall_clock(Party::Store);
        let store = self.store.as_mut().context("a call reached a store that is down")?;
        let deletions_perish = call.is_repeat && caller.service() == Some(Service::NodeController);
        let decided = call.writes.iter().map(|write| match write.operation {
            Some(Operation::Delete(_)) if deletions_perish => (Err(ApiError::unavailable("it is not repeated")), 0),
            _ => store.decide(&caller, call.fence.as_ref(), write.clone(), now),
        });
        let outcomes: Vec<_> = decided.map(|(result, catch_up_version)| Outcome { result, catch_up_version }).collect();
        let changes = store.commit(now)?;
        for error in outcomes.iter().filter_map(|outcome| outcome.result.as_ref().err()) {
            self.note(format_args!("{:?} is refused: {}", call.from, error.message));
            self.count(match error.reason {
                Reason::ServiceUnavailable if deletions_perish => "evictions planned afresh",
                Reason::NotLeader => "fenced writes",
                Reason::Forbidden if error.message.contains("exceeded quota") => "quota refusals",
                Reason::AlreadyExists => "repeated creates",
                Reason::Conflict | Reason::NotFound => "lost races",
                // The pod is gone, and a kubelet is not told what exists beyond its own.
                Reason::Forbidden if matches!(call.from, Party::Node(_)) => "lost races",
                _ => anyhow::bail!("{:?} made a write that can never succeed: {error}", call.from),
            });
        }
        let resources: Vec<_> = changes.iter().map(|change| change.resource).collect();
        changes.into_iter().try_for_each(|change| self.audit(call, change))?;
        self.feed_watches(&resources)?;
        Ok(outcomes)
    }

    fn renamed(&mut self, mut call: Call) -> Result<Call> {
        for write in &mut call.writes {
            if let Some(Operation::Create(create)) = &mut write.operation {
                let mut object: Value = serde_json::from_slice(&create.json)?;
                object["metadata"]["name"] = format!("renamed-{}", self.serial()).into();
                create.json = object.to_string().into();
            }
        }
        Ok(call)
    }
}
