//! A runtime for the exporters' sockets, apart from the service's own.

use std::time::Duration;

use anyhow::{Context, Result};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::Temporality;
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::trace::{SpanData, SpanExporter};
use tokio::runtime::{Builder, EnterGuard, Handle};

pub struct Background(Handle);

impl Background {
    pub fn start() -> Result<Self> {
        let runtime =
            Builder::new_current_thread().enable_all().build().context("cannot start the telemetry runtime")?;
        let handle = runtime.handle().clone();
        let thread = std::thread::Builder::new().name("telemetry".into());
        thread
            .spawn(move || runtime.block_on(std::future::pending::<()>()))
            .context("cannot start the telemetry thread")?;
        Ok(Self(handle))
    }

    pub fn enter(&self) -> EnterGuard<'_> {
        self.0.enter()
    }

    pub fn host<E>(&self, exporter: E) -> Hosted<E> {
        Hosted { exporter, runtime: self.0.clone() }
    }
}

/// The SDK calls exporters from plain threads, and the OTLP clients need tokio.
#[derive(Debug)]
pub struct Hosted<E> {
    exporter: E,
    runtime: Handle,
}

impl<E: SpanExporter> SpanExporter for Hosted<E> {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.runtime.block_on(async { self.exporter.export(batch).await })
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}

impl<E: PushMetricExporter> PushMetricExporter for Hosted<E> {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        self.runtime.block_on(async { self.exporter.export(metrics).await })
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.exporter.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.exporter.shutdown_with_timeout(timeout)
    }

    fn temporality(&self) -> Temporality {
        self.exporter.temporality()
    }
}
