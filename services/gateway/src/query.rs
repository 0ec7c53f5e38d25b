//! A URL's query parameters, read by Kubernetes' rules.

use std::borrow::Cow;
use std::str::FromStr;

use muster_objects::{ApiError, Cause};
use muster_proto::v1::{FieldValidation, WriteOptions};
use muster_schema::MAX_MANAGER_BYTES;

pub struct Query<'a> {
    pairs: Vec<(Cow<'a, str>, Cow<'a, str>)>,
    user_agent: &'a str,
}

impl<'a> Query<'a> {
    pub fn parse(query: Option<&'a str>) -> Self {
        Self { pairs: form_urlencoded::parse(query.unwrap_or_default().as_bytes()).collect(), user_agent: "" }
    }

    /// The client's name stands in for a missing `fieldManager`.
    pub fn sent_by(self, user_agent: &'a str) -> Self {
        Self { user_agent, ..self }
    }

    pub fn all(&self, name: &'static str) -> impl Iterator<Item = &str> {
        self.pairs.iter().filter(move |(each, _)| each == name).map(|(_, value)| value.as_ref())
    }

    /// An empty value counts as none.
    pub fn get(&self, name: &'static str) -> Option<&str> {
        self.all(name).next().filter(|value| !value.is_empty())
    }

    /// Every value but `0` and `false` is true, even an empty one.
    pub fn boolean(&self, name: &'static str) -> Option<bool> {
        self.all(name).next().map(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    pub fn flag(&self, name: &'static str) -> bool {
        self.boolean(name).unwrap_or(false)
    }

    pub fn number<N: FromStr>(&self, name: &'static str) -> Result<Option<N>, ApiError> {
        let refusal = |text| ApiError::bad_request(format_args!("{name} is {text:?}, which is no valid number for it"));
        self.get(name).map(|text| text.parse().map_err(|_| refusal(text))).transpose()
    }

    /// `kind` is what Kubernetes calls the options of this verb, such as `CreateOptions`.
    pub fn write_options(&self, kind: &str) -> Result<WriteOptions, ApiError> {
        let validation = match self.get("fieldValidation") {
            None | Some("Warn") => FieldValidation::Warn,
            Some("Ignore") => FieldValidation::Ignore,
            Some("Strict") => FieldValidation::Strict,
            Some(other) => {
                return Err(invalid(kind, Cause::unsupported("fieldValidation", other, &["Ignore", "Strict", "Warn"])));
            }
        };
        Ok(WriteOptions {
            dry_run: dry_run(kind, self.all("dryRun"))?,
            field_validation: validation.into(),
            field_manager: self.get("fieldManager").map_or_else(|| self.client_name(), str::to_owned),
            force: false,
        })
    }

    fn client_name(&self) -> String {
        let product = self.user_agent.chars().take_while(|each| *each != '/');
        let name: String = product.filter(|each| matches!(each, ' '..='~')).take(MAX_MANAGER_BYTES).collect();
        if name.is_empty() { "unknown".into() } else { name }
    }
}

pub fn dry_run<'a>(kind: &str, mut values: impl Iterator<Item = &'a str>) -> Result<bool, ApiError> {
    values.try_fold(false, |_, value| match value {
        "All" => Ok(true),
        other => Err(invalid(kind, Cause::unsupported("dryRun", other, &["All"]))),
    })
}

/// The refusal of a request's options.
pub fn invalid(kind: &str, cause: Cause) -> ApiError {
    ApiError::invalid(kind, "", vec![cause])
}

#[cfg(test)]
mod tests {
    use muster_objects::Reason;

    use super::*;

    fn query(text: &str) -> Query<'_> {
        Query::parse(Some(text))
    }

    #[test]
    fn values_are_decoded_and_empty_ones_are_absent() {
        let query = query("labelSelector=a+in+%28b%29&resourceVersion=");
        assert_eq!(query.get("labelSelector"), Some("a in (b)"));
        assert_eq!(query.number::<u64>("resourceVersion"), Ok(None));
    }

    #[test]
    fn flags_take_the_spellings_of_every_client() {
        for (text, expected) in
            [("watch=1", true), ("watch=True", true), ("watch", true), ("watch=False", false), ("", false)]
        {
            assert_eq!(query(text).flag("watch"), expected, "{text}");
        }
    }

    #[test]
    fn a_bad_number_is_refused_by_name() {
        let error = query("limit=ten").number::<i64>("limit").unwrap_err();
        assert!(error.reason == Reason::BadRequest && error.message.contains("limit is \"ten\""), "{error}");
    }

    #[test]
    fn a_misspelled_dry_run_is_refused_and_never_taken_for_a_real_one() {
        assert!(query("dryRun=All").write_options("CreateOptions").unwrap().dry_run);
        for text in ["dryRun=true", "dryRun", "dryRun=All&dryRun=all"] {
            assert_eq!(query(text).write_options("CreateOptions").unwrap_err().causes[0].field, "dryRun");
        }
    }

    #[test]
    fn the_manager_is_named_by_the_query_or_else_by_the_client() {
        let manager = |text, agent| query(text).sent_by(agent).write_options("CreateOptions").unwrap().field_manager;
        assert_eq!(manager("fieldManager=me", "curl/8.0"), "me");
        assert_eq!(manager("", "curl/8.0 (linux/amd64)"), "curl");
        assert_eq!(manager("", ""), "unknown");
    }

    #[test]
    fn unknown_fields_draw_warnings_unless_the_query_says_otherwise() {
        let validation = |text| query(text).write_options("PatchOptions").map(|options| options.field_validation());
        assert_eq!(validation(""), Ok(FieldValidation::Warn));
        assert_eq!(validation("fieldValidation=Strict"), Ok(FieldValidation::Strict));
        assert_eq!(validation("fieldValidation=strict").unwrap_err().reason, Reason::Invalid);
    }
}
