//! Who leads each role. It lives in memory: a term's epoch starts from the store's own, so none outlives a writer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{Stream, StreamExt};
use muster_objects::{ApiError, Reason};
use muster_proto::v1::{Candidate, Fence, RoleHolders};
use muster_rpc::{Identity, Service};
use tokio::sync::{Mutex, MutexGuard, Notify, mpsc, watch};
use tokio::time::{sleep, timeout};

/// While a rival waits, the leader is asked this often whether it is still there. Without one it is left in peace.
const CHALLENGE_PERIOD: Duration = Duration::from_secs(1);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const NO_LEADER: u64 = 0;

#[derive(Clone)]
pub struct Leaders(Arc<[Arc<Role>]>);

pub struct Role {
    service: Service,
    /// Held by the leader, and holds the last epoch granted. Candidates queue for it in order.
    seat: Mutex<u64>,
    current_epoch: AtomicU64,
    rivals: watch::Sender<usize>,
    /// In the order of their arrival, so the first is the leader.
    candidates: watch::Sender<BTreeMap<u64, Candidate>>,
    /// Brings a challenge about although no rival waits.
    roll_call: Notify,
    answered: Notify,
}

impl Leaders {
    pub fn new(store_epoch: u64) -> Self {
        let role = |service: &Service| {
            let (seat, current_epoch) = (Mutex::new(store_epoch), AtomicU64::new(NO_LEADER));
            let (rivals, candidates, roll_call, answered) = Default::default();
            Arc::new(Role { service: *service, seat, current_epoch, rivals, candidates, roll_call, answered })
        };
        Self(Service::ALL.iter().map(role).collect())
    }

    /// A service may stand for the role of its own name.
    pub fn role_for(&self, caller: &Identity, name: &str) -> Result<Arc<Role>, ApiError> {
        let role = self.find(name).ok_or_else(|| ApiError::not_found("roles", name))?;
        if caller.is_administrator() || caller.service() == Some(role.service) {
            Ok(role.clone())
        } else {
            Err(ApiError::forbidden("roles", name, format_args!("User {:?} cannot lead it", caller.user())))
        }
    }

    pub fn check(&self, fence: &Fence) -> Result<(), ApiError> {
        let current = self.find(&fence.role).map(|role| role.current_epoch.load(Ordering::SeqCst));
        if fence.epoch != NO_LEADER && current == Some(fence.epoch) {
            return Ok(());
        }
        Err(ApiError::new(
            Reason::NotLeader,
            format_args!("term {} of the role {:?} has ended", fence.epoch, fence.role),
        ))
    }

    pub async fn describe(&self, check_leaders: bool) -> Vec<RoleHolders> {
        let elected = self.0.iter().filter(|role| ![Service::Store, Service::Gateway].contains(&role.service));
        join_all(elected.map(|role| role.describe(check_leaders))).await
    }

    fn find(&self, name: &str) -> Option<&Arc<Role>> {
        self.0.iter().find(|role| role.service.name() == name)
    }
}

impl Role {
    /// Waits for the seat, and holds it until `answers` ends or falls silent under a challenge.
    ///
    /// The term is announced only after `earlier_writes_done`, so that what the new leader then lists holds every write
    /// that its predecessor's fence let through.
    pub async fn serve(
        &self,
        candidate: Candidate,
        mut answers: impl Stream<Item = ()> + Unpin,
        announce: &mpsc::Sender<Result<Fence, ApiError>>,
        earlier_writes_done: impl AsyncFnOnce() -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let _listed = Listed::new(&self.candidates, candidate);
        let term = tokio::select! {
            term = self.take_seat() => term,
            () = ended(&mut answers) => return Ok(()),
        };
        earlier_writes_done().await?;
        let fence = Fence { role: self.service.name().into(), epoch: *term.epoch };
        let mut rivals = self.rivals.subscribe();
        loop {
            let challenge = async { announce.send(Ok(fence.clone())).await.ok().and(answers.next().await) };
            // A lone leader may take its time, or never answer at all.
            let patience_ends = async {
                let _ = rivals.wait_for(|rivals| *rivals > 0).await;
                sleep(ANSWER_TIMEOUT).await;
            };
            tokio::select! {
                answer = challenge => if answer.is_none() { return Ok(()) },
                () = patience_ends => return Err(ApiError::new(Reason::NotLeader, "the leader did not answer in time")),
            }
            self.answered.notify_waiters();
            let rival_waits = async {
                sleep(CHALLENGE_PERIOD).await;
                let _ = rivals.wait_for(|rivals| *rivals > 0).await;
            };
            tokio::select! {
                () = rival_waits => {}
                () = self.roll_call.notified() => {}
                () = ended(&mut answers) => return Ok(()),
            }
        }
    }

