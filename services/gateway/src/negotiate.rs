//! Chooses the form of a reply from the `Accept` header. Every form is JSON, which can then become YAML.

use muster_objects::{ApiError, Reason};

use crate::catalog::Verb;
use crate::query::Query;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Object,
    /// `PartialObjectMetadata`.
    Metadata,
    Table(RowObject),
}

/// What a table's row carries beside its cells.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowObject {
    None,
    Metadata,
    Object,
}

impl Form {
    /// The first of the client's most wanted forms that the request has.
    pub fn negotiate(accept: &str, verb: Verb, query: &Query) -> Result<Self, ApiError> {
        let row_object = match query.get("includeObject") {
            None | Some("Metadata") => RowObject::Metadata,
            Some("None") => RowObject::None,
            Some("Object") => RowObject::Object,
            Some(other) => {
                let message = format!("includeObject is {other:?}, and must be None, Metadata or Object");
                return Err(ApiError::bad_request(message));
            }
        };
        let is_list = matches!(verb, Verb::List | Verb::DeleteCollection);
        let form_of = |range: &MediaRange| match (range.parameter("as"), range.parameter("g"), range.parameter("v")) {
            _ if !range.allows_json() && (verb == Verb::Watch || !range.is_yaml()) => None,
            (None, ..) => Some(Self::Object),
            (Some(kind), Some("meta.k8s.io"), Some("v1")) => match kind {
                "Table" => Some(Self::Table(row_object)),
                "PartialObjectMetadata" if !is_list => Some(Self::Metadata),
                "PartialObjectMetadataList" if is_list => Some(Self::Metadata),
                _ => None,
            },
            _ => None,
        };
        best(accept, form_of).ok_or_else(|| {
            let message = format!("replies are JSON, or YAML outside watches, and the Accept header is {accept:?}");
            ApiError::new(Reason::NotAcceptable, message)
        })
    }
}

/// What `offer` makes of the first of the most wanted entries that it takes.
fn best<T>(header: &str, offer: impl Fn(&MediaRange) -> Option<T>) -> Option<T> {
    let ranges = header.split(',').map(MediaRange).filter(|range| range.quality() > 0.0);
    let offers = ranges.filter_map(|range| Some((offer(&range)?, range.quality())));
    offers.reduce(|best, next| if next.1 > best.1 { next } else { best }).map(|(offered, _)| offered)
}

pub fn prefers_yaml(accept: &str) -> bool {
    best(accept, |range| (range.is_yaml() || range.allows_json()).then(|| range.is_yaml())) == Some(true)
}

pub fn accepts_gzip(accept_encoding: &str) -> bool {
    best(accept_encoding, |range| (media_type(range.0) == "gzip").then_some(())).is_some()
}

/// A header's media type, without its parameters and in lower case.
pub fn media_type(header: &str) -> String {
    header.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

/// One entry of an `Accept` header.
struct MediaRange<'a>(&'a str);

impl MediaRange<'_> {
    fn allows_json(&self) -> bool {
        matches!(media_type(self.0).as_str(), "" | "*/*" | "application/*" | "application/json")
    }

    fn is_yaml(&self) -> bool {
        media_type(self.0) == crate::body::YAML
    }

    fn parameter(&self, name: &str) -> Option<&str> {
        self.0.split(';').find_map(|parameter| parameter.trim().strip_prefix(name)?.strip_prefix('='))
    }

    fn quality(&self) -> f32 {
        self.parameter("q").and_then(|quality| quality.parse().ok()).unwrap_or(1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";
    const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

    fn form(accept: &str, verb: Verb) -> Result<Form, Reason> {
        Form::negotiate(accept, verb, &Query::parse(None)).map_err(|error| error.reason)
    }

    #[test]
    fn clients_that_prefer_protobuf_or_say_nothing_get_json() {
        for accept in ["", "*/*", "application/vnd.kubernetes.protobuf, application/json", "text/html,*/*;q=0.8"] {
            assert_eq!(form(accept, Verb::Get), Ok(Form::Object), "{accept}");
        }
    }

    #[test]
    fn order_decides_unless_qualities_differ() {
        assert_eq!(form(&format!("{TABLE},application/json"), Verb::List), Ok(Form::Table(RowObject::Metadata)));
        assert_eq!(form(&format!("{TABLE};q=0.5,application/json"), Verb::List), Ok(Form::Object));
    }

    #[test]
    fn forms_that_the_request_lacks_are_passed_over() {
        assert_eq!(form(METADATA_LIST, Verb::List), Ok(Form::Metadata));
        assert_eq!(form(&format!("{METADATA_LIST},application/json"), Verb::Get), Ok(Form::Object));
        assert_eq!(form("application/yaml", Verb::Get), Ok(Form::Object));
        assert_eq!(form("application/yaml", Verb::Watch), Err(Reason::NotAcceptable));
    }

    #[test]
    fn a_client_that_takes_no_json_is_told_so() {
        for accept in ["application/vnd.kubernetes.protobuf", "application/json;q=0", "application/json;as=Gadget"] {
            assert_eq!(form(accept, Verb::Get), Err(Reason::NotAcceptable), "{accept}");
        }
    }

    #[test]
    fn the_query_chooses_what_rows_carry() {
        let form = |query| Form::negotiate(TABLE, Verb::List, &Query::parse(Some(query)));
        assert_eq!(form("includeObject=Object"), Ok(Form::Table(RowObject::Object)));
        assert_eq!(form("includeObject=All").unwrap_err().reason, Reason::BadRequest);
    }
}
