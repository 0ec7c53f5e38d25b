//! Relays a store watch as Kubernetes watch events, one to a line.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use muster_control::Watch;
use muster_objects::{ApiError, Cause, Reason};
use muster_proto::v1::{WatchEventType, WatchRequest, WatchResponse};
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use crate::api::Call;
use crate::body::JSON;
use crate::list::{self, Freshness, OPTIONS};
use crate::query::{Query, invalid};
use crate::render::Renderer;
use crate::reply::{self, Response, Sink};
use crate::share::{Pool, Share};

const MAX_FOR_ONE_USER: usize = 2000;
/// Half of the streams of the connection to the store, so that other requests always find one.
const MAX_FOR_ALL: usize = 10_000;
/// Every watch ends in time, which frees those of vanished clients. Without `timeoutSeconds` the time is spread, as
/// kube-apiserver spreads it, so that clients do not all come back at once.
const DEFAULT_SECONDS: std::ops::Range<u64> = 1800..3600;
const MAX_SECONDS: u64 = 7 * 24 * 3600;
/// Often enough to keep a quiet client's version inside the store's history, and rare enough to cost it nothing.
const BOOKMARK_SPACING: Duration = Duration::from_secs(5);

#[derive(Debug)]
struct Options {
    version: u64,
    send_initial: bool,
    /// Whether a bookmark closes the initial events.
    mark_initial_end: bool,
    bookmarks: bool,
    duration: Duration,
}

impl Options {
    fn of(query: &Query) -> Result<Self, ApiError> {
        let version = query.number("resourceVersion")?.unwrap_or(0);
        let (asked, bookmarks) = (query.boolean("sendInitialEvents"), query.flag("allowWatchBookmarks"));
        if query.get("resourceVersionMatch") != asked.map(|_| "NotOlderThan") {
            let why = "a watch takes it only as NotOlderThan, and always together with sendInitialEvents";
            return Err(invalid(OPTIONS, Cause::forbidden("resourceVersionMatch", why)));
        }
        let seconds = query.number::<u64>("timeoutSeconds")?.filter(|seconds| *seconds > 0);
        Ok(Self {
            version,
            send_initial: asked.unwrap_or(version == 0),
            mark_initial_end: asked == Some(true) && bookmarks,
            bookmarks,
            duration: Duration::from_secs(seconds.unwrap_or_else(|| fastrand::u64(DEFAULT_SECONDS)).min(MAX_SECONDS)),
        })
    }
}

pub fn budget() -> Pool {
    Pool::new("watches open", MAX_FOR_ONE_USER, MAX_FOR_ALL)
}

pub async fn watch(call: Call<'_>, mut share: Share) -> Result<Response, ApiError> {
    let options = Options::of(&call.query)?;
    share.grow(1)?;
    let collection = Some(call.address.collection(&call.query)?);
    let request = WatchRequest { collection, after_version: options.version, send_initial: options.send_initial };
    let responses = match call.store.watch(request).await {
        // Clients look for this one in the stream.
        Err(error) if error.reason == Reason::Expired => stream::iter([Err(error)]).boxed(),
        opened => opened?,
    };
    let relay = Relay::new(call.renderer, options);
    Ok(reply::streamed(JSON, async move |sink| {
        let _until_it_ends = share;
        relay.run(responses, sink).await
    }))
}

struct Relay {
    renderer: Renderer,
    options: Options,
    /// Whether initial events are still to come. Until then the client has no version to resume from.
    is_initial: bool,
    /// Every change up to this version has been sent.
    reached: u64,
    /// The last version that the client has been shown.
    shown: u64,
    next_bookmark: Instant,
}

impl Relay {
    fn new(renderer: Renderer, options: Options) -> Self {
        let (is_initial, shown) = (options.send_initial, options.version);
        Self { renderer, options, is_initial, reached: 0, shown, next_bookmark: Instant::now() + BOOKMARK_SPACING }
    }

    async fn run(mut self, mut responses: Watch, sink: Sink) -> Result<(), ApiError> {
        let mut time_is_up = std::pin::pin!(sleep_until(Instant::now() + self.options.duration));
        let mut lines = Vec::new();
        let error = loop {
            let response = tokio::select! {
                () = &mut time_is_up, if !self.is_initial => break None,
                response = list::next(&mut responses, self.is_initial) => response,
            };
            match response.and_then(|response| self.translate(response, &mut lines)) {
                Ok(()) => sink.send(std::mem::take(&mut lines)).await?,
                Err(error) => break Some(error),
            }
        };
        self.finish(error, &mut lines);
        sink.send(lines).await
    }

    fn translate(&mut self, response: WatchResponse, lines: &mut Vec<u8>) -> Result<(), ApiError> {
        if self.is_initial {
            Freshness::AtLeast(self.options.version).check(response.resource_version)?;
        }
        for event in &response.events {
            let (kind, object) = match (event.r#type(), &event.object) {
                (WatchEventType::Added, Some(object)) => ("ADDED", object),
                (WatchEventType::Modified, Some(object)) => ("MODIFIED", object),
                (WatchEventType::Deleted, Some(object)) => ("DELETED", object),
                _ => return Err(ApiError::internal("the store sent an incomplete event")),
            };
            write_event(lines, kind, &self.renderer.object(object)?);
            self.shown = object.resource_version;
        }
        self.reached = response.resource_version;
        if self.is_initial {
            self.is_initial = response.initial_incomplete;
            if !self.is_initial && self.options.mark_initial_end {
                self.write_bookmark(lines, true);
            }
        } else if Instant::now() >= self.next_bookmark {
            self.report_progress(lines);
        }
        Ok(())
    }

