//! The follower's side: keep the state equal to the writer's for as long as it is heard.

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use muster_proto::v1::follow_response::News;
use muster_proto::v1::replica_service_client::ReplicaServiceClient;
use muster_proto::v1::{FollowRequest, Proposal};
use muster_rpc::status::from_status;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Replica;
use super::peers::describe;
use super::seat::{Ending, Role, Seat, Upstream, no_writer};
use super::service::WELCOME_PATIENCE;
use crate::backend::Backend;
use crate::journal::RETRY;
use crate::state::State;

/// For a new connection and one answer. A broken stream alone does not make the writer silent.
const REACH_TIMEOUT: Duration = Duration::from_secs(1);
/// When etcd comes back from an outage, the writer gets this long to notice.
const STRANDED_GRACE: Duration = Duration::from_millis(1500);

impl<B: Backend> Replica<B> {
    /// Returns once the store at `address` is silent, is no writer, or has lost a back end that this replica can reach.
    /// Gives the epoch under which it was last heard writing, if it was.
    pub(super) async fn follow(&mut self, address: &str) -> Option<u64> {
        let (mut epoch, stranded) = (None, watch::Sender::new(false));
        loop {
            let mut link = Link { seat: &self.seat, proposal: &mut self.proposal, stranded: &stranded, epoch: None };
            let ended = tokio::select! {
                ended = link.run(address) => Some(ended),
                () = outlasts(&mut self.backend, stranded.subscribe()) => None,
            };
            let heard = link.epoch;
            epoch = heard.or(epoch);
            if heard.is_some() {
                self.is_new = false;
                self.seat.role.send_replace(Role::Seeking(no_writer()));
            }
            match ended {
                Some(Err(error)) if heard.is_some() => {
                    tracing::info!(address, error = format!("{error:#}"), "lost the writer")
                }
                Some(_) if heard.is_some() => {}
                _ => return epoch,
            }
            sleep(RETRY / 10).await;
        }
    }
}

/// Resolves when the writer has lost the back end, and this replica has not.
async fn outlasts(backend: &mut impl Backend, mut stranded: watch::Receiver<bool>) {
    loop {
        let _ = stranded.wait_for(|stranded| *stranded).await;
        let is_reachable = backend.head().await.is_ok();
        let recovers = timeout(STRANDED_GRACE, stranded.wait_for(|stranded| !stranded)).await.is_ok();
        if is_reachable && !recovers {
            return;
        }
    }
}

/// One stream from the writer.
struct Link<'a> {
    seat: &'a Seat,
    proposal: &'a mut Option<Proposal>,
    stranded: &'a watch::Sender<bool>,
    /// The writer's, once it has greeted.
    epoch: Option<u64>,
}

impl Link<'_> {
    async fn run(&mut self, address: &str) -> Result<()> {
        let (seat, channel) = (self.seat, self.seat.peers.dial(address)?);
        describe(channel.clone(), REACH_TIMEOUT).await.context("no answer")?;
        seat.peers.meet(address)?;
        let request = FollowRequest { address: seat.address.clone(), version: seat.state.lock().version() };
        let mut client = ReplicaServiceClient::new(channel.clone());
        let mut stream = timeout(WELCOME_PATIENCE * 2, client.follow(request)).await??.into_inner();
        let ((_lasts, ending), mut incoming) = (Ending::new(), None);
        while let Some(response) = stream.message().await.map_err(from_status)? {
            match response.news {
                Some(News::Snapshot(part)) => {
                    let state = incoming.get_or_insert_with(|| State::new(part.version));
                    for object in part.objects {
                        state.load(&object.key, &object.json)?;
                        tokio::task::consume_budget().await;
                    }
                    incoming.take_if(|_| part.last).into_iter().for_each(|state| seat.state.lock().replace(state));
                }
                Some(News::Writer(writer)) => {
                    self.stranded.send_replace(writer.stranded);
                    if self.epoch.replace(writer.epoch).is_none() {
                        tracing::info!(address, "following the writer");
                        seat.epoch.fetch_max(writer.epoch, Ordering::SeqCst);
                        let (channel, ending) = (channel.clone(), ending.clone());
                        seat.role.send_replace(Role::Follower(Upstream { channel, ending, address: address.into() }));
                        seat.shedding.set(false);
                        seat.is_open.send_replace(true);
                    }
                }
                Some(News::Committed(list)) => {
                    *self.proposal = None;
                    let mut state = seat.state.lock();
                    list.changes.into_iter().try_for_each(|change| state.replay(change))?;
                }
                Some(News::Proposed(proposal)) => *self.proposal = Some(proposal),
                // A later release has more to tell.
                None => {}
            }
        }
        Ok(())
    }
}
