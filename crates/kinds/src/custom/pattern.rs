//! The `pattern` keyword. Definitions are written for Go's regular expressions, which take more characters literally.

use std::sync::OnceLock;

use regex_lite::{Regex, RegexBuilder};

const MAX_COMPILED_BYTES: usize = 1024 * 1024;

/// Compiled at its first use: most of a large schema's patterns never meet a value.
#[derive(Debug)]
pub struct Pattern {
    source: Box<str>,
    compiled: OnceLock<Option<Regex>>,
}

impl Pattern {
    pub fn new(source: &str) -> Self {
        Self { source: source.into(), compiled: OnceLock::new() }
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn admits(&self, text: &str) -> bool {
        let compiled = self.compiled.get_or_init(|| compile(&self.source).ok().flatten());
        compiled.as_ref().is_none_or(|regex| regex.is_match(text))
    }
}

/// `None` for a pattern with a Unicode class, which is not checked.
pub fn compile(source: &str) -> Result<Option<Regex>, regex_lite::Error> {
    translate(source).map(|pattern| RegexBuilder::new(&pattern).size_limit(MAX_COMPILED_BYTES).build()).transpose()
}

pub fn is_checked(source: &str) -> bool {
    translate(source).is_some()
}

fn translate(source: &str) -> Option<String> {
    let (mut out, mut rest, mut in_class) = (String::new(), source, false);
    while let Some(character) = take(&mut rest) {
        match character {
            '\\' => escape(&mut rest, &mut out, in_class)?,
            '[' if in_class && rest.starts_with(':') && rest.contains(":]") => {
                copy_through('[', "]", &mut rest, &mut out)
            }
            '[' if !in_class => {
                in_class = true;
                out.push('[');
                for (start, spelled) in [('^', "^"), (']', r"\]")] {
                    if let Some(after) = rest.strip_prefix(start) {
                        out.push_str(spelled);
                        rest = after;
                    }
                }
            }
            ']' if in_class => {
                in_class = false;
                out.push(']');
            }
            '[' | '&' | '~' if in_class => out.extend(['\\', character]),
            // Here `--` would be the difference of two classes.
            '-' if in_class && out.ends_with(['-', '[']) && !out.ends_with(r"\-") && !out.ends_with(r"\[") => {
                out.push_str(r"\-");
            }
            '-' if in_class && rest.starts_with('-') => {
                out.push_str(r"-\-");
                take(&mut rest);
            }
            '{' if !in_class && is_count(rest) => copy_through('{', "}", &mut rest, &mut out),
            '{' | '}' => out.extend(['\\', character]),
            _ => out.push(character),
        }
    }
    Some(out)
}

fn escape(rest: &mut &str, out: &mut String, in_class: bool) -> Option<()> {
    match take(rest) {
        Some('p' | 'P') => return None,
        Some('Q') => {
            let (literal, after) = rest.split_once(r"\E").unwrap_or((rest, ""));
            out.push_str(&regex_lite::escape(literal));
            *rest = after;
        }
        Some('x') if rest.starts_with('{') => {
            out.push('\\');
            copy_through('x', "}", rest, out);
        }
        Some(literal @ ('<' | '>')) => out.push(literal),
        Some(class @ ('d' | 'D' | 's' | 'S' | 'w' | 'W')) if in_class && rest.starts_with('-') => {
            out.extend(['\\', class, '\\', '-']);
            take(rest);
        }
        other => out.extend(std::iter::once('\\').chain(other)),
    }
    Some(())
}

fn take(rest: &mut &str) -> Option<char> {
    let mut characters = rest.chars();
    let first = characters.next();
    *rest = characters.as_str();
    first
}

fn copy_through(first: char, end: &str, rest: &mut &str, out: &mut String) {
    let (part, after) = rest.split_at(rest.find(end).map_or(rest.len(), |found| found + end.len()));
    out.push(first);
    out.push_str(part);
    *rest = after;
}

/// Whether the text after a brace is as in `{2}`, `{2,}` or `{2,5}`.
fn is_count(rest: &str) -> bool {
    let is_digit = |character: char| character.is_ascii_digit();
    let after_least = rest.trim_start_matches(is_digit);
    let end = after_least.strip_prefix(',').map_or(after_least, |most| most.trim_start_matches(is_digit));
    rest.starts_with(is_digit) && end.starts_with('}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_do_in_go() {
        for (pattern, admitted, refused) in [
            (r"^[\w-.]+$", "a-b.c", "a b"),
            (r"^{{.*}}$", "{{ x }}", "x"),
            (r"^a{2,3}b{,1}$", "aab{,1}", "aab"),
            (r"^[a[&&~~]+$", "[&~a", "b"),
            (r"^[[:alpha:]]+$", "abc", "1"),
            (r"^[]a]$", "]", "b"),
            (r"^[+--]$", ",", "."),
            (r"^[-a-z0-9]+$", "a-0", "A"),
            (r"^\Qa.b\E\<\x{41}$", "a.b<A", "axb<A"),
            (r"^[-A-Za-z0-9\/._~%!$&'()*+,;=:]+$", "/a~b&", "a b"),
            (r"(?i)b", "aBc", "a"),
        ] {
            let compiled = compile(pattern).unwrap().unwrap();
            assert!(compiled.is_match(admitted) && !compiled.is_match(refused), "{pattern}");
        }
        assert!(compile("(a").is_err() && compile(r"a\").is_err() && compile("(?=a)").is_err());
        assert!(!is_checked(r"^\p{L}$") && is_checked(r"\\p"));
    }
}
