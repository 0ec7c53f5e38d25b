//! The one place where [`ApiError`] and gRPC statuses meet.

use std::error::Error;

use muster_objects::{ApiError, Cause, Reason};
use muster_proto::v1::{Failure, FailureCause};
use prost::Message;
use prost_types::Any;
use tonic::{Code, Status};

const FAILURE_TYPE: &str = "type.googleapis.com/muster.v1.Failure";

/// `google.rpc.Status`, the envelope in which gRPC tools expect a status's details.
#[derive(Message)]
struct Details {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(string, tag = "2")]
    message: String,
    #[prost(message, repeated, tag = "3")]
    details: Vec<Any>,
}

pub fn to_status(error: ApiError) -> Status {
    let (code, message) = (code_of(error.reason), error.message.clone());
    let failure = Any { type_url: FAILURE_TYPE.into(), value: to_failure(error).encode_to_vec() };
    let details = Details { code: code.into(), message: message.clone(), details: vec![failure] };
    Status::with_details(code, message, details.encode_to_vec().into())
}

/// A status without Muster's details comes from the transport or from tonic itself.
pub fn from_status(status: Status) -> ApiError {
    let details = Details::decode(status.details()).unwrap_or_default().details;
    let failure =
        details.iter().find(|any| any.type_url == FAILURE_TYPE).and_then(|any| Failure::decode(&*any.value).ok());
    if let Some(failure) = failure {
        return from_failure(failure);
    }
    let reason = match status.code() {
        Code::InvalidArgument | Code::FailedPrecondition => Reason::BadRequest,
        Code::NotFound => Reason::NotFound,
        Code::Unauthenticated => Reason::Unauthorized,
        Code::PermissionDenied => Reason::Forbidden,
        Code::Unimplemented => Reason::MethodNotAllowed,
        // What tonic says of a message above its size limit.
        Code::OutOfRange => Reason::RequestEntityTooLarge,
        Code::DeadlineExceeded | Code::Cancelled => Reason::Timeout,
        // A broken connection shows under several codes, and none says whether the call took effect.
        _ => Reason::ServiceUnavailable,
    };
    ApiError::new(reason, root_cause(&status))
}

/// The innermost message, since the layers above it say only "transport error".
pub fn root_cause(status: &Status) -> String {
    let causes = std::iter::successors(status.source(), |cause| (*cause).source());
    causes.last().map_or_else(|| status.message().to_owned(), ToString::to_string)
}

pub fn to_failure(error: ApiError) -> Failure {
    let causes =
        error.causes.into_iter().map(|Cause { reason, field, message }| FailureCause { reason, field, message });
    let ApiError { reason, message, kind, name, .. } = error;
    Failure { reason: reason.as_str().into(), message, kind, name, causes: causes.collect() }
}

pub fn from_failure(failure: Failure) -> ApiError {
    let Failure { reason, message, kind, name, causes } = failure;
    let causes =
        causes.into_iter().map(|FailureCause { reason, field, message }| Cause { reason, field, message }).collect();
    ApiError { reason: Reason::from_name(&reason).unwrap_or(Reason::InternalError), message, kind, name, causes }
}

fn code_of(reason: Reason) -> Code {
    match reason {
        Reason::BadRequest
        | Reason::Invalid
        | Reason::NotAcceptable
        | Reason::UnsupportedMediaType
        | Reason::RequestEntityTooLarge => Code::InvalidArgument,
        Reason::Unauthorized => Code::Unauthenticated,
        Reason::Forbidden => Code::PermissionDenied,
        Reason::NotFound => Code::NotFound,
        Reason::MethodNotAllowed => Code::Unimplemented,
        Reason::AlreadyExists => Code::AlreadyExists,
        Reason::Conflict => Code::Aborted,
        Reason::NotLeader => Code::FailedPrecondition,
        Reason::Expired => Code::OutOfRange,
        Reason::TooManyRequests => Code::ResourceExhausted,
        Reason::InternalError => Code::Internal,
        Reason::ServiceUnavailable => Code::Unavailable,
        Reason::Timeout => Code::DeadlineExceeded,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_crosses_grpc_whole() {
        let error = ApiError::invalid("Pod", "web", vec![Cause::required("spec.containers", "")]);
        let status = to_status(error.clone());
        assert_eq!(status.code(), Code::InvalidArgument);
        assert_eq!(from_status(status), error);
    }

    #[test]
    fn a_broken_connection_is_transient() {
        for code in [Code::Unknown, Code::Internal, Code::Cancelled, Code::Unavailable] {
            assert!(from_status(Status::new(code, "h2 protocol error")).is_transient(), "{code}");
        }
    }
}
