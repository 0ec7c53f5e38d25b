//! What pods take from the store: ConfigMaps, Secrets, Services, claims and tokens.
//!
//! Each is followed while an unfinished pod needs it, and a change wakes those pods. All but Secrets and tokens are
//! saved, for a start while the store is away. Simulated nodes have none of this.

mod follow;
pub mod need;
mod shelves;
mod stock;
pub mod views;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use muster_control::{Checkpoint, Store, Update};
use muster_objects::ApiError;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, sleep, timeout_at};

use self::follow::Watched;
pub use self::follow::by_name;
use self::need::Need;
use self::shelves::Shelves;
use self::stock::Items;
pub use self::stock::Stock;
use self::views::Item;
use crate::runtime::{Uid, Wakes};
use crate::support::lock;

/// The store allows a caller 2,000, and the watch on the node's pods must always find room.
const MAX_WATCHES: usize = 1500;
/// Changes gather for this long, which keeps the disk out of a pod's start and bounds the rate of writes.
const GATHERING: Duration = Duration::from_millis(250);
const SAVE_RETRY: Duration = Duration::from_secs(10);

pub struct Supplies {
    store: Store,
    wakes: Wakes,
    shelves: Mutex<Shelves>,
    watches: Semaphore,
    arrived: Notify,
    checkpoint: Checkpoint,
    unsaved: Notify,
}

impl Supplies {
    pub async fn open(data_dir: &Path, store: Store, wakes: Wakes) -> Arc<Self> {
        let (checkpoint, mut shelves) = (Checkpoint::new(data_dir.join("supplies.json")), Shelves::default());
        let saved: Vec<(Need, Arc<Items>)> = checkpoint.load().await.unwrap_or_default();
        shelves.saved.extend(saved);
        let supplies = Arc::new(Self {
            store,
            wakes,
            shelves: shelves.into(),
            watches: Semaphore::new(MAX_WATCHES),
            arrived: Notify::new(),
            checkpoint,
            unsaved: Notify::new(),
        });
        tokio::spawn(supplies.clone().keep_saved());
        supplies
    }

    /// Follows all that the pod needs, and gives what is known so far.
    pub fn order(self: &Arc<Self>, uid: &Uid, pod: &Pod) -> Stock {
        loop {
            let stock = lock(&self.shelves).stock(uid);
            let needs = Need::all_of(pod, &stock);
            if needs.iter().eq(stock.0.keys()) {
                return stock;
            }
            self.want(uid, needs);
        }
    }

    /// As [`Self::order`], once the store has told of everything or `patience` has run out.
    pub async fn collect(self: &Arc<Self>, uid: &Uid, pod: &Pod, patience: Duration) -> Stock {
        let deadline = Instant::now() + patience;
        loop {
            let (arrived, stock) = (self.arrived.notified(), self.order(uid, pod));
            if !stock.0.values().any(|holding| holding.is_pending()) || timeout_at(deadline, arrived).await.is_err() {
                return stock;
            }
        }
    }

    pub fn release(self: &Arc<Self>, uid: &Uid) {
        self.want(uid, BTreeSet::new());
    }

    /// The pod's needs that have changed since it last asked.
    pub fn take_news(&self, uid: &Uid) -> Vec<Arc<Need>> {
        lock(&self.shelves).take_news(uid)
    }

    pub async fn save(&self) -> bool {
        let encoded = Checkpoint::encode(&lock(&self.shelves).savable());
        self.checkpoint.save(encoded).await
    }

    fn want(self: &Arc<Self>, uid: &Uid, needs: BTreeSet<Need>) {
        if lock(&self.shelves).want(uid, needs, |need| tokio::spawn(self.clone().follow(need)).abort_handle()) {
            self.unsaved.notify_one();
        }
    }

    async fn follow(self: Arc<Self>, need: Arc<Need>) {
        let tell = |update| self.take_in(&need, update);
        if let Need::Token(order) = &*need {
            return follow::renew_token(&self.store, order, tell).await;
        }
        if self.watches.available_permits() == 0 {
            let why = format_args!("the pods of this node already use {MAX_WATCHES} objects, which is the most");
            tell(Update::Interrupted(ApiError::bad_request(why)));
        }
        if let (Ok(_turn), Some(watched)) = (self.watches.acquire().await, Watched::of(&need)) {
            watched.follow(&self.store, tell).await;
        }
    }

    fn take_in(&self, need: &Arc<Need>, update: Update<Item>) {
        let mut shelves = lock(&self.shelves);
        if let Some(pods) = shelves.take_in(need, update) {
            // The store is back, so what no pod has asked for by now can be had from there.
            shelves.saved.clear();
            pods.into_iter().for_each(|uid| self.wakes.pod(uid));
            if !need.is_secret() {
                self.unsaved.notify_one();
            }
        }
        self.arrived.notify_waiters();
    }

    async fn keep_saved(self: Arc<Self>) {
        loop {
            self.unsaved.notified().await;
            sleep(GATHERING).await;
            while !self.save().await {
                sleep(SAVE_RETRY).await;
            }
        }
    }
}
