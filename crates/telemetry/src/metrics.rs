//! Every metric that Muster records. Attributes come from small fixed sets, never from users' text.

use std::sync::LazyLock;
use std::time::Duration;

use opentelemetry::metrics::{Counter, Histogram, Meter};
use opentelemetry::{KeyValue, global};

pub use crate::scrape::{PATH, page};

/// From a write to memory up to a call's deadline.
const SECONDS: [f64; 11] = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0, 30.0];

fn meter() -> Meter {
    global::meter("muster")
}

fn durations(name: &'static str, description: &'static str) -> Histogram<f64> {
    meter().f64_histogram(name).with_unit("s").with_description(description).with_boundaries(SECONDS.into()).build()
}

fn counter(name: &'static str, description: &'static str) -> Counter<u64> {
    meter().u64_counter(name).with_description(description).build()
}

pub fn grpc_call(method: String, code: String, took: Duration) {
    static CALLS: LazyLock<Histogram<f64>> =
        LazyLock::new(|| durations("rpc.server.call.duration", "Time to answer a gRPC call, or to open its stream"));
    CALLS.record(
        took.as_secs_f64(),
        &[KeyValue::new("rpc.method", method), KeyValue::new("rpc.response.status_code", code)],
    );
}

pub fn http_request(method: &'static str, status: u16, took: Duration) {
    static REQUESTS: LazyLock<Histogram<f64>> =
        LazyLock::new(|| durations("http.server.request.duration", "Time to the head of a Kubernetes API reply"));
    let attributes =
        [KeyValue::new("http.request.method", method), KeyValue::new("http.response.status_code", i64::from(status))];
    REQUESTS.record(took.as_secs_f64(), &attributes);
}

pub fn commit(changes: usize, took: Duration) {
    static COMMITS: LazyLock<Histogram<f64>> =
        LazyLock::new(|| durations("muster.store.commit.duration", "Time to make a batch of changes durable"));
    static CHANGES: LazyLock<Counter<u64>> = LazyLock::new(|| counter("muster.store.changes", "Changes made durable"));
    COMMITS.record(took.as_secs_f64(), &[]);
    CHANGES.add(changes as u64, &[]);
}

pub fn controller_writes(accepted: usize, refused: usize) {
    static WRITES: LazyLock<Counter<u64>> =
        LazyLock::new(|| counter("muster.controller.writes", "Writes that plans made"));
    for (outcome, count) in [("accepted", accepted), ("refused", refused)] {
        WRITES.add(count as u64, &[KeyValue::new("outcome", outcome)]);
    }
}

/// These are read only when someone collects them.
pub(crate) fn observe_process() {
    let meter = meter();
    let memory = meter.u64_observable_gauge("process.memory.usage").with_unit("By").with_description("Resident memory");
    memory
        .with_callback(|gauge| {
            stat([24]).into_iter().for_each(|pages| gauge.observe(pages * rustix::param::page_size() as u64, &[]))
        })
        .build();
    let cpu = meter.f64_observable_counter("process.cpu.time").with_unit("s").with_description("User and system time");
    let seconds = |ticks: u64| ticks as f64 / rustix::param::clock_ticks_per_second() as f64;
    cpu.with_callback(move |counter| stat([14, 15]).into_iter().for_each(|ticks| counter.observe(seconds(ticks), &[])))
        .build();
}

/// The sum of some fields of `/proc/self/stat`, numbered as in proc(5).
fn stat<const N: usize>(fields: [usize; N]) -> Option<u64> {
    let text = std::fs::read_to_string("/proc/self/stat").ok()?;
    let (_, from_third) = text.rsplit_once(") ")?;
    fields.iter().map(|field| from_third.split(' ').nth(field - 3)?.parse::<u64>().ok()).sum()
}