    async fn describe(&self, check_leader: bool) -> RoleHolders {
        let mut is_silent = false;
        if check_leader && !self.candidates.borrow().is_empty() {
            let answer = self.answered.notified();
            self.roll_call.notify_one();
            is_silent = timeout(ANSWER_TIMEOUT, answer).await.is_err();
        }
        let candidates = self.candidates.borrow();
        let mut candidates = candidates.values().cloned();
        let leader = candidates.next();
        let leader_silent = is_silent && leader.is_some();
        RoleHolders { role: self.service.name().into(), leader, standbys: candidates.collect(), leader_silent }
    }

    async fn take_seat(&self) -> Term<'_> {
        let rival = Rival::new(&self.rivals);
        let mut epoch = self.seat.lock().await;
        drop(rival);
        *epoch += 1;
        self.current_epoch.store(*epoch, Ordering::SeqCst);
        Term { role: self, epoch }
    }
}

async fn ended(answers: &mut (impl Stream<Item = ()> + Unpin)) {
    while answers.next().await.is_some() {}
}

struct Term<'a> {
    role: &'a Role,
    epoch: MutexGuard<'a, u64>,
}

impl Drop for Term<'_> {
    fn drop(&mut self) {
        self.role.current_epoch.store(NO_LEADER, Ordering::SeqCst);
    }
}

/// Lists a candidate for as long as it stands.
struct Listed<'a>(&'a watch::Sender<BTreeMap<u64, Candidate>>, u64);

impl<'a> Listed<'a> {
    fn new(candidates: &'a watch::Sender<BTreeMap<u64, Candidate>>, candidate: Candidate) -> Self {
        let place = candidates.borrow().last_key_value().map_or(0, |(last, _)| last + 1);
        candidates.send_modify(|all| drop(all.insert(place, candidate)));
        Self(candidates, place)
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|all| drop(all.remove(&self.1)));
    }
}

/// Counts a candidate for as long as it waits.
struct Rival<'a>(&'a watch::Sender<usize>);

impl<'a> Rival<'a> {
    fn new(rivals: &'a watch::Sender<usize>) -> Self {
        rivals.send_modify(|count| *count += 1);
        Self(rivals)
    }
}

impl Drop for Rival<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;

    use super::*;

    struct Process {
        answers: mpsc::Sender<()>,
        announced: mpsc::Receiver<Result<Fence, ApiError>>,
    }

    fn stand(leaders: &Leaders) -> Process {
        let role = leaders.role_for(&Service::Scheduler.identity(), "scheduler").unwrap();
        let ((answers, mut inbox), (announce, announced)) = (mpsc::channel(1), mpsc::channel(1));
        let inbox = stream::poll_fn(move |context| inbox.poll_recv(context));
        tokio::spawn(async move { role.serve(Candidate::default(), inbox, &announce, async || Ok(())).await });
        Process { answers, announced }
    }

    impl Process {
        async fn hear(&mut self) -> Fence {
            self.announced.recv().await.unwrap().unwrap()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_leader_that_answers_keeps_the_role_and_one_that_pauses_is_fenced() {
        let leaders = Leaders::new(7);
        let mut first = stand(&leaders);
        let old = first.hear().await;
        let mut second = stand(&leaders);
        for _ in 0..10 {
            first.answers.send(()).await.unwrap();
            assert_eq!(first.hear().await, old);
        }
        assert!(leaders.check(&old).is_ok() && second.announced.is_empty());

        let new = second.hear().await;
        assert_eq!(leaders.check(&old).unwrap_err().reason, Reason::NotLeader);
        assert!(leaders.check(&new).is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_lone_leader_is_left_in_peace_until_it_leaves() {
        let leaders = Leaders::new(7);
        let mut only = stand(&leaders);
        let fence = only.hear().await;
        only.answers.send(()).await.unwrap();
        assert!(timeout(Duration::from_secs(3600), only.announced.recv()).await.is_err());
        drop(only.answers);
        assert!(only.announced.recv().await.is_none() && leaders.check(&fence).is_err());
    }

    #[test]
    fn a_service_cannot_take_the_role_of_another() {
        let refusal = Leaders::new(1).role_for(&Identity::node("a"), "scheduler").err().unwrap();
        assert_eq!(refusal.reason, Reason::Forbidden);
    }

    #[tokio::test(start_paused = true)]
    async fn a_roll_call_finds_a_silent_leader_and_leaves_it_the_role() {
        let leaders = Leaders::new(7);
        let scheduler = async || leaders.describe(true).await.into_iter().find(|it| it.role == "scheduler").unwrap();
        assert!(scheduler().await.leader.is_none());
        let mut only = stand(&leaders);
        let fence = only.hear().await;
        only.answers.send(()).await.unwrap();
        let answer = async {
            only.hear().await;
            only.answers.send(()).await.unwrap();
        };
        sleep(CHALLENGE_PERIOD).await;
        let (holders, ()) = tokio::join!(scheduler(), answer);
        assert!(holders.leader.is_some() && holders.standbys.is_empty() && !holders.leader_silent);
        assert!(scheduler().await.leader_silent && leaders.check(&fence).is_ok());
    }
}
