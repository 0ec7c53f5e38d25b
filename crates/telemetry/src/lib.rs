//! Logs, traces and metrics, set up from the standard `OTEL_*` variables.
//!
//! Exports run on threads of their own, behind bounded queues, so a slow or absent collector holds up no service.
//! Without a collector to export to, no span is made and no thread is started.

mod background;
pub mod metrics;
pub mod recent;
mod scrape;
mod settings;
pub mod trace;

use std::time::Duration;

use anyhow::{Context, Result};
use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{MetricExporter, SpanExporter};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
#[doc(hidden)]
pub use tracing;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::background::Background;
use crate::settings::Settings;
pub use crate::settings::{PROMETHEUS_PORT_VARIABLE, prometheus_port};

/// How long a stopping process waits for its last spans to be taken.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Logging {
    /// How much services log: error, warn, info, debug or trace
    #[arg(long = "log-level", global = true, default_value = "info", value_name = "LEVEL")]
    level: LevelFilter,
    /// How services write their logs
    #[arg(long = "log-format", global = true, value_enum, default_value = "text")]
    format: LogFormat,
}

impl Logging {
    pub fn as_json(self) -> Self {
        Self { format: LogFormat::Json, ..self }
    }

    /// The flags that give a child the same settings.
    pub fn flags(self) -> [String; 2] {
        let format = if self.format == LogFormat::Json { "json" } else { "text" };
        [format!("--log-level={}", self.level), format!("--log-format={format}")]
    }
}

/// Flushes the last spans when dropped.
pub struct Telemetry(Option<SdkTracerProvider>);

/// Sends Muster's own log lines at `level` and above, and its libraries' warnings, to standard error, and starts the
/// exports that the environment asks for. Without a `service` it only checks those settings. Call it once, outside
/// any runtime.
pub fn start(service: Option<&str>, Logging { level, format }: Logging) -> Result<Telemetry> {
    let settings = Some(Settings::from_environment()?).filter(|_| service.is_some()).unwrap_or_default();
    let background = settings.needs_thread().then(Background::start).transpose()?;
    // The gRPC exporter and the listener below register with the runtime in which they are made.
    let _entered = background.as_ref().map(Background::enter);
    let resource = resource(service.unwrap_or_default(), &settings);

    let mut meters = SdkMeterProvider::builder().with_resource(resource.clone()).with_reader(scrape::reader()?);
    let mut tracers = None;
    if let Some(background) = &background {
        if settings.exports_metrics {
            let exporter = MetricExporter::builder().build().context("cannot set up the export of metrics")?;
            meters = meters.with_periodic_exporter(background.host(exporter));
        }
        if settings.exports_traces {
            let exporter = SpanExporter::builder().build().context("cannot set up the export of traces")?;
            tracers = Some(
                SdkTracerProvider::builder()
                    .with_resource(resource)
                    .with_batch_exporter(background.host(exporter))
                    .build(),
            );
            trace::enable();
        }
        if let Some(address) = settings.prometheus {
            scrape::serve(&address)?;
        }
    }
    opentelemetry::global::set_meter_provider(meters.build());
    metrics::observe_process();

    // Spans are let through at any level, since they carry the trace id into the log lines inside them.
    let spans = Targets::new().with_target(trace::TARGET, LevelFilter::INFO);
    let lines = spans.clone().with_default(level.min(LevelFilter::WARN)).with_target("muster", level);
    let log = tracing_subscriber::fmt::layer().with_writer(|| recent::Output).log_internal_errors(false);
    let log = if format == LogFormat::Json {
        log.json().flatten_event(true).with_span_list(false).boxed()
    } else {
        log.boxed()
    };
    let export = tracers.as_ref().map(|tracers| {
        let layer = tracing_opentelemetry::layer().with_tracer(tracers.tracer("muster"));
        layer
            .with_threads(false)
            .with_location(false)
            .with_target(false)
            .with_filter(spans.with_target("muster", LevelFilter::WARN))
    });
    tracing_subscriber::registry().with(log.with_filter(lines)).with(export).try_init()?;
    Ok(Telemetry(tracers))
}

fn resource(service: &str, settings: &Settings) -> Resource {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let resource = Resource::builder().with_attributes([
        KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
        KeyValue::new("service.instance.id", format!("{host}/{}", std::process::id())),
    ]);
    if settings.names_service {
        resource.build()
    } else {
        resource.with_service_name(format!("muster-{service}")).build()
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        if let Some(tracers) = &self.0 {
            let _ = tracers.shutdown_with_timeout(FLUSH_TIMEOUT);
        }
    }
}
