//! Label and field selectors, in the text form that queries carry.

use crate::{ApiError, names};

/// Room for a hundred long terms. It bounds the work of matching one object.
const MAX_LENGTH: usize = 16 * 1024;

/// Requirements that must all hold. The default selects everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Requirement {
    key: String,
    test: Test,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Test {
    In(Vec<String>),
    /// An absent key passes.
    NotIn(Vec<String>),
    Exists,
    Absent,
    GreaterThan(i64),
    LessThan(i64),
}

impl Selector {
    /// Reads terms such as `a=b`, `a!=b`, `a in (b,c)`, `a notin (b)`, `a`, `!a` and `a>1`, joined by commas.
    pub fn parse_labels(text: &str) -> Result<Self, ApiError> {
        let mut inside_set = false;
        let terms = text.split(move |each| {
            inside_set = each == '(' || (inside_set && each != ')');
            each == ',' && !inside_set
        });
        Self::parse("label", text, terms.map(|term| label_term(term.trim())))
    }

    /// Reads terms such as `a=b` and `a!=b`, joined by commas. A backslash escapes `\`, `,` and `=` in a value.
    pub fn parse_fields(text: &str) -> Result<Self, ApiError> {
        let mut escaped = false;
        let terms = text.split(move |each| {
            let separates = each == ',' && !escaped;
            escaped = each == '\\' && !escaped;
            separates
        });
        Self::parse("field", text, terms.filter(|term| !term.is_empty()).map(field_term))
    }

    fn parse(
        what: &str,
        text: &str,
        terms: impl Iterator<Item = Result<Requirement, String>>,
    ) -> Result<Self, ApiError> {
        if text.len() > MAX_LENGTH {
            return Err(ApiError::bad_request(format_args!("the {what} selector is longer than {MAX_LENGTH} bytes")));
        }
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let requirements = terms.collect::<Result<_, _>>();
        requirements.map(Self).map_err(|why| ApiError::bad_request(format_args!("invalid {what} selector: {why}")))
    }

    /// Whether an object passes, given a way to look up its labels or fields.
    pub fn matches<'a>(&self, value_of: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.0.iter().all(|Requirement { key, test }| {
            let value = value_of(key);
            let among = |values: &[String]| value.is_some_and(|value| values.iter().any(|each| each == value));
            let number = || value.and_then(|value| value.parse::<i64>().ok());
            match test {
                Test::In(values) => among(values),
                Test::NotIn(values) => !among(values),
                Test::Exists => value.is_some(),
                Test::Absent => value.is_none(),
                Test::GreaterThan(bound) => number().is_some_and(|number| number > *bound),
                Test::LessThan(bound) => number().is_some_and(|number| number < *bound),
            }
        })
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|requirement| requirement.key.as_str())
    }

    /// The one value that `key` must have, if the selector pins it. An index can then stand in for a scan.
    pub fn pinned(&self, key: &str) -> Option<&str> {
        self.0.iter().find_map(|requirement| match &requirement.test {
            Test::In(values) if requirement.key == key && values.len() == 1 => Some(values[0].as_str()),
            _ => None,
        })
    }
}

fn label_term(term: &str) -> Result<Requirement, String> {
    let (key, test) = if let Some(key) = term.strip_prefix('!') {
        (key.trim_start(), Test::Absent)
    } else {
        let key_length = term.find(|each: char| each.is_whitespace() || "=!<>(".contains(each)).unwrap_or(term.len());
        let (key, rest) = term.split_at(key_length);
        (key, label_test(rest.trim_start()).map_err(|why| format!("in {term:?}, {why}"))?)
    };
    names::check_qualified_name(key).map_err(|why| format!("the key {key:?} {why}"))?;
    Ok(Requirement { key: key.into(), test })
}

