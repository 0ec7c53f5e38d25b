//! The other replicas that this one has met.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use muster_proto::v1::replica_service_client::ReplicaServiceClient;
use muster_proto::v1::{DescribeReplicaRequest, DescribeReplicaResponse, StorePeer};
use muster_rpc::Credentials;
use muster_rpc::client::replica_channel;
use tokio::time::timeout;
use tonic::transport::Channel;

use crate::backend::reign_of;

/// Beyond this many, the one met longest ago is forgotten.
const MAX_PEERS: usize = 64;
/// A replica that is shedding its clients is slow to connect to.
const VOUCH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Peers {
    credentials: Credentials,
    met: Mutex<VecDeque<(String, Channel)>>,
}

impl Peers {
    pub fn new(credentials: Credentials) -> Self {
        Self { credentials, met: Mutex::default() }
    }

    pub fn dial(&self, address: &str) -> anyhow::Result<Channel> {
        replica_channel(&self.credentials, address)
    }

    pub fn meet(&self, address: &str) -> anyhow::Result<()> {
        let (channel, mut met) = (self.dial(address)?, self.met());
        met.retain(|(known, _)| known != address);
        met.push_front((address.into(), channel));
        met.truncate(MAX_PEERS);
        Ok(())
    }

    /// Succeeds if each of them answers that it has neither tried to succeed the writer of `epoch`, nor seen that done.
    pub async fn vouch_for(&self, epoch: u64) -> Result<(), String> {
        let met = self.met().clone();
        let vouch = async |(address, channel)| match describe(channel, VOUCH_TIMEOUT).await {
            Some(view) if reign_of(view.epoch) <= reign_of(epoch) => Ok(()),
            _ => Err(format!("the replica at {address} may have taken over")),
        };
        try_join_all(met.into_iter().map(vouch)).await.map(drop)
    }

    /// Asks each of them whether it follows `writer`.
    pub async fn roll_call(&self, writer: &str) -> Vec<StorePeer> {
        let met = self.met().clone();
        let ask = async |(address, channel)| {
            let following = describe(channel, VOUCH_TIMEOUT).await.is_some_and(|view| view.writer == writer);
            StorePeer { address, following }
        };
        let mut peers = join_all(met.into_iter().map(ask)).await;
        peers.sort_by(|one, other| one.address.cmp(&other.address));
        peers
    }

    fn met(&self) -> MutexGuard<'_, VecDeque<(String, Channel)>> {
        self.met.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// `None` if the replica does not answer.
pub async fn describe(channel: Channel, limit: Duration) -> Option<DescribeReplicaResponse> {
    let mut client = ReplicaServiceClient::new(channel);
    Some(timeout(limit, client.describe_replica(DescribeReplicaRequest {})).await.ok()?.ok()?.into_inner())
}
