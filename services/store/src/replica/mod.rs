//! Which of the stores on one back end writes. The back end's head settles every race, so a wrong guess that the writer
//! is dead costs a pause and nothing else.

mod follow;
mod peers;
mod post;
mod reign;
mod seat;
mod service;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use muster_objects::ApiError;
use muster_proto::v1::Proposal;
use tokio::time::{Instant, sleep};

use self::post::Post;
use self::reign::LOOK_PERIOD;
use self::seat::Role;
pub use self::seat::{Reign, Route, Seat, forwarded, relayed, until_broken};
pub use self::service::ReplicaApi;
use crate::backend::{Backend, Head, Refused, reign_of};
use crate::journal::layout::{self, EMPTY};
use crate::journal::{Failure, RETRY};
use crate::policy::Policy;
use crate::state::State;

/// How long a store that has not served yet keeps trying a shared back end.
const START_PATIENCE: Duration = Duration::from_secs(10);
/// A writer that lives looks at the back end twice in this time.
const CHALLENGE_PATIENCE: Duration = Duration::from_millis(2500);

pub struct Replica<B> {
    seat: Arc<Seat>,
    backend: B,
    policy: Policy,
    process: u64,
    /// It has had no role yet.
    is_new: bool,
    /// The last other store that was named as the writer.
    rival: Option<String>,
    /// The epoch of a writer that was followed until just now.
    lost: Option<u64>,
    /// The last writer may still be serving reads under its lease.
    must_outwait: bool,
    /// The commit that the writer last had under way.
    proposal: Option<Proposal>,
    last_head: Head,
}

impl<B: Backend> Replica<B> {
    pub fn new(seat: Arc<Seat>, backend: B, policy: Policy) -> Self {
        Self {
            seat,
            backend,
            policy,
            process: uuid::Uuid::new_v4().as_u64_pair().1,
            is_new: true,
            rival: None,
            lost: None,
            must_outwait: false,
            proposal: None,
            last_head: EMPTY,
        }
    }

    /// Ends only with an error: the store cannot start, or its data is damaged.
    pub async fn run(mut self) -> anyhow::Result<()> {
        let patience = if self.backend.share().is_some() { START_PATIENCE } else { Duration::ZERO };
        let give_up = Instant::now() + patience;
        loop {
            let error = match self.take_a_role().await {
                Ok(()) => continue,
                Err(Failure::Fatal(error)) => return Err(error),
                Err(Failure::Unavailable(error)) => error,
            };
            if self.is_new && Instant::now() >= give_up {
                return Err(error.into());
            }
            self.stand_aside(error);
            sleep(RETRY).await;
            // A writer can be followed without the back end.
            if let Some(address) = self.rival.clone() {
                self.lost = self.follow(&address).await.or(self.lost);
            }
        }
    }

    /// Follows the writer or becomes it, and returns when that is over.
    async fn take_a_role(&mut self) -> Result<(), Failure> {
        let found = layout::head(&mut self.backend).await?;
        let head = found.unwrap_or(EMPTY);
        self.note(head);
        let post = if self.backend.share().is_some() { Post::read(&mut self.backend).await? } else { None };
        let is_own = |post: &Post| post.process == self.process || (self.is_new && post.address == self.seat.address);
        let Some(post) = post.filter(|post| !is_own(post)) else { return self.take_over(found).await };

        self.must_outwait = true;
        if self.lost.is_none_or(|lost| reign_of(lost) != reign_of(head.epoch)) {
            if post.address == self.seat.address {
                tracing::error!(address = post.address, "another store has this address too: set --advertise-address");
            } else {
                self.rival = Some(post.address.clone());
                if !self.is_new {
                    let _ = self.seat.peers.meet(&post.address);
                }
                self.lost = self.follow(&post.address).await;
                if self.lost.is_some() {
                    return Ok(());
                }
            }
            // Were it enough not to reach the writer, two replicas that are cut off from each other would take turns.
            if !self.is_new && self.shows_life(post, head).await? {
                return Ok(());
            }
        }
        let taken = self.take_over(found).await;
        self.lost.take_if(|_| taken.is_ok());
        taken
    }

    /// Forgets what it knows if the back end has gone backwards, as it does when etcd is restored from a snapshot.
    fn note(&mut self, head: Head) {
        self.seat.epoch.fetch_max(head.epoch, Ordering::SeqCst);
        let mut state = self.seat.state.lock();
        if head.epoch < std::mem::replace(&mut self.last_head, head).epoch || head.version < state.version() {
            state.replace(State::new(0));
            self.proposal = None;
        }
    }

    /// Challenges a writer that cannot be reached, through the back end.
    async fn shows_life(&mut self, post: Post, head: Head) -> Result<bool, Failure> {
        let address = post.address.clone();
        match post.mark(&mut self.backend, head, true).await {
            Ok(_) => {}
            // Nobody can write then, and nobody can take over.
            Err(error) if error.is::<Refused>() => return Ok(false),
            Err(error) => return Err(Failure::unwritable(&self.backend, &error)),
        }
        let give_up = Instant::now() + CHALLENGE_PATIENCE;
        while Instant::now() < give_up {
            let found = layout::head(&mut self.backend).await?.unwrap_or(EMPTY);
            if reign_of(found.epoch) != reign_of(head.epoch) {
                return Ok(true);
            }
            if found != head || Post::read(&mut self.backend).await?.is_some_and(|post| !post.challenged) {
                self.stand_aside(ApiError::unavailable(format_args!("cannot reach the store's writer at {address}")));
                sleep(LOOK_PERIOD).await;
                return Ok(true);
            }
            sleep(RETRY).await;
        }
        Ok(false)
    }

    /// Sends clients to other replicas.
    fn stand_aside(&self, why: ApiError) {
        if !self.seat.shedding.is_on() {
            tracing::warn!(error = %why, "cannot serve");
        }
        self.seat.shedding.set(true);
        self.seat.role.send_replace(Role::Seeking(why));
    }
}

#[cfg(test)]
mod tests;
