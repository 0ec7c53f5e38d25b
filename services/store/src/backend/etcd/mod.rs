//! The etcd back end, for version 3.4 or later.

mod flags;
mod members;
mod upkeep;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use bytes::Bytes;
use muster_foreign_proto::etcd::etcdserverpb::compare::{CompareResult, CompareTarget, TargetUnion};
use muster_foreign_proto::etcd::etcdserverpb::request_op::Request;
use muster_foreign_proto::etcd::etcdserverpb::{
    Compare, DeleteRangeRequest, PutRequest, RangeRequest, RequestOp, TxnRequest,
};
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

pub use self::flags::EtcdFlags;
use self::members::{CALL_TIMEOUT, Members};
#[cfg(test)]
pub(super) use self::upkeep::COMPACT_AFTER_BYTES;
use self::upkeep::Upkeep;
use super::{Backend, Entry, Head, Refused};

const HEAD_KEY: &str = "/muster/head";
const OBJECTS_PREFIX: &str = "/muster/objects/";
/// The first key after every key with that prefix.
const OBJECTS_END: &str = "/muster/objects0";

/// etcd is often started at the same moment as the store.
const START_PATIENCE: Duration = Duration::from_secs(10);
const START_RETRY: Duration = Duration::from_millis(25);
/// etcd walks all later keys for each page, so pages are large.
/// A page of large objects that exceeds the bytes is asked for again with fewer keys.
const PAGE_KEYS: i64 = 4096;
/// Roughly what a revision of one key costs etcd beside its value.
const REVISION_BYTES: usize = 256;

/// A commit that was sent to a dead member, or passed on to a dead leader, gets no answer. Where there are other members
/// it is given up this soon, unless the one before was slow too.
const HASTY_TIMEOUT: Duration = Duration::from_secs(1);
const FULL: &str = "it is out of space, and has raised its NOSPACE alarm. Reads go on. The store frees what it can by itself. \
    If this lasts, start each member with a higher --quota-backend-bytes, and run `etcdctl alarm disarm`";

pub struct Etcd {
    members: Arc<Members>,
    upkeep: Upkeep,
    is_slow: bool,
}

impl Etcd {
    /// Waits until a member answers.
    pub async fn connect(flags: &EtcdFlags) -> Result<Self> {
        let etcd = Self::over(Arc::new(Members::new(flags)?));
        let give_up = Instant::now() + START_PATIENCE;
        loop {
            match etcd.members.race(&head_request()).await {
                Ok(_) => return Ok(etcd),
                Err(status) if Instant::now() >= give_up => {
                    bail!("cannot reach {} within {START_PATIENCE:?}: {}", etcd.describe(), status.message())
                }
                Err(_) => sleep(START_RETRY).await,
            }
        }
    }

    fn over(members: Arc<Members>) -> Self {
        Self { upkeep: Upkeep::new(members.clone()), members, is_slow: false }
    }

    /// etcd may apply the transaction that fills it and still answer with an error, so only the head can tell.
    async fn out_of_space(&mut self, expected: Option<Head>) -> anyhow::Error {
        self.upkeep.make_room();
        if self.head().await.is_ok_and(|found| found == expected) { Refused(FULL.into()).into() } else { anyhow!(FULL) }
    }
}

fn head_request() -> RangeRequest {
    RangeRequest { key: HEAD_KEY.into(), ..RangeRequest::default() }
}

fn explained(status: Status) -> anyhow::Error {
    anyhow!("{}", status.message())
}

fn operation(key: String, value: Option<Bytes>) -> RequestOp {
    let request = match value {
        Some(value) => Request::RequestPut(PutRequest { key: key.into(), value, ..PutRequest::default() }),
        None => Request::RequestDeleteRange(DeleteRangeRequest { key: key.into(), ..DeleteRangeRequest::default() }),
    };
    RequestOp { request: Some(request) }
}

impl Backend for Etcd {
    fn describe(&self) -> String {
        format!("etcd at {}", self.members.urls())
    }

    fn share(&self) -> Option<Self> {
        Some(Self::over(self.members.clone()))
    }

    async fn head(&mut self) -> Result<Option<Head>> {
        let found = self.members.race(&head_request()).await.map_err(explained)?;
        found.first().map(|(_, json)| Head::decode(json)).transpose()
    }

    async fn commit(&mut self, expected: Option<Head>, next: Head, entries: Vec<Entry>) -> Result<bool> {
        let (target, wanted) = match expected {
            Some(head) => (CompareTarget::Value, TargetUnion::Value(head.encode()?.into())),
            None => (CompareTarget::Create, TargetUnion::CreateRevision(0)),
        };
        let guard = Compare {
            result: CompareResult::Equal.into(),
            target: target.into(),
            key: HEAD_KEY.into(),
            range_end: Bytes::new(),
            target_union: Some(wanted),
        };
        let values: usize = entries.iter().filter_map(|entry| entry.value.as_ref()).map(Bytes::len).sum();
        let written = values + REVISION_BYTES * (entries.len() + 1);
        let mut success: Vec<_> = entries
            .into_iter()
            .map(|Entry { key, value }| operation(format!("{OBJECTS_PREFIX}{key}"), value))
            .collect();
        success.push(operation(HEAD_KEY.into(), Some(next.encode()?.into())));
        let request = TxnRequest { compare: vec![guard], success, failure: Vec::new() };
        let limit = if self.is_slow || self.members.all().len() == 1 { CALL_TIMEOUT } else { HASTY_TIMEOUT };
        let began = Instant::now();
        let done = self.members.call(limit, async |mut client| client.txn(request).await).await;
        self.is_slow = began.elapsed() >= HASTY_TIMEOUT / 2;
        let done = match done {
            Err(status) if status.message().contains("database space exceeded") => {
                return Err(self.out_of_space(expected).await);
            }
            done => done.map_err(explained)?,
        };
        if let Some(header) = done.header.filter(|_| done.succeeded) {
            self.upkeep.compact_if_due(written, header.revision);
        }
        Ok(done.succeeded)
    }

    async fn page(&mut self, after: &str) -> Result<Vec<(String, Bytes)>> {
        let (key, range_end) = (format!("{OBJECTS_PREFIX}{after}\0").into(), OBJECTS_END.into());
        let mut request = RangeRequest { key, range_end, limit: PAGE_KEYS, ..RangeRequest::default() };
        let found = loop {
            match self.members.read(&request).await {
                Err(status)
                    if matches!(status.code(), Code::OutOfRange | Code::DeadlineExceeded) && request.limit > 4 =>
                {
                    request.limit /= 16;
                }
                other => break other.map_err(explained)?,
            }
        };
        let strip =
            |key: &[u8]| String::from_utf8_lossy(key.get(OBJECTS_PREFIX.len()..).unwrap_or_default()).into_owned();
        Ok(found.into_iter().map(|(key, value)| (strip(&key), value)).collect())
    }
}
