//! Which of etcd's members to call.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use muster_foreign_proto::etcd::etcdserverpb::kv_client::KvClient;
use muster_foreign_proto::etcd::etcdserverpb::{RangeRequest, RangeResponse};
use muster_rpc::status::root_cause;
use tokio::time::{Instant, sleep_until, timeout};
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

use super::EtcdFlags;

/// Three of etcd's election time-outs.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(3);
/// The head start that each member has on the next in a race.
const STAGGER: Duration = Duration::from_millis(200);
const MAX_PAGE_BYTES: usize = 16 * 1024 * 1024;

type Pairs = Vec<(Bytes, Bytes)>;

pub struct Members {
    /// Never empty.
    channels: Vec<Channel>,
    urls: String,
    in_use: AtomicUsize,
}

impl Members {
    pub fn new(flags: &EtcdFlags) -> anyhow::Result<Self> {
        let channels: Vec<_> = flags.etcd.iter().map(|url| flags.channel(url)).collect::<anyhow::Result<_>>()?;
        anyhow::ensure!(!channels.is_empty(), "--etcd names no URL");
        let mut urls: Vec<_> = flags.etcd.iter().map(|url| url.to_string().trim_end_matches('/').to_owned()).collect();
        urls.sort();
        Ok(Self { channels, urls: urls.join(","), in_use: AtomicUsize::new(0) })
    }

    pub fn urls(&self) -> &str {
        &self.urls
    }

    pub fn all(&self) -> &[Channel] {
        &self.channels
    }

    pub fn in_use(&self) -> Channel {
        self.channels[self.in_use.load(Ordering::Relaxed)].clone()
    }

    /// Makes one call to the member in use, and moves on to the next member if it fails.
    pub async fn call<T>(
        &self,
        limit: Duration,
        call: impl AsyncFnOnce(KvClient<Channel>) -> Result<Response<T>, Status>,
    ) -> Result<T, Status> {
        let index = self.in_use.load(Ordering::Relaxed);
        let answer = timeout(limit, call(self.client(index))).await.unwrap_or_else(|_| Err(late(limit)));
        answer.map(Response::into_inner).map_err(|status| {
            let next = (index + 1) % self.channels.len();
            let _ = self.in_use.compare_exchange(index, next, Ordering::Relaxed, Ordering::Relaxed);
            plain(&status)
        })
    }

    /// Reads are safe to repeat, so each member gets a try.
    pub async fn read(&self, request: &RangeRequest) -> Result<Pairs, Status> {
        let mut tries_left = self.channels.len();
        loop {
            tries_left -= 1;
            match self.call(CALL_TIMEOUT, async |mut client| client.range(request.clone()).await).await {
                Ok(found) => return Ok(pairs(found)),
                Err(status) if tries_left == 0 || status.code() == Code::OutOfRange => return Err(status),
                Err(_) => {}
            }
        }
    }

    /// A small read, which asks member after member without waiting for any. The first to answer is used from then on.
    pub async fn race(&self, request: &RangeRequest) -> Result<Pairs, Status> {
        let (count, give_up) = (self.channels.len(), Instant::now() + CALL_TIMEOUT);
        let (mut racing, mut failed) = (FuturesUnordered::new(), HashSet::new());
        let (mut index, mut next_start) = (self.in_use.load(Ordering::Relaxed), Instant::now());
        while Instant::now() < give_up {
            if Instant::now() >= next_start {
                let (mut client, request) = (self.client(index), request.clone());
                racing.push(async move { (index, client.range(request).await) });
                (index, next_start) = ((index + 1) % count, Instant::now() + STAGGER);
            }
            tokio::select! {
                biased;
                Some((member, answer)) = racing.next() => match answer {
                    Ok(found) => {
                        self.in_use.store(member, Ordering::Relaxed);
                        return Ok(pairs(found.into_inner()));
                    }
                    Err(status) if status.message().contains("leader changed") => next_start = Instant::now(),
                    Err(status) => {
                        if failed.insert(member) {
                            next_start = Instant::now();
                        }
                        if failed.len() == count {
                            return Err(plain(&status));
                        }
                    }
                },
                () = sleep_until(next_start) => {}
            }
        }
        Err(late(CALL_TIMEOUT))
    }

    fn client(&self, index: usize) -> KvClient<Channel> {
        KvClient::new(self.channels[index].clone()).max_decoding_message_size(MAX_PAGE_BYTES)
    }
}

fn pairs(found: RangeResponse) -> Pairs {
    found.kvs.into_iter().map(|pair| (pair.key, pair.value)).collect()
}

fn plain(status: &Status) -> Status {
    Status::new(status.code(), root_cause(status))
}

fn late(limit: Duration) -> Status {
    Status::deadline_exceeded(format!("no answer within {limit:?}"))
}
