//! The store's decisions, fences and watches without a task, a clock or a back end, for `crates/simulation`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, stream};
use jiff::Timestamp;
use muster_objects::network::DEFAULT_SERVICE_RANGE;
use muster_objects::{ApiError, Key};
use muster_proto::v1::{Fence, WatchRequest, WatchResponse, Write};
use muster_rpc::{Identity, Service};
use tokio::sync::mpsc;

use crate::claims::Ranges;
use crate::leaders::Leaders;
use crate::policy::Policy;
use crate::record::{Change, Record};
pub use crate::state::WatchId;
use crate::state::{Filter, Start, State};
use crate::write::{Context, Staged, kind_of};

pub struct Core {
    state: State,
    staged: Staged,
    committed: Vec<Committed>,
    policy: Policy,
    leaders: Leaders,
    random: fastrand::Rng,
}

/// One durable change.
pub struct Committed {
    pub resource: &'static str,
    pub key: Key,
    pub version: u64,
    pub json: Bytes,
    pub removed: bool,
}

/// A term of leadership, which ends when this is dropped.
pub struct Term {
    pub fence: Fence,
    _held: LocalBoxFuture<'static, Result<(), ApiError>>,
}

impl Core {
    /// Starts from what a back end kept.
    pub fn load<'a>(
        objects: impl Iterator<Item = &'a Committed>,
        version: u64,
        epoch: u64,
        pod_eviction_timeout: Duration,
        random: fastrand::Rng,
    ) -> Result<Self> {
        let mut state = State::new(version);
        for object in objects {
            state.restore(Arc::new(Record::restore(kind_of(object.resource)?, object.key.clone(), &object.json)?));
        }
        let ranges = Ranges { cluster_ips: DEFAULT_SERVICE_RANGE.parse()?, node_ports: 30000..=32767 };
        let (policy, leaders) = (Policy { ranges, pod_eviction_timeout }, Leaders::new(epoch));
        Ok(Self { state, staged: Staged::default(), committed: Vec::new(), policy, leaders, random })
    }

    /// Grants a role that nobody holds.
    pub fn lead(&self, service: Service) -> Result<Term> {
        let role = self.leaders.role_for(&service.identity(), service.name())?;
        let (announce, mut announced) = mpsc::channel(1);
        let mut held =
            async move { role.serve(Default::default(), stream::pending(), &announce, async || Ok(())).await }
                .boxed_local();
        // Without a rival it sets no timer, so one poll takes it as far as the announcement.
        (&mut held).now_or_never().transpose()?;
        Ok(Term { fence: announced.try_recv().context("the role is taken")??, _held: held })
    }

    /// Stages a write. Gives the object's version afterwards, and the version for a mirror to catch up with.
    pub fn decide(
        &mut self,
        caller: &Identity,
        fence: Option<&Fence>,
        write: Write,
        now: Timestamp,
    ) -> (Result<u64, ApiError>, u64) {
        let Self { state, staged, policy, random, leaders, .. } = self;
        let mut context = Context { state, staged, policy, caller, now, random };
        let mut catch_up_version = context.latest_version_for(&write);
        let decision = fence.map_or(Ok(()), |fence| leaders.check(fence)).and_then(|()| context.decide(write));
        let result = decision.and_then(|decision| {
            if let Some(change) = decision.change {
                catch_up_version = change.after.version;
                self.stage(change)?;
            }
            Ok(decision.result.object.map_or(0, |object| object.resource_version))
        });
        (result, catch_up_version)
    }

    /// Ends a round of writes, and gives their changes.
    pub fn commit(&mut self, now: Timestamp) -> Result<Vec<Committed>, ApiError> {
        for write in self.staged.take_quota_writes(&self.state) {
            self.decide(&Identity::administrator(), None, write, now).0?;
        }
        self.flush();
        Ok(std::mem::take(&mut self.committed))
    }

    pub fn watch(&mut self, user: &str, request: WatchRequest) -> Result<WatchId, ApiError> {
        let start = if request.send_initial { Start::Snapshot } else { Start::After(request.after_version) };
        let filter = Filter::parse(request.collection, &self.state)?;
        self.state.watch(user, filter, start, Arc::default())
    }

    pub fn drain(&mut self, id: WatchId) -> Result<WatchResponse, ApiError> {
        self.state.drain(id)
    }

    pub fn unwatch(&mut self, id: WatchId) {
        self.state.unwatch(id);
    }

    fn stage(&mut self, mut change: Change) -> Result<(), ApiError> {
        if change.before.is_none() {
            // The real UID comes from the operating system, and would differ in a replay.
            let (made, mut object) = (&change.after, change.after.parse()?);
            object["metadata"]["uid"] = format!("{:016x}", self.random.u64(..)).into();
            change.after = Arc::new(Record::seal(made.kind, made.key.clone(), made.version, &mut object));
        }
        if !self.staged.has_room_for(&change) {
            self.flush();
        }
        self.staged.push(change);
        Ok(())
    }

    fn flush(&mut self) {
        for change in self.staged.take() {
            let Record { kind, key, version, json, .. } = &*change.after;
            let (key, json, removed) = (key.clone(), json.clone(), change.removed);
            self.committed.push(Committed { resource: kind.resource, key, version: *version, json, removed });
            self.state.apply(change);
        }
    }
}
