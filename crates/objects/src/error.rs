//! The one error that crosses service boundaries. It has the shape of a Kubernetes `Status`.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// Declares each reason beside its HTTP code, so that the two cannot drift apart.
macro_rules! reasons {
    ($($(#[$doc:meta])* $name:ident = $code:literal,)*) => {
        /// Why a request failed, in Kubernetes' words.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason { $($(#[$doc])* $name,)* }

        impl Reason {
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$name => stringify!($name),)* }
            }

            pub fn http_code(self) -> u16 {
                match self { $(Self::$name => $code,)* }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                match name { $(stringify!($name) => Some(Self::$name),)* _ => None }
            }
        }
    };
}

reasons! {
    BadRequest = 400,
    Unauthorized = 401,
    Forbidden = 403,
    NotFound = 404,
    MethodNotAllowed = 405,
    NotAcceptable = 406,
    AlreadyExists = 409,
    Conflict = 409,
    /// The write carried the fence of a leader whose term has ended.
    NotLeader = 409,
    /// The store's history no longer reaches back to the version asked for.
    Expired = 410,
    RequestEntityTooLarge = 413,
    UnsupportedMediaType = 415,
    Invalid = 422,
    TooManyRequests = 429,
    InternalError = 500,
    ServiceUnavailable = 503,
    Timeout = 504,
}

/// Enough to mend a manifest. More would outgrow the gRPC trailer that carries the error.
const MAX_CAUSES: usize = 12;
const MAX_MESSAGE_BYTES: usize = 2048;
const MAX_DETAIL_BYTES: usize = 400;

/// A refused or failed request.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub reason: Reason,
    pub message: String,
    /// The kind or resource of the object concerned, or empty.
    pub kind: String,
    /// The name of the object concerned, or empty.
    pub name: String,
    pub causes: Vec<Cause>,
}

impl ApiError {
    pub fn new(reason: Reason, message: impl Display) -> Self {
        let message = shortened(message.to_string(), MAX_MESSAGE_BYTES);
        Self { reason, message, kind: String::new(), name: String::new(), causes: Vec::new() }
    }

    /// Names the object that the error is about.
    pub fn about(self, kind: &str, name: &str) -> Self {
        Self { kind: shortened(kind.into(), MAX_DETAIL_BYTES), name: shortened(name.into(), MAX_DETAIL_BYTES), ..self }
    }

    pub fn bad_request(message: impl Display) -> Self {
        Self::new(Reason::BadRequest, message)
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(Reason::InternalError, message)
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(Reason::ServiceUnavailable, message)
    }

    pub fn not_found(resource: &str, name: &str) -> Self {
        Self::new(Reason::NotFound, format_args!("{resource} {name:?} not found")).about(resource, name)
    }

    pub fn already_exists(resource: &str, name: &str) -> Self {
        Self::new(Reason::AlreadyExists, format_args!("{resource} {name:?} already exists")).about(resource, name)
    }

    pub fn conflict(resource: &str, name: &str, why: impl Display) -> Self {
        let message = format!("Operation cannot be fulfilled on {resource} {name:?}: {why}");
        Self::new(Reason::Conflict, message).about(resource, name)
    }

    pub fn forbidden(resource: &str, name: &str, why: impl Display) -> Self {
        let subject = if name.is_empty() { resource.to_owned() } else { format!("{resource} {name:?}") };
        Self::new(Reason::Forbidden, format_args!("{subject} is forbidden: {why}")).about(resource, name)
    }

    /// The object breaks a rule of its kind.
    pub fn invalid(kind: &str, name: &str, causes: Vec<Cause>) -> Self {
        Self::with_causes(Reason::Invalid, format_args!("{kind} {name:?} is invalid"), causes).about(kind, name)
    }

    /// The object has values of the wrong type for their fields.
    pub fn undecodable(kind: &str, mut causes: Vec<Cause>) -> Self {
        if kind == "Secret" {
            causes.iter_mut().for_each(Cause::hide_value);
        }
        Self::with_causes(Reason::BadRequest, format_args!("{kind} cannot be decoded"), causes).about(kind, "")
    }

    fn with_causes(reason: Reason, summary: impl Display, mut causes: Vec<Cause>) -> Self {
        let left_out = causes.len().saturating_sub(MAX_CAUSES);
        causes.truncate(MAX_CAUSES);
        let mut faults: Vec<_> = causes.iter().map(|cause| format!("{}: {}", cause.field, cause.message)).collect();
        if left_out > 0 {
            faults.push(format!("and {left_out} more"));
        }
        let faults = if faults.len() == 1 { faults.join("") } else { format!("[{}]", faults.join(", ")) };
        Self { causes, ..Self::new(reason, format_args!("{summary}: {faults}")) }
    }