fn label_test(text: &str) -> Result<Test, String> {
    let value = |text: &str| match names::check_label_value(text.trim()) {
        Ok(()) => Ok(text.trim().to_owned()),
        Err(why) => Err(format!("the value {:?} {why}", text.trim())),
    };
    let set = |text: &str| match text.trim().strip_prefix('(').and_then(|text| text.strip_suffix(')')) {
        Some(values) => values.split(',').map(value).collect(),
        None => Err("the values must stand in parentheses".to_owned()),
    };
    let bound = |text: &str| text.trim().parse().map_err(|_| "the bound must be an integer".to_owned());
    if text.is_empty() {
        Ok(Test::Exists)
    } else if let Some(rest) = text.strip_prefix("!=") {
        Ok(Test::NotIn(vec![value(rest)?]))
    } else if let Some(rest) = text.strip_prefix("==").or_else(|| text.strip_prefix('=')) {
        Ok(Test::In(vec![value(rest)?]))
    } else if let Some(rest) = text.strip_prefix("notin") {
        set(rest).map(Test::NotIn)
    } else if let Some(rest) = text.strip_prefix("in") {
        set(rest).map(Test::In)
    } else if let Some(rest) = text.strip_prefix('>') {
        bound(rest).map(Test::GreaterThan)
    } else if let Some(rest) = text.strip_prefix('<') {
        bound(rest).map(Test::LessThan)
    } else {
        Err("the key must be followed by =, ==, !=, in, notin, > or <".to_owned())
    }
}

fn field_term(term: &str) -> Result<Requirement, String> {
    let (key, value) = term.split_once('=').ok_or_else(|| format!("{term:?} has no = or !="))?;
    Ok(match key.strip_suffix('!') {
        Some(key) => Requirement { key: key.trim().into(), test: Test::NotIn(vec![unescaped(value)?]) },
        None => {
            let value = unescaped(value.strip_prefix('=').unwrap_or(value))?;
            Requirement { key: key.trim().into(), test: Test::In(vec![value]) }
        }
    })
}

fn unescaped(value: &str) -> Result<String, String> {
    let mut characters = value.chars();
    let mut plain = String::new();
    while let Some(each) = characters.next() {
        let literal = match each {
            '\\' => characters.next().filter(|next| r"\,=".contains(*next)),
            '=' => None,
            other => Some(other),
        };
        plain.push(literal.ok_or_else(|| format!(r"in {value:?}, a literal \ or = must follow a backslash"))?);
    }
    Ok(plain)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::Labels;

    #[test]
    fn label_selectors_follow_kubernetes() {
        let labels = Labels::from_iter([("app", "web"), ("size", "5"), ("empty", "")]);
        let passing =
            ["", "app", "app=web", "app == web", "tier!=db", "app in (db, web),!tier", "size>4,size<6", "empty="];
        let failing = ["tier", "!app", "app!=web", "app notin (web)", "tier in (a)", "size>5", "app>1", "tier="];
        for text in passing.into_iter().chain(failing) {
            let matches = Selector::parse_labels(text).unwrap().matches(|key| labels.get(key));
            assert_eq!(matches, passing.contains(&text), "{text}");
        }
    }

    #[test]
    fn malformed_selectors_are_refused() {
        for text in ["tier in web", "a=b,", "=b", "a=b c", "a in (b", "!a=b", "a>x", "a b", "a=(b)"] {
            assert!(Selector::parse_labels(text).is_err(), "{text}");
        }
        for text in ["a", "a=b=c", r"a=b\", r"a=\b"] {
            assert!(Selector::parse_fields(text).is_err(), "{text}");
        }
    }

    #[test]
    fn field_selectors_pin_exact_values() {
        let selector = Selector::parse_fields(r"spec.nodeName==a\,b,status.phase!=Failed,x=").unwrap();
        assert_eq!(
            ["spec.nodeName", "status.phase", "x"].map(|key| selector.pinned(key)),
            [Some("a,b"), None, Some("")]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn accepted_label_selectors_have_valid_keys(text in r"([abé/]{1,2}|[ ,()!=<>\\]|in|notin){0,8}") {
            if let Ok(selector) = Selector::parse_labels(&text) {
                prop_assert!(selector.keys().all(|key| names::check_qualified_name(key).is_ok()));
            }
        }

        #[test]
        fn any_escaped_field_value_comes_back(value in r"[aé,=\\!]{0,8}") {
            let escaped = value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
            let selector = Selector::parse_fields(&format!("key={escaped}")).unwrap();
            prop_assert_eq!(selector.pinned("key"), Some(value.as_str()));
        }
    }
}
