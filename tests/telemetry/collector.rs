//! An OTLP collector on loopback, for both protocols, that keeps what it gets.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{TraceService, TraceServiceServer};
use opentelemetry_proto::tonic::collector::trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse};
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;
use tokio::net::TcpListener;
use tonic::transport::server::TcpIncoming;

#[derive(Clone, Debug)]
pub struct Span {
    pub service: String,
    pub name: String,
    pub trace: String,
    pub id: String,
    pub parent: String,
}

#[derive(Clone, Default)]
pub struct Collector {
    pub spans: Arc<Mutex<Vec<Span>>>,
    /// Service and metric.
    pub metrics: Arc<Mutex<BTreeSet<(String, String)>>>,
}

impl Collector {
    pub async fn serve_http(&self) -> SocketAddr {
        let (listener, collector) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), self.clone());
        let address = listener.local_addr().unwrap();
        let service = hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| {
            let collector = collector.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect().await.unwrap_or_default().to_bytes();
                match head.uri.path() {
                    "/v1/traces" => collector.take_spans(Message::decode(body).unwrap()),
                    _ => collector.take_metrics(Message::decode(body).unwrap()),
                }
                Ok::<_, Infallible>(http::Response::new(String::new()))
            }
        });
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service.clone()),
                );
            }
        });
        address
    }

    /// For traces alone.
    pub fn serve_grpc(&self) -> SocketAddr {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = incoming.local_addr().unwrap();
        tokio::spawn(
            tonic::transport::Server::builder().serve_with_incoming(TraceServiceServer::new(self.clone()), incoming),
        );
        address
    }

    fn take_spans(&self, request: ExportTraceServiceRequest) {
        let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        for batch in request.resource_spans {
            let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans).map(|span| Span {
                service: service_of(&batch.resource),
                trace: hex(&span.trace_id),
                id: hex(&span.span_id),
                parent: hex(&span.parent_span_id),
                name: span.name,
            });
            self.spans.lock().unwrap().extend(spans);
        }
    }

    fn take_metrics(&self, request: ExportMetricsServiceRequest) {
        for batch in request.resource_metrics {
            let metrics = batch.scope_metrics.into_iter().flat_map(|scope| scope.metrics);
            self.metrics.lock().unwrap().extend(metrics.map(|metric| (service_of(&batch.resource), metric.name)));
        }
    }
}

fn service_of(resource: &Option<Resource>) -> String {
    let name = resource.as_ref().unwrap().attributes.iter().find(|each| each.key == "service.name").unwrap();
    let Some(Value::StringValue(name)) = name.value.clone().unwrap().value else { panic!("{name:?}") };
    name
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: tonic::Request<ExportTraceServiceRequest>,
    ) -> tonic::Result<tonic::Response<ExportTraceServiceResponse>> {
        self.take_spans(request.into_inner());
        Ok(ExportTraceServiceResponse::default().into())
    }
}
