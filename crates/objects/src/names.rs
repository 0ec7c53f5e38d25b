//! The syntax of names and labels. Each check returns what is wrong, as the end of a sentence about the value.

/// No vowels and no look-alikes, so that a random suffix spells nothing.
const SUFFIX_ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
const SUFFIX_LENGTH: usize = 5;
const MAX_LABEL_LENGTH: usize = 63;
const MAX_SUBDOMAIN_LENGTH: usize = 253;

/// A name for `metadata.generateName`: the prefix and five random characters, short enough to be a host name.
pub fn generate(prefix: &str, random: &mut fastrand::Rng) -> String {
    let mut name = prefix[..prefix.floor_char_boundary(MAX_LABEL_LENGTH - SUFFIX_LENGTH)].to_owned();
    name.extend((0..SUFFIX_LENGTH).map(|_| char::from(SUFFIX_ALPHABET[random.usize(..SUFFIX_ALPHABET.len())])));
    name
}

/// An RFC 1123 label: the name of a namespace, container or volume.
pub fn check_dns_label(name: &str) -> Result<(), &'static str> {
    if name.len() > MAX_LABEL_LENGTH {
        Err("must be no more than 63 characters")
    } else if !is_dns_word(name) {
        Err(
            "must be a lowercase RFC 1123 label: lower case letters, digits or '-', starting and ending with a letter or digit",
        )
    } else {
        Ok(())
    }
}

/// An RFC 1123 subdomain: the name of most objects.
pub fn check_dns_subdomain(name: &str) -> Result<(), &'static str> {
    if name.len() > MAX_SUBDOMAIN_LENGTH {
        Err("must be no more than 253 characters")
    } else if !name.split('.').all(is_dns_word) {
        Err(
            "must be a lowercase RFC 1123 subdomain: lower case letters, digits, '-' or '.', starting and ending with a letter or digit",
        )
    } else {
        Ok(())
    }
}

/// The key of a label or annotation, or the name of a finalizer or resource: `name` or `example.com/name`.
pub fn check_qualified_name(key: &str) -> Result<(), &'static str> {
    let name = match key.split_once('/') {
        Some((prefix, name)) => {
            check_dns_subdomain(prefix).map_err(|_| "must have a lowercase RFC 1123 subdomain before the '/'")?;
            name
        }
        None => key,
    };
    if name.is_empty() { Err("must have a name part") } else { check_label_value(name) }
}

pub fn check_label_value(value: &str) -> Result<(), &'static str> {
    if value.len() > MAX_LABEL_LENGTH {
        Err("must be no more than 63 characters")
    } else if !value.is_empty() && !is_word(value, |byte| byte.is_ascii_alphanumeric(), b"-_.") {
        Err("must consist of letters, digits, '-', '_' or '.', and start and end with a letter or digit")
    } else {
        Ok(())
    }
}

fn is_dns_word(word: &str) -> bool {
    is_word(word, |byte| byte.is_ascii_lowercase() || byte.is_ascii_digit(), b"-")
}

fn is_word(word: &str, anywhere: fn(u8) -> bool, inside: &[u8]) -> bool {
    let ends = [word.bytes().next(), word.bytes().next_back()];
    ends.iter().all(|end| end.is_some_and(anywhere))
        && word.bytes().all(|byte| anywhere(byte) || inside.contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_syntax_accepts_its_own_names() {
        // name, DNS label, subdomain, qualified name, label value
        let cases = [
            ("web-1", true, true, true, true),
            ("a.b", false, true, true, true),
            ("Web_1", false, false, true, true),
            ("example.com/Tier", false, false, true, false),
            ("", false, false, false, true),
            ("-a", false, false, false, false),
            ("a..b", false, false, true, true),
            ("a/b/c", false, false, false, false),
            ("é", false, false, false, false),
        ];
        for (name, label, subdomain, qualified, value) in cases {
            let checks = [check_dns_label, check_dns_subdomain, check_qualified_name, check_label_value];
            assert_eq!(checks.map(|check| check(name).is_ok()), [label, subdomain, qualified, value], "{name}");
        }
    }

    #[test]
    fn a_generated_name_fits_a_host_name() {
        let name = generate(&"a".repeat(200), &mut fastrand::Rng::with_seed(1));
        assert_eq!((name.len(), check_dns_label(&name)), (63, Ok(())));
    }
}
