//! Taking over as the writer, and noticing when another store has.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use muster_objects::ApiError;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

use super::Replica;
use super::post::Post;
use super::seat::{Ending, Reign, Role, Seat, no_writer};
use crate::backend::{Backend, Head, Refused, reign_of};
use crate::journal::layout::{self, EMPTY};
use crate::journal::{Failure, Journal, Superseded};
use crate::lease::{Lease, TERM};
use crate::writer::Writer;

/// How often an idle writer reads the head, to learn whether it is deposed, challenged or cut off.
pub const LOOK_PERIOD: Duration = Duration::from_secs(1);
/// A store that takes longer than this to prepare serves meanwhile, so that others do not take it for dead.
const OPEN_ANYWAY: Duration = Duration::from_millis(400);

impl<B: Backend> Replica<B> {
    /// Writes for as long as it can, unless the head has moved from `found`.
    pub(super) async fn take_over(&mut self, found: Option<Head>) -> Result<(), Failure> {
        let last = found.unwrap_or(EMPTY);
        if !self.reach(found).await? {
            return Ok(());
        }
        let head = last.succeeded().map_err(Failure::Fatal)?;
        self.seat.epoch.fetch_max(head.epoch, Ordering::SeqCst);
        let mut claimed = self.claim(found, head).await;
        if let Err(error) = &claimed
            && error.is::<Refused>()
        {
            let why = format!("cannot write to {}: {error:#}", self.backend.describe());
            claimed = self.read_until_there_is_room(found, head, ApiError::unavailable(why)).await;
        }
        if claimed.map_err(|error| Failure::unwritable(&self.backend, &error))? {
            self.reign(head).await.map_err(Failure::Fatal)?;
        }
        Ok(())
    }

    /// Brings the state to `found`, from the back end only if what the last writer sent falls short. Gives `false` if
    /// the head has moved meanwhile.
    async fn reach(&mut self, found: Option<Head>) -> Result<bool, Failure> {
        let Head { epoch, version, .. } = found.unwrap_or(EMPTY);
        if let Some(landed) = self.proposal.take().filter(|it| (it.epoch, it.version) == (epoch, version)) {
            let mut state = self.seat.state.lock();
            let _ = landed.changes.into_iter().try_for_each(|change| state.replay(change));
        }
        if self.seat.state.lock().version() != version || version == 0 {
            let state = layout::load(&mut self.backend, version).await?;
            if layout::head(&mut self.backend).await? != found {
                return Ok(false);
            }
            self.seat.state.lock().replace(state);
        }
        Ok(true)
    }

    async fn claim(&mut self, found: Option<Head>, head: Head) -> anyhow::Result<bool> {
        let post = Post { address: self.seat.address.clone(), process: self.process, challenged: false };
        let entries = self.backend.share().map(|_| post.entry()).into_iter().collect();
        self.backend.commit(found, head, entries).await
    }

    /// Serves reads, and ends as [`Self::claim`] does once that is no longer refused.
    async fn read_until_there_is_room(
        &mut self,
        found: Option<Head>,
        head: Head,
        why: ApiError,
    ) -> anyhow::Result<bool> {
        tracing::warn!(error = %why, "serving only reads");
        let (seat, lookout) = (self.seat.clone(), self.backend.share());
        let lease = lookout.as_ref().map(|_| Arc::new(Lease::new(Duration::ZERO)));
        self.is_new = false;
        seat.role.send_replace(Role::Reader(lease.clone(), why));
        seat.shedding.set(false);
        seat.is_open.send_replace(true);
        let claimed = async {
            loop {
                sleep(LOOK_PERIOD).await;
                match self.claim(found, head).await {
                    Err(error) if error.is::<Refused>() => {}
                    claimed => return claimed,
                }
            }
        };
        let ended = tokio::select! {
            claimed = claimed => claimed,
            () = look_out(&seat, lookout.zip(lease), None, |head| head == found) => Ok(false),
        };
        seat.role.send_replace(Role::Seeking(no_writer()));
        ended
    }

