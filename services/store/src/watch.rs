//! One watch as a gRPC stream.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, Stream, stream};
use muster_objects::ApiError;
use muster_proto::v1::WatchResponse;
use muster_rpc::Identity;
use tokio::sync::Notify;

use crate::state::{Filter, SharedState, Start, WatchId};
use crate::tenure::Tenure;

/// A quiet watch is told this often how far the store has come, so that it can still resume after a break.
const PROGRESS_PERIOD: Duration = Duration::from_secs(30);

const GATHERING: Duration = Duration::from_millis(10);

struct Watch {
    state: SharedState,
    id: WatchId,
    wake: Arc<Notify>,
    is_unhurried: bool,
    /// The version last sent.
    reported: Option<u64>,
    /// A machine can be replaced while it watches.
    tenure: Option<Tenure>,
}

/// Registers the watch now, so that it misses nothing however late the stream is first read.
pub fn open(
    state: &SharedState,
    caller: &Identity,
    filter: Filter,
    start: Start,
) -> Result<impl Stream<Item = Result<WatchResponse, ApiError>> + use<>, ApiError> {
    let (wake, is_unhurried) = (Arc::new(Notify::new()), filter.is_unhurried);
    let id = state.lock().watch(caller.user(), filter, start, wake.clone())?;
    wake.notify_one();
    let watch = Watch { state: state.clone(), id, wake, is_unhurried, reported: None, tenure: Tenure::of(caller) };
    Ok(stream::unfold(Some(watch), async |watch| {
        let mut watch = watch?;
        let response = watch.next().await;
        let goes_on = response.is_ok().then_some(watch);
        Some((response, goes_on))
    }))
}

impl Watch {
    async fn next(&mut self) -> Result<WatchResponse, ApiError> {
        loop {
            // A watch that is behind goes on at once.
            if self.wake.notified().now_or_never().is_none() {
                let _ = tokio::time::timeout(PROGRESS_PERIOD, self.wake.notified()).await;
                if self.is_unhurried {
                    tokio::time::sleep(GATHERING).await;
                }
            }
            let mut state = self.state.lock();
            self.tenure.iter_mut().try_for_each(|tenure| tenure.check(&state))?;
            let response = state.drain(self.id)?;
            let version = Some(response.resource_version);
            if !response.events.is_empty() || self.reported != version {
                self.reported = version;
                return Ok(response);
            }
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.state.lock().unwatch(self.id);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::StreamExt;
    use muster_proto::v1::Collection;
    use muster_testkit::objects::pod;
    use tokio::time::{Instant, sleep};

    use super::*;
    use crate::testing::{Bench, create};

    #[tokio::test(start_paused = true)]
    async fn only_an_unhurried_watch_waits_for_more_events() {
        for (unhurried, expected) in [(false, 1), (true, 2)] {
            let mut bench = Bench::new();
            let mut change = |name| {
                let change = bench.decide(create("pods", &pod(name))).unwrap().change.unwrap();
                bench.write(create("pods", &pod(name))).unwrap();
                change
            };
            let (changes, state) = (["a", "b"].map(&mut change), SharedState::new(Bench::new().state));
            let filter =
                Filter::parse(Some(Collection { unhurried, ..Collection::all("pods") }), &state.lock()).unwrap();
            let mut responses = Box::pin(open(&state, &Identity::administrator(), filter, Start::Now).unwrap());
            responses.next().await.unwrap().unwrap();
            let began = Instant::now();
            let write = async {
                for change in changes {
                    sleep(GATHERING / 4).await;
                    state.lock().apply(change);
                }
            };
            let (response, ()) = tokio::join!(responses.next(), write);
            assert_eq!((response.unwrap().unwrap().events.len(), began.elapsed() > GATHERING), (expected, unhurried));
        }
    }
}
