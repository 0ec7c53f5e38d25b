//! Sends one node's writes. Those that wait together travel in one batch.

use muster_control::Store;
use muster_objects::ApiError;
use muster_proto::v1::Write;
use tokio::sync::{mpsc, oneshot};

/// More than the pods of a usual node, each of which has at most one write under way.
const CAPACITY: usize = 256;

type Letter = Box<(Write, oneshot::Sender<Result<u64, ApiError>>)>;

#[derive(Clone)]
pub struct Outbox(mpsc::Sender<Letter>);

impl Outbox {
    pub fn start(store: &Store) -> Self {
        let (sender, letters) = mpsc::channel(CAPACITY);
        tokio::spawn(deliver(store.clone(), letters));
        Self(sender)
    }

    /// Tries a write once, and gives the object's version afterwards.
    pub async fn send(&self, write: Write) -> Result<u64, ApiError> {
        let (reply, outcome) = oneshot::channel();
        // If it cannot be queued, `reply` is dropped with it.
        let _ = self.0.send(Box::new((write, reply))).await;
        outcome.await.unwrap_or_else(|_| Err(ApiError::unavailable("the kubelet is stopping")))
    }
}

async fn deliver(store: Store, mut letters: mpsc::Receiver<Letter>) {
    loop {
        let mut batch = Vec::new();
        if letters.recv_many(&mut batch, CAPACITY).await == 0 {
            return;
        }
        let (writes, replies): (Vec<_>, Vec<_>) =
            batch.into_iter().map(|letter| *letter).filter(|(_, reply)| !reply.is_closed()).unzip();
        for (reply, outcome) in replies.into_iter().zip(Box::pin(store.try_writes(&writes)).await) {
            // Its pod may have been removed meanwhile.
            let _ = reply.send(outcome.result);
        }
    }
}
