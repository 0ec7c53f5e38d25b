//! Spans, and the W3C `traceparent` text in which their context travels with calls, writes and watch events.
//! An empty text means no trace.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TraceContextExt;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

pub const HEADER: &str = "traceparent";
#[doc(hidden)]
pub const TARGET: &str = "muster_trace";

static ENABLED: AtomicBool = AtomicBool::new(false);

pub(crate) fn enable() {
    ENABLED.store(true, Ordering::Relaxed);
}

pub fn is_enabled() -> bool {
    ENABLED.load(Ordering::Relaxed)
}

/// `span!(parent, name, field = value, ...)`: a span under the `traceparent` text `parent`, or if that is empty under
/// the current span. While traces are off it is no span, and its arguments are not evaluated.
#[macro_export]
macro_rules! span {
    ($parent:expr, $name:expr $(, $($fields:tt)+)?) => {
        if $crate::trace::is_enabled() {
            let span = $crate::tracing::info_span!(
                target: $crate::trace::TARGET,
                "span",
                otel.name = %$name,
                trace_id = $crate::tracing::field::Empty
                $(, $($fields)+)?
            );
            $crate::trace::placed(span, $parent)
        } else {
            $crate::tracing::Span::none()
        }
    };
}

#[doc(hidden)]
pub fn placed(span: Span, parent: &str) -> Span {
    if !parent.is_empty() {
        let carrier = HashMap::from([(HEADER.to_owned(), parent.to_owned())]);
        // A malformed parent only starts a new trace.
        let _ = span.set_parent(TraceContextPropagator::new().extract(&carrier));
    }
    span.record("trace_id", tracing::field::display(span.context().span().span_context().trace_id()));
    span
}

/// The text that makes another span a child of this one.
pub fn parent_text(span: &Span) -> String {
    if span.is_none() || !is_enabled() {
        return String::new();
    }
    let mut carrier = HashMap::new();
    TraceContextPropagator::new().inject_context(&span.context(), &mut carrier);
    carrier.remove(HEADER).unwrap_or_default()
}

/// As [`parent_text`], of the current span.
pub fn current() -> String {
    if is_enabled() { parent_text(&Span::current()) } else { String::new() }
}
