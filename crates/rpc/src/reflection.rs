//! gRPC reflection that takes no memory until someone asks.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use tonic::body::Body;
use tonic::server::NamedService;
use tonic_reflection::server::Builder;
use tower::{Service, ServiceExt};

/// Decodes the descriptors anew for each stream, since they are large and inspections are rare.
/// Older clients know only the alpha protocol.
#[derive(Clone)]
pub(crate) struct Reflection<const ALPHA: bool> {
    pub services: Arc<[&'static str]>,
}

impl<const ALPHA: bool> NamedService for Reflection<ALPHA> {
    const NAME: &'static str =
        if ALPHA { "grpc.reflection.v1alpha.ServerReflection" } else { "grpc.reflection.v1.ServerReflection" };
}

impl<const ALPHA: bool> Service<http::Request<Body>> for Reflection<ALPHA> {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let builder = Builder::configure()
            .register_encoded_file_descriptor_set(muster_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
        let builder =
            self.services.iter().chain([&Self::NAME]).fold(builder, |builder, name| builder.with_service_name(*name));
        let reply = if ALPHA {
            builder.build_v1alpha().map(|service| service.oneshot(request).boxed())
        } else {
            builder.build_v1().map(|service| service.oneshot(request).boxed())
        };
        reply.unwrap_or_else(|error| ready(Ok(tonic::Status::internal(error.to_string()).into_http())).boxed())
    }
}
