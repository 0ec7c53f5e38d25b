//! Kubernetes' own words on each type and field. They stay in the program's file, and take memory only while read.

use std::cmp::Ordering;

use serde_json::Value;

static DESCRIPTIONS: &[u8] = include_bytes!("../descriptions.txt");

/// Adds the description and allowed values of a `TYPE` or `TYPE.FIELD` to its OpenAPI schema.
pub fn describe(schema: &mut Value, key: &str) {
    let mut columns = line_of(key.as_bytes()).unwrap_or_default().split(|byte| *byte == b'\t').skip(1);
    let mut next = || serde_json::from_slice::<Value>(columns.next()?).ok();
    if let Some(values) = next() {
        let holder = if schema["type"] == "array" { &mut schema["items"] } else { &mut *schema };
        holder["enum"] = values;
    }
    if let Some(text) = next() {
        schema["description"] = text;
    }
}

/// A binary search, which needs no index. The comments at the top sort before every key.
fn line_of(key: &[u8]) -> Option<&'static [u8]> {
    let (mut rest, is_break) = (DESCRIPTIONS, |byte: &u8| *byte == b'\n');
    while !rest.is_empty() {
        let (before, after) = rest.split_at(rest[..rest.len() / 2].iter().rposition(is_break).map_or(0, |at| at + 1));
        let line = after.split(is_break).next()?;
        rest = match key.cmp(line.split(|byte| *byte == b'\t').next()?) {
            Ordering::Less => before,
            Ordering::Equal => return Some(line),
            Ordering::Greater => after.get(line.len() + 1..)?,
        };
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_is_found_by_its_key() {
        let lines = str::from_utf8(DESCRIPTIONS).unwrap().lines();
        for (key, _) in lines.filter_map(|line| line.split_once('\t')) {
            assert!(line_of(key.as_bytes()).is_some(), "{key}");
        }
        assert!(["", "api.core.v1.Po", "zzz"].iter().all(|key| line_of(key.as_bytes()).is_none()));
    }
}
