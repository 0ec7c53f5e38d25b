//! Clients record a history while stores and etcd members are killed and paused, and the history is then checked.

mod check;
mod check_tests;
mod clients;
mod record;

use std::cell::Cell;

use fastrand::Rng;
use futures_util::future::{join, join_all};
use muster_control::Store;
use muster_testkit::{Etcd, Signal, Stores, eventually, until};

use self::clients::Recorder;
use self::record::{Outcome, Seen};
use crate::support::MUSTER;

/// Each fault lasts until this many more writes are acknowledged.
const WRITES_A_STEP: usize = 25;

async fn progress(recorder: &Recorder) {
    let count = async || recorder.acknowledgements.borrow().len();
    let goal = count().await + WRITES_A_STEP;
    until("more acknowledged writes", count, |count| *count >= goal).await;
}

/// `MUSTER_HISTORY_ROUNDS` makes a longer run.
fn rounds() -> usize {
    std::env::var("MUSTER_HISTORY_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap())
}

/// Each replica gets writers and a reader of its own, and the watchers move between them.
async fn record_and_check(stores: Vec<Store>, faults: impl AsyncFnOnce(&Recorder)) {
    let recorder = Recorder::new(&stores[0]).await;
    let reached = [const { Cell::new(0) }; 3];
    let workers = stores
        .iter()
        .flat_map(|store| [true, true, true, false].map(|writes| recorder.work(store, Rng::new(), writes)));
    let watchers = reached.iter().map(|reached| recorder.watch(&stores, Rng::new(), reached));
    let script = async {
        progress(&recorder).await;
        faults(&recorder).await;
        for store in &stores {
            let listed = eventually("a list from each replica", async || recorder.list(store).await.ok_or(())).await;
            let Outcome::Listed(_, version) = listed else { unreachable!() };
            until("watches that keep up", async || reached.clone(), |all| all.iter().all(|it| it.get() >= version))
                .await;
        }
    };
    tokio::select! {
        () = script => {}
        _ = join(join_all(workers), join_all(watchers)) => unreachable!(),
    }

    let (history, acknowledged) = (recorder.history.take(), recorder.acknowledgements.take());
    let count = |test: fn(&Outcome) -> bool| history.operations.iter().filter(|each| test(&each.outcome)).count();
    let events =
        history.watches.iter().flat_map(|watch| &watch.seen).filter(|it| matches!(it, Seen::Event(..))).count();
    let (refused, unknown) =
        (count(|it| matches!(it, Outcome::Refused(..))), count(|it| matches!(it, Outcome::Unknown(_))));
    println!(
        "{} operations: {} writes acknowledged, {refused} refused, {unknown} unknown. {events} events in {} watches. \
         Longest gap in acknowledged writes: {:.2?}",
        history.operations.len(),
        acknowledged.len(),
        history.watches.len(),
        acknowledged.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap(),
    );
    check::check(&history).unwrap_or_else(|why| panic!("{why}"));
    assert!(refused > 0 && unknown > 0 && events > 0, "the history is too tame to prove anything");
}

#[tokio::test]
async fn the_embedded_store_is_linearizable_as_it_is_killed() {
    let mut stores = Stores::embedded(MUSTER).await;
    record_and_check(vec![stores.client(0)], async |recorder| {
        for _ in 0..6 * rounds() {
            stores.kill(0);
            stores.until_serving(0).await;
            progress(recorder).await;
        }
    })
    .await;
}

/// Each member of each sort takes its turn, so the faults reach whichever writes and whichever leads.
#[tokio::test]
#[ignore = "needs etcd"]
async fn replicas_are_linearizable_as_stores_and_etcd_members_are_killed_and_paused() {
    let mut etcd = Etcd::start(3, false);
    let mut stores = Stores::replicated(MUSTER, &etcd, 3).await;
    record_and_check((0..3).map(|index| stores.client(index)).collect(), async |recorder| {
        for _ in 0..rounds() {
            for machine in 0..3 {
                stores.signal(machine, Signal::STOP);
                etcd.signal(machine, Signal::STOP);
                progress(recorder).await;
                etcd.signal(machine, Signal::CONT);
                stores.signal(machine, Signal::CONT);
                progress(recorder).await;
            }
            for machine in 0..3 {
                stores.kill(machine);
                etcd.kill(machine);
                progress(recorder).await;
                etcd.revive(machine);
                stores.until_serving(machine).await;
                progress(recorder).await;
            }
        }
    })
    .await;
}