    /// Whether the same request may succeed later. After most of these, a write may also have happened already.
    pub fn is_transient(&self) -> bool {
        // A disruption budget's refusal has the code of overload, but is an answer.
        matches!(self.reason, Reason::ServiceUnavailable | Reason::Timeout | Reason::TooManyRequests)
            && !self.causes.iter().any(|cause| cause.reason == crate::budget::BUDGET_CAUSE)
    }
}

/// One fault in one field. It serializes as an entry of a `Status`'s `details.causes`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cause {
    pub reason: String,
    pub field: String,
    pub message: String,
}

impl Cause {
    pub fn new(reason: &str, field: impl Display, message: impl Display) -> Self {
        Self {
            reason: reason.into(),
            field: shortened(field.to_string(), MAX_DETAIL_BYTES),
            message: shortened(message.to_string(), MAX_DETAIL_BYTES),
        }
    }

    /// Keeps only what the value must be.
    fn hide_value(&mut self) {
        let rule = self.message.rsplit_once(": must ").map(|(_, rule)| format!(": must {rule}"));
        self.message = format!("Invalid value{}", rule.unwrap_or_default());
    }

    /// `why` may be empty.
    pub fn required(field: impl Display, why: &str) -> Self {
        let separator = if why.is_empty() { "" } else { ": " };
        Self::new("FieldValueRequired", field, format_args!("Required value{separator}{why}"))
    }

    pub fn invalid(field: impl Display, value: impl Serialize, why: impl Display) -> Self {
        Self::new("FieldValueInvalid", field, format_args!("Invalid value: {}: {why}", shown(value)))
    }

    pub fn unsupported(field: impl Display, value: &str, supported: &[&str]) -> Self {
        let supported = supported.iter().map(shown).collect::<Vec<_>>().join(", ");
        let message = format!("Unsupported value: {}: supported values: {supported}", shown(value));
        Self::new("FieldValueNotSupported", field, message)
    }

    pub fn duplicate(field: impl Display, value: impl Serialize) -> Self {
        Self::new("FieldValueDuplicate", field, format_args!("Duplicate value: {}", shown(value)))
    }

    pub fn not_found(field: impl Display, value: impl Serialize) -> Self {
        Self::new("FieldValueNotFound", field, format_args!("Not found: {}", shown(value)))
    }

    pub fn forbidden(field: impl Display, why: impl Display) -> Self {
        Self::new("FieldValueForbidden", field, format_args!("Forbidden: {why}"))
    }
}

/// A user's value as JSON, which escapes control characters, and short enough to leave room for the explanation.
fn shown(value: impl Serialize) -> String {
    shortened(serde_json::to_string(&value).unwrap_or_default(), 100)
}

/// The text, cut to about `max_bytes` with an ellipsis.
pub fn shortened(mut text: String, max_bytes: usize) -> String {
    if text.len() > max_bytes {
        text.truncate(text.floor_char_boundary(max_bytes));
        text.push_str("...");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_invalid_object_lists_its_fields() {
        let causes =
            vec![Cause::required("spec.selector", ""), Cause::invalid("spec.replicas", -1, "must be positive")];
        assert_eq!(
            ApiError::invalid("Thing", "a", causes).message,
            r#"Thing "a" is invalid: [spec.selector: Required value, spec.replicas: Invalid value: -1: must be positive]"#
        );
    }

    #[test]
    fn a_secrets_value_is_not_shown() {
        let error =
            ApiError::undecodable("Secret", vec![Cause::invalid("data[a]", "hunter2: must go", "must be text")]);
        assert_eq!(error.message, "Secret cannot be decoded: data[a]: Invalid value: must be text");
        assert_eq!(error.causes[0].message, "Invalid value: must be text");
    }

    #[test]
    fn huge_input_makes_a_small_error() {
        let huge = "é".repeat(100_000);
        let error = ApiError::invalid("Pod", &huge, vec![Cause::invalid(&huge, &huge, "too long"); 1000]);
        let causes: usize = error.causes.iter().map(|cause| cause.field.len() + cause.message.len()).sum();
        assert!(error.message.len() + error.name.len() + causes < 10_000);
        assert!(error.causes[0].message.ends_with("too long"));
    }
}