    async fn reign(&mut self, head: Head) -> anyhow::Result<()> {
        if std::mem::take(&mut self.must_outwait) {
            sleep(TERM).await;
        }
        self.is_new = false;
        let (seat, lookout, backend) = (&self.seat, self.backend.share(), self.backend.describe());
        let lease = lookout.as_ref().map(|_| Arc::new(Lease::new(TERM)));
        let journal = Journal::new(&mut self.backend, seat.state.clone(), head, lease.clone());
        let ((writer, writes), (_lasts, ending)) = (Writer::new(journal, self.policy.clone()), Ending::new());
        let (leaders, peers) = (writer.leaders().clone(), seat.peers.clone());
        let reign =
            Arc::new(Reign { writes, leaders, ending, epoch: head.epoch, lease: lease.clone(), peers, backend });
        seat.role.send_replace(Role::Writer(reign.clone()));
        seat.shedding.set(false);
        tracing::info!(epoch = head.epoch, version = head.version, "became the writer");

        let is_own = |found: Option<Head>| found.is_some_and(|found| reign_of(found.epoch) == reign_of(head.epoch));
        let open_anyway = async {
            sleep(OPEN_ANYWAY).await;
            seat.is_open.send_replace(true);
            std::future::pending().await
        };
        let ended = tokio::select! {
            ended = write(seat, writer) => ended,
            () = look_out(seat, lookout.zip(lease), Some(&reign), is_own) => Ok(()),
            () = open_anyway, if reign.lease.is_some() => Ok(()),
        };
        seat.role.send_replace(Role::Seeking(no_writer()));
        match ended {
            Err(error) if !error.is::<Superseded>() || reign.lease.is_none() => return Err(error),
            _ => tracing::info!("no longer the writer"),
        }
        Ok(())
    }
}

async fn write(seat: &Seat, mut writer: Writer<impl Backend>) -> anyhow::Result<()> {
    writer.keep_access(seat.authority.clone());
    loop {
        let failure = match writer.prepare().await {
            Ok(()) => None,
            Err(Failure::Unavailable(error)) => Some(error),
            Err(Failure::Fatal(error)) => return Err(error),
        };
        seat.is_open.send_replace(true);
        match failure {
            None => return writer.run().await,
            Some(error) => writer.turn_away(&error).await,
        }
    }
}

/// Keeps a lease up for as long as the head `is_expected`, and answers challenges to a reign.
async fn look_out(
    seat: &Seat,
    shared: Option<(impl Backend, Arc<Lease>)>,
    reign: Option<&Reign>,
    is_expected: impl Fn(Option<Head>) -> bool,
) {
    let Some((mut backend, lease)) = shared else { return std::future::pending().await };
    let mut ticks = interval(LOOK_PERIOD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let is_tick = tokio::select! {
            _ = ticks.tick() => true,
            () = lease.wanted() => false,
        };
        let (version, asked) = (seat.state.lock().version(), Instant::now());
        match backend.head().await {
            Ok(found) if !is_expected(found) || found.unwrap_or(EMPTY).version < version => return,
            Ok(found) => {
                lease.extend(asked);
                seat.shedding.set(false);
                if let Some(head) = found.filter(|_| is_tick && reign.is_some()) {
                    // A member that dies under this must not hold up the next look.
                    let _ = tokio::time::timeout(LOOK_PERIOD / 2, answer_challenge(&mut backend, head)).await;
                }
            }
            Err(error) => {
                lease.fail(ApiError::unavailable(format_args!("cannot read {}: {error:#}", backend.describe())));
                let serves_reads = match reign {
                    Some(reign) => seat.peers.vouch_for(reign.epoch).await.is_ok(),
                    None => false,
                };
                seat.shedding.set(!serves_reads);
            }
        }
    }
}

async fn answer_challenge(backend: &mut impl Backend, head: Head) {
    if let Ok(Some(post)) = Post::read(backend).await
        && post.challenged
    {
        // If the head has moved, that is an answer too.
        let _ = post.mark(backend, head, false).await;
    }
}