    /// A stream that just ends tells the client to resume, and a 410 tells it to start afresh.
    fn finish(&mut self, error: Option<ApiError>, lines: &mut Vec<u8>) {
        let error = match error {
            // Clients act on causes, such as a version that is too large, even where the reason is a time-out.
            Some(error) if !error.is_transient() || !error.causes.is_empty() => error,
            Some(error) if self.is_initial => {
                ApiError::new(Reason::Expired, format_args!("the initial events were cut short: {error}"))
            }
            _ => return self.report_progress(lines),
        };
        write_event(lines, "ERROR", reply::status(&error).to_string().as_bytes());
    }

    fn report_progress(&mut self, lines: &mut Vec<u8>) {
        if self.options.bookmarks && self.reached > self.shown {
            self.write_bookmark(lines, false);
        }
    }

    fn write_bookmark(&mut self, lines: &mut Vec<u8>, ends_initial: bool) {
        let mut metadata = json!({"resourceVersion": self.reached.to_string()});
        if ends_initial {
            metadata["annotations"] = json!({"k8s.io/initial-events-end": "true"});
        }
        write_event(lines, "BOOKMARK", self.renderer.bookmark(metadata).to_string().as_bytes());
        (self.shown, self.next_bookmark) = (self.reached, Instant::now() + BOOKMARK_SPACING);
    }
}

fn write_event(lines: &mut Vec<u8>, kind: &str, object: &[u8]) {
    for part in [br#"{"type":""#, kind.as_bytes(), br#"","object":"#, object, b"}\n"] {
        lines.extend_from_slice(part);
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;
    use muster_proto::v1::WatchEvent;
    use serde_json::Value;

    use super::*;
    use crate::negotiate::Form;
    use crate::render::tests::{namespace, renderer};

    const STREAMED_LIST: &str = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";

    fn options(query: &str) -> Result<Options, ApiError> {
        Options::of(&Query::parse(Some(query)))
    }

    fn added(versions: &[u64], resource_version: u64, initial_incomplete: bool) -> Result<WatchResponse, ApiError> {
        let event = |version: &u64| WatchEvent {
            traceparent: String::new(),
            r#type: WatchEventType::Added.into(),
            object: Some(namespace("a", *version)),
            ..WatchEvent::default()
        };
        Ok(WatchResponse { events: versions.iter().map(event).collect(), resource_version, initial_incomplete })
    }

    /// What a client sees of a store that says this and then falls silent.
    async fn seen(query: &str, responses: Vec<Result<WatchResponse, ApiError>>) -> Vec<String> {
        let relay = Relay::new(renderer(Form::Object), options(query).unwrap());
        let responses = stream::iter(responses).chain(stream::pending()).boxed();
        let body = reply::streamed(JSON, async move |sink| relay.run(responses, sink).await).into_body();
        let text = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
        let summary = |line| {
            let event: Value = serde_json::from_str(line).unwrap();
            let metadata = &event["object"]["metadata"];
            let ends_initial = &metadata["annotations"]["k8s.io/initial-events-end"];
            let facts = [&event["type"], &metadata["resourceVersion"], ends_initial, &event["object"]["reason"]];
            facts.into_iter().filter_map(Value::as_str).collect::<Vec<_>>().join(" ")
        };
        text.lines().map(summary).collect()
    }

    #[test]
    fn a_watch_starts_with_what_exists_unless_it_resumes_or_declines() {
        let declined = "sendInitialEvents=false&resourceVersionMatch=NotOlderThan";
        let forced = format!("{STREAMED_LIST}&resourceVersion=7");
        let cases =
            [("", true), ("resourceVersion=0", true), ("resourceVersion=7", false), (declined, false), (&forced, true)];
        for (query, send_initial) in cases {
            assert_eq!(options(query).unwrap().send_initial, send_initial, "{query}");
        }
        assert_eq!(options("sendInitialEvents=true").unwrap_err().reason, Reason::Invalid);
    }

    #[tokio::test(start_paused = true)]
    async fn a_bookmark_closes_the_initial_events() {
        let responses = vec![added(&[3], 5, true), added(&[2], 5, false), added(&[6], 6, false)];
        assert_eq!(seen(STREAMED_LIST, responses).await, ["ADDED 3", "ADDED 2", "BOOKMARK 5 true", "ADDED 6"]);
        assert_eq!(seen(STREAMED_LIST, vec![added(&[], 5, false)]).await, ["BOOKMARK 5 true"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_that_times_out_ends_in_a_bookmark_only_if_asked() {
        let responses = || vec![added(&[2], 2, false), added(&[], 9, false)];
        let longest = format!("resourceVersion=1&timeoutSeconds={}", u64::MAX);
        assert_eq!(seen(&longest, responses()).await, ["ADDED 2"]);
        assert_eq!(seen("resourceVersion=1&allowWatchBookmarks=true", responses()).await, ["ADDED 2", "BOOKMARK 9"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_broken_watch_asks_for_a_fresh_start_only_if_it_cannot_be_resumed() {
        let broken = || Err(ApiError::unavailable("gone"));
        assert_eq!(seen("", vec![added(&[2], 5, false), broken()]).await, ["ADDED 2"]);
        assert_eq!(seen("", vec![added(&[2], 5, true), broken()]).await, ["ADDED 2", "ERROR Expired"]);
        assert_eq!(seen("", vec![added(&[2], 5, true)]).await, ["ADDED 2", "ERROR Expired"]);
        assert_eq!(
            seen("resourceVersion=1", vec![Err(ApiError::new(Reason::Expired, "old"))]).await,
            ["ERROR Expired"]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn initial_events_older_than_asked_for_are_not_sent() {
        assert_eq!(
            seen(&format!("{STREAMED_LIST}&resourceVersion=9"), vec![added(&[2], 5, false)]).await,
            ["ERROR Timeout"]
        );
    }
}
