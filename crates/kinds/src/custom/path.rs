//! The JSONPath of printer columns: members, indexes, slices, wildcards, descent and filters.

use std::cmp::Ordering;

use serde_json::Value;

use crate::json::Read;

pub const MAX_BYTES: usize = 1024;

#[derive(Debug)]
pub struct Path(Vec<Step>);

#[derive(Debug)]
enum Step {
    Member(String),
    /// From the end, if negative.
    Index(i64),
    Slice(Option<i64>, Option<i64>),
    Each,
    Descend,
    /// The items in which a path leads somewhere and, with a comparison, to a value that passes it.
    Filter(Path, Option<(&'static [Ordering], Value)>),
}

impl Path {
    pub fn parse(text: &str) -> Option<Self> {
        let (mut rest, mut steps) = (Some(text).filter(|text| text.len() <= MAX_BYTES)?, Vec::new());
        while !rest.is_empty() {
            if let Some(inner) = rest.strip_prefix("[?(") {
                let (filter, after) = inner.split_once(")]")?;
                steps.push(parse_filter(filter)?);
                rest = after;
            } else if let Some(inner) = rest.strip_prefix('[') {
                let (subscript, after) = inner.split_once(']')?;
                steps.push(parse_subscript(subscript.trim())?);
                rest = after;
            } else if rest.starts_with("..") {
                steps.push(Step::Descend);
                rest = rest.get(1..)?;
            } else {
                let name;
                (name, rest) = split_name(rest.strip_prefix('.')?);
                steps.extend((!name.is_empty()).then(|| if name == "*" { Step::Each } else { Step::Member(name) }));
            }
        }
        // Each descent multiplies the values to visit.
        (steps.iter().filter(|step| matches!(step, Step::Descend)).count() <= 1).then_some(Self(steps))
    }

    pub fn first<'a>(&self, value: &'a Value) -> Option<&'a Value> {
        first(&self.0, value)
    }
}

fn first<'a>(steps: &[Step], value: &'a Value) -> Option<&'a Value> {
    let Some((step, rest)) = steps.split_first() else { return Some(value) };
    let (items, onwards) = (value.items(), |value: &'a Value| first(rest, value));
    let children = || items.iter().chain(value.entries().map(|(_, member)| member));
    let position = |index: i64| {
        let distance = usize::try_from(index.unsigned_abs()).ok()?;
        if index < 0 { items.len().checked_sub(distance) } else { Some(distance) }
    };
    match step {
        Step::Member(name) => onwards(value.get(name)?),
        Step::Index(index) => onwards(items.get(position(*index)?)?),
        Step::Slice(start, end) => {
            items.get(position(start.unwrap_or(0))?..end.map_or(Some(items.len()), position)?)?.iter().find_map(onwards)
        }
        Step::Each => children().find_map(onwards),
        Step::Descend => onwards(value).or_else(|| children().find_map(|child| first(steps, child))),
        Step::Filter(path, test) => {
            let passes = |found: &Value| {
                test.as_ref().is_none_or(|(orders, other)| order(found, other).is_some_and(|it| orders.contains(&it)))
            };
            items.iter().filter(|item| path.first(item).is_some_and(passes)).find_map(onwards)
        }
    }
}

fn order(one: &Value, other: &Value) -> Option<Ordering> {
    match (one, other) {
        (Value::String(one), Value::String(other)) => Some(one.cmp(other)),
        (Value::Bool(one), Value::Bool(other)) => Some(one.cmp(other)),
        _ => one.as_f64()?.partial_cmp(&other.as_f64()?),
    }
}

/// A backslash makes the next character part of the name.
fn split_name(text: &str) -> (String, &str) {
    let (mut name, mut characters) = (String::new(), text.chars());
    while !characters.as_str().starts_with(['.', '['])
        && let Some(character) = characters.next()
    {
        name.extend(if character == '\\' { characters.next() } else { Some(character) });
    }
    (name, characters.as_str())
}

fn unquoted(text: &str) -> Option<&str> {
    ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))
}

fn parse_subscript(text: &str) -> Option<Step> {
    let bound = |text: &str| if text.is_empty() { Some(None) } else { text.parse().ok().map(Some) };
    Some(match (unquoted(text), text.split_once(':')) {
        _ if text == "*" => Step::Each,
        (Some(name), _) => Step::Member(name.replace('\\', "")),
        (None, Some((start, end))) => Step::Slice(bound(start)?, bound(end)?),
        (None, None) => Step::Index(text.parse().ok()?),
    })
}

fn parse_filter(text: &str) -> Option<Step> {
    use Ordering::{Equal, Greater, Less};
    const OPERATORS: [(&str, &[Ordering]); 6] = [
        ("==", &[Equal]),
        ("!=", &[Less, Greater]),
        ("<=", &[Less, Equal]),
        (">=", &[Greater, Equal]),
        ("<", &[Less]),
        (">", &[Greater]),
    ];
    let (left, right) = text.split_at(text.find(['=', '!', '<', '>']).unwrap_or(text.len()));
    let path = Path::parse(left.trim().strip_prefix('@').filter(|path| !path.contains(".."))?)?;
    if right.is_empty() {
        return Some(Step::Filter(path, None));
    }
    let (orders, other) =
        OPERATORS.iter().find_map(|(sign, orders)| Some((*orders, right.strip_prefix(sign)?.trim())))?;
    let other = unquoted(other).map(Value::from).or_else(|| serde_json::from_str(other).ok())?;
    Some(Step::Filter(path, Some((orders, other))))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn sample() -> Value {
        let conditions =
            json!([{"type": "Old", "status": "False", "n": 1}, {"type": "Ready", "status": "True", "n": 2}]);
        json!({"labels": {"a.b/c": "x"}, "status": {"conditions": conditions}})
    }

    #[test]
    fn a_path_finds_its_first_match() {
        for (path, found) in [
            (r#".status.conditions[?(@.type=="Ready")].status"#, json!("True")),
            (".status.conditions[?(@.type == 'Gone')].status", json!(null)),
            (".status.conditions[?(@.type != 'Old')].n", json!(2)),
            (".status.conditions[?(@.n>1)].type", json!("Ready")),
            (".status.conditions[?(@.n)].type", json!("Old")),
            (".status.conditions[-1].n", json!(2)),
            (".status.conditions[-1:].n", json!(2)),
            (".status.conditions[5].n", json!(null)),
            (".status.conditions[*].n", json!(1)),
            ("..type", json!("Old")),
            (r".labels.a\.b/c", json!("x")),
            (r".labels['a\.b/c']", json!("x")),
        ] {
            assert_eq!(*Path::parse(path).unwrap().first(&sample()).unwrap_or(&Value::Null), found, "{path}");
        }
        assert!(["a", ".a[", ".a[x]", ".a[?(b)]", "..a..b"].iter().all(|path| Path::parse(path).is_none()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]
        #[test]
        fn no_text_makes_a_path_or_a_pattern_panic(text in r#"[.\[\]?()@=<:*'"\\{},1éQEx^-]{0,12}"#) {
            let object = sample();
            let found = Path::parse(&format!(".status.conditions{text}")).and_then(|path| path.first(&object));
            prop_assert!(found.is_none_or(|found| object.to_string().contains(&found.to_string())));
            let _ = super::super::pattern::compile(&text);
        }
    }
}
