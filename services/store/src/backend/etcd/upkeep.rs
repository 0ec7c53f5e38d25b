//! Keeps etcd from filling up with history, and frees what it can once it has.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering};
use std::time::Duration;

use muster_foreign_proto::etcd::etcdserverpb::alarm_request::AlarmAction;
use muster_foreign_proto::etcd::etcdserverpb::kv_client::KvClient;
use muster_foreign_proto::etcd::etcdserverpb::maintenance_client::MaintenanceClient;
use muster_foreign_proto::etcd::etcdserverpb::{
    AlarmRequest, AlarmType, CompactionRequest, DefragmentRequest, StatusRequest,
};
use muster_rpc::status::root_cause;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Status};

use super::members::{CALL_TIMEOUT, Members};

/// etcd keeps all history until told otherwise. Only a write brings a compaction, which leaves an idle disk alone.
pub const COMPACT_AFTER_BYTES: usize = 16 * 1024 * 1024;
/// A compaction reads all that etcd holds, and slows writes meanwhile. So a large etcd waits for this share of its size.
const COMPACT_AFTER_ONE_IN: usize = 8;
const COMPACT_AFTER: Duration = Duration::from_secs(300);
/// Between two tries to make room.
const REST: Duration = Duration::from_secs(5);
/// With less than this share of its file free, etcd would be full again at once.
const WORTH_FREEING: f64 = 0.1;

pub struct Upkeep {
    members: Arc<Members>,
    /// When the last compaction began and the revision then, which the next goes up to, so that recent history stays.
    last: Option<(Instant, i64)>,
    bytes_since: usize,
    /// What etcd held at the last compaction.
    bytes_held: Arc<AtomicUsize>,
    making_room: Option<JoinHandle<()>>,
    /// The revision at which etcd was last defragmented. Doing that again would free nothing.
    tidied: Arc<AtomicI64>,
}

impl Upkeep {
    pub fn new(members: Arc<Members>) -> Self {
        let (bytes_held, tidied) = Default::default();
        Self { members, last: None, bytes_since: 0, bytes_held, making_room: None, tidied }
    }

    /// A process's first commit is always due, or a store that often restarts would never compact.
    pub fn compact_if_due(&mut self, written: usize, revision: i64) {
        self.bytes_since += written;
        let enough = COMPACT_AFTER_BYTES.max(self.bytes_held.load(Ordering::Relaxed) / COMPACT_AFTER_ONE_IN);
        let up_to = match self.last {
            None => revision,
            Some((at, then)) if self.bytes_since >= enough || at.elapsed() >= COMPACT_AFTER => then,
            Some(_) => return,
        };
        (self.last, self.bytes_since) = (Some((Instant::now(), revision)), 0);
        let (channel, bytes_held) = (self.members.in_use(), self.bytes_held.clone());
        tokio::spawn(async move {
            if let Ok(status) = MaintenanceClient::new(channel.clone()).status(StatusRequest {}).await {
                bytes_held.store(status.get_ref().db_size_in_use.try_into().unwrap_or(0), Ordering::Relaxed);
            }
            // The next round covers one that fails.
            if let Err(status) = compact(channel, up_to, false).await {
                tracing::warn!(error = root_cause(&status), "cannot compact etcd");
            }
        });
    }

    pub fn make_room(&mut self) {
        if self.making_room.as_ref().is_none_or(JoinHandle::is_finished) {
            let (members, tidied) = (self.members.clone(), self.tidied.clone());
            self.making_room = Some(tokio::spawn(async move {
                match make_room(&members, &tidied).await {
                    Ok(true) => tracing::info!("etcd was full: compacted and defragmented it, and disarmed its alarm"),
                    Ok(false) => tracing::warn!("etcd is full, and has no history worth dropping"),
                    Err(status) => tracing::warn!(error = root_cause(&status), "etcd is full, and cannot be tidied"),
                }
                sleep(REST).await;
            }));
        }
    }
}

async fn compact(channel: Channel, revision: i64, physical: bool) -> Result<(), Status> {
    match KvClient::new(channel).compact(CompactionRequest { revision, physical }).await {
        // OutOfRange: someone else has compacted as far.
        Err(status) if status.code() != Code::OutOfRange => Err(status),
        _ => Ok(()),
    }
}

/// A member stalls while it is defragmented, so they take turns. One that is away is left out, and raises the alarm anew
/// if it comes back full.
async fn make_room(members: &Members, tidied: &AtomicI64) -> Result<bool, Status> {
    let mut client = MaintenanceClient::new(members.in_use());
    let revision = client.status(StatusRequest {}).await?.into_inner().header.unwrap_or_default().revision;
    if tidied.load(Ordering::Relaxed) == revision {
        return Ok(false);
    }
    compact(members.in_use(), revision, true).await?;
    let mut has_room = false;
    for channel in members.all() {
        let mut member = MaintenanceClient::new(channel.clone());
        let Ok(Ok(before)) = timeout(CALL_TIMEOUT, member.status(StatusRequest {})).await else { continue };
        // Its count of bytes in use cannot tell beforehand: that falls only with later writes.
        member.defragment(DefragmentRequest {}).await?;
        let (before, after) = (before.get_ref().db_size, member.status(StatusRequest {}).await?.get_ref().db_size);
        has_room |= (before - after) as f64 >= before as f64 * WORTH_FREEING;
    }
    if has_room {
        let raised = client.alarm(AlarmRequest::default()).await?.into_inner().alarms;
        for each in raised.into_iter().filter(|each| each.alarm() == AlarmType::Nospace) {
            let action = AlarmAction::Deactivate.into();
            client.alarm(AlarmRequest { action, member_id: each.member_id, alarm: each.alarm }).await?;
        }
    }
    tidied.store(revision, Ordering::Relaxed);
    Ok(has_room)
}
