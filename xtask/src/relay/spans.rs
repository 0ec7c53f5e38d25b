//! OTLP's spans as Zipkin's. The messages name only the fields that are kept: a span's links and events are not.

use anyhow::{Context, Result};
use prost::Message;
use serde_json::{Map, Value, json};

const STATUS_ERROR: i32 = 2;

#[derive(Message)]
struct Export {
    #[prost(message, repeated, tag = "1")]
    sources: Vec<Source>,
}

#[derive(Message)]
struct Source {
    #[prost(message, required, tag = "1")]
    resource: Resource,
    #[prost(message, repeated, tag = "2")]
    scopes: Vec<Scope>,
}

#[derive(Message)]
struct Resource {
    #[prost(message, repeated, tag = "1")]
    attributes: Vec<Attribute>,
}

#[derive(Message)]
struct Scope {
    #[prost(message, repeated, tag = "2")]
    spans: Vec<Span>,
}

#[derive(Message)]
struct Span {
    #[prost(bytes, tag = "1")]
    trace: Vec<u8>,
    #[prost(bytes, tag = "2")]
    id: Vec<u8>,
    #[prost(bytes, tag = "4")]
    parent: Vec<u8>,
    #[prost(string, tag = "5")]
    name: String,
    #[prost(fixed64, tag = "7")]
    start_nanos: u64,
    #[prost(fixed64, tag = "8")]
    end_nanos: u64,
    #[prost(message, repeated, tag = "9")]
    attributes: Vec<Attribute>,
    #[prost(message, required, tag = "15")]
    status: Status,
}

#[derive(Message)]
struct Status {
    #[prost(int32, tag = "3")]
    code: i32,
}

#[derive(Message)]
struct Attribute {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, required, tag = "2")]
    value: Scalar,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, optional, tag = "1")]
    text: Option<String>,
    #[prost(bool, optional, tag = "2")]
    flag: Option<bool>,
    #[prost(int64, optional, tag = "3")]
    number: Option<i64>,
}

impl Attribute {
    fn tag(&self) -> Option<(String, Value)> {
        let Scalar { text, flag, number } = &self.value;
        let text = text.clone().or(flag.map(|flag| flag.to_string())).or(number.map(|number| number.to_string()));
        Some((self.key.clone(), text?.into()))
    }
}

pub fn to_zipkin(export: &[u8]) -> Result<Value> {
    let export = Export::decode(export).context("the request is not OTLP in protobuf")?;
    let spans = export.sources.iter().flat_map(|source| {
        source.scopes.iter().flat_map(|scope| &scope.spans).map(|span| convert(span, &source.resource))
    });
    Ok(spans.collect())
}

fn convert(span: &Span, resource: &Resource) -> Value {
    let hex = |id: &[u8]| id.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let mut tags: Map<_, _> = resource.attributes.iter().chain(&span.attributes).filter_map(Attribute::tag).collect();
    let service = tags.remove("service.name");
    tags.extend((span.status.code == STATUS_ERROR).then(|| ("error".into(), "true".into())));
    json!({
        "traceId": hex(&span.trace),
        "id": hex(&span.id),
        "parentId": Some(hex(&span.parent)).filter(|parent| !parent.is_empty()),
        "name": span.name,
        "timestamp": span.start_nanos / 1000,
        "duration": (span.end_nanos.saturating_sub(span.start_nanos) / 1000).max(1),
        "localEndpoint": {"serviceName": service},
        "tags": tags,
    })
}
